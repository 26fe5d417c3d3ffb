//! Keeps a journal on the GPU.

use rewarp_probes::Pass;
use rewarp_probes::journal::{Coverage, Journal, Keeper};
use rewarp_trace::Span;

use super::{Gpu, output_address};
use crate::Error;
use crate::device::{Call, Finish};

impl Gpu {
    pub(super) fn keep_journal(
        &mut self,
        call: &Call<'_>,
        coverage: Coverage,
        faults: bool,
    ) -> Result<(Option<Journal>, Finish), Error> {
        let kernel = self.kernel(call)?;
        let (plan, address) = (self.plan(call, &kernel)?, output_address(faults));
        let keeper = Keeper::new(&kernel, coverage, call.launch.grid, address)?;
        let output =
            self.run_into(call, &kernel, &plan, Pass::Journal(&keeper), Span::new(address, keeper.size()))?;
        output.read(|memory| {
            keeper.finish(plan.windows.shared.start, |at, len| Ok(memory.at(at, len)?.into_owned()))
        })
    }
}
