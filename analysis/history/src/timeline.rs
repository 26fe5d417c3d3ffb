//! One thread's steps and calls.
//!
//! A thread *at* step `s` is about to execute it. Each index costs one pass over the thread when it is first needed;
//! after that a look-up is a binary search.

use std::cell::OnceCell;
use std::ops::Range;

use rewarp_image::debug::CodeContext;
use rewarp_trace::history::{Access, Instruction, Thread};
use rustc_hash::FxHashMap;

use crate::barriers::Arrivals;
use crate::{Block, Program, Write};

#[derive(Clone, Copy)]
pub struct Timeline<'a> {
    pub(crate) history: &'a Block,
    pub program: &'a Program,
    pub rank: usize,
    pub thread: &'a Thread,
    pub(crate) indices: &'a Indices,
}

#[derive(Default)]
pub(crate) struct Indices {
    stretches: OnceCell<Vec<Stretch>>,
    /// By register, in order of step.
    pub writes: OnceCell<Vec<Vec<Write>>>,
    pub barriers: OnceCell<Vec<u32>>,
    pub arrivals: OnceCell<Arrivals>,
    visits: OnceCell<FxHashMap<u32, Vec<u32>>>,
}

/// One real call of a function, the kernel included.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activation {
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

impl<'a> Timeline<'a> {
    pub fn len(self) -> u32 {
        self.thread.steps.len() as u32
    }

    pub fn is_empty(self) -> bool {
        self.thread.steps.is_empty()
    }

    pub fn last(self) -> u32 {
        self.len().saturating_sub(1)
    }

    pub fn index(self, step: u32) -> u32 {
        self.thread.steps[step as usize]
    }

    pub fn instruction(self, step: u32) -> &'a Instruction {
        self.program.instruction(self.index(step))
    }

    pub fn places(self, step: u32) -> &'a [CodeContext] {
        self.program.places(self.index(step))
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
        self.calls(step).find(|&step| self.activation(step).depth == depth)
    }

    /// This step, and then that of each call that is under way, innermost first.
    pub fn calls(self, step: u32) -> impl Iterator<Item = u32> + use<'a> {
        std::iter::successors(Some(step), move |&step| self.activation(step).call())
    }

    /// The steps at an instruction.
    pub fn visits(self, instruction: u32) -> &'a [u32] {
        let visits = self.indices.visits.get_or_init(|| {
            let mut visits = FxHashMap::<_, Vec<_>>::default();
            (0..self.len()).for_each(|step| visits.entry(self.index(step)).or_default().push(step));
            visits
        });
        visits.get(&instruction).map_or(&[], Vec::as_slice)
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

    /// This step, and then the earlier ones of its activation.
    pub fn own_steps_back(self, step: u32) -> impl Iterator<Item = u32> + use<'a> {
        std::iter::successors(Some(step), move |&step| self.previous_own(step))
    }
}
