//! What a trace that was cut out of another says of itself.

use serde::{Deserialize, Serialize};

use crate::history::Fidelity;
use crate::{Catalog, Error, Event, KernelId, KernelInfo, Position, SpanSet, Trace};

/// The second event of a pack; the first is the place of its checkpoint. Its hash points were made by replaying the
/// recording, so they are worth no more than `fidelity`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pack {
    /// Of the whole recording.
    pub run_launches: u64,
    /// The program had this memory too. Its contents are unknown, and the pack does not map it.
    pub left_out: SpanSet,
    /// Of the replay that gave the pack its states.
    pub fidelity: Fidelity,
    /// The recording had a checkpoint before the first launch.
    pub starts_recorded: bool,
    /// How many launches the program had made when it was told of the fault, if the pack has that.
    pub launches_before_error: Option<u64>,
    pub trial: Option<Trial>,
}

/// Other code has taken the place of the recorded code, so only the first state is of the past.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    /// The name of the file that the code came from.
    pub image: String,
    /// The symbols of the kernels that were replaced.
    pub kernels: Vec<String>,
}

impl Trial {
    pub fn label(&self) -> String {
        format!("a trial of {}, not the recorded run", self.image)
    }
}

impl Catalog {
    /// The kernels that have an image. A pack has others too, which only count earlier launches.
    pub fn kernels_at_hand(&self) -> impl Iterator<Item = (KernelId, &KernelInfo)> {
        (0..)
            .map(KernelId)
            .zip(&self.kernels)
            .filter(|(_, kernel)| self.module(kernel.module).image.size() > 0)
    }
}

impl Trace {
    /// [`Trace::fidelity`], after some further events.
    pub fn live_events_after(
        &self,
        at: Position,
        later: impl Iterator<Item = Event>,
    ) -> Result<Vec<Event>, Error> {
        Ok(crate::file::summary::LiveState::from_iter(self.live_events(at)?.into_iter().chain(later))
            .events())
    }

    /// `None` for a recording.
    pub fn pack(&self) -> Result<Option<Pack>, Error> {
        for item in self.lean_events(0).take(if self.start().event > 0 { 2 } else { 0 }) {
            if let (_, Event::Pack(pack)) = item? {
                return Ok(Some(*pack));
            }
        }
        Ok(None)
    }
}
