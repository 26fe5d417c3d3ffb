//! What the replayer asks of a probed run.

use rewarp_trace::Dim3;
use rewarp_trace::history::Windows;

/// What a probed run does, and where it finds its memory.
#[derive(Clone, Debug)]
pub struct Plan {
    pub block_size: Dim3,
    pub windows: Windows,
    /// The address of [`SCRATCH_LEN`] bytes of local memory, aligned to 16, under the deepest frame.
    pub scratch: u32,
    /// By how much the stack was enlarged to hold them.
    pub extra_stack: u32,
    pub log: Option<Log>,
    pub guard: Option<Guard>,
}

pub const SCRATCH_LEN: u32 = 64;

/// Logs every step of some threads of one block. Entries are 16 bytes, and lie in rows of one entry for
/// each thread, so that a warp's stores coalesce.
#[derive(Clone, Debug)]
pub struct Log {
    pub block: Dim3,
    /// The block's rank in its cluster.
    pub cluster_rank: u32,
    /// By rank.
    pub threads: std::ops::Range<u32>,
    /// Zeroed memory at a multiple of 4 GiB.
    pub address: u64,
    /// Under 2 GiB.
    pub len: u32,
}

impl Log {
    pub(crate) const ENTRY_LEN: u32 = 16;

    pub fn row_len(&self) -> u32 {
        self.threads.len() as u32 * Self::ENTRY_LEN
    }

    /// The offset of a thread's last entry, which is zero unless the thread has used all its room.
    pub fn last_entry(&self, rank: u32) -> u32 {
        self.limit() - self.row_len() + (rank - self.threads.start) * Self::ENTRY_LEN
    }

    /// The rows end here. The next entry takes whatever does not fit, and nobody reads it.
    pub fn limit(&self) -> u32 {
        (self.len - Self::ENTRY_LEN) / self.row_len() * self.row_len()
    }
}

/// Checks each access, call, assert and trap before it happens, in every thread. An offender is listed,
/// its warp waits so that others can be listed too, and then it does what it was about to do.
#[derive(Clone, Debug)]
pub struct Guard {
    /// At a multiple of 4 GiB, [`crate::TABLE_LEN`] bytes: 0 for each [`crate::GRANULE`] that certainly faults.
    pub table: u64,
    /// At a multiple of 4 GiB, [`crate::OFFENDER_LIST_LEN`] zeroed bytes that outlive a fault.
    pub list: u64,
    /// Shared addresses from here on fault.
    pub shared_limit: u32,
    /// How long an offender waits, in the logged block and in the others.
    pub focus_hold_ms: u32,
    pub hold_ms: u32,
}
