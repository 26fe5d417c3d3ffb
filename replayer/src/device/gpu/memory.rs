//! Device memory at the recorded addresses, and rewarp's own far from them. Memory that was pinned in the
//! recording is device memory here: no host code runs that could tell.

use std::collections::BTreeMap;

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Status};
use rewarp_probes::TABLE_LEN;
use rewarp_trace::{Span, SpanSet};

use crate::Error;

/// The driver honours a wanted address only in these units.
const RESERVATION_UNIT: u64 = 32 << 20;
const MAPPING_UNIT: u64 = 2 << 20;
/// The stash is not made unless this much stays free, for a log, a larger stack and later allocations.
const HEADROOM: u64 = 4 << 30;

const STASH: Span = Span::new(0x2800_0000_0000, 1 << 40);
pub const DEVICE_LOG: Span = Span::new(0x2a00_0000_0000, 512 << 20);
pub const GUARD_TABLE: Span = Span::new(0x2b00_0000_0000, TABLE_LEN);
/// These two are host memory, which outlives a fault.
pub const HOST_LOG: Span = Span::new(0x2c00_0000_0000, 256 << 20);
pub const OFFENDER_LIST: u64 = 0x2d00_0000_0000;

pub struct Memory {
    driver: &'static Driver,
    ordinal: i32,
    reserved: SpanSet,
    live: SpanSet,
    /// What the driver has mapped, by start. A piece stays while any of it is live.
    pieces: BTreeMap<u64, Span>,
    stashed: Vec<Span>,
}

impl Memory {
    pub fn reserve(driver: &'static Driver, ordinal: i32, recorded: &SpanSet) -> Result<Self, Error> {
        let wanted = recorded.iter().chain([STASH, DEVICE_LOG, GUARD_TABLE]);
        let reserved: SpanSet = wanted.map(|span| span.rounded_out(RESERVATION_UNIT)).collect();
        for span in reserved.iter() {
            if !driver.reserve(span.start, span.len)? {
                return Err(Error::AddressesTaken(span.start));
            }
        }
        Ok(Memory {
            driver,
            ordinal,
            reserved,
            live: SpanSet::default(),
            pieces: BTreeMap::new(),
            stashed: Vec::new(),
        })
    }

    /// Addresses that rewarp holds, and those of them at which an access succeeds.
    pub fn reserved_and_backed(&self) -> (&SpanSet, impl Iterator<Item = Span>) {
        (&self.reserved, self.pieces.values().copied())
    }

    fn pieces_in(&self, span: Span) -> Vec<Span> {
        let below = self.pieces.range(..span.end()).rev().map(|(_, piece)| *piece);
        below.take_while(|piece| piece.intersection(span).is_some()).collect()
    }

    pub fn map(&mut self, span: Span) -> Result<(), Error> {
        let whole = span.rounded_out(MAPPING_UNIT);
        for piece in SpanSet::from_iter(self.pieces_in(whole)).missing(whole) {
            self.driver.map(self.ordinal, piece.start, piece.len).map_err(|error| match error.status {
                Status::OUT_OF_MEMORY => Error::Device(format!(
                    "the GPU has no room for {} MiB more of the trace's memory",
                    piece.len >> 20
                )),
                _ => error.into(),
            })?;
            self.pieces.insert(piece.start, piece);
        }
        self.live.insert(span);
        Ok(self.driver.fill(span.start, span.len, 0, 1)?)
    }

    pub fn unmap(&mut self, span: Span) -> Result<(), Error> {
        self.live.remove(span);
        for piece in self.pieces_in(span) {
            if self.live.overlapping(piece).next().is_none() {
                self.driver.synchronize(Handle::NULL)?;
                self.driver.unmap(piece.start, piece.len)?;
                self.pieces.remove(&piece.start);
            }
        }
        Ok(())
    }

    pub fn stash(&mut self, spans: &[Span]) -> Result<bool, Error> {
        self.unmap(STASH)?;
        let len: u64 = spans.iter().map(|span| span.len.next_multiple_of(16)).sum();
        let fits = len + HEADROOM <= self.driver.free_memory()?;
        self.stashed = if fits { spans.to_vec() } else { Vec::new() };
        if fits && len > 0 {
            self.map(Span::new(STASH.start, len))?;
            self.stash_places().try_for_each(|(span, copy)| self.driver.copy(copy, span.start, span.len))?;
        }
        Ok(fits)
    }

    pub fn unstash(&self) -> Result<(), Error> {
        Ok(self.stash_places().try_for_each(|(span, copy)| self.driver.copy(span.start, copy, span.len))?)
    }

    fn stash_places(&self) -> impl Iterator<Item = (Span, u64)> {
        self.stashed.iter().scan(STASH.start, |next, &span| {
            Some((span, std::mem::replace(next, *next + span.len.next_multiple_of(16))))
        })
    }
}
