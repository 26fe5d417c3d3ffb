//! Which managed addresses are in use, and what is behind them for the GPU: device memory if there is room and every
//! device can reach it, and else the host's.

use std::collections::BTreeSet;

use rewarp_driver::abi::Handle;
use rewarp_driver::addresses::{MANAGED, MANAGED_ALLOCATIONS, MANAGED_VARIABLES};
use rewarp_driver::{CallError, Status};
use rewarp_trace::procfs::MemoryLimits;
use rewarp_trace::{Span, SpanMap, SpanSet, page};

use super::work::Uses;
use super::{PAGE, Pager, Result};
use crate::host::shadow::Protection;
use crate::mode;
use crate::real::{driver, relaxed};
use crate::state::drain;
use crate::state::memory::BLOCK;
use crate::state::results::tail;

/// Memory moves to the host in mappings of up to this size.
const MAPPING_BYTES: u64 = 256 << 20;
/// Left for what the driver allocates by itself: this much, or this share of the card.
const LEFT_FREE: (u64, u64) = (1 << 30, 8);
/// The emulator holds a descriptor for each mapping that can be exported.
const EMULATED_EXPORTS: usize = 64;
/// The most that the pager's own context is taken to hold.
const CONTEXT_BYTES: u64 = 1 << 30;
const NO_ROOM: CallError = CallError { call: "cuMemAllocManaged", status: Status::OUT_OF_MEMORY };

pub struct Arena {
    /// By their whole pages.
    pub allocations: SpanMap<Allocation>,
    /// Whole blocks, for one large allocation or for small ones of one context. Each has its count of allocations.
    chunks: SpanMap<u32>,
    /// The device that holds each, or `None` for the host.
    mappings: SpanMap<Option<i32>>,
    mapping_count: usize,
    unused: SpanSet,
    /// Room in the chunks of small allocations, least first. Neighbours are not joined; an empty chunk goes as a whole.
    slots: BTreeSet<Slot>,
    next_variable: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    context: usize,
    len: u64,
    start: u64,
    is_reused: bool,
}

pub struct Allocation {
    pub span: Span,
    /// `None` for a variable.
    pub context: Option<Handle>,
    /// The number of the latest work when it was made. While that is the latest, the host's copy is right.
    pub made_after: u64,
    pub uses: Uses,
}

impl Default for Arena {
    fn default() -> Self {
        let (allocations, chunks, mappings, slots) = Default::default();
        let unused = SpanSet::from_iter([Span::between(MANAGED_ALLOCATIONS, MANAGED.end)]);
        Arena {
            allocations,
            chunks,
            mappings,
            mapping_count: 0,
            unused,
            slots,
            next_variable: MANAGED_VARIABLES,
        }
    }
}

impl Arena {
    pub fn add(&mut self, span: Span, context: Option<Handle>, made_after: u64) {
        let allocation = Allocation { span, context, made_after, uses: Uses::default() };
        self.allocations.insert(span.rounded_out(PAGE), allocation);
    }

    /// Gives its pages and its context. Variables stay.
    pub fn remove(&mut self, start: u64) -> Option<(Span, Handle)> {
        let context = self.allocations.at(start)?.1.context?;
        self.allocations.remove(start).map(|(pages, _)| (pages, context))
    }

    pub fn variables(&self) -> Vec<Span> {
        self.allocations.spans().take_while(|it| it.start < MANAGED_ALLOCATIONS).collect()
    }

    pub fn allocations_of(&self, context: Handle) -> Vec<u64> {
        self.allocations.iter().filter(|(_, it)| it.context == Some(context)).map(|it| it.0.start).collect()
    }

    pub fn chunks(&self) -> impl Iterator<Item = Span> {
        self.chunks.spans()
    }

    pub fn chunk_at(&self, address: u64) -> Option<Span> {
        self.chunks.span_at(address)
    }
}

impl Pager {
    /// Also tells whether an earlier allocation may have left bytes there.
    pub(super) fn take_addresses(&mut self, size: u64, context: Handle) -> Result<(Span, bool)> {
        let len = size.checked_next_multiple_of(PAGE).ok_or(NO_ROOM)?;
        let least = Slot { context: context.0, len, start: 0, is_reused: false };
        let found = self.arena.slots.range(least..).next().filter(|it| it.context == context.0).copied();
        let slot = match found {
            Some(slot) => slot,
            None => {
                let whole = len.checked_next_multiple_of(BLOCK).ok_or(NO_ROOM)?;
                let start = self.arena.unused.iter().find(|it| it.len >= whole).ok_or(NO_ROOM)?.start;
                self.add_chunk(Span::new(start, whole))?;
                Slot { start, len: if len < BLOCK { BLOCK } else { len }, ..least }
            }
        };
        self.arena.slots.remove(&slot);
        self.arena.slots.extend((slot.len > len).then_some(Slot {
            len: slot.len - len,
            start: slot.start + len,
            ..slot
        }));
        self.arena.chunks.at_mut(slot.start).into_iter().for_each(|(_, count)| *count += 1);
        Ok((Span::new(slot.start, size), slot.is_reused))
    }

    /// They are the same in every run that loads the same images.
    pub(super) fn take_variable_addresses(&mut self, size: u64) -> Result<Span> {
        let span = Span::new(self.arena.next_variable, size);
        if span.end() > MANAGED_ALLOCATIONS {
            return Err(NO_ROOM);
        }
        let new = Span::between(span.start.next_multiple_of(BLOCK), span.end().next_multiple_of(BLOCK));
        if new.len > 0 {
            self.add_chunk(new)?;
        }
        self.arena.next_variable = span.end().next_multiple_of(page::SIZE);
        Ok(span)
    }

    pub(super) fn give_back_addresses(&mut self, pages: Span, context: Handle) {
        let Some((chunk, count)) = self.arena.chunks.at_mut(pages.start) else { return };
        *count -= 1;
        if *count > 0 {
            self.arena.slots.insert(Slot {
                context: context.0,
                len: pages.len,
                start: pages.start,
                is_reused: true,
            });
            return;
        }
        if pages.len < BLOCK {
            self.arena.slots.retain(|slot| !chunk.contains(slot.start));
        }
        self.arena.chunks.remove(chunk.start);
        self.unmap_on_device(chunk);
        self.shadow.unmap(chunk);
        self.arena.unused.insert(chunk);
    }

    fn add_chunk(&mut self, chunk: Span) -> Result<()> {
        let device = driver().current_device()?;
        let mapped = relaxed(|| {
            let mut rest = chunk;
            while rest.len > 0 {
                let room = room_on(device, rest.len.min(MAPPING_BYTES))? / BLOCK * BLOCK;
                let mapping = Span::new(
                    rest.start,
                    rest.len.min(MAPPING_BYTES).min(if room > 0 { room } else { u64::MAX }),
                );
                if room == 0 || self.map(mapping, device, true).is_err() {
                    self.map(mapping, device, false)?;
                }
                rest = Span::between(mapping.end(), rest.end());
            }
            self.clear(chunk)?;
            self.shadow.map(chunk).then_some(()).ok_or(NO_ROOM)
        });
        mapped.inspect_err(|_| self.unmap_on_device(chunk))?;
        if mode::is_rerun() {
            self.shadow.protect(chunk, Protection::Writable);
        }
        self.arena.unused.remove(chunk);
        self.arena.chunks.insert(chunk, 0);
        Ok(())
    }

    fn clear(&mut self, chunk: Span) -> Result<()> {
        self.work.refresh();
        let zeros = self.work.may_fill_gpu().then(|| vec![0; BLOCK as usize]);
        self.channels.with_any(&self.work, |channel| {
            match zeros {
                Some(zeros) => {
                    chunk.pieces(BLOCK).try_for_each(|block| channel.write(block.start, &zeros))?
                }
                None => channel.clear(chunk.start, chunk.len)?,
            }
            channel.finish()
        })
    }

    fn map(&mut self, mapping: Span, device: i32, is_on_device: bool) -> Result<()> {
        let Span { start, len } = mapping;
        if is_on_device {
            // A second process reads the last state through an exported handle.
            let may_export = !mode::is_emulated() || self.arena.mapping_count < EMULATED_EXPORTS;
            if !may_export || driver().map_exportable(device, start, len).is_err() {
                driver().map(device, start, len)?;
            }
        } else {
            // The system kills a process that pins all of its memory.
            (len <= MemoryLimits::of(std::process::id()).left() / 2).then_some(()).ok_or(NO_ROOM)?;
            driver().map_from_host(device, start, len).map_err(|_| NO_ROOM)?;
        }
        let mut others = self.channels.devices().into_iter().filter(|&other| other != device);
        let allowed = others.try_for_each(|other| driver().allow_access(other, start, len));
        allowed.inspect_err(|_| _ = driver().unmap(start, len))?;
        self.arena.mappings.insert(mapping, is_on_device.then_some(device));
        self.arena.mapping_count += 1;
        Ok(())
    }

    fn unmap_on_device(&mut self, span: Span) {
        for (mapping, _) in self.arena.mappings.remove_starting_in(span) {
            let _ = relaxed(|| driver().unmap(mapping.start, mapping.len));
            self.arena.mapping_count -= 1;
        }
    }

    /// Lets a new device use all managed memory. What it cannot reach on a peer goes to the host.
    pub(super) fn admit(&mut self, device: i32) -> Result<()> {
        for (mapping, holder) in self.arena.mappings.iter().copied().collect::<Vec<_>>() {
            if let Err(error) = driver().allow_access(device, mapping.start, mapping.len) {
                let holder = holder.filter(|_| self.work.falls_idle()).ok_or(error)?;
                self.move_to_host(mapping, holder)?;
            }
        }
        Ok(())
    }

    /// With no work in flight.
    fn move_to_host(&mut self, mapping: Span, device: i32) -> Result<()> {
        let mut bytes = Vec::with_capacity(mapping.len as usize);
        self.channels.with_any(&self.work, |it| {
            it.read(mapping.start, mapping.len, |_, part| bytes.extend_from_slice(part))
        })?;
        self.unmap_on_device(mapping);
        let moved = self.map(mapping, device, false);
        moved.or_else(|_| self.map(mapping, device, true))?;
        self.channels
            .with_any(&self.work, |it| it.write(mapping.start, &bytes).and_then(|()| it.finish()))
            .and(moved)
    }

    /// For an allocation of the program's that has failed, as the driver would evict managed memory. True if it moved any.
    /// Nothing is moved for one that cannot fit anyway, since programs probe for the largest that does.
    pub fn make_room(&mut self, size: u64) -> bool {
        let (Ok(device), Ok(free)) = (driver().current_device(), driver().free_memory()) else {
            return false;
        };
        let held: Vec<_> =
            self.arena.mappings.iter().filter(|it| it.1 == Some(device)).map(|it| it.0).collect();
        let own = if self.channels.has_own() { CONTEXT_BYTES } else { 0 };
        let may_fit = size <= free + own + held.iter().map(|it| it.len).sum::<u64>();
        let largest = held.into_iter().max_by_key(|it| it.len).filter(|_| may_fit && self.work.falls_idle());
        largest.is_some_and(|mapping| relaxed(|| self.move_to_host(mapping, device)).is_ok())
            || own > 0 && may_fit && self.work.falls_idle() && self.channels.give_up_own()
    }
}

pub fn mappings_on_device() -> Vec<Span> {
    super::with(|pager| pager.arena.mappings.iter().filter(|it| it.1.is_some()).map(|it| it.0).collect())
}

/// The bytes that managed memory may take. The recorder gives back what it has borrowed if they are fewer than `wanted`.
fn room_on(device: i32, wanted: u64) -> Result<u64> {
    let left_free = LEFT_FREE.0.min(driver().total_memory(device)? / LEFT_FREE.1);
    let room = || driver().free_memory().map(|free| free.saturating_sub(left_free));
    if room()? < wanted {
        drain::stop();
        tail::make_room();
    }
    room()
}
