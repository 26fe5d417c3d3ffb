//! Device memory at the recorded addresses, and rewarp's own far from them. Memory that was pinned in the
//! recording is device memory here: no host code runs that could tell.

use std::collections::BTreeMap;
use std::time::Duration;

use rewarp_driver::abi::{Handle, LIMIT_STACK_SIZE};
pub use rewarp_driver::addresses::{OFFENDER_LIST, QUEUE_COUNTER, QUEUED_RESULTS, SWEEP_FLAGS};
use rewarp_driver::{Driver, Status, addresses};
use rewarp_probes::TABLE_LEN;
use rewarp_trace::{Span, SpanMap, SpanSet};

use super::room::Room;
use crate::Error;
use crate::device::RERUN_SLOT;

/// The driver honours a wanted address only in these units.
const RESERVATION_UNIT: u64 = 32 << 20;
const MAPPING_UNIT: u64 = 2 << 20;
/// A piece is freed only when all of it is dead, so none is larger than this.
const MAX_PIECE: u64 = 256 << 20;
/// The driver needs this much for code and stacks. A trace that would take it gets host memory, up to a limit.
const DRIVER_ROOM: u64 = 1 << 30;
const MAX_SPILLED: u64 = 8 << 30;
/// If the driver wants more, this much is spilled at a time.
const SPILL_STEP: u64 = 2 << 30;

const STASH_SLOT_LEN: u64 = 128 << 30;
const RESTORE_POINTS: Span = Span::new(addresses::RESTORE_POINTS, (RERUN_SLOT as u64 + 1) * STASH_SLOT_LEN);
const SEEKING_POINTS: Span = Span::new(RESTORE_POINTS.start, RERUN_SLOT as u64 * STASH_SLOT_LEN);
pub const DEVICE_LOG: Span = Span::new(addresses::DEVICE_LOG, 512 << 20);
pub const GUARD_TABLE: Span = Span::new(addresses::GUARD_TABLE, TABLE_LEN);
pub const HOST_LOG: Span = Span::new(addresses::HOST_LOG, 256 << 20);
const _: () = assert!(addresses::CONDITIONS == rewarp_trace::conditional::CONDITIONS.start);

pub struct Memory {
    driver: &'static Driver,
    ordinal: i32,
    reserved: SpanSet,
    live: SpanSet,
    /// What the driver has mapped, by start. A piece stays while any of it is live.
    pieces: SpanMap<()>,
    /// The pieces that are host memory.
    spilled: SpanSet,
    /// By slot.
    restore_points: BTreeMap<usize, Vec<Span>>,
}

impl Memory {
    pub fn reserve(driver: &'static Driver, ordinal: i32, recorded: &SpanSet) -> Result<Self, Error> {
        let wanted = recorded.iter().chain([RESTORE_POINTS, DEVICE_LOG, GUARD_TABLE]);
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
            pieces: SpanMap::new(),
            spilled: SpanSet::default(),
            restore_points: BTreeMap::new(),
        })
    }

    /// Addresses that rewarp holds, and those of them at which an access succeeds.
    pub fn reserved_and_backed(&self) -> (&SpanSet, impl Iterator<Item = Span>) {
        (&self.reserved, self.pieces.spans())
    }

    fn pieces_in(&self, span: Span) -> Vec<Span> {
        self.pieces.overlapping(span).collect()
    }

    pub fn map(&mut self, span: Span) -> Result<(), Error> {
        self.back(span)?;
        Ok(self.driver.fill(span.start, span.len, 0, 1)?)
    }

    fn back(&mut self, span: Span) -> Result<(), Error> {
        let whole = span.rounded_out(MAPPING_UNIT);
        let missing = SpanSet::from_iter(self.pieces_in(whole)).missing(whole);
        let needed: u64 = missing.iter().map(|piece| piece.len).sum();
        let mut free = if needed == 0 { u64::MAX } else { self.driver.free_memory()? };
        if needed + DRIVER_ROOM > free && self.drop_restore_points()? {
            free = self.driver.free_memory()?;
        }
        let no_room = || {
            Error::Device(format!("the GPU has no room for {} MiB more of the trace's memory", needed >> 20))
        };
        if needed + self.spilled_len() > free.saturating_sub(DRIVER_ROOM).saturating_add(MAX_SPILLED) {
            return Err(no_room());
        }
        // The driver hands out addresses downwards, so what the program allocated last is what spills.
        let pieces: Vec<_> = missing.into_iter().flat_map(|span| span.pieces(MAX_PIECE)).collect();
        for piece in pieces.into_iter().rev() {
            let has_room = piece.len + DRIVER_ROOM <= free;
            if !has_room && self.driver.map_from_host(self.ordinal, piece.start, piece.len).is_ok() {
                self.spilled.insert(piece);
            } else {
                let mapped = self.driver.map(self.ordinal, piece.start, piece.len);
                mapped.map_err(|error| {
                    if error.status == Status::OUT_OF_MEMORY { no_room() } else { error.into() }
                })?;
                free = free.saturating_sub(piece.len);
            }
            self.pieces.insert(piece, ());
        }
        self.live.insert(span);
        Ok(())
    }

    /// A larger stack takes device memory for every thread that the GPU can hold.
    pub fn set_stack_size(&mut self, size: u64) -> Result<(), Error> {
        self.set_limit(LIMIT_STACK_SIZE, size)
    }

    /// It makes room if the limit needs that.
    pub fn set_limit(&mut self, limit: i32, value: u64) -> Result<(), Error> {
        loop {
            match self.driver.set_limit(limit, value) {
                Err(error)
                    if error.status == Status::OUT_OF_MEMORY
                        && (self.drop_restore_points()? || self.spill()?) => {}
                set => return Ok(set?),
            }
        }
    }

    /// False if they had no memory.
    fn drop_restore_points(&mut self) -> Result<bool, Error> {
        let had_memory = self.pieces.overlapping(RESTORE_POINTS).next().is_some();
        self.restore_points.clear();
        self.unmap(RESTORE_POINTS).map(|()| had_memory)
    }

    /// Moves some of the trace's memory to the host. False if none could be moved.
    fn spill(&mut self) -> Result<bool, Error> {
        let (driver, before) = (self.driver, self.spilled_len());
        let own = Span::between(RESTORE_POINTS.start, GUARD_TABLE.end());
        let pieces =
            self.pieces.spans().filter(|&it| own.intersection(it).is_none() && !self.spilled.covers(it));
        for piece in pieces.collect::<Vec<_>>() {
            if self.spilled_len() + piece.len > MAX_SPILLED.min(before + SPILL_STEP) {
                break;
            }
            let bytes = driver.read(piece.start, piece.len)?;
            driver.unmap(piece.start, piece.len)?;
            if driver.map_from_host(self.ordinal, piece.start, piece.len).is_err() {
                driver.map(self.ordinal, piece.start, piece.len)?;
                driver.write(piece.start, &bytes)?;
                break;
            }
            driver.write(piece.start, &bytes)?;
            self.spilled.insert(piece);
        }
        Ok(self.spilled_len() > before)
    }

    fn spilled_len(&self) -> u64 {
        self.spilled.iter().map(|piece| piece.len).sum()
    }

    pub fn unmap(&mut self, span: Span) -> Result<(), Error> {
        self.live.remove(span);
        for piece in self.pieces_in(span) {
            if self.live.overlapping(piece).next().is_none() {
                self.driver.synchronize(Handle::NULL)?;
                self.driver.unmap(piece.start, piece.len)?;
                self.pieces.remove(piece.start);
                self.spilled.remove(piece);
            }
        }
        Ok(())
    }

    /// Makes room for copies of `spans`, if the device has that to spare, or the host can make up for it in `worth`.
    pub fn map_restore_point(&mut self, slot: usize, spans: &[Span], worth: Duration) -> Result<(), Error> {
        let len = spans
            .iter()
            .map(|span| span.len.next_multiple_of(16))
            .sum::<u64>()
            .next_multiple_of(MAPPING_UNIT);
        let (whole, mapped) = (restore_point_slot(slot), self.mapped_len(restore_point_slot(slot)));
        let wanted = Span::between(whole.start + mapped, whole.start + len);
        self.restore_points.remove(&slot);
        if wanted.len > 0 {
            // The slot for further runs does not compete with those for seeking.
            let taken = if slot == RERUN_SLOT { 0 } else { self.mapped_len(SEEKING_POINTS) };
            let room = Room { free: self.driver.free_memory()?, taken, on_host: Room::of_host(worth) };
            let Some(on_device) = room.on_device(wanted.len).filter(|_| whole.covers(wanted)) else {
                return Ok(());
            };
            if !self.back_if_possible(wanted, wanted.start + on_device / MAPPING_UNIT * MAPPING_UNIT) {
                return self.unmap(whole);
            }
        }
        self.restore_points.insert(slot, spans.to_vec());
        Ok(())
    }

    fn mapped_len(&self, span: Span) -> u64 {
        self.pieces.overlapping(span).map(|piece| piece.len).sum()
    }

    /// With the device's memory up to `boundary`, and the host's beyond. Another process may just have taken it.
    fn back_if_possible(&mut self, span: Span, boundary: u64) -> bool {
        self.live.insert(span);
        let parts = [Span::between(span.start, boundary), Span::between(boundary, span.end())];
        parts.into_iter().flat_map(|part| part.pieces(MAX_PIECE)).all(|piece| {
            let map = if piece.start < boundary { Driver::map } else { Driver::map_from_host };
            map(self.driver, self.ordinal, piece.start, piece.len)
                .map(|()| self.pieces.insert(piece, ()))
                .is_ok()
        })
    }

    pub fn unmap_restore_point(&mut self, slot: usize) -> Result<(), Error> {
        self.restore_points.remove(&slot);
        self.unmap(restore_point_slot(slot))
    }

    /// Each span of a slot, with the address of its copy. They are cut where pieces end, so that no copy is to two kinds of memory.
    pub fn restore_point_places(&self, slot: usize) -> Option<Vec<(Span, u64)>> {
        let places =
            self.restore_points.get(&slot)?.iter().scan(restore_point_slot(slot).start, |next, &span| {
                Some((span, std::mem::replace(next, *next + span.len.next_multiple_of(16))))
            });
        let cut = |(span, copy): (Span, u64)| {
            let parts = self.pieces.overlapping(Span::new(copy, span.len));
            let parts = parts.filter_map(move |piece| piece.intersection(Span::new(copy, span.len)));
            parts.map(move |part| (Span::new(span.start + (part.start - copy), part.len), part.start))
        };
        Some(places.flat_map(cut).collect())
    }
}

fn restore_point_slot(slot: usize) -> Span {
    Span::new(RESTORE_POINTS.start + slot as u64 * STASH_SLOT_LEN, STASH_SLOT_LEN)
}
