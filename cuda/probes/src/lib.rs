//! Rewrites a cubin so that it runs at the recorded addresses ([`place`]) and logs what it does
//! ([`Kernel::probe`]), and decodes the log. The kernel's own instructions are moved, never recompiled.
//!
//! A rewritten function has a *table* with one slot for each original instruction, at its original
//! offset, followed by *stubs*. A slot branches to its instruction's stub, and each stub runs on into the
//! next. So return addresses, jump tables and function pointers keep their values. Blocks that are not in
//! focus run a second copy, which has no logging.

mod attributes;
mod decode;
mod delay;
mod elf;
mod guard;
pub mod journal;
mod kernel;
mod layout;
mod listing;
mod pass;
mod record;
mod search;
mod tap;
mod wgmma;
mod wheel;

use rewarp_trace::Dim3;
use rewarp_trace::history::{End, Windows};

pub use decode::Stream;
pub use delay::Delays;
pub use guard::{GRANULE, GRANULES, OFFENDER_LIST_LEN, TABLE_LEN, WINDOW_LEN, read_offenders};
pub use kernel::Kernel;
pub use layout::place;
pub use listing::Disassembler;
pub use pass::Pass;
pub use search::{Catch, Hit, Moment, Search, Tap, Test, Word};
pub use tap::{Flags, Marks, RunningBlock, Table, Unmarked};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "stepping through GPU code needs NVIDIA's nvdisasm, which was not found; put the CUDA toolkit's bin folder \
         on PATH, or run `pip install nvidia-cuda-nvdisasm` and set REWARP_NVDISASM to the program"
    )]
    NoDisassembler,
    #[error("nvdisasm failed: {0}")]
    Disassembly(String),
    #[error(
        "{program} is older than this sm_{sm} code; run `pip install nvidia-cuda-nvdisasm` and set REWARP_NVDISASM \
         to that one"
    )]
    OldDisassembler { program: String, sm: u32 },
    #[error("probes exist for sm_75 to sm_121, and this code is for sm_{0}")]
    Architecture(u32),
    #[error("the image has no kernel named {0}")]
    NoSuchKernel(String),
    #[error("cannot probe `{0}`")]
    Instruction(String),
    #[error("the probes' log is inconsistent; the kernel may have written over its own stack")]
    Log,
    #[error("the GPU logged steps faster than this machine could read them; try again when it is less busy")]
    Overrun,
    #[error("cannot make this search: {0}")]
    Search(&'static str),
    #[error(transparent)]
    Image(#[from] rewarp_image::Error),
}

/// What a probed run does, and where it finds its memory.
#[derive(Clone, Debug)]
pub struct Plan {
    pub block_size: Dim3,
    pub windows: Windows,
    /// The address of [`SCRATCH_LEN`] bytes of local memory, aligned to 16, under the deepest frame.
    pub scratch: u32,
    /// By how much the stack was enlarged to hold them.
    pub extra_stack: u32,
    pub log: Option<Log>,
    pub guard: Option<Guard>,
}

pub const SCRATCH_LEN: u32 = 64;

/// Logs every step of some threads of one block. Entries are 16 bytes, and lie in rows of one entry for
/// each thread, so that a warp's stores coalesce.
#[derive(Clone, Debug)]
pub struct Log {
    pub block: Dim3,
    /// The block's rank in its cluster.
    pub cluster_rank: u32,
    /// By rank.
    pub threads: std::ops::Range<u32>,
    /// Zeroed memory at a multiple of 4 GiB.
    pub address: u64,
    /// Under 2 GiB.
    pub len: u32,
}

impl Log {
    const ENTRY_LEN: u32 = 16;

    pub fn row_len(&self) -> u32 {
        self.threads.len() as u32 * Self::ENTRY_LEN
    }

    /// The offset of a thread's last entry, which is zero unless the thread has used all its room.
    pub fn last_entry(&self, rank: u32) -> u32 {
        self.limit() - self.row_len() + (rank - self.threads.start) * Self::ENTRY_LEN
    }

    /// The rows end here. The next entry takes whatever does not fit, and nobody reads it.
    pub fn limit(&self) -> u32 {
        (self.len - Self::ENTRY_LEN) / self.row_len() * self.row_len()
    }
}

/// Checks each access, call, assert and trap before it happens, in every thread. An offender is listed,
/// its warp waits so that others can be listed too, and then it does what it was about to do.
#[derive(Clone, Debug)]
pub struct Guard {
    /// At a multiple of 4 GiB, [`TABLE_LEN`] bytes: 0 for each [`GRANULE`] that certainly faults.
    pub table: u64,
    /// At a multiple of 4 GiB, [`OFFENDER_LIST_LEN`] zeroed bytes that outlive a fault.
    pub list: u64,
    /// Shared addresses from here on fault.
    pub shared_limit: u32,
    /// How long an offender waits, in the logged block and in the others.
    pub focus_hold_ms: u32,
    pub hold_ms: u32,
}

impl Kernel<'_> {
    /// `log` is the plan's log, or as much of its start as has entries. `cut_off` says why a thread that
    /// had room in the log did not reach its exit.
    pub fn history(&self, plan: &Plan, log: &[u8], cut_off: &End) -> Result<rewarp_trace::History, Error> {
        decode::history(self, plan, log, cut_off)
    }
}
