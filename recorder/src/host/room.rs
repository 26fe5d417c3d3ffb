//! Whether there is memory for a copy of a process. The copy costs nothing at first, and then a page for each that
//! the program writes to; so at worst as much again.

use std::path::{Path, PathBuf};

use rewarp_trace::procfs::text;

use super::maps::field;

/// A copy is given up if less than this is left.
const RESERVE: u64 = 128 << 20;

/// The names of a control group's limit, its use, and the part of that which can be taken back; in version 2 and in 1.
const GROUPS: [(&str, &str, [&str; 3]); 2] = [
    ("0::", "/sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file "]),
    (
        ":memory:",
        "/sys/fs/cgroup/memory",
        ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "],
    ),
];

fn kibibytes(text: &str, name: &str) -> Option<u64> {
    field(text, name).map(|count| count << 10)
}

pub struct Room {
    /// What the process has written, and may write.
    pub used: u64,
    promised: u64,
    /// Those that it is in, each with the names of its figures.
    groups: Vec<(PathBuf, [&'static str; 3])>,
}

impl Room {
    pub fn of(process: u32) -> Self {
        let (status, memberships) =
            (text(format!("/proc/{process}/status")), text(format!("/proc/{process}/cgroup")));
        let mut groups = Vec::new();
        for (mark, root, names) in GROUPS {
            for (_, path) in memberships.lines().filter_map(|line| line.split_once(mark)) {
                let above = Path::new(path.trim_start_matches('/')).ancestors();
                groups.extend(above.map(|path| (Path::new(root).join(path), names)));
            }
        }
        let size = |name| kibibytes(&status, name).unwrap_or(0);
        Room {
            used: size("RssAnon:") + size("VmSwap:") + size("HugetlbPages:"),
            promised: size("VmData:"),
            groups,
        }
    }

    fn left(&self) -> u64 {
        let in_groups = self.groups.iter().filter_map(|(group, [limit, used, cache])| {
            let (limit, used) = (field(&text(group.join(limit)), "")?, field(&text(group.join(used)), "")?);
            Some(limit.saturating_sub(
                used.saturating_sub(field(&text(group.join("memory.stat")), cache).unwrap_or(0)),
            ))
        });
        in_groups.chain(kibibytes(&text("/proc/meminfo"), "MemAvailable:")).min().unwrap_or(0)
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
        self.left() >= self.used + 2 * RESERVE && self.may_promise()
    }

    pub fn is_running_out(&self) -> bool {
        self.left() < RESERVE
    }
}
