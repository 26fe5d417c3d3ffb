//! Runs of a launch on changed inputs, which show what a result depends on where probes cannot.

use rewarp_trace::{Span, SpanSet};
use serde_bytes::ByteBuf;

use super::Session;
use crate::device::Timeouts;
use crate::worker::request;
use crate::{Error, launches};

impl Session {
    /// The mapped memory that a launch may read, through tensor copies and textures too.
    pub fn reach(&mut self, launch: u64) -> Result<SpanSet, Error> {
        let mapped = self.trace.address_space(launches::get(&self.trace, launch)?.0)?.mapped;
        let touched = self.touched(launch)?;
        Ok(touched.iter().flat_map(|span| mapped.within(span)).collect())
    }

    /// What a launch leaves in `result` if `zeroed`, a part of its [`Session::reach`], holds zeros when it begins. `None` if
    /// it then fails, or does not end soon, as when it waits for a flag that was set.
    pub fn run_with_zeros(
        &mut self,
        launch: u64,
        zeroed: Vec<Span>,
        result: Span,
    ) -> Result<Option<Vec<u8>>, Error> {
        let timeouts = Timeouts { short_from: Some(launch), ..self.timeouts };
        Ok(self
            .ask_within(timeouts, &request::RunWithZeros { launch, zeroed, result })?
            .map(ByteBuf::into_vec))
    }
}
