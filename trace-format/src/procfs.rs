//! The text of `/proc`. It need not be UTF-8: the kernel cuts a process's name at 15 bytes, even within a character.
//! The `procfs` crate takes names for strings.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// Empty if the file cannot be read, as when its process has ended.
pub fn text(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// This process's mappings.
pub fn own_maps() -> std::io::Result<String> {
    let named = |error| std::io::Error::other(format!("cannot read /proc/self/maps: {error}"));
    Ok(String::from_utf8_lossy(&std::fs::read("/proc/self/maps").map_err(named)?).into_owned())
}

/// A field of a process's or a thread's `status`, such as `PPid`.
pub fn status(process: impl Display, name: &str) -> Option<String> {
    let text = text(format!("/proc/{process}/status"));
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// The number after `name`, in a file such as `status` or `meminfo`.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// Likewise, in bytes.
pub fn kibibytes(text: &str, name: &str) -> Option<u64> {
    field(text, name).map(|count| count << 10)
}

/// The names of a control group's limit, its use, and the part of that which can be taken back; in version 2 and in 1.
const GROUPS: [(&str, &str, [&str; 3]); 2] = [
    ("0::", "/sys/fs/cgroup", ["memory.max", "memory.current", "inactive_file "]),
    (
        ":memory:",
        "/sys/fs/cgroup/memory",
        ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "],
    ),
];

/// The control groups that a process is in, each with the names of its figures.
pub struct MemoryLimits(Vec<(PathBuf, [&'static str; 3])>);

impl MemoryLimits {
    pub fn of(process: u32) -> Self {
        let (memberships, mut groups) = (text(format!("/proc/{process}/cgroup")), Vec::new());
        for (mark, root, names) in GROUPS {
            for (_, path) in memberships.lines().filter_map(|line| line.split_once(mark)) {
                let above = Path::new(path.trim_start_matches('/')).ancestors();
                groups.extend(above.map(|path| (Path::new(root).join(path), names)));
            }
        }
        MemoryLimits(groups)
    }

    /// The bytes that the process could still take, within them and the machine's memory.
    pub fn left(&self) -> u64 {
        let in_groups = self.0.iter().filter_map(|(group, [limit, used, cache])| {
            let (limit, used) = (field(&text(group.join(limit)), "")?, field(&text(group.join(used)), "")?);
            Some(limit.saturating_sub(
                used.saturating_sub(field(&text(group.join("memory.stat")), cache).unwrap_or(0)),
            ))
        });
        in_groups.chain(kibibytes(&text("/proc/meminfo"), "MemAvailable:")).min().unwrap_or(0)
    }
}
