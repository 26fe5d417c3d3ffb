//! What the debugger adds to an indexed history: frames, memory as it was at a step, and one order of all steps.

pub(crate) mod block;
pub(crate) mod lines;
pub(crate) mod memory;
pub(crate) mod program;
pub(crate) mod schedule;
pub(crate) mod timeline;
