//! What a call asks for. Its hook decodes the raw arguments once, for recording and rerunning alike.

use std::ops::Range;

use rewarp_driver::Shape;
use rewarp_driver::abi::{Handle, MemOp, MemsetNode};
use rewarp_trace::api_log::Request;

use super::Role;
use crate::host::transfer::{Layer, Transfer};

/// Lays out a launch's parameter bytes, given where each parameter goes.
pub type Pack<'a> = &'a dyn Fn(&[Range<usize>], &mut Vec<u8>);
/// Reads what a call that has succeeded stored for the program.
pub type ReadResults<'a> = &'a dyn Fn() -> [u64; 2];

#[derive(Clone, Copy)]
pub enum Operation<'a> {
    Launch {
        function: Handle,
        shape: Shape,
        pack: Pack<'a>,
    },
    Graph(Handle),
    HostFunction,
    Copy {
        transfers: &'a [Transfer],
        returns: Returns,
    },
    Fill(MemsetNode),
    MemoryOperations(&'a [MemOp]),
    /// Its results are a start and a length. A handle that kernels are given has no size, and a length of 0.
    Allocate {
        size: Option<u64>,
        read: ReadResults<'a>,
    },
    Wait,
    /// `store` gives the program results in the driver's place.
    Question {
        subject: Subject,
        read: ReadResults<'a>,
        store: &'a dyn Fn([u64; 2]),
    },
    /// `stays` if the memory is still the program's afterwards, as registered memory is.
    Free {
        address: u64,
        size: u64,
        stays: bool,
    },
    /// It ends a context; or, if `is_release`, seldom does.
    Teardown {
        is_release: bool,
    },
    Other,
}

/// When a copy's call returns.
#[derive(Clone, Copy, PartialEq)]
pub enum Returns {
    WhenDone,
    /// But a copy to pageable memory is done by then.
    WhenQueued,
    /// Even a copy to pageable memory may still be under way.
    AtOnce,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Subject {
    Stream(Handle),
    Event(Handle),
    TimeBetween(Handle, Handle),
    FreeMemory,
}

#[derive(Clone, Copy)]
pub struct CallArgs<'a> {
    pub function: &'static str,
    /// The one that work goes on.
    pub stream: Handle,
    pub operation: Operation<'a>,
}

impl CallArgs<'_> {
    pub fn role(self) -> Role {
        match self.operation {
            Operation::Question { .. } => Role::Question,
            Operation::Free { .. } | Operation::Teardown { .. } | Operation::Other => Role::Unmatched,
            _ => Role::Matched,
        }
    }

    /// Whether its deliveries to addresses are for host functions. Those of other calls are for the caller.
    pub fn has_host_functions(self) -> bool {
        matches!(self.operation, Operation::Graph(_) | Operation::HostFunction)
    }

    /// Whether it is work for a stream, which a graph may capture.
    pub fn is_work(self) -> bool {
        self.role() == Role::Matched
            && !matches!(self.operation, Operation::Allocate { .. } | Operation::Wait)
    }

    /// Whether memory that kernels could reach may stay the program's after this call.
    pub fn leaves_memory_to_host(self) -> bool {
        matches!(self.operation, Operation::Free { stays: true, .. } | Operation::Teardown { .. })
    }

    pub fn freed(self) -> Option<u64> {
        if let Operation::Free { address, .. } = self.operation { Some(address) } else { None }
    }

    /// None unless it is a copy.
    pub fn layers(self) -> Vec<Layer> {
        let Operation::Copy { transfers, .. } = self.operation else { return Vec::new() };
        transfers.iter().flat_map(Transfer::layers).collect()
    }

    /// `layers` are those of a copy.
    pub fn request(self, layers: &[Layer]) -> Request {
        match (self.operation, layers) {
            (Operation::Allocate { size: Some(size), .. }, _) => Request::Allocate { size },
            (Operation::Copy { .. }, [Layer { to, from }, ..]) => {
                let size = layers.iter().fold(0, |sum, layer| layer.to.size().saturating_add(sum));
                Request::Copy { to: to.start, from: from.start, size }
            }
            (Operation::Fill(MemsetNode { start, value, element_size, width, height, .. }), _) => {
                let size = width.saturating_mul(height).saturating_mul(element_size.into());
                Request::Fill { to: start, value: value.into(), size }
            }
            _ => Request::Plain,
        }
    }

    /// After the call has succeeded.
    pub fn results(self) -> [u64; 2] {
        match self.operation {
            Operation::Allocate { read, .. } | Operation::Question { read, .. } => read(),
            _ => [0; 2],
        }
    }
}
