//! Watches a launch on the emulator.

use rewarp_emulator::{Ending, Probe};
use rewarp_trace::History;
use rewarp_trace::history::Offender;

use super::{Cpu, finish};
use crate::Error;
use crate::device::{Call, Finish, Focus, Probing};

const LOG_BYTES: usize = 256 << 20;

impl Probing for Cpu {
    fn offenders(&mut self, call: &Call<'_>) -> Result<(Vec<Offender>, u64), Error> {
        Ok(match self.run(call, None)?.ending {
            Ending::Faulted { offenders, offender_count, .. } => (offenders, offender_count),
            _ => Default::default(),
        })
    }

    fn capture(&mut self, call: &Call<'_>, focus: Focus) -> Result<(History, Finish), Error> {
        let report =
            self.run(call, Some(Probe { block: focus.block, warp: focus.warp, budget: LOG_BYTES }))?;
        let history = report.history.ok_or_else(|| Error::Device("the emulator logged no history".into()))?;
        Ok((history, finish(call, &report.ending)))
    }
}
