//! `rewarp snapshot`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::ProgressBar;
use rewarp_recorder::{Snapshot, recorded_processes};
use serde_json::{Value, json};

use crate::Result;
use crate::output::destination::{TraceDestination, is_same_file};
use crate::output::text::{Results, count, plain, tell};
use crate::session::bar_style;

#[derive(clap::Args)]
pub struct Arguments {
    /// The recorded program, or a process above it such as `rewarp record`
    pid: u32,
    /// The trace to write [default: the recording's name, with .snapshot-LAUNCHES.rwp]
    #[arg(short, long, value_name = "TRACE")]
    output: Option<PathBuf>,
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { pid, output, json }: Arguments) -> Result {
    let processes = recorded_processes(pid)?;
    if processes.is_empty() {
        let advice = "it must run under `rewarp record`, and have begun to use the GPU";
        return Err(format!("neither process {pid} nor one below it is being recorded; {advice}").into());
    }
    let spinner = ProgressBar::new_spinner().with_message("waiting for a checkpoint");
    spinner.enable_steady_tick(Duration::from_millis(100));
    // All are asked at once, so that the ranks of a job are caught at about the same time.
    let snapshots: Vec<_> = std::thread::scope(|scope| {
        let asking: Vec<_> = processes.iter().map(|&pid| scope.spawn(move || Snapshot::take(pid))).collect();
        asking.into_iter().filter_map(|thread| thread.join().ok()).collect()
    });
    spinner.finish_and_clear();

    let mut reports = Vec::new();
    for (&pid, snapshot) in processes.iter().zip(snapshots) {
        let snapshot = snapshot?;
        let launches = snapshot.end().launch;
        let path = match &output {
            Some(path) if processes.len() == 1 => path.clone(),
            Some(path) => path.with_extension(format!("{pid}.rwp")),
            None => snapshot.trace.path().with_extension(format!("snapshot-{launches}.rwp")),
        };
        if is_same_file(&path, snapshot.trace.path()) {
            return Err(format!("cannot write {}: it is the running recording", path.display()).into());
        }
        let destination = TraceDestination::new(&path)?;
        let bar = ProgressBar::new(snapshot.trace.intact_len())
            .with_style(bar_style("{bytes}/{total_bytes} {wide_bar} {eta}"));
        let draft = snapshot.save(&path, |bytes| bar.set_position(bytes))?;
        bar.finish_and_clear();
        destination.finish(draft)?;
        let ending = match snapshot.checkpoint {
            Some(_) => "which end in a checkpoint",
            None => "with no new checkpoint: its GPU work did not finish in time, or it has ended",
        };
        tell(&format!("process {pid} has made {}, {ending}", count(launches, "launch")));
        let path = path.to_string_lossy();
        if !json {
            writeln!(Results, "{}", plain(&path))?;
        }
        reports.push(json!({ "pid": pid, "trace": path, "launches": launches, "checkpoint": snapshot.checkpoint.is_some() }));
    }
    if json {
        writeln!(Results, "{:#}", Value::from(reports))?;
    }
    Ok(ExitCode::SUCCESS)
}
