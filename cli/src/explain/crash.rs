//! A crash on the host, in words and in JSON.

use rewarp_analysis::explain::{HostCrash, Returned, TracedCopy};
use rewarp_origin::{Link, SourceLine, Type};
use rewarp_trace::{Ending, Position};
use serde_json::{Value, json};

use super::Page;
use crate::output::line::Line;
use crate::output::origins::{against, chain_json, chain_lines, hex, place_json, place_text, source_text};
use crate::output::sites;
use crate::output::text::{count, ending, signal_name, size};

const FRAMES_SHOWN: usize = 32;
const VALUES_SHOWN: usize = 16;

pub(super) fn kind_of(value: rewarp_origin::Value) -> String {
    format!(
        "{}-bit {}",
        8 * value.size,
        if matches!(value.ty, Type::Float(_)) { "floats" } else { "integers" }
    )
}

impl Page<'_> {
    pub(super) fn host_crash(
        &mut self,
        HostCrash { signal, crash, at, address, allocation, copies }: &HostCrash,
    ) {
        let (trace, name) = (self.trace, signal_name(*signal));
        let (crash, end) = (crash.as_ref(), trace.catalog().ending.as_ref());
        let is_handled = crash.is_some_and(|crash| crash.signal.is_handled);
        let may_have_recovered = is_handled && matches!(end, Some(Ending::Exited(_)));
        self.lines.extend((!self.lines.is_empty()).then_some(Line::Gap));
        self.say(format!(
            "The program {} {name}{}, {}.",
            if may_have_recovered { "was stopped on the host by" } else { "crashed on the host with" },
            address.map_or(String::new(), |address| format!(" at address {address:#x}")),
            self.after(*at)
        ));
        if let Some((address, allocation)) = address.zip(allocation.as_ref()) {
            self.say(format!("The address is {}.", against(address, allocation)));
        }
        if is_handled {
            self.say(format!("Its own handler ran, and it {}.", ending(end)));
        }
        if may_have_recovered {
            self.say("The trace does not tell whether the handler ended it, or let it go on.");
        }
        let (frames, stack) = sites::crash_stack(crash.map_or(&[], |crash| &crash.stack));
        for (number, frame) in frames.iter().enumerate().take(FRAMES_SHOWN) {
            self.say(Line::Numbered(number, format!("{} at {}", frame.function, frame.place)));
            let line = frame.line.clone().map(|(path, number)| SourceLine { path, number });
            self.lines.extend(line.and_then(|line| source_text(trace, &line)).map(Line::code));
        }
        match frames.len() {
            0 => self.say("The trace does not have its stack."),
            1..=FRAMES_SHOWN => {}
            all => {
                self.say(Line::detail(format!("… {} …", count((all - FRAMES_SHOWN) as u64, "more frame"))))
            }
        }
        if trace.host_checkpoints().contains(at) {
            self.say("`rewarp core` writes a core with its variables.");
        }
        if copies.is_empty() {
            self.say("The trace has no copy back from the device before that.");
        }
        let headings = ["The last data that came back from the device"]
            .into_iter()
            .chain(std::iter::repeat("Just before that"));
        let returned: Value =
            copies.iter().zip(headings).map(|(copy, heading)| self.copy(copy, heading)).collect();
        self.json["host_crash"] = json!({
            "signal": name, "address": address.map(hex), "thread": crash.map(|crash| crash.thread),
            "after_launch": at.launch.checked_sub(1), "stack": stack, "returned": returned,
        });
    }

    pub(super) fn after(&self, at: Position) -> String {
        let Some(launch) = at.launch.checked_sub(1) else { return "before any launch".into() };
        let label = rewarp_replayer::label(self.trace, launch);
        format!("after launch {launch}{}", label.map_or(String::new(), |label| format!(" {label}")))
    }

    fn copy(&mut self, TracedCopy { copy, origin }: &TracedCopy, heading: &str) -> Value {
        let Returned { at, from, ref values, odd } = *copy;
        let index = odd.unwrap_or(0);
        self.say(Line::Gap);
        self.say(format!("{heading}: {} from {:#x}, {}.", size(from.size()), from.start, self.after(at)));
        let first = index - index % VALUES_SHOWN;
        let shown: Vec<_> = values[first..].iter().take(VALUES_SHOWN).map(ToString::to_string).collect();
        let kind = kind_of(values[0]);
        let more = if first + shown.len() < values.len() { " …" } else { "" };
        self.say(format!("It looks like {kind}; from element {first}: {}{more}", shown.join(" ")));
        if odd.is_some() {
            self.say(format!("Element {index}, {}, is unlike the others.", values[index]));
        }
        let mut json = json!({
            "address": hex(from.start), "bytes": from.size(), "after_launch": at.launch.checked_sub(1), "looks_like": kind,
            "first_shown": first, "values": shown, "element": index, "stands_out": odd.is_some(),
        });
        match origin {
            Ok(chain) => {
                let writer = chain.links.iter().find_map(Link::place);
                self.lines.extend(
                    writer.map(|it| format!("Element {index} was written by {}", place_text(it)).into()),
                );
                self.lines.extend([Line::Gap, Line::Heading("Where it came from:".into())]);
                self.lines.extend(chain_lines(self.trace, chain));
                json["writer"] = writer.map(|place| place_json(self.trace, place)).into();
                json["origin"] = chain_json(self.trace, chain);
            }
            Err(error) => {
                self.say(format!("What wrote it cannot be found: {error}."));
                json["error"] = error.to_string().into();
            }
        }
        json
    }
}
