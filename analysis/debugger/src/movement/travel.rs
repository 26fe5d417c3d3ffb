//! Movements, across the windows of a long thread and from one launch into the next.

use std::rc::Rc;

use rewarp_image::debug::Type;
use rewarp_trace::Dim3;
use rewarp_trace::history::{AccessKind, Form, Space};

use super::focus::{Focus, Landing};
use super::stepping::{Goal, Movement};
use crate::breakpoints::matcher::BreakpointMatcher;
use crate::breakpoints::target::Spots;
use crate::error::{Error, Result};
use crate::history::block::Block;
use crate::history::timeline::Timeline;
use crate::motion::{Direction, Motion, Stop};
use crate::unknown::Unknown;
use crate::values::value::{self, Value};
use crate::{Debugger, Evaluation, Format, Notice};

impl Debugger {
    /// Moves `count` times from the selected frame, or until something else stops it. `Continue` looks for a hit in
    /// all threads, blocks and launches, and goes to the thread's end if there is none.
    ///
    /// A movement that begins at the thread's end goes on into the next launch, and `Continue` to the end of the
    /// recording; likewise in reverse.
    pub fn travel(&mut self, motion: Motion, direction: Direction, count: u64) -> Result<Stop> {
        let mut stop = Stop::Arrived;
        for done in 0..count {
            self.recording.check_interrupt()?;
            if done > 0 && motion == Motion::Finish && self.is_in_outermost_frame() {
                break;
            }
            (self.report.change, self.returned) = (None, None);
            let may_cross = done == 0 && motion != Motion::Finish && self.focus.is_at_edge(direction);
            stop = match motion {
                Motion::Continue => self.continue_to_hit(direction)?,
                _ => self.move_in_thread(motion, direction, None)?,
            };
            if may_cross && matches!(stop, Stop::End | Stop::Start) {
                let crossed = self.cross_launches(motion, direction);
                stop = self.unless_out_of_reach(crossed)?.flatten().unwrap_or(stop);
            }
            match stop {
                Stop::Arrived => {}
                Stop::Breakpoint(_) | Stop::Watchpoint(_) if motion == Motion::Continue => {}
                _ => break,
            }
        }
        Ok(stop)
    }

    /// Moves to a location, as [`Self::find_target`] takes it, or until the selected frame is left.
    pub fn travel_to(&mut self, location: &str, direction: Direction, in_callees: bool) -> Result<Stop> {
        let spots = Spots::of(&self.find_target(location)?, &self.focus.block);
        (self.report.change, self.returned) = (None, None);
        self.move_in_thread(Motion::Finish, direction, Some(Goal { spots, in_callees }))
    }

    /// What the function returned, if the last movement was a `Finish` from a real call that returns a scalar.
    pub fn returned_value(&mut self) -> Option<Evaluation> {
        let value = self.returned.take()?;
        let (shown, caveats) = self.with_evaluator(self.focus.top, |evaluator| {
            let value = evaluator.referent(value);
            evaluator.show(value, Format::Natural)
        });
        Some(self.remember(shown, caveats))
    }

    /// What cannot be replayed here ends a search, and does not fail it.
    pub(crate) fn unless_out_of_reach<T>(&mut self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Err(error) if !error.is_interruption() => {
                self.report.note(Notice::OutOfReach(error.to_string()));
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    pub(crate) fn next_window(
        &mut self,
        from: &Block,
        rank: usize,
        direction: Direction,
    ) -> Result<Option<(Rc<Block>, u32)>> {
        let next = self.recording.next_window(from, rank, direction);
        let next = self.unless_out_of_reach(next)?.flatten();
        if next.iter().flat_map(|(block, _)| &block.window).any(|window| window.disagrees) {
            self.report.note(Notice::RunsDisagree);
        }
        Ok(next)
    }

    /// `first_thread` is the one that meets the breakpoints on kernels.
    pub(crate) fn with_matcher<T>(
        &mut self,
        block: &Block,
        first_thread: Option<usize>,
        work: impl FnOnce(&mut BreakpointMatcher) -> T,
    ) -> T {
        let world = (&mut self.recording.around(block) as _, &self.values);
        let mut matcher = BreakpointMatcher::new(block, &mut self.breakpoints, world, &mut self.report);
        matcher.first_thread = first_thread;
        work(&mut matcher)
    }

    fn is_in_outermost_frame(&self) -> bool {
        self.focus.timeline().stack(self.focus.frame()).nth(1).is_none()
    }

    fn move_in_thread(&mut self, motion: Motion, direction: Direction, goal: Option<Goal>) -> Result<Stop> {
        let (mut block, rank, top, frame) =
            (self.focus.block.clone(), self.focus.rank, self.focus.top, self.focus.frame());
        let timeline = block.thread(rank);
        let is_finish = motion == Motion::Finish && goal.is_none();
        if is_finish && self.is_in_outermost_frame() {
            return Err(Error::OutermostFrame);
        }
        let scope = timeline.place(frame).scopes.first();
        let returns = scope.filter(|_| is_finish && frame.level == 0 && direction == Direction::Forward);
        let returns = returns.map(|&scope| block.info.return_type(scope).clone());
        let mut movement = Movement::new(timeline, (top, frame), motion, direction)
            .with_goal(goal)
            .like_cuda_gdb(self.enters_headers);

        let mut start = Some(top.step);
        let (point, stop) = loop {
            let timeline = block.thread(rank);
            if let Some(start) = start {
                let end = self.with_matcher(&block, Some(rank), |matcher| {
                    matcher.refresh_watches(timeline, start);
                    movement.walk(timeline, start, matcher)
                });
                if let Some(end) = end? {
                    break end;
                }
            }
            let Some((next, edge)) = self.next_window(&block, rank, direction)? else {
                break (timeline.edge(direction), direction.running_out());
            };
            (start, block) = (next.thread(rank).after(edge, direction), next);
        };
        if stop == Stop::Arrived {
            self.returned = returns.and_then(|ty| block.thread(rank).returned(ty, point.step));
        }
        (self.focus.block, self.focus.top, self.focus.selected, self.last_hit) = (block, point, 0, None);
        if matches!(stop, Stop::End | Stop::Watchpoint(_)) {
            self.focus.land(rank, point.step);
        }
        Ok(stop)
    }

    /// `None` if there is no launch on that side.
    fn cross_launches(&mut self, motion: Motion, direction: Direction) -> Result<Option<Stop>> {
        let (here, reach) = (self.capture().launch, self.recording.reach(self.capture().launch)?);
        let next = direction.pick(Some(here + 1), here.checked_sub(1));
        let is_stuck = self.focus.is_stuck(direction);
        let Some(next) = next.filter(|next| reach.contains(next) && !is_stuck) else {
            self.note_holes();
            return Ok(None);
        };
        if motion == Motion::Continue {
            return self.go_to_edge(direction).map(|()| Some(direction.running_out()));
        }
        let landing = match (motion, direction) {
            (Motion::Step | Motion::Next | Motion::Until, Direction::Forward) => Landing::FirstLine,
            _ => Landing::Edge(direction.opposite()),
        };
        let (chosen, launch) =
            (self.chosen.unwrap_or((self.capture().block, self.thread())), self.recording.launch(next)?);
        let within =
            |size: Dim3, index| Some(index).filter(|&index| size.contains(index)).unwrap_or_default();
        let thread = (within(launch.grid, chosen.0), within(launch.block, chosen.1));
        let mut focus = Focus::open(&mut self.recording, next, thread, landing)?;
        if matches!(motion, Motion::StepInstruction | Motion::NextInstruction) {
            (focus.top, focus.selected) = (focus.timeline().innermost(focus.top.step), 0);
        }
        self.jump(focus);
        self.chosen = Some(chosen);
        Ok(Some(Stop::Arrived))
    }
}

impl Timeline<'_> {
    /// The scalar that a call has returned, at the first step after it. Machine code leaves it from R4 up.
    fn returned(self, ty: Type, step: u32) -> Option<Value> {
        let size = value::scalar_of(&ty)?.size;
        let bits = match self.block.code().form {
            Form::Sass { .. } => (0..size.div_ceil(4))
                .try_rfold(0, |high, word| Ok(high << 32 | self.register(&format!("R{}", 4 + word), step)?)),
            Form::Ptx => {
                let mut own = self.accesses(self.activation(step.checked_sub(1)?).start..step).iter();
                let store =
                    own.rfind(|access| (access.kind, access.space) == (AccessKind::Store, Space::Parameter))?;
                store.value.map(u128::from_le_bytes).ok_or(Unknown::NotLogged)
            }
        };
        Some(Value::from_bits(ty, bits))
    }
}
