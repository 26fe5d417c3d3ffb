//! How a trace is stored: its frames, and the reading and writing of them.

pub(crate) mod batch;
pub(crate) mod catalog;
pub(crate) mod events;
pub(crate) mod frame;
pub(crate) mod hash_point;
pub(crate) mod index;
pub(crate) mod reader;
pub(crate) mod source;
pub(crate) mod stretches;
pub(crate) mod summary;
pub(crate) mod withheld;
pub(crate) mod writer;
