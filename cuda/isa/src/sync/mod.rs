//! What an instruction does that other threads can see or wait for: accesses, fences and barriers. Races are found in a
//! journal of these events.

mod ptx;
mod sass;

use rewarp_trace::history::{AccessKind, Space};
use serde::{Deserialize, Serialize};

pub use sass::ProbePoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemoryEvent {
    /// With no space, the addresses are generic.
    Access {
        kind: AccessKind,
        space: Option<Space>,
        semantics: AccessSemantics,
    },
    /// An atomic has given its result.
    Answer {
        space: Option<Space>,
    },
    /// An arrival at an mbarrier, which may be another block's.
    Signal {
        is_own: bool,
    },
    /// A wait for an mbarrier has succeeded.
    Await,
    /// For the whole device, or else for the block.
    Fence {
        is_wide: bool,
    },
    /// At a barrier of the block.
    Arrive {
        waits: bool,
        is_whole: bool,
    },
    Depart,
    ClusterArrive,
    ClusterDepart,
    /// Lanes come to a warp-level instruction, and leave it.
    Gather,
    Part,
    /// Both at once.
    Meet,
    /// Closes a group of `cp.async` copies.
    Commit,
    /// Waits for all but so many such groups.
    Drain(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessSemantics {
    Plain,
    Volatile,
    /// Atomic, with a memory order, or past the cache.
    Strong,
    /// Atomic only among the threads of a block.
    Narrow,
    /// A compare-and-swap.
    Swap,
    /// A store that goes on until its thread's [`MemoryEvent::Drain`].
    Copy,
    /// A store that goes on until its mbarrier says otherwise.
    Bulk,
}

impl MemoryEvent {
    #[inline]
    pub fn has_entries(self) -> bool {
        matches!(
            self,
            MemoryEvent::Access { .. }
                | MemoryEvent::Answer { .. }
                | MemoryEvent::Signal { .. }
                | MemoryEvent::Await
        )
    }

    /// Whether a journal with no loads and stores of shared memory leaves it out.
    pub fn is_of_shared(self) -> bool {
        match self {
            MemoryEvent::Access { kind, space, .. } => {
                space == Some(Space::Shared) && kind != AccessKind::Atomic
            }
            _ => matches!(self, MemoryEvent::Commit | MemoryEvent::Drain(_)),
        }
    }
}
