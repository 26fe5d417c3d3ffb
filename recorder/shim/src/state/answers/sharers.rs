//! Pinned and managed regions that the work of several threads reaches. A rerun keeps those threads in their recorded
//! order, and needs the region as each of their calls found it, to tell one thread's stores from another's.

use rewarp_trace::api_log::{ApiLog, HostThread};
use rewarp_trace::{Event, Span, page};
use twox_hash::XxHash3_64;

use super::{Answers, SMALL_REGION, State};
use crate::api_log::threads;
use crate::state::memory::Memory;

/// Threads that last used a region before this many others are taken to be done with it.
const MAX_THREADS: usize = 64;

pub struct Sharers {
    region: Span,
    /// The latest last.
    threads: Vec<HostThread>,
    /// Those that have not waited since their work reached it.
    busy: Vec<HostThread>,
    /// Of each page as it was last logged, if the region is small.
    logged: Vec<Option<u64>>,
}

impl Sharers {
    pub fn new(region: Span, first: HostThread) -> Self {
        let pages = if region.len <= SMALL_REGION { region.pieces(page::SIZE).count() } else { 0 };
        Sharers { region, threads: vec![first], busy: vec![first], logged: vec![None; pages] }
    }

    pub fn add(&mut self, thread: HostThread) {
        for list in [&mut self.threads, &mut self.busy] {
            list.retain(|&known| known != thread);
            list.drain(..list.len().saturating_sub(MAX_THREADS - 1));
            list.push(thread);
        }
    }

    /// It comes before the region's pages.
    pub fn event(&self) -> Event {
        let (region, threads, has_each_call) = (self.region, self.threads.clone(), !self.logged.is_empty());
        Event::ApiLog(ApiLog::Shared { region, threads, has_each_call })
    }

    pub fn note_logged(&mut self, page: Span, bytes: &[u8]) {
        let index = page.start / page::SIZE - self.region.start / page::SIZE;
        if let Some(logged) = self.logged.get_mut(index as usize) {
            *logged = Some(XxHash3_64::oneshot(bytes));
        }
    }

    fn changed(&self, memory: &Memory) -> impl Iterator<Item = Span> {
        let pages = self.region.pieces(page::SIZE).zip(&self.logged);
        pages
            .filter(|&(page, &logged)| logged != Some(XxHash3_64::oneshot(&memory.host_bytes(page))))
            .map(|it| it.0)
    }
}

impl Answers<'_> {
    /// Logs the pages of a newly shared region that no work has changed. They hold no thread's results, so they put
    /// the threads in no order. `known` has each page's `hash` as work was last given it.
    pub fn log_unchanged(&mut self, region: Span, known: &[Option<u64>], hash: fn(&[u8]) -> u64) {
        let State { sharers, with_results, changed, .. } = &mut *self.state;
        let is_fresh = |it: &&mut Sharers| !it.logged.is_empty() && !with_results.contains(&region.start);
        let Some(sharers) = sharers.get_mut(&region.start).filter(is_fresh) else { return };
        self.log.event(sharers.event());
        for (page, &known) in region.pieces(page::SIZE).zip(known).filter(|(it, _)| !changed.contains(it)) {
            let bytes = self.memory.host_bytes(page).into_owned();
            if known == Some(hash(&bytes)) {
                sharers.note_logged(page, &bytes);
                let (address, owner) = (page.start, HostThread::NOBODY);
                self.log.event_with(&bytes, |data| Event::ApiLog(ApiLog::Left { address, data, owner }));
            }
        }
    }

    /// Notes the changed pages of the shared regions that the calling thread has work on. True if there are any.
    pub fn look_at_shared(&mut self, has_waited: bool) -> bool {
        let (thread, mut pages) = (threads::current(), Vec::new());
        let is_mapped =
            |it: &&mut Sharers| self.memory.region_at(it.region.start).is_some_and(|at| at.0 == it.region);
        for sharers in
            self.state.sharers.values_mut().filter(|it| it.busy.contains(&thread)).filter(is_mapped)
        {
            pages.extend(sharers.changed(self.memory));
            sharers.busy.retain(|&busy| !has_waited || busy != thread);
        }
        self.state.changed(pages.iter().copied());
        !pages.is_empty()
    }

    /// Before a launch that reaches memory of the host's.
    pub fn log_shared_pages(&mut self) {
        if !self.state.sharers.is_empty() && self.look_at_shared(false) {
            self.log_changed_pages(None);
        }
    }

    /// The driver gets a copy or a memset before it is logged, so another thread's pages may have its result earlier.
    pub fn before_copy(&mut self, destinations: impl Iterator<Item = u64>) {
        let mut is_shared = false;
        for (region, _) in destinations.filter_map(|to| self.memory.region_at(to)) {
            if self.state.has_owner(region) {
                self.state.reached(region);
                is_shared |= self.state.sharers.contains_key(&region.start);
            }
        }
        if is_shared {
            self.log.event(Event::ApiLog(ApiLog::CopyBegun));
            self.log_shared_pages();
        }
    }
}
