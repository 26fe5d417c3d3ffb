//! Whether there is memory for a copy of a process. The copy costs nothing at first, and then a page for each that
//! the program writes to; so at worst as much again.

use rewarp_trace::procfs::{MemoryLimits, kibibytes, text};

/// A copy is given up if less than this is left.
const RESERVE: u64 = 128 << 20;

pub struct Room {
    /// What the process has written, and may write.
    pub used: u64,
    promised: u64,
    limits: MemoryLimits,
}

impl Room {
    pub fn of(process: u32) -> Self {
        let status = text(format!("/proc/{process}/status"));
        let size = |name| kibibytes(&status, name).unwrap_or(0);
        Room {
            used: size("RssAnon:") + size("VmSwap:") + size("HugetlbPages:"),
            promised: size("VmData:"),
            limits: MemoryLimits::of(process),
        }
    }

    /// With strict accounting, the copy counts in full from the start.
    fn may_promise(&self) -> bool {
        let needed = |info: &str| Some(kibibytes(info, "Committed_AS:")? + 2 * self.promised);
        text("/proc/sys/vm/overcommit_memory").trim() != "2" || {
            let info = text("/proc/meminfo");
            needed(&info) <= kibibytes(&info, "CommitLimit:")
        }
    }

    pub fn fits_copy(&self) -> bool {
        self.limits.left() >= self.used + 2 * RESERVE && self.may_promise()
    }

    pub fn is_running_out(&self) -> bool {
        self.limits.left() < RESERVE
    }
}
