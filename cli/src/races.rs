//! `rewarp races`

use std::collections::BTreeSet;
use std::time::Duration;

use rewarp_origin::Spot;
use rewarp_races::{Between, Extent, Race, Report, Side};
use rewarp_replayer::{Budget, LaunchSpec, Session};
use rewarp_trace::Trace;
use rewarp_trace::history::AccessKind;
use serde_json::{Value, json};

use crate::output::incomplete::print_json;
use crate::output::line::Line;
use crate::output::origins::{code_text, hex, place_json, place_text, space_name};
use crate::output::text::{count, print};
use crate::session::Replaying;
use crate::{Result, status};

const RACES_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: Replaying,
    /// Only this launch, and more of it [default: each kernel in each of its shapes, and some more launches]
    #[arg(long, value_name = "L")]
    launch: Option<LaunchSpec>,
    /// Every launch
    #[arg(long, conflicts_with = "launch")]
    all: bool,
    /// Stop after about this long, and say what is left [default: after as much work as takes about 120s]
    #[arg(long, value_name = "TIME",   value_parser = crate::quantities::time)]
    time: Option<Duration>,
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { replaying, launch, all, time, json }: Arguments) -> Result {
    let mut session = replaying.open()?;
    let extent = match launch {
        Some(spec) => Extent::Launch(session.resolve(&spec)?),
        None if all => Extent::All,
        None => Extent::Sample,
    };
    let budget = time.map_or(session.budget(rewarp_races::USUAL_WORK), Budget::of_time);
    let report = rewarp_races::find(&mut session, extent, budget)?;
    if json {
        print_json(report_json(&session, &report)?, session.trace())?;
    } else {
        let mut lines = races_lines(session.trace(), &report.races);
        let found = if report.races.is_empty() {
            "No race".to_owned()
        } else {
            count(report.races.len() as u64, "race")
        };
        let examined = count(report.examined.len() as u64, "launch");
        lines.push(format!("{found} found; {examined} examined inside.").into());
        lines.extend(gaps(&session, &report)?.into_iter().map(|gap| format!("not examined: {gap}").into()));
        print(&lines)?;
    }
    Ok(status(!report.races.is_empty()))
}

/// Its name in JSON, and in words.
fn between_names(between: Between) -> (&'static str, &'static str) {
    match between {
        Between::Lanes => ("lanes", "lanes of a warp"),
        Between::Warps => ("warps", "warps of a block"),
        Between::Copy => ("copy", "an asynchronous copy and a thread"),
        Between::Blocks => ("blocks", "blocks"),
        Between::Streams => ("streams", "streams"),
        Between::Host => ("host", "the host and a copy"),
    }
}

fn kind_name(kind: AccessKind) -> &'static str {
    match kind {
        AccessKind::Load => "load",
        AccessKind::Store => "store",
        AccessKind::Atomic => "atomic",
    }
}

/// An empty line follows each.
pub fn races_lines(trace: &Trace, races: &[Race]) -> Vec<Line> {
    let mut lines = Vec::new();
    for race in races.iter().take(RACES_SHOWN) {
        let (between, space) = (between_names(race.between).1, space_name(race.space));
        let (bytes, address) = (count(race.span.len, "byte"), race.span.start);
        lines.push(format!("Race between {between}, on {bytes} at {space} {address:#x}:").into());
        for Side { kind, spot } in [&race.first, &race.second] {
            match spot {
                Spot::Thread(place) => lines.extend([
                    Line::Detail(2, format!("{:<6} {}", kind_name(*kind), place_text(place))),
                    Line::Code(11, code_text(trace, place)),
                ]),
                Spot::Event { description, .. } => {
                    lines.push(Line::Detail(2, format!("{:<6} {description}", kind_name(*kind))))
                }
            }
        }
        lines.extend(race.note.iter().map(|note| Line::Detail(2, note.clone())).chain([Line::Gap]));
    }
    if races.len() > RACES_SHOWN {
        lines.push(format!("`rewarp races --json` lists {} more.", races.len() - RACES_SHOWN).into());
    }
    lines
}

pub fn races_json(trace: &Trace, races: &[Race]) -> Value {
    let side = |Side { kind, spot }: &Side| match spot {
        Spot::Thread(place) => {
            let mut side = place_json(trace, place);
            // A journal does not count steps.
            side.as_object_mut().map(|fields| fields.remove("step"));
            side["access"] = kind_name(*kind).into();
            side
        }
        Spot::Event { description, launch } => {
            json!({ "access": kind_name(*kind), "text": description, "next_launch": launch })
        }
    };
    let race = |race: &Race| {
        json!({
            "between": between_names(race.between).0,
            "space": space_name(race.space),
            "address": hex(race.span.start),
            "bytes": race.span.len,
            "first": side(&race.first),
            "second": side(&race.second),
            "note": race.note,
        })
    };
    races.iter().map(race).collect()
}

fn report_json(session: &Session, report: &Report) -> Result<Value> {
    let trace = session.trace();
    let partly: BTreeSet<_> =
        report.limits.values().flatten().filter(|it| report.examined.contains(it)).collect();
    Ok(json!({
        "races": races_json(trace, &report.races),
        "launches": trace.catalog().end.launch - trace.start().launch,
        "examined": report.examined,
        "examined_in_part": partly,
        "unexamined": gaps(session, report)?,
    }))
}

/// All that was not examined, in sentences.
fn gaps(session: &Session, report: &Report) -> Result<Vec<String>> {
    let mut gaps = report.unexamined.clone();
    for (what, launches) in &report.limits {
        let Some(&first) = launches.first() else { continue };
        let others =
            (launches.len() > 1).then(|| format!(" and {}", count(launches.len() as u64 - 1, "other")));
        let (label, others) = (session.label(first)?, others.unwrap_or_default());
        gaps.push(format!("In launch {first} {label}{others}, {what}."));
    }
    Ok(gaps)
}
