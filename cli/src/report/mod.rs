//! `rewarp report`: one page, with no script and nothing to fetch.

mod buffers;
mod charts;
mod growth;
mod lanes;
mod markup;
mod story;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use rewarp_analysis::diff::{Both, Options};
use rewarp_analysis::explain::{Explained, explain};
use rewarp_image::debug::full_name;
use rewarp_origin::{Action, Explanation, Link};
use rewarp_replayer::{LaunchSpec, SavedHistories, Session};
use rewarp_trace::Dim3;
use rewarp_trace::history::{Fidelity, Space};
use serde_json::{Value, json};

use crate::output::comparison;
use crate::output::destination::{Destination, Kind};
use crate::output::text::{Results, fidelity, print, size};
use crate::session::Replaying;
use crate::{Result, diff, explain, info};
use buffers::{Buffer, Chosen};
use markup::{Markup, markup};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: Replaying,
    #[arg(short, long, value_name = "FILE.html")]
    output: PathBuf,
    /// Plot the buffers of this launch [default: the one that failed, or else the last]
    #[arg(long, value_name = "L")]
    launch: Option<LaunchSpec>,
    /// Plot this memory instead, such as 0x7f0000000000:4096:float16 [default: the rest of its allocation; a guessed type]
    #[arg(long, value_name = "ADDRESS[:BYTES][:TYPE]")]
    buffer: Vec<Chosen>,
    /// Also show where this run (A) parts from that one (B), and how their difference grew
    #[arg(long, value_name = "TRACE")]
    against: Option<PathBuf>,
    /// As for `rewarp diff`
    #[arg(long, value_name = "X", value_parser = diff::tolerance, requires = "against")]
    tolerance: Option<f64>,
    #[arg(long)]
    json: bool,
}

/// The launch that the page is about.
struct Subject {
    launch: u64,
    /// It is the one that the explanation blames.
    has_failed: bool,
    /// It faults or hangs, in this block and thread if that is known.
    unfinished: Option<Option<(Dim3, Dim3)>>,
    /// The addresses that the bad value went through, nearest first.
    addresses: Vec<u64>,
    /// The nearest earlier launch that it went through.
    source: Option<u64>,
}

impl Subject {
    fn of(
        session: &mut Session,
        chosen: Option<&LaunchSpec>,
        explained: Option<&Explained>,
    ) -> Result<Option<Subject>> {
        let trace = session.trace();
        let fault = trace.saved_fault()?.map(|fault| fault.launch);
        let failure = explained.map(|it| &it.failure);
        let blamed = explained.and_then(Explained::launch).or(fault);
        let last = (trace.start().launch..trace.catalog().end.launch).next_back();
        let Some(launch) = chosen.map(|it| session.resolve(it)).transpose()?.or(blamed).or(last) else {
            return Ok(None);
        };
        let has_failed = blamed == Some(launch);
        let links = explained.and_then(Explained::chain).into_iter().flat_map(|chain| &chain.links);
        let stored = match failure {
            Some(Explanation::Nan(finding)) => {
                finding.first.as_ref().and_then(|first| Some(first.stored?.1.start))
            }
            _ => None,
        };
        let global = links.clone().filter_map(|link| match link.action {
            Action::Loads(space, span) | Action::Stores(space, span) | Action::Updates(space, span) => {
                (space == Space::Global).then_some(span.start)
            }
            _ => None,
        });
        let ends = fault.is_none() && matches!(failure, None | Some(Explanation::Nan(_)));
        let thread = explained.and_then(Explained::place).map(|place| (place.block, place.thread));
        Ok(Some(Subject {
            launch,
            has_failed,
            unfinished: (has_failed && !ends).then_some(thread),
            addresses: stored.into_iter().chain(global).collect(),
            source: links.filter_map(Link::place).map(|it| it.launch).find(|&it| has_failed && it < launch),
        }))
    }

    /// The launch, as the page's heading has it.
    fn facts(&self, session: &mut Session) -> Result<Markup> {
        let state = session
            .replay(Some(self.launch))
            .map_or_else(|it| Fidelity::Replayed(it.to_string()), |it| it.fidelity);
        let ((word, detail), trace) = (fidelity(&state), session.trace());
        let launch = session.launch(self.launch)?;
        Ok(markup!(
            "<p class=signature>{}</p><ul class=facts><li>launch {} {}<li>grid {}<li>block {}<li>stream {}\
             <li class=\"{}\">state: {}{}</ul>",
            full_name(&trace.catalog().kernel(launch.kernel).name),
            self.launch,
            session.label(self.launch)?,
            launch.grid.to_string(),
            launch.block.to_string(),
            u64::from(launch.stream.0),
            word,
            word,
            detail.map_or(String::new(), |it| format!(" ({it})")),
        ))
    }
}

fn section(title: &str, body: Markup) -> Markup {
    markup!("<section><h2>{}</h2>{}</section>\n", title, body)
}

pub fn run(Arguments { replaying, output, launch, buffer, against, tolerance, json }: Arguments) -> Result {
    let mut session = replaying.open_with(SavedHistories::WithoutChaos)?;
    let path = session.trace().path().to_owned();
    let destination = Destination::new(&output, Kind::Report, &path)?;
    // A mistake in the arguments is told before the long part.
    launch.iter().filter(|it| **it != LaunchSpec::Fault).try_for_each(|it| session.resolve(it).map(drop))?;
    let mut compared = None;
    if let Some(other) = &against {
        let options = Options { tolerance, growth: true, time: None };
        let (found, other) = diff::compare(&replaying, &mut session, other, options)?;
        let traces = Both { a: session.trace(), b: other.trace() };
        let story = story::paragraphs(&comparison::lines(traces, &found, tolerance, false));
        let title = format!("Against {} (B)", other.trace().path().file_name().unwrap_or_default().display());
        let body = markup!("{}{}", growth::draw(&found, tolerance), story);
        compared = Some((section(&title, body), comparison::json(traces, &found, tolerance)));
    }
    let (compared, comparison) = compared.unzip();
    let explained = explain(session, None);

    let mut session = replaying.open_derived(&path)?;
    let (lines, explanation) = match &explained {
        Ok(explained) => explain::views(session.trace(), explained)?,
        Err(error) => (vec!["No explanation was found.".into(), error.to_string().into()], Value::Null),
    };
    let explained = explained.ok();
    let subject = Subject::of(&mut session, launch.as_ref(), explained.as_ref())?;
    let (buffers, notes) = subject
        .as_ref()
        .map(|it| buffers::gather(&mut session, it, &buffer))
        .transpose()?
        .unwrap_or_default();
    let facts = subject.as_ref().map(|it| it.facts(&mut session)).transpose()?.unwrap_or_default();
    let trace = session.trace();
    let (headline, story) = story::tell(trace, &lines, explained.as_ref());
    let mut body = section("What happened", story);
    body.push(compared.unwrap_or_default());
    body.push(section("Timeline, by launch", lanes::draw(trace, subject.as_ref())?));
    if let Some(subject) = &subject {
        let notes = notes.iter().map(|note| markup!("<p class=note>{}</p>", note));
        body.push(section(
            "Buffers",
            notes.chain(buffers.iter().map(|it| charts::draw(it, subject))).collect(),
        ));
    }
    let rows = info::rows(trace)?.into_iter().map(|(title, value)| markup!("<tr><th>{}<td>{}", title, value));
    body.push(section("The recording", markup!("<table>{}</table>", rows.collect::<Markup>())));
    let page = markup!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <meta name=viewport content=\"width=device-width, initial-scale=1\"><title>{}</title>\n<style>{}</style>\n\
         <main><header><p class=eyebrow>rewarp report · {}</p><h1>{}</h1>{}</header>\n{}<footer>Made by rewarp {}</footer></main></html>\n",
        headline,
        Markup::trusted(include_str!("style.css").into()),
        path.file_name().unwrap_or_default().to_string_lossy(),
        headline,
        facts,
        body,
        env!("CARGO_PKG_VERSION"),
    );
    let (page, mut file) = (page.to_string(), destination.create()?);
    file.write_all(page.as_bytes()).and_then(|()| file.flush()).map_err(|error| destination.failed(error))?;
    destination.finish()?;

    if json {
        let buffers: Value = buffers.iter().map(Buffer::json).collect();
        let launch = subject.map(|it| it.launch);
        let report = json!({ "incomplete": explanation["incomplete"], "bytes": page.len(), "launch": launch, "explanation": explanation, "buffers": buffers, "notes": notes, "diff": comparison });
        writeln!(Results, "{report:#}")?;
    } else {
        let written = format!("Written to {} ({}).", output.display(), size(page.len() as u64));
        print([
            headline,
            format!("{written} It shows the command line, source lines, and values from memory."),
        ])?;
    }
    Ok(ExitCode::SUCCESS)
}
