//! Requests that change the position, and the event that ends each.

use rewarp_debugger::{Debugger, Direction, Error, Motion, Stop, Target};
use rewarp_replayer::describe_code;
use rewarp_trace::history::End;
use serde_json::{Value, json};

use super::requests::Movement;
use super::stack::View;
use super::{Adapter, Outcome};
use crate::debug::movement::{describe_cause, first_hit_at_hand};
use crate::debug::output::take_console;
use crate::output::text::{plain, tell};

/// The protocol wants a movement's response before it has begun.
pub enum Due {
    Travel(Motion, Direction),
    /// To the first hit in the whole recording.
    Restart,
    /// The position is new already, for this reason.
    Announce(&'static str),
}

/// What went wrong in the thread, if it is at its fault.
fn failure(debugger: &Debugger) -> Option<String> {
    match debugger.end()? {
        End::Faulted(cause) => Some(plain(&describe_cause(cause))),
        _ => None,
    }
}

/// In the whole recording; or, where that cannot be searched here, in the history at hand.
fn first_hit(debugger: &mut Debugger) -> Result<Stop, Error> {
    match debugger.restart() {
        Err(error) if !error.is_interruption() => first_hit_at_hand(debugger, &error),
        stop => stop,
    }
}

impl Adapter {
    pub(super) fn configuration_done(&mut self) -> Outcome<Value> {
        let runs = self.runs_to_breakpoint && !self.prompt.debugger.breakpoints().is_empty();
        self.due = Some(if runs { Due::Restart } else { Due::Announce("entry") });
        Ok(Value::Null)
    }

    pub(super) fn restart(&mut self) -> Outcome<Value> {
        self.due = Some(Due::Restart);
        Ok(Value::Null)
    }

    pub(super) fn travel(
        &mut self,
        movement: Movement,
        motion: Motion,
        direction: Direction,
    ) -> Outcome<Value> {
        let (thread, debugger) = (self.thread(movement.thread_id)?, &mut self.prompt.debugger);
        debugger.go_to_thread(debugger.capture().block, thread)?;
        let by_instruction = movement.granularity.as_deref() == Some("instruction");
        let motion = match motion {
            Motion::Next if by_instruction => Motion::NextInstruction,
            Motion::Step if by_instruction => Motion::StepInstruction,
            motion => motion,
        };
        self.due = Some(Due::Travel(motion, direction));
        Ok(json!({ "allThreadsContinued": true }))
    }

    /// A line of the prompt, in the frame that the editor has selected. It gives what that prints.
    pub(super) fn command(&mut self, line: &str, view: View) -> Outcome<String> {
        let spot = |debugger: &Debugger| {
            let at = debugger.position();
            (at.launch, at.block, at.thread, at.step, debugger.frame_count())
        };
        let before = self.prompt.debugger.position();
        self.prompt.debugger.go_to_thread(before.block, view.thread)?;
        view.frame.map(|frame| self.prompt.debugger.select_frame(frame)).transpose()?;
        self.prompt.host_frame = None;
        let start = spot(&self.prompt.debugger);
        let outcome = self.prompt.execute(line);
        if spot(&self.prompt.debugger) != start {
            self.due = Some(Due::Announce("goto"));
        } else if self.prompt.debugger.position() != before {
            self.prompt.debugger.go_to(&before)?;
        }
        if std::mem::take(&mut self.prompt.done) {
            self.client.event("terminated", Value::Null)?;
        }
        outcome?;
        Ok(take_console().trim_end().to_owned())
    }

    /// The editor shows a running program until it hears of a stop, so even a movement that fails ends with one.
    pub(super) fn carry_out(&mut self, due: Due) -> Outcome {
        // An editor that thinks one thread is stopped would resume another that stops.
        if !matches!(due, Due::Travel(..)) && self.listed_block.is_some() {
            self.client.event("continued", json!({ "threadId": 1, "allThreadsContinued": true }))?;
        }
        let stop = match due {
            Due::Announce(reason) => return self.announce(reason, None),
            Due::Travel(motion, direction) => self.prompt.debugger.travel(motion, direction, 1),
            Due::Restart => first_hit(&mut self.prompt.debugger),
        };
        let (reason, hit) = match stop {
            Ok(Stop::Breakpoint(number)) => (self.kind_of(number), Some(number)),
            Ok(Stop::Watchpoint(number) | Stop::LeftScope(number)) => ("data breakpoint", Some(number)),
            Ok(Stop::Start) => ("entry", None),
            Ok(Stop::Arrived | Stop::End) => ("step", None),
            Err(_) => ("pause", None),
        };
        if let Err(error) = self.prompt.report(stop, false).and_then(|()| self.prompt.execute("")) {
            tell(&error.to_string());
        }
        self.show_printed()?;
        self.announce(reason, hit)
    }

    fn kind_of(&self, breakpoint: u32) -> &'static str {
        let found = self.prompt.debugger.breakpoints().iter().find(|it| it.number == breakpoint);
        match found.map(|it| &it.target) {
            Some(Target::Function(_) | Target::Kernel(_)) => "function breakpoint",
            Some(Target::Instruction { .. }) => "instruction breakpoint",
            _ => "breakpoint",
        }
    }

    fn announce(&mut self, reason: &str, hit: Option<u32>) -> Outcome {
        self.frames.forget();
        self.holders.forget();
        self.noted.clear();
        let debugger = &self.prompt.debugger;
        let failure = failure(debugger).filter(|_| hit.is_none());
        let shape = debugger.launch().block;
        let id = shape.rank_of(debugger.thread()) + 1;
        // An editor asks for the threads again when one that it does not know stops.
        if self.listed_block.replace(shape).is_some_and(|listed| listed != shape) {
            self.client.event("thread", json!({ "reason": "exited", "threadId": id }))?;
        }
        let body = json!({
            "reason": if failure.is_some() { "exception" } else { reason },
            "text": failure,
            "threadId": id,
            "allThreadsStopped": true,
            "hitBreakpointIds": hit.map(|number| [number]),
        });
        Ok(self.client.event("stopped", body)?)
    }

    pub(super) fn exception_info(&mut self, id: u64) -> Outcome<Value> {
        let (thread, debugger) = (self.thread(id)?, &mut self.prompt.debugger);
        let cause = debugger.glance_at(thread, None, |debugger| failure(debugger))?;
        Ok(json!({
            "exceptionId": debugger.fault().map_or("fault".to_owned(), |fault| describe_code(fault.code)),
            "description": cause.ok_or("the thread is not at a fault")?,
            "breakMode": "always",
        }))
    }

    /// A thread's number is its rank in the block, from 1.
    pub(super) fn thread(&self, id: u64) -> Outcome<rewarp_trace::Dim3> {
        let shape = self.prompt.debugger.launch().block;
        let rank = id.checked_sub(1).filter(|&rank| rank < shape.volume());
        Ok(shape.index_of(rank.ok_or_else(|| format!("there is no thread {id}: the block is {shape}"))?))
    }
}
