//! What the recorder knew of a process before its first event.

use serde::{Deserialize, Serialize};

use crate::file::frame::{Frame, Key, Kind};
use crate::{Error, Trace, Writer};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Invocation {
    /// When `rewarp record` began, in microseconds since 1970.
    pub began: u64,
    /// If the process is one of several ranks.
    pub job: Option<Job>,
    /// The variables whose values are blanked. `None` if secrets were kept.
    pub blanked: Option<Vec<String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub ranks: u32,
    /// The launcher's name for it, if it has one.
    pub id: Option<String>,
    /// The launcher started `rewarp record`, and not the other way round.
    pub has_recorder_per_rank: bool,
}

impl Trace {
    /// `None` for a pack, and before format 4.
    pub fn invocation(&self) -> Result<Option<Invocation>, Error> {
        self.invocation_frame().map(|offset| Frame::whole_at(self.file(), offset)?.value()).transpose()
    }
}

impl Writer {
    pub fn add_invocation(&mut self, invocation: &Invocation) -> Result<(), Error> {
        self.write_value(Kind::INVOCATION, Key::default(), invocation)
    }
}
