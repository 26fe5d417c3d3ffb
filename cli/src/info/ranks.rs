//! `rewarp info FOLDER`: the traces of one job, side by side.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use rewarp_driver::Status;
use rewarp_replayer::describe_code;
use rewarp_trace::{Catalog, Ending, Trace};
use serde_json::{Value, json};

use crate::text::{self, count, plain};
use crate::{Result, info};

struct Member {
    name: String,
    rank: Option<u32>,
    /// A trace that does not open must not hide the others.
    trace: std::result::Result<Trace, rewarp_trace::Error>,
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
    let mut members: Vec<_> = traces.map(|path| Member::open(path)).collect();
    if members.is_empty() {
        let refusal = rewarp_trace::Error::NotATrace(folder.into());
        return Err(format!("{refusal} (it is a folder with no .rwp file in it)").into());
    }
    members.sort_by(|a, b| (a.rank.is_none(), a.rank, &a.name).cmp(&(b.rank.is_none(), b.rank, &b.name)));
    let failures: Vec<_> =
        members.iter().filter_map(|it| Some((it, failure(it.trace.as_ref().ok()?.catalog())?))).collect();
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
    fn open(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let rank = name.rsplit('.').find_map(|part| part.strip_prefix("rank")?.parse().ok());
        Member { name, rank, trace: Trace::open(path) }
    }

    fn title(&self) -> String {
        self.rank.map_or(self.name.clone(), |rank| format!("rank {rank} ({})", self.name))
    }

    fn text(&self) -> String {
        let catalog = match &self.trace {
            Ok(trace) => trace.catalog(),
            Err(error) => return format!("{}: {error}", self.title()),
        };
        let outcome = failure(catalog).map_or_else(|| text::ending(catalog.ending.as_ref()), |it| it.how);
        let gaps = info::gaps(catalog).into_iter().map(|gap| format!("; not recorded: {gap}"));
        format!(
            "{}: {}; it {outcome}{}",
            self.title(),
            count(catalog.end.launch, "launch"),
            gaps.collect::<String>()
        )
    }

    fn json(&self) -> Value {
        let mut json = match &self.trace {
            Ok(trace) => info::as_json(trace),
            Err(error) => json!({ "error": error.to_string() }),
        };
        json["file"] = self.name.as_str().into();
        json["rank"] = self.rank.into();
        json["failure"] =
            self.trace.as_ref().ok().and_then(|it| failure(it.catalog())).map(|it| it.how).into();
        json
    }
}
