//! The ways to move, and the reasons for stopping.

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
    /// As `Next`, but it does not go round a loop: it stops only further on in the code, or in a caller.
    Until,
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
    /// Forwards, the thread is just past the instruction; in reverse, it is about to execute it.
    Watchpoint(u32),
    /// The thread has left the call whose variables this watchpoint watches.
    LeftScope(u32),
}

impl Direction {
    /// Whichever of the two is for this direction.
    pub(crate) fn pick<T>(self, forward: T, reverse: T) -> T {
        if self == Direction::Forward { forward } else { reverse }
    }

    /// The first of these that is met.
    pub(crate) fn first<T>(self, mut items: impl DoubleEndedIterator<Item = T>) -> Option<T> {
        if self == Direction::Forward { items.next() } else { items.next_back() }
    }

    pub(crate) fn is_past<T: Ord>(self, item: T, origin: T) -> bool {
        self.pick(item > origin, item < origin)
    }

    pub(crate) fn along<T>(self, mut items: impl DoubleEndedIterator<Item = T>) -> impl Iterator<Item = T> {
        std::iter::from_fn(move || self.first(&mut items))
    }

    pub fn opposite(self) -> Direction {
        self.pick(Direction::Reverse, Direction::Forward)
    }

    /// The stop of a thread that has no more steps this way.
    pub(crate) fn running_out(self) -> Stop {
        self.pick(Stop::End, Stop::Start)
    }
}
