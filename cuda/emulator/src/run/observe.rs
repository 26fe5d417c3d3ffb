//! Shows a launch to an [`Observer`] while it runs.

use rewarp_trace::Span;
use rewarp_trace::history::{AccessKind, Space, Thread};

use super::context::Context;

/// Sees chosen instructions of chosen blocks. It changes no result, but the launch then uses one core.
pub trait Observer: Sync {
    /// By rank.
    fn watches_block(&self, block: u64) -> bool;
    /// By index in [`crate::Kernel::code`].
    fn watches(&self, instruction: u32) -> bool;
    fn see(&self, sight: &Sight<'_>);
    /// A [`Phase::Access`] of global or shared memory, with the bytes that it got or left.
    fn see_bytes(&self, _sight: &Sight<'_>, _space: Space, _bytes: &[u8]) {}
    /// The lanes whose guard holds have come to this barrier.
    fn see_arrival(&self, _sight: &Sight<'_>, _barrier: u32) {}
}

/// Narrows a probe to one thread, whose log then has no budget.
#[derive(Clone, Copy)]
pub struct Follower<'a> {
    /// By rank.
    pub thread: u32,
    /// Called after each step. It may drop earlier ones, and says whether to go on logging.
    pub trim: &'a (dyn Fn(&mut Thread) -> bool + Sync),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The lanes have come to the instruction, whatever its guard says.
    Before,
    /// One lane accesses global memory.
    Access(AccessKind, Span),
    /// The lanes have run it.
    After,
}

/// Some lanes of a warp at one instruction.
pub struct Sight<'a> {
    pub phase: Phase,
    pub instruction: u32,
    lanes: u32,
    context: &'a Context<'a>,
}

impl Sight<'_> {
    /// By rank.
    pub fn block(&self) -> u64 {
        self.context.block.rank
    }

    /// As a mask.
    pub fn lanes(&self) -> u32 {
        self.lanes
    }

    /// By rank.
    pub fn threads(&self) -> impl Iterator<Item = u32> {
        super::lanes(self.lanes).map(|lane| self.context.warp.index * 32 + lane as u32)
    }

    /// One word of a register of [`crate::Kernel::code`]. `None` if the running function does not have it.
    pub fn register(&self, thread: u32, index: u32, word: u8) -> Option<u32> {
        let function = self.context.job.program.function_at(self.instruction);
        let &(row, bits) = function.registers.get(index.checked_sub(function.first_register)? as usize)?;
        let bits = bits.checked_sub(32 * u16::from(word)).filter(|&bits| bits > 0)?;
        let value = self.context.row(row + u32::from(word))[thread as usize % 32];
        Some(value & u32::MAX >> 32u16.saturating_sub(bits))
    }

    /// The aligned word of local memory at `address`; 0 where nothing was stored.
    pub fn local_word(&self, thread: u32, address: u32) -> u32 {
        self.context.warp.local.get(address as usize / 4).map_or(0, |row| row[thread as usize % 32])
    }
}

impl Context<'_> {
    /// Gives whether the observer watches the instruction.
    #[cold]
    pub(super) fn show(&self, phase: Phase, instruction: u32, lanes: u32) -> bool {
        let observer = self.job.options.observer.filter(|it| lanes != 0 && it.watches(instruction));
        observer.inspect(|it| it.see(&Sight { phase, instruction, lanes, context: self })).is_some()
    }

    /// Shows something of the instruction under way, if the observer watches that.
    #[cold]
    pub(super) fn show_with(&self, phase: Phase, lanes: u32, show: impl FnOnce(&dyn Observer, &Sight<'_>)) {
        if let Some((observer, instruction)) = self.job.options.observer.zip(self.block.watched) {
            show(observer, &Sight { phase, instruction, lanes, context: self });
        }
    }
}
