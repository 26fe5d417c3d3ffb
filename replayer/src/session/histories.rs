//! The histories that a session has at hand, so that a block is not run again for each question.

use std::sync::Arc;

use rewarp_trace::history::{Capture, End, Outcome};
use rewarp_trace::{Dim3, Trace};

use crate::Error;

/// A history can take hundreds of megabytes, so only the latest few are kept.
const KEPT_CAPTURES: usize = 8;
const KEPT_STEPS: usize = 24 << 20;
const WINDOW_STEPS: u32 = 1 << 21;
/// How the outcome of the history of a run with chaos begins. The seed follows.
pub(super) const CHAOS_PREFIX: &str = "chaos with seed ";

/// Which window of a long thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    First,
    Around(u64),
    Last,
}

/// Which of the histories in a trace a session answers from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavedHistories {
    All,
    WithoutChaos,
}

pub(super) struct Histories {
    /// Of plain runs, oldest first.
    pub kept: Vec<Arc<Capture>>,
    /// It stands for its block, whole or not.
    pub of_chaos: Option<Arc<Capture>>,
    saved: SavedHistories,
    pub window_steps: u32,
    /// The launch, block and rank of the latest thread that was found to need windows.
    pub long_thread: Option<(u64, Dim3, u32)>,
    /// The latest history is a window that cannot be kept or saved.
    pub is_past_first_window: bool,
}

fn is_of_chaos(capture: &Capture) -> bool {
    matches!(&capture.outcome, Outcome::Differs(how) if how.starts_with(CHAOS_PREFIX))
}

impl Histories {
    pub fn new(saved: SavedHistories) -> Self {
        Histories {
            kept: Vec::new(),
            of_chaos: None,
            saved,
            window_steps: WINDOW_STEPS,
            long_thread: None,
            is_past_first_window: false,
        }
    }

    /// The latest of a run of this launch with chaos, from this session or an earlier one.
    pub fn of_chaos(&mut self, trace: &Trace, launch: u64) -> Result<Option<Arc<Capture>>, Error> {
        if self.saved == SavedHistories::All
            && self.of_chaos.as_ref().is_none_or(|kept| kept.launch != launch)
        {
            for block in trace.saved_blocks(launch).into_iter().rev() {
                if let Some(saved) = trace.saved_capture(launch, block)?.filter(is_of_chaos) {
                    self.of_chaos = Some(Arc::new(saved));
                    break;
                }
            }
        }
        Ok(self.of_chaos.clone().filter(|kept| kept.launch == launch))
    }

    /// One that was made or saved earlier.
    pub fn find(
        &self,
        trace: &Trace,
        launch: u64,
        block: Dim3,
        rank: usize,
        part: Part,
        is_moving: bool,
    ) -> Result<Option<Arc<Capture>>, Error> {
        let size = self.window_steps as usize;
        let serves = |capture: &Capture, enough: usize| {
            let thread = capture.history.threads.get(rank);
            thread.is_none_or(|thread| thread.end != End::LogFull || thread.steps.len() >= enough)
        };
        let enough = if part == Part::First { size } else { usize::MAX };
        // What was saved, or run with chaos, opens with no device, even if it is only the thread's start.
        let least = if is_moving { enough } else { 1 };
        if let Some(of_chaos) =
            self.of_chaos.as_ref().filter(|it| (it.launch, it.block) == (launch, block) && serves(it, least))
        {
            return Ok(Some(of_chaos.clone()));
        }
        let mut same_block = self.kept.iter().filter(|it| (it.launch, it.block) == (launch, block));
        if let Some(kept) = same_block.find(|capture| serves(capture, enough)) {
            return Ok(Some(kept.clone()));
        }
        let is_wanted = |saved: &Capture| {
            serves(saved, least) && (self.saved == SavedHistories::All || !is_of_chaos(saved))
        };
        Ok(trace.saved_capture(launch, block)?.filter(is_wanted).map(Arc::new))
    }

    pub fn keep(&mut self, capture: &Arc<Capture>) {
        self.kept.retain(|kept| !Arc::ptr_eq(kept, capture));
        self.kept.push(capture.clone());
        let steps = |all: &[Arc<Capture>]| {
            all.iter().flat_map(|it| &it.history.threads).map(|it| it.steps.len()).sum::<usize>()
        };
        while self.kept.len() > KEPT_CAPTURES || (self.kept.len() > 1 && steps(&self.kept) > KEPT_STEPS) {
            self.kept.remove(0);
        }
    }

    pub fn set_window_steps(&mut self, steps: u32) {
        (self.window_steps, self.long_thread) = (steps.clamp(16, 1 << 24), None);
        self.kept.clear();
    }

    /// With another timeout, those runs may go further.
    pub fn forget_timed_out(&mut self) {
        self.long_thread = None;
        self.kept.retain(|capture| {
            capture.history.threads.iter().all(|thread| thread.end != End::TimedOut)
                && capture.outcome != Outcome::Unfinished
        });
    }
}
