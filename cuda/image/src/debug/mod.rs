//! Source lines and variables.

mod names;

pub use names::{full_name, short_name};
