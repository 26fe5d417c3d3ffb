//! Keeps the device busy through a run of launches. The state is then ahead of memory until they are awaited.

use rewarp_trace::Event;

use super::ReplayEngine;
use super::apply::Halt;
use crate::Error;
use crate::budget::Work;
use crate::device::Finish;

impl ReplayEngine<'_> {
    /// True if the event needs no more doing, even though earlier launches may still be running.
    pub(super) fn try_queue(&mut self, event: &Event) -> bool {
        let launch = match event {
            Event::Launch(launch) if self.sweep.is_none() => launch,
            other => {
                return matches!(
                    other,
                    Event::Caller(_)
                        | Event::Order(_)
                        | Event::Concurrency(_)
                        | Event::Host(_)
                        | Event::ApiLog(_)
                        | Event::Moment
                        | Event::Current(_)
                );
            }
        };
        if self.skips_launches
            || self.stretch.is_some()
            || self.barrier_before(launch).is_some()
            || self.memory_to_survey(launch).is_some()
        {
            return false;
        }
        // If the results cannot be read, applying the launch says so.
        let Ok(Some(results)) = self.results_to_queue(self.state.next.launch) else { return false };
        let objects = self.state.launch_context.objects();
        if self.state.launch_context.is_exchange || !objects.arrays.is_empty() || !objects.textures.is_empty()
        {
            return false;
        }
        let call = self.state.call(self.trace, launch, self.timeouts.of(self.state.next.launch));
        // An error is an earlier launch's fault, which awaiting it shows; or else it comes again.
        let is_queued = self.device.queue(&call, &results).unwrap_or(false);
        if is_queued {
            self.meter.charge(self.costs.of_launch(launch));
            self.queued.push((self.state.next.launch, self.meter.spent));
        }
        is_queued
    }

    /// Gives the launch that did not complete, if one did not.
    pub(super) fn await_queued(&mut self) -> Result<Option<Halt>, Error> {
        let Some(&last) = self.queued.last() else { return Ok(None) };
        let queued = std::mem::take(&mut self.queued);
        let nth = |index: u64| queued.get(index as usize).copied().unwrap_or(last);
        let outcome = self.device.await_queued(&mut |index| self.progress.tell(nth(index).0));
        if !matches!(outcome, Ok((_, Finish::Completed))) {
            (self.is_spoiled, self.is_spent) = (true, true);
        }
        let (index, finish) = outcome?;
        let (launch, spent) = nth(index);
        self.timeout = self.timeouts.of(launch);
        if finish == Finish::Completed {
            return Ok(None);
        }
        // How many were queued behind it depends on timing, so they do not count.
        self.meter.spent = spent;
        if finish == Finish::TimedOut {
            self.meter.charge(Work::of_timeout(self.timeout));
        }
        Ok(Some(Halt::Failed { launch, finish }))
    }
}
