//! `--chaos` of `rewarp replay` and `rewarp debug`.

use rewarp_races::{Caught, Chaos};
use rewarp_replayer::{Finish, LaunchSpec, Session, recorded_fault};
use serde_json::{Value, json};

use crate::output::incomplete::print_json;
use crate::output::line::Line;
use crate::output::origins::{code_text, index_json, place_json, place_text};
use crate::output::races::{races_json, races_lines};
use crate::output::text::{count, print, tell};
use crate::{Result, status};

#[derive(clap::Args)]
pub struct ChaosOption {
    /// Delay or reorder the launch's warps until its result differs, and add that run's history to the trace
    #[arg(long, value_name = "SEED", requires = "launch", num_args = 0..=1, default_missing_value = "1")]
    pub chaos: Option<u64>,
}

/// Runs the launch with chaos, and says what came of it.
pub fn run(session: &mut Session, launch: &LaunchSpec, seed: u64, json: bool) -> Result {
    let launch = session.resolve(launch)?;
    let chaos = rewarp_races::run_with_chaos(session, launch, seed)?;
    let has_history = chaos.caught.as_ref().is_some_and(|caught| caught.block.is_some());
    // The debugger would open it in the place of the recorded fault.
    let hides_fault = has_history
        && chaos.plain_is_recorded
        && recorded_fault(session.trace().catalog()).is_some()
        && session.fault()?.is_some_and(|fault| fault.launch == launch);
    if hides_fault {
        tell("the history is not saved, since the plain run is the one that shows the recorded fault");
    }
    let is_saved = has_history
        && !hides_fault
        && session
            .save_chaos_history()
            .inspect_err(|error| {
                tell(&format!(
                    "the history is not saved: {error}; `save FILE` in `rewarp debug --chaos` keeps it"
                ))
            })
            .is_ok();
    if json {
        print_json(as_json(session, launch, &chaos, is_saved)?, session.trace())?;
    } else {
        print(&as_lines(session, launch, &chaos, is_saved)?)?;
    }
    Ok(status(chaos.caught.is_some()))
}

fn as_lines(session: &Session, launch: u64, chaos: &Chaos, is_saved: bool) -> Result<Vec<Line>> {
    let (trace, runs) = (session.trace(), count(chaos.runs, "shaken run"));
    let (mut lines, name) =
        (races_lines(trace, &chaos.report.races), format!("Launch {launch} {}", session.label(launch)?));
    let Some(caught @ Caught { seed, effect, .. }) = &chaos.caught else {
        lines.push(format!("{name} ended as a plain run does in each of {runs}.").into());
        return Ok(lines);
    };
    lines.push(format!("{name} ends otherwise than a plain run with seed {seed}: {effect} ({runs}).").into());
    lines.push(match (caught.is_recorded_outcome, chaos.plain_is_recorded) {
        (true, _) => {
            "This is the recorded outcome: it matches the recording, and a plain run does not.".into()
        }
        (_, true) => "This is not the recorded outcome; the plain run is.".into(),
        _ => "This is not the recorded outcome: neither run could be matched with the recording.".into(),
    });
    if chaos.report.races.is_empty() {
        lines.push("No race was found in it. The order of atomics is enough to change a result.".into());
    }
    let shown = |place| [Line::Detail(2, place_text(place)), Line::code(code_text(trace, place))];
    match (&caught.place, &caught.overtaking) {
        (Some(load), Some((overtaking, store))) => {
            let link = if overtaking.is_overwritten {
                "got what a warp that was ahead had already stored"
            } else {
                "came before this store"
            };
            lines.push("In that run, this load".into());
            lines.extend(shown(load).into_iter().chain([link.into()]).chain(shown(store)));
        }
        (Some(place), None) => {
            lines.extend(["That run is best seen at".into()].into_iter().chain(shown(place)))
        }
        (None, _) => {}
    }
    match caught.block {
        Some(block) if is_saved => lines.push(format!(
            "The history of block {block} is saved in {}; `rewarp debug --launch {launch}` opens it, unless given --plain.",
            trace.path().display()
        ).into()),
        Some(_) => {}
        None => lines.push("No run that logged a history went wrong; try another seed.".into()),
    }
    Ok(lines)
}

fn as_json(session: &Session, launch: u64, chaos: &Chaos, is_saved: bool) -> Result<Value> {
    let trace = session.trace();
    let caught = chaos.caught.as_ref().map(|caught| {
        json!({
            "seed": caught.seed,
            "effect": caught.effect,
            "fault": if let Finish::Faulted(code) = caught.finish { Some(code) } else { None },
            "is_recorded_outcome": caught.is_recorded_outcome,
            "block": caught.block.map(index_json),
            "place": caught.place.as_ref().map(|place| place_json(trace, place)),
            "store": caught.overtaking.as_ref().map(|(_, store)| place_json(trace, store)),
            "saved": is_saved,
        })
    });
    Ok(json!({
        "launch": launch,
        "label": session.label(launch)?,
        "runs": chaos.runs,
        "plain_is_recorded_outcome": chaos.plain_is_recorded,
        "races": races_json(trace, &chaos.report.races),
        "caught": caught,
    }))
}
