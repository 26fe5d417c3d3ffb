//! The explanation, beside the source that it names.

use std::collections::{BTreeMap, BTreeSet};

use rewarp_analysis::explain::Explained;
use rewarp_origin::Place;
use rewarp_trace::Trace;

use super::markup::{Markup, markup};
use crate::output::line::Line;

/// Lines around each one that is named.
const CONTEXT: u64 = 3;
const MAX_SOURCE_BYTES: u64 = 16 << 20;
/// In letters.
const MAX_LINE: usize = 400;

/// Gives the headline too.
pub fn tell(trace: &Trace, lines: &[Line], explained: Option<&Explained>) -> (String, Markup) {
    let taken = 1 + usize::from(matches!(lines, [Line::Lead(_), ..]));
    let (headline, rest) = lines.split_at(taken.min(lines.len()));
    let (summary, chains) = rest.split_at(rest.iter().position(|it| *it == Line::Gap).unwrap_or(rest.len()));
    let sources = explained.map(|explained| sources(trace, explained)).unwrap_or_default();
    let body =
        markup!("{}<div class=story><div>{}</div>{}</div>", paragraphs(summary), paragraphs(chains), sources);
    (Vec::from_iter(headline.iter().map(Line::to_string)).join(" "), body)
}

/// Each is a line, with the indented ones after it.
pub fn paragraphs(lines: &[Line]) -> Markup {
    let paragraph = |lines: &[Line]| {
        let (mut code, mut details) = (Markup::default(), Markup::default());
        for line in &lines[1..] {
            let part = if matches!(line, Line::Code(..)) { &mut code } else { &mut details };
            part.push(markup!("<p>{}</p>", line.to_string().trim()));
        }
        match &lines[0] {
            Line::Gap => Markup::default(),
            Line::Heading(text) => markup!("<h3>{}</h3>", text.trim_end_matches(':')),
            Line::Numbered(number, place) => markup!(
                "<div class=link><b>{}</b><div>{}<p class=place>{}</p><div class=code>{}</div></div></div>",
                *number as u64,
                details,
                place,
                code
            ),
            first => {
                let kind = if matches!(first, Line::Place(_)) { "place" } else { "" };
                markup!(
                    "<p class=\"{}\">{}</p><div class=code>{}</div>{}",
                    kind,
                    first.to_string(),
                    code,
                    details
                )
            }
        }
    };
    lines.chunk_by(|_, next| next.is_indented()).map(paragraph).collect()
}

/// Only the text that the trace has kept is shown: a path in it may name any file of this machine.
fn sources(trace: &Trace, explained: &Explained) -> Markup {
    fn line_of(place: &Place) -> Option<(&str, u64)> {
        place.line.as_ref().map(|line| (&*line.path, line.number.into()))
    }
    let links = explained.chain().into_iter().flat_map(|chain| &chain.links);
    let (failing, mut named) = (explained.place().and_then(line_of), BTreeMap::<_, BTreeSet<_>>::new());
    for (path, line) in links.filter_map(|link| line_of(link.place()?)).chain(failing) {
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
