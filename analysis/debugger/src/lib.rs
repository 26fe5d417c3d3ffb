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

mod arguments;
mod breakpoints;
mod error;
mod expression;
mod history;
mod modules;
mod motion;
mod movement;
mod session_cache;
mod source_constants;
#[cfg(test)]
mod tests;
mod unknown;
mod values;
mod views;

use rewarp_replayer::{Hang, LaunchSpec, Session};
use rewarp_trace::history::{Capture, End, Fault};
use rewarp_trace::{Dim3, Launch, SiteId, Trace};

pub use arguments::{Argument, arguments};
pub use breakpoints::breakpoint::{Breakpoint, StopConditions};
pub use breakpoints::target::Target;
pub use breakpoints::watch::{Change, WatchKind};
pub use error::Error;
pub use motion::{Direction, Motion, Stop};
pub use movement::focus::Position;
pub use unknown::{Caveat, Unknown};
pub use values::format::Format;
pub use views::examine::Examination;
pub use views::inspect::{Evaluation, Frame, Listing, Register, SourceLine, Variables};
pub use views::line_values::{LineValues, Pass};
pub use views::location::{Located, ValueLocation};
pub use views::numbers::Numeric;
pub use views::outline::{Item, Items, Parts};
pub use views::threads::{State, Survey, ThreadGroup, ThreadState};

use error::Result;
use movement::focus::Focus;
use session_cache::Recording;

pub struct Debugger {
    recording: Recording,
    focus: Focus,
    breakpoints: breakpoints::breakpoint::Breakpoints,
    values: expression::Values,
    enters_headers: bool,
    /// Of the last movement.
    report: breakpoints::matcher::Report,
    returned: Option<values::value::Value>,
    /// The hit that `continue` is at, and which way it was going.
    last_hit: Option<(breakpoints::matcher::Origin, Direction)>,
    anchor: Option<movement::continuing::Anchor>,
    prefilter: Option<breakpoints::prefilter::GridPrefilter>,
    events: breakpoints::between_launches::Events,
    /// The block and thread that stepping began in, while it goes through launches that may lack them.
    chosen: Option<(Dim3, Dim3)>,
}

/// Something that happened on the way to a stop.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Notice {
    #[error("breakpoint {number} was passed over where its condition is <{why}>")]
    ConditionUnknown { number: u32, why: Unknown },
    #[error("the condition of breakpoint {number} fails: {cause}")]
    ConditionFailed { number: u32, cause: String },
    #[error("could not look further: {0}")]
    OutOfReach(String),
    #[error(
        "this part of the thread is from another run, which branched or loaded otherwise than the last one"
    )]
    RunsDisagree,
    /// What a search across launches has met, or may have missed.
    #[error("{0}")]
    OnTheWay(String),
    #[error("this stop is for {0}")]
    Between(String),
}

impl Debugger {
    /// Opens at the fault of a launch that has one, or where it spins, and otherwise at its first line. With no
    /// launch given, it opens at the end of the recording, as [`Self::go_to_edge`] finds it.
    pub fn open(session: Session, launch: Option<&LaunchSpec>) -> Result<Self> {
        let mut recording = Recording::new(session);
        let focus = match launch.map(|spec| recording.session.resolve(spec)).transpose()? {
            Some(number) => Focus::enter(&mut recording, number)?,
            None => Focus::of_edge(&mut recording, u64::MAX, Direction::Forward)?,
        };
        Ok(Debugger {
            recording,
            focus,
            breakpoints: Default::default(),
            values: Default::default(),
            enters_headers: false,
            report: Default::default(),
            returned: None,
            last_hit: None,
            anchor: None,
            prefilter: None,
            events: Default::default(),
            chosen: None,
        })
    }

    pub fn trace(&self) -> &Trace {
        self.recording.session.trace()
    }

    /// For its settings and searches.
    pub fn session(&mut self) -> &mut Session {
        &mut self.recording.session
    }

    /// For each launch that is run from now on.
    pub fn set_timeout(&mut self, timeout: std::time::Duration) {
        self.recording.session.set_timeout(timeout);
        self.recording.hang = None;
    }

    /// The history in use, with its launch and block.
    pub fn capture(&self) -> &Capture {
        self.focus.block.capture()
    }

    pub fn launch(&self) -> &Launch {
        self.focus.block.launch()
    }

    /// Where on the host the launch came from.
    pub fn site(&mut self) -> Result<Option<SiteId>> {
        Ok(self.recording.origin(self.focus.block.capture().launch)?.1)
    }

    /// The launch as `KERNEL#N`.
    pub fn label(&self) -> &str {
        &self.focus.label
    }

    pub fn thread(&self) -> Dim3 {
        self.launch().block.index_of(self.focus.rank as u64)
    }

    /// The fault of this launch, if it has one.
    pub fn fault(&self) -> Option<&Fault> {
        self.focus.fault.as_deref()
    }

    /// What was still running when this launch's time was up, if it was.
    pub fn hang(&self) -> Option<&Hang> {
        self.focus.hang.as_deref()
    }

    /// Why the thread's steps stop, if it is at the last of them.
    pub fn end(&self) -> Option<&End> {
        let timeline = self.focus.timeline();
        (self.focus.top.step == timeline.last()).then_some(&timeline.thread.end)
    }

    /// Whether the thread has ended in the last launch of a run that ended. Global memory then has what all blocks
    /// stored. A saved history has only its own block.
    pub fn is_after_run(&self) -> bool {
        self.end() == Some(&End::Exited)
            && self.capture().launch + 1 == self.trace().catalog().end.launch
            && self.capture().memory.is_empty()
            && !self.focus.is_stuck(Direction::Forward)
    }

    /// Why there are no lines or variables, if the image's debug information could not be read.
    pub fn debug_info_error(&self) -> Option<&str> {
        self.focus.block.info_error.as_deref()
    }

    /// What the watchpoint saw, if one stopped the last movement.
    pub fn change(&self) -> Option<&Change> {
        self.report.change.as_ref()
    }

    /// Those that have not been taken yet.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.report.notices)
    }

    /// Whether [`Motion::Step`] stops in the toolkit's headers even when it starts outside them.
    pub fn enters_headers(&self) -> bool {
        self.enters_headers
    }

    pub fn set_enters_headers(&mut self, enters: bool) {
        self.enters_headers = enters;
    }

    pub fn select_frame(&mut self, number: usize) -> Result<()> {
        self.point(number)?;
        self.focus.selected = number;
        Ok(())
    }
}
