//! Watchpoints. In the call where one was set, its expression is evaluated afresh. Everywhere else its names keep
//! the values that they last had there, so that it goes on watching the same memory.

use std::ops::Range;
use std::rc::Rc;

use rewarp_image::debug::{DebugInfo, ScopeId, Type};
use rewarp_replayer::Watched;
use rewarp_trace::Dim3;
use rewarp_trace::history::{AccessKind, Space};

use crate::error::{Error, Result};
use crate::expression::{Bindings, Environment, Evaluator, Expression, Values, parse};
use crate::history::memory::Outside;
use crate::history::program::Program;
use crate::history::timeline::Timeline;
use crate::motion::Direction;
use crate::unknown::{Byte, Unknown};
use crate::values::source::{Inputs, View};
use crate::values::value::{Area, Content, Value};
use crate::{Debugger, Format};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WatchKind {
    /// A store of the value that was there already does not count.
    Change,
    Read,
    Access,
}

/// The values before and after the instruction that a watchpoint stopped for, whichever way it was met.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub old: String,
    pub new: String,
}

pub(crate) enum WatchedAccess {
    Touched(Change),
    /// The call that the watched variables belong to is left.
    Left,
}

pub(crate) struct Watch {
    kind: WatchKind,
    expression: Expression,
    ty: Type,
    program: Rc<Program>,
    /// The block and the thread's rank.
    owner: ((u64, Dim3), usize),
    call: Option<Call>,
    fixed: Bindings,
    inputs: Inputs,
}

struct Call {
    depth: u32,
    function: u32,
    scopes: Vec<ScopeId>,
    /// In the whole thread. An end that lies outside the window is left open.
    steps: Range<u64>,
}

struct Reading {
    bytes: Vec<Byte>,
    text: String,
    is_marked: bool,
    inputs: Inputs,
    used: Bindings,
}

/// So that it means the same in another window or launch.
fn detached(evaluator: &mut Evaluator, value: Value) -> Value {
    let content = match value.content {
        Content::At(Area::Parameters, _) => Content::Bytes(evaluator.bytes(&value)),
        Content::At(Area::Local { .. }, address) => Content::At(Area::Local { since: 0 }, address),
        ref content => content.clone(),
    };
    Value { ty: value.ty, content }
}

impl Debugger {
    pub(crate) fn make_watch(&mut self, text: &str, kind: WatchKind, by_location: bool) -> Result<Watch> {
        let (block, frame) = (self.focus.block.clone(), self.focus.frame());
        let timeline = block.thread(self.focus.rank);
        let mut expression = self.parse(text)?;
        let value =
            self.with_evaluator(frame, |it| it.evaluate(&expression).map(|value| detached(it, value))).0?;
        let activation = timeline.activation(frame.step);
        let absolute = |step| block.history.absolute(step);
        let start = if activation.start < block.history.lead { 0 } else { absolute(activation.start) };
        let call = Call {
            depth: activation.depth,
            function: timeline.instruction(frame.step).function,
            scopes: timeline.place(frame).scopes.clone(),
            steps: start..timeline.return_from(frame.step).map_or(u64::MAX, absolute),
        };
        let ty = value.ty.clone();
        let is_local = matches!(value.content, Content::At(Area::Local { .. }, _));
        let is_fixed = match value.content {
            Content::At(..) => by_location || kind != WatchKind::Change,
            Content::Unknown(why) if by_location => return Err(Error::NotKnown(why)),
            _ if by_location => return Err(Error::NoAddress),
            _ => false,
        };
        if is_fixed {
            expression = Expression::Literal(value);
        }
        let mut watch = Watch {
            kind,
            expression,
            ty,
            program: block.program.clone(),
            owner: (block.id(), timeline.rank),
            call: Some(call),
            fixed: Vec::new(),
            inputs: Inputs::default(),
        };
        let reading =
            watch.read((timeline, self.focus.top.step), &mut self.recording.around(&block), &self.values)?;
        if !reading.inputs.is_of_frame && (by_location || !is_local) {
            watch.call = None;
        }
        (watch.inputs, watch.fixed) = (reading.inputs, reading.used);
        if watch.inputs.memory.is_empty() && watch.inputs.registers.is_empty() {
            return Err(Error::NothingToWatch(text.to_owned()));
        }
        Ok(watch)
    }
}

impl Watch {
    /// What it takes to show its value.
    pub fn shape(&self) -> (&DebugInfo, &Type) {
        (&self.program.info, &self.ty)
    }

    fn has(&self, space: Space) -> bool {
        self.inputs.memory.iter().any(|&(it, _)| it == space)
    }

    /// Whether other threads can change it.
    pub fn is_common(&self) -> bool {
        !self.has(Space::Local) && (self.has(Space::Shared) || self.has(Space::Global))
    }

    /// What a search of other blocks and launches must look for.
    pub fn global(&self) -> impl Iterator<Item = Watched> {
        let all = self.inputs.memory.iter().filter(|_| self.is_common() && !self.has(Space::Shared));
        let (reads, writes) = (self.kind != WatchKind::Change, self.kind != WatchKind::Read);
        all.map(move |&(_, span)| Watched { span, reads, writes })
    }

    fn is_owner(&self, timeline: Timeline) -> bool {
        (timeline.block.id(), timeline.rank) == self.owner
    }

    /// Whether this thread can touch its memory from outside the call.
    fn reaches(&self, timeline: Timeline) -> bool {
        match self.has(Space::Local) {
            true => self.call.is_none() && self.is_owner(timeline),
            false => !self.has(Space::Shared) || timeline.block.id() == self.owner.0,
        }
    }

    /// Where the call is when the thread is at this step, if it is under way.
    fn frame(&self, timeline: Timeline, step: u32) -> Option<u32> {
        let call = self.call.as_ref().filter(|call| {
            self.is_owner(timeline) && call.steps.contains(&timeline.block.history.absolute(step))
        })?;
        timeline
            .frame_step(step, call.depth)
            .filter(|&frame| timeline.instruction(frame).function == call.function)
    }

    fn evaluate<T>(
        &self,
        (timeline, step): (Timeline, u32),
        (outside, values): (&mut dyn Outside, &Values),
        work: impl FnOnce(&mut Evaluator) -> T,
    ) -> (T, Inputs, bool) {
        let frame = self.frame(timeline, step);
        let (scopes, fixed): (&[_], &[_]) = match self.call.as_ref().filter(|_| frame.is_some()) {
            Some(call) => (&call.scopes, &[]),
            None if Rc::ptr_eq(&self.program, &timeline.block.program) => {
                (&timeline.place(timeline.innermost(step)).scopes, &self.fixed)
            }
            None => (&[], &self.fixed),
        };
        let program = &self.program;
        let mut view = View::new(timeline, (step, frame.unwrap_or(step)), outside);
        view.memory.marks_others = self.kind == WatchKind::Change;
        let result = work(&mut Evaluator::new(&mut view, Environment { program, scopes, values, fixed }));
        let is_marked = view.memory.marked.iter().next().is_some();
        (result, view.inputs, is_marked)
    }

    fn read(&self, at: (Timeline, u32), outside: &mut dyn Outside, values: &Values) -> Result<Reading> {
        let (result, inputs, is_marked) = self.evaluate(at, (outside, values), |evaluator| {
            let value = evaluator.evaluate(&self.expression)?;
            let bytes = evaluator.bytes(&value);
            let used = std::mem::take(&mut evaluator.used).into_iter();
            let used = used.map(|(name, value)| (name, detached(evaluator, value))).collect();
            Result::<_>::Ok((value, bytes, used))
        });
        let (value, bytes, used) = result?;
        // What showing it reads, such as a pointer's text, is not watched.
        let (text, ..) = self.evaluate(at, (outside, values), |it| it.show(value, Format::Natural).1);
        Ok(Reading { bytes, text, is_marked, inputs, used })
    }

    /// Takes up the memory that the expression names now, if that is known.
    fn follow(&mut self, reading: Reading) {
        self.inputs.add_registers_of(&reading.inputs);
        if reading.used.iter().all(|(_, value)| !matches!(value.content, Content::Unknown(_))) {
            self.inputs.memory = reading.inputs.memory;
            self.fixed.retain(|(name, _)| reading.used.iter().all(|(new, _)| new != name));
            self.fixed.extend(reading.used);
        }
    }

    pub fn refresh(&mut self, timeline: Timeline, step: u32, outside: &mut dyn Outside, values: &Values) {
        if !matches!(self.expression, Expression::Literal(_))
            && (self.frame(timeline, step).is_some() || self.is_common() && self.reaches(timeline))
            && let Ok(reading) = self.read((timeline, step), outside, values)
        {
            self.follow(reading);
        }
    }

    /// A history does not list what an instruction reads, but its text names the registers.
    fn is_read_by(&self, timeline: Timeline, step: u32) -> bool {
        let (instruction, code) = (timeline.instruction(step), timeline.block.code());
        self.inputs.registers.iter().any(|(number, home)| {
            let name = &code.registers[*number as usize].name;
            let is_written = instruction.writes.iter().any(|&it| code.registers[it as usize].name == *name);
            (home.start + 1..=home.end).contains(&instruction.offset)
                && timeline.block.program.decoded(timeline.index(step)).reads(name, is_written)
        })
    }

    /// What making this step does to it. The step must be finished.
    pub fn check_step(
        &mut self,
        (timeline, step): (Timeline, u32),
        direction: Direction,
        (outside, values): (&mut dyn Outside, &Values),
    ) -> Option<WatchedAccess> {
        let (mut is_assigned, mut is_read) = (false, false);
        match (self.frame(timeline, step), self.frame(timeline, step + 1)) {
            (Some(before), Some(after)) => {
                is_assigned =
                    after == step + 1 && (before != step || self.inputs.is_assigned(timeline, step));
                is_read = before == step && self.kind != WatchKind::Change && self.is_read_by(timeline, step);
            }
            (None, None) if self.reaches(timeline) => {}
            (None, None) => return None,
            (before, _) => {
                let is_leaving = before.is_some() == (direction == Direction::Forward);
                return (is_leaving && !self.is_common()).then_some(WatchedAccess::Left);
            }
        }
        let is_stored = self.inputs.is_accessed(timeline, step, |kind| kind != AccessKind::Load);
        is_read |= self.inputs.is_accessed(timeline, step, |kind| kind != AccessKind::Store);
        let may_count = match self.kind {
            WatchKind::Change => is_assigned || is_stored,
            WatchKind::Read => is_read,
            WatchKind::Access => is_assigned || is_stored || is_read,
        };
        if !may_count {
            return None;
        }
        let old = self.read((timeline, step), outside, values).ok()?;
        let new = self.read((timeline, step + 1), outside, values).ok()?;
        let may_differ = |(old, new): (&Byte, &Byte)| match new {
            Ok(_) => old != new,
            Err(Unknown::NotYetSet | Unknown::OptimizedOut) => false,
            Err(_) => is_stored || old.is_ok(),
        };
        let counts = old.bytes.iter().zip(&new.bytes).any(may_differ)
            || if self.kind == WatchKind::Change { is_stored && old.is_marked } else { is_stored || is_read };
        let only_read = !is_stored && !is_assigned;
        let change = Change { old: if only_read { &new } else { &old }.text.clone(), new: new.text.clone() };
        self.follow(direction.pick(new, old));
        counts.then_some(WatchedAccess::Touched(change))
    }

    /// Whether a condition holds after this step.
    pub fn holds(
        &self,
        condition: &str,
        (timeline, step): (Timeline, u32),
        world: (&mut dyn Outside, &Values),
    ) -> Result<Result<bool, Unknown>> {
        let condition = parse(condition, &self.program.info)?;
        self.evaluate((timeline, step + 1), world, |evaluator| evaluator.holds(&condition)).0
    }
}
