//! Memory as a launch found it or left it.

use rewarp_origin::{Allocation, Allocations};
use rewarp_replayer::{Error as Replay, RunPosition, Session, Trust};
use rewarp_trace::history::Fidelity;
use rewarp_trace::{Span, SpanSet};

use super::PIECE;
use crate::{Error, Result};

pub struct State {
    launch: u64,
    after: bool,
    at: RunPosition,
    allocations: Allocations,
    /// Of a pack.
    left_out: SpanSet,
}

impl State {
    /// This replays nothing.
    pub fn of(session: &Session, launch: u64, after: bool) -> Result<State> {
        let at = session.position(launch, after)?;
        let left_out = session.trace().pack()?.map(|pack| pack.left_out).unwrap_or_default();
        Ok(State { launch, after, at, allocations: Allocations::before(session, at)?, left_out })
    }

    /// The live allocations, in order of address. Of one that a pack has in part, each part is a buffer.
    pub fn buffers(&self) -> impl Iterator<Item = (&Allocation, Span)> {
        let parts = |it| self.parts_of(it).into_iter().map(move |span| (it, span));
        self.allocations.live().flat_map(parts)
    }

    fn parts_of(&self, allocation: &Allocation) -> Vec<Span> {
        self.left_out.missing(allocation.span)
    }

    /// From an address to the end of its buffer.
    pub fn rest_of_buffer(&self, address: u64) -> Result<Span> {
        let allocation =
            self.allocations.live_at(address).ok_or(Error::NotAllocated { address, launch: self.launch })?;
        let part = self.parts_of(allocation).into_iter().find(|part| part.contains(address));
        Ok(Span::between(address, part.ok_or(Replay::LeftOut(address))?.end()))
    }

    /// Replay has bytes between allocations too, but they are not the program's. Memory that the program maps itself has
    /// no allocations, and counts wherever it is mapped.
    pub fn is_allocated(&self, address: u64) -> bool {
        self.allocations.live_at(address).is_some() || self.allocations.is_mapped_by_program(address)
    }

    /// Fails unless the trace has all of these bytes, and they are of one allocation.
    pub fn require(&self, span: Span) -> Result<()> {
        let (address, launch) = (span.start, self.launch);
        let last = address.saturating_add(span.len.saturating_sub(1));
        match self.allocations.live_at(address) {
            Some(it) if !it.span.contains(last) => {
                Err(Error::PastAllocation { span, allocation: it.clone().into() })
            }
            _ if let Some(address) = [address, last].into_iter().find(|&it| !self.is_allocated(it)) => {
                Err(Error::NotAllocated { address, launch })
            }
            _ => match self.left_out.overlapping(span).next() {
                Some(gap) => Err(Replay::LeftOut(gap.start.max(address)).into()),
                None => Ok(()),
            },
        }
    }

    /// Of spans that are in order. What cannot be checked is only `replayed`.
    pub fn trust(&self, session: &mut Session, spans: &[Span]) -> Result<Vec<Trust>> {
        match session.trust(self.launch, self.after, spans) {
            Ok(trusts) => Ok(trusts),
            Err(Replay::Interrupted) => Err(Replay::Interrupted.into()),
            Err(error) => Ok(vec![Fidelity::Replayed(error.to_string()).into(); spans.len()]),
        }
    }

    /// A piece at a time.
    pub fn read(&self, session: &mut Session, span: Span) -> impl Iterator<Item = Result<Vec<u8>>> {
        span.pieces(PIECE).map(|piece| Ok(session.read_at(self.at, piece)?))
    }
}
