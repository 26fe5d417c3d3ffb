//! How closely a rerun follows each function.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A rerun must make the call just where the recording has it.
    Matched,
    /// Likewise, but repeats of one answer are only counted.
    Question,
    /// It is often whichever thread drops the last reference that frees, and the runtime loads code in whichever
    /// thread needs it first. The driver answers.
    Unmatched,
}

impl Role {
    /// For a call in a trace, which has only its name.
    pub fn of(function: &str) -> Role {
        const QUESTIONS: &str = "StreamQuery EventQuery EventElapsedTime MemGetInfo";
        const MATCHED: &str = "Launch StreamAddCallback GraphLaunch Memcpy Memset StreamWriteValue StreamWaitValue \
            StreamBatchMemOp MemAlloc MemHostAlloc MemHostRegister MemMap TexObjectCreate SurfObjectCreate \
            GraphConditionalHandleCreate CtxSynchronize StreamSynchronize EventSynchronize";
        let name = function.trim_start_matches("cu");
        let is_in = |prefixes: &str| prefixes.split(' ').any(|prefix| name.starts_with(prefix));
        if is_in(QUESTIONS) {
            Role::Question
        } else if is_in(MATCHED) {
            Role::Matched
        } else {
            Role::Unmatched
        }
    }
}
