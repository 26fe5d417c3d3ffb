//! Which addresses are part of the recorded state.

pub(crate) mod arrays;
pub(crate) mod exchanges;
pub(crate) mod exports;
pub(crate) mod managed;
pub(crate) mod peers;
pub(crate) mod pinned;
pub(crate) mod reach;
pub(crate) mod watched;

use std::collections::HashMap;
use std::time::Duration;

use rewarp_driver::abi::Handle;
use rewarp_driver::heap::{DRIVER_ADDRESSES, Heap};
use rewarp_driver::pages::Page;
use rewarp_trace::{ContextId, Event, MemoryKind, Origin, Rect, Span, SpanMap, SpanSet, StreamId, page};

use super::contexts::Context;
use super::{Recording, relaxed, within};
use crate::interpose::driver;

/// The driver maps device memory in blocks of this size, and a kernel can use all of a block, so whole
/// blocks are recorded: an overrun then replays as it happened.
pub const BLOCK: u64 = 2 << 20;
const PATIENCE_FOR_POOL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Memory {
    allocations: SpanMap<MemoryKind>,
    /// For each block, how many allocations reach into it.
    block_users: HashMap<u64, u32>,
    blocks: SpanSet,
    /// Blocks whose last allocation was freed in stream order. Their pool hands them out again as they are,
    /// but may give them back whenever the host waits, so they are let go then, and before any hash point.
    retired: SpanSet,
    /// All but device memory. Neighbours stay apart so that their pages keep their bounds.
    regions: SpanMap<MemoryKind>,
    /// The destination of a copy that is under way, if the driver does not know it.
    pageable_destination: Option<Rect>,
}

impl Memory {
    pub fn spans(&self) -> Vec<Span> {
        self.blocks.iter().chain(self.regions.spans()).collect()
    }

    /// Those that are sure to stay mapped until the program frees them, in order.
    pub fn lasting_spans(&self) -> Vec<Span> {
        let blocks = self.blocks.iter().flat_map(|span| self.retired.missing(span));
        let mut spans: Vec<_> = blocks.chain(self.regions.spans()).collect();
        spans.sort_unstable();
        spans
    }

    pub fn has_arrays(&self) -> bool {
        self.regions.iter().any(|(_, kind)| *kind == MemoryKind::Array)
    }

    pub fn host_regions(&self) -> impl Iterator<Item = Span> {
        let is_on_host = |kind| matches!(kind, MemoryKind::Pinned | MemoryKind::Managed);
        self.regions.iter().filter(move |&&(_, kind)| is_on_host(kind)).map(|(span, _)| *span)
    }

    pub fn has_blocks(&self, span: Span) -> bool {
        self.blocks.covers(span)
    }

    pub fn has_lasting_blocks(&self, span: Span) -> bool {
        self.blocks.covers(span) && self.retired.overlapping(span).next().is_none()
    }

    /// The mapped parts of `span`.
    pub fn blocks_in(&self, span: Span) -> impl Iterator<Item = Span> {
        self.blocks.overlapping(span).filter_map(move |hit| hit.intersection(span))
    }

    /// The allocation or variable at `address`; or else, as in virtual memory, all the blocks around it.
    pub fn container_of(&self, address: u64) -> Option<Span> {
        let region = || self.region_at(address).map(|(span, _)| span);
        let unallocated =
            || self.blocks.overlapping(Span::new(address, 1)).next().filter(|it| !self.has_allocations(*it));
        self.allocation_at(address).or_else(region).or_else(unallocated)
    }

    fn has_allocations(&self, span: Span) -> bool {
        self.allocations.starts_in(span).next().is_some()
    }

    /// All that [`Memory::container_of`] gives.
    pub fn containers(&self) -> impl Iterator<Item = Span> {
        let variables = self.regions.iter().filter(|(_, kind)| *kind == MemoryKind::Variable);
        let named = self.allocations.iter().chain(variables).map(|(span, _)| *span);
        named.chain(self.blocks.iter().filter(|span| !self.has_allocations(*span)))
    }

    pub fn allocation_at(&self, address: u64) -> Option<Span> {
        self.allocations.span_at(address)
    }

    pub fn region_at(&self, address: u64) -> Option<(Span, MemoryKind)> {
        self.regions.at(address).copied()
    }

    pub fn pinned_at(&self, address: u64) -> Option<Span> {
        self.region_at(address).filter(|(_, kind)| *kind == MemoryKind::Pinned).map(|(span, _)| span)
    }

    pub fn place(&self, rect: Rect) -> Residence {
        match self.region_at(rect.start) {
            Some((span, MemoryKind::Pinned)) if span.covers(rect.bounds()) => Residence::Pinned,
            Some((_, MemoryKind::Pinned)) => Residence::Pageable,
            Some(_) => Residence::Device,
            None if self.blocks.covers(rect.bounds()) => Residence::Device,
            None if self.pageable_destination == Some(rect) => Residence::Pageable,
            None if driver().knows_address(rect.start) => Residence::Unrecorded,
            None => Residence::Pageable,
        }
    }

    /// Asking the driver about an address takes about a microsecond. Before a copy that waits, the GPU is still
    /// busy and that costs nothing; after it, the GPU would idle meanwhile.
    pub(super) fn note_destination(&mut self, to: Option<Rect>) {
        self.pageable_destination = None;
        self.pageable_destination = to.filter(|&to| self.place(to) == Residence::Pageable);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Residence {
    Device,
    Pinned,
    Pageable,
    /// It came from a call that is not recorded.
    Unrecorded,
}

pub fn pages_of(spans: &[Span]) -> Vec<Page> {
    page::pages_of(spans).map(|page| (page.start, page.len)).collect()
}

impl Recording {
    pub fn allocate(&mut self, span: Span) {
        if span.len == 0 || !self.enter_context() {
            return;
        }
        self.release_retired_blocks();
        let new = self.use_blocks(span);
        self.log_contents(&new, Origin::Leftover);
    }

    /// New blocks of a pool are the program's only from this point of the stream on, so reading what they
    /// hold has to wait for that.
    pub fn allocate_in_stream(&mut self, span: Span, stream: Handle) {
        let new = if span.len == 0 { Vec::new() } else { self.use_blocks(span) };
        if new.is_empty() || within(PATIENCE_FOR_POOL, || relaxed(|| driver().is_idle(stream)) != Ok(false)) {
            self.log_contents(&new, Origin::Leftover);
        } else {
            self.unsupported("the leftover bytes of a pool's block, whose stream stayed busy");
        }
    }

    /// Memory of another process's. Its contents are logged when work first reaches it.
    pub(super) fn map_import(&mut self, span: Span) {
        self.release_retired_blocks();
        self.map_region(span, MemoryKind::Device);
        self.note_allocation(span, MemoryKind::Device);
        self.share(span);
    }

    /// Notes an allocation, and gives the blocks that it has added to the state.
    fn use_blocks(&mut self, span: Span) -> Vec<Span> {
        let blocks = span.rounded_out(BLOCK);
        for block in blocks.pieces(BLOCK) {
            *self.memory.block_users.entry(block.start).or_default() += 1;
        }
        self.memory.retired.remove(blocks);
        let new = self.map_blocks(blocks);
        self.note_allocation(span, MemoryKind::Device);
        new
    }

    /// Before the first kernel that may call `malloc` or `free`. Any earlier, and the program could no longer
    /// set the heap's size.
    pub(super) fn map_heap(&mut self) {
        let Some(context) = self.contexts.active_mut() else { return };
        if std::mem::replace(&mut context.has_heap, true) {
            return;
        }
        let is_first = context.id.0 == 0;
        let heap =
            is_first.then(|| Context::run(context.handle, || Heap::find(driver()).map(|it| it.addresses)));
        match heap {
            Some(Ok(heap)) if DRIVER_ADDRESSES.contains(&heap.start) => {
                let span = Span::between(heap.start, heap.end);
                self.map_region(span, MemoryKind::Heap);
                self.log_contents(&[span], Origin::Initializer);
            }
            Some(Err(error)) if error.status.is_fault() => self.own_call_failed(error),
            _ => self.unsupported("a heap for device-side malloc that replay cannot place"),
        }
    }

    pub fn pin(&mut self, span: Span) {
        // Memory that kernels see at another address is left as ordinary host memory.
        if span.len > 0 && self.enter_context() && driver().device_address_of(span.start) == Ok(span.start) {
            self.map_region(span, MemoryKind::Pinned);
            self.note_allocation(span, MemoryKind::Pinned);
            self.note_pinned(span);
        }
    }

    pub(super) fn note_allocation(&mut self, span: Span, kind: MemoryKind) {
        self.memory.allocations.insert(span, kind);
        self.log.event(Event::Allocate { span, kind });
    }

    pub fn free(&mut self, address: u64) {
        if self.memory.allocations.has_start(address) {
            self.will_drain();
            self.shield_allocation(address, None);
            // It may be the last chance to see what the kernels left there.
            self.offer_hash_point();
            self.free_in_stream(address);
            self.release_retired_blocks();
        }
    }

    /// Before an allocation is freed, in the order of a stream or at once.
    pub fn shield_allocation(&mut self, address: u64, ordered: Option<StreamId>) {
        if let Some(span) = self.memory.allocation_at(address) {
            self.shield_from_copies(span.rounded_out(BLOCK), ordered);
        }
    }

    /// Freeing waits for the device, and programs rely on that.
    pub fn after_free(&mut self) {
        self.reclaim_lent(None);
        self.reclaim_managed();
    }

    pub fn free_in_stream(&mut self, address: u64) {
        let Some((span, kind)) = self.memory.allocations.remove(address) else { return };
        self.release_held();
        self.log.event(Event::Free { address });
        self.forget_import(address);
        self.exports.forget(address);
        self.pointers.forget(span);
        if kind != MemoryKind::Device || self.memory.regions.has_start(address) {
            return self.unmap(span);
        }
        if span.len < BLOCK && self.watched.shared_at(address).is_some() {
            // Its block may stay, with what a peer left there.
            self.log_pages(&pages_of(&[span]), Origin::Shared);
        }
        self.watched.forget(span);
        for block in span.rounded_out(BLOCK).pieces(BLOCK) {
            match self.memory.block_users.remove(&block.start).unwrap_or(1) - 1 {
                0 => self.memory.retired.insert(block),
                users => drop(self.memory.block_users.insert(block.start, users)),
            }
        }
    }

    pub(super) fn release_retired_blocks(&mut self) {
        std::mem::take(&mut self.memory.retired).iter().for_each(|span| self.unmap_shielded(span));
    }

    pub(super) fn map_blocks(&mut self, blocks: Span) -> Vec<Span> {
        let new = self.memory.blocks.missing(blocks);
        for &span in &new {
            self.memory.blocks.insert(span);
            self.map(span, MemoryKind::Device);
        }
        new
    }

    pub(super) fn unmap_blocks(&mut self, span: Span) {
        let mapped: Vec<_> = self.memory.blocks_in(span).collect();
        mapped.into_iter().for_each(|span| self.unmap(span));
    }

    pub(super) fn map_region(&mut self, span: Span, kind: MemoryKind) {
        self.memory.regions.insert(span, kind);
        if matches!(kind, MemoryKind::Pinned | MemoryKind::Managed) {
            self.pointers.of_note.add(span);
        }
        self.map(span, kind);
    }

    fn map(&mut self, span: Span, kind: MemoryKind) {
        if let Some(context) = self.contexts.active_mut() {
            context.spans.insert(span);
        }
        self.log.event(Event::Map { span, kind });
    }

    /// Logs what these pages hold as an input.
    pub(super) fn log_pages(&mut self, pages: &[Page], origin: Origin) {
        self.read_pages(pages, |log, address, bytes| {
            let to = Span::new(address, bytes.len() as u64).into();
            log.event_with(bytes, |data| Event::Write { to, data, origin });
        });
    }

    /// Logs what newly mapped memory holds, apart from pages of zeros.
    pub(super) fn log_contents(&mut self, spans: &[Span], origin: Origin) {
        let mut pages = pages_of(spans);
        let mut hashes = self.hash_pages(&pages).unwrap_or_default().into_iter();
        pages.retain(|_| hashes.next().is_some_and(|hash| hash != page::ZERO_HASH));
        self.log_pages(&pages, origin);
    }

    /// Before the driver lets go of `span`.
    pub(super) fn unmap(&mut self, span: Span) {
        self.shield_from_copies(span, None);
        self.unmap_shielded(span);
    }

    fn unmap_shielded(&mut self, span: Span) {
        self.withdraw_hash_points();
        self.memory.blocks.remove(span);
        self.memory.regions.remove(span.start);
        self.managed.forget(span.start);
        self.contexts.all.iter_mut().for_each(|context| context.spans.remove(span));
        self.exchanges.forget_contents_of(span);
        self.pinned.forget(span);
        self.pointers.forget(span);
        self.watched.forget(span);
        self.log.event(Event::Unmap { span });
    }

    pub(super) fn unmap_all_of(&mut self, context: ContextId) {
        let Some(owned) = self.contexts.get(context).map(|context| context.spans.clone()) else { return };
        let addresses = self
            .memory
            .allocations
            .spans()
            .map(|span| span.start)
            .filter(|&it| owned.covers(Span::new(it, 1)));
        addresses.collect::<Vec<_>>().into_iter().for_each(|address| self.free_in_stream(address));
        self.release_retired_blocks();
        let regions = self.memory.regions.spans().filter(|&span| owned.covers(span));
        regions.collect::<Vec<_>>().into_iter().for_each(|span| self.unmap(span));
        owned.iter().for_each(|span| self.unmap_blocks(span));
    }
}
