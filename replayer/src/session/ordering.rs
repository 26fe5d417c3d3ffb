//! What to do about a divergence: try the other orders that the recording allows, look for a launch that does not
//! repeat, and go on from the next checkpoint.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::mem::take;
use std::ops::Range;
use std::time::{Duration, Instant};

use rewarp_trace::{Event, Position};

use super::Session;
use crate::budget::Meter;
use crate::device::{Finish, Timeouts};
use crate::engine::order::{Choices, Plan, Ran, alternatives, episodes};
use crate::recording::{checkpoint_before, checkpoints, end_of, hash_point_before, hash_points};
use crate::worker::{Request, request};
use crate::{Budget, Divergence, Error, Report, RunPosition, Work, launches};

/// For one stretch between two sets of hashes.
const MAX_TRIES: u32 = 64;
/// For all stretches together.
const SEARCH_WORK: Work = Work::seconds(60);
/// In another order a kernel may wait for ever. It gets this, and four times what the whole stretch took.
const LEAST_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Ordering {
    pub plan: RefCell<Plan>,
    /// By the event of the hash point before the stretch.
    searches: BTreeMap<u64, OrderSearch>,
    /// The work of those searches.
    meter: Meter,
    /// No search may change the order.
    pub is_fixed: bool,
}

/// How the search for an order of overlapping work has gone, in one stretch between two sets of hashes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OrderSearch {
    /// Besides the order that the marks suggest.
    pub tried: u32,
    pub has_matched: bool,
    /// It ran out of tries, or of its budget.
    pub is_cut_short: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Overtakers {
    pub count: u64,
    /// The last of them, and the first launch that it ran before.
    pub latest: Option<(u64, u64)>,
}

impl std::fmt::Display for OrderSearch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let outcome = match (self.has_matched, self.is_cut_short) {
            (true, _) => "the last matches the recording",
            (false, true) => "none matches the recording, and the search stopped there",
            (false, false) => "none matches the recording",
        };
        write!(f, "work on different streams overlapped; of {} orders tried, {outcome}", self.tried + 1)
    }
}

pub(super) fn divergence_of(report: &Report) -> Option<u64> {
    report.divergence.as_ref().and_then(Divergence::unexplained_at)
}

fn is_stuck(report: &Report) -> bool {
    matches!(report.failure, Some((_, Finish::TimedOut)))
}

/// More is better.
fn merit(report: &Report) -> (bool, u64) {
    if is_stuck(report) {
        return (false, 0);
    }
    (report.divergence.is_none(), report.hash_points_checked + report.outputs_checked)
}

impl Session {
    /// The searches so far, in the order of their stretches.
    pub fn order_searches(&self) -> Vec<OrderSearch> {
        self.ordering.searches.values().copied().filter(|it| it.tried > 0 || it.is_cut_short).collect()
    }

    /// The search that failed to mend this, if work overlapped before it.
    pub fn order_search(&self, divergence: &Divergence) -> Option<OrderSearch> {
        let search = self.ordering.searches.get(&hash_point_before(&self.trace, divergence.rank).rank)?;
        Some(*search).filter(|it| it.tried > 0 || it.is_cut_short)
    }

    /// Of the event that has this place in the trace: its place in the order in which the GPU ran them.
    pub fn place_of(&self, called: Position) -> Result<RunPosition, Error> {
        match self.trace.catalog().streams {
            0 => Ok(RunPosition::at_rest(called)),
            _ => self.ordering.plan.borrow_mut().place_of(&self.trace, called),
        }
    }

    /// The number in the trace of the event that ran there.
    pub fn event_at(&self, at: RunPosition) -> Result<u64, Error> {
        match self.trace.catalog().streams {
            0 => Ok(at.rank),
            _ => self.ordering.plan.borrow_mut().event_at(&self.trace, at.rank),
        }
    }

    /// Visits the events that ran before `end`, in the order of their calls, but may pass over any that neither allocate
    /// nor free.
    pub fn visit_allocating_before(
        &self,
        end: RunPosition,
        mut visit: impl FnMut(Position, &Event),
    ) -> Result<(), Error> {
        let settled = hash_point_before(&self.trace, end.rank).rank;
        let mut ranges = self.trace.allocating_events(settled)?;
        let start = ranges.pop().map_or(settled, |last| last.start);
        for range in ranges {
            for item in self.trace.lean_events(range.start).take((range.end - range.start) as usize) {
                item.map(|(at, event)| visit(at, &event))?;
            }
        }
        let (mut events, mut unseen) = (self.trace.lean_events(start), end.rank.saturating_sub(start));
        while unseen > 0
            && let Some((at, event)) = events.next().transpose()?
        {
            if at.event < settled || self.place_of(at)?.rank < end.rank {
                visit(at, &event);
                unseen -= 1;
            }
        }
        Ok(())
    }

    /// Among these launches, those that ran before one that was called earlier.
    pub fn overtakers(&self, launches: Range<u64>) -> Result<Overtakers, Error> {
        let mut found = Overtakers::default();
        let first = self.trace.launch(launches.start)?.filter(|_| self.trace.catalog().streams > 0);
        let Some((first, _)) = first else { return Ok(found) };
        let plan = &mut *self.ordering.plan.borrow_mut();
        let mut ran = Ran::new(&self.trace, plan, checkpoint_before(&self.trace, first.event).rank)?;
        // The first that has not run, and the later ones that have.
        let (mut awaited, mut ahead) = (launches.start, BTreeSet::new());
        while awaited < launches.end
            && let Some((at, event)) = ran.next(plan)?
        {
            if !matches!(event, Event::Launch(_)) || !launches.contains(&at.launch) {
                continue;
            }
            if at.launch > awaited {
                (found.count, found.latest) = (found.count + 1, Some((at.launch, awaited)));
            }
            ahead.insert(at.launch);
            while ahead.remove(&awaited) {
                awaited += 1;
            }
        }
        Ok(found)
    }

    /// Asks as if no stream had overtaken another around this launch. The answer is then not of the recorded run, so
    /// the session keeps nothing of it.
    pub fn in_call_order<T>(&mut self, launch: u64, ask: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        let (at, _) = launches::get(&self.trace, launch)?;
        let episodes = episodes(&self.trace, hash_point_before(&self.trace, at.event), at.event + 1)?;
        let mut choices = self.ordering.plan.borrow().choices.clone();
        choices.extend(episodes.iter().map(|it| (it.first_event(), it.call_order())));
        let kept = (
            self.ordering.plan.replace(Plan::new(choices)),
            take(&mut self.answers),
            take(&mut self.histories.kept),
        );
        self.ordering.is_fixed = true;
        let answer = ask(self);
        self.ordering.is_fixed = false;
        (*self.ordering.plan.get_mut(), self.answers, self.histories.kept) = kept;
        Ok(answer)
    }

    /// The first suspect that was seen to give two results for one input, in a few more replays.
    pub fn first_varying(&mut self, divergence: &Divergence) -> Result<Option<u64>, Error> {
        let from = hash_point_before(&self.trace, divergence.rank);
        self.ask(&request::FindVarying { from, end: divergence.rank })
    }

    /// Replays from the first checkpoint that this has no part in, to the end or the next divergence. `None` if no
    /// launch follows one.
    pub fn replay_after(&mut self, divergence: &Divergence) -> Result<Option<Report>, Error> {
        let next = checkpoints(&self.trace)
            .find(|at| at.rank >= divergence.rank && at.launch > divergence.suspects.start);
        let next = next.filter(|at| at.launch < self.trace.catalog().end.launch);
        next.map(|from| self.replay_from(from)).transpose()
    }

    pub(super) fn replay_from(&mut self, start: RunPosition) -> Result<Report, Error> {
        self.evidence()?;
        let (timeouts, mut from) = (Timeouts { short_from: None, ..self.timeouts }, start);
        loop {
            let report: Report = self.ask_within(timeouts, &request::Verify { from })?;
            match divergence_of(&report) {
                // What came before is not replayed again for each stretch that is mended, but once at the end.
                Some(event) if self.mend_order(event)? => {
                    from =
                        checkpoint_before(&self.trace, hash_point_before(&self.trace, event).rank).max(start);
                }
                _ if from == start => return Ok(report),
                _ => from = start,
            }
        }
    }

    /// `diverges` gives the event at which an answer differs from the recording.
    pub(super) fn ask_in_matching_order<R: Request>(
        &mut self,
        request: &R,
        diverges: impl Fn(&R::Reply) -> Option<u64>,
    ) -> Result<R::Reply, Error> {
        loop {
            let answer = self.ask(request)?;
            let Some(event) = diverges(&answer) else { return Ok(answer) };
            let (from, searched) = (hash_point_before(&self.trace, event).rank, self.ordering.searches.len());
            let is_better = self.mend_order(event)?;
            let search =
                self.ordering.searches.get(&from).filter(|_| self.ordering.searches.len() > searched);
            if let Some(search) = search.filter(|it| it.tried > 0 && !it.has_matched) {
                self.workers.warn(&search.to_string());
            }
            if !is_better {
                return Ok(answer);
            }
        }
    }

    /// True if the stretch that has this event now has an order in which more of it matches. Each is searched once.
    fn mend_order(&mut self, event: u64) -> Result<bool, Error> {
        let from = hash_point_before(&self.trace, event);
        if self.ordering.is_fixed || self.ordering.searches.contains_key(&from.rank) {
            return Ok(false);
        }
        let budget = self.budget(SEARCH_WORK.less(self.ordering.meter.spent));
        let before = self.ordering.plan.borrow().choices.clone();
        let mut best = before.clone();
        let search = self.search_orders(from, &mut best, &budget);
        let is_better = best != before;
        self.ordering.plan.replace(Plan::new(best));
        self.ordering.meter.charge(self.workers.meter.spent_of(&budget));
        self.ordering.searches.insert(from.rank, search?);
        Ok(is_better)
    }

    /// An order that gets past more outputs than `best` takes its place, and the search goes on from that.
    fn search_orders(
        &mut self,
        from: RunPosition,
        best: &mut Choices,
        budget: &Budget,
    ) -> Result<OrderSearch, Error> {
        let end = hash_points(&self.trace).find(|at| at.rank > from.rank).unwrap_or(end_of(&self.trace));
        let (episodes, mut search) = (episodes(&self.trace, from, end.rank)?, OrderSearch::default());
        if alternatives(&episodes, best).next().is_none() {
            return Ok(search);
        }
        let (began, request) = (Instant::now(), request::Retry { from });
        let mut report: Report = self.ask(&request)?;
        let usual = self.timeouts.usual.min(LEAST_TIMEOUT + 4 * began.elapsed());
        let (mut seen, mut stuck) = (HashSet::from([best.clone()]), 0);
        while let Some(event) = divergence_of(&report) {
            // No order can match if one order gives two results.
            if self.ask(&request)?.divergence != report.divergence {
                break;
            }
            let (known, mut better) = (episodes.partition_point(|it| it.first_event() <= event), None);
            for choices in alternatives(&episodes[..known], best) {
                search.is_cut_short = search.tried == MAX_TRIES || self.has_used_up(budget);
                if search.is_cut_short {
                    break;
                }
                if seen.insert(choices.clone()) {
                    search.tried += 1;
                    self.ordering.plan.replace(Plan::new(choices.clone()));
                    let tried: Report = self.ask_within(Timeouts { usual, ..self.timeouts }, &request)?;
                    stuck += u32::from(is_stuck(&tried));
                    if merit(&tried) > merit(&report) {
                        better = Some((choices, tried));
                        break;
                    }
                }
            }
            let Some(better) = better else { break };
            (*best, report) = better;
            search.has_matched = merit(&report).0;
        }
        if stuck > 0 && !search.has_matched {
            self.workers
                .warn(&format!("in {stuck} of the orders that were tried, a launch was given up as endless"));
        }
        Ok(search)
    }
}
