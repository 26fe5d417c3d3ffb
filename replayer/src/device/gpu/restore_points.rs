//! Restore points in device memory.

use std::time::Duration;

use rewarp_trace::Span;

use super::Gpu;
use crate::Error;
use crate::device::{Device, RestorePointStore};

impl RestorePointStore for Gpu {
    fn save_restore_point(&mut self, slot: usize, spans: &[Span]) -> Result<bool, Error> {
        self.save_restore_point_with_host(slot, spans, Duration::ZERO)
    }

    fn save_restore_point_with_host(
        &mut self,
        slot: usize,
        spans: &[Span],
        worth: Duration,
    ) -> Result<bool, Error> {
        self.memory.map_restore_point(slot, spans, worth)?;
        let Some(places) = self.memory.restore_point_places(slot) else { return Ok(false) };
        places.into_iter().try_for_each(|(span, copy)| self.copy(copy, span)).map(|()| true)
    }

    fn load_restore_point(&mut self, slot: usize) -> Result<bool, Error> {
        let Some(places) = self.memory.restore_point_places(slot) else { return Ok(false) };
        places
            .into_iter()
            .try_for_each(|(span, copy)| self.copy(span.start, Span::new(copy, span.len)))
            .map(|()| true)
    }

    fn discard(&mut self, slot: usize) -> Result<(), Error> {
        self.memory.unmap_restore_point(slot)
    }
}
