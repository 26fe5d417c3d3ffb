//! One block's history, with what the debugger has worked out about it.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use rewarp_history::{AccessId, AccessIndex, WARP_SIZE};
use rewarp_replayer::Window;
use rewarp_trace::history::{Capture, End, Space};
use rewarp_trace::{Dim3, Launch, Span};

use super::program::Program;
use super::schedule::WarpOrder;
use super::timeline::Timeline;
use crate::error::Result;
use crate::motion::Direction;
use crate::unknown::Unknown;

/// Whether a step begins a line depends on the few before it, so those must be real ones too.
const WINDOW_MARGIN: u32 = 4;
/// Accesses are indexed by units of memory of this size.
const UNIT: u64 = 64;

pub(crate) struct Block {
    pub program: Rc<Program>,
    pub history: rewarp_history::Block,
    pub window: Option<Window>,
    pub shared_addresses: RefCell<HashMap<String, Result<u64, Unknown>>>,
    pub warps: Vec<OnceCell<WarpOrder>>,
    accesses: OnceCell<AccessIndex>,
}

impl Deref for Block {
    type Target = Program;

    fn deref(&self) -> &Program {
        &self.program
    }
}

impl Block {
    /// `program` is of the capture's code.
    pub fn new(
        program: Rc<Program>,
        capture: Arc<Capture>,
        launch: Launch,
        window: Option<Window>,
    ) -> Result<Self> {
        let placement = window.as_ref().map_or((0, 0), |window| (window.lead, window.first_step));
        Ok(Block {
            warps: capture.history.threads.chunks(WARP_SIZE).map(|_| OnceCell::new()).collect(),
            history: rewarp_history::Block::new(program.checked.clone(), capture, launch, placement)?,
            shared_addresses: RefCell::default(),
            accesses: OnceCell::new(),
            window,
            program,
        })
    }

    pub fn of_window(program: Rc<Program>, window: Window, launch: Launch) -> Result<Self> {
        Block::new(program, window.capture.clone(), launch, Some(window))
    }

    pub fn capture(&self) -> &Capture {
        &self.history.capture
    }

    pub fn launch(&self) -> &Launch {
        &self.history.launch
    }

    /// The number of the launch, and the index of the block.
    pub fn id(&self) -> (u64, Dim3) {
        (self.capture().launch, self.capture().block)
    }

    /// In the grid.
    pub fn rank(&self) -> u64 {
        self.launch().grid.rank_of(self.capture().block)
    }

    pub fn thread(&self, rank: usize) -> Timeline<'_> {
        Timeline { block: self, indexed: self.history.timeline(rank) }
    }

    pub fn threads(&self) -> impl Iterator<Item = Timeline<'_>> {
        self.history.timelines().map(|indexed| Timeline { block: self, indexed })
    }

    pub fn warp_order(&self, warp: usize) -> &WarpOrder {
        self.warps[warp].get_or_init(|| {
            WarpOrder::of(&self.threads().skip(warp * WARP_SIZE).take(WARP_SIZE).collect::<Vec<_>>())
        })
    }

    /// The first step that a thread can stop at.
    pub fn first_stop(&self) -> u32 {
        self.history.lead.saturating_add(if self.history.first_step == 0 { 0 } else { WINDOW_MARGIN })
    }

    /// The opposite of [`rewarp_history::Block::absolute`], if the thread can stand there in this window.
    pub fn relative(&self, rank: usize, step: u64) -> Option<u32> {
        let step =
            u32::try_from(step.checked_sub(self.history.first_step)?).ok()?.checked_add(self.history.lead)?;
        Some(step).filter(|step| (self.thread(rank).first()..self.thread(rank).len()).contains(step))
    }

    /// Whether the thread has steps that lie past this window.
    pub fn goes_on(&self, rank: usize, direction: Direction) -> bool {
        direction.pick(self.thread(rank).thread.end == End::LogFull, self.history.first_step > 0)
    }

    /// All that may touch these bytes and some more, by thread and then by step.
    pub fn accesses_near(&self, space: Space, span: Span) -> Vec<AccessId> {
        let index = self.accesses.get_or_init(|| AccessIndex::new(&self.history, UNIT, |_, _| true));
        let mut near: Vec<_> = index.near(space, span).flatten().copied().collect();
        near.sort();
        near.dedup();
        near
    }
}
