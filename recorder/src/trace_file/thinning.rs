//! Chooses what a smaller trace keeps, and copies that.

use std::path::Path;

use rewarp_trace::{Catalog, Error, HashPointInfo, Hole, Position, ResultsBatch, Trace, Writer};
use rustc_hash::FxHashSet;

use super::sizes::{Kept, SizeCounter, by_worth};

/// In thirds of the target: the largest that a trace with all its inputs may be. More would leave little room to grow.
const WHOLE_THIRDS: u64 = 5;
/// Of the target, the least for the latest inputs.
const INPUTS_SHARE: u64 = 2;

pub struct Plan {
    kept: Kept,
    start: Position,
    /// Besides those that the trace has.
    holes: Vec<Hole>,
    hash_points: Vec<HashPointInfo>,
    /// Indices into [`Trace::host_checkpoints`], in order.
    hosts: Vec<usize>,
    /// About what the copy takes.
    pub size: u64,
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
                holes: Vec::new(),
                hash_points: hash_points[index..].to_vec(),
                hosts,
                size,
            },
            None => Plan {
                kept,
                start: trace.start(),
                holes: Vec::new(),
                hash_points: hash_points.clone(),
                hosts,
                size: u64::MAX,
            },
        })
    }

    /// [`Plan::thin`], unless that leaves too little room. Then old inputs go, and old events if they alone are too many.
    pub fn fit(trace: &Trace, oldest: Option<Position>, target: u64) -> Result<Self, Error> {
        let whole = Plan::thin(trace, oldest, target)?;
        if whole.size <= target / 3 * WHOLE_THIRDS {
            return Ok(whole);
        }
        let (mut sizes, latest) = (SizeCounter::new(trace)?, trace.last_stretch());
        let mut first = whole.start.max(first_event_within(trace, target)?);
        sizes.add_frames_from(first);
        let (hosts, kept) = (sizes.add_hosts(target)?, sizes.add_results(target)?);
        let mut stretches = sizes.add_triggered_stretches(&kept.triggers, first, target)?;
        let checkpoints = trace
            .catalog()
            .hash_points
            .iter()
            .rev()
            .filter(|it| it.checkpoint && it.at.launch < latest.end.launch);
        let (limit, mut start) = (target.max(sizes.total + target / INPUTS_SHARE), None);
        for at in checkpoints.map(|it| it.at).filter(|&at| at > latest.start).chain([latest.start]) {
            let before = sizes.total;
            sizes.add_events_from(at)?;
            if start.is_some() && (sizes.total > limit || at < first) {
                sizes.total = before;
                break;
            }
            start = Some(at);
        }
        let start = start.unwrap_or(latest.start);
        first = first.min(start);
        stretches.push(start..latest.end);
        stretches.sort_by_key(|it| it.start);
        let (mut holes, mut reached) = (Vec::new(), first);
        for stretch in stretches {
            holes.extend((reached < stretch.start).then_some(reached..stretch.start));
            reached = reached.max(stretch.end);
        }
        let plan = Plan { kept, start: first, holes, hash_points: Vec::new(), hosts, size: 0 };
        let cut = plan.with_hash_points(trace, sizes, target)?;
        // Where it is the state that is large, little is gained.
        Ok(if cut.size + target / 4 < whole.size { cut } else { whole })
    }

    /// All events from the last checkpoint that is no later than `oldest`, with as many hash points as fit in `target` bytes.
    pub fn thin(trace: &Trace, oldest: Option<Position>, target: u64) -> Result<Self, Error> {
        let (mut sizes, all) = (SizeCounter::new(trace)?, &trace.catalog().hash_points);
        let first = all.iter().rfind(|hash_point| hash_point.checkpoint && Some(hash_point.at) <= oldest);
        let start = first.map_or(trace.start(), |hash_point| hash_point.at);
        sizes.add_events_from(start)?;
        let (hosts, kept) = (sizes.add_hosts(target)?, sizes.add_results(target)?);
        Plan { kept, start, holes: Vec::new(), hash_points: Vec::new(), hosts, size: 0 }
            .with_hash_points(trace, sizes, target)
    }

    fn can_replay(&self, at: Position) -> bool {
        at >= self.start && !self.holes.iter().any(|hole| hole.contains(&at))
    }

    /// The older, the fewer. Each stretch's first checkpoint and the last of all are among them, and hashes get an eighth of
    /// the target at least.
    fn with_hash_points(self, trace: &Trace, mut sizes: SizeCounter<'_>, target: u64) -> Result<Self, Error> {
        let all: Vec<_> =
            trace.catalog().hash_points.iter().copied().filter(|it| self.can_replay(it.at)).collect();
        let holes = || self.holes.iter().chain(trace.holes());
        let mut hash_points: Vec<_> = all
            .iter()
            .copied()
            .filter(|it| it.at == self.start || holes().any(|hole| hole.end == it.at))
            .collect();
        hash_points.iter().try_for_each(|&hash_point| sizes.add_hash_point(hash_point))?;
        hash_points.extend(self.kept.checkpoints.iter().filter(|hash_point| self.can_replay(hash_point.at)));
        let last_of_stretches =
            all.iter().filter(|it| holes().any(|hole| hole.start.event == it.at.event + 1));
        hash_points.extend(last_of_stretches.map(|it| HashPointInfo { checkpoint: false, ..*it }));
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
        Ok(Plan { hash_points, size, ..self })
    }
}

/// The trace's start, unless its events take more than `target`. Then the place from which they take half of that.
fn first_event_within(trace: &Trace, target: u64) -> Result<Position, Error> {
    let mut frames = trace.event_sizes()?;
    frames.sort_unstable();
    let mut left: u64 = frames.iter().map(|(_, size)| size).sum();
    if left <= target {
        return Ok(trace.start());
    }
    let first = frames.into_iter().find(|(_, size)| {
        left -= size;
        left <= target / 2
    });
    Ok(first.map_or(trace.start(), |(at, _)| at))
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
        writer.add_holes(&plan.holes)?;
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
            writer.copy_trigger(trace, trigger)?;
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
