//! The text of `/proc`. It need not be UTF-8: the kernel cuts a process's name at 15 bytes, even within a character.
//! The `procfs` crate takes names for strings.

use std::fmt::Display;
use std::path::Path;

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
