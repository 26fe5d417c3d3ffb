//! `rewarp check`

use rewarp_analysis::check::{Checked, check};
use rewarp_replayer::{LaunchSpec, SavedHistories, Session, describe_code};
use rewarp_trace::history::Fault;
use serde_json::{Value, json};

use crate::explain::cause_text;
use crate::output::defects::{defect_json, defect_lines, refusal_json, refusal_lines};
use crate::output::incomplete::print_json;
use crate::output::line::Line;
use crate::output::races::{races_json, races_lines};
use crate::output::text::{count, print};
use crate::races::gaps;
use crate::session::{Replaying, TimeLimit};
use crate::{Result, status};

const NOT_LOOKED_FOR: &str = "not looked for: overruns within one allocation or tensor, or of local arrays in optimised code; and races, which `rewarp races` finds.";

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: Replaying,
    /// Only this launch [default: all, or else the first ones and the last]
    #[arg(long, value_name = "L")]
    launch: Option<LaunchSpec>,
    #[command(flatten)]
    time: TimeLimit,
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { replaying, launch, time, json }: Arguments) -> Result {
    let mut session = replaying.open_with(SavedHistories::WithoutChaos)?;
    let only = launch.map(|spec| session.resolve(&spec)).transpose()?;
    let budget = time.budget(&session);
    let checked = check(&mut session, only, budget)?;
    let (lines, report) = views(&session, &checked)?;
    match json {
        true => print_json(report, session.trace())?,
        false => print(lines)?,
    }
    Ok(status(checked.findings() > 0))
}

/// In words and in JSON.
pub fn views(session: &Session, checked: &Checked) -> Result<(Vec<Line>, Value)> {
    let (Checked { defects, fault, refusals, diverged, report }, trace) = (checked, session.trace());
    let cause = |fault: &Fault| {
        fault.offenders.first().map_or(describe_code(fault.code), |it| cause_text(&it.cause).1)
    };
    let gaps = gaps(session, report)?;
    let caution = diverged.as_ref().map(|(launch, how)| {
        format!("From launch {launch} at the latest, this is of a run that is only similar to the recorded one: {how}.")
    });
    let json = json!({
        "caution": caution,
        "defects": defects.iter().map(|it| defect_json(trace, it)).collect::<Value>(),
        "fault": fault.as_ref().map(|it| json!({ "launch": it.launch, "text": cause(it) })),
        "refused": refusals.iter().map(|it| refusal_json(trace, it)).collect::<Value>(),
        "races": races_json(trace, &report.races),
        "launches": trace.catalog().end.launch - trace.start().launch,
        "examined": report.examined.len(),
        "unexamined": gaps,
    });
    let mut findings = Vec::from_iter(defects.iter().map(|it| defect_lines(trace, it)));
    findings.extend(refusals.iter().map(|it| refusal_lines(trace, it)));
    if let Some(fault) = fault {
        let (launch, label) = (fault.launch, session.label(fault.launch)?);
        findings.push(vec![
            format!("Launch {launch} {label} failed with {}; `rewarp explain` says more.", cause(fault))
                .into(),
        ]);
    }
    let mut lines =
        Vec::from_iter(findings.into_iter().flat_map(|lines| lines.into_iter().chain([Line::Gap])));
    lines.splice(0..0, caution.map(Line::from));
    lines.extend(races_lines(trace, &report.races));
    let found =
        if checked.findings() == 0 { "No defect".into() } else { count(checked.findings() as u64, "defect") };
    lines.push(format!("{found} found; {} examined.", count(report.examined.len() as u64, "launch")).into());
    lines.extend(gaps.iter().map(|gap| format!("not examined: {gap}").into()));
    lines.extend((checked.findings() == 0).then(|| NOT_LOOKED_FOR.into()));
    Ok((lines, json))
}
