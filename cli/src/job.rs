//! `rewarp explain FOLDER`

use std::io::Write;
use std::process::ExitCode;

use rewarp_analysis::explain::{Numeral, explain};
use rewarp_analysis::job::waiting::{self, Shortfall, Wait, Waiting};
use rewarp_analysis::job::{Followed, Hop, Rank, Way, first_to_read_nan, follow};
use rewarp_origin::Place;
use rewarp_replayer::SavedHistories;
use rewarp_trace::Trace;
use serde_json::{Value, json};

use crate::info::ranks::Job;
use crate::output::line::Line;
use crate::output::origins::{chain_json, chain_lines, code_text, hex, place_json, place_text};
use crate::output::sites;
use crate::output::text::{Results, count, print};
use crate::session::Replaying;
use crate::{Result, explain};

/// Such as `ranks 0 to 2, 5`.
fn ranks_text(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|one, next| next.checked_sub(1) == Some(*one)).map(|run| match run {
        [first, _, .., last] => format!("{first} to {last}"),
        _ => Vec::from_iter(run.iter().map(u32::to_string)).join(", "),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, Vec::from_iter(runs).join(", "))
}

fn shortfall_views(ranks: &[Rank], shortfall: &Shortfall) -> Result<(Vec<Line>, Value)> {
    let Shortfall { kernel, ranks: by_count, skipped } = shortfall;
    let Some(((fewest, behind), (_, ahead))) = by_count.first_key_value().zip(by_count.last_key_value())
    else {
        return Ok(Default::default());
    };
    let others = Vec::from_iter(
        by_count.values().skip(1).flatten().copied().collect::<std::collections::BTreeSet<_>>(),
    );
    let label = format!("{kernel}#{fewest}");
    let mut lines = vec![
        format!(
            "The collective {label} was entered by {}, and never by {}.",
            ranks_text(&others),
            ranks_text(behind)
        )
        .into(),
    ];
    let trace = ranks.iter().find(|it| it.number == ahead[0]).map(|it| Trace::open(&it.path)).transpose()?;
    let places = trace.iter().flat_map(|trace| {
        skipped.iter().map(|it| (sites::call_places(trace.catalog(), it.site).into_iter().next(), it))
    });
    let mut skips = Vec::new();
    for (place, it) in places {
        let (at, (fewest, most)) = (place.as_deref().unwrap_or("one place"), (it.fewest, it.most));
        let text = format!(
            "from {at}, rank {} launched it {}, and rank {} {most}",
            behind[0],
            count(fewest, "time"),
            ahead[0]
        );
        lines.push(Line::Detail(2, text));
        skips.push(json!({ "place": place, "fewest": fewest, "most": most }));
    }
    Ok((
        lines,
        json!({ "label": label, "entered": others, "never_entered": behind, "launches": by_count, "skipped": skips }),
    ))
}

fn wait_views(Wait { call, ranks }: &Wait) -> (Line, Value) {
    let place = call
        .as_ref()
        .and_then(|(_, it)| Some(format!("{}:{}", it.file.as_ref()?.rsplit('/').next()?, it.line?)));
    let name = call.as_ref().map(|it| &it.0);
    let text = match name {
        Some(name) => format!("in {name}{}", place.as_ref().map_or(String::new(), |it| format!(" at {it}"))),
        None => "in no call of MPI's that the traces show".into(),
    };
    (
        Line::Detail(2, format!("{}: {text}", ranks_text(ranks))),
        json!({ "call": name, "place": place, "ranks": ranks }),
    )
}

fn waiting_views(ranks: &[Rank], waiting: &Waiting, json: &mut Value) -> Result<Vec<Line>> {
    let shortfalls =
        waiting.shortfalls.iter().map(|it| shortfall_views(ranks, it)).collect::<Result<Vec<_>>>()?;
    let (lines, collectives): (Vec<_>, Vec<_>) = shortfalls.into_iter().unzip();
    let (waits, calls): (Vec<_>, Vec<_>) = waiting.waits.iter().map(wait_views).unzip();
    (json["collectives"], json["mpi_calls"]) = (collectives.into(), calls.into());
    let mut lines = lines.concat();
    lines.extend(
        (!lines.is_empty()).then(|| "note: that takes every rank to have a part in every collective".into()),
    );
    lines.extend(
        (!waits.is_empty()).then(|| Line::Heading("When they ended:".into())).into_iter().chain(waits),
    );
    Ok(lines)
}

fn way_text(trace: &Trace, hop: &Hop) -> String {
    let evidence = match &hop.way {
        Way::Message { before_launch, call, equal_bytes, rivals } => {
            let place = sites::called(trace.catalog(), *call).map_or(String::new(), |it| format!(" ({it})"));
            let rivals =
                if rivals.is_empty() { String::new() } else { format!("; so did {}", ranks_text(rivals)) };
            let bytes = count(*equal_bytes, "byte");
            format!("it copied the same {bytes} to its host before its launch {before_launch}{place}{rivals}")
        }
        Way::Shared { address } => {
            format!("it left that value at the same offset of memory that it shares, at {address:#x}")
        }
        Way::Collective { label, address: Some(address) } => {
            format!("it gave {label} such a value at {address:#x}; later ranks were not tried")
        }
        Way::Collective { label, .. } => {
            format!("it had made a NaN before it entered {label}; later ranks were not tried")
        }
        Way::FirstToRead => "it read back a NaN after the fewest launches".into(),
    };
    format!("It is inferred to come from rank {}: {evidence}.", hop.rank.number)
}

/// The instruction that a chain blames: a defect, or where a NaN or an infinity was first made.
fn blamed(hop: &Hop) -> Option<(String, &Place)> {
    let made =
        hop.chain.links.iter().rev().find_map(|it| Some((format!("the {} was made", it.made?), it.place()?)));
    hop.chain.defects.first().map(|it| ("it comes of a defect".into(), &it.place)).or(made)
}

/// The lines of its verdict, and those of its hops.
fn followed_views(followed: &Followed, json: &mut Value) -> Result<(Vec<Line>, Vec<Line>)> {
    let (mut verdict, mut lines, mut hops) = (Vec::new(), Vec::new(), Vec::new());
    for hop in &followed.hops {
        let (trace, rank) = (Trace::open(&hop.rank.path)?, hop.rank.number);
        let title =
            if hop.is_first_nan { "The way from there is not known. Its first NaN" } else { "In that rank" };
        lines.extend([
            Line::Gap,
            way_text(&trace, hop).into(),
            Line::Heading(format!("{title}, latest first:")),
        ]);
        lines.extend(chain_lines(&trace, &hop.chain));
        let mut way = json!(hop.way);
        way.as_object_mut().map(|it| it.remove("call"));
        if let Some(address) = way["address"].as_u64() {
            way["address"] = hex(address).into();
        }
        way["text"] = way_text(&trace, hop).into();
        hops.push(json!({ "rank": rank, "way": way, "is_first_nan": hop.is_first_nan, "origin": chain_json(&trace, &hop.chain) }));
        if let Some((what, place)) = blamed(hop) {
            let from = sites::launched_from(&trace, place.launch);
            verdict = vec![
                Line::Lead(format!("By the ways inferred below, {what} in rank {rank}, at")),
                Line::Place(place_text(place)),
                Line::code(code_text(&trace, place)),
            ];
            verdict.extend(from.as_ref().map(|it| Line::detail(format!("launched from {it}"))));
            json["made_in"] =
                json!({ "rank": rank, "place": place_json(&trace, place), "launched_from": from });
        }
    }
    lines.extend(followed.notes.iter().map(|note| format!("note: {note}").into()));
    (json["hops"], json["notes"]) = (hops.into(), json!(followed.notes));
    (json["searched"], json["replayed"]) = (json!(followed.searched), json!(followed.replayed));
    Ok((verdict, lines))
}

pub fn run(replaying: &Replaying, value: Option<&Numeral>, wants_json: bool) -> Result {
    let job = Job::in_folder(replaying.path(), false)?;
    let (ranks, failed) = (job.ranks(), job.failed_first());
    if ranks.is_empty() {
        return Err(
            format!("no trace in {} is of a rank; name one of them", replaying.path().display()).into()
        );
    }
    let mut json = json!({ "failed_first": job.failed_first_json(), "made_in": null, "explanation": null });
    let mut lines = vec![Line::from(job.verdict())];
    let waiting = if failed.is_some() { waiting::of(&ranks) } else { Waiting::default() };
    let waits = waiting_views(&ranks, &waiting, &mut json)?;
    let (failed, reader) = (ranks.iter().position(|it| Some(&*it.path) == failed), first_to_read_nan(&ranks));
    let start = failed.or(reader).unwrap_or(0);
    // A rank that was ended while it waited has nothing of its own to explain.
    let number = &ranks[start].number;
    let has_waited =
        waiting.shortfalls.iter().any(|it| it.ranks.values().skip(1).any(|it| it.contains(number)))
            || waiting.waits.iter().any(|it| {
                it.ranks.contains(number) && it.call.as_ref().is_some_and(|it| it.0 != "MPI_Abort")
            });
    let (mut followed, mut own) = (Followed::default(), Vec::new());
    if value.is_some() || reader.is_some() || !has_waited || job.has_fault() {
        let session = replaying.open_at(&ranks[start].path, SavedHistories::WithoutChaos, true)?;
        let (trace, explained) = (session.trace().reopen()?, explain(session, value)?);
        let (told, report) = explain::views(&trace, &explained)?;
        own = [vec![Line::Gap, Line::Heading(format!("In rank {number}:"))], told].concat();
        (json["rank"], json["explanation"]) = ((*number).into(), report);
        let open = &mut |path: &std::path::Path| replaying.open_at(path, SavedHistories::WithoutChaos, false);
        followed = follow(&ranks, start, explained.chain(), open)?;
    }
    let (verdict, hops) = followed_views(&followed, &mut json)?;
    if wants_json {
        writeln!(Results, "{json:#}")?;
    } else {
        lines.extend([verdict, waits, own, hops].concat());
        print(lines)?;
    }
    Ok(ExitCode::SUCCESS)
}
