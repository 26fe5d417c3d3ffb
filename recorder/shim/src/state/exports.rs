//! Keeps the program's device memory within reach of a second process, for after a fault.

use rewarp_driver::abi::{Handle, IpcHandle};
use rewarp_trace::Span;
use rustc_hash::FxHashMap;

use super::gpu::Gpu;
use crate::mode;
use crate::real::{driver, relaxed};

/// A launch that faults is often followed by the freeing of its buffers, before the host has heard of the fault.
const REMEMBERED_FREES: usize = 256;

#[derive(Default)]
pub struct Exports {
    /// A last state is wanted.
    pub is_on: bool,
    /// By the allocation's start.
    live: FxHashMap<u64, (Span, Export)>,
    /// Allocations of pools, oldest first.
    freed: std::collections::VecDeque<(Span, Export)>,
    /// By the driver's default pool, which cannot be exported: the one that stands in for it.
    substitutes: FxHashMap<Handle, Handle>,
    /// Pools that the shim has made exportable, each with its device.
    exportable: FxHashMap<Handle, i32>,
}

#[derive(Clone, Copy)]
pub enum Export {
    /// With no handle, one is taken when it is needed.
    Plain(Option<IpcHandle>),
    Pooled(Handle),
    Virtual,
}

impl Exports {
    pub fn new(is_on: bool) -> Self {
        Exports { is_on, ..Exports::default() }
    }

    pub fn forget(&mut self, address: u64) {
        if let Some(pooled @ (_, Export::Pooled(_))) = self.live.remove(&address) {
            self.freed.truncate(REMEMBERED_FREES - 1);
            self.freed.push_front(pooled);
        }
    }

    pub fn note_pool(&mut self, pool: Handle, exportable_on: Option<i32>) {
        match exportable_on {
            Some(device) => self.exportable.insert(pool, device),
            None => self.exportable.remove(&pool),
        };
    }

    pub fn add_plain(&mut self, span: Span) {
        if self.is_on && span.len > 0 {
            // The emulator has to move an allocation for that, and can do so after a fault.
            let handle = (!mode::is_emulated()).then(|| relaxed(|| driver().export_plain(span.start)).ok());
            self.live.insert(span.start, (span, Export::Plain(handle.flatten())));
        }
    }

    pub fn add_pooled(&mut self, span: Span, pool: Handle) {
        if self.is_on && span.len > 0 {
            self.live.insert(span.start, (span, Export::Pooled(pool)));
        }
    }

    /// The pool that the program gets in place of `pool`.
    pub fn substitute_pool(&mut self, pool: Handle, device: i32) -> Handle {
        if !self.is_on || self.exportable.contains_key(&pool) {
            return pool;
        }
        if !self.substitutes.contains_key(&pool) && driver().default_pool(device) == Ok(pool) {
            let made = relaxed(|| driver().create_exportable_pool(device)).ok();
            made.inspect(|&made| self.note_pool(made, Some(device)));
            self.substitutes.insert(pool, made.unwrap_or(pool));
        }
        self.substitutes.get(&pool).copied().unwrap_or(pool)
    }

    /// The pool that an allocation on `stream` is to come from, if the driver is not to choose.
    pub fn pool_for(&mut self, asked: Option<Handle>, stream: Handle, gpu: &Gpu) -> Option<Handle> {
        let is_captured = gpu.is_capturing(stream);
        let device = match gpu.known_stream(stream).and_then(|(_, context)| gpu.contexts.get(context)) {
            Some(context) => context.device,
            None => driver().current_device().ok()?,
        };
        let pool = self.substitute_pool(asked.or_else(|| driver().current_pool(device).ok())?, device);
        match self.exportable.get(&pool) {
            // A graph's memory takes its properties from the pool, and cannot be exportable.
            Some(&device) if is_captured => driver().default_pool(device).ok(),
            _ => Some(pool),
        }
    }

    /// All that may be readable, live memory first. `mappings` are the virtual ones.
    pub fn readable(&self, mappings: impl Iterator<Item = Span>) -> Vec<(Span, Export)> {
        let mut all: Vec<_> = self.live.values().copied().collect();
        all.extend(mappings.map(|span| (span, Export::Virtual)));
        all.sort_by_key(|(span, _)| span.start);
        all.extend(&self.freed);
        all
    }
}
