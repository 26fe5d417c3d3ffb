//! What a history cannot tell of a value.

/// Why a value cannot be shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("not yet set")]
    NotYetSet,
    #[error("optimized out")]
    OptimizedOut,
    #[error("not in the history")]
    NotLogged,
    #[error("unordered: another thread stores here at about this time")]
    Unordered,
    #[error("unordered: several threads accessed it at once")]
    Contended,
    #[error("changed at about this time by a store that is not in the history")]
    ChangedOutside,
    #[error("unreadable")]
    Unreadable,
    #[error("location not understood")]
    Unsupported,
}

/// Something to know about what went into a value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Caveat {
    /// What other blocks store to is not known.
    #[error("global memory is shown without the stores of other blocks")]
    OtherBlocks,
    #[error(
        "other blocks store to this memory in this launch, so it may have differed; <?> marks what they store to"
    )]
    StoredByOthers,
    #[error("memory is shown without the stores that the log had no room for")]
    UnloggedSteps,
    #[error(
        "a bool may be out of date: nvcc leaves some assignments of conditions out of its debug information"
    )]
    UnlistedAssignment,
    /// Why some of it could not be read.
    #[error("{0}")]
    Unreadable(String),
}

pub(crate) type Byte = Result<u8, Unknown>;
