//! A file that a command writes. It gets its name only once it is whole, and replaces only a file of its own kind.

use std::fs::File;
use std::io::{self, BufWriter};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rewarp_recorder::{Successor, check_trace_path, place_trace};
use rewarp_trace::{Draft, Trace, check_replaceable};

use super::text::tell;
use crate::Result;

#[derive(Clone, Copy)]
pub enum Kind {
    Core,
    Arrays,
    Report,
    Timeline,
    Checks,
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Kind::Core => "a core file",
            Kind::Arrays => "a .npz file",
            Kind::Report => "a rewarp report",
            Kind::Timeline => "a timeline",
            Kind::Checks => "a report of `rewarp doctor`",
        }
    }

    /// Whether a file that starts with these bytes is one.
    fn starts_with(self, start: &[u8]) -> bool {
        let has = |part: &[u8]| start.windows(part.len()).any(|window| window == part);
        match self {
            // The ELF header's `e_type` is ET_CORE.
            Kind::Core => start.starts_with(b"\x7fELF") && start.get(16..18) == Some(&[4, 0]),
            Kind::Arrays => start.starts_with(b"PK\x03\x04") && has(b".npy"),
            Kind::Report => start.starts_with(b"<!doctype html>") && has(b">rewarp report "),
            Kind::Timeline => start.starts_with(b"{\"traceEvents\":"),
            Kind::Checks => start.starts_with(b"{\n  \"checks\": ["),
        }
    }
}

pub struct Destination {
    path: PathBuf,
    kind: Kind,
    draft: Draft,
}

fn cannot_write(path: &Path, error: io::Error) -> Box<dyn std::error::Error> {
    format!("cannot write {}: {error}", path.display()).into()
}

pub fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    identity(one).is_some_and(|it| Some(it) == identity(other))
}

pub fn refuse_trace_itself(path: &Path, trace: &Path) -> Result<()> {
    match is_same_file(path, trace) {
        true => Err(format!("{} is the trace itself", path.display()).into()),
        false => Ok(()),
    }
}

impl Destination {
    /// It fails before the work is done if the file could not be written afterwards.
    pub fn new(path: &Path, kind: Kind, trace: &Path) -> Result<Self> {
        refuse_trace_itself(path, trace)?;
        let draft = check(path, kind).and_then(|()| Draft::beside(path));
        Ok(Destination { path: path.to_owned(), kind, draft: draft.map_err(|it| cannot_write(path, it))? })
    }

    pub fn create(&self) -> Result<BufWriter<File>> {
        self.draft.file().try_clone().map(BufWriter::new).map_err(|error| self.failed(error))
    }

    pub fn failed(&self, error: io::Error) -> Box<dyn std::error::Error> {
        cannot_write(&self.path, error)
    }

    pub fn finish(self) -> Result<()> {
        let checked = check(&self.path, self.kind).and_then(|()| sync_if_replacing(&self.draft, &self.path));
        checked.and_then(|()| self.draft.replace(&self.path)).map_err(|error| self.failed(error))
    }
}

fn check(path: &Path, kind: Kind) -> io::Result<()> {
    check_replaceable(path, kind.name(), |start| kind.starts_with(start))?;
    match path.metadata().is_ok_and(|it| it.permissions().readonly()) {
        true => Err(io::Error::other("it is read-only")),
        false => Ok(()),
    }
}

/// Some file systems report a full disk only here, and the old file must not go before the new one is safe.
fn sync_if_replacing(draft: &Draft, path: &Path) -> io::Result<()> {
    if path.exists() { draft.file().sync_data() } else { Ok(()) }
}

/// [`Destination`] for a trace that is made from another, whose writer has a draft of its own.
pub struct TraceDestination<'a>(&'a Path);

impl<'a> TraceDestination<'a> {
    pub fn new(path: &'a Path) -> Result<Self> {
        check_trace_path(path).and_then(|()| Draft::beside(path)).map_err(|it| cannot_write(path, it))?;
        Ok(TraceDestination(path))
    }

    pub fn finish(self, draft: Draft) -> Result<()> {
        let (path, new) = (self.0, Trace::open(&draft.path())?);
        sync_if_replacing(&draft, path)
            .and_then(|()| place_trace(|path| draft.name(path), path, Successor::Derived(&new), tell))
            .map_err(|error| cannot_write(path, error))
    }
}
