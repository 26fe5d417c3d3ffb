//! Replay for NVIDIA's tools, which want a plain program: one process, whose only kernels are the recorded ones.

use std::time::Duration;

use rewarp_trace::history::Fidelity;
use rewarp_trace::{Trace, procfs};

use crate::device::gpu::Gpu;
use crate::engine::ReplayEngine;
use crate::recording::start_of;
use crate::{Difference, Divergence, Error, Report};

/// A breakpoint or a profile may hold a launch for any time.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// How the variables begin that tell each tool's presence.
const TOOLS: [(&str, &str); 3] = [
    ("NV_SANITIZER_", "compute-sanitizer"),
    ("NV_COMPUTE_PROFILER_", "ncu"),
    ("CUDA_INJECTION", "a CUDA tool"),
];

fn debugger() -> Option<&'static str> {
    procfs::status(procfs::status("self", "TracerPid")?, "Name")?
        .starts_with("cuda-gdb")
        .then_some("cuda-gdb")
}

/// The NVIDIA tool that this process runs under.
pub fn tool() -> Option<&'static str> {
    let is_set = |start: &str| std::env::vars_os().any(|(name, _)| name.to_string_lossy().starts_with(start));
    TOOLS.iter().find(|(start, _)| is_set(start)).map(|&(_, tool)| tool).or_else(debugger)
}

/// Replays all of a trace on the GPU, in this process. That can be done once.
pub(crate) fn replay_here(trace: &Trace) -> Result<Report, Error> {
    crate::end_workers();
    let (gpu, _) = Gpu::open(trace, false)?;
    let mut engine = ReplayEngine::new(trace, Box::new(gpu), NO_TIMEOUT, |_| {});
    let report = engine.verify(start_of(trace)).map(|mut report| {
        // compute-sanitizer ends a launch before its bad access, with an error of its own.
        let is_other_code = |it: &mut Divergence| {
            matches!(it.difference, Difference::Fault { recorded: Some(_), replayed: Some(_) })
        };
        if report.divergence.take_if(is_other_code).is_some() {
            report.fidelity = Fidelity::Replayed("it ends in a fault, as the recording does".into());
        }
        report
    });
    // After a fault, freeing anything could wait for ever.
    std::mem::forget(engine);
    report
}
