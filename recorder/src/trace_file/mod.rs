//! A recording's file: its name, its size cap, and copies of it while it grows.

pub(crate) mod names;
pub(crate) mod replacing;
pub(crate) mod retention;
pub(crate) mod sizes;
pub(crate) mod snapshot;
mod thinning;
