//! Position, stepping and expressions. Every step, forwards or back, is a look-up in the history of a
//! block, which a [`Session`] captures once. Nothing here prints.
//!
//! ```no_run
//! use rewarp_debugger::{Debugger, Direction, Format, Motion};
//! # fn example(session: rewarp_replayer::Session) -> Result<(), rewarp_debugger::Error> {
//! let mut debugger = Debugger::open(session, None)?;
//! debugger.travel(Motion::Next, Direction::Reverse, 2)?;
//! println!("{}", debugger.evaluate("d->x[i]", Format::Natural)?.text);
//! # Ok(())
//! # }
//! ```

mod block;
mod breakpoint;
mod error;
mod expression;
mod format;

mod inspect;
mod memory;
mod order;
mod stepping;
#[cfg(test)]
mod tests;
mod timeline;
mod value;
mod variables;

use std::path::Path;

use rewarp_replayer::{LaunchSpec, Session};
use rewarp_trace::Dim3;
use rewarp_trace::history::{Capture, End, Fault};

pub use breakpoint::{Breakpoint, Target};
pub use error::Error;
pub use format::Format;
pub use inspect::{Evaluation, Frame, Listing, Register, SourceLine, Variables};
pub use stepping::{Direction, Motion, Stop};
pub use value::{Doubt, Unknown};

use block::Block;
use breakpoint::Breakpoints;
use error::Result;
use timeline::{Point, Timeline};
use value::Value;

pub struct Debugger {
    session: Session,
    focus: Focus,
    breakpoints: Breakpoints,
    /// `$1`, `$2` and so on.
    values: Vec<Value>,
}

/// A thread, at a step that it has.
struct Focus {
    label: String,
    /// If it is this launch's.
    fault: Option<Fault>,
    block: Block,
    rank: usize,
    /// Frame 0. Calls that are inlined further in have not been stepped into yet.
    top: Point,
    selected: usize,
}

impl Focus {
    /// At the launch's fault, or else at its first line.
    fn enter(session: &mut Session, launch: u64) -> Result<Focus> {
        let first_offender = |session: &mut Session| {
            let fault = session.fault()?.filter(|fault| fault.launch == launch);
            let offender = fault.and_then(|fault| fault.offenders.into_iter().next());
            Result::<_>::Ok(offender.map(|offender| (offender.block, offender.thread)).unwrap_or_default())
        };
        let expected = first_offender(session)?;
        let focus = Focus::capture(session, launch, expected)?;
        // A fault that the program never heard of comes to light only when its launch is run.
        match first_offender(session)? {
            found if found == expected => Ok(focus),
            found => Focus::capture(session, launch, found),
        }
    }

    /// At the thread's fault, or else at its first line.
    fn capture(session: &mut Session, number: u64, (block, thread): (Dim3, Dim3)) -> Result<Focus> {
        let (_, launch) = session.trace().launch(number)?.ok_or(Error::NoLaunches)?;
        if !launch.block.contains(thread) {
            return Err(Error::NoSuchThread { index: thread, size: launch.block });
        }
        let catalog = session.trace().catalog();
        let variables = catalog.module(catalog.kernel(launch.kernel).module).variables.clone();
        let rank = launch.block.rank_of(thread) as usize;
        let block = Block::new(session.capture(number, block, thread)?, launch, variables)?;
        if block.thread(rank).len() == 0 {
            return Err(Error::NoSteps(thread));
        }
        let top = block.thread(rank).first_line();
        let fault = session.fault()?.filter(|fault| fault.launch == number);
        let mut focus = Focus { label: session.label(number)?, fault, block, rank, top, selected: 0 };
        if let End::Faulted(_) = focus.timeline().thread.end {
            focus.land(rank, u32::MAX);
        }
        Ok(focus)
    }

    fn timeline(&self) -> Timeline<'_> {
        self.block.thread(self.rank)
    }

    fn frame(&self) -> Point {
        self.timeline().stack(self.top).nth(self.selected).unwrap_or(self.top)
    }

    /// Goes to a step, or the thread's last, and selects the innermost frame of the program's own there.
    fn land(&mut self, rank: usize, step: u32) {
        let timeline = self.block.thread(rank);
        let top = timeline.innermost(step.min(timeline.len() - 1));
        let own = timeline.stack(top).position(|frame| self.block.is_own(timeline.place(frame).line));
        (self.rank, self.top, self.selected) = (rank, top, own.unwrap_or(0));
    }

    /// Goes to the present moment in another thread of the block.
    fn switch(&mut self, rank: usize) {
        let (current, other, step) = (self.timeline(), self.block.thread(rank), self.top.step);
        let both_failed =
            matches!((&current.thread.end, &other.thread.end), (End::Faulted(_), End::Faulted(_)));
        let start = other.first_line();
        let there = match step {
            _ if both_failed && step + 1 == current.len() => other.len() - 1,
            _ if step <= current.first_line().step && !current.runs_with(other, step) => start.step,
            _ if current.runs_with(other, step) => current.corresponding(step, other),
            _ => current.corresponding(step, other).max(start.step),
        };
        let frames = |timeline: Timeline, top| timeline.stack(top).count();
        let same = Point { step: there, level: self.top.level };
        if other.index(there) == current.index(step) && frames(other, same) == frames(current, self.top) {
            (self.rank, self.top) = (rank, same);
        } else {
            self.land(rank, there);
        }
    }
}

impl Debugger {
    /// Opens at the fault of a launch that has one, and otherwise at its first line. With no launch given,
    /// it opens at the trace's fault, and otherwise at the end of the last launch.
    pub fn open(mut session: Session, launch: Option<&LaunchSpec>) -> Result<Self> {
        let chosen = match launch {
            Some(spec) => Some(session.resolve(spec)?),
            None => session.fault()?.map(|fault| fault.launch),
        };
        let last = session.trace().catalog().end.launch.checked_sub(1);
        let mut focus = Focus::enter(&mut session, chosen.or(last).ok_or(Error::NoLaunches)?)?;
        if chosen.is_none() {
            focus.land(focus.rank, u32::MAX);
        }
        Ok(Debugger { session, focus, breakpoints: Breakpoints::default(), values: Vec::new() })
    }

    /// Writes a copy of the trace that has the latest histories in it.
    pub fn save(&mut self, path: &Path) -> Result<()> {
        Ok(self.session.save(path)?)
    }

    /// The history in use, with its launch and block.
    pub fn capture(&self) -> &Capture {
        &self.focus.block.capture
    }

    /// The launch as `KERNEL#N`.
    pub fn label(&self) -> &str {
        &self.focus.label
    }

    pub fn thread(&self) -> Dim3 {
        self.focus.block.launch.block.index_of(self.focus.rank as u64)
    }

    /// The fault of this launch, if it has one.
    pub fn fault(&self) -> Option<&Fault> {
        self.focus.fault.as_ref()
    }

    /// Why the thread's steps stop, if it is at the last of them.
    pub fn end(&self) -> Option<&End> {
        let timeline = self.focus.timeline();
        (self.focus.top.step + 1 == timeline.len()).then_some(&timeline.thread.end)
    }

    /// Why there are no lines or variables, if the image's debug information could not be read.
    pub fn debug_info_error(&self) -> Option<&str> {
        self.focus.block.info_error.as_deref()
    }

    pub fn go_to_launch(&mut self, launch: &LaunchSpec) -> Result<()> {
        let number = self.session.resolve(launch)?;
        self.focus = Focus::enter(&mut self.session, number)?;
        self.breakpoints.forget_code();
        Ok(())
    }

    /// Within a block, it goes to the corresponding moment. Blocks share no clock, so in another one it goes
    /// to the thread's fault, or else to its first line. Returns whether that took another history.
    pub fn go_to_thread(&mut self, block: Dim3, thread: Dim3) -> Result<bool> {
        let shape = self.focus.block.launch.block;
        let rank = shape.rank_of(thread) as usize;
        let is_here = block == self.capture().block
            && shape.contains(thread)
            && self.focus.block.thread(rank).len() > 0;
        if !is_here {
            let launch = self.capture().launch;
            self.focus = Focus::capture(&mut self.session, launch, (block, thread))?;
            self.breakpoints.forget_code();
        } else if rank != self.focus.rank {
            self.focus.switch(rank);
        }
        Ok(!is_here)
    }

    /// Moves `count` times from the selected frame, or until something else stops it. A `Continue` that meets
    /// no breakpoint in this thread goes to the nearest one that another thread of the block hits.
    pub fn travel(&mut self, motion: Motion, direction: Direction, count: u64) -> Result<Stop> {
        let mut stop = Stop::Arrived;
        for _ in 0..count {
            stop = self.travel_once(motion, direction)?;
            match stop {
                Stop::Arrived => {}
                Stop::Breakpoint(_) if motion == Motion::Continue => {}
                _ => break,
            }
        }
        Ok(stop)
    }

    fn travel_once(&mut self, motion: Motion, direction: Direction) -> Result<Stop> {
        let (timeline, top, frame) = (self.focus.timeline(), self.focus.top, self.focus.frame());
        if motion == Motion::Finish && timeline.stack(frame).nth(1).is_none() {
            return Err(Error::OutermostFrame);
        }
        let (point, stop) = timeline.travel((top, frame), motion, direction, &mut self.breakpoints);
        let ran_out = motion == Motion::Continue && matches!(stop, Stop::End | Stop::Start);
        let elsewhere =
            ran_out.then(|| self.breakpoints.hit_elsewhere(timeline, top.step, direction)).flatten();
        if let Some((rank, number, point)) = elsewhere {
            (self.focus.rank, self.focus.top, self.focus.selected) = (rank, point, 0);
            return Ok(Stop::Breakpoint(number));
        }
        if stop == Stop::End {
            self.focus.land(self.focus.rank, point.step);
        } else {
            (self.focus.top, self.focus.selected) = (point, 0);
        }
        Ok(stop)
    }

    pub fn select_frame(&mut self, number: usize) -> Result<()> {
        self.point(number)?;
        self.focus.selected = number;
        Ok(())
    }

    pub fn breakpoints(&self) -> &[Breakpoint] {
        &self.breakpoints.all
    }

    /// At `LINE`, `FILE:LINE`, `FUNCTION`, `*OFFSET` or `*FUNCTION+OFFSET`; if the text is empty, where the
    /// selected frame is. A line without code stands for the next one that has some.
    pub fn add_breakpoint(&mut self, location: &str) -> Result<&Breakpoint> {
        let (timeline, frame) = (self.focus.timeline(), self.focus.frame());
        let line = timeline.place(frame).line;
        let location = match line {
            _ if !location.is_empty() => location.to_owned(),
            Some(line) => line.number.to_string(),
            None => format!("*{}", timeline.instruction(frame.step).offset),
        };
        let target = self.focus.block.find_target(&location, timeline.index(frame.step), line)?;
        Ok(self.breakpoints.add(target))
    }

    pub fn delete_breakpoint(&mut self, number: u32) -> Result<()> {
        self.breakpoints.remove(number)
    }
}
