//! One block's history, checked; or a window of one long thread's.

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use rewarp_trace::Launch;
use rewarp_trace::history::{Capture, End, Space, Thread};

use crate::barriers::{Ticks, Uses};
use crate::timeline::Indices;
use crate::{Damaged, Program, Timeline, require};

pub struct Block {
    pub program: Rc<Program>,
    pub capture: Arc<Capture>,
    pub launch: Launch,
    /// In a window, so many steps are a digest of all that came before it.
    pub lead: u32,
    /// The number, in the whole thread, of the step after those.
    pub first_step: u64,
    /// By thread.
    indices: Vec<Indices>,
    pub(crate) barrier_uses: OnceCell<Uses>,
    pub(crate) barrier_ticks: OnceCell<Ticks>,
}

impl Block {
    /// `program` is of the capture's code.
    pub fn new(
        program: Rc<Program>,
        capture: Arc<Capture>,
        launch: Launch,
        (lead, first_step): (u32, u64),
    ) -> Result<Self, Damaged> {
        let threads = &capture.history.threads;
        require(threads.len() as u64 == launch.block.volume(), "it has the wrong number of threads")?;
        for Thread { steps, call_depth, active_lanes, accesses, .. } in threads {
            require(
                steps.iter().all(|it| program.instructions().contains(it)),
                "a step is at no instruction",
            )?;
            let sorted = call_depth.is_sorted_by_key(|change| change.step)
                && active_lanes.is_sorted_by_key(|change| change.step)
                && accesses.is_sorted_by_key(|access| access.step);
            let inside = accesses.last().is_none_or(|access| (access.step as usize) < steps.len());
            require(sorted && inside, "a thread's records are out of order")?;
        }
        let indices = threads.iter().map(|_| Indices::default()).collect();
        Ok(Block {
            program,
            capture,
            launch,
            lead,
            first_step,
            indices,
            barrier_uses: OnceCell::new(),
            barrier_ticks: OnceCell::new(),
        })
    }

    pub fn timeline(&self, rank: usize) -> Timeline<'_> {
        let (thread, indices) = (&self.capture.history.threads[rank], &self.indices[rank]);
        Timeline { history: self, program: &self.program, rank, thread, indices }
    }

    pub fn timelines(&self) -> impl Iterator<Item = Timeline<'_>> {
        (0..self.indices.len()).map(|rank| self.timeline(rank))
    }

    /// How many steps a thread has made in all, when it is at this one of the window.
    pub fn absolute(&self, step: u32) -> u64 {
        self.first_step + u64::from(step.saturating_sub(self.lead))
    }

    /// PTX leaves the layout of shared memory to the device, but any use of a variable's name gives its address away.
    pub fn shared_address(&self, symbol: &str) -> Option<u64> {
        let mention = |index| match self.program.decoded(index) {
            rewarp_isa::Instruction::Ptx(it) => Some((it.offset_from(symbol)?, it.gives_address())),
            rewarp_isa::Instruction::Sass(_) => None,
        };
        let mentions: Vec<_> = self.program.instructions().map(mention).collect();
        mentions.iter().flatten().next()?;
        let window = self.capture.history.windows.shared;
        let mut uses = self.timelines().flat_map(|thread| (0..thread.len()).map(move |step| (thread, step)));
        uses.find_map(|(thread, step)| {
            let (offset, gives_address) = mentions[thread.index(step) as usize]?;
            let address = match gives_address {
                true => thread.result(*thread.instruction(step).writes.first()?, step)? as u64,
                false => {
                    thread.accesses(step..step + 1).iter().find(|it| it.space == Space::Shared)?.span?.start
                }
            };
            (if window.contains(address) { address - window.start } else { address }).checked_sub(offset)
        })
    }

    /// Whether some of the block's steps are not in the history.
    pub fn is_partial(&self) -> bool {
        self.capture.history.threads.iter().any(|thread| thread.end == End::LogFull)
    }
}
