//! How a question can fail, and how a launch can.

use std::sync::Arc;

use rewarp_driver::Status;
use rewarp_trace::{Span, Trace};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    Completed,
    /// With this `CUresult`.
    Faulted(u32),
    TimedOut,
}

impl Finish {
    /// While other processes fault on the same GPU, the driver can report a failed assertion as a bare trap.
    pub fn is_like(self, other: Finish) -> bool {
        let traps = [Status::ASSERT, Status::LAUNCH_FAILED].map(|status| Finish::Faulted(status.0));
        self == other || traps.contains(&self) && traps.contains(&other)
    }
}

/// The session survives all of these. Those that arise only in the worker have their causes as text.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("{0}")]
    Trace(Cause),
    #[error("the trace is inconsistent at event {event}: {cause}")]
    Inconsistent { event: u64, cause: String },
    #[error("{0}")]
    NoSuchLaunch(String),
    #[error("launch {wanted} is out of reach: {cause}")]
    Unreachable { wanted: u64, cause: String, failed: (u64, Finish) },
    /// It needs a hole of the trace.
    #[error("{0}")]
    NotKept(String),
    #[error("the grid is {grid}, so it has no block {block}")]
    NoSuchBlock { block: rewarp_trace::Dim3, grid: rewarp_trace::Dim3 },
    #[error("cannot access memory at {0:#x}: the program had nothing mapped there")]
    Unmapped(u64),
    #[error("{0}; run this on a machine with an NVIDIA GPU, or pass --device cpu to use the emulator")]
    NoGpu(String),
    #[error("{0}; a GPU is needed for this")]
    NeedsGpu(String),
    #[error(
        "launch {0} may wait for another process or device, so it cannot run alone; its results are in the trace"
    )]
    NeedsPeer(u64),
    #[error(
        "the recorded addresses from {0:#x} are in use in every new process; is address randomisation off?"
    )]
    AddressesTaken(u64),
    #[error("{0}")]
    Device(String),
    #[error("{0}")]
    Probes(String),
    #[error("the replay worker failed: {0}")]
    Worker(Cause),
    /// The thread that made the launch is still in the driver, so the process must end without its exit handlers.
    #[error("launch {launch} did not end within {limit:?} under the tool; --timeout sets a tenth of that")]
    StuckUnderTool { launch: u64, limit: std::time::Duration },
    #[error("interrupted")]
    Interrupted,
    #[error("the memory at {0:#x} is unknown: it was left out of this pack")]
    LeftOut(u64),
    /// About an image in the trace, or the file of a trial. The device is still good.
    #[error("{0}")]
    Image(Cause),
    #[error(
        "the GPU is in exclusive-process mode, and another process has it; end that, or choose another GPU with CUDA_VISIBLE_DEVICES"
    )]
    DeviceTaken,
    /// The process must be started again with this as [`VISIBLE_VARIABLE`].
    #[error("replay needs to see just one GPU; set CUDA_VISIBLE_DEVICES to {0}")]
    SeveralGpus(String),
}

/// The error behind an [`Error`]. Once it has crossed from the worker, only its text is left.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
#[error(transparent)]
#[serde(from = "String", into = "String")]
pub struct Cause(pub Arc<dyn std::error::Error + Send + Sync>);

impl From<String> for Cause {
    fn from(text: String) -> Self {
        Cause(Box::<dyn std::error::Error + Send + Sync>::from(text).into())
    }
}

impl From<Cause> for String {
    fn from(cause: Cause) -> Self {
        cause.to_string()
    }
}

macro_rules! causes {
    ($($cause:ty => $error:expr,)*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                $error(cause)
            }
        }
    )*};
}

causes! {
    rewarp_trace::Error => |it| Error::Trace(Cause(Arc::new(it))),
    rewarp_image::Error => |it| Error::Image(Cause(Arc::new(it))),
    rewarp_driver::CallError => |it| Error::Device(format!("{it}")),
    rewarp_probes::Error => |it| Error::Probes(format!("{it}")),
}

/// Why a hole lacks its inputs.
pub const NOT_KEPT: &str = "did not fit the size cap or the disk's rate";

/// A `CUresult` in words.
pub fn describe_code(code: u32) -> String {
    Status(code).to_string()
}

impl Error {
    pub(crate) fn of_worker(cause: std::io::Error) -> Error {
        Error::Worker(Cause(Arc::new(cause)))
    }

    pub(crate) fn unreachable(wanted: u64, failed: (u64, Finish)) -> Error {
        Error::Unreachable { wanted, cause: format!("launch {} does not complete", failed.0), failed }
    }

    /// For a launch, or the events before it.
    pub(crate) fn not_kept(trace: &Trace, launch: u64) -> Error {
        let stretches = trace.stretches().filter(|it| it.start.launch < it.end.launch);
        let nearest = stretches
            .map(|it| launch.clamp(it.start.launch, it.end.launch - 1))
            .min_by_key(|it| it.abs_diff(launch));
        let advice = nearest.map_or(String::new(), |it| format!("; the nearest that can is launch {it}"));
        Error::NotKept(format!("launch {launch} cannot be replayed, since its inputs {NOT_KEPT}{advice}"))
    }

    /// For memory that a trace does not map.
    pub fn not_mapped(trace: &Trace, span: Span) -> Error {
        let left_out = trace.pack().ok().flatten().and_then(|pack| pack.left_out.overlapping(span).last());
        left_out.map_or(Error::Unmapped(span.start), |gap| Error::LeftOut(gap.start.max(span.start)))
    }
}
