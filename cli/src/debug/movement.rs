//! Commands that change the position, and what is said at a stop.

use rewarp_debugger::{Direction, Frame, Motion, Stop};
use rewarp_replayer::describe_code;
use rewarp_trace::Dim3;
use rewarp_trace::history::{self, Cause, End, Space, Standing};

use super::{Outcome, Prompt, no_arguments, number_of, say};
use crate::text::tell;

/// `FILE:LINE`, or else `FUNCTION+OFFSET`.
pub(super) fn place(frame: &Frame) -> String {
    match frame.line {
        Some(line) => format!("{}:{}", line.file.name(), line.number),
        None => format!("{}+{:#x}", frame.container, frame.instruction.offset),
    }
}

fn describe_cause(cause: &Cause) -> String {
    let name = |space| match space {
        Space::Global => "global",
        Space::Shared => "shared",
        Space::Local => "local",
        Space::Parameter => "parameter",
    };
    match *cause {
        Cause::Unmapped { space, address } => {
            format!("an access to unmapped {} address {address:#x}", name(space))
        }
        Cause::Misaligned { space, address } => {
            format!("a misaligned access to {} address {address:#x}", name(space))
        }
        Cause::BadCall { target } => format!("a call to {target:#x}, where there is no function"),
        Cause::Assert => "a failed assertion".to_owned(),
        Cause::Trap => "a trap".to_owned(),
        Cause::Other(ref description) => description.clone(),
    }
}

fn describe_end(end: &End) -> String {
    match end {
        End::Exited => "The thread has ended.".to_owned(),
        End::Faulted(cause) => format!("The thread has ended, in {}.", describe_cause(cause)),
        End::Killed => "The thread has ended: another thread's fault stopped the launch.".to_owned(),
        End::LogFull => "The history ends here: the thread went on, but the log was full.".to_owned(),
        End::TimedOut => "The history ends here: the thread was still running when time was up.".to_owned(),
    }
}

/// `X`, `X,Y` or `X,Y,Z`, with or without parentheses.
fn index_of(text: &str) -> Outcome<Dim3> {
    let inner = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(text);
    match inner.split(',').map(|part| part.trim().parse()).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[x]) => Ok(Dim3::new(x, 0, 0)),
        Ok(&[x, y]) => Ok(Dim3::new(x, y, 0)),
        Ok(&[x, y, z]) => Ok(Dim3::new(x, y, z)),
        _ => Err(format!("expected X or (X,Y,Z), found \"{text}\"").into()),
    }
}

impl Prompt {
    /// The stop line, then the source line, and the instruction if it is asked for or there is no line.
    fn show_stop(&mut self, with_instruction: bool) -> Outcome {
        let (debugger, frame) = (&self.debugger, self.debugger.selected_frame());
        let (launch, block, thread) =
            (debugger.capture().launch, debugger.capture().block, debugger.thread());
        say(format_args!(
            "launch {launch} {} block {block} thread {thread} at {}",
            debugger.label(),
            place(&frame)
        ))?;
        self.show_code(with_instruction)
    }

    pub(super) fn show_code(&mut self, with_instruction: bool) -> Outcome {
        let frame = self.debugger.selected_frame();
        frame.line.map(|line| self.sources.show_stop(line)).transpose()?;
        if with_instruction || frame.line.is_none() {
            super::inspect::show_instruction(frame.instruction, true)?;
        }
        Ok(())
    }

    /// How far the history in use can be trusted.
    fn announce_capture(&self) -> Outcome {
        let capture = self.debugger.capture();
        let standing = match &capture.standing {
            Standing::Recorded => "recorded".to_owned(),
            Standing::Verified => "verified".to_owned(),
            Standing::Replayed(reason) => format!("replayed ({reason})"),
            Standing::Diverged(how) => format!("diverged ({how})"),
        };
        let outcome = match &capture.outcome {
            history::Outcome::Identical => "probed output is bit-identical".to_owned(),
            history::Outcome::SameFault => "the probed run fails as the plain run does".to_owned(),
            history::Outcome::Unfinished => "neither the probed nor the plain run ended in time".to_owned(),
            history::Outcome::Differs(how) => format!("the probed run differs from the plain run ({how})"),
        };
        if let Some(error) = self.debugger.debug_info_error() {
            tell(&format!("warning: there are no lines or variables, as {error}"));
        }
        say(format_args!("State before launch {}: {standing}; {outcome}.", capture.launch))
    }

    pub(super) fn announce_launch(&mut self) -> Outcome {
        self.announce_capture()?;
        if let Some(fault) = self.debugger.fault() {
            let blame = match (fault.offenders.first(), fault.offender_count) {
                (None, _) => "it cannot be pinned on a thread".to_owned(),
                (Some(only), 1) => format!("1 thread offended, with {}", describe_cause(&only.cause)),
                (Some(first), count) => {
                    format!("{count} threads offended, this one with {}", describe_cause(&first.cause))
                }
            };
            let subject = match self.has_recorded_fault {
                true => "The launch failed",
                false => "The recording has no fault, but the replayed launch fails",
            };
            say(format_args!("{subject} with {}: {blame}.", describe_code(fault.code)))?;
        }
        let has_offender = self.debugger.fault().is_some_and(|fault| !fault.offenders.is_empty());
        match self.debugger.end() {
            Some(end @ (End::LogFull | End::TimedOut)) => say(describe_end(end))?,
            None if has_offender => {
                say("The thread's history ends before its fault; this is its first line.")?
            }
            _ => {}
        }
        self.show_stop(false)
    }

    pub(super) fn travel(&mut self, motion: Motion, direction: Direction, arguments: &str) -> Outcome {
        if motion == Motion::Finish {
            no_arguments(arguments)?;
        }
        match self.debugger.travel(motion, direction, number_of(arguments, 1)?)? {
            Stop::Arrived => {}
            Stop::Breakpoint(number) => say(format_args!("Breakpoint {number}"))?,
            Stop::End => self.debugger.end().map_or(Ok(()), |end| say(describe_end(end)))?,
            Stop::Start => say("The thread is at the start of the launch.")?,
        }
        self.show_stop(matches!(motion, Motion::StepInstruction | Motion::NextInstruction))
    }

    pub(super) fn launch(&mut self, arguments: &str) -> Outcome {
        if arguments.is_empty() {
            self.announce_capture()?;
            return self.show_stop(false);
        }
        self.debugger.go_to_launch(&arguments.parse()?)?;
        self.announce_launch()
    }

    pub(super) fn cuda(&mut self, arguments: &str) -> Outcome {
        let (mut block, mut thread) = (self.debugger.capture().block, self.debugger.thread());
        let mut rest = arguments;
        while !rest.is_empty() {
            let (index, after) = match (rest.strip_prefix("block"), rest.strip_prefix("thread")) {
                (Some(after), _) => (&mut block, after),
                (_, Some(after)) => (&mut thread, after),
                _ => return Err(format!("expected \"block\" or \"thread\", found \"{rest}\"").into()),
            };
            let text;
            (text, rest) = after.split_at(after.find(char::is_alphabetic).unwrap_or(after.len()));
            if !text.trim().is_empty() {
                *index = index_of(text.trim())?;
            }
        }
        if self.debugger.go_to_thread(block, thread)? {
            self.announce_capture()?;
        }
        self.show_stop(false)
    }

    pub(super) fn add_breakpoint(&mut self, arguments: &str) -> Outcome {
        let breakpoint = self.debugger.add_breakpoint(arguments)?;
        say(format_args!("Breakpoint {} at {}", breakpoint.number, breakpoint.target))
    }

    pub(super) fn delete_breakpoints(&mut self, arguments: &str) -> Outcome {
        let numbers: Vec<u32> = match arguments {
            "" => self.debugger.breakpoints().iter().map(|breakpoint| breakpoint.number).collect(),
            _ => arguments.split_whitespace().map(|word| number_of(word, 0)).collect::<Outcome<_>>()?,
        };
        Ok(numbers.into_iter().try_for_each(|number| self.debugger.delete_breakpoint(number))?)
    }

    pub(super) fn info_breakpoints(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        match self.debugger.breakpoints() {
            [] => say("No breakpoints."),
            all => all.iter().try_for_each(|breakpoint| {
                say(format_args!("{:<4} {}", breakpoint.number, breakpoint.target))
            }),
        }
    }
}
