//! What barriers tell of the order of two threads.
//!
//! Most are for the whole block. A *counted* one, such as `bar.sync 1, 64`, takes only so many threads, and some of
//! those may arrive without waiting. Kernels whose warps have different jobs use them, so threads pass different numbers
//! of them, and each barrier's arrivals must be counted by themselves.

use std::ops::Range;

use rewarp_isa::Barrier;
use rewarp_trace::history::End;

use crate::{Block, Timeline, WARP_SIZE};

/// One thread's arrivals at counted barriers.
#[derive(Default)]
pub(crate) struct Arrivals {
    by_number: [Visits; Barrier::COUNT],
    /// The history lacks the number or the count of one.
    has_unknown: bool,
}

#[derive(Default)]
struct Visits {
    steps: Vec<u32>,
    /// Indices into `steps`.
    waits: Vec<usize>,
    fewest_threads: Option<u64>,
}

/// By number, how a block uses its counted barriers.
pub(crate) type Uses = [Use; Barrier::COUNT];

/// By number, and for each time that it opened: when the last access before a counted barrier ended.
pub(crate) type Ticks = [Vec<u64>; Barrier::COUNT];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Use {
    /// It is unused, or other warps meet at it at other times. Only the clock tells their order.
    Unknown,
    /// The same warps meet at it each time, so the nth arrival of one goes with the nth of another.
    SameWarps,
    /// Those are all of the block's, and all wait.
    WholeBlock,
}

impl Block {
    fn barrier_uses(&self) -> &Uses {
        self.barrier_uses.get_or_init(|| {
            let is_counted = |it| {
                self.program.instruction(it).barrier
                    && self.program.barrier(it).is_some_and(|it| !it.is_for_whole_block())
            };
            if !self.program.instructions().any(is_counted) {
                return [Use::Unknown; _];
            }
            let threads: Vec<_> = self.timelines().map(Timeline::arrivals).collect();
            std::array::from_fn(|number| {
                let visits = || threads.iter().map(|it| &it.by_number[number]);
                let users = threads
                    .chunks(WARP_SIZE)
                    .filter(|warp| warp.iter().any(|it| !it.by_number[number].steps.is_empty()));
                match visits().filter_map(|it| it.fewest_threads).min() {
                    _ if threads.iter().any(|it| it.has_unknown) => Use::Unknown,
                    Some(count)
                        if count >= threads.len() as u64
                            && visits().all(|it| it.waits.len() == it.steps.len()) =>
                    {
                        Use::WholeBlock
                    }
                    Some(count) if count >= (users.count() * WARP_SIZE) as u64 => Use::SameWarps,
                    _ => Use::Unknown,
                }
            })
        })
    }

    /// The numbers of the barriers whose use is [`Use::SameWarps`].
    fn paired_barriers(&self) -> impl Iterator<Item = usize> {
        (0..Barrier::COUNT).filter(|&number| self.barrier_uses()[number] == Use::SameWarps)
    }

    fn barrier_ticks(&self) -> &Ticks {
        self.barrier_ticks.get_or_init(|| {
            let mut all = Ticks::default();
            for number in self.paired_barriers() {
                for thread in self.timelines() {
                    let (ticks, steps) = (&mut all[number], &thread.arrivals().by_number[number].steps);
                    ticks.resize(ticks.len().max(steps.len()), 0);
                    for (tick, &step) in ticks.iter_mut().zip(steps) {
                        *tick = thread.clock_bounds(step).0.unwrap_or(0).max(*tick);
                    }
                }
            }
            all
        })
    }
}

impl<'a> Timeline<'a> {
    /// In order, each step that follows a wait at a counted barrier, with a tick that is later than every access
    /// before that barrier.
    pub fn ticks_after_waits(self) -> Vec<(u32, u64)> {
        let waits = self.history.paired_barriers().flat_map(|number| {
            let (visits, ticks) = (&self.arrivals().by_number[number], &self.history.barrier_ticks()[number]);
            visits.waits.iter().map(|&nth| (visits.steps[nth] + 1, ticks[nth].saturating_add(1)))
        });
        let mut waits: Vec<_> = waits.collect();
        waits.sort_unstable();
        waits
    }

    fn value_of(self, name: &str, step: u32) -> Option<u64> {
        Some(self.value(*self.program.register_numbers.get(name)?, step)? as u64)
    }

    fn barrier_at(self, step: u32) -> Option<&'a Barrier> {
        self.program.barrier(self.index(step)).filter(|it| !it.is_skipped(|name| self.value_of(name, step)))
    }

    fn arrivals(self) -> &'a Arrivals {
        self.indices.arrivals.get_or_init(|| {
            let mut arrivals = Arrivals::default();
            for step in 0..self.len() {
                let Some(barrier) = self.barrier_at(step).filter(|it| !it.is_for_whole_block()) else {
                    continue;
                };
                let Some((number, threads)) = barrier.counted(|name| self.value_of(name, step)) else {
                    arrivals.has_unknown = true;
                    continue;
                };
                let visits = &mut arrivals.by_number[number];
                visits.waits.extend(barrier.waits.then_some(visits.steps.len()));
                visits.steps.push(step);
                visits.fewest_threads = Some(threads.min(visits.fewest_threads.unwrap_or(threads)));
            }
            arrivals
        })
    }

    /// The steps at which the thread waits for the whole block.
    pub fn barriers(self) -> &'a [u32] {
        let is_whole = |step: u32, barrier: &Barrier| {
            let counted = || barrier.counted(|name| self.value_of(name, step));
            barrier.is_for_whole_block()
                || counted().is_some_and(|(number, _)| self.history.barrier_uses()[number] == Use::WholeBlock)
        };
        self.indices.barriers.get_or_init(|| {
            let waits = (0..self.len()).filter(|&step| self.instruction(step).barrier);
            waits.filter(|&step| self.barrier_at(step).is_some_and(|it| is_whole(step, it))).collect()
        })
    }

    /// How many barriers of the whole block the thread has behind it.
    pub fn barriers_passed(self, step: u32) -> usize {
        self.barriers().partition_point(|&barrier| barrier < step)
    }

    /// As [`Timeline::undecided`], by barriers alone. The start may lie past the end.
    pub(crate) fn between_barriers(self, step: u32, other: Timeline) -> Range<u32> {
        let passed = self.barriers_passed(step);
        let mut done = match passed.checked_sub(1).map(|last| other.barriers().get(last)) {
            Some(Some(&barrier)) => barrier + 1,
            Some(None) if other.thread.end == End::Exited => other.len(),
            _ => 0,
        };
        let next = other.barriers().get(passed).filter(|_| passed < self.barriers().len());
        let mut undone = next.copied().unwrap_or(other.len());

        for number in self.history.paired_barriers() {
            let [own, theirs] = [self.arrivals(), other.arrivals()].map(|it| &it.by_number[number]);
            let arrived = own.steps.partition_point(|&it| it < step);
            let last_wait = own.waits[..own.waits.partition_point(|&it| it < arrived)].last();
            done = last_wait.and_then(|&nth| theirs.steps.get(nth)).map_or(done, |&it| done.max(it + 1));
            let next_wait = theirs.waits.get(theirs.waits.partition_point(|&it| it < arrived));
            let next_wait = next_wait.filter(|_| arrived < own.steps.len());
            undone = next_wait.map_or(undone, |&nth| undone.min(theirs.steps[nth]));
        }
        done..undone
    }
}
