//! A call as recording and rerunning both see it: who makes it, what for, and what it stores for the program.
//! The two must agree on all of that, so it is worked out in one place.

mod operation;
pub mod questions;
mod role;
pub mod threads;

pub use operation::{CallArgs, Operation, Pack, Returns, Subject};
pub use role::Role;
