//! The words and JSON in which the command gives its results, for the Python package to give them in the same way.

pub use crate::check::views as checked;
pub use crate::doctor::prove as prove_gpu;
pub use crate::explain::views as explained;
pub use crate::output::comparison::{json as diff_json, lines as diff_lines};
pub use crate::output::line::Line;
pub use crate::output::names::tensor_json;
pub use crate::output::sites::Follower;
pub use crate::output::text::{ending, fidelity, plain};
pub use crate::session::trace_warnings;
