//! Finds a source's rounder, by hashing what it and the next launches point to, before and after each.
//!
//! A launch counts as the rounder if it has a pointer into something large that the source wrote, and itself writes about
//! half as much. A wrong guess costs only a sketch that replay has no use for.
//!
//! The first launch of a shape needs its sketch too, so a study cannot be left for later as a survey is. It waits for the
//! GPU to fall idle, for a bounded time, and then has nothing under way that could outlive the memory that it reads.

use std::ops::RangeInclusive;
use std::time::Duration;

use rewarp_driver::abi::Handle;
use rewarp_trace::{Span, page};

use super::places::{Extent, Key, Place, words_of};
use crate::mode;
use crate::state::results::Results;
use crate::state::results::footprints::Region;
use crate::wait::within;

/// The disk has room for smaller ones, at any pace at which a sketch would help.
pub const MIN_ACCUMULATOR: u64 = 128 << 10;
const MAX_ACCUMULATOR: u64 = 2 << 30;
/// How many times as large as the output an accumulator is. It is 2 for 16 bits out of 32, and padding adds to that.
const NARROWING: RangeInclusive<f64> = 1.5..=8.0;
/// Of the launches that have a pointer into a source's large writes, so many are tried.
const FOLLOWERS: u32 = 3;
/// A follower's memory is hashed in pieces of this share of the source's largest write, within these bounds. An edge is
/// one piece.
const PIECE: (u64, u64, u64) = (1024, 512, 16 << 10);
const MAX_PIECES: u64 = 1 << 18;
/// The host can be a whole step ahead of the GPU. After this long, the GPU may be waiting for the host. The second
/// is for the emulator, whose launches take far longer.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(10));

/// Regions of a launch, each with the hashes of its pieces.
pub struct Hashed {
    piece: u64,
    regions: Vec<Region>,
    hashes: Vec<u64>,
}

/// From the first piece of a region that has changed to the last.
#[derive(Clone, Copy)]
struct Written {
    region: Region,
    span: Span,
}

pub struct Study {
    written: Vec<Written>,
    followers_left: u32,
}

impl Written {
    fn is_large_and_given(&self, parameters: &[u8]) -> bool {
        let reach = Span::between(self.region.span.start, self.span.end());
        self.span.len >= MIN_ACCUMULATOR && words_of(parameters).any(|word| reach.contains(word))
    }

    fn extent(&self, span: Span, parameters: &[u8]) -> Extent {
        Extent::of(span, self.region.word.unwrap_or(0), parameters)
    }

    /// Sums of 0 change nothing, so an accumulator reaches at least from the rounder's pointer to twice its output.
    fn as_accumulator(&self, of_rounder: &[u8], output_len: u64) -> Span {
        let pointers = words_of(of_rounder).filter(|&word| self.region.span.contains(word));
        let start = pointers.fold(self.span.start, u64::min);
        Span::between(start, self.span.end().max(start + 2 * output_len).min(self.region.span.end()))
    }
}

impl Study {
    pub fn concerns(&self, parameters: &[u8]) -> bool {
        self.followers_left > 0 && self.written.iter().any(|it| it.is_large_and_given(parameters))
    }

    /// If the follower, which has written `outputs` and was hashed in pieces of that length, looks like a rounder.
    fn place(
        &self,
        of_source: &[u8],
        (rounder, of_rounder): (Handle, &[u8]),
        mut outputs: Vec<Written>,
        piece: u64,
    ) -> Option<Place> {
        // It may clear the accumulator for the next step.
        outputs.retain(|output| self.written.iter().all(|it| it.span.intersection(output.span).is_none()));
        let largest = outputs.iter().map(|it| it.span.len).max()?;
        let is_accumulator = |it: &&Written| {
            it.is_large_and_given(of_rounder) && NARROWING.contains(&(it.span.len as f64 / largest as f64))
        };
        let accumulators: Vec<_> = self.written.iter().filter(is_accumulator).collect();
        let (wide, narrow): (u64, u64) =
            (accumulators.iter().map(|it| it.span.len).sum(), outputs.iter().map(|it| it.span.len).sum());
        if !NARROWING.contains(&(wide as f64 / narrow as f64)) {
            return None;
        }
        let whole =
            |it: &Written| it.extent(it.as_accumulator(of_rounder, largest.saturating_sub(piece)), of_source);
        let accumulators: Vec<_> = accumulators.into_iter().map(whole).collect();
        let written = self.written.iter().map(|it| it.extent(it.span, of_source)).chain(accumulators.clone());
        let (mut summed, mut edges) = (Vec::new(), Vec::new());
        for output @ Written { region, span } in outputs {
            // Output that begins at its pointer has no neighbour in its first piece.
            let start =
                if span.start == region.span.start { span.start } else { span.end().min(span.start + piece) };
            let end = start.max(span.start + (span.len - 1) / piece * piece);
            let extent = |(start, end): (u64, u64)| {
                (start < end).then(|| output.extent(Span::between(start, end), of_rounder))
            };
            summed.extend(extent((start, end)));
            edges.extend([(span.start, start), (end, span.end())].into_iter().filter_map(extent));
        }
        Some(Place { rounder, written: written.collect(), accumulators, summed, edges })
    }
}

fn pieces_of(region: &Region, piece: u64) -> impl Iterator<Item = Span> {
    let span = region.span;
    (span.start..span.end())
        .step_by(piece as usize)
        .map(move |start| Span::between(start, span.end().min(start + piece)))
}

impl Results<'_> {
    /// Just before the driver gets a source. `None` if it cannot be studied now.
    pub(super) fn begin_study(&mut self, key: Key, parameters: &[u8]) -> Option<Hashed> {
        let sketches = &mut self.state.sketches;
        if !sketches.budget.admits_study(sketches.places.is_promising(key), self.schedule.age()) {
            return None;
        }
        let before = self.hash_regions(parameters, MAX_ACCUMULATOR, page::SIZE);
        // One that has failed counts too, or it would be tried at every launch.
        self.state.sketches.places.note_study(key);
        before
    }

    /// Just after.
    pub(super) fn study_source(&mut self, before: Hashed) -> Option<Study> {
        Some(Study { written: self.written_since(&before)?, followers_left: FOLLOWERS })
    }

    /// Just before the driver gets a launch that the study of the source with this index concerns.
    pub(super) fn hash_before_follower(&mut self, index: usize, parameters: &[u8]) -> Option<Hashed> {
        let study = self.state.sketches.sources[index].study.as_mut()?;
        study.followers_left -= 1;
        let largest = study.written.iter().map(|it| it.span.len).max()?;
        let piece = (largest / PIECE.0).next_power_of_two().clamp(PIECE.1, PIECE.2);
        // Output that reaches as far as the accumulator is no narrower, so there is no need to look beyond.
        self.hash_regions(parameters, largest, piece)
    }

    /// Just after.
    pub(super) fn study_follower(&mut self, index: usize, kernel: Handle, parameters: &[u8], before: Hashed) {
        let Some(outputs) = self.written_since(&before) else { return };
        let (source, places) = (&self.state.sketches.sources[index], &mut self.state.sketches.places);
        let place =
            |study: &Study| study.place(&source.parameters, (kernel, parameters), outputs, before.piece);
        if let Some(place) = source.study.as_ref().and_then(place) {
            places.insert(source.key, place, &source.parameters);
            self.load_sketcher();
        }
    }

    /// Up to `reach` bytes from each pointer on.
    fn hash_regions(&mut self, parameters: &[u8], reach: u64, piece: u64) -> Option<Hashed> {
        let mut regions = self.regions_of(parameters);
        regions.iter_mut().for_each(|region| region.span.len = region.span.len.min(reach));
        let len: u64 = regions.iter().map(|region| region.span.len).sum();
        let piece = piece.max((len / MAX_PIECES).next_power_of_two());
        let hashes = (piece <= page::SIZE).then(|| self.hash_when_idle(&regions, piece))??;
        Some(Hashed { piece, regions, hashes })
    }

    fn written_since(&mut self, before: &Hashed) -> Option<Vec<Written>> {
        let after = self.hash_when_idle(&before.regions, before.piece)?;
        let mut have_changed = before.hashes.iter().zip(after).map(|(before, after)| *before != after);
        let written = before.regions.iter().filter_map(|&region| {
            let changed = pieces_of(&region, before.piece).filter(|_| have_changed.next() == Some(true));
            let span = changed.reduce(|first, last| Span::between(first.start, last.end()))?;
            Some(Written { region, span })
        });
        Some(written.collect())
    }

    fn hash_when_idle(&mut self, regions: &[Region], piece: u64) -> Option<Vec<u64>> {
        if self.gpu.unlogged_calls > 0 || !self.gpu.streams.may_ask() {
            return None;
        }
        let patience = if mode::is_emulated() { PATIENCE.1 } else { PATIENCE.0 };
        // A fault ends the wait too, and the program gets it from its own next call.
        if !within(patience, || self.gpu.all_idle() != Ok(false)) || self.gpu.all_idle() != Ok(true) {
            self.state.sketches.budget.study_failed(self.schedule.age());
            self.state.sketches.sources.iter_mut().for_each(|source| source.study = None);
            return None;
        }
        let (began, pieces) = (self.schedule.age(), regions.iter().flat_map(|it| pieces_of(it, piece)));
        let hashes = self.gpu.hash_pages(&Vec::from_iter(pieces.map(|it| (it.start, it.len))), self.log);
        self.state.sketches.budget.studied(began, self.schedule.age());
        hashes
    }
}
