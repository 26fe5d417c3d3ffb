//! A call as recording and rerunning both see it: who makes it, what for, and what it stores for the program.
//! The two must agree on all of that, so it is worked out in one place.

mod arguments;
pub mod questions;
pub mod threads;

pub use arguments::{CallArgs, Layer, Word, layers_of};

/// What a rerun does with a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Launch,
    Graph,
    HostFunction,
    Copy,
    Fill,
    MemoryOperations,
    /// Memory, or a handle that kernels are given.
    Allocate,
    Wait,
    Question,
    /// Not matched, since it is often whichever thread drops the last reference that frees. It may wait.
    Free,
    /// Likewise; it ends a context.
    Teardown,
    /// Not matched, since the runtime loads code in whichever thread needs it first. The driver answers.
    Other,
}

impl Role {
    pub fn of(function: &str) -> Role {
        const PREFIXES: &[(&str, Role)] = &[
            ("cuLaunchHostFunc", Role::HostFunction),
            ("cuStreamAddCallback", Role::HostFunction),
            ("cuLaunch", Role::Launch),
            ("cuGraphLaunch", Role::Graph),
            ("cuMemcpy", Role::Copy),
            ("cuMemset", Role::Fill),
            ("cuStreamWriteValue", Role::MemoryOperations),
            ("cuStreamWaitValue", Role::MemoryOperations),
            ("cuStreamBatchMemOp", Role::MemoryOperations),
            ("cuMemAlloc", Role::Allocate),
            ("cuMemHostAlloc", Role::Allocate),
            ("cuMemHostRegister", Role::Allocate),
            ("cuMemMap", Role::Allocate),
            ("cuTexObjectCreate", Role::Allocate),
            ("cuSurfObjectCreate", Role::Allocate),
            ("cuGraphConditionalHandleCreate", Role::Allocate),
            ("cuCtxSynchronize", Role::Wait),
            ("cuStreamSynchronize", Role::Wait),
            ("cuEventSynchronize", Role::Wait),
            ("cuStreamQuery", Role::Question),
            ("cuEventQuery", Role::Question),
            ("cuEventElapsedTime", Role::Question),
            ("cuMemGetInfo", Role::Question),
            ("cuMemFree", Role::Free),
            ("cuMemHostUnregister", Role::Free),
            ("cuMemUnmap", Role::Free),
            ("cuCtxDestroy", Role::Teardown),
            ("cuDevicePrimaryCtxRe", Role::Teardown),
        ];
        PREFIXES.iter().find(|(prefix, _)| function.starts_with(prefix)).map_or(Role::Other, |it| it.1)
    }

    /// Whether a rerun must make the call just where the recording has it.
    pub fn is_matched(self) -> bool {
        !matches!(self, Role::Free | Role::Teardown | Role::Other)
    }

    /// Whether its deliveries to addresses are for host functions. Those of other calls are for the caller.
    pub fn has_host_functions(self) -> bool {
        matches!(self, Role::Graph | Role::HostFunction)
    }

    /// Whether it is work for a stream, which a graph may capture.
    pub fn is_work(self) -> bool {
        use Role::*;
        matches!(self, Launch | Graph | HostFunction | Copy | Fill | MemoryOperations)
    }
}
