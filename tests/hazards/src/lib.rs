//! Checks machine code with no GPU.
//!
//! The hardware does not track dependencies between instructions. One with a fixed latency must be followed by enough
//! cycles of stall; one with a varying latency must signal a scoreboard, and its dependents must wait for that. A
//! *hazard* is a path through the code on which neither holds.
//!
//! [`inspect`] has nvdisasm read a cubin, and finds the hazards in it. Its own check is that it finds none in what ptxas
//! writes. The program `rewarp-hazards` probes and inspects every kernel of a library.

mod inspection;
mod instruction;
mod latency;
pub mod life_ranges;
mod paths;
pub mod plans;
mod units;

pub use inspection::{Finding, Report, inspect};
pub use paths::Kind;
