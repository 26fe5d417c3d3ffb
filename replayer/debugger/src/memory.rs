//! Memory as it was when a thread was at a step.
//!
//! A load is as good a witness as a store: each byte has the value of the latest access that is over.
//! A read costs one pass over the block's accesses.

use std::ops::Range;

use rewarp_trace::Span;
use rewarp_trace::history::{Access, AccessKind, End, Space};

use crate::timeline::Timeline;
use crate::value::{Byte, Doubt, Unknown};

/// Reads global memory as it was before the launch, or says why it cannot.
pub(crate) type Before<'a> = dyn FnMut(Span) -> Result<Vec<u8>, String> + 'a;

pub(crate) struct Memory<'a> {
    pub timeline: Timeline<'a>,
    pub step: u32,
    pub before: &'a mut Before<'a>,
    /// About all that has been read so far.
    pub doubts: Vec<Doubt>,
}

/// An access to some of the bytes in question.
struct Witness<'a> {
    access: &'a Access,
    rank: usize,
    when: When,
    /// Which of those bytes.
    bytes: Range<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum When {
    Past,
    Undecided,
    Future,
}

/// What an access saw or left at an address in its span.
fn byte_of(access: &Access, address: u64) -> Byte {
    let known = access.span.zip(access.value);
    known
        .and_then(|(span, value)| value.get((address - span.start) as usize).copied())
        .ok_or(Unknown::NotLogged)
}

/// The part of `span` that an access tells something about, as indices into it.
fn overlap(access: &Access, space: Space, span: Span) -> Option<Range<usize>> {
    let tells = access.kind != AccessKind::Load || access.value.is_some() && access.span.is_some();
    let common = access.span.unwrap_or(span).intersection(span).filter(|_| access.space == space && tells)?;
    Some((common.start - span.start) as usize..(common.end() - span.start) as usize)
}

impl<'a> Memory<'a> {
    /// What was stored before step `since` belonged to an earlier call.
    pub fn local(&self, span: Span, since: u32) -> Vec<Byte> {
        let mut bytes = vec![Err(Unknown::NotYetSet); span.len as usize];
        for access in
            self.timeline.thread.accesses.iter().filter(|access| (since..self.step).contains(&access.step))
        {
            for index in overlap(access, Space::Local, span).into_iter().flatten() {
                bytes[index] = byte_of(access, span.start + index as u64);
            }
        }
        bytes
    }

    /// Global memory that no kernel changes.
    pub fn constant(&mut self, span: Span) -> Vec<Byte> {
        let mut bytes = vec![Err(Unknown::Unreadable); span.len as usize];
        for excerpt in &self.timeline.block.capture.memory {
            let Some(common) = span.intersection(Span::new(excerpt.address, excerpt.bytes.len() as u64))
            else {
                continue;
            };
            for address in common.start..common.end() {
                bytes[(address - span.start) as usize] =
                    Ok(excerpt.bytes[(address - excerpt.address) as usize]);
            }
        }
        if bytes.iter().any(Result::is_err) {
            match (self.before)(span) {
                Ok(read) => bytes.iter_mut().zip(read).for_each(|(byte, read)| *byte = Ok(read)),
                Err(cause) => self.doubt(Doubt::Unreadable(cause)),
            }
        }
        bytes
    }

    /// Shared or global memory.
    pub fn common(&mut self, space: Space, span: Span) -> Vec<Byte> {
        let (len, own) = (span.len as usize, self.timeline.rank);
        let witnesses = self.witnesses(space, span);
        let (mut latest, mut next) = (vec![None::<&Witness>; len], vec![None::<&Witness>; len]);
        for witness in &witnesses {
            let Access { began, ended, kind, .. } = *witness.access;
            for index in witness.bytes.clone() {
                if witness.when == When::Past {
                    let rank = |witness: &Witness| (witness.access.ended, witness.rank == own);
                    if latest[index].is_none_or(|known| rank(known) <= (ended, witness.rank == own)) {
                        latest[index] = Some(witness);
                    }
                } else {
                    // A load counts as next only if it was over before any store began.
                    let time =
                        |kind, began, ended| if kind == AccessKind::Load { (ended, 1) } else { (began, 0) };
                    let known = next[index].map(|known| known.access);
                    if known.is_none_or(|known| {
                        time(kind, began, ended) < time(known.kind, known.began, known.ended)
                    }) {
                        next[index] = Some(witness);
                    }
                }
            }
        }
        let mut bytes = match space {
            Space::Global if latest.iter().any(Option::is_none) => self.constant(span),
            _ => vec![Err(Unknown::NotYetSet); len],
        };
        let value = |witness: &Witness, index: usize| byte_of(witness.access, span.start + index as u64);
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = latest[index].map_or(*byte, |witness| value(witness, index));
            let is_later = |load: &Access| latest[index].is_none_or(|last| load.began >= last.access.ended);
            let load =
                next[index].filter(|next| next.access.kind == AccessKind::Load && is_later(next.access));
            if byte.is_ok() && load.is_some_and(|load| value(load, index) != *byte) {
                *byte = Err(Unknown::ChangedOutside);
            }
        }
        for witness in &witnesses {
            for index in witness.bytes.clone() {
                let contends = match witness.when {
                    When::Past => latest[index].is_some_and(|last| {
                        last.rank != witness.rank && is_simultaneous(witness.access, last.access)
                    }),
                    When::Undecided => witness.access.kind != AccessKind::Load,
                    When::Future => false,
                };
                if contends && value(witness, index) != bytes[index] {
                    bytes[index] =
                        Err(if witness.when == When::Past { Unknown::Contended } else { Unknown::Unordered });
                }
            }
        }
        let mut seen_by_others =
            bytes.iter().zip(&latest).filter(|(byte, _)| **byte != Err(Unknown::Unreadable));
        if seen_by_others.any(|(_, latest)| latest.is_none_or(|witness| witness.rank != own)) {
            self.doubt_writers(space);
        }
        bytes
    }

    fn witnesses(&self, space: Space, span: Span) -> Vec<Witness<'a>> {
        let mut witnesses = Vec::new();
        for other in self.timeline.block.threads() {
            let mut undecided = None;
            for access in &other.thread.accesses {
                let Some(bytes) = overlap(access, space, span) else { continue };
                let when = match undecided.get_or_insert_with(|| self.timeline.undecided(self.step, other)) {
                    range if access.step < range.start => When::Past,
                    range if access.step < range.end => When::Undecided,
                    _ => When::Future,
                };
                witnesses.push(Witness { access, rank: other.rank, when, bytes });
            }
        }
        witnesses
    }

    fn doubt_writers(&mut self, space: Space) {
        let (timeline, step) = (self.timeline, self.step);
        if space == Space::Global && timeline.block.launch.grid.volume() > 1 {
            self.doubt(Doubt::OtherBlocks);
        }
        let mut cut_short = timeline.block.threads().filter(|other| other.thread.end == End::LogFull);
        if cut_short.any(|other| timeline.undecided(step, other).end == other.len()) {
            self.doubt(Doubt::UnloggedSteps);
        }
    }

    fn doubt(&mut self, doubt: Doubt) {
        if !self.doubts.iter().any(|known| std::mem::discriminant(known) == std::mem::discriminant(&doubt)) {
            self.doubts.push(doubt);
        }
    }
}

/// For two accesses, of which `first` ended no later than `second`. Lanes of one instruction have equal
/// ticks, even where the clock stands still meanwhile.
fn is_simultaneous(first: &Access, second: &Access) -> bool {
    first.ended > second.began || (first.began, first.ended) == (second.began, second.ended)
}
