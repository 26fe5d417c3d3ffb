//! All that an instruction can see and change.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use rewarp_trace::Dim3;
use rewarp_trace::history::Cause;

use super::log::Log;
use super::overlay::Overlay;
use super::program::Program;
use crate::memory::{Region, View};
use crate::module::Loaded;
use crate::{Launch, Options};

pub const LANES: usize = 32;

/// One 32-bit word for each lane. A wider register is several rows, low word first. A narrower one may
/// have anything in its upper bits, so readers cut it down. A predicate is 0 or 1.
pub type Row = [u32; LANES];

/// Marks the number of a row as an index into the program's constants, not the current frame.
pub const CONSTANT: u32 = 1 << 31;

/// The rows of a value of up to 64 bits. For a narrower one, `high` is a row of zeros.
#[derive(Clone, Copy, Debug)]
pub struct Source {
    pub low: u32,
    pub high: u32,
}

/// For a register of up to 32 bits, `high` is [`Target::DISCARD`].
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub low: u32,
    pub high: u32,
}

impl Target {
    /// Row 0 of every frame takes what is not wanted.
    pub const DISCARD: u32 = 0;
    pub const NONE: Target = Target { low: Target::DISCARD, high: Target::DISCARD };

    pub fn row(low: u32) -> Target {
        Target { low, high: Target::DISCARD }
    }

    pub fn is_wide(self) -> bool {
        self.high != Target::DISCARD
    }
}

impl Source {
    pub const ZERO: Source = Source::row(CONSTANT);

    pub const fn row(low: u32) -> Source {
        Source { low, high: CONSTANT }
    }
}

impl From<Target> for Source {
    fn from(target: Target) -> Source {
        Source { low: target.low, high: if target.is_wide() { target.high } else { CONSTANT } }
    }
}

/// Why an instruction did not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// The lanes in [`Context::offenders`] would fault.
    Fault,
    /// The instruction at [`Context::unsupported`] cannot be run.
    Unsupported,
    /// A block that is being run ahead of its turn needs something that only the real order can give.
    OutOfTurn,
    TimedOut,
}

/// What instructions did lately, from which the schedulers tell waiting from work.
pub mod activity {
    /// Looked at something that another thread may change.
    pub const POLLED: u8 = 1;
    /// Changed shared or global memory.
    pub const WROTE: u8 = 2;
    /// Used global memory or the clock in a way that a wait does.
    pub const LOOKED_OUT: u8 = 4;
    /// Changed global memory, or exited.
    pub const PROGRESSED: u8 = 8;
    pub const POLLED_HOST: u8 = 16;
    /// Read the clock, or slept.
    pub const TIMED: u8 = 32;
}

pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % LANES);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// Those of the mask that pass a test.
pub fn lanes_where(mask: u32, test: impl Fn(usize) -> bool) -> u32 {
    lanes(mask).filter(|&lane| test(lane)).fold(0, |passed, lane| passed | 1 << lane)
}

/// What stays the same throughout a launch.
pub struct Job<'a> {
    pub module: &'a Loaded,
    pub program: &'a Program,
    pub launch: &'a Launch<'a>,
    pub options: &'a Options<'a>,
    pub private: Vec<Region>,
    pub deadline: Option<Instant>,
    /// `%tid.x`, `.y` and `.z` of each warp.
    pub thread_indices: Vec<[Row; 3]>,
}

#[derive(Default)]
pub struct WarpMemory {
    pub index: u32,
    /// The virtual time until which it sleeps.
    pub wakes: u64,
    /// [`STAGED_ROWS`], then a frame for each call. Lanes in different calls may use the same rows,
    /// since each writes only its own column.
    pub registers: Vec<Row>,
    /// Row `n` is the word at local address `4 * n` of each lane.
    pub local: Vec<Row>,
}

/// Lanes that meet at warp-level instructions leave their value (two rows) and member mask here.
pub const STAGED_ROWS: usize = 3;
pub const STAGED_MEMBERS: usize = 2;

#[derive(Default)]
pub struct BlockMemory {
    pub index: Dim3,
    pub rank: u64,
    pub shared: Vec<u8>,
    pub log: Option<Box<Log>>,
    pub is_observed: bool,
    /// The instruction under way, if the observer watches it.
    pub watched: Option<u32>,
}

/// What a stretch of a launch added up to.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    /// Instructions, counted once a warp.
    pub steps: u64,
    pub thread_steps: u64,
    pub caveats: u8,
}

/// One for each host thread. The running block and warp lend it their memory.
pub struct Context<'a> {
    pub job: &'a Job<'a>,
    pub warp: WarpMemory,
    pub block: BlockMemory,
    pub global: View<'a>,
    /// Present while blocks run ahead of their turn.
    pub overlay: Option<Overlay>,
    /// Then: the number of this thread's share, and of the first share that had to give up.
    pub share: Option<(usize, &'a AtomicUsize)>,
    constants: &'a [Row],
    /// The lanes that the instruction acts for.
    pub mask: u32,
    /// At a warp-level instruction, the lanes that have met.
    pub met: u32,
    /// The first row of the current frame.
    pub base: usize,
    /// The local address of the current frame, and the end of what the thread may touch.
    pub stack: u32,
    pub stack_end: u32,
    pub activity: u8,
    /// The sum of hashes of the addresses polled since the last backward branch.
    pub polled: u64,
    pub tally: Tally,
    /// The virtual time that has passed with no instruction running.
    pub skipped: u64,
    pub offenders: Vec<(usize, Cause)>,
    pub unsupported: u32,
    /// Memory of warps that have exited, which is likely still in the cache.
    pub spare: Vec<(Vec<Row>, Vec<Row>)>,
    next_check: u64,
}

impl<'a> Context<'a> {
    pub fn new(job: &'a Job<'a>) -> Context<'a> {
        Context {
            job,
            warp: WarpMemory::default(),
            block: BlockMemory::default(),
            global: View::new(&job.module.memory, &job.private),
            overlay: None,
            share: None,
            constants: &job.program.constants,
            mask: 0,
            met: 0,
            base: 0,
            stack: 0,
            stack_end: 0,
            activity: 0,
            polled: 0,
            tally: Tally::default(),
            skipped: 0,
            offenders: Vec::new(),
            unsupported: 0,
            spare: Vec::new(),
            next_check: 0,
        }
    }

    #[inline(always)]
    pub fn row(&self, row: u32) -> &Row {
        match row & CONSTANT {
            0 => &self.warp.registers[self.base + row as usize],
            _ => &self.constants[(row ^ CONSTANT) as usize],
        }
    }

    /// Writes the active lanes.
    #[inline(always)]
    pub fn set_row(&mut self, row: u32, values: &Row) {
        blend(&mut self.warp.registers[self.base + row as usize], values, self.mask);
    }

    pub fn values(&self, source: Source) -> [u64; LANES] {
        join(self.row(source.low), self.row(source.high))
    }

    pub fn value(&self, source: Source, lane: usize) -> u64 {
        u64::from(self.row(source.high)[lane]) << 32 | u64::from(self.row(source.low)[lane])
    }

    pub fn set_values(&mut self, target: Target, values: &[u64; LANES]) {
        self.set_row(target.low, &values.map(|value| value as u32));
        if target.is_wide() {
            self.set_row(target.high, &values.map(|value| (value >> 32) as u32));
        }
    }

    /// What each lane brought to the warp-level instruction.
    pub fn staged(&self) -> [u64; LANES] {
        join(&self.warp.registers[0], &self.warp.registers[1])
    }

    /// The lanes that take part in the warp-level instruction with this one.
    pub fn partners(&self, lane: usize) -> u32 {
        self.warp.registers[STAGED_MEMBERS][lane] & self.met | 1 << lane
    }

    pub fn thread_index(&self, lane: usize) -> Dim3 {
        self.job.launch.block.index_of(u64::from(self.warp.index) * LANES as u64 + lane as u64)
    }

    /// A nanosecond passes for each instruction of any warp.
    pub fn now(&self) -> u64 {
        self.job.options.clock.wrapping_add(self.elapsed())
    }

    pub fn elapsed(&self) -> u64 {
        self.tally.steps + self.skipped
    }

    /// Comes before anything whose outcome depends on the order of blocks, other than plain accesses.
    #[inline(always)]
    pub fn in_turn(&self) -> Result<(), Stop> {
        if self.overlay.is_some() { Err(Stop::OutOfTurn) } else { Ok(()) }
    }

    /// Makes offenders of the active lanes for which there is a cause.
    pub fn fault_lanes(
        &mut self,
        mut cause: impl FnMut(&mut Self, usize) -> Option<Cause>,
    ) -> Result<(), Stop> {
        for lane in lanes(self.mask) {
            if let Some(cause) = cause(self, lane) {
                self.offenders.push((lane, cause));
            }
        }
        if self.offenders.is_empty() { Ok(()) } else { Err(Stop::Fault) }
    }

    /// Looks at the real clock only now and then.
    pub fn check_time(&mut self, now: bool) -> Result<(), Stop> {
        if self.tally.steps < self.next_check && !now {
            return Ok(());
        }
        self.next_check = self.tally.steps + (1 << 13);
        let cancelled = self.job.options.cancel.is_some_and(|flag| flag.load(Ordering::Relaxed));
        if cancelled || self.job.deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            return Err(Stop::TimedOut);
        }
        match self.share {
            Some((own, failed)) if failed.load(Ordering::Relaxed) < own => Err(Stop::OutOfTurn),
            _ => Ok(()),
        }
    }
}

fn join(low: &Row, high: &Row) -> [u64; LANES] {
    std::array::from_fn(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane]))
}

/// Each lane's bit. Testing against a table vectorises where shifting by the lane does not.
pub const BITS: Row = {
    let (mut bits, mut lane) = ([0; LANES], 0);
    while lane < LANES {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

#[inline(always)]
pub fn blend(row: &mut Row, values: &Row, mask: u32) {
    if mask == !0 {
        *row = *values;
        return;
    }
    for lane in 0..LANES {
        let keep = u32::from(mask & BITS[lane] == 0).wrapping_neg();
        row[lane] = row[lane] & keep | values[lane] & !keep;
    }
}

/// The lanes in which a predicate is true.
#[inline(always)]
pub fn ballot(row: &Row) -> u32 {
    let mut mask = 0;
    for lane in 0..LANES {
        mask |= row[lane].wrapping_neg() & BITS[lane];
    }
    mask
}
