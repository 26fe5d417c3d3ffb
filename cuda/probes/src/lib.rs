//! Rewrites a cubin so that it runs at the recorded addresses ([`place`]) and logs what it does
//! ([`Kernel::probe`]), and decodes the log. The kernel's own instructions are moved, never recompiled.
//!
//! A rewritten function has a *table* with one slot for each original instruction, at its original
//! offset, followed by *stubs*. A slot branches to its instruction's stub, and each stub runs on into the
//! next. So return addresses, jump tables and function pointers keep their values. Blocks that are not in
//! focus run a second copy, which has no logging.

mod attributes;
mod code;
mod decode;
mod delay;
mod elf;
mod guard;
pub mod journal;
mod kernel;
mod layout;
mod listing;
mod pass;
mod plan;
mod record;
mod search;
mod tap;
mod wgmma;
mod wheel;

pub use decode::Stream;
pub use delay::Delays;
pub use guard::{GRANULE, GRANULES, OFFENDER_LIST_LEN, TABLE_LEN, WINDOW_LEN, read_offenders};
pub use kernel::Kernel;
pub use layout::place;
pub use listing::Disassembler;
pub use pass::Pass;
pub use plan::{Guard, Log, Plan, SCRATCH_LEN};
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
