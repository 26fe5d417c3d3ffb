//! Which addresses are part of the recorded state, and the copies and fills among them.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

use rewarp_driver::abi::{LOCATION_DEVICE, MemAccess};
use rewarp_driver::pages::Page;
use rewarp_trace::{Event, MemoryKind, Origin, Rect, Span, SpanSet, StreamId, page};

use super::Recording;
use crate::host;
use crate::interpose::driver;

/// The driver maps device memory in blocks of this size, and a kernel can use all of a block, so whole
/// blocks are recorded: an overrun then replays as it happened.
const BLOCK: u64 = 2 << 20;

#[derive(Default)]
pub struct Memory {
    allocations: HashMap<u64, (Span, MemoryKind)>,
    /// For each block, how many allocations reach into it.
    block_users: HashMap<u64, u32>,
    blocks: SpanSet,
    /// Pinned memory and variables, by start. Neighbours stay apart so that their pages keep their bounds.
    regions: BTreeMap<u64, (Span, MemoryKind)>,
    /// The hash of each page as it was last saved, by start. Pages never saved count as zeros.
    pub saved: BTreeMap<u64, u64>,
}

impl Memory {
    pub fn spans(&self) -> Vec<Span> {
        self.blocks.iter().chain(self.regions.values().map(|(span, _)| *span)).collect()
    }

    fn region_at(&self, address: u64) -> Option<(Span, MemoryKind)> {
        let (_, &(span, kind)) = self.regions.range(..=address).next_back()?;
        span.contains(address).then_some((span, kind))
    }

    pub fn pinned_at(&self, address: u64) -> Option<Span> {
        self.region_at(address).filter(|(_, kind)| *kind == MemoryKind::Pinned).map(|(span, _)| span)
    }

    fn place(&self, rect: Rect) -> Place {
        match self.region_at(rect.start) {
            Some((span, MemoryKind::Pinned)) if span.covers(rect.bounds()) => Place::Pinned,
            Some((_, MemoryKind::Pinned)) => Place::Pageable,
            Some(_) => Place::Device,
            None if self.blocks.covers(rect.bounds()) => Place::Device,
            None if driver().knows_address(rect.start) => Place::Unrecorded,
            None => Place::Pageable,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Device,
    Pinned,
    Pageable,
    /// It came from a call that is not recorded.
    Unrecorded,
}

pub fn pages_of(spans: &[Span]) -> Vec<Page> {
    page::pages_of(spans).map(|page| (page.start, page.len)).collect()
}

/// The rows of host memory, one after the other.
pub fn gather(rect: Rect) -> Cow<'static, [u8]> {
    match rect.contiguous() {
        Some(span) => host::bytes(span).into(),
        None => rect.rows().map(host::bytes).collect::<Vec<_>>().concat().into(),
    }
}

impl Recording {
    pub fn allocate(&mut self, span: Span) {
        if span.len == 0 || !self.enter_context() {
            return;
        }
        for block in span.rounded_out(BLOCK).pieces(BLOCK) {
            *self.memory.block_users.entry(block.start).or_default() += 1;
        }
        self.map_blocks(span.rounded_out(BLOCK));
        self.note_allocation(span, MemoryKind::Device);
    }

    pub fn pin(&mut self, span: Span) {
        // Memory that kernels see at another address is left as ordinary host memory.
        if span.len > 0 && self.enter_context() && driver().device_address_of(span.start) == Ok(span.start) {
            self.map_region(span, MemoryKind::Pinned);
            self.note_allocation(span, MemoryKind::Pinned);
        }
    }

    fn note_allocation(&mut self, span: Span, kind: MemoryKind) {
        self.memory.allocations.insert(span.start, (span, kind));
        self.log.event(Event::Allocate { span, kind });
    }

    pub fn free(&mut self, address: u64) {
        let Some((span, kind)) = self.memory.allocations.remove(&address) else { return };
        // It may be the last chance to see what the kernels left there.
        self.offer_cut();
        self.log.event(Event::Free { address });
        if kind == MemoryKind::Pinned {
            self.pinned.forget(span);
            return self.unmap(span);
        }
        let mut unused = SpanSet::default();
        for block in span.rounded_out(BLOCK).pieces(BLOCK) {
            let users = self.memory.block_users.remove(&block.start).unwrap_or(1) - 1;
            match users {
                0 => unused.insert(block),
                _ => drop(self.memory.block_users.insert(block.start, users)),
            }
        }
        unused.iter().for_each(|span| self.unmap(span));
    }

    /// Mapped virtual memory is part of the state for as long as the device may read it.
    pub fn set_access(&mut self, span: Span, grants: &[MemAccess]) {
        if !self.enter_context() {
            return;
        }
        let device = self.context.as_ref().map(|context| context.device);
        match grants
            .iter()
            .find(|grant| grant.location_kind == LOCATION_DEVICE && Some(grant.location) == device)
        {
            Some(grant) if grant.flags != 0 => self.map_blocks(span),
            Some(_) => self.unmap_blocks(span),
            None => {}
        }
    }

    pub fn unmap_virtual(&mut self, span: Span) {
        self.offer_cut();
        self.unmap_blocks(span);
    }

    fn map_blocks(&mut self, blocks: Span) {
        let new = self.memory.blocks.missing(blocks);
        for &span in &new {
            self.memory.blocks.insert(span);
            self.log.event(Event::Map { span, kind: MemoryKind::Device });
        }
        self.log_contents(&new, Origin::Leftover);
    }

    fn unmap_blocks(&mut self, span: Span) {
        let mapped: Vec<_> =
            self.memory.blocks.overlapping(span).filter_map(|hit| hit.intersection(span)).collect();
        mapped.into_iter().for_each(|span| self.unmap(span));
    }

    pub(super) fn map_region(&mut self, span: Span, kind: MemoryKind) {
        self.memory.regions.insert(span.start, (span, kind));
        self.log.event(Event::Map { span, kind });
    }

    /// Logs what newly mapped memory holds, apart from pages of zeros.
    pub(super) fn log_contents(&mut self, spans: &[Span], origin: Origin) {
        let mut pages = pages_of(spans);
        self.with_pages(|reader, log| {
            let mut hashes = reader.hash(&pages)?.into_iter();
            pages.retain(|_| hashes.next() != Some(page::ZERO_HASH));
            reader.read(&pages, |address, bytes| {
                let to = Span::new(address, bytes.len() as u64).into();
                log.event_with(bytes, |data| Event::Write { to, data, origin });
            })
        });
    }

    pub(super) fn unmap(&mut self, span: Span) {
        self.memory.blocks.remove(span);
        self.memory.regions.remove(&span.start);
        self.memory.saved.extract_if(span.start..span.end(), |_, _| true).for_each(drop);
        self.log.event(Event::Unmap { span });
    }

    pub(super) fn unmap_everything(&mut self) {
        let mut addresses: Vec<_> = self.memory.allocations.keys().copied().collect();
        addresses.sort_unstable();
        addresses.into_iter().for_each(|address| self.log.event(Event::Free { address }));
        self.memory.spans().into_iter().for_each(|span| self.unmap(span));
        self.memory = Memory::default();
    }

    /// A copy of one or more layers, each as `(to, from)`. `waited` says that the call was synchronous.
    pub fn copy(&mut self, layers: &[(Rect, Rect)], stream: StreamId, waited: bool) {
        let mut host_has_result = false;
        for &(to, from) in layers.iter().filter(|(to, _)| to.size() > 0) {
            match (self.memory.place(to), self.memory.place(from)) {
                (Place::Unrecorded, _) | (_, Place::Unrecorded) => {
                    self.unsupported("a copy to or from unrecorded memory")
                }
                (Place::Device, Place::Device) => self.log.event(Event::Copy { to, from, stream }),
                (Place::Device, Place::Pinned) if self.pinned.is_arriving(from.bounds()) => {
                    self.log.event(Event::Copy { to, from, stream });
                }
                (Place::Device, _) => {
                    self.log.event_with(&gather(from), |data| Event::Write {
                        to,
                        data,
                        origin: Origin::Copy(stream),
                    });
                }
                (Place::Pinned, Place::Device) if !waited => {
                    self.pinned.expect(to, stream);
                    self.log.event(Event::Copy { to, from, stream });
                }
                // Even an asynchronous copy to pageable memory has finished when the call returns.
                (_, Place::Device) => {
                    self.log.event_with(&gather(to), |data| Event::Read { from, data, stream: Some(stream) });
                    host_has_result = true;
                }
                _ => {}
            }
        }
        if host_has_result {
            self.host_waited(Some(stream));
        }
    }

    pub fn fill(&mut self, to: Rect, value: u32, element_size: u8, stream: StreamId) {
        match self.memory.place(to) {
            _ if to.size() == 0 => {}
            Place::Device | Place::Pinned => self.log.event(Event::Fill { to, value, element_size, stream }),
            _ => self.unsupported("a memset of unrecorded memory"),
        }
    }
}
