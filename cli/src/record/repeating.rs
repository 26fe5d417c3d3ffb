//! `rewarp record --until-failure`

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use rewarp_recorder::{Successor, check_trace_path, place_trace};
use rewarp_replayer::{describe_code, recorded_fault};
use rewarp_trace::{Ending, Trace, link_new};

use super::{Recorder, Run};
use crate::output::text::{self, count, tell};
use crate::{EXIT_FINDING, Result};

/// How a run failed, if it did. A program may ignore a fault, so the traces are asked too.
fn failure_of(run: &Run) -> Option<String> {
    let status = run.outcome.status;
    let ending = status.code().map_or(Ending::Signalled(status.signal().unwrap_or(0)), Ending::Exited);
    let mut faults =
        run.outcome.traces.iter().filter_map(|path| recorded_fault(Trace::open(path).ok()?.catalog()));
    match (run.has_timed_out, faults.next()) {
        (true, _) => Some("it timed out".into()),
        (_, Some((code, _))) => Some(format!("a kernel failed with {}", describe_code(code))),
        _ => (!status.success()).then(|| format!("it {}", text::ending(Some(&ending)))),
    }
}

/// Each run is recorded in a folder of its own beside `output`, so one that passes replaces nothing. The folder is
/// not hidden: if rewarp is killed, it has the trace of the last run.
pub fn run(recorder: &Recorder, output: &Path, runs: u64) -> Result {
    let cannot_write = |cause: &dyn std::fmt::Display| {
        format!("cannot write {}: {cause}; choose another place with -o", output.display())
    };
    check_trace_path(output).map_err(|it| cannot_write(&it))?;
    let (name, began) =
        (output.file_name().ok_or_else(|| cannot_write(&"it is a directory"))?, SystemTime::now());
    let parent = std::path::absolute(output)?.with_file_name("");
    for number in 1..=runs {
        let folder = tempfile::Builder::new()
            .prefix(&format!("rewarp-run-{number}-"))
            .tempdir_in(&parent)
            .map_err(|it| cannot_write(&it))?;
        let mut run = recorder.record(&folder.path().join(name), number - 1)?;
        let (failure, is_interrupted) = (failure_of(&run), rewarp_recorder::was_interrupted());
        match &failure {
            None if is_interrupted => {
                tell(&format!("interrupted after {} with no failure", count(number, "run")));
                return Ok(ExitCode::from(130));
            }
            None if run.outcome.traces.is_empty() && number == 1 => recorder.report(&run),
            None => {}
            // It may be a hang that the user has ended, so its trace is kept.
            Some(_) if is_interrupted => tell(&format!("run {number} of {runs} was interrupted")),
            Some(how) => tell(&format!("run {number} of {runs} failed: {how}")),
        }
        if failure.is_some() {
            for path in &mut run.outcome.traces {
                let kept = output.with_file_name(path.file_name().unwrap_or(name));
                if let Err(error) =
                    place_trace(|kept| link_new(path, kept), &kept, Successor::Recording(began), tell)
                {
                    let place = folder.keep();
                    return Err(format!(
                        "cannot write {}: {error}; the run is in {}",
                        kept.display(),
                        place.display()
                    )
                    .into());
                }
                *path = kept;
            }
            drop(folder);
            recorder.report(&run);
            return Ok(if run.outcome.status.success() { ExitCode::from(EXIT_FINDING) } else { run.exit() });
        }
    }
    tell(&format!("no failure in {}, so no trace is kept", count(runs, "run")));
    Ok(ExitCode::SUCCESS)
}
