//! The kinds of probe. A new one is a variant here, with the code that it puts at a kernel's start and around each
//! instruction; `layout` finds the places for that.

use rewarp_isa::sass::encode::Op;

use crate::journal::Keeper;
use crate::kernel::Site;
use crate::record::Probes;
use crate::{Delays, Table};

/// What a probed run does, besides writing the plan's log and making the checks of its guard.
#[derive(Clone, Copy)]
pub enum Pass<'a> {
    /// Nothing more.
    Log,
    /// The plan's log is a ring for one thread, whose length is a power of two, to be read by a [`crate::Stream`]
    /// while it is written. The block's other threads write to as much memory at `unread`, a multiple of 4 GiB.
    Stream { unread: u64 },
    /// Make a search or a census. The plan has no log.
    Fill(&'a Table<'a>),
    /// The plan has no log.
    Journal(&'a Keeper),
    /// In every block.
    Delays(Delays),
}

impl Probes<'_> {
    /// Code for a kernel's start, which sets P0 in the blocks that are to run the first copy. With none, there is only
    /// one copy.
    pub fn choosing(self, launches_itself: bool) -> Option<Vec<Op>> {
        let choosing = match self.pass {
            Pass::Fill(table) => Some(self.table_prologue(table)),
            Pass::Journal(keeper) => Some(self.journal_prologue(keeper)),
            Pass::Log | Pass::Stream { .. } | Pass::Delays(_) => {
                self.plan.log.as_ref().map(|log| self.prologue(log))
            }
        };
        let choosing = choosing.map(|it| if launches_itself { self.only_in_host_grid(it) } else { it });
        match self.pass {
            // With no log the two copies are alike, so it does not matter which one P0 picks.
            Pass::Delays(delays) => {
                Some([self.delay_prologue(delays), choosing.unwrap_or_default()].concat())
            }
            _ => choosing,
        }
    }

    /// `None` if the second copy is the original code.
    pub fn of_second_copy(self) -> Option<Self> {
        match self.pass {
            Pass::Delays(_) => Some(self),
            _ => self.plan.guard.as_ref().map(|_| Probes { pass: Pass::Log, ..self }),
        }
    }

    /// For instruction `number` of the kernel's code, ahead of the log's and the guard's.
    pub fn pass_before(self, number: usize, site: &Site, may_loop: bool) -> Vec<Op> {
        match self.pass {
            Pass::Fill(table) => self.tap_before(table, number, site, may_loop),
            Pass::Journal(keeper) => self.journal_before(keeper, number, site),
            Pass::Delays(delays) => self.delay(delays, number, site),
            Pass::Log | Pass::Stream { .. } => Vec::new(),
        }
    }

    /// Once the instruction has finished, behind the log's.
    pub fn pass_after(self, number: usize, site: &Site) -> Vec<Op> {
        match self.pass {
            Pass::Fill(table) => self.tap_after(table, number, site),
            Pass::Journal(keeper) => self.journal_after(keeper, number, site),
            Pass::Log | Pass::Stream { .. } | Pass::Delays(_) => Vec::new(),
        }
    }
}
