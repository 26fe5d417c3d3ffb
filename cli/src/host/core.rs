//! `rewarp core`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use rewarp_analysis::{Error, core};
use rewarp_replayer::{DeviceKind, LaunchSpec, Options, Session};
use rewarp_trace::host::{Checkpoint, Occasion};
use rewarp_trace::{Position, Trace};
use serde_json::json;

use crate::Result;
use crate::output::destination::{Destination, Kind};
use crate::output::incomplete::print_json;
use crate::output::text::{count, plain, print, signal_name, size, tell};

#[derive(clap::Args)]
pub struct Arguments {
    trace: PathBuf,
    /// Take the last checkpoint at or before this launch [default: the last of all]
    #[arg(long, value_name = "L")]
    launch: Option<LaunchSpec>,
    /// The core file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    #[arg(long)]
    json: bool,
}

/// The launch that it was about to make, or else the last that it had made.
fn launch_of(at: Position, checkpoint: &Checkpoint) -> u64 {
    at.launch.saturating_sub((checkpoint.occasion != Occasion::Launch).into())
}

/// The last checkpoint that is from no later than launch `latest`, and that `is_wanted`.
fn last(
    trace: &Trace,
    latest: u64,
    is_wanted: impl Fn(Occasion) -> bool,
) -> Result<Option<(Position, Checkpoint)>> {
    let mut all: Vec<_> = trace.host_checkpoints().into_iter().zip(0..).collect();
    all.sort_unstable();
    for (at, index) in all.into_iter().rev().filter(|(at, _)| at.launch <= latest.saturating_add(1)) {
        let checkpoint = trace.host_checkpoint(index)?;
        if launch_of(at, &checkpoint) <= latest && is_wanted(checkpoint.occasion) {
            return Ok(Some((at, checkpoint)));
        }
    }
    Ok(None)
}

fn choose(session: &mut Session, launch: Option<LaunchSpec>) -> Result<(Position, Checkpoint)> {
    let missed = session.trace().host_news()?.0;
    let Some(first) = session.trace().host_checkpoints().into_iter().min() else {
        let usual =
            "it was recorded with --no-host-memory or by an earlier rewarp, or packed or saved without it";
        let path = session.trace().path().display();
        return Err(
            format!("{path} has no checkpoint of the host: {}", missed.as_deref().unwrap_or(usual)).into()
        );
    };
    missed.inspect(|why| tell(&format!("some checkpoints of the host were not taken: {why}")));
    if launch == Some(LaunchSpec::Fault) {
        let found = last(session.trace(), u64::MAX, |occasion| occasion == Occasion::Fault)?;
        return found
            .ok_or("no checkpoint of the host is from a kernel's fault; give a launch's number".into());
    }
    let latest = launch.map_or(Ok(u64::MAX), |launch| session.resolve(&launch))?;
    let none =
        || format!("no checkpoint of the host is that early; the first is before launch {}", first.launch);
    Ok(last(session.trace(), latest, |_| true)?.ok_or_else(none)?)
}

pub fn run(Arguments { trace, launch, output, json }: Arguments) -> Result {
    // It only names launches, and runs none.
    let options =
        Options { device: Some(DeviceKind::Cpu), timeout: Duration::ZERO, notify: Box::new(|_| ()) };
    let mut session = Session::open(&trace, options)?;
    crate::output::incomplete::warn(session.trace());
    let (at, checkpoint) = choose(&mut session, launch)?;
    let trace = session.trace();
    let destination = Destination::new(&output, Kind::Core, trace.path())?;
    let command = trace.catalog().program.as_ref().map_or(String::new(), |it| it.command.join(" "));
    let written = core::write(trace, &checkpoint, &plain(&command), destination.create()?.get_ref());
    written.map_err(|error| match error {
        Error::Write(cause) => destination.failed(cause),
        other => other.into(),
    })?;
    destination.finish()?;

    let number = launch_of(at, &checkpoint);
    let has_launch = at.launch > 0 || checkpoint.occasion == Occasion::Launch;
    let label = session.label(number).ok().filter(|_| has_launch);
    let name =
        format!("launch {number}{}", label.as_ref().map_or(String::new(), |label| format!(" {label}")));
    let after = if has_launch { format!("after {name}") } else { "before any launch".into() };
    let (occasion, when) = match checkpoint.occasion {
        Occasion::Launch => ("launch", format!("as it was about to make {name}")),
        Occasion::Request => ("snapshot", format!("at a snapshot, {after}")),
        Occasion::Fault => ("fault", format!("as it learnt of a kernel's fault, {after}")),
        Occasion::Signal(signal) => ("signal", format!("at {}, {after}", signal_name(signal.number))),
    };
    let program = core::program(&checkpoint).map(String::from_utf8_lossy);
    let (path, bytes) = (output.to_string_lossy(), checkpoint.pieces.iter().map(|(span, _)| span.len).sum());
    if json {
        let signal = if let Occasion::Signal(it) = checkpoint.occasion { Some(it.number) } else { None };
        let report = json!({
            "core": path, "program": program, "launch": has_launch.then_some(number), "label": label,
            "launches_made": at.launch, "occasion": occasion, "signal": signal.map(signal_name),
            "threads": checkpoint.threads.len(), "memory_bytes": bytes, "notes": checkpoint.notes,
        });
        print_json(report, session.trace())?;
        return Ok(ExitCode::SUCCESS);
    }
    let threads = count(checkpoint.threads.len() as u64, "thread");
    let mut lines = vec![format!("{path} has the program {when}: {threads} and {} of memory.", size(bytes))];
    lines.extend(checkpoint.notes.iter().map(|note| format!("note: {note}")));
    lines.extend(program.map(|program| format!("Open it in gdb together with {program}")));
    print(&lines)?;
    Ok(ExitCode::SUCCESS)
}
