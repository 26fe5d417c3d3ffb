//! Recognises a native stack that has been walked before. A framework's is a hundred frames deep, and a walk looks
//! up each in turn, in tables that have left the cache since the last launch.

use rewarp_trace::FrameId;
use rustc_hash::FxHashMap;

use super::unwind::{Rule, Top};

/// These bound the shim's memory, and the time spent on stacks that turn out to differ.
const MAX_STACKS: usize = 4096;
const MAX_AT_ONE_DEPTH: usize = 16;

#[derive(Default)]
pub struct Stacks {
    /// By stack pointer, oldest first.
    known: FxHashMap<u64, Vec<Known>>,
    count: usize,
}

struct Known {
    /// The address and value of every word that the walk depended on, innermost first.
    words: Box<[(u64, u64)]>,
    rbp: Option<u64>,
    frames: Box<[FrameId]>,
}

impl Stacks {
    /// Replaces `frames` with those above `top`. `visit` adds an address's frame, and gives the way on from it.
    pub fn find(
        &mut self,
        top: &Top,
        frames: &mut Vec<FrameId>,
        mut visit: impl FnMut(u64, &mut Vec<FrameId>) -> Option<Rule>,
    ) {
        frames.clear();
        if self.count == MAX_STACKS {
            *self = Stacks::default();
        }
        let candidates = self.known.entry(top.rsp).or_default();
        let is_same = |known: &&Known| {
            known.rbp.is_none_or(|rbp| rbp == top.rbp)
                && known.words.iter().all(|&(address, value)| top.read(address) == Some(value))
        };
        if let Some(known) = candidates.iter().find(is_same) {
            return frames.extend_from_slice(&known.frames);
        }
        let (words, rbp) = top.walk(|address| visit(address, frames));
        if candidates.len() == MAX_AT_ONE_DEPTH {
            candidates.remove(0);
        } else {
            self.count += 1;
        }
        candidates.push(Known { words: words.into(), rbp, frames: frames[..].into() });
    }
}
