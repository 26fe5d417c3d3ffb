use std::io;
use std::path::PathBuf;

/// Why a trace cannot be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot open {}: {source}", path.display())]
    Open { path: PathBuf, source: io::Error },
    #[error("cannot write {}: {source}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("{} is not a rewarp trace; make one with `rewarp record -o FILE.rwp -- PROGRAM`", .0.display())]
    NotATrace(PathBuf),
    #[error("{} has trace format {found}, and this rewarp reads up to {}; upgrade rewarp", path.display(), crate::VERSION)]
    NewerVersion { path: PathBuf, found: u32 },
    #[error("{} has been truncated since it was opened", .0.display())]
    Truncated(PathBuf),
    #[error("the trace is damaged at byte {offset}: {cause}")]
    Damaged { offset: u64, cause: String },
    #[error("the trace is damaged: an event refers to bytes that are not in the file")]
    MissingChunk,
    #[error("the trace lacks the bytes of a copy that came too fast for the disk; record with --keep-all")]
    Withheld,
    #[error("a record of {0} bytes is more than one frame of a trace can hold")]
    TooLarge(usize),
}
