//! Values: where they are kept, how they are read, and how they are shown.

pub(crate) mod format;
pub(crate) mod line_values;
pub(crate) mod location;
pub(crate) mod scene;
pub(crate) mod value;
pub(crate) mod variables;
