//! The explanation, beside the source that it names.

use std::collections::{BTreeMap, BTreeSet};

use rewarp_trace::Trace;
use serde_json::Value;

use super::markup::{Markup, markup};

/// Lines around each one that is named.
const CONTEXT: u64 = 3;
const MAX_SOURCE_BYTES: u64 = 16 << 20;
/// In letters.
const MAX_LINE: usize = 400;

/// Gives the headline too. `lines` are those of `rewarp explain`, whose indentation tells their kind.
pub fn tell(trace: &Trace, lines: &[String], explained: &Value) -> (String, Markup) {
    let taken = if lines.first().is_some_and(|it| it.ends_with('.')) { 1 } else { lines.len().min(2) };
    let (headline, rest) = lines.split_at(taken);
    let (summary, chains) = rest.split_at(rest.iter().position(String::is_empty).unwrap_or(rest.len()));
    let (summary, chains, sources) = (paragraphs(summary), paragraphs(chains), sources(trace, explained));
    let body = markup!("{}<div class=story><div>{}</div>{}</div>", summary, chains, sources);
    (headline.join(" "), body)
}

/// Each is a line, with the indented ones after it.
fn paragraphs(lines: &[String]) -> Markup {
    let paragraph = |lines: &[String]| {
        let (first, inner) = (&lines[0], &lines[1..]);
        let (code, actions): (Vec<_>, Vec<_>) = inner.iter().partition(|line| line.starts_with("      "));
        let [code, actions]: [Markup; 2] =
            [code, actions].map(|lines| lines.iter().map(|line| markup!("<p>{}</p>", line.trim())).collect());
        match first.strip_prefix('#').and_then(|it| it.split_once(' ')) {
            Some((number, place)) => markup!(
                "<div class=link><b>{}</b><div>{}<p class=place>{}</p><div class=code>{}</div></div></div>",
                number,
                actions,
                place.trim(),
                code
            ),
            None if first.ends_with(':') && inner.is_empty() => {
                markup!("<h3>{}</h3>", first.trim_end_matches(':'))
            }
            None => {
                let kind = if first.starts_with("launch ") { "place" } else { "" };
                markup!("<p class=\"{}\">{}</p><div class=code>{}</div>{}", kind, first, code, actions)
            }
        }
    };
    lines.chunk_by(|_, next| next.starts_with(' ')).filter(|lines| lines != &[""]).map(paragraph).collect()
}

/// Only the text that the trace has kept is shown: a path in it may name any file of this machine.
fn sources(trace: &Trace, explained: &Value) -> Markup {
    fn line_of(place: &Value) -> Option<(&str, u64)> {
        place["file"].as_str().zip(place["line"].as_u64())
    }
    let links = explained["origin"]["links"].as_array().into_iter().flatten();
    let (failing, mut named) = (line_of(&explained["place"]), BTreeMap::<_, BTreeSet<_>>::new());
    for (path, line) in links.filter_map(|link| line_of(&link["place"])).chain(failing) {
        named.entry(path).or_default().insert(line);
    }
    let listings = named.iter().filter_map(|(&path, numbers)| {
        let kept = trace.catalog().sources.get(path).filter(|text| text.size() <= MAX_SOURCE_BYTES)?;
        let bytes = trace.bytes(kept).ok()?;
        let (text, mut last, mut rows) = (String::from_utf8_lossy(&bytes), None, Markup::default());
        let is_near =
            |number: u64| numbers.range(number.saturating_sub(CONTEXT)..=number + CONTEXT).next().is_some();
        for (number, line) in (1_u64..).zip(text.lines()).filter(|&(number, _)| is_near(number)) {
            if last.replace(number).is_some_and(|last| last + 1 < number) {
                rows.push(markup!("<div class=gap><i>⋮</i></div>"));
            }
            let kind = match numbers.contains(&number) {
                _ if failing == Some((path, number)) => "failing",
                true => "named",
                false => "",
            };
            let line: String = line.chars().take(MAX_LINE).collect();
            rows.push(markup!("<div class=\"{}\"><i>{}</i><span>{}</span></div>", kind, number, line));
        }
        let name = path.rsplit('/').next().unwrap_or(path);
        Some(markup!("<figure class=source><figcaption>{}</figcaption>{}</figure>", name, rows))
    });
    let listings: Vec<_> = listings.collect();
    if listings.is_empty() {
        Markup::default()
    } else {
        markup!("<div>{}</div>", Markup::from_iter(listings))
    }
}
