//! The program that workers run: this one, unless it only has rewarp as a library.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

static PROGRAM: OnceLock<File> = OnceLock::new();

/// Names the `rewarp` command of this very build. Only the first call counts.
pub fn set_program(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    PROGRAM.get_or_init(|| file);
    Ok(())
}

/// This names the same program even after its file has been replaced, as by an upgrade.
pub(super) fn held_path() -> PathBuf {
    let name = PROGRAM.get().map_or("exe".to_owned(), |file| format!("fd/{}", file.as_raw_fd()));
    format!("/proc/{}/{name}", std::process::id()).into()
}

/// Where the `rewarp` command is.
pub fn program() -> io::Result<PathBuf> {
    std::fs::read_link(held_path())
}
