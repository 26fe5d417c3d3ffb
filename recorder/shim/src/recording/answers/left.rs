//! What kernels leave in pinned and managed memory, as far as a budget allows. Nothing shows whether the host reads
//! it, and a solver may rewrite gigabytes between any two waits.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rewarp_trace::api_log::{ApiLog, Delivery, Destination, HostThread};
use rewarp_trace::{Data, Event, Span, page};

use super::host_nodes::Wrapped;
use super::sharers::Sharers;
use crate::api_log::{CallArgs, threads};
use crate::host;
use crate::recording::Recording;
use crate::recording::memory::pages_of;

/// What kernels leave in a region of up to this size is always logged.
pub const SMALL_REGION: u64 = 1 << 20;
/// For larger ones the budget is half that of checkpoints, and can be saved up for this long.
const SAVED_SECONDS: f64 = 4.0;

#[derive(Default)]
pub struct Answers {
    /// By start: the regions that work has reached, and whose work did so last.
    owners: BTreeMap<u64, (Span, HostThread)>,
    /// By start: those that the work of more than one thread has reached.
    pub(super) sharers: BTreeMap<u64, Sharers>,
    /// Of the graph that is being launched; and of those whose calls are not yet logged, by thread.
    pub(super) host_nodes: Vec<Wrapped>,
    pub(super) launched_nodes: HashMap<HostThread, Vec<Wrapped>>,
    /// Pages that the GPU may have changed since they were last logged.
    changed: BTreeSet<Span>,
    /// Those that the budget had no room for. They go with the next of their region that it has room for.
    withheld: BTreeSet<Span>,
    promises: Vec<Promise>,
    /// The budget is used up to this age of the recording.
    spent_until: Option<f64>,
    minds_exit: bool,
}

/// A region that there was no room for. If no more work changes it, it is a final result, and is logged late.
struct Promise {
    ticket: u64,
    region: Span,
    /// Of its pages at the wait. `None` once work has reached it again.
    hashes: Option<Vec<u64>>,
}

impl Answers {
    pub fn reached(&mut self, region: Span) {
        let thread = threads::current();
        if let Some((_, other)) = self.owners.insert(region.start, (region, thread))
            && (other != thread || self.sharers.contains_key(&region.start))
        {
            self.sharers.entry(region.start).or_insert_with(|| Sharers::new(region, other)).add(thread);
        }
        self.promises.iter_mut().filter(|it| it.region == region).for_each(|it| it.hashes = None);
    }

    /// Whether the calling thread's own work was the last to reach a region. Another's may have been queued after this
    /// one's wait began, so that the wait says nothing of it.
    pub fn is_own(&self, region: Span) -> bool {
        self.owners.get(&region.start).is_none_or(|&(_, owner)| owner == threads::current())
    }

    pub(super) fn has_owners(&self) -> bool {
        !self.owners.is_empty()
    }

    pub(super) fn has_owner(&self, region: Span) -> bool {
        self.owners.contains_key(&region.start)
    }

    pub fn changed(&mut self, pages: impl IntoIterator<Item = Span>) {
        self.changed.extend(pages);
    }

    fn take_withheld(&mut self, region: Span) -> impl Iterator<Item = Span> {
        let pages =
            self.withheld.extract_if(Span::new(region.start, 0)..Span::new(region.end(), 0), |_| true);
        pages.filter(move |&page| region.covers(page))
    }
}

#[allow(unsafe_code)]
fn keep_promises_at_exit() {
    extern "C" fn at_exit() {
        crate::call::outside_hooks(|recording| recording.keep_promises(|_| true));
    }
    // SAFETY: the shim is never unloaded. The runtime's handler, which frees the memory, is older and runs later.
    unsafe { libc::atexit(at_exit) };
}

impl Recording {
    /// Those that a host function is to get, as far as the budget allows.
    pub(super) fn regions_for_function(&mut self) -> Vec<Span> {
        let is_in_use = |it: &Span| self.watched.is_lent(it.start) || self.managed.is_reached(it.start);
        let mut regions: Vec<_> = self.answers.owners.values().map(|it| it.0).filter(is_in_use).collect();
        regions.retain(|&region| self.afford_for_function(region));
        regions
    }

    pub(super) fn afford_for_function(&mut self, region: Span) -> bool {
        let is_hosts = self.is_shared_with_host(region);
        let is_too_much = is_hosts && region.len > SMALL_REGION && !self.afford(region.len);
        if is_too_much {
            self.withhold(region);
        }
        is_hosts && !is_too_much
    }

    /// A rerun stops at the call that is logged next.
    pub(super) fn withhold(&mut self, region: Span) {
        self.log.event(Event::ApiLog(ApiLog::Withheld(region)));
    }

    /// Registered memory outlives its registration, or else its context, and the call that ends either
    /// waits for the work on it. True if a rerun has something to do at that call.
    pub(super) fn log_last_results(&mut self, args: CallArgs) -> bool {
        let address = args.find("address");
        let is_going = |it: &Span| {
            address.is_none_or(|start| start == it.start) && self.memory.pinned_at(it.start).is_some()
        };
        let regions: Vec<_> = self.memory.host_regions().filter(is_going).collect();
        let unfinished = regions.into_iter().find(|&region| !self.users_fall_idle(region));
        // A release seldom ends the context, and then waits for nothing.
        let unfinished = unfinished.filter(|_| !args.function.contains("Release"));
        unfinished.inspect(|&region| self.withhold(region));
        self.reclaim_lent(None);
        self.log_changed_pages(None) || unfinished.is_some()
    }

    /// Before the region at `freed` goes, or else a context.
    pub(super) fn before_release(&mut self, freed: Option<u64>) {
        self.give_up_arrivals(freed);
        self.keep_promises(|region| freed.is_none_or(|start| start == region.start));
        if let Some((region, _)) = freed.and_then(|start| self.answers.owners.remove(&start)) {
            self.answers.take_withheld(region).for_each(drop);
            self.answers.sharers.remove(&region.start);
        }
    }

    /// True if there were any. What comes later is added to `late`, if the call has a place for it.
    pub(super) fn log_changed_pages(&mut self, mut late: Option<&mut Vec<Delivery>>) -> bool {
        self.keep_promises(|_| false);
        let mut by_region = BTreeMap::<Span, Vec<Span>>::new();
        while let Some(page) = self.answers.changed.pop_first() {
            if let Some((region, _)) =
                self.memory.region_at(page.start).filter(|_| self.is_shared_with_host(page))
            {
                by_region.entry(region).or_default().push(page);
            }
        }
        let has_news = !by_region.is_empty();
        for (region, pages) in by_region {
            if region.len > SMALL_REGION && !self.afford(pages.iter().map(|page| page.len).sum()) {
                self.answers.withheld.extend(pages);
                match late.as_mut().and_then(|late| Some((late, self.promise(region)?))) {
                    Some((late, delivery)) => late.push(delivery),
                    None => self.withhold(region),
                }
                continue;
            }
            let owner = self.answers.owners.get(&region.start).map_or(threads::current(), |it| it.1);
            let pages: BTreeSet<_> = self.answers.take_withheld(region).chain(pages).collect();
            let mut sharers = self.answers.sharers.get_mut(&region.start);
            sharers.iter().for_each(|sharers| self.log.event(sharers.event()));
            for page in pages {
                // Another thread may be storing to a shared page, and its hash must be that of what is logged.
                let copy = sharers.is_some().then(|| host::bytes(page).to_vec());
                let bytes = copy.as_deref().unwrap_or(host::bytes(page));
                sharers.iter_mut().for_each(|sharers| sharers.note_logged(page, bytes));
                let left = |data| Event::ApiLog(ApiLog::Left { address: page.start, data, owner });
                self.log.event_with(bytes, left);
            }
        }
        has_news
    }

    fn promise(&mut self, region: Span) -> Option<Delivery> {
        // Hashing needs the GPU, which other work may fill.
        (self.all_idle() == Ok(true)).then_some(())?;
        let (hashes, ticket) = (self.hash_pages(&pages_of(&[region]))?, self.arrivals.new_ticket());
        self.answers.promises.iter_mut().filter(|it| it.region == region).for_each(|it| it.hashes = None);
        self.answers.promises.push(Promise { ticket, region, hashes: Some(hashes) });
        if !std::mem::replace(&mut self.answers.minds_exit, true) {
            keep_promises_at_exit();
        }
        Some(Delivery { ticket, to: Destination::Address(region.start) })
    }

    /// Settles those that are broken, that there is room for by now, or whose region `is_going`.
    fn keep_promises(&mut self, is_going: impl Fn(Span) -> bool) {
        for Promise { ticket, region, hashes } in std::mem::take(&mut self.answers.promises) {
            if hashes.is_some() && !is_going(region) && !self.afford(region.len) {
                self.answers.promises.push(Promise { ticket, region, hashes });
                continue;
            }
            let now = region.pieces(page::SIZE).map(|page| page::hash(host::bytes(page)));
            let event = |data| Event::ApiLog(ApiLog::Arrived { ticket, data });
            if self.is_shared_with_host(region) && hashes.is_some_and(|then| now.eq(then)) {
                self.answers.take_withheld(region).for_each(drop);
                self.log.event_with(host::bytes(region), event);
            } else {
                self.log.event(event(Data::default()));
            }
        }
    }

    /// Any amount is granted while there is no debt, so that one large result is always kept.
    fn afford(&mut self, bytes: u64) -> bool {
        let (now, budget) = (self.schedule.age(), self.schedule.budget);
        let spent_until = self.answers.spent_until.unwrap_or(f64::MIN).max(now - SAVED_SECONDS);
        let is_granted = spent_until <= now || budget.exact;
        if is_granted {
            self.answers.spent_until =
                Some(spent_until + 2.0 * bytes as f64 / budget.bytes_per_second as f64);
        }
        is_granted
    }
}
