//! Commands that change the position, and what is said at a stop.

use rewarp_debugger::{Change, Debugger, Direction, Error, Frame, Motion, Stop};
use rewarp_replayer::describe_code;
use rewarp_trace::Dim3;
use rewarp_trace::history::{self, Capture, Cause, End, Fidelity, Space};

use super::output::{Style, note, say_in_parts};
use super::{Outcome, Prompt, no_arguments, number_of, say};
use crate::output::names;
use crate::output::text::tell;

/// `FILE:LINE`, or else `FUNCTION+OFFSET`.
pub(super) fn place(frame: &Frame) -> String {
    match frame.line {
        Some(line) => format!("{}:{}", line.file.name(), line.number),
        None => format!("{}+{:#x}", frame.container, frame.instruction.offset),
    }
}

pub(super) fn space_name(space: Space) -> &'static str {
    match space {
        Space::Global => "global",
        Space::Shared => "shared",
        Space::Local => "local",
        Space::Parameter => "parameter",
    }
}

pub(super) fn describe_cause(cause: &Cause) -> String {
    match *cause {
        Cause::Unmapped { space, address } => {
            format!("an access to unmapped {} address {address:#x}", space_name(space))
        }
        Cause::Misaligned { space, address } => {
            format!("a misaligned access to {} address {address:#x}", space_name(space))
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
pub(super) fn index_of(text: &str) -> Outcome<Dim3> {
    let inner = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).unwrap_or(text);
    match inner.split(',').map(|part| part.trim().parse()).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[x]) => Ok(Dim3::new(x, 0, 0)),
        Ok(&[x, y]) => Ok(Dim3::new(x, y, 0)),
        Ok(&[x, y, z]) => Ok(Dim3::new(x, y, z)),
        _ => Err(format!("expected X or (X,Y,Z), found \"{text}\"").into()),
    }
}

impl Prompt {
    /// The stop line up to its place.
    fn whereabouts(&self) -> String {
        let (&Capture { launch, block, .. }, debugger) = (self.debugger.capture(), &self.debugger);
        format!("launch {launch} {} block {block} thread {} at ", debugger.label(), debugger.thread())
    }

    /// The stop line, then the source line, the instruction if it is asked for or there is no line, and the displays.
    pub(super) fn show_stop(&mut self, with_instruction: bool) -> Outcome {
        self.host_frame = None;
        say_in_parts(&[
            (Style::Plain, &self.whereabouts()),
            (Style::Place, &place(&self.debugger.selected_frame())),
        ])?;
        self.show_code(with_instruction)?;
        self.show_displays()
    }

    pub(super) fn show_code(&mut self, with_instruction: bool) -> Outcome {
        let frame = self.debugger.selected_frame();
        frame.line.map(|line| self.sources.show_stop(self.debugger.trace(), line)).transpose()?;
        if with_instruction || frame.line.is_none() {
            super::inspect::show_instruction(frame.instruction, true)?;
        }
        Ok(())
    }

    /// How far the history in use can be trusted.
    fn trust(&self) -> (u64, String) {
        let capture = self.debugger.capture();
        let fidelity = crate::output::trust::describe(&capture.fidelity);
        let outcome = match &capture.outcome {
            history::Outcome::Identical => "probed output is bit-identical".to_owned(),
            history::Outcome::SameFault => "the probed run fails as the plain run does".to_owned(),
            history::Outcome::Unfinished => "neither the probed nor the plain run ended in time".to_owned(),
            history::Outcome::Differs(how) => format!("the probed run differs from the plain run ({how})"),
        };
        (capture.launch, format!("{fidelity}; {outcome}"))
    }

    pub(super) fn announce_capture(&mut self) -> Outcome {
        if let Some(error) = self.debugger.debug_info_error() {
            tell(&format!("warning: there are no lines or variables, as {error}"));
        }
        let trust = self.trust();
        let (launch, trust) = self.announced.insert(trust);
        say(format_args!("State before launch {launch}: {trust}."))?;
        let launch = *launch;
        if let Some(names) = names::names_of(self.debugger.trace(), launch) {
            say(format_args!("It was launched{}.", names::phrase(&names)))?;
        }
        if let Some(caveat) = self.debugger.session().fault_doubt(launch) {
            say(format_args!("The launch is not certain: {caveat}."))?;
        }
        if let Fidelity::Diverged(_) = self.debugger.capture().fidelity {
            say("`info allocations` tells which allocations differ, and by how much.")?;
        }
        Ok(())
    }

    /// All that is said on coming to a launch's fault, its hang or its start.
    pub(super) fn arrive(&mut self) -> Outcome {
        self.announce_capture()?;
        self.announce_hang()?;
        if let Some(fault) = self.debugger.fault().filter(|_| self.debugger.hang().is_none()) {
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

    /// What a movement met, and where it stopped.
    pub(super) fn report(&mut self, stop: Result<Stop, Error>, with_instruction: bool) -> Outcome {
        self.debugger.take_notices().iter().try_for_each(note)?;
        let stop = stop?;
        if self.announced != Some(self.trust()) {
            self.announce_capture()?;
        }
        match stop {
            Stop::Arrived => {}
            Stop::Breakpoint(number) => say_in_parts(&[(Style::Event, &format!("Breakpoint {number}"))])?,
            Stop::Watchpoint(number) => {
                let watched = self.debugger.breakpoints().iter().find(|it| it.number == number);
                let target = watched.map_or(String::new(), |it| format!(": {}", it.target));
                say_in_parts(&[(Style::Event, &format!("Watchpoint {number}")), (Style::Plain, &target)])?;
                match self.debugger.change() {
                    Some(Change { old, new }) if old == new => say(format_args!("Value = {new}"))?,
                    Some(Change { old, new }) => {
                        say(format_args!("Old value = {old}"))?;
                        say(format_args!("New value = {new}"))?
                    }
                    None => {}
                }
            }
            Stop::LeftScope(number) => {
                say(format_args!("The thread has left the call that watchpoint {number} belongs to."))?
            }
            Stop::End => self.debugger.end().map_or(Ok(()), |end| say(describe_end(end)))?,
            Stop::Start if self.debugger.position().step > 0 => say("The history begins here.")?,
            Stop::Start => say("The thread is at the start of the launch.")?,
        }
        self.show_stop(with_instruction)?;
        if let Some(value) = self.debugger.returned_value() {
            say(format_args!("Value returned is ${} = {}", value.number, value.text))?;
        }
        self.scripts.stopped(stop);
        Ok(())
    }

    pub(super) fn travel(&mut self, motion: Motion, direction: Direction, arguments: &str) -> Outcome {
        let stop = self.debugger.travel(motion, direction, number_of(arguments, 1)?);
        self.report(stop, matches!(motion, Motion::StepInstruction | Motion::NextInstruction))
    }

    pub(super) fn until(&mut self, direction: Direction, location: &str) -> Outcome {
        let stop = match location {
            "" => self.debugger.travel(Motion::Until, direction, 1),
            _ => self.debugger.travel_to(location, direction, false),
        };
        self.report(stop, false)
    }

    pub(super) fn advance(&mut self, direction: Direction, location: &str) -> Outcome {
        let location = Some(location).filter(|it| !it.is_empty()).ok_or("a location is needed")?;
        let stop = self.debugger.travel_to(location, direction, true);
        self.report(stop, false)
    }

    pub(super) fn restart(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        match self.debugger.restart() {
            Ok(Stop::End) => self.arrive(),
            Err(error) if !error.is_interruption() => {
                let stop = first_hit_at_hand(&mut self.debugger, &error);
                self.report(stop, false)
            }
            stop => self.report(stop, false),
        }
    }

    pub(super) fn launch(&mut self, arguments: &str) -> Outcome {
        if arguments.is_empty() {
            self.announce_capture()?;
            return self.show_stop(false);
        }
        self.debugger.go_to_launch(&arguments.parse()?)?;
        self.arrive()
    }

    pub(super) fn bookmark(&mut self, name: &str) -> Outcome {
        let is_taken = |name: &str| {
            ["start", "begin", "end"].contains(&name) || self.bookmarks.iter().any(|it| it.0 == name)
        };
        let highest = self.bookmarks.iter().filter_map(|it| it.0.parse::<u32>().ok()).max();
        let name =
            if name.is_empty() { (u64::from(highest.unwrap_or(0)) + 1).to_string() } else { name.to_owned() };
        if is_taken(&name) {
            return Err(format!("the name \"{name}\" is taken").into());
        }
        let stop = self.whereabouts() + &place(&self.debugger.selected_frame());
        say(format_args!("Bookmark {name} at {stop}"))?;
        self.bookmarks.push((name, self.debugger.position(), stop));
        Ok(())
    }

    fn find_bookmark(&self, name: &str) -> Outcome<usize> {
        let index = self.bookmarks.iter().position(|it| it.0 == name);
        Ok(index.ok_or_else(|| format!("there is no bookmark \"{name}\""))?)
    }

    pub(super) fn go_to_bookmark(&mut self, name: &str) -> Outcome {
        let edge = match name {
            "start" | "begin" => Direction::Reverse,
            "end" => Direction::Forward,
            _ => {
                let index = self.find_bookmark(name)?;
                let arrival = self.debugger.go_to(&self.bookmarks[index].1);
                return self.report(arrival.map(|()| Stop::Arrived), false);
            }
        };
        self.debugger.go_to_edge(edge)?;
        self.arrive()
    }

    pub(super) fn delete_bookmark(&mut self, name: &str) -> Outcome {
        match name {
            "" => self.bookmarks.clear(),
            _ => drop(self.bookmarks.remove(self.find_bookmark(name)?)),
        }
        Ok(())
    }

    pub(super) fn info_bookmarks(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        if self.bookmarks.is_empty() {
            return say("No bookmarks.");
        }
        self.bookmarks
            .iter()
            .try_for_each(|(name, at, stop)| say(format_args!("{name:<4} {stop}, step {}", at.step)))
    }
}

/// Stands in for the first hit in the whole recording, whose search has failed with `error`. A saved history can be
/// searched on any machine.
pub(super) fn first_hit_at_hand(debugger: &mut Debugger, error: &Error) -> Result<Stop, Error> {
    tell(&format!("going to the first hit in this block, as the search for earlier ones fails: {error}"));
    let at = debugger.position();
    debugger.go_to_step(at.launch, (at.block, Default::default()), 0)?;
    debugger.travel(Motion::Continue, Direction::Forward, 1)
}
