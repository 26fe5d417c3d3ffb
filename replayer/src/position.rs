//! Places in the order in which the GPU ran the events.

use rewarp_trace::{Event, Position};
use serde::{Deserialize, Serialize};

/// The place before an event in the GPU's order. A [`Position`] is one in the order of the calls, which is the trace's
/// own. The two differ where one stream overtook another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunPosition {
    /// How many events ran earlier.
    pub rank: u64,
    /// A launch's own number, which never changes. For other events it is one more than the highest that has run.
    pub launch: u64,
}

impl RunPosition {
    /// For a place that no work overtakes, such as a hash point or an end of the trace. Both orders agree there.
    pub fn at_rest(Position { event, launch }: Position) -> Self {
        RunPosition { rank: event, launch }
    }

    /// The reverse of [`RunPosition::at_rest`], for such a place.
    pub fn in_trace(self) -> Position {
        Position { event: self.rank, launch: self.launch }
    }

    pub fn pass(&mut self, event: &Event) {
        self.rank += 1;
        self.launch += u64::from(matches!(event, Event::Launch(_)));
    }
}
