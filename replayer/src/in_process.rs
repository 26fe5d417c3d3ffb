//! Replay for NVIDIA's tools, which want a plain program: one process, whose only kernels are the recorded ones.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use rewarp_trace::history::Fidelity;
use rewarp_trace::{Trace, procfs};

use crate::device::gpu::Gpu;
use crate::engine::ReplayEngine;
use crate::recording::start_of;
use crate::{Difference, Divergence, Error, Report};

/// A breakpoint may hold a launch for any time.
const NO_TIMEOUT: Duration = Duration::from_secs(365 * 24 * 3600);
/// Under the other tools a launch may take this many times its usual limit.
const TOOL_SLOWDOWN: u32 = 10;
/// A main thread's, since the driver compiles PTX on its caller's stack.
const STACK: usize = 8 << 20;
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
pub(crate) fn replay_here(trace: Trace, timeout: Duration) -> Result<Report, Error> {
    crate::end_workers();
    let limit = if debugger().is_some() { NO_TIMEOUT } else { timeout.saturating_mul(TOOL_SLOWDOWN) };
    watched(trace.start().launch, limit, move |progress| replay(&trace, progress))
}

/// A tool may wait for a launch inside the driver's call, where no timeout reaches. So `work` gets a thread of its own,
/// which is left behind once it has told of no launch for `limit`.
fn watched<T: Send + 'static>(
    mut launch: u64,
    limit: Duration,
    work: impl FnOnce(&dyn Fn(u64)) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let (sender, progress) = channel();
    let work = move || work(&|launch| sender.send(launch).unwrap_or(()));
    let thread = std::thread::Builder::new().stack_size(STACK).spawn(work).map_err(Error::of_worker)?;
    loop {
        match progress.recv_timeout(limit) {
            Ok(reached) => launch = reached,
            Err(RecvTimeoutError::Timeout) => return Err(Error::StuckUnderTool { launch, limit }),
            Err(RecvTimeoutError::Disconnected) => {
                return thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            }
        }
    }
}

fn replay(trace: &Trace, progress: &dyn Fn(u64)) -> Result<Report, Error> {
    let (gpu, _) = Gpu::open(trace, false)?;
    let mut engine = ReplayEngine::new(trace, Box::new(gpu), NO_TIMEOUT, |reached| progress(reached.launch));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_that_a_tool_never_returns_from_is_named() {
        let (_held, never) = channel::<()>();
        let stuck = watched(0, Duration::from_secs(1), move |progress| {
            progress(7);
            Ok(never.recv())
        });
        assert!(matches!(stuck, Err(Error::StuckUnderTool { launch: 7, .. })), "{stuck:?}");
        assert!(matches!(watched(0, NO_TIMEOUT, |_| Ok(3)), Ok(3)));
    }
}
