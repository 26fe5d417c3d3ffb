//! Lanes of a warp that are at the same instruction of the same chain of calls, and run together.

use std::cmp::Ordering;

use rewarp_trace::history::Cause;

use super::context::{Context, LANES, STAGED_ROWS, Stop, ballot};
use super::observe::Phase;
use super::program::{Control, Op};

/// A GPU allows a thread 512 KiB of local memory.
const MAX_LOCAL_BYTES: u32 = 512 << 10;
/// The registers of all of a thread's calls, which a GPU would have spilled there too.
const MAX_ROWS: usize = 1 << 17;
/// A GPU's stack is larger than the frames on it, so a small overrun does not fault.
const STACK_SLACK: u32 = 1024;
pub const STACK_OVERFLOW: &str = "stack overflow";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Caller {
    /// Of the call.
    pub pc: u32,
    base: usize,
    stack: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Ready,
    /// It seems to wait for something, so it lets the warp's other lanes go first.
    Parked,
    /// At a warp-level instruction.
    Meeting,
    AtBarrier,
}

#[derive(Clone)]
pub struct Group {
    pub mask: u32,
    pub pc: u32,
    pub state: State,
    pub callers: Vec<Caller>,
    base: usize,
    stack: u32,
}

impl Group {
    pub fn new(mask: u32, stack: u32) -> Group {
        Group { mask, pc: 0, state: State::Ready, callers: Vec::new(), base: STAGED_ROWS, stack }
    }

    /// Moves these lanes to a group of their own.
    pub fn split(&mut self, mask: u32) -> Group {
        self.mask &= !mask;
        Group { mask, ..self.clone() }
    }

    pub fn is_with(&self, other: &Group) -> bool {
        self.pc == other.pc && self.callers == other.callers
    }

    /// The lesser group is further behind.
    pub fn compare(&self, other: &Group, ops: &[Op]) -> Ordering {
        let same = self.callers.iter().zip(&other.callers).take_while(|(a, b)| a.pc == b.pc).count();
        let key = |group: &Group| {
            let caller = group.callers.get(same);
            (ops[caller.map_or(group.pc, |caller| caller.pc) as usize].rank, caller.is_some())
        };
        key(self).cmp(&key(other))
    }

    /// Points the context at this group's lanes and frame.
    #[inline]
    pub fn focus(&self, context: &mut Context) {
        let function = context.job.program.function_at(self.pc);
        (context.mask, context.base, context.stack) = (self.mask, self.base, self.stack);
        context.stack_end =
            self.stack.saturating_add(function.reach).saturating_add(STACK_SLACK).min(MAX_LOCAL_BYTES);
        if context.warp.registers.len() < self.base + function.rows as usize {
            context.warp.registers.resize(self.base + function.rows as usize, [0; LANES]);
        }
    }

    #[inline(always)]
    pub fn log(&self, context: &mut Context, finished: u32) {
        if let Some(log) = &mut context.block.log {
            log.step(context.job, context.warp.index, self, finished, &context.warp.registers[self.base..]);
        }
        if context.block.is_observed {
            context.show(Phase::After, self.pc, finished & context.mask);
        }
    }

    /// Runs instructions that go on to the next. Returns the first that does not, having run its action,
    /// with the lanes whose guard holds in `context.mask`; or `None` at the deadline, or where other
    /// groups may be waiting.
    #[inline(always)]
    pub fn run<'a>(
        &mut self,
        context: &mut Context<'a>,
        deadline: u64,
        alone: bool,
    ) -> Result<Option<&'a Op>, Stop> {
        let (ops, first) = (&context.job.program.ops[..], context.tally.steps);
        let outcome = loop {
            let op = &ops[self.pc as usize];
            if context.tally.steps >= deadline || op.joins && !alone && context.tally.steps != first {
                break Ok(None);
            }
            context.tally.steps += 1;
            if context.block.is_observed {
                context.block.watched = context.show(Phase::Before, self.pc, self.mask).then_some(self.pc);
            }
            context.mask =
                op.guard.map_or(self.mask, |(row, flip)| self.mask & (ballot(context.row(row)) ^ flip));
            if context.mask != 0 {
                context.tally.caveats |= op.caveats;
                if let Some(Err(stop)) = op.action.as_ref().map(|action| action(context)) {
                    break Err(stop);
                }
                if !matches!(op.control, Control::Next) {
                    break Ok(Some(op));
                }
            }
            self.log(context, self.mask);
            self.pc += 1;
        };
        context.tally.thread_steps += (context.tally.steps - first) * u64::from(self.mask.count_ones());
        outcome
    }

    /// Faults the active lanes if the stack has no room for another call.
    pub fn check_depth(&self, context: &mut Context) -> Result<(), Stop> {
        if self.base > MAX_ROWS || context.stack_end == MAX_LOCAL_BYTES {
            context.fault_lanes(|_, _| Some(Cause::Other(STACK_OVERFLOW.to_owned())))?;
        }
        Ok(())
    }

    pub fn enter(&mut self, context: &mut Context, callee: usize) -> Result<(), Stop> {
        let program = context.job.program;
        let (caller, callee) = (program.function_at(self.pc), &program.functions[callee]);
        self.callers.push(Caller { pc: self.pc, base: self.base, stack: self.stack });
        (self.pc, self.base, self.stack) =
            (callee.entry, self.base + caller.rows as usize, self.stack + caller.local_bytes);
        callee.prologue.as_ref().map_or(Ok(()), |prologue| {
            self.focus(context);
            prologue(context)
        })
    }

    /// Goes on after the call that is returning.
    pub fn leave(&mut self, context: &mut Context, caller: Caller) -> Result<(), Stop> {
        (self.pc, self.base, self.stack) = (caller.pc, caller.base, caller.stack);
        if let Control::Call(call) = &context.job.program.ops[self.pc as usize].control
            && let Some(epilogue) = &call.epilogue
        {
            self.focus(context);
            epilogue(context)?;
        }
        self.pc += 1;
        Ok(())
    }
}
