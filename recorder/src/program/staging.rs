//! The folder of the libraries that are loaded into the program.

use std::io;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};

use crate::Error;

/// It is private, and is removed on drop.
pub struct Staging(tempfile::TempDir);

/// The loader splits its lists at spaces and colons, and maps no library from a `noexec` mount. A socket's path must
/// be short.
fn is_fit(parent: &Path) -> bool {
    parent.to_str().is_some_and(|text| text.len() < 64 && !text.contains([' ', ':']))
        && statvfs(parent).is_ok_and(|mount| !mount.flags().contains(FsFlags::ST_NOEXEC))
}

impl Staging {
    /// In the temporary folder, or else the first other usual place that will do.
    pub fn new() -> Result<Self, Error> {
        let usual = [std::env::temp_dir(), "/tmp".into(), "/var/tmp".into(), "/dev/shm".into()];
        let own = ["XDG_RUNTIME_DIR", "HOME"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
        let parents =
            usual.into_iter().chain(own).chain([".".into()]).filter_map(|it| std::path::absolute(it).ok());
        let make = |parent| tempfile::Builder::new().prefix("rewarp-").tempdir_in(parent).ok();
        let advice = "no temporary folder can be written to and allows execution; set TMPDIR to one that does, \
                      with a short path and no space or colon";
        Ok(Staging(parents.filter(|it| is_fit(it)).find_map(make).ok_or_else(|| io::Error::other(advice))?))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn unpack(&self, name: &str, bytes: &[u8]) -> Result<PathBuf, Error> {
        let path = self.path().join(name);
        std::fs::write(&path, bytes)?;
        Ok(path)
    }
}
