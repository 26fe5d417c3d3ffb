//! Replays a stretch that has diverged again: in another order, or to see which launch does not repeat.

use std::hash::{DefaultHasher, Hash, Hasher};

use rewarp_trace::{Event, Span, page};

use super::order::{Choices, Plan};
use super::{ReplayEngine, Report, State};
use crate::RunPosition;
use crate::{Budget, Error, Work};

/// No round of runs begins once half of this is spent.
const SEARCH_WORK: Work = Work::seconds(30);
const RUNS: usize = 4;
/// All of memory is hashed after each launch, so this many are looked at first, and then four times as many.
const FIRST_LAUNCHES: usize = 64;

impl ReplayEngine<'_> {
    /// States that the change of order has a part in are given up.
    pub fn choose(&mut self, choices: Choices) {
        let all = self.plan.choices.keys().chain(choices.keys());
        let changed = all.filter(|first| self.plan.choices.get(first) != choices.get(first)).min().copied();
        let Some(changed) = changed else { return };
        self.give_up_states(|state| state.next.rank >= changed);
        self.plan = Plan::new(choices);
    }

    pub(super) fn give_up_states(&mut self, is_stale: impl Fn(&State) -> bool) {
        self.is_spoiled |= is_stale(&self.state);
        for (slot, _) in self.restore_points.extract_if(.., |_, point| is_stale(point)) {
            // If the device has failed, the next request says so.
            let _ = self.device.discard(slot);
        }
        self.verified.clear();
    }

    /// From the hash point at `from` to the next hashes, or to a divergence.
    pub fn retry(&mut self, from: RunPosition) -> Result<Report, Error> {
        self.seek_event(from)?;
        let halt = self.run_until(|ReplayEngine { state, .. }, _| {
            state.checked_at.rank > from.rank || state.divergence.is_some()
        })?;
        Ok(self.bare_report(halt))
    }

    /// The first launch from the hash point at `from` up to rank `end` that was seen to give two results for one input.
    pub fn first_varying(&mut self, from: RunPosition, end: u64) -> Result<Option<u64>, Error> {
        let (budget, mut count) = (self.meter.budget(SEARCH_WORK), FIRST_LAUNCHES);
        loop {
            let first = self.digests(from, end, count, budget.first_of(2))?;
            for _ in 1..RUNS {
                if self.is_spent {
                    return Ok(None);
                }
                let again = self.digests(from, end, first.len(), budget)?;
                if let Some((&(launch, _), _)) =
                    first.iter().zip(again).find(|(first, again)| *first != again)
                {
                    return Ok(Some(launch));
                }
            }
            if first.len() < count || self.is_spent {
                return Ok(None);
            }
            count *= 4;
        }
    }

    /// Launches, each with a hash of all memory after it.
    fn digests(
        &mut self,
        from: RunPosition,
        end: u64,
        count: usize,
        budget: Budget,
    ) -> Result<Vec<(u64, u64)>, Error> {
        self.seek_event(from)?;
        let (mut digests, mut latest) = (Vec::new(), None);
        self.run_until(|engine, event| {
            if let Some(launch) = latest.take() {
                let Ok(mut hashes) = engine.hashes() else { return true };
                // Sums that a sketch makes up for are no cause of a divergence.
                hashes.retain(|&(start, _)| !engine.state.accumulators.meet(Span::new(start, page::SIZE)));
                let mut hasher = DefaultHasher::new();
                hashes.hash(&mut hasher);
                digests.push((launch, hasher.finish()));
            }
            let at = engine.state.next;
            latest = matches!(event, Event::Launch(_)).then_some(at.launch);
            at.rank >= end || digests.len() >= count || engine.meter.has_used_up(&budget)
        })?;
        self.is_spoiled = true;
        Ok(digests)
    }
}
