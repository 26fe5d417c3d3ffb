//! Recognises a native stack that has been walked before. A framework's is a hundred frames deep, and a walk looks
//! up each in turn, in tables that have left the cache since the last launch.

use std::hash::BuildHasher;

use rewarp_trace::FrameId;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::unwind::{InnermostFrame, WalkInputs};

/// These bound the shim's memory, and the time spent on stacks that turn out to differ.
const MAX_STACKS: usize = 4096;
const MAX_AT_ONE_DEPTH: usize = 32;

#[derive(Default)]
pub struct Stacks {
    /// By stack pointer, oldest first.
    known: FxHashMap<u64, Vec<Stack>>,
    count: usize,
}

pub struct Stack {
    /// Every word that the walk depended on, innermost first: its distance above the stack pointer, and its low half.
    words: Box<[(u32, u32)]>,
    rbp: Option<u64>,
    pub frames: Box<[FrameId]>,
    /// Of the frames.
    pub hash: u64,
}

impl Stacks {
    pub fn recall(&self, top: &InnermostFrame) -> Option<&Stack> {
        let mut candidates = self.known.get(&top.rsp)?.iter();
        candidates.find(|stack| stack.rbp.is_none_or(|rbp| rbp == top.rbp) && top.has_words(&stack.words))
    }

    pub fn learn(
        &mut self,
        top: &InnermostFrame,
        WalkInputs { words, rbp }: WalkInputs,
        frames: Vec<FrameId>,
    ) -> &Stack {
        if self.count == MAX_STACKS {
            *self = Stacks::default();
        }
        let candidates = self.known.entry(top.rsp).or_default();
        if candidates.len() == MAX_AT_ONE_DEPTH {
            candidates.remove(0);
        } else {
            self.count += 1;
        }
        let words = words.iter().map(|&(address, word)| ((address - top.rsp) as u32, word as u32)).collect();
        candidates.push_mut(Stack {
            words,
            rbp,
            hash: FxBuildHasher.hash_one(&frames),
            frames: frames.into(),
        })
    }
}
