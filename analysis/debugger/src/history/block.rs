//! One block's history, checked; or a window of one long thread's.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use rewarp_replayer::Window;
use rewarp_trace::history::{Capture, End, Space};
use rewarp_trace::{Launch, Span};

use super::order::WARP_SIZE;
use super::program::Program;
use super::schedule::WarpOrder;
use super::timeline::{Indices, Timeline};
use crate::error::{Error, Result};
use crate::movement::stepping::Direction;
use crate::values::value::Unknown;

/// Whether a step begins a line depends on the few before it, so those must be real ones too.
const WINDOW_MARGIN: u32 = 4;
/// Accesses are indexed by pieces of memory of this size.
const PIECE: u64 = 64;

/// A thread's rank, and an index into its accesses.
type AccessId = (u32, u32);
/// Its number, or `None` for the accesses that may lie in several.
type Piece = (Space, Option<u64>);

pub(crate) struct Block {
    pub program: Rc<Program>,
    pub capture: Arc<Capture>,
    pub window: Option<Window>,
    /// In a window, so many steps are a digest of all that came before it.
    pub lead: u32,
    /// The number, in the whole thread, of the step after those.
    first_step: u64,
    pub launch: Launch,
    pub shared_addresses: RefCell<HashMap<String, Result<u64, Unknown>>>,
    /// By thread.
    indices: Vec<Indices>,
    warps: Vec<OnceCell<WarpOrder>>,
    accesses: OnceCell<HashMap<Piece, Vec<AccessId>>>,
}

impl Deref for Block {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl Block {
    /// `program` is of the capture's code.
    pub fn new(program: Rc<Program>, capture: Arc<Capture>, launch: Launch) -> Result<Self> {
        check(&capture, &launch).map_err(Error::DamagedHistory)?;
        let threads = &capture.history.threads;
        Ok(Block {
            indices: threads.iter().map(|_| Indices::default()).collect(),
            warps: threads.chunks(WARP_SIZE).map(|_| OnceCell::new()).collect(),
            shared_addresses: RefCell::default(),
            accesses: OnceCell::new(),
            window: None,
            lead: 0,
            first_step: 0,
            program,
            capture,
            launch,
        })
    }

    pub fn of_window(program: Rc<Program>, window: Window, launch: Launch) -> Result<Self> {
        let whole = Block::new(program, window.capture.clone(), launch)?;
        Ok(Block { lead: window.lead, first_step: window.first_step, window: Some(window), ..whole })
    }

    pub fn thread(&self, rank: usize) -> Timeline<'_> {
        Timeline {
            block: self,
            rank,
            thread: &self.capture.history.threads[rank],
            indices: &self.indices[rank],
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = Timeline<'_>> {
        (0..self.indices.len()).map(|rank| self.thread(rank))
    }

    pub fn warp_order(&self, warp: usize) -> &WarpOrder {
        self.warps[warp].get_or_init(|| {
            WarpOrder::of(&self.threads().skip(warp * WARP_SIZE).take(WARP_SIZE).collect::<Vec<_>>())
        })
    }

    pub fn first_fidelity(&self) -> u32 {
        if self.first_step == 0 { self.lead } else { self.lead.saturating_add(WINDOW_MARGIN) }
    }

    /// How many steps the thread has made in all, when it is at this one of the window.
    pub fn absolute(&self, step: u32) -> u64 {
        self.first_step + u64::from(step.saturating_sub(self.lead))
    }

    /// The opposite of [`Self::absolute`], if the thread can stand there in this window.
    pub fn relative(&self, rank: usize, step: u64) -> Option<u32> {
        let step = u32::try_from(step.checked_sub(self.first_step)?).ok()?.checked_add(self.lead)?;
        Some(step).filter(|step| (self.thread(rank).first()..self.thread(rank).len()).contains(step))
    }

    /// Whether the thread has steps that lie past this window.
    pub fn goes_on(&self, rank: usize, direction: Direction) -> bool {
        match direction {
            Direction::Forward => self.thread(rank).thread.end == End::LogFull,
            Direction::Reverse => self.first_step > 0,
        }
    }

    /// All that may touch these bytes and some more, by thread and then by step.
    pub fn accesses_near(&self, space: Space, span: Span) -> Vec<AccessId> {
        let index = self.accesses.get_or_init(|| {
            let mut index = HashMap::<_, Vec<_>>::new();
            for (rank, thread) in (0..).zip(&self.capture.history.threads) {
                let all = (0..).zip(&thread.accesses);
                for (number, access) in
                    all.filter(|(_, it)| matches!(it.space, Space::Global | Space::Shared))
                {
                    let within = access.span.filter(|span| span.len <= PIECE - span.start % PIECE);
                    let key = (access.space, within.map(|span| span.start / PIECE));
                    index.entry(key).or_default().push((rank, number));
                }
            }
            index
        });
        let pieces = (span.start / PIECE..span.end().div_ceil(PIECE)).map(Some).chain([None]);
        let mut near: Vec<_> =
            pieces.filter_map(|piece| index.get(&(space, piece))).flatten().copied().collect();
        near.sort();
        near
    }
}

/// All that the rest of this crate relies on to index without checking.
fn check(capture: &Capture, launch: &Launch) -> Result<(), &'static str> {
    let (code, threads) = (&capture.history.code, &capture.history.threads);
    let require = |holds: bool, complaint| holds.then_some(()).ok_or(complaint);
    require(threads.len() as u64 == launch.block.volume(), "it has the wrong number of threads")?;
    for thread in threads {
        let known = thread.steps.iter().all(|&index| (index as usize) < code.instructions.len());
        require(known, "a step is at no instruction")?;
        let sorted = thread.call_depth.is_sorted_by_key(|change| change.step)
            && thread.active_lanes.is_sorted_by_key(|change| change.step)
            && thread.accesses.is_sorted_by_key(|access| access.step);
        let inside = thread.accesses.last().is_none_or(|access| (access.step as usize) < thread.steps.len());
        require(sorted && inside, "a thread's records are out of order")?;
    }
    Ok(())
}
