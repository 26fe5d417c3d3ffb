//! Chooses what a smaller trace keeps, and copies that.

use std::collections::BinaryHeap;
use std::path::Path;

use rewarp_trace::{Catalog, ChunkId, CutInfo, Error, Position, ResultsBatch, Trace, Trigger, Writer};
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
    checkpoints: Vec<CutInfo>,
}

pub struct Plan {
    kept: Kept,
    start: Position,
    cuts: Vec<CutInfo>,
    /// Indices into [`Trace::host_checkpoints`], in order.
    hosts: Vec<usize>,
    /// About what the copy takes.
    pub size: u64,
}

/// Adds up what parts of a trace take, counting each chunk once.
struct Scales<'a> {
    trace: &'a Trace,
    counted: FxHashSet<ChunkId>,
    /// What is still to be counted of the events, oldest first: a number, a size, and a chunk that is last used there.
    events: Vec<(u64, u64, Option<ChunkId>)>,
    total: u64,
}

impl<'a> Scales<'a> {
    /// They begin with the images and sources, which are always kept.
    fn new(trace: &'a Trace) -> Result<Self, Error> {
        let mut last_uses = FxHashMap::default();
        for item in trace.lean_events(0) {
            let (at, mut event) = item?;
            if !matches!(event, rewarp_trace::Event::Cut(_)) {
                last_uses
                    .extend(event.data_mut().iter().flat_map(|it| it.chunks()).map(|&id| (id, at.event)));
            }
        }
        let frames = trace.event_sizes()?.into_iter().map(|(at, size)| (at.event, size, None));
        let mut events: Vec<_> =
            frames.chain(last_uses.into_iter().map(|(id, at)| (at, 0, Some(id)))).collect();
        events.sort_unstable_by_key(|&(event, ..)| event);
        let mut scales = Scales { trace, counted: FxHashSet::default(), events, total: 0 };
        trace.catalog().data().try_for_each(|data| scales.add(0, data.chunks()))?;
        Ok(scales)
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

    fn add_cut(&mut self, cut: CutInfo) -> Result<(), Error> {
        self.trace.parts_of_cut(cut).and_then(|(size, chunks)| self.add(size, &chunks))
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
            let cuts = trace.catalog().cuts.iter().copied();
            let cuts: Vec<_> =
                cuts.filter(|cut| cut.checkpoint && launches.contains(&cut.at.launch)).collect();
            let parts = batches.iter().map(|&batch| trace.parts_of_results(batch));
            let parts = parts.chain(cuts.iter().map(|&cut| trace.parts_of_cut(cut)));
            if self.add_within(limit, &parts.collect::<Result<Vec<_>, _>>()?)? {
                kept.batches.extend(batches);
                kept.checkpoints.extend(cuts);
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
        let (mut scales, Catalog { cuts, end, .. }) = (Scales::new(trace)?, trace.catalog());
        let kept = scales.add_results(target)?;
        let (hosts, mut chosen, mut limit) = (scales.add_hosts(target)?, None, u64::MAX);
        for (index, &cut) in cuts.iter().enumerate().rev() {
            scales.add_events_from(cut.at)?;
            scales.add_cut(cut)?;
            if scales.total > limit {
                break;
            }
            if cut.checkpoint && cut.at.launch < end.launch {
                limit = if chosen.replace((index, scales.total)).is_none() { 2 * target } else { target };
            }
        }
        Ok(match chosen {
            Some((index, size)) => {
                Plan { kept, start: cuts[index].at, cuts: cuts[index..].to_vec(), hosts, size }
            }
            None => Plan { kept, start: trace.start(), cuts: cuts.clone(), hosts, size: u64::MAX },
        })
    }

    /// All events from the last checkpoint that is no later than `oldest`, with as many cuts as fit in `target` bytes:
    /// the older, the fewer. The last checkpoint is always among them, and hashes get an eighth of the target at least.
    pub fn thin(trace: &Trace, oldest: Option<Position>, target: u64) -> Result<Self, Error> {
        let (mut scales, all) = (Scales::new(trace)?, &trace.catalog().cuts);
        let first = all.iter().rfind(|cut| cut.checkpoint && Some(cut.at) <= oldest);
        let start = first.map_or(trace.start(), |cut| cut.at);
        let all = &all[all.partition_point(|cut| cut.at < start)..];
        scales.add_events_from(start)?;
        let (hosts, kept) = (scales.add_hosts(target)?, scales.add_results(target)?);
        let mut cuts: Vec<_> = all.first().filter(|cut| cut.at == start).copied().into_iter().collect();
        cuts.iter().try_for_each(|&cut| scales.add_cut(cut))?;
        cuts.extend(kept.checkpoints.iter().filter(|cut| cut.at > start));
        let (mut size, mut limit) = (scales.total, target / 8 * 7);
        for checkpoint in [true, false] {
            let taken: FxHashSet<_> = cuts.iter().map(|cut| cut.at.event).collect();
            let places =
                all.iter().filter(|cut| (cut.checkpoint || !checkpoint) && !taken.contains(&cut.at.event));
            for (rank, at) in by_worth(places.map(|cut| cut.at).collect()).enumerate() {
                scales.add_cut(CutInfo { at, checkpoint })?;
                if rank > 0 && scales.total > limit {
                    break;
                }
                cuts.push(CutInfo { at, checkpoint });
                size = scales.total;
            }
            (scales.total, limit) = (size, target.max(size + target / 8));
        }
        cuts.sort_by_key(|cut| cut.at);
        cuts.dedup_by_key(|cut| cut.at);
        Ok(Plan { kept, start, cuts, hosts, size })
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
    /// The cuts that have been copied or passed over: each one's event, and whether it was a checkpoint.
    decided: FxHashSet<(u64, bool)>,
    decided_hosts: usize,
    decided_results: FxHashSet<ResultsBatch>,
    decided_triggers: usize,
}

impl Copy {
    pub fn new(trace: &Trace, plan: &Plan, path: &Path) -> Result<Self, Error> {
        let mut writer = Writer::continuing(trace, plan.start, path)?;
        for &cut in &plan.cuts {
            writer.copy_cut(trace, cut)?;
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
        let decided = trace.catalog().cuts.iter().map(|cut| (cut.at.event, cut.checkpoint)).collect();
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
        for &cut in catalog.cuts.iter().filter(|cut| cut.at >= self.start) {
            if self.decided.insert((cut.at.event, cut.checkpoint)) {
                self.writer.copy_cut(trace, cut)?;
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
