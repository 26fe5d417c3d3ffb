//! The one address space that all contexts share, and who owns what in it.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, MutexGuard};

use memmap2::MmapRaw;
use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_emulator::Memory;
use rewarp_trace::Span;

use crate::arena::{Arena, BLOCK};
use crate::limits::MEMORY_BYTES;
use crate::{Result, host, lock, require};

/// Linux puts a process's memory tens of terabytes above these, or near zero. They are a terabyte apart, so
/// that a wild index faults, and low enough for a GPU to reserve when it replays the trace.
const ALLOCATIONS: Span = Span::new(0x2000 << 32, MEMORY_BYTES);
const VARIABLES: Span = Span::new(0x2100 << 32, MEMORY_BYTES);
const RESERVATIONS: Span = Span::new(0x2200 << 32, 0x800 << 32);

pub static MEMORY: LazyLock<Memory> = LazyLock::new(Memory::new);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device,
    Variable,
    /// Mapped into reserved addresses.
    Virtual,
    Pinned,
    Registered,
    Managed,
}

impl Kind {
    pub fn is_on_host(self) -> bool {
        matches!(self, Kind::Pinned | Kind::Registered | Kind::Managed)
    }
}

struct Allocation {
    span: Span,
    kind: Kind,
    context: Handle,
    /// With its padding.
    taken: Span,
    _pages: Option<MmapRaw>,
}

pub struct Space {
    allocations: BTreeMap<u64, Allocation>,
    device: Arena,
    variables: Arena,
    pub reservations: Arena,
}

pub fn space() -> MutexGuard<'static, Space> {
    static SPACE: LazyLock<Mutex<Space>> = LazyLock::new(|| {
        Mutex::new(Space {
            allocations: BTreeMap::new(),
            device: Arena::new(ALLOCATIONS, 512),
            variables: Arena::new(VARIABLES, 256),
            reservations: Arena::new(RESERVATIONS, BLOCK),
        })
    });
    lock(&SPACE)
}

/// Whether the host would crash on this address, whatever the program has allocated.
pub fn is_device_address(address: u64) -> bool {
    Span::between(ALLOCATIONS.start, RESERVATIONS.end()).contains(address)
}

impl Space {
    fn arena(&mut self, kind: Kind) -> Option<&mut Arena> {
        match kind {
            Kind::Device => Some(&mut self.device),
            Kind::Variable => Some(&mut self.variables),
            _ => None,
        }
    }

    pub fn allocate(&mut self, size: u64, kind: Kind, context: Handle) -> Result<u64> {
        require(size > 0, Status::INVALID_VALUE)?;
        let (taken, _pages) = if let Some(arena) = self.arena(kind) {
            let change = arena.take(size).ok_or(Status::OUT_OF_MEMORY)?;
            if change.blocks.is_some_and(|blocks| MEMORY.map(blocks).is_err()) {
                arena.give_back(change.taken);
                return Err(Status::OUT_OF_MEMORY);
            }
            (change.taken, None)
        } else {
            let pages = memmap2::MmapOptions::new().len(size as usize).map_anon();
            let pages = MmapRaw::from(pages.map_err(|_| Status::OUT_OF_MEMORY)?);
            let span = Span::new(pages.as_ptr() as u64, size);
            host::share(span)?;
            (span, Some(pages))
        };
        let span = Span::new(taken.start, size);
        self.allocations.insert(span.start, Allocation { span, kind, context, taken, _pages });
        Ok(span.start)
    }

    /// Adds memory at an address that the program chose.
    pub fn adopt(&mut self, span: Span, kind: Kind, context: Handle) -> Result {
        require(span.start != 0 && span.len > 0, Status::INVALID_VALUE)?;
        require(kind.is_on_host() != is_device_address(span.start), Status::INVALID_VALUE)?;
        if kind.is_on_host() {
            host::share(span)?;
        } else {
            MEMORY.map(span).map_err(|_| Status::INVALID_VALUE)?;
        }
        self.allocations.insert(span.start, Allocation { span, kind, context, taken: span, _pages: None });
        Ok(())
    }

    /// The caller has waited for the work that may use it.
    pub fn free(&mut self, address: u64) {
        let Some(allocation) = self.allocations.remove(&address) else { return };
        let unused = match self.arena(allocation.kind) {
            Some(arena) => arena.give_back(allocation.taken),
            None => Some(allocation.taken),
        };
        unused.into_iter().for_each(|span| MEMORY.unmap(span));
    }

    pub fn free_all_of(&mut self, context: Handle) {
        let owned = self.allocations.values().filter(|allocation| allocation.context == context);
        let addresses: Vec<_> = owned.map(|allocation| allocation.span.start).collect();
        addresses.into_iter().for_each(|address| self.free(address));
    }

    pub fn find(&self, address: u64) -> Option<(Span, Kind)> {
        let (_, found) = self.allocations.range(..=address).next_back()?;
        found.span.contains(address).then_some((found.span, found.kind))
    }

    /// The kind of the allocation that holds all of `span`. Neighbouring virtual mappings count as one.
    pub fn kind_of(&self, span: Span) -> Option<Kind> {
        let (found, kind) = self.find(span.start)?;
        (found.covers(span) || kind == Kind::Virtual && MEMORY.is_mapped(span)).then_some(kind)
    }

    pub fn free_bytes(&self) -> u64 {
        self.device.unused_bytes()
    }
}
