//! Footprints on the emulator.

use std::sync::Mutex;

use rewarp_emulator::{Ending, Observer, Options, Phase, Sight};
use rewarp_probes::Marks;
use rewarp_trace::history::{Cause, Space};
use rewarp_trace::{Span, SpanSet};

use super::{Cpu, finish};
use crate::Error;
use crate::device::{Accesses, Call, Finish, Footprint, Probing, Surveying};

const NO_PANIC: &str = "a panic ends the worker";

struct Marker {
    /// By instruction. One that is watched runs slowly.
    may_access: Vec<bool>,
    accesses: Accesses,
    touched: Mutex<SpanSet>,
}

impl Marker {
    fn mark(&self, span: Span) {
        let touched = &mut *self.touched.lock().expect(NO_PANIC);
        if !touched.covers(span) {
            touched.insert(span.rounded_out(Marks::PIECE));
        }
    }
}

impl Observer for Marker {
    fn watches_block(&self, _: u64) -> bool {
        true
    }

    fn watches(&self, instruction: u32) -> bool {
        self.may_access[instruction as usize]
    }

    fn see(&self, sight: &Sight<'_>) {
        if let Phase::Access(kind, span) = sight.phase
            && self.accesses.include(kind)
        {
            self.mark(span);
        }
    }
}

impl Surveying for Cpu {
    fn footprint(
        &mut self,
        call: &Call<'_>,
        _: &SpanSet,
        accesses: Accesses,
        _: bool,
    ) -> Result<(Option<Footprint>, Finish), Error> {
        let instructions = self.code(call)?.instructions;
        let may_access = instructions
            .iter()
            .map(|it| rewarp_isa::ptx::Instruction::parse(&it.text).may_access_memory())
            .collect();
        let marker = Marker { may_access, accesses, touched: Mutex::default() };
        let report = self.run(call, Options { observer: Some(&marker), ..Options::default() })?;
        if let Ending::Faulted { offenders, .. } = &report.ending
            && accesses == Accesses::All
        {
            for offender in offenders {
                if let Cause::Unmapped { space: Space::Global, address } = offender.cause {
                    marker.mark(Span::new(address, 1));
                }
            }
        }
        let touched = marker.touched.into_inner().expect(NO_PANIC);
        Ok((Some(Footprint { touched, ..Footprint::default() }), finish(call, &report.ending)))
    }
}
