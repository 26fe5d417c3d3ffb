//! One thread's steps, calls and registers.
//!
//! A thread *at* step `s` is about to execute it. The indices cost one pass over the thread when they are
//! first needed; after that a look-up is a binary search.

use std::cell::OnceCell;
use std::ops::Range;

use rewarp_image::debug::CodeContext;
use rewarp_trace::history::{Access, Form, Instruction, Thread};

use super::block::Block;
use crate::values::value::Unknown;

#[derive(Clone, Copy)]
pub(crate) struct Timeline<'a> {
    pub block: &'a Block,
    pub rank: usize,
    pub thread: &'a Thread,
    pub indices: &'a Indices,
}

#[derive(Default)]
pub(crate) struct Indices {
    stretches: OnceCell<Vec<Stretch>>,
    /// By register, in order of step.
    writes: OnceCell<Vec<Vec<Write>>>,
    barriers: OnceCell<Vec<u32>>,
    /// By instruction, the steps at it.
    visits: OnceCell<Vec<Vec<u32>>>,
}

/// One real call of a function, the kernel included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Activation {
    pub start: u32,
    pub depth: u32,
}

impl Activation {
    /// The caller's step that made the call.
    pub fn call(self) -> Option<u32> {
        self.start.checked_sub(1)
    }
}

/// Consecutive steps of one activation.
struct Stretch {
    start: u32,
    activation: Activation,
    /// The activation's last step before this stretch.
    resumes: Option<u32>,
}

/// One function on the stack, real or inlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    /// For a caller, the step of its call.
    pub step: u32,
    pub level: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub step: u32,
    pub bits: u16,
    /// Where it is in the thread's values; past their end if the history does not have it.
    first_word: u32,
}

impl<'a> Timeline<'a> {
    pub fn len(self) -> u32 {
        self.thread.steps.len() as u32
    }

    /// The first step that can be stood on.
    pub fn first(self) -> u32 {
        self.block.first_fidelity().min(self.last())
    }

    pub fn last(self) -> u32 {
        self.len().saturating_sub(1)
    }

    pub fn index(self, step: u32) -> u32 {
        self.thread.steps[step as usize]
    }

    pub fn instruction(self, step: u32) -> &'a Instruction {
        self.block.instruction(self.index(step))
    }

    pub fn places(self, step: u32) -> &'a [CodeContext] {
        self.block.places(self.index(step))
    }

    pub fn place(self, point: Point) -> &'a CodeContext {
        &self.places(point.step)[point.level]
    }

    pub fn innermost(self, step: u32) -> Point {
        Point { step, level: self.places(step).len() - 1 }
    }

    /// The frames from this one outwards.
    pub fn stack(self, top: Point) -> impl Iterator<Item = Point> {
        std::iter::successors(Some(top), move |point| match point.level.checked_sub(1) {
            Some(level) => Some(Point { step: point.step, level }),
            None => self.activation(point.step).call().map(|call| self.innermost(call)),
        })
    }

    fn stretches(self) -> &'a [Stretch] {
        self.indices.stretches.get_or_init(|| {
            let (mut current, mut callers) = (Activation { start: 0, depth: 0 }, Vec::new());
            let mut stretches = vec![Stretch { start: 0, activation: current, resumes: None }];
            for change in self.thread.call_depth.iter().filter(|change| change.step > 0) {
                let (before, mut resumes) = (current, None);
                while current.depth > change.value {
                    resumes = current.call();
                    current = callers.pop().expect("the kernel, of depth 0, is at the bottom");
                }
                if current.depth < change.value {
                    callers.push(current);
                    (current, resumes) = (Activation { start: change.step, depth: change.value }, None);
                }
                if current != before {
                    stretches.push(Stretch { start: change.step, activation: current, resumes });
                }
            }
            stretches
        })
    }

    fn stretch(self, step: u32) -> &'a Stretch {
        let stretches = self.stretches();
        &stretches[stretches.partition_point(|stretch| stretch.start <= step) - 1]
    }

    pub fn activation(self, step: u32) -> Activation {
        self.stretch(step).activation
    }

    /// The steps around this one with no call or return between them.
    pub fn stretch_around(self, step: u32) -> Range<u32> {
        let stretches = self.stretches();
        let next = stretches.partition_point(|stretch| stretch.start <= step);
        stretches[next - 1].start..stretches.get(next).map_or(self.len(), |it| it.start.min(self.len()))
    }

    /// The first step after the activation that this one is in, unless the history ends before that.
    pub fn return_from(self, step: u32) -> Option<u32> {
        let depth = self.activation(step).depth;
        let mut later = self.stretches().iter().skip_while(|stretch| stretch.start <= step);
        later.find(|stretch| stretch.activation.depth < depth).map(|stretch| stretch.start)
    }

    /// Where the activation of this depth is, when the thread is at `step`.
    pub fn frame_step(self, step: u32, depth: u32) -> Option<u32> {
        let mut calls = std::iter::successors(Some(step), |&step| self.activation(step).call());
        calls.find(|&step| self.activation(step).depth == depth)
    }

    /// The latest step up to this one at which its activation was at this offset.
    pub fn last_visit(self, offset: u32, step: u32) -> Option<u32> {
        let visits = self.indices.visits.get_or_init(|| {
            let mut visits = vec![Vec::new(); self.block.code().instructions.len()];
            (0..self.len()).for_each(|step| visits[self.index(step) as usize].push(step));
            visits
        });
        let visits = &visits[self.block.at_offset(self.index(step), offset)? as usize];
        let activation = self.activation(step);
        let earlier = visits[..visits.partition_point(|&visit| visit <= step)].iter().rev().copied();
        earlier.take_while(|&visit| visit >= activation.start).find(|&it| self.activation(it) == activation)
    }

    pub fn accesses(self, steps: Range<u32>) -> &'a [Access] {
        let all = &self.thread.accesses;
        let all = &all[..all.partition_point(|access| access.step < steps.end)];
        &all[all.partition_point(|access| access.step < steps.start)..]
    }

    /// The step before this one in the same activation, passing over calls.
    pub fn previous_own(self, step: u32) -> Option<u32> {
        let stretch = self.stretch(step);
        if step == stretch.start { stretch.resumes } else { Some(step - 1) }
    }

    /// The steps at which the thread waits for the block.
    pub fn barriers(self) -> &'a [u32] {
        self.indices
            .barriers
            .get_or_init(|| (0..self.len()).filter(|&step| self.instruction(step).barrier).collect())
    }

    /// Every write of the register with this name.
    pub fn writes(self, name: &str) -> &'a [Write] {
        let Some(&number) = self.block.register_numbers.get(name) else { return &[] };
        &self.indices.writes.get_or_init(|| self.index_writes())[number as usize]
    }

    fn index_writes(self) -> Vec<Vec<Write>> {
        let registers = &self.block.code().registers;
        let numbers = &self.block.register_aliases;
        let (mut writes, mut next_word) = (vec![Vec::new(); registers.len()], 0u32);
        for step in 0..self.len() {
            let instruction = self.instruction(step);
            for register in instruction.clobbers.iter().map(|&register| register as usize) {
                writes[numbers[register] as usize].push(Write {
                    step,
                    bits: registers[register].bits,
                    first_word: u32::MAX,
                });
            }
            for register in instruction.writes.iter().map(|&register| register as usize) {
                writes[numbers[register] as usize].push(Write {
                    step,
                    bits: registers[register].bits,
                    first_word: next_word,
                });
                next_word = next_word.saturating_add(registers[register].words() as u32);
            }
        }
        writes
    }

    fn writes_before(self, name: &str, step: u32) -> &'a [Write] {
        let writes = self.writes(name);
        &writes[..writes.partition_point(|write| write.step < step)]
    }

    /// The earlier writes of a register by the activation that this step is in, latest first.
    pub fn own_writes(self, name: &str, step: u32) -> impl Iterator<Item = Write> + use<'a> {
        let activation = self.activation(step);
        let earlier = self.writes_before(name, step).iter().rev().copied();
        earlier
            .take_while(move |write| write.step >= activation.start)
            .filter(move |write| self.activation(write.step) == activation)
    }

    /// The write whose value a register holds at this step.
    pub fn last_write(self, name: &str, step: u32) -> Option<Write> {
        match self.block.code().form {
            Form::Sass { .. } => self.writes_before(name, step).last().copied(),
            Form::Ptx => self.own_writes(name, step).next(),
        }
    }

    /// What this step wrote to a register.
    pub fn result(self, name: &str, step: u32) -> Result<u128, Unknown> {
        let write = self.writes_before(name, step + 1).last().filter(|write| write.step == step);
        self.written(*write.ok_or(Unknown::NotLogged)?)
    }

    pub fn written(self, write: Write) -> Result<u128, Unknown> {
        let rest = self.thread.values.get(write.first_word as usize..);
        let words = rest.and_then(|rest| rest.get(..usize::from(write.bits).div_ceil(32)));
        let value =
            words.ok_or(Unknown::NotLogged)?.iter().rfold(0, |high, &word| high << 32 | u128::from(word));
        Ok(value & !u128::MAX.unbounded_shl(write.bits.into()))
    }

    pub fn register(self, name: &str, step: u32) -> Result<u128, Unknown> {
        self.written(self.last_write(name, step).ok_or(Unknown::NotYetSet)?)
    }
}
