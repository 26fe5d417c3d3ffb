//! Uses several cores without changing any result.
//!
//! Consecutive shares of the grid run at once, each over an [`Overlay`], and are then committed in
//! order. A share is thrown away, with all after it, if it read what an earlier one wrote, or met
//! anything else that depends on the order of blocks: a global atomic, a clock, `printf`, a fault.
//! Those blocks then run in turn. So memory always ends as if every block had run in turn, even for a
//! kernel with a race, and the choices made here can depend on the machine.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::block::{Block, Slice};
use super::context::{Context, Job, Stop, Tally};
use super::overlay::{Committed, Overlay};

/// In instructions of a warp. Starting a thread costs about as much as 5,000 of them.
const SMALLEST_SHARE: u64 = 40_000;
const LARGEST_SHARE: u64 = 400_000;

/// What earlier launches of a kernel suggest about the next.
#[derive(Default)]
pub struct Forecast {
    /// Instructions in the latest block; 0 before the first.
    block_steps: AtomicU64,
    /// Instructions to run in turn before the next attempt.
    penalty: AtomicU64,
    /// Doubles with each failure in a row, so that failures waste a shrinking part of the time.
    patience: AtomicU64,
}

impl Forecast {
    pub(super) fn note_block(&self, steps: u64) {
        self.block_steps.store(steps.max(1), Relaxed);
        self.penalty.store(self.penalty.load(Relaxed).saturating_sub(steps), Relaxed);
    }

    /// Runs the first of these blocks if that promises to pay, and returns how many are done.
    pub(super) fn run_ahead(&self, context: &mut Context, blocks: Range<u64>) -> u64 {
        static CORES: OnceLock<usize> = OnceLock::new();
        let (count, known) = (blocks.end - blocks.start, self.block_steps.load(Relaxed));
        // With nothing known, the blocks may be few and long.
        let block_steps = if known == 0 { LARGEST_SHARE } else { known };
        let worthwhile = (count.saturating_mul(block_steps) / SMALLEST_SHARE).min(count);
        if worthwhile < 2 || self.penalty.load(Relaxed) > 0 {
            return 0;
        }
        let cores = match context.job.options.threads {
            0 => *CORES.get_or_init(|| std::thread::available_parallelism().map_or(1, usize::from)),
            threads => threads,
        };
        let shares = worthwhile.min(cores as u64);
        if shares < 2 {
            return 0;
        }
        let each = count.div_ceil(shares).min(LARGEST_SHARE.div_ceil(block_steps));
        let range = |share: u64| {
            blocks.start + (share * each).min(count)..blocks.start + ((share + 1) * each).min(count)
        };

        let (job, failed) = (context.job, &AtomicUsize::new(usize::MAX));
        let results: Vec<_> = std::thread::scope(|scope| {
            let spawn = |share| {
                std::thread::Builder::new()
                    .spawn_scoped(scope, move || run_share(job, range(share), share as usize, failed))
            };
            let others: Vec<_> = (1..shares).map(spawn).collect();
            let first = run_share(job, range(0), 0, failed);
            let join = |thread: std::thread::ScopedJoinHandle<_>| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            };
            std::iter::once(first)
                .chain(others.into_iter().map(|thread| thread.ok().and_then(join)))
                .collect()
        });

        let (mut committed, mut done) = (Committed::default(), 0);
        for (share, result) in (0..).zip(results) {
            let kept = result.and_then(|(overlay, tally)| {
                overlay.commit(&context.global, &mut committed).then_some(tally)
            });
            let Some(tally) = kept else {
                let patience = (self.patience.load(Relaxed) * 2).clamp(2, 256);
                self.patience.store(patience, Relaxed);
                self.penalty.store((each * block_steps).saturating_mul(patience), Relaxed);
                return done;
            };
            context.tally.steps += tally.steps;
            context.tally.thread_steps += tally.thread_steps;
            context.tally.caveats |= tally.caveats;
            let own = range(share).end - range(share).start;
            if let Some(steps) = tally.steps.checked_div(own) {
                self.note_block(steps);
            }
            done += own;
        }
        self.patience.store(0, Relaxed);
        done
    }
}

fn run_share(job: &Job, blocks: Range<u64>, share: usize, failed: &AtomicUsize) -> Option<(Overlay, Tally)> {
    let mut context = Context::new(job);
    (context.overlay, context.share) = (Some(Overlay::new()), Some((share, failed)));
    for rank in blocks {
        let outcome: Result<_, Stop> = Block::new(job, rank).run(&mut context, &mut Vec::new());
        if outcome != Ok(Slice::Finished) {
            failed.fetch_min(share, Relaxed);
            return None;
        }
    }
    Some((context.overlay.take()?, context.tally))
}
