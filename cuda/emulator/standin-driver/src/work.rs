//! What a stream can be given to do, in a form that a graph can keep.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use rewarp_driver::abi::{Handle, HostNode, MemOp, Memcpy3D, MemsetNode};
use rewarp_driver::{Shape, Status};
use rewarp_trace::{Rect, Span};

use crate::graph::{self, Child, GRAPHS};
use crate::image::FUNCTIONS;
use crate::space::{Kind, MEMORY, Owner, space};
use crate::{Result, capture, context, handles, host, launch, lock, require, transfer};

pub enum Work {
    Kernel(Launch),
    Copy(Memcpy3D),
    Memset(MemsetNode),
    Host(HostNode),
    Child(Child),
    Empty,
    Allocate(Arc<GraphMemory>),
    Free(u64),
    MemoryOperations(Vec<MemOp>),
}

pub struct Launch {
    pub function: Handle,
    pub shape: Shape,
    pub parameters: Vec<u8>,
    /// Where each parameter is in `parameters`, for whoever reads the node back.
    pub addresses: Vec<usize>,
}

/// An allocation node's memory, which has the same address in every launch. It stays for as long as a graph has
/// the node, or the allocation has not been freed.
pub struct GraphMemory(pub Span);

/// Allocations that a graph's launch has made, by address.
static OUTSTANDING: Mutex<BTreeMap<u64, Arc<GraphMemory>>> = Mutex::new(BTreeMap::new());

impl GraphMemory {
    pub fn new(size: u64) -> Result<Arc<Self>> {
        let owner = Owner { context: Handle::NULL, group: handles::fresh(), ..context::current()?.owner() };
        Ok(Arc::new(GraphMemory(Span::new(space().allocate(size, Kind::Device, owner)?, size))))
    }

    pub fn take(address: u64) -> Option<Arc<Self>> {
        lock(&OUTSTANDING).remove(&address)
    }
}

impl Drop for GraphMemory {
    fn drop(&mut self) {
        space().free(self.0.start);
    }
}

impl Work {
    /// Queues it, or adds it to the graph that the stream is being captured in.
    pub fn submit(self, stream: Handle) -> Result {
        let target = context::of_stream(stream)?.stream(stream)?;
        match capture::place_of(&target) {
            Some(_) => capture::add(&target, || Ok(self)).unwrap_or(Err(capture::UNSUPPORTED)),
            None => self.queue(stream),
        }
    }

    pub fn queue(&self, stream: Handle) -> Result {
        let context = context::of_stream(stream)?;
        match *self {
            Work::Kernel(Launch { function, shape, ref parameters, .. }) => {
                launch::enqueue(&context, &*FUNCTIONS.get(function)?, shape, stream, parameters.clone())
            }
            Work::Copy(copy) => transfer::copy_layers(copy, Some(stream)),
            Work::Memset(MemsetNode { start, pitch, value, element_size, width, height }) => {
                let rows = Rect { start, width: width.saturating_mul(element_size.into()), height, pitch };
                let pattern = value.to_le_bytes();
                transfer::fill(rows, pattern.get(..element_size as usize).unwrap_or_default(), Some(stream))
            }
            Work::Host(function) => {
                let call = move |context: &context::Context| {
                    context.flush();
                    host::call(function);
                    Ok(())
                };
                context.enqueue(stream, call).map(drop)
            }
            Work::Child(ref child) => graph::run(&GRAPHS.get(child.0)?.steps()?, stream),
            Work::Empty => Ok(()),
            Work::Allocate(ref memory) => {
                lock(&OUTSTANDING).insert(memory.0.start, memory.clone());
                Ok(())
            }
            Work::Free(address) => match GraphMemory::take(address) {
                Some(memory) => {
                    let release = move |_: &context::Context| {
                        drop(memory);
                        Ok(())
                    };
                    context.enqueue(stream, release).map(drop)
                }
                None => crate::pool::free(&context, stream, address),
            },
            Work::MemoryOperations(ref operations) => operations.iter().try_for_each(|&operation| {
                let is_valid = operation.address.is_multiple_of(operation.width() as u64)
                    && space().kind_of(Span::new(operation.address, operation.width() as u64)).is_some();
                match operation.kind {
                    MemOp::FLUSH | MemOp::BARRIER => Ok(()),
                    _ => require(is_valid, Status::INVALID_VALUE)
                        .and_then(|()| context.enqueue(stream, move |it| operate(it, operation)).map(drop)),
                }
            }),
        }
    }
}

fn operate(context: &context::Context, operation: MemOp) -> Result {
    let (address, width) = (operation.address, operation.width());
    if matches!(operation.kind, MemOp::WRITE_32 | MemOp::WRITE_64) {
        return MEMORY
            .write(address, &operation.value.to_le_bytes()[..width])
            .map_err(|_| Status::ILLEGAL_ADDRESS);
    }
    context.poll(|| {
        let mut found = [0; 8];
        MEMORY.read(address, &mut found[..width]).is_err() || operation.is_met_by(u64::from_le_bytes(found))
    });
    Ok(())
}
