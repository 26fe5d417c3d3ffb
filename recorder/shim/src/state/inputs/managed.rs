//! Tells the host's stores to managed memory from the GPU's, by whose turn it is.
//!
//! Any kernel may reach any region, so all are *lent* when work is queued, and come back when the host has
//! waited for all of it. What has changed in a region since it came back is the host's doing, and an input.
//! So is a change in a lent region that no work was seen to have a pointer to.
//!
//! A region also comes back alone, when the host waits for a stream that has used it.

use std::time::Duration;

use rewarp_driver::pages::Page;
use rewarp_trace::{Event, Origin, Span, StreamId, page};

use super::Inputs;
use super::dirty::{DirtyTracker, Region, region_at};
use crate::api_log::threads;
use crate::state::gpu::Awaited;
use crate::state::memory::pages_of;
use crate::wait::within;

const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Regions {
    /// Their users include the streams that have waited for one.
    all: DirtyTracker<Turn>,
    /// How many are not lent.
    at_home: usize,
    /// Some are [`Turn::JustLent`].
    just_lent: bool,
    /// A wait for all work has run out, and that work has not been seen to end since.
    work_goes_on: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Host,
    /// For work that is not yet queued, so its hashes are fresh.
    JustLent,
    Lent,
    Reached,
}

fn pass(region: &mut Region<Turn>, turn: Turn) {
    (region.state, region.is_polled) = (turn, false);
    region.users.clear();
}

impl Regions {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn add(&mut self, span: Span) {
        self.all.insert(span.start, Region::new(span, Some(page::ZERO_HASH), Turn::Host));
        self.at_home += 1;
    }

    /// The work that [`Inputs::lend_managed`] was for is queued.
    #[inline]
    pub fn work_queued(&mut self) {
        if std::mem::take(&mut self.just_lent) {
            let fresh = self.all.values_mut().filter(|region| region.state == Turn::JustLent);
            fresh.for_each(|region| region.state = Turn::Lent);
        }
    }

    /// Whether another thread may store to managed memory while a hash point is taken. Replay checks that memory, so the hash point
    /// must then have exactly what has been logged, and cannot be left to the GPU and the drain.
    pub fn may_change(&self) -> bool {
        !self.is_empty() && threads::has_started_any()
    }

    /// Gives the managed pages of a hash point the hashes that [`Inputs::settle_managed`] left.
    pub fn use_settled_hashes(&self, pages: &[Page], hashes: &mut [u64]) {
        for region in self.all.values() {
            let first = pages.partition_point(|page| page.0 < region.span.start);
            hashes
                .iter_mut()
                .skip(first)
                .zip(&region.hashes)
                .for_each(|(hash, &settled)| *hash = settled.unwrap_or(*hash));
        }
    }

    pub fn forget(&mut self, start: u64) {
        self.at_home -= usize::from(self.all.remove(&start).is_some_and(|it| it.state == Turn::Host));
    }

    pub fn at(&self, address: u64) -> Option<Span> {
        region_at(&self.all, address).map(|region| region.span)
    }

    /// A host function has run among the work, so any change may be the host's.
    pub fn host_had_a_turn(&mut self) {
        let away = self.all.values_mut().filter(|region| region.state != Turn::Host);
        away.for_each(|region| region.state = Turn::Lent);
    }

    /// Whoever waits for `follower` from now on learns of the work of `leader` too.
    pub fn follow(&mut self, leader: StreamId, follower: StreamId) {
        let used = self.all.values_mut().filter(|region| region.users.contains(&leader));
        used.for_each(|region| region.add_user(follower));
    }

    pub fn is_reached(&self, start: u64) -> bool {
        self.all.get(&start).is_some_and(|region| region.state == Turn::Reached)
    }

    pub fn holds(&self, address: u64) -> bool {
        self.at(address).is_some()
    }
}

impl Inputs<'_> {
    /// Before work that may use managed memory.
    pub fn lend_managed(&mut self) {
        if self.state.managed.at_home > 0 {
            self.rehash_managed(|region| region.state == Turn::Host, |_| true);
            let at_home = self.state.managed.all.values_mut().filter(|region| region.state == Turn::Host);
            at_home.for_each(|region| region.state = Turn::JustLent);
            self.state.managed.at_home = 0;
            self.state.managed.just_lent = true;
        }
    }

    /// After [`Inputs::lend_managed`], for work that has a pointer into `span`. The host may have filled it
    /// while earlier work ran on other memory.
    pub fn reach_managed(&mut self, span: Span, stream: StreamId) {
        let Some(region) = self.state.managed.all.get_mut(&span.start) else { return };
        region.add_user(stream);
        let was_lent = std::mem::replace(&mut region.state, Turn::Reached) == Turn::Lent;
        let has_news =
            was_lent && region.news(&region.hash_on_host(self.memory, page::hash)).next().is_some();
        if self.answers.reached(span) {
            let known = region.hashes.clone();
            self.answers().log_unchanged(span, &known, page::hash);
        }
        if !has_news {
            return;
        }
        // That work may yet have made the changes, through a pointer that was not seen. If it does not end, the
        // host is by far the likelier.
        if self.state.held.is_empty() && !self.state.managed.work_goes_on {
            self.state.managed.work_goes_on = !within(PATIENCE, || !self.gpu.is_seen_busy());
        }
        let Some(region) = self.state.managed.all.get_mut(&span.start) else { return };
        let inputs = region.update(region.hash_on_host(self.memory, page::hash));
        self.log_host_stores(inputs);
    }

    /// After the host has waited, and before it has control again.
    pub fn reclaim_managed(&mut self) {
        if self.state.managed.at_home < self.state.managed.all.len() && self.gpu.all_idle() == Ok(true) {
            self.release_held();
            self.rehash_managed(|region| region.state != Turn::Host, |region| region.state != Turn::Reached);
            self.state.managed.all.values_mut().for_each(|region| pass(region, Turn::Host));
            (self.state.managed.at_home, self.state.managed.work_goes_on) =
                (self.state.managed.all.len(), false);
        }
    }

    /// [`Inputs::reclaim_managed`] where other work may still be running. The host has seen `awaited` finish,
    /// or else only get to some point of `glimpsed`, and may now write to what that work used. Its stores can be
    /// told from the GPU's only if the other work on such a region ends first.
    pub fn reclaim_managed_from(&mut self, awaited: Option<Awaited>, glimpsed: Option<StreamId>) {
        let is_awaited = |this: &Self, user| awaited.is_some_and(|awaited| this.gpu.is_among(user, awaited));
        let mut back = Vec::new();
        for region in self.state.managed.all.values().filter(|region| region.state == Turn::Reached) {
            let is_known = region.users.iter().any(|&user| Some(user) == glimpsed || is_awaited(self, user));
            let has_ended = |&user: &StreamId| {
                let may_wait = is_known && !region.is_polled && !self.state.held.holds(user);
                is_awaited(self, user)
                    && (self.answers.is_own(region.span) || self.gpu.is_idle(user).is_none())
                    || self.gpu.falls_idle(user, if may_wait { PATIENCE } else { Duration::ZERO })
            };
            let has_ended = region.users.iter().all(has_ended);
            back.extend((has_ended || is_known).then_some((region.span.start, has_ended)));
        }
        self.reclaim_managed();
        for (start, has_ended) in back {
            match self.state.managed.all.get_mut(&start).filter(|region| region.state == Turn::Reached) {
                Some(region) if has_ended => {
                    self.answers.changed(region.update(region.hash_on_host(self.memory, page::hash)));
                    pass(region, Turn::Lent);
                }
                Some(region) => region.is_polled = true,
                None => {}
            }
        }
    }

    /// Before a hash point. If the host has not been seen to wait, nobody knows who changed a page, so it is taken
    /// as it is.
    pub fn settle_managed(&mut self) {
        self.rehash_managed(|_| true, |_| true);
    }

    /// Logs what a page of the host's held when these bytes were copied from it.
    pub fn log_host_page(&mut self, page: Span, bytes: &[u8]) {
        let region = self.state.managed.all.range_mut(..=page.start).next_back().map(|(_, region)| region);
        if let Some(region) = region.filter(|it| it.span.covers(page) && threads::has_started_any()) {
            region.hashes_in(page).fill(Some(page::hash(bytes)));
        }
        self.note_pointers(page, bytes);
        self.log.event_with(bytes, |data| Event::Write { to: page.into(), data, origin: Origin::Host });
    }

    fn rehash_managed(
        &mut self,
        is_chosen: impl Fn(&Region<Turn>) -> bool,
        has_inputs: fn(&Region<Turn>) -> bool,
    ) {
        let spans: Vec<_> =
            self.state.managed.all.values().filter(|it| is_chosen(it)).map(|it| it.span).collect();
        let Some(mut hashes) = self.gpu.hash_pages(&pages_of(&spans), self.log).map(Vec::into_iter) else {
            return;
        };
        let mut inputs = Vec::new();
        for region in self.state.managed.all.values_mut().filter(|region| is_chosen(region)) {
            let changed = region.update(&mut hashes);
            // A kernel may have had a pointer that was not seen. With threads, another's store is the likelier.
            if region.state == Turn::Reached || region.state != Turn::Host && !self.log.has_threads {
                self.answers.changed(changed.iter().copied());
            }
            inputs.extend(changed.into_iter().filter(|_| has_inputs(region)));
        }
        self.log_host_stores(inputs);
    }

    pub fn log_host_stores(&mut self, pages: Vec<Span>) {
        for page in pages {
            // Another thread may be storing to it, and its hash must be that of what is logged.
            let mut bytes = self.memory.host_bytes(page);
            if self.state.managed.may_change() && self.state.managed.holds(page.start) {
                bytes.to_mut();
            }
            self.log_host_page(page, &bytes);
        }
    }
}
