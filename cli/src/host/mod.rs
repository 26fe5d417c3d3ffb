//! The host's side of a trace: cores, and what the program printed.

pub mod core;
pub mod printed;

use rewarp_trace::Trace;
use serde_json::{Value, json};

use crate::output::text::count;

/// For `info`: the row about checkpoints of the host, if there is anything to say, and the same in JSON.
pub fn summary(trace: &Trace) -> (Option<String>, Value) {
    let mut launches: Vec<_> = trace.host_checkpoints().iter().map(|at| at.launch).collect();
    launches.sort_unstable();
    let missed = trace.host_news().ok().and_then(|(missed, _)| missed);
    let taken = launches.last().map(|&last| {
        format!("{}, the last after {}", count(launches.len() as u64, "checkpoint"), count(last, "launch"))
    });
    let parts: Vec<_> =
        taken.into_iter().chain(missed.iter().map(|why| format!("a checkpoint was missed: {why}"))).collect();
    (
        (!parts.is_empty()).then(|| parts.join("; ")),
        json!({ "checkpoint_launches": launches, "missed": missed }),
    )
}
