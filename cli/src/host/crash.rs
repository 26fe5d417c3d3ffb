//! `explain` for a program that crashed on the host.

use nix::libc::{SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use rewarp_origin::{Allocations, Link, Tracer, Type};
use rewarp_replayer::{Session, recorded_fault};
use rewarp_trace::host::Crash;
use rewarp_trace::{Ending, Position, Trace};
use serde_json::{Value, json};

use super::returned::{self, Returned};
use super::signal_name;
use crate::Result;
use crate::output::origins::{against, chain_json, chain_lines, hex, place_json, place_text};
use crate::output::sites;
use crate::output::text::{count, ending, size};

const CRASHES: [i32; 7] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP, SIGSYS];
const FRAMES_SHOWN: usize = 32;
const VALUES_SHOWN: usize = 16;

pub struct Crashed {
    signal: i32,
    /// Older traces have only the ending.
    crash: Option<Crash>,
    /// A program that aborts may have found fault with what the GPU computed, such as a NaN.
    pub is_own_choice: bool,
}

/// `None` if the program did not end in a crash, or a kernel's fault came first.
pub fn find(trace: &Trace) -> Result<Option<Crashed>> {
    let catalog = trace.catalog();
    // A handler that let it go on launching had dealt with the signal.
    let is_last = |crash: &Crash| !crash.signal.is_handled || crash.at.launch == catalog.end.launch;
    let crash = trace.host_news()?.1.filter(is_last);
    let signal = match (&crash, &catalog.ending) {
        (Some(crash), ending) if !crash.signal.is_handled || *ending != Some(Ending::Exited(0)) => {
            crash.signal.number
        }
        (None, Some(Ending::Signalled(signal))) => *signal,
        _ => return Ok(None),
    };
    let is_crash = CRASHES.contains(&signal) && recorded_fault(catalog).is_none();
    Ok(is_crash.then_some(Crashed { signal, crash, is_own_choice: signal == SIGABRT }))
}

impl Crashed {
    /// As lines, and as JSON.
    pub fn explain(&self, session: &mut Session) -> Result<(Vec<String>, Value)> {
        let (trace, crash) = (session.trace(), self.crash.as_ref());
        let at = crash.map_or(trace.catalog().end, |crash| crash.at);
        let address =
            crash.map(|it| it.signal).filter(|it| it.code > 0 && [SIGSEGV, SIGBUS].contains(&it.number));
        let (address, name) = (address.map(|signal| signal.address), signal_name(self.signal));
        let last = at.launch.checked_sub(1);
        let is_handled = crash.is_some_and(|crash| crash.signal.is_handled);
        let may_have_recovered = is_handled && matches!(trace.catalog().ending, Some(Ending::Exited(_)));
        let mut lines = vec![format!(
            "The program {} {name}{}, {}.",
            if may_have_recovered { "was stopped on the host by" } else { "crashed on the host with" },
            address.map_or(String::new(), |address| format!(" at address {address:#x}")),
            after(session, at)
        )];
        let allocations = address.and_then(|_| Allocations::before(trace, at).ok());
        if let Some((address, allocation)) =
            address.and_then(|it| Some((it, allocations.as_ref()?.live_at(it)?)))
        {
            lines.push(format!("The address is {}.", against(address, allocation)));
        }
        if is_handled {
            lines.push(format!("Its own handler ran, and it {}.", ending(trace.catalog().ending.as_ref())));
        }
        if may_have_recovered {
            lines.push("The trace does not tell whether the handler ended it, or let it go on.".into());
        }
        let (frames, stack) = sites::crash_stack(crash.map_or(&[], |crash| &crash.stack));
        for (number, frame) in frames.iter().enumerate().take(FRAMES_SHOWN) {
            lines.push(format!("#{number:<2} {} at {}", frame.function, frame.place));
            let line = frame.line.clone().map(|(path, number)| rewarp_origin::SourceLine { path, number });
            lines.extend(
                line.and_then(|line| crate::output::origins::source_text(trace, &line))
                    .map(|it| format!("      {it}")),
            );
        }
        match frames.len() {
            0 => lines.push("The trace does not have its stack.".into()),
            1..=FRAMES_SHOWN => {}
            all => lines.push(format!("    … {} …", count((all - FRAMES_SHOWN) as u64, "more frame"))),
        }
        if trace.host_checkpoints().contains(&at) {
            lines.push("`rewarp core` writes a core with its variables.".into());
        }
        let (all, mut returned) = (returned::before(trace, at)?, Vec::new());
        if all.is_empty() {
            lines.push("The trace has no copy back from the device before that.".into());
        }
        for (index, copy) in all.iter().enumerate().filter(|(_, copy)| !copy.values.is_empty()) {
            let heading =
                if index == 0 { "The last data that came back from the device" } else { "Just before that" };
            lines.push(String::new());
            returned.push(follow(session, copy, heading, &mut lines)?);
        }
        let json = json!({
            "signal": name, "address": address.map(hex), "thread": crash.map(|crash| crash.thread),
            "after_launch": last, "stack": stack, "returned": returned,
        });
        Ok((lines, json))
    }
}

fn after(session: &Session, at: Position) -> String {
    let Some(launch) = at.launch.checked_sub(1) else { return "before any launch".into() };
    format!(
        "after launch {launch}{}",
        session.label(launch).map_or(String::new(), |label| format!(" {label}"))
    )
}

fn follow(session: &mut Session, copy: &Returned, heading: &str, lines: &mut Vec<String>) -> Result<Value> {
    let Returned { at, from, ref values, odd } = *copy;
    let (index, when) = (odd.unwrap_or(0), after(session, at));
    lines.push(format!("{heading}: {} from {:#x}, {when}.", size(from.size()), from.start));
    let first = index - index % VALUES_SHOWN;
    let shown: Vec<_> = values[first..].iter().take(VALUES_SHOWN).map(ToString::to_string).collect();
    let kind = if matches!(values[0].ty, Type::Float(_)) { "floats" } else { "integers" };
    let (kind, more) = (
        format!("{}-bit {kind}", 8 * values[0].size),
        if first + shown.len() < values.len() { " …" } else { "" },
    );
    lines.push(format!("It looks like {kind}; from element {first}: {}{more}", shown.join(" ")));
    lines.extend(odd.map(|index| format!("Element {index}, {}, is unlike the others.", values[index])));
    let mut json = json!({
        "address": hex(from.start), "bytes": from.size(), "after_launch": at.launch.checked_sub(1), "looks_like": kind,
        "first_shown": first, "values": shown, "element": index, "stands_out": odd.is_some(),
    });
    // The stack and the data are worth having where the launch cannot be replayed.
    match Tracer::new(session).origin_of_memory(at, copy.address_of(index), values[index]) {
        Ok(chain) => {
            let (trace, writer) = (session.trace(), chain.links.iter().find_map(Link::place));
            lines.extend(writer.map(|place| format!("Element {index} was written by {}", place_text(place))));
            lines.extend([String::new(), "Where it came from:".into()]);
            lines.extend(chain_lines(trace, &chain));
            json["writer"] = writer.map(|place| place_json(trace, place)).into();
            json["origin"] = chain_json(trace, &chain);
        }
        Err(error) => {
            lines.push(format!("What wrote it cannot be found: {error}."));
            json["error"] = error.to_string().into();
        }
    }
    Ok(json)
}
