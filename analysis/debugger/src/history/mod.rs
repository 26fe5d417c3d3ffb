//! One block's history, indexed by thread, by time and by address.

pub(crate) mod block;
pub(crate) mod memory;
pub(crate) mod order;
pub(crate) mod program;
pub(crate) mod schedule;
pub(crate) mod timeline;
