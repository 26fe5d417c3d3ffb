//! What a front end can ask about the present position.

pub(crate) mod examine;
pub(crate) mod inspect;
pub(crate) mod line_values;
pub(crate) mod location;
pub(crate) mod numbers;
pub(crate) mod outline;
pub(crate) mod threads;
