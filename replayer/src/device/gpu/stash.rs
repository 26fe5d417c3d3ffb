//! Restore points in device memory.

use rewarp_trace::Span;

use super::Gpu;
use crate::Error;
use crate::device::{Device, Stash};

impl Stash for Gpu {
    fn stash(&mut self, slot: usize, spans: &[Span]) -> Result<bool, Error> {
        self.memory.map_stash(slot, spans)?;
        let Some(places) = self.memory.stash_places(slot) else { return Ok(false) };
        places.into_iter().try_for_each(|(span, copy)| self.copy(copy, span)).map(|()| true)
    }

    fn unstash(&mut self, slot: usize) -> Result<bool, Error> {
        let Some(places) = self.memory.stash_places(slot) else { return Ok(false) };
        places
            .into_iter()
            .try_for_each(|(span, copy)| self.copy(span.start, Span::new(copy, span.len)))
            .map(|()| true)
    }

    fn discard(&mut self, slot: usize) -> Result<(), Error> {
        self.memory.unmap_stash(slot)
    }
}
