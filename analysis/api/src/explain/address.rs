//! What a bad address is on the host.

use rewarp_trace::Trace;
use serde::Serialize;

/// Its index in `user_regs_struct`.
const STACK_POINTER: usize = 19;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum HostMemory {
    Stack,
    /// The variables and constants of the program or of a library.
    Static,
    Heap,
}

/// From the last checkpoint of the host, if the trace has one.
pub(super) fn on_host(trace: &Trace, address: u64) -> Option<HostMemory> {
    let checkpoint = trace.host_checkpoint(trace.host_checkpoints().len().checked_sub(1)?).ok()?;
    // The driver reserves the device's addresses with mappings that allow nothing.
    let mapping = checkpoint.mappings.iter().find(|it| it.span.contains(address) && it.permissions != 0)?;
    match &mapping.file {
        _ if trace.catalog().addresses.overlapping(mapping.span).next().is_some() => None,
        _ if checkpoint.threads.iter().any(|it| mapping.span.contains(it.registers[STACK_POINTER])) => {
            Some(HostMemory::Stack)
        }
        Some((path, _)) => (!path.starts_with(b"/dev/")).then_some(HostMemory::Static),
        None => Some(HostMemory::Heap),
    }
}
