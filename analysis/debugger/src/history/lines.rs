//! Where a thread begins lines and calls.

use rewarp_image::debug::CodeContext;

use super::timeline::{Point, Timeline};
use crate::motion::Direction;

/// The outermost levels at which a step begins a line, and a call. All deeper levels begin there too.
#[derive(Clone, Copy)]
pub(crate) struct Beginnings {
    pub line: usize,
    pub call: usize,
}

impl Beginnings {
    const NONE: Self = Beginnings { line: usize::MAX, call: usize::MAX };
}

/// How many levels, from the outermost, are the same calls in both.
pub(crate) fn common_calls(one: &[CodeContext], other: &[CodeContext]) -> usize {
    one.iter().zip(other).take_while(|(one, other)| one.inlined == other.inlined).count().max(1)
}

impl<'a> Timeline<'a> {
    /// An optimised callee has no prologue: its first line is real work.
    fn is_prologue(self, step: u32) -> bool {
        self.block.is_before_body(self.index(step))
            && (!self.places(step)[0].scopes.is_empty() || self.activation(step).depth == 0)
    }

    pub fn is_glue(self, step: u32) -> bool {
        self.block.is_glue(self.index(step))
    }

    /// The last step of this call before this one, apart from glue.
    fn previous_work(self, step: u32) -> Option<u32> {
        self.own_steps_back(step).skip(1).find(|&step| !self.is_glue(step))
    }

    /// Where a line goes on after a call that was inlined in it, that call's last place. cuda-gdb stops there
    /// in `-G` code, though not after a real call.
    pub fn resumes_from(self, step: u32) -> Option<&'a CodeContext> {
        let now = self.places(step);
        let is_statement = !now[0].scopes.is_empty() && !self.is_glue(step);
        let before = self.places(self.previous_work(step).filter(|_| is_statement)?);
        before.last().filter(|_| before.len() > now.len())
    }

    pub fn beginnings(self, step: u32) -> Beginnings {
        if self.is_prologue(step) || self.is_glue(step) {
            return Beginnings::NONE;
        }
        let Some(previous) = self.previous_work(step).filter(|&step| !self.is_prologue(step)) else {
            return Beginnings { line: 0, call: 0 };
        };
        let (before, now) = (self.places(previous), self.places(step));
        let call = common_calls(before, now);
        Beginnings {
            line: (0..call).find(|&level| before[level].line != now[level].line).unwrap_or(call),
            call,
        }
    }

    /// Whether this frame or one of its callers has a line.
    pub fn has_lines(self, frame: Point) -> bool {
        self.stack(frame).any(|frame| self.place(frame).line.is_some())
    }

    /// The kernel's first statement, or the start of a later window.
    pub fn first_line(self) -> Point {
        let step = (self.first()..self.len()).find(|&step| !self.is_prologue(step));
        Point { step: step.unwrap_or(self.first()), level: 0 }
    }

    /// Whether the thread is past its first line.
    pub fn has_started(self, step: u32) -> bool {
        self.block.goes_on(self.rank, Direction::Reverse) || step > self.first_line().step
    }

    /// The last step in this direction.
    pub fn edge(self, direction: Direction) -> Point {
        match direction {
            Direction::Forward => self.innermost(self.last()),
            Direction::Reverse => Point { step: self.first(), level: 0 },
        }
    }

    /// The next step in this direction, if the window has it.
    pub fn after(self, step: u32, direction: Direction) -> Option<u32> {
        let next = step.checked_add_signed(direction.pick(1, -1));
        next.filter(|next| (self.first()..self.len()).contains(next))
    }
}
