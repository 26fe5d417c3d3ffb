//! Movement within one thread.
//!
//! Line stepping visits the [`Point`]s at which a line begins, in order of step and then of level. Both
//! directions use the same points, so each undoes the other. Several points can share a step: the line of
//! a call, then the first line of the function inlined there.

use rewarp_image::debug::CodeContext;

use crate::breakpoints::matcher::BreakpointMatcher;
use crate::breakpoints::target::Spots;
use crate::error::Result;
use crate::history::lines::common_calls;
use crate::history::timeline::{Point, Timeline};
use crate::motion::{Direction, Motion, Stop};

/// A place that ends a movement, as the return of the selected frame does too.
pub(crate) struct Goal {
    pub spots: Spots,
    pub in_callees: bool,
}

/// One movement. It holds no steps of a window, so it can go on in the next.
pub(crate) struct Movement {
    motion: Motion,
    direction: Direction,
    goal: Option<Goal>,
    /// A step of the whole thread, and a level: of the innermost frame shown, and of where lines count from.
    top: (u64, usize),
    from: (u64, usize),
    /// The depth and instruction of each real call that has not been left yet, up to the selected frame's.
    calls: Vec<(u32, u32)>,
    /// In the last of those: of the selected frame, or the innermost of its callers that has not been left.
    level: usize,
    has_left_frame: bool,
    has_left_call: bool,
    /// The latest step of the movement that the selected frame made itself.
    last_inside: u64,
    /// Still inside a call that the selected frame was making.
    in_callee: bool,
    into_toolkit: bool,
    is_as_cuda_gdb: bool,
}

impl Movement {
    /// `top` is the innermost frame shown, and `selected` is it or one of its callers.
    pub fn new(
        timeline: Timeline,
        (top, selected): (Point, Point),
        motion: Motion,
        direction: Direction,
    ) -> Self {
        let has_lines = timeline.has_lines(selected);
        let calls = timeline.calls(selected.step);
        let mut calls: Vec<_> =
            calls.map(|step| (timeline.activation(step).depth, timeline.index(step))).collect();
        calls.reverse();
        let (line, absolute) = (timeline.place(selected).line, timeline.block.history.absolute(top.step));
        Movement {
            motion: match motion {
                Motion::Step if !has_lines => Motion::StepInstruction,
                Motion::Next if !has_lines => Motion::NextInstruction,
                motion => motion,
            },
            direction,
            goal: None,
            top: (absolute, top.level),
            from: (absolute, if selected.step == top.step { selected.level } else { top.level }),
            calls,
            level: selected.level,
            has_left_frame: false,
            has_left_call: false,
            last_inside: timeline.block.history.absolute(selected.step),
            in_callee: selected != top,
            is_as_cuda_gdb: false,
            into_toolkit: line.is_some() && !timeline.block.is_own(line),
        }
    }

    pub fn with_goal(self, goal: Option<Goal>) -> Self {
        Movement { goal, ..self }
    }

    /// cuda-gdb steps into the toolkit's headers, and over all that a function without lines calls.
    pub fn like_cuda_gdb(self, is_as_cuda_gdb: bool) -> Self {
        Movement { into_toolkit: self.into_toolkit || is_as_cuda_gdb, is_as_cuda_gdb, ..self }
    }

    /// Goes on from this step, which counts. `None` if the window ends first.
    pub fn walk(
        &mut self,
        timeline: Timeline,
        start: u32,
        matcher: &mut BreakpointMatcher,
    ) -> Result<Option<(Point, Stop)>> {
        let (direction, mut next) = (self.direction, Some(start));
        let skips_callees = matcher.is_idle()
            && self.goal.is_none()
            && !matches!(self.motion, Motion::Step | Motion::StepInstruction);
        while let Some(mut step) = next {
            matcher.poll()?;
            let absolute = timeline.block.history.absolute(step);
            let made = direction.pick(step.wrapping_sub(1), step);
            if absolute != self.top.0
                && let Some(stop) = matcher.stop_for_watch(timeline, made, direction)
            {
                return Ok(Some((timeline.innermost(step), stop)));
            }
            let arrival = self.arrival(timeline, step);
            let is_on_the_way = |level: usize| {
                direction.is_past((absolute, level), self.top)
                    && arrival.is_none_or(|point| !direction.is_past(level, point.level))
            };
            if let Some(stop) = matcher.stop_for_breakpoint(timeline, step, direction, is_on_the_way) {
                return Ok(Some(stop));
            }
            if let Some(point) = arrival {
                return Ok(Some((point, Stop::Arrived)));
            }
            if skips_callees && timeline.activation(step).depth > self.call().0 {
                let stretch = timeline.stretch_around(step);
                step = direction.pick(stretch.end - 1, stretch.start);
            }
            next = timeline.after(step, direction);
        }
        Ok(None)
    }

    fn call(&self) -> (u32, u32) {
        *self.calls.last().expect("the kernel is never left")
    }

    /// Follows the thread to this step. Returns the level of the frame there; `None` in a real callee.
    fn follow(&mut self, timeline: Timeline, step: u32) -> Option<usize> {
        let (block, depth) = (timeline.block, timeline.activation(step).depth);
        while self.call().0 > depth && self.calls.len() > 1 {
            self.calls.pop();
            self.level = block.places(self.call().1).len() - 1;
            (self.has_left_frame, self.has_left_call) = (true, true);
        }
        if depth > self.call().0 {
            return None;
        }
        if timeline.is_glue(step) {
            return Some(self.level.min(timeline.innermost(step).level));
        }
        let places = timeline.places(step);
        let common = common_calls(block.places(self.call().1), places) - 1;
        self.has_left_frame |= common < self.level;
        self.level = self.level.min(common);
        self.in_callee &= places.len() > self.level + 1 && !self.has_left_frame;
        Some(self.level)
    }

    fn arrival(&mut self, timeline: Timeline, step: u32) -> Option<Point> {
        let absolute = timeline.block.history.absolute(step);
        let moved = absolute != self.from.0;
        let level = self.follow(timeline, step);
        if let Some(goal) = &self.goal {
            let levels = goal.spots.levels(timeline, step).filter(|&at| {
                (goal.in_callees || level.is_some_and(|level| at <= level))
                    && self.direction.is_past((absolute, at), self.top)
            });
            if let Some(level) = self.direction.first(levels) {
                return Some(Point { step, level });
            }
        }
        match self.motion {
            Motion::Continue => None,
            Motion::StepInstruction => moved.then(|| timeline.innermost(step)),
            Motion::NextInstruction => level.filter(|_| moved).map(|_| timeline.innermost(step)),
            Motion::Finish => {
                let level = level?;
                if !self.has_left_frame {
                    self.last_inside = absolute;
                    return None;
                }
                // An inlined call has no instruction of its own to go back to.
                let to_entry = self.direction == Direction::Reverse && !self.has_left_call;
                let entry = timeline.block.relative(timeline.rank, self.last_inside).filter(|_| to_entry);
                let step = entry.unwrap_or(step);
                Some(Point { step, level: level.min(timeline.innermost(step).level) })
            }
            Motion::Next | Motion::Until => {
                let (deepest, start) = (level?, timeline.block.instruction(self.call().1).offset);
                let is_further = self.direction.is_past(timeline.instruction(step).offset, start);
                if self.motion == Motion::Until && !self.has_left_frame && moved && !is_further {
                    return None;
                }
                if !timeline.has_lines(timeline.innermost(step)) {
                    return moved.then(|| timeline.innermost(step));
                }
                let resumes =
                    self.has_left_frame && !self.has_left_call && self.direction == Direction::Forward;
                let wanted = |level, place: &CodeContext| level <= deepest && place.line.is_some();
                self.line_beginning(timeline, step, |_| resumes, wanted)
            }
            Motion::Step => {
                let deepest = if self.in_callee { level? } else { usize::MAX };
                let stack = timeline.stack(timeline.innermost(step));
                let mut entered =
                    stack.take_while(|frame| timeline.activation(frame.step).depth > self.call().0);
                if self.is_as_cuda_gdb && entered.any(|frame| timeline.place(frame).line.is_none()) {
                    return None;
                }
                let is_shown = |place: &CodeContext| {
                    timeline.block.is_own(place.line) || self.into_toolkit && place.line.is_some()
                };
                self.line_beginning(timeline, step, is_shown, |level, place| {
                    level <= deepest && is_shown(place)
                })
            }
        }
    }

    fn line_beginning(
        &self,
        timeline: Timeline,
        step: u32,
        stops_after: impl Fn(&CodeContext) -> bool,
        wanted: impl Fn(usize, &CodeContext) -> bool,
    ) -> Option<Point> {
        let (places, absolute) = (timeline.places(step), timeline.block.history.absolute(step));
        let resumed =
            timeline.resumes_from(step).filter(|callee| stops_after(callee)).map(|_| places.len() - 1);
        let outermost = timeline.beginnings(step).line.min(resumed.unwrap_or(usize::MAX));
        let levels = (outermost..places.len()).filter(|&level| {
            wanted(level, &places[level]) && self.direction.is_past((absolute, level), self.from)
        });
        self.direction.first(levels).map(|level| Point { step, level })
    }
}
