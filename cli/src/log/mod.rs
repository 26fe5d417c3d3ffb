//! `rewarp log`

pub(crate) mod timeline;

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use rewarp_analysis::names::Choice;
use rewarp_image::debug::{full_name, short_name};
use rewarp_replayer::{Labels, describe_code};
use rewarp_trace::api_log::CallSites;
use rewarp_trace::conditional::Step;
use rewarp_trace::{Event, Launch, Order, Origin, Rect, Span, StreamId};
use serde_json::{Value, json};

use crate::Result;
use crate::host::printed::Printed;
use crate::output::origins::{hex, index_json};
use crate::output::sites::{self, Follower};
use crate::output::text::{plain, size, tell};
use crate::session::open_trace;

enum Entry<'a> {
    Launch {
        number: u64,
        name: &'a str,
        nth: u64,
        symbol: &'a str,
        launch: &'a Launch,
        is_exchange: bool,
        tainted_by: Option<&'a str>,
    },
    /// An end with no place is ordinary host memory.
    Copy {
        to: Option<Rect>,
        from: Option<Rect>,
        bytes: u64,
        stream: StreamId,
    },
    Memset {
        to: Rect,
        value: u32,
        stream: StreamId,
    },
    Allocation(Span),
    Free(u64),
    /// For a stream, a CUDA event or the device.
    Wait(Order),
    Error {
        call: &'a str,
        code: u32,
    },
    Unsupported {
        call: &'a str,
    },
    /// With the names of its bodies' kernels.
    Conditional {
        kernels: Vec<String>,
        stream: StreamId,
    },
}

pub fn run(path: &Path, kernel: Option<&str>, only: Option<&str>, all: bool, json: bool) -> Result {
    let (mut unmatched, only) = (only, only.map(Choice::parse));
    let trace = open_trace(path)?;
    let kernels = &trace.catalog().kernels;
    let is_wanted =
        |symbol: &str| kernel.is_none_or(|text| symbol.contains(text) || full_name(symbol).contains(text));
    let wanted: Vec<_> = kernels.iter().map(|kernel| is_wanted(&kernel.name)).collect();
    let (mut out, mut labels) = (BufWriter::new(io::stdout().lock()), Labels::new(&trace));
    // In JSON an entry waits for what is printed after it. So the array has only the kinds that it always had.
    let (mut printed, mut waiting) = (Printed::default(), None::<Value>);
    let mut caller = Follower::new(&trace)?;
    let mut calls = CallSites::default();
    // A few call sites make nearly all the entries, so each is put into words once.
    let (mut places, mut fields) = (HashMap::new(), HashMap::new());
    let (taint, mut next_is_exchange) = (crate::info::taint(trace.catalog()), false);
    for item in trace.lean_events(0) {
        let (at, event) = item?;
        let call = calls.follow(&event);
        let entry = match event {
            Event::Launch(ref launch) => {
                let (index, (name, nth)) = (launch.kernel.0 as usize, labels.next(launch.kernel));
                let is_exchange = std::mem::take(&mut next_is_exchange);
                let tainted_by = taint.filter(|(_, first)| *first <= at.launch).map(|(call, _)| call);
                let mut is_chosen = |only: &Choice| {
                    only.has_step(&caller.context)
                        && (only.name.as_deref() == Some(name)
                            || only.has_name(&caller.names(launch.kernel), &caller.context))
                };
                if !wanted[index] || only.as_ref().is_some_and(|it| !is_chosen(it)) {
                    continue;
                }
                Entry::Launch {
                    number: at.launch,
                    name,
                    nth,
                    symbol: &kernels[index].name,
                    launch,
                    is_exchange,
                    tainted_by,
                }
            }
            Event::Caller(event) => {
                caller.note(event);
                continue;
            }
            Event::Exchange => {
                next_is_exchange = true;
                continue;
            }
            _ if kernel.is_some() => continue,
            _ if only.as_ref().is_some_and(|it| it.name.is_some() || !it.has_step(&caller.context)) => {
                continue;
            }
            Event::Write { to, origin: Origin::Copy(stream), .. } => {
                Entry::Copy { to: Some(to), from: None, bytes: to.size(), stream }
            }
            Event::Read { from, stream: Some(stream), .. } => {
                Entry::Copy { to: None, from: Some(from), bytes: from.size(), stream }
            }
            Event::Copy { to, from, stream } => {
                Entry::Copy { to: Some(to), from: Some(from), bytes: to.size(), stream }
            }
            Event::Fill { to, value, stream, .. } => Entry::Memset { to, value, stream },
            Event::Conditional { ref steps, stream } => {
                let launches =
                    steps.iter().filter_map(|it| if let Step::Launch(it) = it { Some(it) } else { None });
                let known = launches.filter_map(|launch| kernels.get(launch.kernel.0 as usize));
                Entry::Conditional { kernels: known.map(|kernel| short_name(&kernel.name)).collect(), stream }
            }
            Event::Host(event) => {
                printed.note(event);
                continue;
            }
            Event::Allocate { span, .. } if all => Entry::Allocation(span),
            Event::Free { address } if all => Entry::Free(address),
            Event::Order(order) if all && event.can_have_call_site() => Entry::Wait(order),
            Event::Error { ref call, code } => Entry::Error { call, code },
            Event::Unsupported { ref call } => Entry::Unsupported { call },
            _ => continue,
        };
        unmatched = None;
        if !json {
            write_lines(&mut out, &mut printed)?;
            let called = places.entry(call).or_insert_with(|| sites::called(trace.catalog(), call));
            let called = called.as_ref().map_or(String::new(), |it| format!(", {it}"));
            writeln!(out, "{}", plain(&(entry.text(&mut caller) + &called)))?;
            continue;
        }
        let mut next = entry.json(&mut caller);
        for (name, value) in fields.entry(call).or_insert_with(|| sites::call_fields(trace.catalog(), call)) {
            next[*name] = value.clone();
        }
        waiting = Some(match waiting {
            Some(earlier) => writeln!(out, "{},", with(earlier, "output", &mut printed)).map(|()| next)?,
            None => writeln!(out, "[").map(|()| with(next, "earlier_output", &mut printed))?,
        });
    }
    match waiting {
        Some(mut last) => {
            if crate::output::incomplete::sentence(&trace).is_some() {
                last = crate::output::incomplete::marked(last, &trace);
            }
            writeln!(out, "{}\n]", with(last, "output", &mut printed))?
        }
        None if json => writeln!(out, "[]")?,
        None => write_lines(&mut out, &mut printed)?,
    }
    out.flush()?;
    unmatched.inspect(|choice| tell(&format!("no launch is `{choice}`")));
    Ok(ExitCode::SUCCESS)
}

fn write_lines(out: &mut impl Write, printed: &mut Printed) -> io::Result<()> {
    printed.take_lines().iter().try_for_each(|line| writeln!(out, "{}", plain(line)))
}

fn with(mut entry: Value, field: &str, printed: &mut Printed) -> Value {
    if !printed.is_empty() {
        entry[field] = printed.take_json();
    }
    entry
}

fn address(place: Rect) -> String {
    format!("{:#x}", place.start)
}

fn awaited(order: Order) -> String {
    match order {
        Order::StreamFinished(stream) => format!("stream {}", stream.0),
        Order::CudaEventFinished(event) => format!("event {}", event.0),
        _ => "the device".into(),
    }
}

impl Entry<'_> {
    fn text(&self, caller: &mut Follower) -> String {
        let end = |place: Option<Rect>| place.map_or("host".into(), address);
        match *self {
            Entry::Launch {
                number,
                name,
                nth,
                launch: Launch { kernel, grid, block, shared_bytes, stream, .. },
                is_exchange,
                tainted_by,
                ..
            } => {
                let shared =
                    if *shared_bytes == 0 { String::new() } else { format!(" shared {shared_bytes}") };
                format!("launch {number} {name}#{nth} grid {grid} block {block}{shared} stream {}", stream.0)
                    + &caller.text(*kernel)
                    + if is_exchange { " [may wait for a peer]" } else { "" }
                    + &tainted_by.map_or(String::new(), |call| format!(" [tainted by {call}]"))
            }
            Entry::Copy { to, from, bytes, stream } => {
                format!("copy {} from {} to {} stream {}", size(bytes), end(from), end(to), stream.0)
            }
            Entry::Memset { to, value, stream } => {
                format!("memset {} at {} to {value:#x} stream {}", size(to.size()), address(to), stream.0)
            }
            Entry::Allocation(span) => format!("allocation of {} at {:#x}", size(span.len), span.start),
            Entry::Free(address) => format!("free of {address:#x}"),
            Entry::Wait(order) => format!("wait for {}", awaited(order)),
            Entry::Error { call, code } => format!("error from {call}: {}", describe_code(code)),
            Entry::Conditional { ref kernels, stream } => {
                format!("conditional node stream {} kernels: {}", stream.0, kernels.join(", "))
            }
            Entry::Unsupported { call } => format!("not recorded: {call}"),
        }
    }

    fn json(&self, caller: &mut Follower) -> Value {
        match *self {
            Entry::Launch { number, name, nth, symbol, launch, is_exchange, tainted_by } => {
                let mut json = json!({
                    "kind": "launch", "launch": number, "kernel": name, "nth": nth, "symbol": symbol,
                    "grid": index_json(launch.grid), "block": index_json(launch.block),
                    "shared_bytes": launch.shared_bytes, "stream": launch.stream.0,
                    "exchange": is_exchange, "tainted_by": tainted_by,
                });
                caller.add_to(&mut json, launch);
                json
            }
            Entry::Copy { to, from, bytes, stream } => {
                json!({ "kind": "copy", "from": from.map(address), "to": to.map(address), "bytes": bytes, "stream": stream.0 })
            }
            Entry::Memset { to, value, stream } => {
                json!({ "kind": "memset", "to": address(to), "value": value, "bytes": to.size(), "stream": stream.0 })
            }
            Entry::Allocation(span) => {
                json!({ "kind": "allocation", "address": hex(span.start), "bytes": span.len })
            }
            Entry::Free(address) => json!({ "kind": "free", "address": hex(address) }),
            Entry::Wait(order) => json!({ "kind": "wait", "for": awaited(order) }),
            Entry::Error { call, code } => {
                json!({ "kind": "error", "call": call, "code": code, "message": describe_code(code) })
            }
            Entry::Conditional { ref kernels, stream } => {
                json!({ "kind": "conditional", "kernels": kernels, "stream": stream.0 })
            }
            Entry::Unsupported { call } => json!({ "kind": "unsupported", "call": call }),
        }
    }
}
