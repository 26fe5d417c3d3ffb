//! Launches that the driver did not take. They never ran, and few programs look at the error.

use rewarp_replayer::recorded_fault;
use rewarp_trace::api_log::{ApiLog, CallSite};
use rewarp_trace::{Event, Launch, Position, Trace};
use serde::Serialize;

use crate::Result;

const MAX_DYNAMIC_SHARED_ATTRIBUTE: i32 = 8;
const DEFAULT_SHARED_LIMIT: u32 = 48 << 10;
/// Between a refused launch and its error.
const EVENTS_BETWEEN: u64 = 1024;

/// All that one function refused with one error. The rest is of the first.
#[derive(Serialize)]
pub struct Refusal {
    pub code: u32,
    pub count: u64,
    pub at: Position,
    /// Older traces have only the error.
    pub launch: Option<Launch>,
    pub call: Option<CallSite>,
    /// The most dynamic shared memory that its kernel could have, if it asked for more.
    pub shared_limit: Option<u32>,
}

pub fn of(trace: &Trace) -> Result<Vec<Refusal>> {
    let fault = recorded_fault(trace.catalog()).map(|(code, _)| code);
    let errors = trace.catalog().errors.iter().filter(|((function, code), _)| {
        function.starts_with("cuLaunch") && function.contains("Kernel") && Some(*code) != fault
    });
    let refusal = |((_, code), gap): (&(String, u32), &rewarp_trace::Gap)| {
        let (at, mut launch) = (gap.first, None);
        for item in trace.lean_events(at.event.saturating_sub(EVENTS_BETWEEN)) {
            match item? {
                (here, _) if here.event >= at.event => break,
                (_, Event::ApiLog(ApiLog::Refused(refused))) => launch = Some(refused),
                (_, Event::Error { .. }) => launch = None,
                _ => {}
            }
        }
        let shared_limit =
            launch.as_ref().map(|launch| exceeded_limit(trace, at, launch)).transpose()?.flatten();
        let call = trace.call_site(at.event)?;
        Ok(Refusal { code: *code, count: gap.count, at, launch, call, shared_limit })
    };
    errors.map(refusal).collect()
}

fn exceeded_limit(trace: &Trace, at: Position, launch: &Launch) -> Result<Option<u32>> {
    let raised = trace.live_events(at)?.into_iter().find_map(|event| match event {
        Event::KernelAttribute { kernel, attribute: MAX_DYNAMIC_SHARED_ATTRIBUTE, value }
            if kernel == launch.kernel =>
        {
            u32::try_from(value).ok()
        }
        _ => None,
    });
    Ok(Some(raised.unwrap_or(DEFAULT_SHARED_LIMIT)).filter(|&limit| launch.shared_bytes > limit))
}
