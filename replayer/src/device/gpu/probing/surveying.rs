//! Footprints on the GPU.

use rewarp_probes::{Marks, Task};
use rewarp_trace::history::AccessKind;
use rewarp_trace::{Span, SpanSet};

use super::{DEVICE_LOG, Gpu, HOLD_MS, HOST_LOG};
use crate::Error;
use crate::device::{Accesses, Call, Finish, Footprint, Surveying};

impl Surveying for Gpu {
    fn footprint(
        &mut self,
        call: &Call<'_>,
        within: &SpanSet,
        accesses: Accesses,
        faults: bool,
    ) -> Result<(Option<Footprint>, Finish), Error> {
        let [reads, writes] = [AccessKind::Load, AccessKind::Store].map(|kind| accesses.include(kind));
        let (kernel, marks) = (self.kernel(call)?, Marks::over(within, reads, writes)?);
        let mut plan = self.plan(call, &kernel)?;
        let span = Span::new(if faults { HOST_LOG.start } else { DEVICE_LOG.start }, marks.size());
        let table = marks.table(&kernel, span.start, self.layout()?.stack_top)?;
        let (touched, finish) = if faults {
            // Offenders wait, as they do while a history is taken, so that the other threads show what they need.
            let (list, mut memory) = (self.add_guard(call, &mut plan, HOLD_MS)?, self.pin(span)?);
            let finish = self.run_probed(call, &kernel, &plan, Task::Fill(&table))?;
            let touched = marks.read(memory.0.bytes());
            [list, memory].into_iter().for_each(|buffer| buffer.release(finish));
            (touched, finish)
        } else {
            self.memory.map(span)?;
            let finish = self.run_probed(call, &kernel, &plan, Task::Fill(&table))?;
            if let Finish::Faulted(_) = finish {
                return Ok((None, finish));
            }
            let touched = marks.read(&self.read_after(finish, span.start, span.len)?);
            if finish == Finish::Completed {
                self.memory.unmap(span)?;
            }
            (touched, finish)
        };
        Ok((Some(Footprint { touched, unmarked: kernel.unmarked() }), finish))
    }
}
