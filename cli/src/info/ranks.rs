//! `rewarp info FOLDER`: the traces of one job, side by side.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rewarp_driver::Status;
use rewarp_recorder::was_moved_aside;
use rewarp_replayer::describe_code;
use rewarp_trace::{Catalog, Ending, Trace};
use serde_json::{Value, json};

use super::latest_job::{Lifetime, left_over};
use crate::output::text::{self, count, plain};
use crate::{Result, info};

/// What is shown of one trace. The file is not kept open, since a job may have more ranks than a process has descriptors.
struct Member {
    name: String,
    rank: Option<u32>,
    outcome: String,
    /// Null unless it was asked for.
    json: Value,
    failure: Option<Failure>,
    lifetime: Option<Lifetime>,
    is_left_over: bool,
}

struct Failure {
    /// In microseconds since 1970, by the clock of the machine that it ran on.
    time: Option<u64>,
    how: String,
}

pub fn run(folder: &Path, json: bool) -> Result {
    let listed = folder.read_dir().and_then(|entries| entries.map(|it| Ok(it?.path())).collect());
    let paths: Vec<PathBuf> = listed.map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    let traces = paths.iter().filter(|path| path.extension().is_some_and(|it| it == "rwp"));
    let mut members: Vec<_> = traces.map(|path| Member::open(path, json)).collect();
    if members.is_empty() {
        let refusal = rewarp_trace::Error::NotATrace(folder.into());
        return Err(format!("{refusal} (it is a folder with no .rwp file in it)").into());
    }
    members.sort_by(|a, b| (a.rank.is_none(), a.rank, &a.name).cmp(&(b.rank.is_none(), b.rank, &b.name)));
    let lifetimes: Vec<_> =
        members.iter().map(|it| it.lifetime.as_ref().filter(|_| !it.is_left_over)).collect();
    left_over(&lifetimes).into_iter().zip(&mut members).for_each(|(it, member)| member.is_left_over |= it);
    let latest_job = members.iter().filter(|it| !it.is_left_over);
    let failures: Vec<_> = latest_job.filter_map(|it| Some((it, it.failure.as_ref()?))).collect();
    // With no times there is no order to tell.
    let is_ordered = failures.len() == 1 || failures.iter().all(|(_, failure)| failure.time.is_some());
    let first = failures.iter().min_by_key(|(_, failure)| failure.time).filter(|_| is_ordered);

    let mut out = io::stdout().lock();
    if json {
        let first = first.map(|(member, failure)| {
            json!({ "file": member.name, "rank": member.rank, "failure": failure.how, "time_us": failure.time })
        });
        let traces: Value = members.iter().map(Member::json).collect();
        writeln!(out, "{:#}", json!({ "traces": traces, "failed_first": first }))?;
        return Ok(ExitCode::SUCCESS);
    }
    members.iter().try_for_each(|member| writeln!(out, "{}", plain(&member.text())))?;
    let verdict = match first {
        Some((member, failure)) => format!("{} failed first: it {}", member.title(), failure.how),
        None if failures.is_empty() && members.iter().any(|it| it.is_left_over) => {
            "none of the latest job is known to have failed".into()
        }
        None if failures.is_empty() => "none is known to have failed".into(),
        None => "these traces have no times, so which failed first is not known".into(),
    };
    writeln!(out, "{}", plain(&verdict))?;
    Ok(ExitCode::SUCCESS)
}

fn failure(catalog: &Catalog) -> Option<Failure> {
    let faults = catalog.errors.iter().filter(|((_, code), _)| Status(*code).is_fault());
    if let Some((key, seen)) = faults.min_by_key(|(_, seen)| seen.first) {
        let how = format!("met {} after {}", describe_code(key.1), count(seen.first.launch, "launch"));
        return Some(Failure { time: catalog.error_times.get(key).copied(), how });
    }
    let how = match catalog.ending.as_ref()? {
        Ending::Exited(0) | Ending::Abandoned(_) => return None,
        // Only format 1 lacks the clock, and its recorder never learned such a process's status.
        Ending::Gone => catalog.clock.map(|_| "ended without calling exit".into())?,
        ending => text::ending(Some(ending)),
    };
    Some(Failure { time: catalog.clock, how })
}

impl Member {
    /// A trace that does not open must not hide the others.
    fn open(path: &Path, wants_json: bool) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let rank = name.rsplit('.').find_map(|part| part.strip_prefix("rank")?.parse().ok());
        let trace = Trace::open(path);
        let failure = trace.as_ref().ok().and_then(|it| failure(it.catalog()));
        let (outcome, json) = match &trace {
            Ok(trace) => (
                outcome(trace.catalog(), failure.as_ref()),
                if wants_json { info::as_json(trace) } else { Value::Null },
            ),
            Err(error) => (error.to_string(), json!({ "error": error.to_string() })),
        };
        let (lifetime, is_left_over) = (trace.ok().as_ref().and_then(Lifetime::of), was_moved_aside(path));
        Member { name, rank, outcome, json, failure, lifetime, is_left_over }
    }

    fn title(&self) -> String {
        self.rank.map_or(self.name.clone(), |rank| format!("rank {rank} ({})", self.name))
    }

    fn text(&self) -> String {
        let age = if self.is_left_over { ", left over from an earlier job" } else { "" };
        format!("{}{age}: {}", self.title(), self.outcome)
    }

    fn json(&self) -> Value {
        let mut json = self.json.clone();
        json["file"] = self.name.as_str().into();
        json["rank"] = self.rank.into();
        json["failure"] = self.failure.as_ref().map(|it| it.how.as_str()).into();
        json["left_over"] = self.is_left_over.into();
        json
    }
}

fn outcome(catalog: &Catalog, failure: Option<&Failure>) -> String {
    let how = failure.map_or_else(|| text::ending(catalog.ending.as_ref()), |it| it.how.clone());
    let gaps: String = info::gaps(catalog).into_iter().map(|gap| format!("; not recorded: {gap}")).collect();
    format!("{}; it {how}{gaps}", count(catalog.end.launch, "launch"))
}
