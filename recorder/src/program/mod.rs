//! The recorded program's processes: starting them, watching them and ending them.

pub(crate) mod deadline;
pub(crate) mod running;
pub(crate) mod signals;
pub(crate) mod staging;
pub(crate) mod unrecorded;
