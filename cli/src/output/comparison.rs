//! Where two runs part, in words and in JSON.

use rewarp_analysis::diff::{Both, Diff, Operation, Parting, Reason, Run, Sample, Transfer, Values};
use rewarp_trace::Trace;
use serde_json::{Value, json};

use super::line::Line;
use super::origins::{action_text, code_text, hex, index_json, link_json, spot_text};
use super::text::{count, ending};
use super::{incomplete, sites};

const SAMPLES_SHOWN: usize = 8;
const UNPAIRED_SHOWN: usize = 4;

type Traces<'a> = Both<&'a Trace>;

/// Such as `3 in A and 4 in B`.
fn in_each<T: ToString>(both: Both<T>) -> String {
    format!("{} in A and {} in B", both.a.to_string(), both.b.to_string())
}

fn values_text(values: &Values) -> String {
    let guess = if values.is_type_guessed { ", by a guess at its type" } else { "" };
    format!(
        "{}{guess}",
        in_each(Both::of(|run| format!("{} at {:#x}", values.value[run], values.address[run])))
    )
}

fn operation_text(trace: &Trace, operation: &Operation) -> String {
    let place = match operation.is_launch {
        true => sites::launched_from(trace, operation.launch).map(|it| format!("launched from {it}")),
        false => sites::called(trace.catalog(), operation.call),
    };
    let nth = match operation.nth {
        Some((nth, of_size)) if nth != of_size => {
            format!("; #{nth} of that line's, and #{of_size} of those of its size")
        }
        Some((nth, _)) => format!("; #{nth} of that line's"),
        None => String::new(),
    };
    format!("{}{}{nth}", operation.description, place.map_or(String::new(), |it| format!(", {it}")))
}

fn launch_text(traces: Traces, parting: &Parting) -> Option<String> {
    let names = parting
        .launch
        .as_ref()
        .map(|it| it.as_ref().map(|(launch, label)| format!("launch {launch} {label}")));
    let run = Run::BOTH.into_iter().find(|&run| names[run].is_some())?;
    let name = match names {
        Both { a: Some(a), b: Some(b) } if a != b => format!("A's {a} and B's {b}"),
        Both { a: Some(name), b: Some(_) } => name,
        Both { a, b } => format!("{run}'s {}", a.or(b)?),
    };
    let place = sites::launched_from(traces[run], parting.launch[run].as_ref()?.0);
    Some(name + &place.map_or(String::new(), |it| format!(", launched from {it}")))
}

fn reason_text(parting: &Parting) -> String {
    match &parting.reason {
        Reason::Input { value, .. } => format!("It gets another input: {}.", values_text(value)),
        Reason::Unwritten { value } => {
            format!("It reads memory that nothing has written: {}.", values_text(value))
        }
        Reason::Order { value, .. } => {
            format!("Work on different streams ran in another order, and left {}.", values_text(value))
        }
        Reason::Parameter { number, offset: 0, values } => {
            format!("Its parameter {number} is {}.", in_each(*values))
        }
        Reason::Parameter { number, offset, values } => {
            format!("At byte {offset}, its parameter {number} has {}.", in_each(*values))
        }
        Reason::Shape { grid, .. } if grid.differ() => format!("Its grid is {}.", in_each(*grid)),
        Reason::Shape { block, .. } if block.differ() => format!("Its block is {}.", in_each(*block)),
        Reason::Shape { shared_bytes, .. } => {
            format!("Its bytes of dynamic shared memory are {}.", in_each(*shared_bytes))
        }
        Reason::Kernel => "Its kernel has other code.".into(),
        Reason::Unpaired { run, may_have_moved: false } => {
            format!("{} has no such launch there.", run.other())
        }
        Reason::Unpaired { run, .. } => {
            format!("{} has no such launch there, but has one elsewhere that {run} lacks.", run.other())
        }
        Reason::DoesNotRepeat { has_race: true } => {
            "No input of it was found to differ, but its threads race; `rewarp races` shows where.".into()
        }
        Reason::DoesNotRepeat { .. } => {
            "No input of it was found to differ, but its kernel does not repeat: it adds floats \
            atomically, uses an atomic's result, or reads a clock."
                .into()
        }
        Reason::Growth => "Its inputs differ within the tolerance, and its results beyond it.".into(),
        Reason::Unknown { cause } => format!("The reason is not known: {cause}."),
    }
}

fn writers(reason: &Reason) -> Option<&Both<Option<Operation>>> {
    if let Reason::Input { writers, .. } | Reason::Order { writers, .. } = reason {
        Some(writers)
    } else {
        None
    }
}

fn parting_lines(traces: Traces, parting: &Parting) -> Vec<Line> {
    let mut lines = vec![Line::from(reason_text(parting))];
    for run in Run::BOTH {
        let Some(writers) = writers(&parting.reason).filter(|it| it.a.is_some() || it.b.is_some()) else {
            break;
        };
        let writer = writers[run]
            .as_ref()
            .map_or("nothing that was written".into(), |it| operation_text(traces[run], it));
        lines.push(Line::Detail(2, format!("{run} has it from {writer}")));
    }
    for run in Run::BOTH {
        lines.extend(parting.failure[run].as_ref().map(|how| format!("In {run} it {how}.").into()));
    }
    lines.extend(parting.result.map(|it| format!("It leaves {}.", values_text(&it)).into()));
    if parting.step.a.is_some() || parting.step.b.is_some() {
        let is_own_run = matches!(parting.reason, Reason::DoesNotRepeat { .. });
        let title = if is_own_run {
            "A thread that has a part in that, in runs of their own:"
        } else {
            "The first step that differs:"
        };
        lines.extend([Line::Gap, Line::Heading(title.into())]);
    }
    for (run, link) in Run::BOTH.into_iter().filter_map(|run| Some((run, parting.step[run].as_ref()?))) {
        lines.push(Line::Place(format!("{run}: {}", spot_text(link))));
        lines.extend(link.place().map(|place| Line::code(code_text(traces[run], place))));
        lines.push(Line::detail(action_text(link)));
    }
    lines
}

fn transfer_lines(traces: Traces, title: String, transfer: &Transfer) -> Vec<Line> {
    let what = match &transfer.value {
        Some(values) => format!("at byte {} it has {}", transfer.offset, in_each(values.value)),
        None => "only their sizes differ".into(),
    };
    let copies = Run::BOTH
        .map(|run| Line::Detail(2, format!("{run}: {}", operation_text(traces[run], &transfer.copy[run]))));
    [Line::from(format!("{title}: {what}."))].into_iter().chain(copies).collect()
}

fn sample_text(sample: &Sample) -> String {
    let part = if sample.share_read < 1.0 {
        format!(" in {:.1}% of the pages that differ", 100.0 * sample.share_read)
    } else {
        String::new()
    };
    format!(
        "after launch {}: {:.1e}, {}{part}",
        sample.launch.a,
        sample.largest,
        count(sample.values, "value")
    )
}

pub fn lines(traces: Traces, found: &Diff, tolerance: Option<f64>, lists_growth: bool) -> Vec<Line> {
    let beyond = tolerance.map_or(String::new(), |it| format!(" by more than {it:e}"));
    let mut lines = Vec::new();
    if let Some(parting) = &found.parting {
        let place = launch_text(traces, parting)
            .map_or(", at a launch that was not found".into(), |it| format!(" at {it}"));
        lines.push(format!("The runs part{beyond}{place}.").into());
        lines.extend(parting.caution.as_ref().map(|it| format!("caution: {it}").into()));
        lines.extend(parting_lines(traces, parting));
    } else {
        let known = if found.gaps.is_empty() { "" } else { ", as far as they were compared" };
        let pairs = count(found.paired_launches, "launch");
        lines.push(format!("The runs do not part{beyond}{known}; they have {pairs} in common.").into());
    }
    let mut rest = Vec::new();
    if let Some(noise) = &found.noise {
        let place = launch_text(traces, noise).unwrap_or("a launch that was not found".into());
        rest.push(
            format!("Within the tolerance, they first differ at {place}. {}", reason_text(noise)).into(),
        );
    }
    if lists_growth && !found.growth.is_empty() {
        rest.push(Line::Heading("The largest relative difference, by A's launches:".into()));
        let (step, last) = (found.growth.len().div_ceil(SAMPLES_SHOWN), found.growth.len() - 1);
        let shown = found.growth.iter().enumerate().filter(|it| it.0 % step == 0 || it.0 == last);
        rest.extend(shown.map(|it| Line::Detail(2, sample_text(it.1))));
    }
    let cause = found.parting.as_ref().and_then(|it| writers(&it.reason)?.a.as_ref());
    if let Some(input) = &found.first_input {
        let which = match found.differing_inputs {
            1 => "only copy from the host that differs".into(),
            all => format!("first of {all} copies from the host that differ"),
        };
        match cause.is_some_and(|it| it.description == input.copy.a.description) {
            true => rest.push(format!("That is the {which}, from byte {} on.", input.offset).into()),
            false => rest.extend(transfer_lines(traces, format!("The {which}"), input)),
        }
    }
    if found.first_input.is_some() && found.parting.is_none() {
        rest.push(format!("No launch's results were found to differ{beyond} through that.").into());
    }
    if let Some(output) = &found.first_output {
        rest.extend(transfer_lines(
            traces,
            format!("The first copy to the host that differs{beyond}"),
            output,
        ));
    }
    for run in Run::BOTH.into_iter().filter(|&run| found.unpaired_calls[run] > 0) {
        rest.push(Line::Heading(format!("Only {run} has {}:", count(found.unpaired_calls[run], "call"))));
        let own = found.unpaired.iter().filter(|it| it.0 == run).take(UNPAIRED_SHOWN);
        let shown = Vec::from_iter(own.map(|it| Line::Detail(2, operation_text(traces[run], &it.1))));
        let more = found.unpaired_calls[run] - shown.len() as u64;
        rest.extend(shown.into_iter().chain((more > 0).then(|| Line::Detail(2, format!("and {more} more")))));
    }
    let endings = traces.map(|it| ending(it.catalog().ending.as_ref()));
    rest.extend(endings.differ().then(|| format!("A {}, and B {}.", endings.a, endings.b).into()));
    rest.extend(found.gaps.iter().map(|gap| format!("not compared: {gap}").into()));
    lines.extend((!rest.is_empty()).then_some(Line::Gap).into_iter().chain(rest));
    lines
}

fn values_json(values: &Values) -> Value {
    json!({
        "address": values.address.map(hex),
        "value": values.value.map(|it| it.to_string()),
        "bits": values.value.map(|it| hex(it.bits)),
        "type_is_guessed": values.is_type_guessed,
    })
}

fn operation_json(trace: &Trace, operation: &Operation) -> Value {
    let (nth, nth_of_size) = operation.nth.unzip();
    let mut json =
        json!({ "text": operation_text(trace, operation), "nth": nth, "nth_of_size": nth_of_size });
    json[if operation.is_launch { "launch" } else { "before_launch" }] = operation.launch.into();
    sites::add_call(&mut json, trace.catalog(), operation.call);
    json
}

fn transfer_json(traces: Traces, Transfer { copy, value, offset }: &Transfer) -> Value {
    let copy = Both::of(|run| operation_json(traces[run], &copy[run]));
    json!({ "copy": copy, "offset": offset, "values": value.as_ref().map(values_json) })
}

fn reason_json(traces: Traces, parting: &Parting) -> Value {
    let mut json = json!(parting.reason);
    json["text"] = reason_text(parting).into();
    match &parting.reason {
        Reason::Input { value, .. } | Reason::Order { value, .. } | Reason::Unwritten { value } => {
            json["value"] = values_json(value)
        }
        Reason::Parameter { values, .. } => json["values"] = json!(values.map(|it| it.to_string())),
        Reason::Shape { grid, block, .. } => {
            [json["grid"], json["block"]] = [grid, block].map(|it| json!(it.map(index_json)))
        }
        _ => {}
    }
    if let Some(writers) = writers(&parting.reason) {
        json["writers"] =
            json!(Both::of(|run| writers[run].as_ref().map(|it| operation_json(traces[run], it))));
    }
    json
}

fn parting_json(traces: Traces, parting: &Parting) -> Value {
    let launch = parting.launch.as_ref().map(Option::as_ref);
    json!({
        "launch": launch.map(|it| it.map(|it| it.0)),
        "label": launch.map(|it| it.map(|it| &it.1)),
        "launched_from": Both::of(|run| sites::launched_from(traces[run], launch[run]?.0)),
        "reason": reason_json(traces, parting),
        "result": parting.result.as_ref().map(values_json),
        "failure": parting.failure,
        "step": Both::of(|run| parting.step[run].as_ref().map(|it| link_json(traces[run], it))),
        "caution": parting.caution,
    })
}

pub fn json(traces: Traces, found: &Diff, tolerance: Option<f64>) -> Value {
    let unpaired = Both::of(|run| {
        let own = found.unpaired.iter().filter(|it| it.0 == run);
        Value::from_iter(own.map(|it| operation_json(traces[run], &it.1)))
    });
    json!({
        "tolerance": tolerance,
        "parting": found.parting.as_ref().map(|it| parting_json(traces, it)),
        "noise": found.noise.as_ref().map(|it| parting_json(traces, it)),
        "growth": found.growth,
        "first_input": found.first_input.as_ref().map(|it| transfer_json(traces, it)),
        "differing_inputs": found.differing_inputs,
        "first_output": found.first_output.as_ref().map(|it| transfer_json(traces, it)),
        "paired_launches": found.paired_launches,
        "unpaired_calls": found.unpaired_calls,
        "unpaired": unpaired,
        "not_compared": found.gaps,
        "incomplete": traces.map(|it| incomplete::marked(json!({}), it)["incomplete"].take()),
    })
}
