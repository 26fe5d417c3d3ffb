//! `--image`: rebuilt kernels on recorded inputs, and what they change.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::Path;

use rewarp_analysis::buffers::{Change, changes};
use rewarp_image::debug::short_name;
use rewarp_replayer::{Difference, Finish, LaunchSpec, Session, Tried};
use rewarp_trace::{Scratch, Span};
use serde_json::{Value, json};

use super::{describe_failure, failure_json};
use crate::choices::Launches;
use crate::output::incomplete::print_json;
use crate::output::origins::{allocation_json, hex, index_json};
use crate::output::text::{count, fidelity, launches, print, tell};
use crate::output::trust;
use crate::session::Replaying;
use crate::{Result, status};

const MAX_IMAGE_BYTES: u64 = 2 << 30;
const CHANGES_SHOWN: usize = 20;

/// A trace of the new code, which lasts as long as this does.
pub struct TrialTrace {
    pub session: Session,
    pub tried: Tried,
    pub folder: Scratch,
}

impl TrialTrace {
    pub fn of(
        replaying: &Replaying,
        source: &mut Session,
        range: RangeInclusive<u64>,
        image: &Path,
    ) -> Result<TrialTrace> {
        let unreadable = |cause: &dyn std::fmt::Display| format!("cannot read {}: {cause}", image.display());
        if image.metadata().is_ok_and(|it| !it.is_file() || it.len() > MAX_IMAGE_BYTES) {
            return Err(unreadable(&"it is not a plain file of at most 2 GiB").into());
        }
        let (file, folder) = (std::fs::read(image).map_err(|error| unreadable(&error))?, Scratch::new()?);
        let (name, path) =
            (image.file_name().unwrap_or_default().to_string_lossy(), folder.path().join("trial.rwp"));
        let tried = source.try_image(range, (&name, &file), &path)?;
        if let Some((launch, Span { start, .. })) = tried.stray {
            return Err(format!(
                "with {name}, launch {launch} accesses memory near {start:#x} that was left out of this pack, so its \
                 results are unknown; pack again with --memory allocations or --memory all"
            )
            .into());
        }
        Ok(TrialTrace { session: replaying.open_derived(&path)?, tried, folder })
    }

    /// For `debug`: all of a pack, or else the launch that the debugger would open at.
    pub fn to_debug(replaying: &Replaying, launch: Option<&LaunchSpec>, image: &Path) -> Result<TrialTrace> {
        let mut source = replaying.open()?;
        let range = match launch {
            None if source.trace().pack()?.is_some() => Launches::or_all(None, &mut source)?,
            _ => {
                let usual = if source.fault()?.is_some() { LaunchSpec::Fault } else { LaunchSpec::Last };
                source.resolve(launch.unwrap_or(&usual)).map(|only| only..=only)?
            }
        };
        let trial = TrialTrace::of(replaying, &mut source, range, image)?;
        trial.heading()?.iter().for_each(|line| tell(line));
        Ok(trial)
    }

    fn kernels(&self) -> Result<(String, Vec<String>)> {
        let trial =
            self.session.trace().pack()?.and_then(|pack| pack.trial).ok_or("the trial has been replaced")?;
        let names: BTreeSet<_> = trial.kernels.iter().map(|it| short_name(it)).collect();
        Ok((trial.image, Vec::from_iter(names)))
    }

    pub fn heading(&self) -> Result<Vec<String>> {
        let ((image, kernels), range) = (self.kernels()?, launches(self.tried.launches.clone()));
        Ok(vec![
            format!("trial: {range} with {} from {image}; this is not the recorded run", kernels.join(", ")),
            format!("inputs: {}", trust::describe(&self.tried.fidelity)),
        ])
    }
}

fn change_text(change: &Change) -> String {
    let (whose, offset) = match &change.allocation {
        Some(it) => (it.to_string(), format!("byte {}", change.place.start - it.span.start)),
        None => ("memory outside all allocations".into(), hex(change.place.start)),
    };
    let [recorded, tried] = [&change.recorded, &change.tried].map(|word| Difference::word(word));
    format!("  {} of {whose}; first at {offset}, from {recorded} to {tried}", count(change.bytes, "byte"))
}

fn change_json(change: &Change) -> Value {
    let bits = |word: &[u8]| hex(word.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)));
    json!({
        "allocation": change.allocation.as_ref().map(allocation_json),
        "bytes": change.bytes,
        "address": hex(change.place.start),
        "recorded": bits(&change.recorded),
        "trial": bits(&change.tried),
    })
}

fn outcome(session: &Session, failure: Option<(u64, Finish)>) -> Result<(String, Value)> {
    let text = failure.map_or(Ok("nothing faults".into()), |it| describe_failure(session, it))?;
    Ok((text, failure_json(session, failure)?))
}

/// `rewarp replay --image`
pub fn run(replaying: &Replaying, launch: Option<Launches>, image: &Path, json: bool) -> Result {
    let mut source = replaying.open()?;
    let range = Launches::or_all(launch.as_ref(), &mut source)?;
    let mut trial = TrialTrace::of(replaying, &mut source, range, image)?;
    let Tried { ref launches, recorded_failure, failure, ref fault, .. } = trial.tried.clone();
    let mut lines = trial.heading()?;
    let ((then, then_json), (now, mut now_json)) =
        (outcome(&source, recorded_failure)?, outcome(&trial.session, failure)?);
    lines.extend([format!("recorded: {then}"), format!("now: {now}")]);
    if let Some(first) = fault.iter().flat_map(|fault| &fault.offenders).next() {
        lines.push(format!(
            "  first in block {} thread {}; `rewarp debug --image` opens there",
            first.block, first.thread
        ));
        (now_json["block"], now_json["thread"]) = (index_json(first.block), index_json(first.thread));
    }

    // A launch that fails leaves no memory, so the two are compared after the last that both complete.
    let end = recorded_failure.iter().chain(&failure).map(|it| it.0).fold(launches.end, u64::min);
    let (mut compared, mut found) = (Value::Null, Vec::new());
    if end > launches.start || failure.is_none_or(|(launch, _)| launch > end) {
        let (launch, has_completed) = (end.max(launches.start + 1) - 1, end > launches.start);
        let places = (source.position(launch, has_completed)?, trial.session.position(launch, true)?);
        found = changes((&mut source, places.0), (&mut trial.session, places.1))?;
        let against = if has_completed { "the recorded code's results" } else { "its inputs" };
        let verdict = if found.is_empty() { "is the same as" } else { "differs from" };
        lines.push(format!("after launch {launch}, memory {verdict} {against}"));
        lines.extend(found.iter().take(CHANGES_SHOWN).map(change_text));
        lines.extend(
            (found.len() > CHANGES_SHOWN)
                .then(|| format!("  and {} more; --json lists all", found.len() - CHANGES_SHOWN)),
        );
        compared =
            json!({ "after_launch": launch, "with": if has_completed { "results" } else { "inputs" } });
    }
    if json {
        let (image, kernels) = trial.kernels()?;
        let report = json!({
            "standing": "trial",
            "image": image,
            "kernels": kernels,
            "first_launch": launches.start,
            "launches": launches.end - launches.start,
            "inputs": fidelity(&trial.tried.fidelity).0,
            "recorded_failure": then_json,
            "failure": now_json,
            "compared": compared,
            "changes": found.iter().map(change_json).collect::<Value>(),
        });
        print_json(report, source.trace())?;
    } else {
        print(&lines)?;
    }
    Ok(status(failure.is_some()))
}
