//! What is inside a fatbin, a cubin or PTX text: code, parameters, variables, source lines.

pub mod debug;
pub mod ptx;
