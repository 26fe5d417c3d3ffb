//! Tells the host's stores to managed memory from the GPU's, by whose turn it is.
//!
//! Any kernel may reach any region, so all are *lent* when work is queued, and come back when the host has
//! waited for all of it. What has changed in a region since it came back is the host's doing, and an input.
//! So is a change in a lent region that no work was seen to have a pointer to.
//!
//! A region also comes back alone, when the host waits for a stream that has used it.

use std::collections::BTreeMap;
use std::time::Duration;

use rewarp_driver::HostBuffer;
use rewarp_driver::pages::Page;
use rewarp_trace::{Event, MemoryKind, Origin, Span, StreamId, page};

use super::pages_of;
use crate::api_log::threads;
use crate::host;
use crate::recording::streams::Awaited;
use crate::recording::{Recording, relaxed, within};

const PATIENCE: Duration = Duration::from_secs(2);

/// By start.
#[derive(Default)]
pub struct Regions {
    all: BTreeMap<u64, Region>,
    /// How many are not lent.
    at_home: usize,
    /// Some are [`Turn::JustLent`].
    just_lent: bool,
    /// A wait for all work has run out, and that work has not been seen to end since.
    work_goes_on: bool,
    /// The memory of `__managed__` variables, by start. A library outlives its contexts, and so does this.
    variables: BTreeMap<u64, &'static HostBuffer>,
    pub has_orphans: bool,
}

struct Region {
    span: Span,
    turn: Turn,
    /// Of each page, as replay has it when the region is not lent.
    hashes: Vec<u64>,
    /// The streams that have reached it, and those that have waited for one of them.
    users: Vec<StreamId>,
    /// A wait for its users has run out, so they probably wait for the host.
    is_polled: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Host,
    /// For work that is not yet queued, so its hashes are fresh.
    JustLent,
    Lent,
    Reached,
}

impl Region {
    fn hash_on_host(&self) -> impl Iterator<Item = u64> + use<> {
        self.span.pieces(page::SIZE).map(|page| page::hash(host::bytes(page)))
    }

    /// Takes these hashes as known, and gives the pages for which they are news.
    fn update(&mut self, now: impl Iterator<Item = u64>) -> Vec<Span> {
        let pages = self.span.pieces(page::SIZE).zip(&mut self.hashes).zip(now);
        pages
            .filter_map(|((page, known), now)| (std::mem::replace(known, now) != now).then_some(page))
            .collect()
    }

    fn add_user(&mut self, stream: StreamId) {
        self.users.extend((!self.users.contains(&stream)).then_some(stream));
    }

    fn pass_to(&mut self, turn: Turn) {
        (self.turn, self.is_polled) = (turn, false);
        self.users.clear();
    }
}

impl Regions {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn forget(&mut self, start: u64) {
        self.has_orphans |= self.variables.contains_key(&start);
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
        let away = self.all.values_mut().filter(|region| region.turn != Turn::Host);
        away.for_each(|region| region.turn = Turn::Lent);
    }

    /// Whoever waits for `follower` from now on learns of the work of `leader` too.
    pub fn follow(&mut self, leader: StreamId, follower: StreamId) {
        let used = self.all.values_mut().filter(|region| region.users.contains(&leader));
        used.for_each(|region| region.add_user(follower));
    }

    pub fn is_reached(&self, start: u64) -> bool {
        self.all.get(&start).is_some_and(|region| region.turn == Turn::Reached)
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
            self.managed.all.insert(
                span.start,
                Region { span, turn: Turn::Host, hashes, users: Vec::new(), is_polled: false },
            );
            self.managed.at_home += 1;
        }
    }

    pub fn serve_variable(&mut self, span: Span, memory: &'static HostBuffer) {
        self.managed.variables.insert(span.start, memory);
        self.allocate_managed(span);
        self.reach_from_everywhere(span.start);
    }

    /// Gives the calling thread's context the variables whose own has gone.
    #[cold]
    pub(crate) fn adopt_variables(&mut self) {
        self.managed.has_orphans = !self.enter_context();
        for span in self.modules.served() {
            if let Some(&memory) = self.managed.variables.get(&span.start)
                && !(self.managed.has_orphans || self.managed.holds(span.start))
            {
                match relaxed(|| memory.pin()) {
                    Ok(()) => self.serve_variable(span, memory),
                    Err(error) => self.own_call_failed(error),
                }
            }
        }
    }

    /// Before work that may use managed memory.
    pub(crate) fn lend_managed(&mut self) {
        if self.managed.at_home > 0 {
            self.rehash_managed(|region| region.turn == Turn::Host, |_| true);
            let at_home = self.managed.all.values_mut().filter(|region| region.turn == Turn::Host);
            at_home.for_each(|region| region.turn = Turn::JustLent);
            self.managed.at_home = 0;
            self.managed.just_lent = true;
        }
    }

    /// After [`Recording::lend_managed`], for work that has a pointer into `span`. The host may have filled it
    /// while earlier work ran on other memory.
    pub(crate) fn reach_managed(&mut self, span: Span, stream: StreamId) {
        let Some(region) = self.managed.all.get_mut(&span.start) else { return };
        region.add_user(stream);
        self.answers.reached(span);
        let was_lent = std::mem::replace(&mut region.turn, Turn::Reached) == Turn::Lent;
        if !was_lent || region.hash_on_host().eq(region.hashes.iter().copied()) {
            return;
        }
        // That work may yet have made the changes, through a pointer that was not seen. If it does not end, the
        // host is by far the likelier.
        if self.held.is_empty() && !self.managed.work_goes_on {
            self.managed.work_goes_on = !within(PATIENCE, || !self.is_seen_busy());
        }
        let Some(region) = self.managed.all.get_mut(&span.start) else { return };
        let inputs = region.update(region.hash_on_host());
        self.log_host_stores(inputs);
    }

    /// The work that [`Recording::lend_managed`] was for is queued.
    pub fn work_queued(&mut self) {
        self.end_turn();
        if std::mem::take(&mut self.managed.just_lent) {
            let fresh = self.managed.all.values_mut().filter(|region| region.turn == Turn::JustLent);
            fresh.for_each(|region| region.turn = Turn::Lent);
        }
        self.reclaim_shared();
    }

    /// After the host has waited, and before it has control again.
    pub fn reclaim_managed(&mut self) {
        if self.managed.at_home < self.managed.all.len() && self.all_idle() == Ok(true) {
            self.release_held();
            self.rehash_managed(|region| region.turn != Turn::Host, |region| region.turn != Turn::Reached);
            self.managed.all.values_mut().for_each(|region| region.pass_to(Turn::Host));
            (self.managed.at_home, self.managed.work_goes_on) = (self.managed.all.len(), false);
        }
    }

    /// [`Recording::reclaim_managed`] where other work may still be running. The host has seen `awaited` finish,
    /// or else only get to some point of `glimpsed`, and may now write to what that work used. Its stores can be
    /// told from the GPU's only if the other work on such a region ends first.
    pub(crate) fn reclaim_managed_from(&mut self, awaited: Option<Awaited>, glimpsed: Option<StreamId>) {
        let is_awaited = |this: &Self, user| awaited.is_some_and(|awaited| this.is_among(user, awaited));
        let mut back = Vec::new();
        for region in self.managed.all.values().filter(|region| region.turn == Turn::Reached) {
            let is_known = region.users.iter().any(|&user| Some(user) == glimpsed || is_awaited(self, user));
            let has_ended = |&user: &StreamId| {
                let may_wait = is_known && !region.is_polled && !self.held.holds(user);
                is_awaited(self, user) && (self.answers.is_own(region.span) || self.is_idle(user).is_none())
                    || self.falls_idle(user, if may_wait { PATIENCE } else { Duration::ZERO })
            };
            let has_ended = region.users.iter().all(has_ended);
            back.extend((has_ended || is_known).then_some((region.span.start, has_ended)));
        }
        self.reclaim_managed();
        for (start, has_ended) in back {
            match self.managed.all.get_mut(&start).filter(|region| region.turn == Turn::Reached) {
                Some(region) if has_ended => {
                    self.answers.changed(region.update(region.hash_on_host()));
                    region.pass_to(Turn::Lent);
                }
                Some(region) => region.is_polled = true,
                None => {}
            }
        }
    }

    /// Before a hash point. If the host has not been seen to wait, nobody knows who changed a page, so it is taken
    /// as it is.
    pub(crate) fn settle_managed(&mut self) {
        self.rehash_managed(|_| true, |_| true);
    }

    /// Whether another thread may store to managed memory while a hash point is taken. Replay checks that memory, so the hash point
    /// must then have exactly what has been logged, and cannot be left to the GPU and the drain.
    pub(crate) fn managed_may_change(&self) -> bool {
        !self.managed.is_empty() && threads::has_started_any()
    }

    /// Gives the managed pages of a hash point the hashes that [`Recording::settle_managed`] left.
    pub(crate) fn use_settled_hashes(&self, pages: &[Page], hashes: &mut [u64]) {
        for region in self.managed.all.values() {
            let first = pages.partition_point(|page| page.0 < region.span.start);
            hashes.iter_mut().skip(first).zip(&region.hashes).for_each(|(hash, &settled)| *hash = settled);
        }
    }

    /// Logs what a page of the host's held when these bytes were copied from it.
    pub(crate) fn log_host_page(&mut self, page: Span, bytes: &[u8]) {
        let region = self.managed.all.range_mut(..=page.start).next_back().map(|(_, region)| region);
        if let Some(region) = region.filter(|it| it.span.covers(page) && threads::has_started_any()) {
            let index = page.start / page::SIZE - region.span.start / page::SIZE;
            region.hashes[index as usize] = page::hash(bytes);
        }
        self.note_pointers(page, bytes);
        self.log.event_with(bytes, |data| Event::Write { to: page.into(), data, origin: Origin::Host });
    }

    fn rehash_managed(&mut self, is_chosen: impl Fn(&Region) -> bool, has_inputs: fn(&Region) -> bool) {
        let spans: Vec<_> = self.managed.all.values().filter(|it| is_chosen(it)).map(|it| it.span).collect();
        let Some(mut hashes) = self.hash_pages(&pages_of(&spans)).map(Vec::into_iter) else { return };
        let mut inputs = Vec::new();
        for region in self.managed.all.values_mut().filter(|region| is_chosen(region)) {
            let changed = region.update(&mut hashes);
            // A kernel may have had a pointer that was not seen. With threads, another's store is the likelier.
            if region.turn == Turn::Reached || region.turn != Turn::Host && !self.log.has_threads {
                self.answers.changed(changed.iter().copied());
            }
            inputs.extend(changed.into_iter().filter(|_| has_inputs(region)));
        }
        self.log_host_stores(inputs);
    }

    pub(crate) fn log_host_stores(&mut self, pages: Vec<Span>) {
        for page in pages {
            // Another thread may be storing to it, and its hash must be that of what is logged.
            let copy = (self.managed_may_change() && self.managed.holds(page.start))
                .then(|| host::bytes(page).to_vec());
            self.log_host_page(page, copy.as_deref().unwrap_or(host::bytes(page)));
        }
    }
}
