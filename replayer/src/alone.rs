//! Replay for NVIDIA's tools, which want a plain program: one process, whose only kernels are the recorded ones.

use std::ffi::OsString;
use std::time::Duration;

use rewarp_trace::history::Standing;
use rewarp_trace::{Event, SpanSet, Trace};

use crate::device::gpu::Gpu;
use crate::machine::Machine;
use crate::{Difference, Divergence, Error, Report};

/// A breakpoint or a profile may hold a launch for any time.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
const SANITIZER: &str = "compute-sanitizer";
/// How the variables begin that tell each tool's presence.
const TOOLS: [(&str, &str); 3] =
    [("NV_SANITIZER_", SANITIZER), ("NV_COMPUTE_PROFILER_", "ncu"), ("CUDA_INJECTION", "a CUDA tool")];
/// And those with which tools get into a process.
const INJECTING: [&str; 7] = [
    "NVIDIA-PROCESS-",
    "NVIDIA_PROCESS_INJECTION",
    "NV_TPS_",
    "NV_NSIGHT_",
    "NV_CUDA_START_SUSPENDED",
    "NVTX_INJECTION",
    "LD_PRELOAD",
];

fn debugger() -> Option<&'static str> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let tracer = status.lines().find_map(|line| line.strip_prefix("TracerPid:"))?.trim();
    std::fs::read_to_string(format!("/proc/{tracer}/comm"))
        .ok()?
        .starts_with("cuda-gdb")
        .then_some("cuda-gdb")
}

/// The NVIDIA tool that this process runs under.
pub fn tool() -> Option<&'static str> {
    let is_set = |start: &str| std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with(start));
    TOOLS.iter().find(|(start, _)| is_set(start)).map(|&(_, tool)| tool).or_else(debugger)
}

/// The variables that a worker does without, so that a tool sees none of the work that leads up to a launch.
pub(crate) fn variables_of_tool() -> Vec<OsString> {
    let starts = TOOLS.iter().map(|(start, _)| start).chain(&INJECTING);
    let names = tool().into_iter().flat_map(|_| std::env::vars_os()).map(|(name, _)| name);
    names.filter(|name| starts.clone().any(|start| name.to_string_lossy().starts_with(start))).collect()
}

/// All that the program had at any time in the trace.
fn allocations(trace: &Trace) -> Result<SpanSet, Error> {
    let (mut all, standing) = (SpanSet::default(), trace.standing(trace.start())?.into_iter().map(Ok));
    for event in standing.chain(trace.lean_events(0).map(|item| item.map(|(_, event)| event))) {
        if let Event::Allocate { span, .. } = event? {
            all.insert(span);
        }
    }
    Ok(all)
}

/// Replays all of a trace on the GPU, in this process. That can be done once.
pub(crate) fn replay_here(trace: &Trace) -> Result<Report, Error> {
    let (mut gpu, _) = Gpu::open(trace, false)?;
    if tool() == Some(SANITIZER) {
        gpu.tell_tool_of(allocations(trace)?);
    }
    let mut machine = Machine::new(trace, Box::new(gpu), NO_TIMEOUT, |_| {});
    let report = machine.verify(trace.start()).map(|mut report| {
        // compute-sanitizer ends a launch before its bad access, with an error of its own.
        let is_other_code = |it: &mut Divergence| {
            matches!(it.difference, Difference::Fault { recorded: Some(_), replayed: Some(_) })
        };
        if report.divergence.take_if(is_other_code).is_some() {
            report.standing = Standing::Replayed("it ends in a fault, as the recording does".into());
        }
        report
    });
    // After a fault, freeing anything could wait for ever.
    std::mem::forget(machine);
    report
}
