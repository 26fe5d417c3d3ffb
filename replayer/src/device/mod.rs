//! What the replayer needs of a device. A device lives in a worker process, which is thrown away once
//! a launch has not [`Finish::Completed`].

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rewarp_trace::history::Offender;
use rewarp_trace::{Dim3, History, Launch, Span, Trace};
use serde::{Deserialize, Serialize};

use crate::Error;

mod cpu;
pub mod gpu;

/// A launch, with all that it depends on besides memory.
pub struct Call<'a> {
    pub trace: &'a Trace,
    pub launch: &'a Launch,
    /// The kernel's `CUfunction_attribute`s.
    pub attributes: &'a BTreeMap<i32, i32>,
    /// The context's `CUlimit`s, where the program set them.
    pub limits: &'a BTreeMap<i32, u64>,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    Completed,
    /// With this `CUresult`.
    Faulted(u32),
    TimedOut,
}

/// Whose history is wanted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Focus {
    pub block: Dim3,
    /// Give this warp the whole log. Other threads get no steps, and end as `LogFull`.
    pub warp: Option<u32>,
    /// How a plain run of the launch finished.
    pub expected: Finish,
    /// Threads of this block are known to cause the fault.
    pub has_offenders: bool,
}

/// Every operation has finished when it returns. Addresses are the recorded ones, and callers pass only
/// mapped ones.
pub trait Device {
    /// `span` shares no byte with a mapped one. It need not be aligned, and it holds zeros afterwards.
    fn map(&mut self, span: Span) -> Result<(), Error>;
    /// `span` may be a part of what one `map` made, or the whole of several.
    fn unmap(&mut self, span: Span) -> Result<(), Error>;
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Error>;
    fn read(&mut self, span: Span) -> Result<Vec<u8>, Error>;
    fn copy(&mut self, to: u64, from: Span) -> Result<(), Error>;
    /// Repeats the low `element_size` bytes of `value`.
    fn fill(&mut self, span: Span, value: u32, element_size: u8) -> Result<(), Error>;
    /// [`rewarp_trace::page::hash`] of each page.
    fn hash(&mut self, pages: &[Span]) -> Result<Vec<u64>, Error>;

    /// Copies `spans` aside, in place of any earlier copy. False if there is no room.
    fn stash(&mut self, spans: &[Span]) -> Result<bool, Error>;
    /// Puts the copy back, and keeps it. Its spans are all mapped.
    fn unstash(&mut self) -> Result<(), Error>;

    fn launch(&mut self, call: &Call<'_>) -> Result<Finish, Error>;
    /// Runs a launch that is known to fault. Gives the threads that cause it, and how many there were if
    /// the list is cut short.
    fn offenders(&mut self, call: &Call<'_>) -> Result<(Vec<Offender>, u64), Error>;
    fn capture(&mut self, call: &Call<'_>, focus: Focus) -> Result<(History, Finish), Error>;

    /// What the launches since the last call used that the recording device computes in another way.
    fn take_caveats(&mut self) -> BTreeSet<String> {
        BTreeSet::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DeviceKind {
    Gpu,
    Cpu,
}

/// A device for `trace`, and its name.
pub fn open(trace: &Trace, kind: Option<DeviceKind>) -> Result<(Box<dyn Device>, String), Error> {
    let emulator = |name| Ok((Box::<cpu::Cpu>::default() as Box<dyn Device>, name));
    if kind.map_or(cpu::was_emulated(trace), |kind| kind == DeviceKind::Cpu) {
        return emulator(cpu::NAME.into());
    }
    match gpu::Gpu::open(trace) {
        Err(Error::NoGpu(cause)) if kind.is_none() => emulator(format!("{}, since {cause}", cpu::NAME)),
        opened => opened.map(|(gpu, name)| (Box::new(gpu) as Box<dyn Device>, name)),
    }
}
