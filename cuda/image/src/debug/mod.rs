//! Source lines and variables.
