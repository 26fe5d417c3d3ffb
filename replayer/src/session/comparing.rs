//! What it takes to compare one trace with another.

use std::ops::Range;

use rewarp_image::Variation;
use rewarp_trace::{KernelId, Position, Span};

use super::Session;
use super::evidence::{variation_of, with_code};
use crate::recording::last_hash_point;
use crate::worker::request;
use crate::{Divergence, Error, RunPosition};

impl Session {
    /// The hash of each span before any event, which does not depend on where the span lies. None is longer than a page,
    /// and one that is not mapped has the hash 0. Also how replay has differed from the recording on its way there.
    pub fn hashes_at(
        &mut self,
        at: RunPosition,
        spans: Vec<Span>,
    ) -> Result<(Vec<u64>, Option<Divergence>), Error> {
        self.ask_in_matching_order(&request::HashAt { at, spans }, |(_, it)| it.as_ref()?.unexplained_at())
    }

    /// Replays up to an event while `other` runs. A launch that may fault or hang is not risked beside other work.
    pub fn seek_while<T>(&mut self, at: RunPosition, other: impl FnOnce() -> T) -> T {
        let is_safe = at.launch <= last_hash_point(&self.trace).launch;
        let has_set_out = is_safe && self.ask(&request::SetOut { at }).is_ok();
        let outcome = other();
        has_set_out.then(|| self.ask(&request::Arrive {}));
        outcome
    }

    /// If work overtakes this place: the nearest places before and after it that none does.
    pub fn overtaking_around(&self, at: Position) -> Result<Option<Range<Position>>, Error> {
        let end = self.trace.catalog().end;
        if self.trace.catalog().streams == 0 || at.event >= end.event {
            return Ok(None);
        }
        let window = self.ordering.plan.borrow_mut().window_around(&self.trace, at.event)?;
        let place = |event| {
            Ok::<_, Error>(self.trace.lean_events(event).next().transpose()?.map_or(end, |(at, _)| at))
        };
        window.map(|it| Ok(place(it.start)?..place(it.end)?)).transpose()
    }

    /// Where each parameter lies among a launch's bytes, if the kernel's image says.
    pub fn parameter_places(&self, kernel: KernelId) -> Option<Vec<Range<usize>>> {
        with_code(&self.trace, kernel, |code, name| code.parameters(name).ok()?)
    }

    /// Whether it adds floats atomically, uses an atomic's result, or reads a clock.
    pub fn may_not_repeat(&self, kernel: KernelId) -> bool {
        variation_of(&self.trace, kernel) != Variation::None
    }
}
