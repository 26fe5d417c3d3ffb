use std::ffi::{c_char, c_void};

use rewarp_driver::abi::{Handle, KernelNode, KernelNodeV2, Memcpy3D, MemsetNode};
use rewarp_driver::graph::Node;
use rewarp_driver::{Shape, Status, raw};

use super::read;
use crate::call::Call;
use crate::interpose::driver;
use crate::recording::Recording;
use crate::recording::graphs::{Step, Work};

/// What a graph does, as it is now. The program may change or destroy it once it is instantiated.
fn steps(recording: &mut Recording, graph: Handle) -> Vec<Step> {
    const UNREADABLE: Work = Work::Unsupported("a graph that could not be read");
    let Ok(nodes) = driver().graph_nodes(graph) else { return vec![Step::new(Handle::NULL, UNREADABLE)] };
    let step = |node| {
        let work = match driver().graph_node(node) {
            Ok(Node::Kernel(kernel, attributes)) => kernel_work(recording, kernel, attributes),
            Ok(Node::Copy(copy)) => Work::Copy(copy),
            Ok(Node::Memset(memset)) => Work::Memset(memset),
            Ok(Node::HostFunction) => Work::HostFunction,
            Ok(Node::Child(child)) => Work::Child(steps(recording, child)),
            Ok(Node::Ordering) => Work::Child(Vec::new()),
            Ok(Node::Allocation) => Work::Unsupported("a graph's allocation node"),
            Ok(Node::Conditional) => Work::Unsupported("a graph's conditional node"),
            Ok(Node::Other) => Work::Unsupported("a graph's semaphore or memory-operation node"),
            Err(_) => UNREADABLE,
        };
        Step::new(node, work)
    };
    nodes.into_iter().map(step).collect()
}

fn kernel_work(recording: &mut Recording, kernel: KernelNode, attributes: Shape) -> Work {
    let KernelNode { function, grid, block, shared_bytes, parameters, extra } = kernel;
    // SAFETY: see the header of `hooks`.
    let parameters = recording
        .parameter_layout(function)
        .map(|layout| unsafe { raw::parameter_bytes(layout, parameters, extra) });
    Work::Kernel {
        function,
        shape: Shape { grid, block, shared_bytes, ..attributes },
        parameters: parameters.unwrap_or_default(),
    }
}

pub fn cuGraphInstantiateWithFlags(call: Call, exec: *mut Handle, graph: Handle, _flags: u64) -> Status {
    call.then(|recording| {
        let steps = steps(recording, graph);
        recording.graphs.instantiate(read(exec), steps);
    })
}

pub fn cuGraphInstantiateWithParams(call: Call, exec: *mut Handle, graph: Handle, _: *mut c_void) -> Status {
    cuGraphInstantiateWithFlags(call, exec, graph, 0)
}

pub fn cuGraphInstantiate(
    call: Call,
    exec: *mut Handle,
    graph: Handle,
    _: *mut Handle,
    _: *mut c_char,
    _: usize,
) -> Status {
    cuGraphInstantiateWithFlags(call, exec, graph, 0)
}

pub use cuGraphInstantiate as cuGraphInstantiate_v2;

pub fn cuGraphExecUpdate_v2(call: Call, exec: Handle, graph: Handle, _result: *mut c_void) -> Status {
    call.then(|recording| {
        let steps = steps(recording, graph);
        recording.graphs.update(exec, steps);
    })
}

pub fn cuGraphExecUpdate(call: Call, exec: Handle, graph: Handle, _: *mut Handle, _: *mut i32) -> Status {
    cuGraphExecUpdate_v2(call, exec, graph, std::ptr::null_mut())
}

fn set_work(call: Call, exec: Handle, node: Handle, work: impl FnOnce(&mut Recording) -> Work) -> Status {
    call.then(|recording| {
        let work = work(recording);
        recording.change_step(exec, node, |step| step.replace_work(work));
    })
}

fn set_kernel<T: Copy + Into<KernelNode>>(
    call: Call,
    exec: Handle,
    node: Handle,
    kernel: *const T,
) -> Status {
    set_work(call, exec, node, |recording| {
        // The node keeps its attributes.
        let attributes = match recording.graphs.step(exec, node) {
            Some(Step { work: Work::Kernel { shape, .. }, .. }) => *shape,
            _ => Shape::default(),
        };
        kernel_work(recording, read(kernel).into(), attributes)
    })
}

pub fn cuGraphExecKernelNodeSetParams(
    call: Call,
    exec: Handle,
    node: Handle,
    kernel: *const KernelNode,
) -> Status {
    set_kernel(call, exec, node, kernel)
}

pub fn cuGraphExecKernelNodeSetParams_v2(
    call: Call,
    exec: Handle,
    node: Handle,
    kernel: *const KernelNodeV2,
) -> Status {
    set_kernel(call, exec, node, kernel)
}

pub fn cuGraphExecMemcpyNodeSetParams(
    call: Call,
    exec: Handle,
    node: Handle,
    copy: *const Memcpy3D,
    _: Handle,
) -> Status {
    set_work(call, exec, node, |_| Work::Copy(read(copy)))
}

pub fn cuGraphExecMemsetNodeSetParams(
    call: Call,
    exec: Handle,
    node: Handle,
    memset: *const MemsetNode,
    _: Handle,
) -> Status {
    set_work(call, exec, node, |_| Work::Memset(read(memset)))
}

pub fn cuGraphExecChildGraphNodeSetParams(call: Call, exec: Handle, node: Handle, child: Handle) -> Status {
    set_work(call, exec, node, |recording| Work::Child(steps(recording, child)))
}

pub fn cuGraphNodeSetEnabled(call: Call, exec: Handle, node: Handle, enabled: u32) -> Status {
    call.then(|recording| recording.change_step(exec, node, |step| step.enabled = enabled != 0))
}

pub fn cuGraphExecDestroy(call: Call, exec: Handle) -> Status {
    call.after(|recording| recording.graphs.destroy(exec))
}

/// The work is logged first, since it may overwrite its own pinned inputs.
pub fn cuGraphLaunch(call: Call, exec: Handle, stream: Handle) -> Status {
    let python = crate::caller::python::interpreter();
    call.locked_between(
        |recording| {
            recording.note_caller(python);
            recording.launch_graph(exec, call.stream(stream));
        },
        |recording, (), status| {
            if !status.is_ok() && !status.is_fault() {
                recording.unsupported("a graph launch that the driver refused, whose work is in the trace");
            }
        },
    )
}
