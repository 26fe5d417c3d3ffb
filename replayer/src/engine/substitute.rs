//! Where the emulator cannot repeat what a GPU did, the recording takes its place.

use rewarp_trace::Span;

use super::ReplayEngine;
use super::apply::Halt;
use crate::Error;
use crate::RunPosition;
use crate::recording::checkpoints;

/// Launches that were not run, because a checkpoint has their results.
pub struct Skipped {
    /// All that came before had been checked up to here.
    pub from: RunPosition,
    pub launches: u64,
    /// For the first of them.
    pub cause: String,
}

impl ReplayEngine<'_> {
    /// Runs to the end of the trace or a hole, or to a divergence that other arithmetic does not explain.
    pub(super) fn run_all(&mut self) -> Result<(Halt, Option<Skipped>), Error> {
        let mut skipped = None;
        loop {
            let halt =
                self.run_until(|it, _| it.state.divergence.as_ref().is_some_and(|it| it.drift.is_none()));
            if let Err(Error::NotKept(_)) = halt {
                return Ok((Halt::Asked, skipped));
            }
            let (Err(Error::NeedsGpu(cause)), at) = (&halt, self.state.next) else {
                return Ok((halt?, skipped));
            };
            let Some(checkpoint) = checkpoints(self.trace).find(|&it| it > at) else {
                return Ok((halt?, None));
            };
            let first = Skipped { from: self.state.checked_at, launches: 0, cause: cause.clone() };
            skipped.get_or_insert(first).launches += checkpoint.launch.saturating_sub(at.launch);
            self.restore_from(self.state.clone(), checkpoint)?;
        }
    }

    /// Whether differences are now put down to arithmetic, and measured.
    pub(super) fn is_drifting(&self) -> bool {
        self.state.divergence.as_ref().is_some_and(|divergence| divergence.drift.is_some())
    }

    /// Compares memory at `address` with recorded bytes.
    pub(super) fn measure_drift(&mut self, address: u64, recorded: &[u8]) -> Result<(), Error> {
        let span = Span::new(address, recorded.len() as u64);
        let replayed = self.device.read(span)?;
        let Some(drift) = self.state.divergence.as_mut().and_then(|it| it.drift.as_mut()) else {
            return Ok(());
        };
        drift.causes.clone_from(&self.state.caveats);
        let inner = self.state.space.allocations.starts_in(span).map(|start| (start - address) as usize);
        let bounds: Vec<_> = [0].into_iter().chain(inner).chain([recorded.len()]).collect();
        for &[start, end] in bounds.array_windows() {
            drift.measure(address + start as u64, &recorded[start..end], &replayed[start..end]);
        }
        Ok(())
    }

    /// Measures the pages that differ from a checkpoint, and gives them its bytes.
    pub(super) fn correct(&mut self, pages: &[Span]) -> Result<(), Error> {
        for &page in pages {
            let saved = self.saved.get(&page.start).map(|data| self.trace.bytes(data)).transpose()?;
            let mut recorded = saved.unwrap_or_default();
            recorded.resize(page.len as usize, 0);
            self.measure_drift(page.start, &recorded)?;
            self.device.write(page.start, &recorded)?;
        }
        if let Some(drift) = self.state.divergence.as_mut().and_then(|it| it.drift.as_mut()) {
            drift.corrections += u64::from(!pages.is_empty());
        }
        Ok(())
    }
}
