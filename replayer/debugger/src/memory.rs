//! Memory as it was when a thread was at a step.
//!
//! A load is as good a witness as a store: each byte has the value of the latest access that is over.
//! A read costs one pass over the block's accesses.

use std::ops::Range;

use rewarp_trace::Span;
use rewarp_trace::history::{Access, AccessKind, End, Form, Space};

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

/// What the witnesses say of one byte.
#[derive(Clone, Copy, Default)]
struct Evidence<'a> {
    /// Of those that are over.
    latest: Option<&'a Witness<'a>>,
    /// The reading thread's latest.
    own: Option<&'a Access>,
    /// The first of those that are not surely over.
    next: Option<&'a Access>,
}

impl<'a> Evidence<'a> {
    /// Each thread's witnesses come in order of step.
    fn hear(&mut self, witness: &'a Witness, is_own: bool) {
        // A load is first only if it was over before any store began.
        let turn = |access: &Access| match access.kind {
            AccessKind::Load => (access.ended, 1),
            _ => (access.began, 0),
        };
        if witness.when == When::Past {
            self.latest =
                self.latest.filter(|known| known.access.ended > witness.access.ended).or(Some(witness));
            self.own = is_own.then_some(witness.access).or(self.own);
        } else if self.next.is_none_or(|known| turn(witness.access) < turn(known)) {
            self.next = Some(witness.access);
        }
    }

    /// The next access, if it is a load that began after all earlier ones were over.
    fn next_load(&self) -> Option<&'a Access> {
        let follows = |load: &Access| self.latest.is_none_or(|latest| load.began >= latest.access.ended);
        self.next.filter(|next| next.kind == AccessKind::Load && follows(next))
    }

    /// What atomics left, as the next load got it. It holds only where the history has every store.
    fn left_by_atomics(&self, address: u64) -> Option<u8> {
        self.latest.filter(|latest| latest.access.kind == AccessKind::Atomic)?;
        byte_of(self.next_load()?, address).ok()
    }

    fn value(&self, address: u64, initial: Byte) -> Byte {
        let value = self.latest.map_or(initial, |latest| byte_of(latest.access, address))?;
        match self.next_load() {
            Some(load) if byte_of(load, address).is_ok_and(|got| got != value) => {
                Err(Unknown::ChangedOutside)
            }
            _ => Ok(value),
        }
    }

    /// Why this witness, rather than the latest, may have had the last word.
    fn rival(&self, witness: &Witness, form: Form) -> Option<Unknown> {
        // The lanes of one instruction have equal ticks, even where the clock stands still meanwhile.
        let ticks = |access: &Access| (access.began, access.ended);
        // In a history of PTX, the lanes of an atomic act in order, and the last of them is the latest.
        let in_order = form == Form::Ptx && witness.access.kind == AccessKind::Atomic;
        let overlaps = |latest: &Access| {
            witness.access.ended > latest.began || ticks(witness.access) == ticks(latest) && !in_order
        };
        match (witness.when, self.latest) {
            (When::Undecided, _) if witness.access.kind != AccessKind::Load => Some(Unknown::Unordered),
            (When::Past, Some(latest)) if latest.rank != witness.rank && overlaps(latest.access) => {
                Some(Unknown::Contended)
            }
            _ => None,
        }
    }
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
        let witnesses = self.witnesses(space, span);
        let mut evidence = vec![Evidence::default(); span.len as usize];
        for witness in &witnesses {
            let is_own = witness.rank == self.timeline.rank;
            evidence[witness.bytes.clone()].iter_mut().for_each(|evidence| evidence.hear(witness, is_own));
        }
        let mut bytes = match space {
            Space::Global if evidence.iter().any(|evidence| evidence.latest.is_none()) => self.constant(span),
            _ => vec![Err(Unknown::NotYetSet); evidence.len()],
        };
        let address = |index: usize| span.start.wrapping_add(index as u64);
        let mut is_firsthand = true;
        for (index, (byte, evidence)) in bytes.iter_mut().zip(&evidence).enumerate() {
            *byte = evidence.value(address(index), *byte);
            is_firsthand &=
                byte.is_err() || evidence.own.is_some_and(|own| byte_of(own, address(index)) == *byte);
        }
        let block = self.timeline.block;
        let is_complete = space == Space::Shared && block.threads().all(|it| it.thread.end != End::LogFull);
        let settled = |index: usize| evidence[index].left_by_atomics(address(index)).filter(|_| is_complete);
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = settled(index).map_or(*byte, Ok);
        }
        for witness in &witnesses {
            for index in witness.bytes.clone() {
                if let Some(why) = evidence[index].rival(witness, block.code().form)
                    && byte_of(witness.access, address(index)) != bytes[index]
                    && (why == Unknown::Unordered || settled(index).is_none())
                {
                    bytes[index] = Err(why);
                }
            }
        }
        if !is_firsthand || bytes.contains(&Err(Unknown::NotYetSet)) {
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

    pub fn doubt(&mut self, doubt: Doubt) {
        if !self.doubts.iter().any(|known| std::mem::discriminant(known) == std::mem::discriminant(&doubt)) {
            self.doubts.push(doubt);
        }
    }
}
