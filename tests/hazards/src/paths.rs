//! Follows each instruction's results and operands along every path, until they are safe or a hazard is met.
//!
//! Paths end where control leaves by a register or for another section. Stubs must have nothing under way there, so
//! for them the check is complete. The kernel's own code may, and is not followed further.

use std::rc::Rc;

use rustc_hash::FxHashSet;

use rewarp_isa::sass::{Condition, Flow, LEN, Op, Register};

use crate::instruction::{Instruction, Registers, SCOREBOARDS, Schedule};
use crate::latency::{self, LONGEST, Role};
use crate::units::{Queue, Unit};

/// An instruction's own wait sees a signal only this many cycles after it is issued. `DEPBAR` sees it at once.
const SCOREBOARD_LATENCY: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A result of fixed latency is used or overwritten too soon.
    TooSoon { register: Register, cycles: u8, needed: u8 },
    /// A result of varying latency is used or overwritten with no wait for it.
    ResultNotAwaited,
    /// An operand is overwritten while a queue may still have to read it.
    OperandNotRead,
    /// A stub hands control to code that cannot know what is under way.
    LeftUnderWay,
}

/// Both are indices of instructions.
pub struct Hazard {
    pub first: usize,
    pub second: usize,
    pub kind: Kind,
}

pub struct Function<'a> {
    pub sm: u32,
    pub ops: &'a [Op],
    pub instructions: &'a [Rc<Instruction>],
    /// The index at which the probes' stubs begin.
    pub stubs: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Awaited {
    Cycles,
    Result,
    Read,
}

/// What one instruction still has under way, at a point on a path.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Pending {
    awaited: Awaited,
    registers: Registers,
    /// Since it was issued, up to [`LONGEST`].
    cycles: u8,
    /// For each scoreboard: 0 if a wait for it does not help, or else how many signals it has had, from the first that
    /// does help.
    signals: [u8; SCOREBOARDS],
    /// Its guard has not been overwritten, so code under the opposite guard does not meet it.
    knows_guard: bool,
}

impl Function<'_> {
    /// The first for each result or operand of each instruction.
    pub fn hazards(&self) -> Vec<Hazard> {
        let (mut found, mut seen) = (Vec::new(), FxHashSet::default());
        for (first, instruction) in self.instructions.iter().enumerate().filter(|(_, it)| !it.never_runs()) {
            let (schedule, queue) = (Schedule::of(self.ops[first]), self.queue(first));
            if schedule.drains {
                continue;
            }
            let under_way = [
                (Awaited::Cycles, instruction.written, !matches!(instruction.unit, Unit::Queued(_))),
                (Awaited::Result, instruction.written, queue.is_some()),
                (Awaited::Read, instruction.operands, queue.is_some()),
            ];
            for (awaited, registers, _) in under_way.into_iter().filter(|it| it.2 && !it.1.is_empty()) {
                let knows_guard =
                    instruction.effect.guard.is_some_and(|it| !instruction.written.contains(it.register));
                let mut pending = Pending {
                    awaited,
                    registers,
                    cycles: schedule.stall,
                    signals: [0; SCOREBOARDS],
                    knows_guard,
                };
                pending.count_signals(schedule, true);
                seen.clear();
                found.extend(self.follow(first, pending, &mut seen));
            }
        }
        found
    }

    fn queue(&self, index: usize) -> Option<Queue> {
        let instruction = &self.instructions[index];
        instruction.unit.queue(instruction.effect.mnemonic().starts_with('D'), self.sm, index >= self.stubs)
    }

    fn follow(
        &self,
        first: usize,
        pending: Pending,
        seen: &mut FxHashSet<(usize, Pending)>,
    ) -> Option<Hazard> {
        let (mut next, mut branches) = (Some((first + 1, pending)), Vec::new());
        while let Some((at, mut pending)) = next.take().or_else(|| branches.pop()) {
            let Some(instruction) = self.instructions.get(at) else { continue };
            let schedule = Schedule::of(self.ops[at]);
            if pending.is_over(schedule, instruction) {
                continue;
            }
            let guard = self.instructions[first].effect.guard.filter(|_| pending.knows_guard);
            let runs = guard.zip(instruction.effect.guard).and_then(|(known, guard)| implied(known, guard));
            if runs != Some(false) && !instruction.never_runs() {
                if let Some(kind) = self.conflict(first, at, &pending) {
                    return Some(Hazard { first, second: at, kind });
                }
                if pending.awaited == Awaited::Cycles {
                    pending.registers = pending.registers.without(&instruction.written);
                }
            }
            // A warp passes a barrier only when its queue has read all operands, and given what it loads from shared memory.
            let is_before_barrier = instruction.effect.flow == Flow::Barrier
                && pending.awaited != Awaited::Cycles
                && self.finishes_after(first, at, pending.awaited);
            if schedule.drains || is_before_barrier {
                continue;
            }
            pending.knows_guard &= guard.is_some_and(|it| !instruction.written.contains(it.register));
            pending.cycles = (pending.cycles + schedule.stall).min(LONGEST);
            pending.count_signals(schedule, self.finishes_after(first, at, pending.awaited));

            let target = self.target(at).filter(|_| runs != Some(false));
            branches.extend(target.map(|target| (target, pending)).filter(|it| seen.insert(*it)));
            let may_be_skipped = instruction.effect.guard.is_some() && runs != Some(true);
            next = (instruction.falls_through || may_be_skipped).then_some((at + 1, pending));
        }
        None
    }

    /// Where a branch or a call leads, if the instruction itself says so.
    fn target(&self, at: usize) -> Option<usize> {
        let effect = &self.instructions[at].effect;
        let is_direct = effect.flow == Flow::Branch && effect.opcode() == "BRA"
            || effect.flow == Flow::Call { relative: true, through: None };
        is_direct.then(|| self.ops[at].target(self.sm, at * LEN) as usize / LEN)
    }

    /// Whether `second` gives its result, or reads its operands, only after `first` has. Probes must not rely on that.
    fn finishes_after(&self, first: usize, second: usize, awaited: Awaited) -> bool {
        let (Some(earlier), Some(later)) = (self.queue(first), self.queue(second)) else { return false };
        first < self.stubs && (earlier == later || awaited == Awaited::Read)
    }

    fn conflict(&self, first: usize, second: usize, pending: &Pending) -> Option<Kind> {
        let (earlier, later) = (&self.instructions[first], &self.instructions[second]);
        let leaves = matches!(
            later.effect.flow,
            Flow::TableBranch | Flow::Jump | Flow::Call { .. } | Flow::Return { .. }
        );
        if first >= self.stubs && leaves && self.target(second).is_none() {
            let is_ready =
                pending.awaited == Awaited::Cycles && pending.cycles >= self.longest_latency(first);
            if !is_ready {
                return Some(Kind::LeftUnderWay);
            }
        }
        if !pending.registers.meets(&later.read_or_written) {
            return None;
        }
        let is_pending = |register: &Register| pending.registers.contains(*register);
        let overwrites =
            pending.registers.meets(&later.written) && !self.finishes_after(first, second, pending.awaited);
        match pending.awaited {
            Awaited::Read => overwrites.then_some(Kind::OperandNotRead),
            Awaited::Result => {
                // A chain of products hands its sum on inside the unit.
                let is_chain = earlier.effect.opcode().ends_with("MMA")
                    && earlier.effect.opcode() == later.effect.opcode()
                    && self.finishes_after(first, second, Awaited::Result);
                let reads = later
                    .reads
                    .iter()
                    .any(|(it, role)| is_pending(it) && !(is_chain && *role == Role::Addend));
                (overwrites || reads).then_some(Kind::ResultNotAwaited)
            }
            Awaited::Cycles => {
                let (sm, writer) = (self.sm, earlier.unit);
                let reads = later.reads.iter().filter(|(register, _)| is_pending(register));
                let reads = reads
                    .map(|&(it, role)| (it, latency::read_after_write(sm, it, writer, later.unit, role)));
                let writes = later.effect.writes.iter().copied().filter(is_pending);
                let writes = writes.map(|it| (it, latency::write_after_write(sm, it, writer, later.unit)));
                let (register, needed) = reads.chain(writes).find(|&(_, needed)| needed > pending.cycles)?;
                Some(Kind::TooSoon { register, cycles: pending.cycles, needed })
            }
        }
    }

    /// For a reader of which nothing is known.
    fn longest_latency(&self, writer: usize) -> u8 {
        let writer = &self.instructions[writer];
        let latency = |&register| {
            latency::read_after_write(self.sm, register, writer.unit, Unit::Product(LONGEST), Role::Guard)
        };
        writer.effect.writes.iter().map(latency).max().unwrap_or(0)
    }
}

/// Whether `guard` holds where `known` does, if that follows.
fn implied(known: Condition, guard: Condition) -> Option<bool> {
    (known.register == guard.register).then_some(known.negated == guard.negated)
}

impl Pending {
    /// Whether it has finished by the time that an instruction is issued.
    fn is_over(&self, schedule: Schedule, instruction: &Instruction) -> bool {
        if self.awaited == Awaited::Cycles {
            return self.cycles >= LONGEST || self.registers.is_empty();
        }
        let is_awaited = |number: usize| schedule.waits >> number & 1 == 1 && self.signals[number] > 0;
        let is_outnumbered =
            |(number, left): (usize, u8)| self.signals.get(number).is_some_and(|&count| count > left);
        self.cycles >= SCOREBOARD_LATENCY && (0..SCOREBOARDS).any(is_awaited)
            || instruction.counted_waits.iter().copied().any(is_outnumbered)
    }

    /// `helps` says that the signalling instruction does not finish before the pending one.
    fn count_signals(&mut self, schedule: Schedule, helps: bool) {
        /// More than any `DEPBAR.LE` of ptxas leaves outstanding, but for the waits of asynchronous copies.
        const MANY: u8 = 16;
        let signals =
            [(schedule.write_scoreboard, true), (schedule.read_scoreboard, self.awaited == Awaited::Read)];
        for (number, covers) in signals.into_iter().filter_map(|(number, covers)| Some((number?, covers))) {
            let count = &mut self.signals[number];
            if self.awaited != Awaited::Cycles && (*count > 0 || helps && covers) {
                *count = (*count + 1).min(MANY);
            }
        }
    }
}
