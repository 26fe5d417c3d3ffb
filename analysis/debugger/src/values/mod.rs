//! Values: where they are kept, how they are read, and how they are shown.

pub(crate) mod format;
pub(crate) mod library;
pub(crate) mod source;
pub(crate) mod value;
pub(crate) mod variables;
