use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

use rewarp_driver::abi::*;
use rewarp_driver::graph::Node;
use rewarp_driver::{Shape, Status};

use super::function::launch;
use super::{get, lacking, offer, put, slice};
use crate::context::of_stream;
use crate::graph::{self, Child, EXECS, Exec, GRAPHS, Graph, NODES, UPDATE_FAILURE};
use crate::work::Work;
use crate::{Result, capture, lock, require};

fn work_of(node: Node) -> Result<Work> {
    Ok(match node {
        Node::Kernel(KernelNode { function, grid, block, shared_bytes, parameters, extra }, _) => {
            launch(function, Shape { grid, block, shared_bytes, ..Shape::default() }, parameters, extra)?
        }
        Node::Copy(copy) => Work::Copy(copy),
        Node::Memset(memset) => Work::Memset(memset),
        Node::MemoryOperations(it) => {
            Work::MemoryOperations(slice(it.operations, it.count as usize)?.to_vec())
        }
        Node::HostFunction(call) => call.function.map(|_| Work::Host(call)).ok_or(Status::INVALID_VALUE)?,
        Node::Child(graph) => Work::Child(Child::of(graph)?),
        _ => return lacking("changes to this kind of graph node").map(|()| Work::Empty),
    })
}

fn kernel<T: Copy + Into<KernelNode>>(parameters: *const T) -> Result<Work> {
    work_of(Node::Kernel((*get(parameters)?).into(), Shape::default()))
}

pub fn cuGraphCreate(graph: *mut Handle, _flags: u32) -> Result {
    get(graph).and_then(|_| put(graph, GRAPHS.add(Graph::default())))
}

pub fn cuGraphDestroy(graph: Handle) -> Result {
    GRAPHS.remove(graph).map(drop)
}

macro_rules! node_makers {
    ($($name:ident($($argument:ident: $type:ty),*) = $work:expr;)*) => {$(
        pub fn $name(
            node: *mut Handle, graph: Handle, after: *const Handle, count: usize, $($argument: $type),*
        ) -> Result {
            get(node).and_then(|_| put(node, GRAPHS.get(graph)?.add(slice(after, count)?, $work)?))
        }
    )*};
}

node_makers! {
    cuGraphAddKernelNode(parameters: *const KernelNode) = kernel(parameters)?;
    cuGraphAddKernelNode_v2(parameters: *const KernelNodeV2) = kernel(parameters)?;
    cuGraphAddMemcpyNode(copy: *const Memcpy3D, _context: Handle) = Work::Copy(*get(copy)?);
    cuGraphAddMemsetNode(memset: *const MemsetNode, _context: Handle) = Work::Memset(*get(memset)?);
    cuGraphAddHostNode(call: *const [usize; 2]) = work_of(Node::HostFunction(*get(call.cast())?))?;
    cuGraphAddChildGraphNode(child: Handle) = Work::Child(Child::of(child)?);
    cuGraphAddEmptyNode() = Work::Empty;
}

pub fn cuGraphAddDependencies(graph: Handle, from: *const Handle, to: *const Handle, count: usize) -> Result {
    let graph = GRAPHS.get(graph)?;
    slice(from, count)?.iter().zip(slice(to, count)?).try_for_each(|(&from, &to)| graph.connect(from, to))
}

/// Fills an array that has room for `count`, and says how many it got. A null array asks how many there are.
fn list<T>(array: *mut T, count: *mut usize, items: impl ExactSizeIterator<Item = T>) -> Result {
    let len = if array.is_null() { items.len() } else { items.len().min(*get(count)?) };
    if !array.is_null() {
        items.take(len).enumerate().for_each(|(index, item)| offer(array.wrapping_add(index), item));
    }
    put(count, len)
}

pub fn cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize) -> Result {
    list(nodes, count, GRAPHS.get(graph)?.nodes().into_iter())
}

pub fn cuGraphGetEdges(graph: Handle, from: *mut Handle, to: *mut Handle, count: *mut usize) -> Result {
    require(from.is_null() == to.is_null(), Status::INVALID_VALUE)?;
    let edges = GRAPHS.get(graph)?.edges();
    list(from, count, edges.iter().map(|edge| edge.0))
        .and_then(|()| list(to, count, edges.iter().map(|it| it.1)))
}

pub fn cuGraphGetEdges_v2(
    graph: Handle,
    from: *mut Handle,
    to: *mut Handle,
    data: *mut u64,
    count: *mut usize,
) -> Result {
    cuGraphGetEdges(graph, from, to, count)
        .and_then(|()| list(data, count, std::iter::repeat_n(0, *get(count)?)))
}

pub fn cuGraphNodeGetType(node: Handle, kind: *mut i32) -> Result {
    let number = match *NODES.get(node)? {
        Work::Kernel(_) => 0,
        Work::Copy(_) => 1,
        Work::Memset(_) => 2,
        Work::Host(_) => 3,
        Work::Child(_) => 4,
        Work::Empty => 5,
        Work::Allocate(_) => 10,
        Work::Free(_) => 11,
        Work::MemoryOperations(_) => 12,
    };
    put(kind, number)
}

macro_rules! node_readers {
    ($($name:ident($type:ty): $kind:pat => $value:expr;)*) => {$(
        pub fn $name(node: Handle, result: *mut $type) -> Result {
            let $kind = &*NODES.get(node)? else { return Err(Status::INVALID_VALUE) };
            put(result, $value)
        }
    )*};
}

node_readers! {
    cuGraphKernelNodeGetParams(KernelNode): Work::Kernel(it) => KernelNode {
        function: it.function,
        grid: it.shape.grid,
        block: it.shape.block,
        shared_bytes: it.shape.shared_bytes,
        parameters: it.addresses.as_ptr().cast_mut().cast(),
        extra: null_mut(),
    };
    cuGraphMemcpyNodeGetParams(Memcpy3D): Work::Copy(copy) => *copy;
    cuGraphMemsetNodeGetParams(MemsetNode): Work::Memset(memset) => *memset;
    cuGraphChildGraphNodeGetGraph(Handle): Work::Child(child) => child.0;
    cuGraphHostNodeGetParams(HostNode): Work::Host(call) => *call;
    cuGraphMemFreeNodeGetParams(u64): Work::Free(address) => *address;
    cuGraphMemAllocNodeGetParams(AllocationNode): Work::Allocate(memory) => AllocationNode {
        pool_properties: [0; 11],
        access: std::ptr::null(),
        access_count: 0,
        size: memory.0.len,
        address: memory.0.start,
    };
    cuGraphBatchMemOpNodeGetParams(MemOpNode): Work::MemoryOperations(all) => {
        MemOpNode { context: Handle::NULL, count: all.len() as u32, operations: all.as_ptr(), flags: 0 }
    };
}

pub fn cuGraphKernelNodeGetParams_v2(node: Handle, result: *mut KernelNodeV2) -> Result {
    cuGraphKernelNodeGetParams(node, result.cast())?;
    put(result, KernelNodeV2 { kernel: Handle::NULL, context: Handle::NULL, ..*get(result)? })
}

pub fn cuGraphKernelNodeGetAttribute(node: Handle, id: u32, value: *mut [u32; 16]) -> Result {
    let Work::Kernel(launch) = &*NODES.get(node)? else { return Err(Status::INVALID_VALUE) };
    let is_set = id == LaunchAttribute::COOPERATIVE && launch.shape.cooperative;
    put(value, LaunchAttribute::new(id, &[is_set.into()]).value)
}

pub fn cuGraphInstantiateWithFlags(exec: *mut Handle, graph: Handle, _flags: u64) -> Result {
    get(exec).and_then(|_| put(exec, EXECS.add(Exec(Mutex::new(GRAPHS.get(graph)?.steps()?)))))
}

pub fn cuGraphExecUpdate(exec: Handle, graph: Handle, culprit: *mut Handle, result: *mut i32) -> Result {
    const TOPOLOGY_CHANGED: i32 = 2;
    let updated = EXECS.get(exec)?.update(&*GRAPHS.get(graph)?);
    offer(culprit, Handle::NULL);
    offer(result, if updated == Err(UPDATE_FAILURE) { TOPOLOGY_CHANGED } else { updated.is_err().into() });
    updated
}

pub fn cuGraphExecUpdate_v2(exec: Handle, graph: Handle, result: *mut c_void) -> Result {
    offer(result.cast(), [0u64; 3]);
    cuGraphExecUpdate(exec, graph, null_mut(), result.cast())
}

macro_rules! node_changers {
    ($($name:ident($($argument:ident: $type:ty),*) = $work:expr;)*) => {$(
        pub fn $name(exec: Handle, node: Handle, $($argument: $type),*) -> Result {
            let work = $work;
            EXECS.get(exec)?.change(node, |step| step.replace_work(work))
        }
    )*};
}

node_changers! {
    cuGraphExecKernelNodeSetParams(parameters: *const KernelNode) = kernel(parameters)?;
    cuGraphExecKernelNodeSetParams_v2(parameters: *const KernelNodeV2) = kernel(parameters)?;
    cuGraphExecMemcpyNodeSetParams(copy: *const Memcpy3D, _context: Handle) = Work::Copy(*get(copy)?);
    cuGraphExecMemsetNodeSetParams(memset: *const MemsetNode, _context: Handle) = Work::Memset(*get(memset)?);
    cuGraphExecHostNodeSetParams(call: *const HostNode) = work_of(Node::HostFunction(*get(call)?))?;
    cuGraphExecChildGraphNodeSetParams(child: Handle) = Work::Child(Child::of(child)?);
    cuGraphExecBatchMemOpNodeSetParams(it: *const MemOpNode) = work_of(Node::MemoryOperations(*get(it)?))?;
    cuGraphExecNodeSetParams(parameters: *mut NodeParameters) = work_of(get(parameters)?.node())?;
}

pub fn cuGraphNodeSetEnabled(exec: Handle, node: Handle, enabled: u32) -> Result {
    EXECS.get(exec)?.change(node, |step| {
        let can_be_disabled = matches!(*step.work, Work::Kernel(_) | Work::Copy(_) | Work::Memset(_));
        require(can_be_disabled, Status::INVALID_VALUE).map(|()| step.is_enabled = enabled != 0)
    })
}

pub fn cuGraphExecDestroy(exec: Handle) -> Result {
    EXECS.remove(exec).map(drop)
}

pub fn cuGraphUpload(exec: Handle, _stream: Handle) -> Result {
    EXECS.get(exec).map(drop)
}

pub fn cuGraphLaunch(exec: Handle, stream: Handle) -> Result {
    capture::forbid(&of_stream(stream)?.stream(stream)?)?;
    let steps = lock(&EXECS.get(exec)?.0).clone();
    graph::run(&steps, stream)
}

pub fn cuStreamBeginCapture(stream: Handle) -> Result {
    let context = of_stream(stream)?;
    let stream = context.stream(stream)?;
    require(!context.is_legacy(&stream), capture::UNSUPPORTED).and_then(|()| capture::begin(stream))
}

pub fn cuStreamEndCapture(stream: Handle, graph: *mut Handle) -> Result {
    offer(graph, Handle::NULL);
    put(graph, capture::end(&of_stream(stream)?.stream(stream)?)?)
}

pub fn cuStreamIsCapturing(stream: Handle, status: *mut i32) -> Result {
    put(status, capture::status(&of_stream(stream)?.stream(stream)?))
}

pub fn cuStreamGetCaptureInfo_v2(
    stream: Handle,
    status: *mut i32,
    id: *mut u64,
    graph: *mut Handle,
    last: *mut *const Handle,
    count: *mut usize,
) -> Result {
    if let Some((captured, nodes, len)) = capture::last_nodes(&of_stream(stream)?.stream(stream)?) {
        offer(id, captured.0 as u64);
        offer(graph, captured);
        offer(last, nodes);
        offer(count, len);
    }
    cuStreamIsCapturing(stream, status)
}
