//! Arrivals at one of a block's numbered barriers, such as that of `__syncthreads()`.

use crate::Instruction;
use crate::text::{Text, integer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Barrier {
    /// Otherwise the thread arrives and goes on.
    pub waits: bool,
    /// A predicate's name, and whether it is negated.
    guard: Option<(String, bool)>,
    number: String,
    /// With none, the barrier is for the whole block.
    threads: Option<String>,
    /// Machine code has one register for both, with the number of threads in its high half.
    is_packed: bool,
}

impl Instruction {
    pub fn barrier(&self) -> Option<Barrier> {
        Barrier::of(self.text(), matches!(self, Instruction::Sass(_)))
    }
}

impl Barrier {
    /// How many barriers a block has.
    pub const COUNT: usize = 16;

    pub(crate) fn of(text: &Text, is_sass: bool) -> Option<Barrier> {
        if !["BAR", "bar", "barrier"].contains(&text.opcode()) || text.has_any(&["warp", "cluster"]) {
            return None;
        }
        let mut operands = text.operands();
        // A reduction ends with a predicate, and in PTX it begins with its result.
        if text.has_any(&["RED", "red"]) {
            operands.pop();
            operands.drain(..operands.len().min(usize::from(!is_sass)));
        }
        let (number, threads) = (operands.first().copied().unwrap_or("0"), operands.get(1).copied());
        Some(Barrier {
            waits: !text.has_any(&["ARV", "arrive"]),
            guard: text.guard().map(|it| (it.trim_start_matches('!').into(), it.starts_with('!'))),
            is_packed: is_sass && threads == Some(number) && integer(number).is_none(),
            number: number.into(),
            threads: threads.map(String::from),
        })
    }

    pub fn is_for_whole_block(&self) -> bool {
        self.threads.is_none()
    }

    /// Whether its guard is known to be false. `register` gives what one holds, by name.
    pub fn is_skipped(&self, register: impl Fn(&str) -> Option<u64>) -> bool {
        self.guard
            .as_ref()
            .is_some_and(|(name, negated)| register(name).is_some_and(|it| (it != 0) == *negated))
    }

    /// Its number, and how many threads it takes, if it is not for the whole block and both are known.
    pub fn counted(&self, register: impl Fn(&str) -> Option<u64>) -> Option<(usize, u64)> {
        let value = |operand: &str| integer(operand).or_else(|| register(operand));
        let (number, threads) = (value(&self.number)?, value(self.threads.as_ref()?)?);
        Some((number as usize % Self::COUNT, if self.is_packed { threads >> 16 & 0xfff } else { threads }))
    }
}

#[cfg(test)]
mod tests {
    use rewarp_trace::history::Form;

    use super::*;

    #[test]
    fn a_barrier_has_its_number_and_its_threads_in_both_forms() {
        let register = |name: &str| Some(if name == "R9" { 0x80_0003 } else { 96 });
        let (sass, ptx) = (Form::Sass { sm: 90 }, Form::Ptx);
        for (form, text, waits, counted) in [
            (sass, "BAR.SYNC.DEFER_BLOCKING 0x0", true, None),
            (sass, "BAR.RED.OR.DEFER_BLOCKING 0x0, P0", true, None),
            (sass, "BAR.RED.POPC.DEFER_BLOCKING 0x1, 0x40, P0", true, Some((1, 64))),
            (sass, "BAR.SYNC.DEFER_BLOCKING 0x3, R17", true, Some((3, 96))),
            (sass, "BAR.ARV R9, R9", false, Some((3, 128))),
            (ptx, "bar.red.or.pred %p2, 0, %p1", true, None),
            (ptx, "bar.red.popc.u32 %r8, 1, 64, !p", true, Some((1, 64))),
            (ptx, "barrier.cta.arrive.aligned 2, %r2", false, Some((2, 96))),
        ] {
            let barrier = Instruction::parse(form, text).barrier().unwrap();
            assert_eq!((barrier.waits, barrier.counted(register)), (waits, counted), "{text}");
            assert_eq!(barrier.is_for_whole_block(), counted.is_none(), "{text}");
        }
        assert!(Instruction::parse(sass, "@!P1 BAR.ARV 0x1, 0x40").barrier().unwrap().is_skipped(register));
        assert_eq!(Instruction::parse(ptx, "bar.warp.sync -1").barrier(), None);
    }
}
