//! Footprints on the GPU.

use rewarp_probes::{Marks, Pass};
use rewarp_trace::history::AccessKind;
use rewarp_trace::{Span, SpanSet};

use super::{Gpu, output_address};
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
        let (plan, span) = (self.plan(call, &kernel)?, Span::new(output_address(faults), marks.size()));
        let table = marks.table(&kernel, span.start, self.layout()?.stack_top)?;
        self.run_into(call, &kernel, &plan, Pass::Fill(&table), span)?.read(|memory| {
            Ok(Footprint { touched: marks.read(&memory.at(0, span.len)?), unmarked: kernel.unmarked() })
        })
    }
}
