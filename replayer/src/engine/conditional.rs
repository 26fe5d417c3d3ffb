//! Runs the bodies of a graph's conditional node.

use std::time::Instant;

use rewarp_trace::StreamId;
use rewarp_trace::conditional::{Step, place_of};

use super::ReplayEngine;
use crate::Error;
use crate::RunPosition;
use crate::device::Finish;

impl ReplayEngine<'_> {
    /// All of it has the time of one launch.
    pub(super) fn run_conditional(
        &mut self,
        at: RunPosition,
        steps: &[Step],
        stream: StreamId,
    ) -> Result<Finish, Error> {
        let kernels = self.trace.catalog().kernels.len();
        let is_known = |step: &Step| !matches!(step, Step::Launch(it) if it.kernel.0 as usize >= kernels);
        self.require(steps.iter().all(is_known), "a launch is of an unknown kernel")?;
        let (began, mut next) = (Instant::now(), 0);
        while let Some(step) = steps.get(next) {
            self.progress.tell(at.launch);
            if began.elapsed() > self.timeout {
                self.is_spent = true;
                return Ok(Finish::TimedOut);
            }
            match step.work(stream).map(|event| self.apply(at, &event)).transpose()? {
                None | Some(Finish::Completed) => {}
                Some(failure) => return Ok(failure),
            }
            next = match *step {
                Step::Jump(to) => to as usize,
                Step::JumpIf { condition, value, is_equal, to }
                    if (self.read(place_of(condition))? == value.to_le_bytes()) == is_equal =>
                {
                    to as usize
                }
                _ => next + 1,
            };
        }
        Ok(Finish::Completed)
    }
}
