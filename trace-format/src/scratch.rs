//! Temporary folders that can also be removed when a signal ends the process, and no destructor runs.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static FOLDERS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn folders() -> MutexGuard<'static, Vec<PathBuf>> {
    FOLDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A private folder, removed on drop.
#[derive(Debug)]
pub struct Scratch(PathBuf);

impl Scratch {
    /// In the system's place for temporary files.
    pub fn new() -> io::Result<Self> {
        let parent = std::env::temp_dir();
        let name = |error: io::Error| {
            io::Error::new(
                error.kind(),
                format!("temporary files cannot go in {} (TMPDIR): {error}", parent.display()),
            )
        };
        Self::inside(&parent).map_err(name)
    }

    pub fn inside(parent: &Path) -> io::Result<Self> {
        // This error names the cause alone, and tempfile's would add a path that the user never gave.
        parent.read_dir()?;
        let mut folders = folders();
        let mut builder = tempfile::Builder::new();
        builder.prefix(".rewarp-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let path = builder.tempdir_in(parent).map_err(|error| error.kind())?.keep();
        folders.push(path.clone());
        Ok(Scratch(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Removes all of them, and calls `end` before another can be made.
    pub fn remove_all_then(end: impl FnOnce()) {
        let folders = folders();
        folders.iter().for_each(|folder| drop(std::fs::remove_dir_all(folder)));
        end();
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let mut folders = folders();
        let _ = std::fs::remove_dir_all(&self.0);
        folders.retain(|folder| *folder != self.0);
    }
}
