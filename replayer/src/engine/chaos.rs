//! Judges a run of a launch that was made in another way than replay makes it.

use rewarp_trace::{Event, Launch};

use super::ReplayEngine;
use crate::device::Finish;
use crate::recording::has_succeeded;
use crate::{Error, Work, recorded_fault};

/// How far replay goes on in search of recorded hashes.
const ONWARD_WORK: Work = Work::seconds(3);

impl ReplayEngine<'_> {
    /// After [`ReplayEngine::run_with`]: whether the recording has the same fault, or replay from here meets the recorded
    /// outputs and the next recorded hashes. What differed before the launch and was then overwritten does not count.
    pub fn meets_recording(&mut self, number: u64, launch: Launch, finish: Finish) -> Result<bool, Error> {
        let catalog = self.trace.catalog();
        if finish != Finish::Completed {
            return Ok(!has_succeeded(self.trace, number)
                && recorded_fault(catalog).is_some_and(|(code, _)| finish == Finish::Faulted(code)));
        }
        self.state.note(&Event::Launch(launch));
        (self.state.divergence, self.is_spoiled) = (None, false);
        let budget = self.meter.budget(ONWARD_WORK);
        let halt = self.run_until(|ReplayEngine { state, meter, .. }, _| {
            state.checked_at.launch > number || state.divergence.is_some() || meter.has_used_up(&budget)
        });
        self.is_spoiled = true;
        match halt {
            Ok(_) | Err(Error::NeedsGpu(_)) => {
                Ok(self.state.checked_at.launch > number && self.state.divergence.is_none())
            }
            Err(error) => Err(error),
        }
    }
}
