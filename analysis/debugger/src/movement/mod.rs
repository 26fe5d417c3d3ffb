//! Changes of position, within a thread and across threads and launches.

pub(crate) mod continuing;
pub(crate) mod focus;
pub(crate) mod stepping;
pub(crate) mod travel;
