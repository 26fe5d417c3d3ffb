//! Chooses what a smaller trace keeps, and copies that.

use std::collections::BinaryHeap;
use std::path::Path;

use rewarp_trace::{Catalog, ChunkId, Error, HashPointInfo, Position, ResultsBatch, Trace, Trigger, Writer};
use rustc_hash::{FxHashMap, FxHashSet};

/// Of the target, for checkpoints of the host. The newest is kept whatever it takes.
const HOST_SHARE: u64 = 4;
/// Of the target, for tails, and again for other results. A last state is kept whatever it takes.
const RESULTS_SHARE: u64 = 3;

/// What is kept of the results and triggers.
#[derive(Default)]
struct Kept {
    batches: Vec<ResultsBatch>,
    triggers: Vec<Trigger>,
    /// Those of the tails.
    checkpoints: Vec<HashPointInfo>,
}

pub struct Plan {
    kept: Kept,
    start: Position,
    hash_points: Vec<HashPointInfo>,
    /// Indices into [`Trace::host_checkpoints`], in order.
    hosts: Vec<usize>,
    /// About what the copy takes.
    pub size: u64,
}

/// Adds up what parts of a trace take, counting each chunk once.
struct SizeCounter<'a> {
    trace: &'a Trace,
    counted: FxHashSet<ChunkId>,
    /// What is still to be counted of the events, oldest first: a number, a size, and a chunk that is last used there.
    events: Vec<(u64, u64, Option<ChunkId>)>,
    total: u64,
}

impl<'a> SizeCounter<'a> {
    /// They begin with the images and sources, which are always kept.
    fn new(trace: &'a Trace) -> Result<Self, Error> {
        let mut last_uses = FxHashMap::default();
        for item in trace.lean_events(0) {
            let (at, mut event) = item?;
            if !matches!(event, rewarp_trace::Event::HashPoint(_)) {
                last_uses
                    .extend(event.data_mut().iter().flat_map(|it| it.chunks()).map(|&id| (id, at.event)));
            }
        }
        let frames = trace.event_sizes()?.into_iter().map(|(at, size)| (at.event, size, None));
        let mut events: Vec<_> =
            frames.chain(last_uses.into_iter().map(|(id, at)| (at, 0, Some(id)))).collect();
        events.sort_unstable_by_key(|&(event, ..)| event);
        let mut sizes = SizeCounter { trace, counted: FxHashSet::default(), events, total: 0 };
        trace.catalog().data().try_for_each(|data| sizes.add(0, data.chunks()))?;
        Ok(sizes)
    }

    fn add(&mut self, size: u64, chunks: &[ChunkId]) -> Result<(), Error> {
        self.total += size;
        for &id in chunks.iter().filter(|&&id| self.counted.insert(id)) {
            self.total += self.trace.chunk_size(id)?;
        }
        Ok(())
    }

    fn add_events_from(&mut self, start: Position) -> Result<(), Error> {
        while let Some((_, size, chunk)) = self.events.pop_if(|(event, ..)| *event >= start.event) {
            self.add(size, chunk.as_slice())?;
        }
        Ok(())
    }

    fn add_hash_point(&mut self, hash_point: HashPointInfo) -> Result<(), Error> {
        self.trace.parts_of_hash_point(hash_point).and_then(|(size, chunks)| self.add(size, &chunks))
    }

    /// Adds these unless they take the total past `limit`.
    fn add_within(&mut self, limit: u64, parts: &[(u64, Vec<ChunkId>)]) -> Result<bool, Error> {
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

    /// Adds whole tails, the last and then the earliest first, and then the newest of the other results.
    fn add_results(&mut self, target: u64) -> Result<Kept, Error> {
        let (trace, mut kept) = (self.trace, Kept { triggers: self.trace.triggers()?, ..Kept::default() });
        kept.triggers.iter().try_for_each(|trigger| self.add(0, &trigger.chunks(trace)?))?;
        let (limit, count) = (self.total + target / RESULTS_SHARE, kept.triggers.len());
        for index in (0..count).map(|index| (index + count - 1) % count) {
            let Some(tail) = kept.triggers[index].tail else { continue };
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
    fn add_hosts(&mut self, target: u64) -> Result<Vec<usize>, Error> {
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

impl Plan {
    /// All from the earliest checkpoint that lets it fit in `target` bytes. The last checkpoint may be only just
    /// before the end, so the one before it may take twice that; and some launch is kept whatever it takes.
    pub fn last(trace: &Trace, target: u64) -> Result<Self, Error> {
        let (mut sizes, Catalog { hash_points, end, .. }) = (SizeCounter::new(trace)?, trace.catalog());
        let kept = sizes.add_results(target)?;
        let (hosts, mut chosen, mut limit) = (sizes.add_hosts(target)?, None, u64::MAX);
        for (index, &hash_point) in hash_points.iter().enumerate().rev() {
            sizes.add_events_from(hash_point.at)?;
            sizes.add_hash_point(hash_point)?;
            if sizes.total > limit {
                break;
            }
            if hash_point.checkpoint && hash_point.at.launch < end.launch {
                limit = if chosen.replace((index, sizes.total)).is_none() { 2 * target } else { target };
            }
        }
        Ok(match chosen {
            Some((index, size)) => Plan {
                kept,
                start: hash_points[index].at,
                hash_points: hash_points[index..].to_vec(),
                hosts,
                size,
            },
            None => {
                Plan { kept, start: trace.start(), hash_points: hash_points.clone(), hosts, size: u64::MAX }
            }
        })
    }

    /// All events from the last checkpoint that is no later than `oldest`, with as many hash points as fit in `target` bytes:
    /// the older, the fewer. The last checkpoint is always among them, and hashes get an eighth of the target at least.
    pub fn thin(trace: &Trace, oldest: Option<Position>, target: u64) -> Result<Self, Error> {
        let (mut sizes, all) = (SizeCounter::new(trace)?, &trace.catalog().hash_points);
        let first = all.iter().rfind(|hash_point| hash_point.checkpoint && Some(hash_point.at) <= oldest);
        let start = first.map_or(trace.start(), |hash_point| hash_point.at);
        let all = &all[all.partition_point(|hash_point| hash_point.at < start)..];
        sizes.add_events_from(start)?;
        let (hosts, kept) = (sizes.add_hosts(target)?, sizes.add_results(target)?);
        let mut hash_points: Vec<_> =
            all.first().filter(|hash_point| hash_point.at == start).copied().into_iter().collect();
        hash_points.iter().try_for_each(|&hash_point| sizes.add_hash_point(hash_point))?;
        hash_points.extend(kept.checkpoints.iter().filter(|hash_point| hash_point.at > start));
        let (mut size, mut limit) = (sizes.total, target / 8 * 7);
        for checkpoint in [true, false] {
            let taken: FxHashSet<_> = hash_points.iter().map(|hash_point| hash_point.at.event).collect();
            let places = all.iter().filter(|hash_point| {
                (hash_point.checkpoint || !checkpoint) && !taken.contains(&hash_point.at.event)
            });
            for (rank, at) in by_worth(places.map(|hash_point| hash_point.at).collect()).enumerate() {
                sizes.add_hash_point(HashPointInfo { at, checkpoint })?;
                if rank > 0 && sizes.total > limit {
                    break;
                }
                hash_points.push(HashPointInfo { at, checkpoint });
                size = sizes.total;
            }
            (sizes.total, limit) = (size, target.max(size + target / 8));
        }
        hash_points.sort_by_key(|hash_point| hash_point.at);
        hash_points.dedup_by_key(|hash_point| hash_point.at);
        Ok(Plan { kept, start, hash_points, hosts, size })
    }
}

/// The newest place first, and then each time one that halves the widest gap, where gaps are measured by the
/// logarithm of age. So any first few of them are spaced in proportion to their age.
fn by_worth(places: Vec<Position>) -> impl Iterator<Item = Position> {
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

/// A new trace that follows a growing one.
pub struct Copy {
    pub writer: Writer,
    start: Position,
    /// The hash points that have been copied or passed over: each one's event, and whether it was a checkpoint.
    decided: FxHashSet<(u64, bool)>,
    decided_hosts: usize,
    decided_results: FxHashSet<ResultsBatch>,
    decided_triggers: usize,
}

impl Copy {
    pub fn new(trace: &Trace, plan: &Plan, path: &Path) -> Result<Self, Error> {
        let mut writer = Writer::continuing(trace, plan.start, path)?;
        for &hash_point in &plan.hash_points {
            writer.copy_hash_point(trace, hash_point)?;
        }
        writer.copy_events(trace, trace.catalog().end.event)?;
        // One from before the start is of use only if it is the last such.
        let places = trace.host_checkpoints();
        let oldest = plan.hosts.iter().map(|&index| places[index]).filter(|&at| at <= plan.start).max();
        for &index in plan.hosts.iter().filter(|&&index| Some(places[index]) >= oldest) {
            writer.copy_host_checkpoint(trace, index)?;
        }
        for &batch in plan.kept.batches.iter().filter(|batch| batch.last_launch >= plan.start.launch) {
            writer.copy_results(trace, batch)?;
        }
        for trigger in &plan.kept.triggers {
            let tail = trigger.tail.filter(|tail| tail.end > plan.start.launch);
            let tail = tail.map(|tail| rewarp_trace::Tail { start: tail.start.max(plan.start), ..tail });
            writer.copy_trigger(trace, &Trigger { tail, ..trigger.clone() })?;
        }
        let (decided_results, decided_triggers) =
            (trace.results_batches().iter().copied().collect(), plan.kept.triggers.len());
        let decided = trace
            .catalog()
            .hash_points
            .iter()
            .map(|hash_point| (hash_point.at.event, hash_point.checkpoint))
            .collect();
        Ok(Copy {
            writer,
            start: plan.start,
            decided,
            decided_hosts: places.len(),
            decided_results,
            decided_triggers,
        })
    }

    /// Copies all that is new, and gives the number of its events.
    pub fn catch_up(&mut self, trace: &Trace) -> Result<u64, Error> {
        let (catalog, before) = (trace.catalog(), self.writer.position().event);
        self.writer.copy_events(trace, catalog.end.event)?;
        for &hash_point in catalog.hash_points.iter().filter(|hash_point| hash_point.at >= self.start) {
            if self.decided.insert((hash_point.at.event, hash_point.checkpoint)) {
                self.writer.copy_hash_point(trace, hash_point)?;
            }
        }
        for &batch in trace.results_batches().iter().filter(|&&batch| self.decided_results.insert(batch)) {
            self.writer.copy_results(trace, batch)?;
        }
        for trigger in trace.triggers()?.iter().skip(self.decided_triggers) {
            self.writer.copy_trigger(trace, trigger)?;
            self.decided_triggers += 1;
        }
        let hosts = trace.host_checkpoints().len();
        for index in std::mem::replace(&mut self.decided_hosts, hosts)..hosts {
            self.writer.copy_host_checkpoint(trace, index)?;
        }
        Ok(self.writer.position().event - before)
    }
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
