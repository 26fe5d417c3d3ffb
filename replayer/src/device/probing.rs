//! Runs of a launch that are watched.

use rewarp_trace::history::Offender;
use rewarp_trace::{Dim3, History};
use serde::{Deserialize, Serialize};

use super::{Call, Finish};
use crate::Error;

/// Whose history is wanted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Focus {
    pub block: Dim3,
    /// Give this warp the whole log. Other threads get no steps, and end as `LogFull`.
    pub warp: Option<u32>,
    /// How a plain run of the launch finished.
    pub expected: Finish,
    /// Threads of this block are known to cause the fault.
    pub has_offenders: bool,
}

pub trait Probing {
    /// Runs a launch that is known to fault. Gives the threads that cause it, and how many there were if
    /// the list is cut short.
    fn offenders(&mut self, call: &Call<'_>) -> Result<(Vec<Offender>, u64), Error>;
    fn capture(&mut self, call: &Call<'_>, focus: Focus) -> Result<(History, Finish), Error>;
}
