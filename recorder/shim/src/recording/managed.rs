//! Tells the host's stores to managed memory from the GPU's, by whose turn it is.
//!
//! Any kernel may reach any region, so all are *lent* when work is queued, and come back when the host has
//! waited for all of it. What has changed in a region since it came back is the host's doing, and an input.
//! So is a change in a lent region that no work was seen to have a pointer to.

use std::collections::BTreeMap;
use std::time::Duration;

use rewarp_trace::{MemoryKind, Origin, Span, page};

use super::memory::pages_of;
use super::{Recording, within};
use crate::host;

const PATIENCE: Duration = Duration::from_secs(2);

/// By start.
#[derive(Default)]
pub struct Regions {
    all: BTreeMap<u64, Region>,
    /// How many are not lent.
    at_home: usize,
    /// They were lent for work that is not yet queued, so their hashes are fresh.
    just_lent: bool,
}

struct Region {
    span: Span,
    turn: Turn,
    /// Of each page, as replay has it when the region is not lent.
    hashes: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Host,
    Lent,
    Reached,
}

impl Regions {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn forget(&mut self, start: u64) {
        self.at_home -= usize::from(self.all.remove(&start).is_some_and(|it| it.turn == Turn::Host));
    }

    pub fn at(&self, address: u64) -> Option<Span> {
        self.all
            .range(..=address)
            .next_back()
            .map(|(_, region)| region.span)
            .filter(|it| it.contains(address))
    }

    /// A host function has run among the work, so any change may be the host's.
    pub fn host_had_a_turn(&mut self) {
        let reached = self.all.values_mut().filter(|region| region.turn == Turn::Reached);
        reached.for_each(|region| region.turn = Turn::Lent);
        self.just_lent = false;
    }

    pub fn holds(&self, address: u64) -> bool {
        self.at(address).is_some()
    }
}

impl Recording {
    pub fn allocate_managed(&mut self, span: Span) {
        if self.enter_context() {
            self.map_region(span, MemoryKind::Managed);
            self.note_allocation(span, MemoryKind::Managed);
            let hashes = vec![page::ZERO_HASH; span.pieces(page::SIZE).count()];
            self.managed.all.insert(span.start, Region { span, turn: Turn::Host, hashes });
            self.managed.at_home += 1;
        }
    }

    /// Before work that may use managed memory.
    pub(super) fn lend_managed(&mut self) {
        if self.managed.at_home > 0 {
            self.rehash_managed(|region| region.turn == Turn::Host, |_| true);
            let at_home = self.managed.all.values_mut().filter(|region| region.turn == Turn::Host);
            at_home.for_each(|region| region.turn = Turn::Lent);
            self.managed.at_home = 0;
            self.managed.just_lent = true;
        }
    }

    /// After [`Recording::lend_managed`], for work that has a pointer into `span`. The host may have filled it
    /// while earlier work ran on other memory.
    pub(super) fn reach_managed(&mut self, span: Span) {
        let Some(region) = self.managed.all.get_mut(&span.start) else { return };
        if std::mem::replace(&mut region.turn, Turn::Reached) == Turn::Reached || self.managed.just_lent {
            return;
        }
        let mut pages = span.pieces(page::SIZE).zip(&region.hashes);
        // That work may yet have made the changes, through a pointer that was not seen.
        if pages.any(|(page, &known)| page::hash(host::bytes(page)) != known)
            && self.held.is_empty()
            && self.streams.may_ask()
            && within(PATIENCE, || self.all_idle() != Ok(false))
        {
            self.rehash_managed(|region| region.span == span, |_| true);
        }
    }

    /// The work that [`Recording::lend_managed`] was for is queued.
    pub fn work_queued(&mut self) {
        self.managed.just_lent = false;
        self.reclaim_shared();
    }

    /// After the host has waited, and before it has control again.
    pub fn reclaim_managed(&mut self) {
        if self.managed.at_home < self.managed.all.len() && self.all_idle() == Ok(true) {
            self.release_held();
            self.rehash_managed(|region| region.turn != Turn::Host, |region| region.turn == Turn::Lent);
            self.managed.all.values_mut().for_each(|region| region.turn = Turn::Host);
            self.managed.at_home = self.managed.all.len();
        }
    }

    /// Before a cut. If the host has not been seen to wait, nobody knows who changed a page, so it is taken
    /// as it is.
    pub(super) fn settle_managed(&mut self) {
        self.rehash_managed(|_| true, |_| true);
    }

    fn rehash_managed(&mut self, is_chosen: impl Fn(&Region) -> bool, has_inputs: fn(&Region) -> bool) {
        let spans: Vec<_> = self.managed.all.values().filter(|it| is_chosen(it)).map(|it| it.span).collect();
        let Some(mut hashes) = self.hash_pages(&pages_of(&spans)).map(Vec::into_iter) else { return };
        let mut inputs = Vec::new();
        for region in self.managed.all.values_mut().filter(|region| is_chosen(region)) {
            let has_inputs = has_inputs(region);
            for ((page, known), now) in
                region.span.pieces(page::SIZE).zip(&mut region.hashes).zip(&mut hashes)
            {
                inputs.extend((std::mem::replace(known, now) != now && has_inputs).then_some(page));
            }
        }
        for page in inputs {
            let (to, bytes) = (page.into(), host::bytes(page));
            self.note_pointers(page, bytes);
            self.log.event_with(bytes, |data| rewarp_trace::Event::Write { to, data, origin: Origin::Host });
        }
    }
}
