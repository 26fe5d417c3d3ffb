//! Keeps a journal on the GPU.

use rewarp_probes::journal::{Coverage, Journal, Keeper};
use rewarp_probes::{Addition, Task};
use rewarp_trace::Span;

use super::{DEVICE_LOG, Gpu, HOLD_MS, HOST_LOG};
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
        let mut plan = self.plan(call, &kernel)?;
        let address = if faults { HOST_LOG.start } else { DEVICE_LOG.start };
        let keeper = Keeper::new(&kernel, coverage, call.launch.grid, address)?;
        let (span, shared_window) = (Span::new(address, keeper.size()), plan.windows.shared.start);
        if faults {
            // Offenders wait, so that the other threads get as far as they can.
            let list = self.add_guard(call, &mut plan, HOLD_MS)?;
            let mut memory = self.pin(span)?;
            let finish = self.run_with(call, &kernel, &plan, Task::Log, Addition::Journal(&keeper))?;
            let bytes = memory.0.bytes();
            let read = |at, len| Ok::<_, Error>(bytes[at as usize..][..len as usize].to_vec());
            let journal = keeper.finish(shared_window, read)?;
            [list, memory].into_iter().for_each(|buffer| buffer.release(finish));
            return Ok((Some(journal), finish));
        }
        self.memory.map(span)?;
        let finish = self.run_with(call, &kernel, &plan, Task::Log, Addition::Journal(&keeper))?;
        if let Finish::Faulted(_) = finish {
            return Ok((None, finish));
        }
        let journal = keeper.finish(shared_window, |at, len| self.read_after(finish, address + at, len))?;
        if finish == Finish::Completed {
            self.memory.unmap(span)?;
        }
        Ok((Some(journal), finish))
    }
}
