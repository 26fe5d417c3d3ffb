//! Movement within one thread.
//!
//! Line stepping visits the [`Point`]s at which a line begins, in order of step and then of level. Both
//! directions use the same points, so each undoes the other. Several points can share a step: the line of
//! a call, then the first line of the function inlined there.

use rewarp_image::debug::Place;

use crate::breakpoint::Breakpoints;
use crate::timeline::{Point, Timeline};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Forward,
    Reverse,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Motion {
    Step,
    Next,
    StepInstruction,
    NextInstruction,
    Finish,
    Continue,
}

/// Why a movement stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Arrived,
    Breakpoint(u32),
    /// The thread is at its last step, and cannot go further.
    End,
    /// The thread is at its first step.
    Start,
}

/// The outermost levels at which a step begins a line, and a call. All deeper levels begin there too.
#[derive(Clone, Copy)]
pub(crate) struct Beginnings {
    pub line: usize,
    pub call: usize,
}

impl Beginnings {
    const NONE: Self = Beginnings { line: usize::MAX, call: usize::MAX };
}

impl Direction {
    /// The first of these that is met.
    pub(crate) fn first<T>(self, mut items: impl DoubleEndedIterator<Item = T>) -> Option<T> {
        if self == Direction::Forward { items.next() } else { items.next_back() }
    }

    pub(crate) fn is_past<T: Ord>(self, item: T, origin: T) -> bool {
        if self == Direction::Forward { item > origin } else { item < origin }
    }

    /// The steps of a thread from this one on.
    pub(crate) fn steps(self, from: u32, len: u32) -> impl Iterator<Item = u32> {
        let next =
            move |&step: &u32| step.checked_add_signed(if self == Direction::Forward { 1 } else { -1 });
        std::iter::successors(Some(from), next).take_while(move |&step| step < len)
    }
}

/// How many levels, from the outermost, are the same calls in both.
fn common_calls(one: &[Place], other: &[Place]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one.inlined == other.inlined).count().max(1)
}

impl Timeline<'_> {
    /// An optimised callee has no prologue: its first line is real work.
    fn is_prologue(self, step: u32) -> bool {
        self.block.is_before_body(self.index(step))
            && (!self.places(step)[0].scopes.is_empty() || self.activation(step).depth == 0)
    }

    fn is_glue(self, step: u32) -> bool {
        self.block.is_glue(self.index(step))
    }

    pub fn beginnings(self, step: u32) -> Beginnings {
        if self.is_prologue(step) || self.is_glue(step) {
            return Beginnings::NONE;
        }
        let mut earlier = std::iter::successors(self.previous_own(step), |&step| self.previous_own(step));
        let Some(previous) =
            earlier.find(|&step| !self.is_glue(step)).filter(|&step| !self.is_prologue(step))
        else {
            return Beginnings { line: 0, call: 0 };
        };
        let (before, now) = (self.places(previous), self.places(step));
        let call = common_calls(before, now);
        Beginnings {
            line: (0..call).find(|&level| before[level].line != now[level].line).unwrap_or(call),
            call,
        }
    }

    /// The kernel's first statement.
    pub fn first_line(self) -> Point {
        Point { step: (0..self.len()).find(|&step| !self.is_prologue(step)).unwrap_or(0), level: 0 }
    }

    /// Moves once. `top` is the innermost frame shown, and `selected` is it or one of its callers.
    pub fn travel(
        self,
        (top, selected): (Point, Point),
        motion: Motion,
        direction: Direction,
        breakpoints: &mut Breakpoints,
    ) -> (Point, Stop) {
        let has_lines = self.stack(selected).any(|frame| self.place(frame).line.is_some());
        let motion = match motion {
            Motion::Step if !has_lines => Motion::StepInstruction,
            Motion::Next if !has_lines => Motion::NextInstruction,
            motion => motion,
        };
        let mut journey = Journey {
            timeline: self,
            direction,
            from: if selected.step == top.step { selected } else { top },
            selected,
            frame: selected,
            last_inside: selected.step,
            in_callee: selected != top,
            into_toolkit: self.place(selected).line.is_some()
                && !self.block.is_own(self.place(selected).line),
        };
        for step in direction.steps(top.step, self.len()) {
            let arrival = journey.arrival(motion, step);
            match (breakpoints.hit(self, step, direction, top), arrival) {
                (Some((_, hit)), Some(point)) if direction.is_past(hit.level, point.level) => {
                    return (point, Stop::Arrived);
                }
                (Some((number, hit)), _) => return (hit, Stop::Breakpoint(number)),
                (None, Some(point)) => return (point, Stop::Arrived),
                (None, None) => {}
            }
        }
        match direction {
            Direction::Forward => (self.innermost(self.len() - 1), Stop::End),
            Direction::Reverse => (Point { step: 0, level: 0 }, Stop::Start),
        }
    }
}

struct Journey<'a> {
    timeline: Timeline<'a>,
    direction: Direction,
    from: Point,
    selected: Point,
    /// The selected frame, or the innermost of its callers that has not been left yet.
    frame: Point,
    /// The latest step of the journey that the selected frame made itself.
    last_inside: u32,
    /// Still inside a call that the selected frame was making.
    in_callee: bool,
    into_toolkit: bool,
}

impl Journey<'_> {
    /// Follows the thread to this step. Returns the level of `self.frame` there; `None` in a real callee.
    fn follow(&mut self, step: u32) -> Option<usize> {
        let timeline = self.timeline;
        let depth = timeline.activation(step).depth;
        while let caller = timeline.activation(self.frame.step)
            && caller.depth > depth
        {
            self.frame = timeline.innermost(caller.call()?);
        }
        if depth > timeline.activation(self.frame.step).depth {
            return None;
        }
        if timeline.is_glue(step) {
            return Some(self.frame.level.min(timeline.innermost(step).level));
        }
        let places = timeline.places(step);
        self.frame.level = self.frame.level.min(common_calls(timeline.places(self.frame.step), places) - 1);
        self.in_callee &= places.len() > self.frame.level + 1 && self.frame == self.selected;
        Some(self.frame.level)
    }

    fn arrival(&mut self, motion: Motion, step: u32) -> Option<Point> {
        let timeline = self.timeline;
        let moved = step != self.from.step;
        match motion {
            Motion::Continue => None,
            Motion::StepInstruction => moved.then(|| timeline.innermost(step)),
            Motion::NextInstruction => self.follow(step).filter(|_| moved).map(|_| timeline.innermost(step)),
            Motion::Finish => {
                let level = self.follow(step)?;
                if self.frame == self.selected {
                    self.last_inside = step;
                    return None;
                }
                // An inlined call has no instruction of its own to go back to.
                let to_entry = self.direction == Direction::Reverse && self.frame.step == self.selected.step;
                let step = if to_entry { self.last_inside } else { step };
                Some(Point { step, level: level.min(timeline.innermost(step).level) })
            }
            Motion::Next => {
                let deepest = self.follow(step)?;
                self.line_beginning(step, |level, place| level <= deepest && place.line.is_some())
            }
            Motion::Step => {
                let level = self.follow(step);
                let deepest = if self.in_callee { level? } else { usize::MAX };
                self.line_beginning(step, |level, place| {
                    level <= deepest
                        && (timeline.block.is_own(place.line) || self.into_toolkit && place.line.is_some())
                })
            }
        }
    }

    fn line_beginning(&self, step: u32, wanted: impl Fn(usize, &Place) -> bool) -> Option<Point> {
        let places = self.timeline.places(step);
        let levels = (self.timeline.beginnings(step).line..places.len()).filter(|&level| {
            wanted(level, &places[level])
                && self.direction.is_past((step, level), (self.from.step, self.from.level))
        });
        self.direction.first(levels).map(|level| Point { step, level })
    }
}
