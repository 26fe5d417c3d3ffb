//! Tells the host's stores to managed memory from the GPU's, by whose turn it is.
//!
//! Any kernel may reach any region, so all are *lent* when work is queued, and come back when the host has
//! waited for all of it. What has changed in a region since it came back is the host's doing, and an input.

use std::collections::BTreeMap;

use rewarp_trace::{MemoryKind, Origin, Span, page};

use super::memory::{log_pages, pages_of};
use super::{Recording, relaxed};

/// By start.
#[derive(Default)]
pub struct Regions(BTreeMap<u64, Region>);

struct Region {
    span: Span,
    is_lent: bool,
    /// Of each page, as replay has it when the region is not lent.
    hashes: Vec<u64>,
}

impl Regions {
    pub fn forget(&mut self, start: u64) {
        self.0.remove(&start);
    }

    pub fn holds(&self, address: u64) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(_, region)| region.span.contains(address))
    }
}

impl Recording {
    pub fn allocate_managed(&mut self, span: Span) {
        if self.enter_context() {
            self.map_region(span, MemoryKind::Managed);
            self.note_allocation(span, MemoryKind::Managed);
            let hashes = vec![page::ZERO_HASH; span.pieces(page::SIZE).count()];
            self.managed.0.insert(span.start, Region { span, is_lent: false, hashes });
        }
    }

    /// Before work that may use managed memory.
    pub(super) fn lend_managed(&mut self) {
        self.rehash_managed(|region| !region.is_lent, true);
        self.managed.0.values_mut().for_each(|region| region.is_lent = true);
    }

    /// After the host has waited, and before it has control again.
    pub fn reclaim_managed(&mut self) {
        let any_is_lent = self.managed.0.values().any(|region| region.is_lent);
        if any_is_lent && self.context_is_current() && relaxed(|| self.streams.all_idle()) == Ok(true) {
            self.rehash_managed(|region| region.is_lent, false);
            self.managed.0.values_mut().for_each(|region| region.is_lent = false);
        }
    }

    /// Before a cut. If the host has not been seen to wait, nobody knows who changed a page, so it is taken
    /// as it is.
    pub(super) fn settle_managed(&mut self) {
        self.rehash_managed(|_| true, true);
    }

    fn rehash_managed(&mut self, is_chosen: fn(&Region) -> bool, changes_are_inputs: bool) {
        if !self.managed.0.values().any(is_chosen) {
            return;
        }
        let mut regions = std::mem::take(&mut self.managed);
        let chosen: Vec<_> = regions.0.values_mut().filter(|region| is_chosen(region)).collect();
        let mut pages = pages_of(&chosen.iter().map(|region| region.span).collect::<Vec<_>>());
        self.with_pages(|reader, log| {
            let known = chosen.into_iter().flat_map(|region| &mut region.hashes);
            let mut changed =
                known.zip(reader.hash(&pages)?).map(|(known, now)| std::mem::replace(known, now) != now);
            pages.retain(|_| changed.next() == Some(true) && changes_are_inputs);
            log_pages(reader, log, &pages, Origin::Host)
        });
        self.managed = regions;
    }
}
