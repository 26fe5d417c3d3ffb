//! Runs of a launch that tell which memory it accesses.

use rewarp_probes::Unmarked;
use rewarp_trace::SpanSet;
use rewarp_trace::history::AccessKind;
use serde::{Deserialize, Serialize};

use super::{Call, Finish};
use crate::Error;

#[derive(Default, Serialize, Deserialize)]
pub struct Footprint {
    /// In pieces of [`rewarp_probes::Marks::PIECE`]. An access that faults counts.
    pub touched: SpanSet,
    pub unmarked: Unmarked,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Accesses {
    All,
    /// Atomics count as both of these.
    Loads,
    Stores,
}

impl Accesses {
    pub fn include(self, kind: AccessKind) -> bool {
        !matches!((self, kind), (Self::Loads, AccessKind::Store) | (Self::Stores, AccessKind::Load))
    }
}

pub trait Surveying {
    /// It may leave out what is not `within`. A launch that faults may give nothing, unless `faults` foretold it.
    fn footprint(
        &mut self,
        call: &Call<'_>,
        within: &SpanSet,
        accesses: Accesses,
        faults: bool,
    ) -> Result<(Option<Footprint>, Finish), Error>;
}
