//! The library that `rewarp record` preloads. It is a guest in another's process, and keeps these rules.
//!
//! - **Results.** Every call goes on to the driver with its own arguments, and returns what the driver
//!   returned. The exceptions are managed memory, which `pager` serves, and the device memory that
//!   checkpoints and the tail borrow, which `state::drain` hides. Pools and virtual memory are made exportable.
//! - **Re-entry.** Calls made from inside a hook, by the driver or by a tool, are not recorded.
//! - **Locking.** One lock orders the log. It is never held across a call that waits for the GPU, since
//!   that work may wait for another thread.
//! - **Panics** never reach the program. The recording ends, says why, and the program goes on.
//! - **Fork.** The child cannot use CUDA, so it records nothing and lets go of the collector.
//! - **Teardown.** Nothing depends on it: an event is safe once it is in the ring.
//!
//! From the top down, each using only what follows: `interpose` gets the calls; `hooks` decodes their arguments;
//! `call` hands them on; `rerun` answers them from a trace, in place of the first of those rules; `recording` turns
//! them into events; `state` has the recording's parts; `api_log` describes a call; `host` and `caller` reach into
//! the program's process. `pager` stands apart, since signals and host functions enter it from below.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64", target_env = "gnu")))]
compile_error!("the shim needs x86-64 Linux with glibc");

mod api_log;
mod call;
mod caller;
mod hooks;
mod host;
mod interpose;
mod mode;
mod pager;
mod real;
mod recording;
mod rerun;
mod state;
mod wait;
