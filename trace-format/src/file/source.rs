//! The bytes of an open trace. They are read, not mapped: another program may truncate the file, and a mapping
//! would then raise SIGBUS.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::Error;

pub(crate) struct Source {
    pub path: PathBuf,
    /// With none, `path` is opened for each read.
    file: Option<File>,
    /// When it was opened. What has been appended since is not part of this view.
    pub len: usize,
}

/// A name for an open file that holds, for other processes too, whatever becomes of its own name.
pub fn held_path(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

impl Source {
    /// `name` is what messages call it.
    pub fn open(path: &Path, name: &Path) -> Result<Self, Error> {
        let failed = |source| Error::Open { path: name.to_owned(), source };
        // Opening a pipe would wait for a writer.
        if !path.metadata().map_err(failed)?.is_file() {
            return Err(Error::NotATrace(name.to_owned()));
        }
        let file = File::open(path).map_err(failed)?;
        let len = file.metadata().map_err(failed)?.len() as usize;
        Ok(Source { path: name.to_owned(), file: Some(file), len })
    }

    pub fn close(&mut self) {
        self.file = None;
    }

    pub fn held_path(&self) -> PathBuf {
        self.file.as_ref().map_or_else(|| self.path.clone(), held_path)
    }

    pub fn read(&self, offset: usize, len: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len];
        self.fill(offset, &mut bytes).map(|()| bytes)
    }

    pub fn fill(&self, offset: usize, bytes: &mut [u8]) -> Result<(), Error> {
        let outcome = match &self.file {
            Some(file) => file.read_exact_at(bytes, offset as u64),
            None => File::open(&self.path).and_then(|file| file.read_exact_at(bytes, offset as u64)),
        };
        outcome.map_err(|source| match source.kind() {
            io::ErrorKind::UnexpectedEof => Error::Truncated(self.path.clone()),
            _ => Error::Open { path: self.path.clone(), source },
        })
    }
}
