//! Launching a kernel: what the caller gives, and what comes back.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use rewarp_image::ptx;
use rewarp_trace::history::{Code, Offender};
use rewarp_trace::{Dim3, History, Span};

use crate::layout::MAX_SHARED;
use crate::run::{self, Follower, Forecast, Observer, Program};
use crate::{Error, Module};

#[derive(Clone)]
pub struct Kernel {
    pub(crate) module: Module,
    pub(crate) index: usize,
}

/// What a module keeps for each of its kernels.
#[derive(Default)]
pub(crate) struct Cache {
    program: OnceLock<Result<Program, ptx::Error>>,
    pub forecast: Forecast,
}

#[derive(Clone, Copy, Debug)]
pub struct Launch<'a> {
    pub grid: Dim3,
    pub block: Dim3,
    /// Dynamic shared memory.
    pub shared_bytes: u32,
    /// All parameters, laid out as [`ptx::Parameter::offset`] says.
    pub parameters: &'a [u8],
    /// The grid may synchronise.
    pub cooperative: bool,
}

impl<'a> From<&'a rewarp_trace::Launch> for Launch<'a> {
    fn from(launch: &'a rewarp_trace::Launch) -> Self {
        let &rewarp_trace::Launch { grid, block, shared_bytes, ref parameters, cooperative, .. } = launch;
        Launch { grid, block, shared_bytes, parameters, cooperative }
    }
}

/// Where text from a kernel belongs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// `printf`, for standard output.
    Print,
    /// A failed `assert`, in the driver's words, for standard error.
    Assert,
}

/// Takes each message as it is made, on the thread that called [`Kernel::run`].
pub type Sink<'a> = &'a (dyn Fn(Output, &[u8]) + Sync);

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// 0 runs warps in order, in long turns. Any other value picks orders and lengths of turns, and lets
    /// a few blocks take turns too.
    pub seed: u64,
    /// With neither this nor `cancel`, an endless kernel runs for ever, as it does on a GPU.
    pub time_limit: Option<Duration>,
    pub cancel: Option<&'a AtomicBool>,
    pub sink: Option<Sink<'a>>,
    pub probe: Option<Probe>,
    pub follower: Option<Follower<'a>>,
    pub observer: Option<&'a dyn Observer>,
    /// What `%globaltimer` and `%clock64` read when the launch begins. Both count nanoseconds.
    pub clock: u64,
    /// While every thread waits, keep the virtual clock from running ahead of the real one (for up to 5 s),
    /// because the host may yet do what they wait for. This is so anyway while they poll host memory or
    /// another launch runs. It changes no result but those that depend on the outside.
    pub real_time: bool,
    /// Mapped memory for device `malloc`, all zeros at first. The allocator's whole state is in it, so
    /// restoring it restores the heap. With `None`, the module has 8 MiB that only its kernels can reach.
    pub heap: Option<Span>,
    /// How many host threads to use at most; 0 for one a core. It changes no result.
    pub threads: usize,
}

/// Asks for the history of one block.
#[derive(Clone, Copy, Debug)]
pub struct Probe {
    pub block: Dim3,
    /// Log only this warp. Other threads get no steps, and end as `LogFull`.
    pub warp: Option<u32>,
    /// Roughly the most bytes that the threads' logs may take. The logged warps share it equally.
    pub budget: usize,
}

#[derive(Debug)]
pub struct Report {
    pub ending: Ending,
    /// Present if a probe was given.
    pub history: Option<History>,
    /// Why the results may differ from a GPU's, going by the instructions that ran.
    pub caveats: Vec<Caveat>,
    /// Summed over all threads.
    pub instructions: u64,
    /// The virtual clock at the end.
    pub clock: u64,
    /// The blocks that began and did not end, in no order; at most a few thousand.
    pub unfinished: Vec<Unfinished>,
    pub blocks_not_begun: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfinished {
    pub block: Dim3,
    /// How many have not exited.
    pub threads: u32,
    /// One of them, which is not at a barrier unless all are, and its place in [`Kernel::code`].
    pub thread: Dim3,
    pub instruction: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    Faulted {
        /// The `CUresult`, for the first offender.
        code: u32,
        /// In order of block, then thread; the first 4,096.
        offenders: Vec<Offender>,
        offender_count: u64,
    },
    /// This block's threads wait at barriers that can never complete. A GPU would hang.
    Deadlocked {
        block: Dim3,
    },
    /// The time limit passed, or the launch was cancelled.
    TimedOut,
}

/// Something that a GPU may compute differently. It displays as a noun phrase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, thiserror::Error)]
pub enum Caveat {
    #[error("approximate functions, whose last bits are the hardware's choice")]
    Approximation,
    #[error("a multiplication and an addition that ptxas may fuse")]
    Fusion,
    #[error("tensor-core sums, which each GPU generation rounds in its own way")]
    TensorCore,
    #[error("floating-point atomics, whose rounding depends on their order")]
    FloatAtomics,
    #[error("a clock or a multiprocessor's number")]
    Clock,
}

impl Caveat {
    pub(crate) const ALL: [Caveat; 5] =
        [Caveat::Approximation, Caveat::Fusion, Caveat::TensorCore, Caveat::FloatAtomics, Caveat::Clock];

    pub(crate) fn bit(self) -> u8 {
        1 << self as u8
    }
}

impl Kernel {
    /// Its name, parameters and directives.
    pub fn function(&self) -> &ptx::Function {
        &self.module.0.ptx.functions[self.index]
    }

    pub fn static_shared_bytes(&self) -> Result<u64, Error> {
        Ok(self.program()?.static_shared_bytes)
    }

    /// The listing that its histories have.
    pub fn code(&self) -> Result<Code, Error> {
        Ok(self.program()?.listing(&self.module.0.ptx)?)
    }

    /// Whether it may call `malloc` or `free`, and so use [`Options::heap`].
    pub fn uses_heap(&self) -> Result<bool, Error> {
        Ok(self.program()?.uses_heap)
    }

    /// The checks that [`Kernel::run`] makes first, for a caller that must refuse a launch before queuing it.
    pub fn check(&self, launch: &Launch) -> Result<(), Error> {
        let (function, Launch { grid, block, .. }) = (self.function(), *launch);
        let within = |size: Dim3, most: [u32; 3]| {
            size.volume() > 0 && size.x <= most[0] && size.y <= most[1] && size.z <= most[2]
        };
        let shape = |name| {
            let extent = |axis| function.directive(name).map(|values| values.get(axis).copied().unwrap_or(1));
            Some(Dim3::new(extent(0)?, extent(1)?, extent(2)?))
        };
        let most_threads = shape("maxntid").map_or(1024, |most| most.volume().min(1024));
        let shared = self.program()?.dynamic_shared_start + u64::from(launch.shared_bytes);
        let (given, needed) = (launch.parameters.len() as u64, function.parameter_bytes());
        let reason = if !within(grid, [i32::MAX as u32, 65535, 65535]) {
            format!("a grid cannot be {grid}")
        } else if !within(block, [1024, 1024, 64]) || block.volume() > most_threads {
            format!("a block cannot be {block}; it may have up to {most_threads} threads")
        } else if let Some(required) = shape("reqntid").filter(|&required| required != block) {
            format!("its blocks must be {required}, not {block}")
        } else if shared > MAX_SHARED {
            format!("it needs {shared} bytes of shared memory, and there are {MAX_SHARED}")
        } else if given < needed {
            format!("it takes {needed} bytes of parameters, not {given}")
        } else {
            return Ok(());
        };
        Err(self.invalid(reason))
    }

    /// Runs a launch to its end. Any number of threads may do so at once.
    pub fn run(&self, launch: &Launch, options: &Options) -> Result<Report, Error> {
        self.check(launch)?;
        if let Some(probe) = options.probe.filter(|probe| !launch.grid.contains(probe.block)) {
            return Err(self.invalid(format!("block {} is not in the grid {}", probe.block, launch.grid)));
        }
        run::launch(self, self.program()?, launch, options)
    }

    fn invalid(&self, reason: String) -> Error {
        Error::InvalidLaunch { kernel: self.function().name.clone(), reason }
    }

    pub(crate) fn cache(&self) -> &Cache {
        &self.module.0.kernels[self.index]
    }

    fn program(&self) -> Result<&Program, Error> {
        let program = self.cache().program.get_or_init(|| Program::link(&self.module.0, self.index));
        program.as_ref().map_err(|error| error.clone().into())
    }
}
