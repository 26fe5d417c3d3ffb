//! What `info` says of results, tails and the last state.

use rewarp_trace::{Trace, Trigger};
use serde_json::{Value, json};

use crate::Result;
use crate::output::text::{count, launches, size};

fn launches_with_results(trace: &Trace) -> Option<std::ops::Range<u64>> {
    let mut batches = trace.results_batches().iter().filter(|batch| !batch.is_tail);
    Some(batches.clone().next()?.first_launch..batches.next_back()?.last_launch.saturating_add(1))
}

fn last_state_bytes(trigger: &Trigger) -> Option<u64> {
    Some(trigger.last_state.as_ref()?.spans.iter().map(|span| span.len).fold(0, u64::saturating_add))
}

pub fn rows(trace: &Trace) -> Result<Vec<(&'static str, String)>> {
    let results = launches_with_results(trace).filter(|range| !range.is_empty());
    let mut rows = Vec::from_iter(results.map(|range| ("results", format!("among {}", launches(range)))));
    for trigger in trace.triggers()? {
        let tail = trigger.tail.filter(|tail| tail.start.launch < tail.end);
        let tail = tail.map(|tail| format!("a tail of {}", launches(tail.start.launch..tail.end)));
        let state = last_state_bytes(&trigger).map(|bytes| format!("the last state ({})", size(bytes)));
        let parts: Vec<_> = tail.into_iter().chain(state).chain(trigger.notes).collect();
        let when = format!("{} after {}", trigger.cause, count(trigger.at.launch, "launch"));
        rows.extend((!parts.is_empty()).then(|| ("trigger", format!("{when}: {}", parts.join("; ")))));
    }
    Ok(rows)
}

pub fn json(trace: &Trace) -> Value {
    let entry = |trigger: &Trigger| {
        let tail = trigger.tail.map(|it| json!({ "first_launch": it.start.launch, "launches": it.end.saturating_sub(it.start.launch) }));
        json!({
            "cause": trigger.cause.to_string().to_lowercase().replace(' ', "_"),
            "after_launches": trigger.at.launch,
            "tail": tail,
            "last_state_bytes": last_state_bytes(trigger),
            "notes": trigger.notes,
        })
    };
    trace.triggers().unwrap_or_default().iter().map(entry).collect()
}
