//! Runs PTX on the CPU. `docs/internals/emulator.md` says in which order.
//!
//! Map [`Memory`] where you like, [`Module::load`] parsed PTX into it, and [`Kernel::run`] launches:
//!
//! ```
//! use rewarp_emulator::{Ending, Launch, Memory, Module, Options, Placement, Probe};
//! use rewarp_trace::{Dim3, Span};
//!
//! let ptx = rewarp_image::ptx::Module::parse(
//!     ".version 8.0 .target sm_80 .address_size 64
//!      .entry count(.param .u64 total) {
//!          .reg .b64 address;
//!          ld.param.u64 address, [total];
//!          red.global.add.u32 [address], 1;
//!          ret;
//!      }",
//! )?;
//! let (memory, total) = (Memory::new(), 0x7000_0000_u64);
//! memory.map(Span::new(total, 2 << 20))?;
//! let kernel = Module::load(ptx, &memory, Placement::default())?.kernel("count")?;
//!
//! let (grid, block) = (Dim3::new(3, 1, 1), Dim3::new(40, 1, 1));
//! let launch = Launch { grid, block, shared_bytes: 0, parameters: &total.to_le_bytes(), cooperative: false };
//! let probe = Some(Probe { block: Dim3::new(2, 0, 0), warp: None, budget: 1 << 20 });
//! let report = kernel.run(&launch, &Options { probe, ..Options::default() })?;
//!
//! let mut bytes = [0; 4];
//! memory.read(total, &mut bytes)?;
//! assert_eq!((report.ending, u32::from_le_bytes(bytes)), (Ending::Finished, 120));
//! assert_eq!(report.history.unwrap().threads[39].steps, [0, 1, 2]);
//! # Ok::<(), rewarp_emulator::Error>(())
//! ```
//!
//! - All three types are cheap handles that are `Send` and `Sync`. `run` blocks; for streams, call it on
//!   several threads.
//! - The same memory, launch and [`Options`] give the same memory, text and [`Report`], whatever the
//!   number of cores, and with or without a [`Probe`].
//! - A kernel's fault is an [`Ending`], with every offender. An instruction that the emulator lacks is
//!   [`Error::Unsupported`], and only when a thread reaches it.
//! - In a history, `Code::image` is the PTX text and an instruction's `offset` is its ordinal.
//!   Loads of the kernel's own parameters are not logged as accesses; `.const` memory counts as global.

mod error;
pub mod exclusive;
mod flow;
mod isa;
mod kernel;
mod layout;
mod link;
mod memory;
mod module;
mod run;
mod runtime;

pub use error::Error;
pub use kernel::{Caveat, Ending, Kernel, Launch, Options, Output, Probe, Report, Sink, Unfinished};
pub use memory::{Change, Memory};
pub use module::{Module, Placement};
pub use run::{Follower, Observer, Phase, Sight};

/// How many multiprocessors kernels see. As many blocks as fit an H100's can wait for each other.
pub const MULTIPROCESSORS: u32 = layout::MULTIPROCESSORS;
