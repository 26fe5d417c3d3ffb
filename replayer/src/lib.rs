//! Rebuilds the state before any launch of a trace, checks it against the recording, and captures
//! histories.
//!
//! A [`Session`] is the whole interface. The device lives in a worker process, which a fault or an
//! endless kernel costs; the session starts another. The program that opens a session must run [`serve`]
//! when it is started with [`WORKER_ARGUMENT`].

mod budget;
mod compare;
mod device;
mod drift;
mod engine;
mod in_process;
mod launches;
mod session;
mod trim;
mod worker;

use serde::{Deserialize, Serialize};

pub use budget::{Budget, Work};
pub use compare::{Difference, Divergence};
pub use device::gpu::VISIBLE_VARIABLE;
pub use device::{DeviceKind, Finish, Running};
pub use drift::{Drift, Number, Spread};
pub use engine::Report;
pub use engine::order::addresses_given;
pub use in_process::tool;
pub use launches::{Labels, LaunchSpec, label};
pub use rewarp_probes::{Hit, Moment, Search, Tap, Test, Word, journal};
pub use session::{Evidence, Extent, Packed, Packing, Tried, Trust};
pub use session::{
    Found, Hang, Notice, Options, OrderSearch, Overtakers, Part, RunOutcome, SavedHistories, Session, Touch,
    Touches, Watched, Window,
};
pub use worker::{WORKER_ARGUMENT, end_workers, serve};

/// The session survives all of these. Causes are text because they cross from the worker.
#[derive(Clone, Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("{0}")]
    Trace(String),
    #[error("the trace is inconsistent at event {event}: {cause}")]
    Inconsistent { event: u64, cause: String },
    #[error("{0}")]
    NoSuchLaunch(String),
    #[error("launch {wanted} is out of reach: {cause}")]
    Unreachable { wanted: u64, cause: String, failed: (u64, Finish) },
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
    Worker(String),
    #[error("interrupted")]
    Interrupted,
    #[error("the memory at {0:#x} is unknown: it was left out of this pack")]
    LeftOut(u64),
    /// About an image in the trace, or the file of a trial. The device is still good.
    #[error("{0}")]
    Image(String),
    #[error(
        "the GPU is in exclusive-process mode, and another process has it; end that, or choose another GPU with CUDA_VISIBLE_DEVICES"
    )]
    DeviceTaken,
    /// The process must be started again with this as [`VISIBLE_VARIABLE`].
    #[error("replay needs to see just one GPU; set CUDA_VISIBLE_DEVICES to {0}")]
    SeveralGpus(String),
}

macro_rules! causes {
    ($($cause:ty => $variant:ident,)*) => {$(
        impl From<$cause> for Error {
            fn from(cause: $cause) -> Self {
                Error::$variant(cause.to_string())
            }
        }
    )*};
}

causes! {
    rewarp_trace::Error => Trace,
    rewarp_driver::CallError => Device,
    rewarp_image::Error => Image,
    rewarp_probes::Error => Probes,
}

/// A `CUresult` in words.
pub fn describe_code(code: u32) -> String {
    rewarp_driver::Status(code).to_string()
}

/// The `CUresult` of the kernel fault that the recorded program met, and where it was first reported.
pub fn recorded_fault(catalog: &rewarp_trace::Catalog) -> Option<(u32, rewarp_trace::Position)> {
    let faults = catalog.errors.iter().filter(|((_, code), _)| rewarp_driver::Status(*code).is_fault());
    faults.map(|((_, code), seen)| (*code, seen.first)).min_by_key(|(_, first)| *first)
}
