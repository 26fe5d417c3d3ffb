//! One block: the turns of its warps, and its barriers.

use std::mem;

use rewarp_trace::history::{End, Offender, Thread};

use super::context::{BlockMemory, Context, Job, LANES, Stop, activity, lanes};
use super::log::Log;
use super::warp::{Arrival, Turn, Warp};
use crate::Unfinished;

/// Instructions in a warp's turn, with seed 0.
const QUANTUM: u64 = 2048;
/// Instructions after which a block lets the next one run: if it looks outside itself, and in any case.
const SHORT_SLICE: u64 = 1 << 16;
pub const LONG_SLICE: u64 = 1 << 26;
/// Rounds in which all warps poll shared memory, after which the block counts as waiting.
const IDLE_ROUNDS: u32 = 1024;
/// A GPU hands out shared memory in units of this size, so a small overrun does not fault.
const SHARED_UNIT: u64 = 128;

#[derive(Clone, Copy, Default)]
struct Barrier {
    arrivals: u32,
    /// In warps; `None` for all that have not exited.
    expected: Option<u32>,
    waiting: u32,
    votes: [u32; 2],
}

pub struct Block {
    pub memory: BlockMemory,
    warps: Vec<Warp>,
    /// Masks of warps: those that have not exited, and those of them that are not at a barrier or held.
    live: u32,
    runnable: u32,
    barriers: [Barrier; 16],
    /// `None` with seed 0.
    random: Option<u64>,
    /// With a seed: the warps that run an instruction a turn while others can run, and the slices that it lets pass.
    slow: u32,
    skipped_slices: u32,
    is_hurried: bool,
}

/// How a block's time on the core ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slice {
    Finished,
    /// No warp of it can ever run again.
    Stuck,
    /// It only polled or slept; with the activity that it showed.
    Waiting(u8),
    Busy,
}

/// SplitMix64.
fn next_random(state: &mut u64) -> u64 {
    *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let mixed = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    mixed ^ mixed >> 31
}

impl Block {
    pub fn new(job: &Job, rank: u64) -> Block {
        let (index, threads) = (job.launch.grid.index_of(rank), job.launch.block.volume() as u32);
        let shared_bytes = job.program.dynamic_shared_start + u64::from(job.launch.shared_bytes);
        let shared = vec![0; shared_bytes.next_multiple_of(SHARED_UNIT) as usize];
        let probe = job.options.probe.filter(|probe| probe.block == index);
        let log = probe.map(|probe| Box::new(Log::new(&probe, job.options.follower, threads as usize)));
        let is_observed = job.options.observer.is_some_and(|observer| observer.watches_block(rank));
        let first = |count: u32| u32::MAX >> (32 - count.min(32));
        let count = threads.div_ceil(LANES as u32);
        let mut seed = job.options.seed;
        let mut block = Block {
            memory: BlockMemory { index, rank, shared, log, is_observed, watched: None },
            warps: (0..count)
                .map(|warp| Warp::new(warp, first(threads - warp * LANES as u32), job.program.stack_start))
                .collect(),
            live: first(count),
            runnable: first(count),
            barriers: Default::default(),
            random: (seed != 0).then(|| next_random(&mut seed) ^ rank.wrapping_mul(0xd134_2543_de82_ef95)),
            slow: 0,
            skipped_slices: 0,
            is_hurried: false,
        };
        block.change_pace();
        block
    }

    /// From now on it yields only to wait. Some block waits, perhaps for this one, and each of its slices is costly.
    pub fn hurry(&mut self) {
        (self.skipped_slices, self.is_hurried) = (0, true);
    }

    /// Short turns alone would keep all warps and blocks about level.
    fn change_pace(&mut self) {
        let Some(bits) = self.random.as_mut().map(next_random) else { return };
        self.slow = if bits & 1 == 0 { (bits >> 32) as u32 } else { 0 };
        self.skipped_slices = if bits & 2 == 0 { 1 << ((bits >> 2) % 9) } else { 0 };
    }

    /// Runs until the block ends or should let another run. A warp that would fault is held for good.
    pub fn run(&mut self, context: &mut Context, offenders: &mut Vec<Offender>) -> Result<Slice, Stop> {
        if self.skipped_slices > 0 {
            self.skipped_slices -= 1;
            return Ok(Slice::Busy);
        }
        mem::swap(&mut self.memory, &mut context.block);
        let slice = self.rounds(context, offenders);
        mem::swap(&mut self.memory, &mut context.block);
        slice
    }

    fn rounds(&mut self, context: &mut Context, offenders: &mut Vec<Offender>) -> Result<Slice, Stop> {
        let (began, mut activity, mut idle_rounds, mut spun) = (context.tally.steps, 0, 0, 0);
        while self.runnable != 0 {
            let (mut seen, mut all_spun) = (0, true);
            let (order, count) = self.order();
            for &warp in &order[..count] {
                context.check_time(false)?;
                let is_slow = self.slow >> warp & 1 != 0 && self.runnable & !self.slow & !spun != 0;
                let quantum = self.random.as_mut().map_or(QUANTUM, |state| {
                    let bits = next_random(state);
                    if is_slow { 1 } else { 1 + (bits >> 8) % (4 << (bits % 10)) }
                });
                let has_spun = self.turn(context, warp.into(), quantum, &mut seen, offenders)?;
                (all_spun, spun) = (all_spun && has_spun, spun | u32::from(has_spun) << warp);
            }
            if context.overlay.as_ref().is_some_and(|overlay| overlay.is_full()) {
                return Err(Stop::OutOfTurn);
            }
            activity |= seen;
            idle_rounds = if all_spun && seen & activity::WROTE == 0 { idle_rounds + 1 } else { 0 };
            let (steps, looked_out) = (context.tally.steps - began, seen & activity::LOOKED_OUT != 0);
            let waits = looked_out && (idle_rounds > 0 || steps >= SHORT_SLICE) || idle_rounds >= IDLE_ROUNDS;
            if self.runnable != 0 && (waits || steps >= LONG_SLICE) {
                return Ok(if waits && activity & activity::PROGRESSED == 0 {
                    Slice::Waiting(activity)
                } else {
                    Slice::Busy
                });
            }
            // One that may be waiting runs on until that is known, since only then do further blocks begin.
            let may_yield = self.runnable != 0 && activity & activity::LOOKED_OUT == 0 && !self.is_hurried;
            if let Some(bits) = self.random.as_mut().filter(|_| may_yield).map(next_random)
                && bits.is_multiple_of(2)
            {
                if bits.is_multiple_of(64) {
                    self.change_pace();
                }
                return Ok(Slice::Busy);
            }
        }
        Ok(if self.live == 0 { Slice::Finished } else { Slice::Stuck })
    }

    /// The warps of the next round.
    fn order(&mut self) -> ([u8; 32], usize) {
        let (mut order, mut count) = ([0; 32], 0);
        for warp in lanes(self.runnable) {
            order[count] = warp as u8;
            if let Some(state) = &mut self.random {
                order.swap(count, next_random(state) as usize % (count + 1));
            }
            count += 1;
        }
        (order, count)
    }

    /// Returns whether the warp only waited.
    fn turn(
        &mut self,
        context: &mut Context,
        index: usize,
        quantum: u64,
        seen: &mut u8,
        offenders: &mut Vec<Offender>,
    ) -> Result<bool, Stop> {
        let (warp, bit) = (&mut self.warps[index], 1 << index);
        match warp.turn(context, quantum, seen) {
            Ok(Turn::Busy) => {}
            Ok(Turn::Spun) => return Ok(true),
            Ok(Turn::Arrived(Arrival { barrier: number, threads, waits }, votes)) => {
                let barrier = &mut self.barriers[number];
                barrier.arrivals += 1;
                barrier.expected = threads.map(|threads| threads / LANES as u32);
                barrier.votes = [barrier.votes[0] + votes[0], barrier.votes[1] + votes[1]];
                if waits {
                    barrier.waiting |= bit;
                    self.runnable &= !bit;
                } else {
                    warp.release(context, votes);
                }
                self.open_if_complete(context, number);
            }
            Ok(Turn::Exited) => {
                (self.live, self.runnable) = (self.live & !bit, self.runnable & !bit);
                (0..self.barriers.len()).for_each(|number| self.open_if_complete(context, number));
            }
            Err(Stop::Fault) => {
                context.in_turn()?;
                self.runnable &= !bit;
                for (lane, cause) in mem::take(&mut context.offenders) {
                    if let Some(log) = &mut context.block.log {
                        warp.close_log(log, 1 << lane, &End::Faulted(cause.clone()));
                    }
                    let thread = context.job.launch.block.index_of((index * LANES + lane) as u64);
                    offenders.push(Offender { block: context.block.index, thread, cause });
                }
            }
            Err(stop) => return Err(stop),
        }
        Ok(false)
    }

    #[inline]
    fn open_if_complete(&mut self, context: &mut Context, number: usize) {
        let Barrier { arrivals, expected, waiting, votes } = self.barriers[number];
        if arrivals > 0 && arrivals >= expected.unwrap_or(self.live.count_ones()) {
            self.barriers[number] = Barrier::default();
            self.runnable |= waiting;
            lanes(waiting).for_each(|warp| self.warps[warp].release(context, votes));
        }
    }

    pub fn unfinished(&self, job: &Job) -> Option<Unfinished> {
        let warp = lanes(self.runnable).chain(lanes(self.live)).next()?;
        let (lane, instruction) = self.warps[warp].place()?;
        Some(Unfinished {
            block: self.memory.index,
            threads: self.warps.iter().map(Warp::live_threads).sum(),
            thread: job.launch.block.index_of((warp * LANES + lane) as u64),
            instruction,
        })
    }

    /// The logged threads, if this is the probed block. Those that have not ended end in this way.
    pub fn into_threads(mut self, end: &End) -> Option<Vec<Thread>> {
        let mut log = self.memory.log.take()?;
        self.warps.iter().for_each(|warp| warp.close_log(&mut log, !0, end));
        Some(log.threads)
    }
}
