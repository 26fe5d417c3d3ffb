//! Keeps the device busy through a run of launches. The state is then ahead of memory until they are awaited.

use rewarp_trace::Event;

use super::Machine;
use super::apply::Halt;
use crate::Error;
use crate::device::Finish;

impl Machine<'_> {
    /// True if the event needs no more doing, even though earlier launches may still be running.
    pub(super) fn try_queue(&mut self, event: &Event) -> bool {
        let launch = match event {
            Event::Launch(launch) if self.sweep.is_none() => launch,
            other => return matches!(other, Event::Caller(_) | Event::Order(_) | Event::Moment),
        };
        let objects = self.state.surroundings.objects();
        if self.state.surroundings.is_exchange || !objects.arrays.is_empty() || !objects.textures.is_empty() {
            return false;
        }
        let call = self.state.call(self.trace, launch, self.timeouts.of(self.state.next.launch));
        // An error is an earlier launch's fault, which awaiting it shows; or else it comes again.
        let is_queued = self.device.queue(&call).unwrap_or(false);
        if is_queued {
            self.first_queued.get_or_insert(self.state.next.launch);
        }
        is_queued
    }

    /// Gives the launch that did not complete, if one did not.
    pub(super) fn await_queued(&mut self) -> Result<Option<Halt>, Error> {
        let Some(first) = self.first_queued.take() else { return Ok(None) };
        let outcome = self.device.await_queued(&mut |index| (self.progress)(first + index));
        if !matches!(outcome, Ok((_, Finish::Completed))) {
            (self.is_spoiled, self.is_spent) = (true, true);
        }
        let (index, finish) = outcome?;
        self.timeout = self.timeouts.of(first + index);
        Ok((finish != Finish::Completed).then_some(Halt::Failed { launch: first + index, finish }))
    }
}
