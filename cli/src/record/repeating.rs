//! `rewarp record --until-failure`

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitCode;
use std::time::SystemTime;

use rewarp_recorder::{Successor, check_trace_path, place_trace};
use rewarp_replayer::{describe_code, recorded_fault};
use rewarp_trace::{Ending, Trace, link_new};
use tempfile::TempDir;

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

/// `run.rwp` and `run.rank1.rwp` give `run.passed.rwp` and `run.passed.rank1.rwp`.
fn passed_name(output: &Path, name: &OsStr) -> OsString {
    let stem = output.file_stem().unwrap_or_default().as_bytes();
    let rest = name.as_bytes().strip_prefix(stem).unwrap_or(name.as_bytes());
    OsString::from_vec([stem, b".passed", rest].concat())
}

/// Moves a run's traces out of its folder, and beside `output`.
fn keep(
    (mut run, folder): (Run, TempDir),
    output: &Path,
    began: SystemTime,
    name: impl Fn(&OsStr) -> OsString,
) -> Result<Run> {
    for path in &mut run.outcome.traces {
        let kept = output.with_file_name(name(path.file_name().unwrap_or_default()));
        if let Err(error) = place_trace(|kept| link_new(path, kept), &kept, Successor::Recording(began), tell)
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
    Ok(run)
}

/// Each run is recorded in a folder of its own beside `output`, so one that passes replaces nothing. The folder is
/// not hidden: if rewarp is killed, it has the trace of the last run.
pub fn run(recorder: &Recorder, output: &Path, runs: u64, keeps_passing: bool) -> Result {
    let cannot_write = |cause: &dyn std::fmt::Display| {
        format!("cannot write {}: {cause}; choose another place with -o", output.display())
    };
    check_trace_path(output).map_err(|it| cannot_write(&it))?;
    let (name, began) =
        (output.file_name().ok_or_else(|| cannot_write(&"it is a directory"))?, SystemTime::now());
    let parent = std::path::absolute(output)?.with_file_name("");
    let (mut failed, mut passed) = (None, None);
    for number in 1..=runs {
        let folder = tempfile::Builder::new()
            .prefix(&format!("rewarp-run-{number}-"))
            .tempdir_in(&parent)
            .map_err(|it| cannot_write(&it))?;
        let run = recorder.record(&folder.path().join(name), number - 1)?;
        let (failure, is_interrupted) = (failure_of(&run), rewarp_recorder::was_interrupted());
        match failure {
            _ if is_interrupted && failed.is_some() => break,
            None if is_interrupted => {
                tell(&format!("interrupted after {} with no failure", count(number, "run")));
                return Ok(ExitCode::from(130));
            }
            None if run.outcome.traces.is_empty() && number == 1 => recorder.report(&run),
            None => passed = keeps_passing.then_some((run, folder)),
            Some(_) if failed.is_some() => {}
            Some(how) => {
                // It may be a hang that the user has ended, so its trace is kept.
                let how = if is_interrupted { "was interrupted".into() } else { format!("failed: {how}") };
                tell(&format!("run {number} of {runs} {how}"));
                recorder.report(failed.insert(keep((run, folder), output, began, OsStr::to_owned)?));
            }
        }
        if failed.is_some() && (is_interrupted || !keeps_passing || passed.is_some()) {
            break;
        }
    }
    let Some(failed) = failed else {
        tell(&format!("no failure in {}, so no trace is kept", count(runs, "run")));
        return Ok(ExitCode::SUCCESS);
    };
    let passed = passed.map(|it| keep(it, output, began, |name| passed_name(output, name))).transpose()?;
    match passed.as_ref().and_then(|it| it.outcome.traces.first().zip(failed.outcome.traces.first())) {
        Some((passed, failed)) => {
            tell(&format!(
                "a run that passed is kept too; `rewarp diff {} {}` compares them",
                passed.display(),
                failed.display()
            ));
        }
        None if keeps_passing => tell("no run has passed, so there is none to compare with"),
        None => {}
    }
    Ok(if failed.outcome.status.success() { ExitCode::from(EXIT_FINDING) } else { failed.exit() })
}
