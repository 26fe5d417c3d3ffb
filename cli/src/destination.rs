//! A file that a command writes. It gets its name only once it is whole.

use std::fs::File;
use std::io::{self, BufWriter};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::Result;

pub struct Destination {
    path: PathBuf,
    /// Beside it.
    folder: TempDir,
}

fn cannot_write(path: &Path, error: io::Error) -> Box<dyn std::error::Error> {
    format!("cannot write {}: {error}", path.display()).into()
}

impl Destination {
    /// It refuses to replace `trace`, or anything but a plain file.
    pub fn new(path: &Path, trace: &Path) -> Result<Self> {
        let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
        if identity(path) == identity(trace) {
            return Err(format!("{} is the trace itself", path.display()).into());
        }
        if path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(cannot_write(path, io::Error::other("it is not a plain file")));
        }
        let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        parent.read_dir().map_err(|error| cannot_write(path, error))?;
        let folder = tempfile::tempdir_in(parent).map_err(|error| cannot_write(path, error.kind().into()))?;
        Ok(Destination { path: path.to_owned(), folder })
    }

    /// Where to write in the meantime.
    pub fn partial(&self) -> PathBuf {
        self.folder.path().join("partial")
    }

    /// Only its owner can read it, since it has the program's data.
    pub fn create(&self) -> Result<BufWriter<File>> {
        let file = File::options().write(true).create_new(true).mode(0o600).open(self.partial());
        file.map(BufWriter::new).map_err(|error| self.failed(error))
    }

    pub fn failed(&self, error: io::Error) -> Box<dyn std::error::Error> {
        cannot_write(&self.path, error)
    }

    pub fn finish(self) -> Result<()> {
        std::fs::rename(self.partial(), &self.path).map_err(|error| self.failed(error))
    }
}
