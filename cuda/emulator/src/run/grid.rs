//! One launch: the order of its blocks, the virtual clock, and how it ends.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rewarp_trace::history::{Cause, End, Offender, Space, Windows};
use rewarp_trace::{Dim3, History, Span};

use super::block::{Block, LONG_SLICE, Slice};
use super::context::{Context, Job, LANES, Row, Stop, activity};
use super::group::STACK_OVERFLOW;
use super::parallel::Forecast;
use super::program::Program;
use crate::layout::{self, GRID_WORKSPACE, LOCAL_WINDOW, PARAMETERS, SHARED_WINDOW, WINDOW_BYTES};
use crate::memory::Region;
use crate::{Caveat, Ending, Error, Kernel, Launch, Memory, Options, Report, Unfinished};

const MAX_OFFENDERS: usize = 4096;
/// After a fault, rounds in which all blocks only wait before they count as blocked.
const ROUNDS_AFTER_FAULT: u64 = 256;
/// With a seed, this many blocks take turns even if none waits.
const SEEDED_BLOCKS: usize = 4;
/// Bounds, in nanoseconds, on one jump of the clock.
const SMALLEST_JUMP: u64 = 1_000;
const LARGEST_JUMP: u64 = 10_000_000;
/// The most real time that a launch spends keeping pace. A loop that merely times itself looks like a
/// wait, and must not be held up for long.
const MAX_SLEEP: Duration = Duration::from_secs(5);

struct Grid<'a> {
    context: Context<'a>,
    forecast: &'a Forecast,
    /// The rank of the first block that has not begun.
    next: u64,
    /// Blocks that have begun and let others run.
    resident: VecDeque<Block>,
    /// The probed block, once it can run no further.
    probed: Option<Block>,
    offenders: Vec<Offender>,
    offender_count: u64,
    /// The first blocks in which no warp can ever run again.
    stuck: Vec<Unfinished>,
    /// Instructions that unfinished blocks have run since the launch was bound to fail.
    overtime: u64,
    slept: Duration,
}

/// A stretch of rounds in which every block only waited.
struct IdleStretch {
    rounds: u64,
    jumped: u64,
    began: Instant,
}

pub fn launch(
    kernel: &Kernel,
    program: &Program,
    launch: &Launch,
    options: &Options,
) -> Result<Report, Error> {
    let module = &*kernel.module.0;
    // Recorded function pointers must be read before any kernel can change them.
    module.pointers();
    let own =
        Region::small(GRID_WORKSPACE, (PARAMETERS - GRID_WORKSPACE) as usize + launch.parameters.len() + 16);
    own.bytes(PARAMETERS, launch.parameters.len() as u64)
        .into_iter()
        .for_each(|to| to.write(0, launch.parameters));
    let mut private = module.private_regions(program.uses_heap && options.heap.is_none());
    private.insert(0, own);
    let deadline = options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
    let thread_indices = thread_indices(launch.block);
    let job = Job { module, program, launch, options, private, deadline, thread_indices };
    let mut grid = Grid {
        context: Context::new(&job),
        forecast: &kernel.cache().forecast,
        next: 0,
        resident: VecDeque::new(),
        probed: None,
        offenders: Vec::new(),
        offender_count: 0,
        stuck: Vec::new(),
        overtime: 0,
        slept: Duration::ZERO,
    };
    let outcome = grid.run();
    if outcome == Err(Stop::Unsupported) && grid.offenders.is_empty() {
        let (instruction, line) = program.describe(&module.ptx, grid.context.unsupported)?;
        return Err(Error::Unsupported { kernel: kernel.function().name.clone(), instruction, line });
    }
    grid.report(outcome.is_ok())
}

fn thread_indices(block: Dim3) -> Vec<[Row; 3]> {
    let mut warps = vec![[[0; LANES]; 3]; block.volume().div_ceil(LANES as u64) as usize];
    let planes = (0..block.z).flat_map(|z| (0..block.y).map(move |y| (y, z)));
    for (rank, index) in planes.flat_map(|(y, z)| (0..block.x).map(move |x| [x, y, z])).enumerate() {
        (0..3).for_each(|axis| warps[rank / LANES][axis][rank % LANES] = index[axis]);
    }
    warps
}

/// As an H100 reports it.
fn error_code(cause: &Cause, memory: &Memory) -> u32 {
    match *cause {
        // The top byte of a shared address picks a block of the cluster.
        Cause::Unmapped { space: Space::Shared, address } if address >> 24 != 0 => 715,
        Cause::BadCall { target } if memory.is_mapped(Span::new(target, 1)) => 718,
        Cause::Unmapped { .. } | Cause::BadCall { .. } => 700,
        Cause::Assert => 710,
        Cause::Misaligned { .. } => 716,
        Cause::Other(ref what) if what == STACK_OVERFLOW => 700,
        Cause::Trap | Cause::Other(_) => 719,
    }
}

impl Grid<'_> {
    fn run(&mut self) -> Result<(), Stop> {
        let job = self.context.job;
        let blocks = job.launch.grid.volume();
        let per_multiprocessor = (64 / job.launch.block.volume().div_ceil(32)).min(32);
        let capacity = (per_multiprocessor * u64::from(layout::MULTIPROCESSORS)) as usize;
        let probed = job.options.probe.map(|probe| job.launch.grid.rank_of(probe.block));
        let (mut idle, mut unbroken) = (None, 0);
        while (self.next < blocks || !self.resident.is_empty()) && self.overtime < LONG_SLICE {
            if self.resident.is_empty() && job.options.observer.is_none() && job.options.seed == 0 {
                let end = probed.filter(|&rank| rank >= self.next).unwrap_or(blocks);
                match self.forecast.run_ahead(&mut self.context, self.next..end) {
                    0 => {}
                    done => {
                        self.next += done;
                        continue;
                    }
                }
            }
            let (mut activity, mut waiting, began) = (Some(0), 0, self.context.tally.steps);
            for _ in 0..self.resident.len() {
                let own = self.resident.pop_front().map_or(Ok(None), |block| self.slice(block))?;
                waiting += usize::from(own.is_some());
                activity = activity.zip(own).map(|(earlier, own)| earlier | own);
            }
            if waiting > 0 {
                self.resident.iter_mut().for_each(Block::hurry);
            }
            // A block for each that waits keeps the cost linear when all must begin before any can end.
            // Blocks that only took short turns make no room for another.
            unbroken += self.context.tally.steps - began;
            let is_crowded =
                job.options.seed != 0 && self.resident.len() >= SEEDED_BLOCKS && unbroken < LONG_SLICE;
            for _ in 0..(waiting.max((!is_crowded).into()).min(capacity - self.resident.len()) as u64)
                .min(blocks - self.next)
            {
                self.next += 1;
                self.slice(Block::new(job, self.next - 1))?;
                (activity, unbroken) = (None, 0);
            }
            let Some(activity) = activity else {
                idle = None;
                continue;
            };
            let idle =
                idle.get_or_insert_with(|| IdleStretch { rounds: 0, jumped: 0, began: Instant::now() });
            idle.rounds += 1;
            self.context.check_time(true)?;
            if !self.will_fail() {
                self.jump(idle, activity);
            } else if idle.rounds > ROUNDS_AFTER_FAULT {
                break;
            }
        }
        Ok(())
    }

    fn will_fail(&self) -> bool {
        !self.stuck.is_empty() || !self.offenders.is_empty()
    }

    /// Runs a block for a while. Returns its activity if it only waited.
    fn slice(&mut self, mut block: Block) -> Result<Option<u8>, Stop> {
        let (began, known, was_failing) = (self.context.tally.steps, self.offenders.len(), self.will_fail());
        let slice = block.run(&mut self.context, &mut self.offenders);
        let steps = self.context.tally.steps - began;
        self.offender_count += (self.offenders.len() - known) as u64;
        if self.offenders.len() > 2 * MAX_OFFENDERS {
            self.sort_offenders();
        }
        match slice {
            Ok(Slice::Finished) => self.forecast.note_block(steps),
            Ok(Slice::Stuck) => {
                self.stuck.extend(block.unfinished(self.context.job));
                self.stuck.truncate(MAX_OFFENDERS);
            }
            _ if was_failing || self.will_fail() => self.overtime += steps,
            _ => {}
        }
        if !matches!(slice, Ok(Slice::Finished | Slice::Stuck)) {
            self.resident.push_back(block);
        } else if block.memory.log.is_some() {
            self.probed = Some(block);
        }
        Ok(if let Slice::Waiting(activity) = slice? { Some(activity) } else { None })
    }

    /// Each jump is a small part of the wait so far, so a timeout is reached soon and passed by little.
    fn jump(&mut self, idle: &mut IdleStretch, activity: u8) {
        let outside = activity & activity::POLLED_HOST != 0 || self.context.global.has_company();
        if activity & activity::TIMED == 0 {
            if outside {
                std::thread::yield_now();
            }
            return;
        }
        let jump = (idle.jumped / 32).clamp(SMALLEST_JUMP, LARGEST_JUMP);
        idle.jumped += jump;
        self.context.skipped += jump;
        if outside || self.context.job.options.real_time {
            let ahead = Duration::from_nanos(idle.jumped).saturating_sub(idle.began.elapsed());
            let pause = ahead.min(Duration::from_nanos(LARGEST_JUMP)).min(MAX_SLEEP - self.slept);
            self.slept += pause;
            std::thread::sleep(pause);
        }
    }

    fn sort_offenders(&mut self) {
        let Launch { grid, block, .. } = self.context.job.launch;
        self.offenders.sort_by_key(|offender| (grid.rank_of(offender.block), block.rank_of(offender.thread)));
        self.offenders.truncate(MAX_OFFENDERS);
    }

    fn report(mut self, in_time: bool) -> Result<Report, Error> {
        self.sort_offenders();
        let job = self.context.job;
        let end = if self.offenders.is_empty() { End::TimedOut } else { End::Killed };
        let ending = match (self.offenders.first(), self.stuck.first()) {
            (Some(first), _) => {
                let code = error_code(&first.cause, &job.module.memory);
                Ending::Faulted { code, offenders: self.offenders, offender_count: self.offender_count }
            }
            (None, Some(first)) => Ending::Deadlocked { block: first.block },
            (None, None) if in_time => Ending::Finished,
            (None, None) => Ending::TimedOut,
        };
        let mut unfinished = self.stuck;
        unfinished.extend(self.resident.iter().filter_map(|block| block.unfinished(job)));
        let mut history = None;
        if let Some(probe) = job.options.probe {
            let unbegun = std::iter::once_with(|| Block::new(job, job.launch.grid.rank_of(probe.block)));
            let mut blocks = self.probed.into_iter().chain(self.resident).chain(unbegun);
            let threads = blocks.find_map(|block| block.into_threads(&end)).unwrap_or_default();
            let windows = Windows {
                shared: Span::new(SHARED_WINDOW, WINDOW_BYTES),
                local: Span::new(LOCAL_WINDOW, WINDOW_BYTES),
            };
            history = Some(History { code: job.program.listing(&job.module.ptx)?, windows, threads });
        }
        let tally = self.context.tally;
        let caveats = Caveat::ALL.into_iter().filter(|caveat| tally.caveats & caveat.bit() != 0).collect();
        Ok(Report {
            ending,
            history,
            caveats,
            instructions: tally.thread_steps,
            clock: self.context.now(),
            unfinished,
            blocks_not_begun: job.launch.grid.volume() - self.next,
        })
    }
}
