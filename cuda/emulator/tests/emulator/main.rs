//! The emulator on what real compilers emit. Single instructions are checked in `tests/conformance`.

mod damaged;
mod faults;
mod kernels;
mod memory;
mod programs;
mod rig;
mod schedule;
mod triton;
