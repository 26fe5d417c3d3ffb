//! Breakpoints and watchpoints, and the search for their hits.

pub(crate) mod between_launches;
pub(crate) mod breakpoint;
pub(crate) mod device_condition;
pub(crate) mod matcher;
pub(crate) mod prefilter;
pub(crate) mod target;
pub(crate) mod watch;
