//! Adds up what the parts of a smaller trace would take, and picks those that get a share of it.

use std::collections::BinaryHeap;
use std::ops::Range;

use rewarp_trace::{ChunkId, Error, Event, HashPointInfo, Position, ResultsBatch, Trace, Trigger};
use rustc_hash::{FxHashMap, FxHashSet};

/// Of the target, for checkpoints of the host. The newest is kept whatever it takes.
const HOST_SHARE: u64 = 4;
/// Of the target, for tails, and again for other results. A last state is kept whatever it takes.
const RESULTS_SHARE: u64 = 3;

/// What is kept of the results and triggers.
#[derive(Default)]
pub struct Kept {
    pub batches: Vec<ResultsBatch>,
    pub triggers: Vec<Trigger>,
    /// Those that lead up to triggers.
    pub checkpoints: Vec<HashPointInfo>,
}

/// Adds up what parts of a trace take, counting each chunk once.
pub struct SizeCounter<'a> {
    trace: &'a Trace,
    counted: FxHashSet<ChunkId>,
    /// What is still to be counted of the events, oldest first: a number, a size, and a chunk that is last used there.
    events: Vec<(u64, u64, Option<ChunkId>)>,
    pub total: u64,
}

impl<'a> SizeCounter<'a> {
    /// They begin with the images and sources, which are always kept.
    pub fn new(trace: &'a Trace) -> Result<Self, Error> {
        let mut last_uses = FxHashMap::default();
        for stretch in trace.stretches() {
            visit_chunks(trace, stretch, |at, id| _ = last_uses.insert(id, at))?;
        }
        let frames = trace.event_sizes()?.into_iter().map(|(at, size)| (at.event, size, None));
        let mut events: Vec<_> =
            frames.chain(last_uses.into_iter().map(|(id, at)| (at, 0, Some(id)))).collect();
        events.sort_unstable_by_key(|&(event, ..)| event);
        let mut sizes = SizeCounter { trace, counted: FxHashSet::default(), events, total: 0 };
        trace.catalog().data().try_for_each(|data| sizes.add(0, data.chunks()))?;
        Ok(sizes)
    }

    pub fn add(&mut self, size: u64, chunks: &[ChunkId]) -> Result<(), Error> {
        self.total += size;
        for &id in chunks.iter().filter(|&&id| self.counted.insert(id)) {
            self.total += self.trace.chunk_size(id)?;
        }
        Ok(())
    }

    pub fn add_events_from(&mut self, start: Position) -> Result<(), Error> {
        while let Some((_, size, chunk)) = self.events.pop_if(|(event, ..)| *event >= start.event) {
            self.add(size, chunk.as_slice())?;
        }
        Ok(())
    }

    /// The events from `start` on, without their inputs and outputs.
    pub fn add_frames_from(&mut self, start: Position) {
        let frames = self.events.extract_if(.., |(_, _, chunk)| chunk.is_none());
        self.total +=
            frames.filter(|&(event, ..)| event >= start.event).map(|(_, size, _)| size).sum::<u64>();
    }

    /// For each trigger after which the run went on, earliest first: the stretch that leads up to it, if that fits.
    /// The first may take all that is left of the target, since it has a whole checkpoint.
    pub fn add_triggered_stretches(
        &mut self,
        triggers: &[Trigger],
        first: Position,
        target: u64,
    ) -> Result<Vec<Range<Position>>, Error> {
        let (trace, limit, mut chosen) = (self.trace, self.total + target / RESULTS_SHARE, Vec::new());
        for trigger in triggers.iter().filter(|it| !it.cause.ends_run()) {
            let last = trigger.tail.map_or(trigger.at.launch, |tail| tail.end);
            let around = trace.stretch_of(last.saturating_sub(1));
            // The hashes after it verify it.
            let hashes =
                trace.catalog().hash_points.iter().find(|it| it.at >= trigger.at && it.at.launch >= last);
            let verified = hashes.map(|it| Position { event: it.at.event + 1, ..it.at });
            let ends = [verified.unwrap_or(around.end), trigger.at].map(|end| end.min(around.end));
            let starts = trigger.tail.map(|tail| tail.start).into_iter().chain(starts_before(trace, trigger));
            let candidates = starts.flat_map(|start| ends.map(|end| start..end));
            for stretch in candidates.filter(|it| it.start >= first && !it.is_empty()) {
                let mut part =
                    trace.parts_of_hash_point(HashPointInfo { at: stretch.start, checkpoint: true })?;
                visit_chunks(trace, stretch.clone(), |_, id| part.1.push(id))?;
                if self.add_within(if chosen.is_empty() { limit.max(target) } else { limit }, &[part])? {
                    chosen.push(stretch);
                    break;
                }
            }
        }
        Ok(chosen)
    }

    pub fn add_hash_point(&mut self, hash_point: HashPointInfo) -> Result<(), Error> {
        self.trace.parts_of_hash_point(hash_point).and_then(|(size, chunks)| self.add(size, &chunks))
    }

    /// Adds these unless they take the total past `limit`.
    pub fn add_within(&mut self, limit: u64, parts: &[(u64, Vec<ChunkId>)]) -> Result<bool, Error> {
        let chunks = parts.iter().flat_map(|(_, chunks)| chunks).filter(|id| !self.counted.contains(id));
        let (before, new) = (self.total, Vec::from_iter(chunks.copied()));
        self.add(parts.iter().map(|(size, _)| size).sum(), &new)?;
        let fits = self.total <= limit;
        if !fits {
            new.iter().for_each(|id| _ = self.counted.remove(id));
            self.total = before;
        }
        Ok(fits)
    }

    /// Adds whole tails, the last and then the earliest first, and then the newest of the other results. The first tail
    /// may take all that is left of the target.
    pub fn add_results(&mut self, target: u64) -> Result<Kept, Error> {
        let (trace, mut kept) = (self.trace, Kept { triggers: self.trace.triggers()?, ..Kept::default() });
        kept.triggers.iter().try_for_each(|trigger| self.add(0, &trigger.chunks(trace)?))?;
        let (limit, count) = (self.total + target / RESULTS_SHARE, kept.triggers.len());
        for index in (0..count).map(|index| (index + count - 1) % count) {
            let Some(tail) = kept.triggers[index].tail else {
                let starts = starts_before(trace, &kept.triggers[index]).filter(|at| at.event > 0);
                for checkpoint in starts.map(|at| HashPointInfo { at, checkpoint: true }) {
                    let fits = self.add_within(limit, &[trace.parts_of_hash_point(checkpoint)?])?;
                    kept.checkpoints.extend(fits.then_some(checkpoint));
                }
                continue;
            };
            let launches = tail.start.launch..=tail.end;
            let batches = trace.results_batches().iter().copied();
            let batches: Vec<_> = batches
                .filter(|it| it.first_launch < tail.end && it.last_launch >= tail.start.launch)
                .collect();
            let hash_points = trace.catalog().hash_points.iter().copied();
            let hash_points: Vec<_> = hash_points
                .filter(|hash_point| hash_point.checkpoint && launches.contains(&hash_point.at.launch))
                .collect();
            let parts = batches.iter().map(|&batch| trace.parts_of_results(batch));
            let parts =
                parts.chain(hash_points.iter().map(|&hash_point| trace.parts_of_hash_point(hash_point)));
            let limit = if kept.checkpoints.is_empty() { limit.max(target) } else { limit };
            if self.add_within(limit, &parts.collect::<Result<Vec<_>, _>>()?)? {
                kept.batches.extend(batches);
                kept.checkpoints.extend(hash_points);
            } else {
                kept.triggers[index].tail = None;
                kept.triggers[index].notes.push("its tail was dropped to stay under the size cap".into());
            }
        }
        let limit = self.total + target / RESULTS_SHARE;
        for &batch in trace.results_batches().iter().rev().filter(|batch| !batch.is_tail) {
            if !self.add_within(limit, &[trace.parts_of_results(batch)?])? {
                break;
            }
            kept.batches.push(batch);
        }
        kept.batches.sort_by_key(|batch| (batch.is_tail, batch.first_launch));
        kept.batches.dedup();
        Ok(kept)
    }

    /// Adds checkpoints of the host, the older the fewer, and gives them.
    pub fn add_hosts(&mut self, target: u64) -> Result<Vec<usize>, Error> {
        let mut all: Vec<_> = self.trace.host_checkpoints().into_iter().zip(0..).collect();
        all.sort_unstable();
        // Several may be at one place.
        let places = (0..).zip(&all).map(|(rank, (at, _))| Position { event: rank, launch: at.launch });
        let (limit, mut chosen) = (self.total + target / HOST_SHARE, Vec::new());
        for index in by_worth(places.collect()).map(|place| all[place.event as usize].1) {
            let part = (self.trace.host_checkpoint_size(index)?, self.trace.host_checkpoint(index)?.chunks());
            if !self.add_within(if chosen.is_empty() { u64::MAX } else { limit }, &[part])? {
                break;
            }
            chosen.push(index);
        }
        chosen.sort_unstable();
        Ok(chosen)
    }
}

fn visit_chunks(
    trace: &Trace,
    events: Range<Position>,
    mut visit: impl FnMut(u64, ChunkId),
) -> Result<(), Error> {
    for item in trace.lean_events(events.start.event).take((events.end.event - events.start.event) as usize) {
        let (at, mut event) = item?;
        if !matches!(event, Event::HashPoint(_)) {
            event.data_mut().iter().flat_map(|it| it.chunks()).for_each(|&id| visit(at.event, id));
        }
    }
    Ok(())
}

/// The two latest places from which replay reaches a trigger in mid-run, in order. What the program saw was made some
/// time before, so the last may be too late.
fn starts_before(trace: &Trace, trigger: &Trigger) -> impl Iterator<Item = Position> + use<> {
    let first = trace.stretch_of(trigger.at.launch.saturating_sub(1)).start;
    let checkpoints = trace.catalog().hash_points.iter().filter(|it| it.checkpoint && it.at > first);
    let mut starts: Vec<_> = [first].into_iter().chain(checkpoints.map(|it| it.at)).collect();
    starts.retain(|at| at.launch < trigger.at.launch && !trigger.cause.ends_run());
    starts.split_off(starts.len().saturating_sub(2)).into_iter()
}

/// The newest place first, and then each time one that halves the widest gap, where gaps are measured by the
/// logarithm of age. So any first few of them are spaced in proportion to their age.
pub fn by_worth(places: Vec<Position>) -> impl Iterator<Item = Position> {
    let newest = places.last().map_or(0, |at| at.launch);
    // The offset keeps the newest from taking all.
    let age = move |launch: u64| ((newest - launch + newest / 64 + 1) as f64).ln();
    // Each is its width, the launches at its ends, and the places that are inside it.
    let gap = move |from: u64, to: u64, first: usize, end: usize| {
        ((age(from) - age(to)).to_bits(), from, to, first, end)
    };
    let mut gaps = BinaryHeap::from([gap(0, newest, 0, places.len().saturating_sub(1))]);
    places.last().copied().into_iter().chain(std::iter::from_fn(move || {
        let (_, from, to, first, end) = std::iter::from_fn(|| gaps.pop()).find(|it| it.3 < it.4)?;
        let middle = (age(from) + age(to)) / 2.0;
        let index = first + places[first..end - 1].partition_point(|at| age(at.launch) > middle);
        let launch = places[index].launch;
        gaps.extend([gap(from, launch, first, index), gap(launch, to, index + 1, end)]);
        Some(places[index])
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_few_places_are_spaced_by_age() {
        let places: Vec<_> = (1..=1000).map(|n| Position { event: n, launch: 10 * n }).collect();
        let ranked: Vec<_> = by_worth(places).map(|at| at.launch).collect();
        assert_eq!(
            (ranked[0], ranked.iter().collect::<FxHashSet<_>>().len(), ranked.len()),
            (10_000, 1000, 1000)
        );
        let mut kept = [&[0], &ranked[..8]].concat();
        kept.sort_unstable();
        let gaps: Vec<_> = kept.array_windows().map(|[from, to]| to - from).collect();
        assert!(gaps.is_sorted_by(|older, newer| older > newer) && gaps[0] < 5000, "{gaps:?}");
    }
}
