//! Races, in words and in JSON.

use rewarp_origin::Spot;
use rewarp_races::{Between, Race, Side};
use rewarp_trace::Trace;
use rewarp_trace::history::AccessKind;
use serde_json::{Value, json};

use super::line::Line;
use super::origins::{code_text, hex, place_json, place_text, space_name};
use super::sites;
use super::text::count;

const RACES_SHOWN: usize = 20;

/// Its name in JSON, and in words.
fn between_names(between: Between) -> (&'static str, &'static str) {
    match between {
        Between::Lanes => ("lanes", "lanes of a warp"),
        Between::Warps => ("warps", "warps of a block"),
        Between::Copy => ("copy", "an asynchronous copy and a thread"),
        Between::Blocks => ("blocks", "blocks"),
        Between::Streams => ("streams", "streams"),
        Between::Free => ("free", "a free and another stream's work"),
        Between::Host => ("host", "the host and a copy"),
        Between::Managed => ("managed", "the host and a launch"),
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
                Spot::Event { description, call, .. } => {
                    lines.push(Line::Detail(2, format!("{:<6} {description}", kind_name(*kind))));
                    lines.extend(sites::called(trace.catalog(), *call).map(|text| Line::Detail(11, text)));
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
        Spot::Event { description, launch, call } => {
            let mut side = json!({ "access": kind_name(*kind), "text": description, "next_launch": launch });
            sites::add_call(&mut side, trace.catalog(), *call);
            side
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
