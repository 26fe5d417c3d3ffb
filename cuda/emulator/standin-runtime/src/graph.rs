//! Graphs and stream capture. Memset and host nodes are laid out as the driver's.

use std::ffi::c_void;
use std::ptr::null_mut;

use rewarp_driver::Driver;
use rewarp_driver::abi::{Handle, HostNode, KernelNode, Memcpy3D, MemsetNode, NodeParameters};

use crate::copy::Volume;
use crate::registry::kernel;
use crate::{Result, get, put};

type Nodes = *const Handle;

/// `cudaKernelNodeParams` differs only in how it names the kernel.
fn kernel_node(driver: &Driver, node: *const KernelNode) -> Result<KernelNode> {
    let node = *get(node)?;
    Ok(KernelNode { function: kernel(driver, node.function.0)?, ..node })
}

fn copy_node(copy: *const Volume) -> Result<Memcpy3D> {
    get(copy)?.for_driver()
}

forward! {
    cudaStreamBeginCapture | cudaStreamBeginCapture_ptsz(stream: Handle, mode: i32) = cuStreamBeginCapture_v2;
    cudaStreamEndCapture | cudaStreamEndCapture_ptsz(stream: Handle, graph: *mut Handle) = cuStreamEndCapture;
    cudaGraphCreate(graph: *mut Handle, flags: u32) = cuGraphCreate;
    cudaGraphDestroy(graph: Handle) = cuGraphDestroy;
    cudaGraphAddHostNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize, call: *const [usize; 2])
        = cuGraphAddHostNode;
    cudaGraphAddChildGraphNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize, child: Handle)
        = cuGraphAddChildGraphNode;
    cudaGraphAddEmptyNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize) = cuGraphAddEmptyNode;
    cudaGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize) = cuGraphGetNodes;
    cudaGraphNodeGetType(node: Handle, kind: *mut i32) = cuGraphNodeGetType;
    cudaGraphChildGraphNodeGetGraph(node: Handle, child: *mut Handle) = cuGraphChildGraphNodeGetGraph;
    cudaGraphMemsetNodeGetParams(node: Handle, memset: *mut MemsetNode) = cuGraphMemsetNodeGetParams;
    cudaGraphInstantiate(exec: *mut Handle, graph: Handle, flags: u64) = cuGraphInstantiateWithFlags;
    cudaGraphInstantiateWithFlags(exec: *mut Handle, graph: Handle, flags: u64) = cuGraphInstantiateWithFlags;
    cudaGraphExecChildGraphNodeSetParams(exec: Handle, node: Handle, child: Handle)
        = cuGraphExecChildGraphNodeSetParams;
    cudaGraphExecHostNodeSetParams(exec: Handle, node: Handle, call: *const HostNode)
        = cuGraphExecHostNodeSetParams;
    cudaGraphNodeSetEnabled(exec: Handle, node: Handle, enabled: u32) = cuGraphNodeSetEnabled;
    cudaGraphUpload | cudaGraphUpload_ptsz(exec: Handle, stream: Handle) = cuGraphUpload;
    cudaGraphLaunch | cudaGraphLaunch_ptsz(exec: Handle, stream: Handle) = cuGraphLaunch;
    cudaGraphExecDestroy(exec: Handle) = cuGraphExecDestroy;
}

runtime! {
    // The facades have the name without a suffix, since CUDA 13 gave it these arguments. Data on an edge only
    // lets its second node begin early.
    fn cudaGraphAddDependencies_v2(graph: Handle, from: Nodes, to: Nodes, _data: *const c_void,
        count: usize) |driver| {
        call!(driver.cuGraphAddDependencies(graph, from, to, count))
    }
    fn cudaGraphAddKernelNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize,
        launch: *const KernelNode) |driver| {
        let launch = kernel_node(driver, launch)?;
        call!(driver.cuGraphAddKernelNode(node, graph, after, count, &launch))
    }
    fn cudaGraphAddMemcpyNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize,
        copy: *const Volume) |driver| {
        call!(driver.cuGraphAddMemcpyNode(node, graph, after, count, &copy_node(copy)?, Handle::NULL))
    }
    fn cudaGraphAddMemcpyNode1D(node: *mut Handle, graph: Handle, after: Nodes, count: usize, to: u64,
        from: u64, size: u64, kind: u32) |driver| {
        let copy = Volume::rows([(to, size), (from, size)], size, 1, kind).for_driver()?;
        call!(driver.cuGraphAddMemcpyNode(node, graph, after, count, &copy, Handle::NULL))
    }
    fn cudaGraphAddMemsetNode(node: *mut Handle, graph: Handle, after: Nodes, count: usize,
        memset: *const MemsetNode) |driver| {
        call!(driver.cuGraphAddMemsetNode(node, graph, after, count, memset, Handle::NULL))
    }
    fn cudaGraphExecUpdate(exec: Handle, graph: Handle, info: *mut [u64; 3]) |driver| {
        put(info, [0; 3])?;
        call!(driver.cuGraphExecUpdate(exec, graph, null_mut(), info.cast()))
    }
    fn cudaGraphExecKernelNodeSetParams(exec: Handle, node: Handle, launch: *const KernelNode) |driver| {
        let launch = kernel_node(driver, launch)?;
        call!(driver.cuGraphExecKernelNodeSetParams(exec, node, &launch))
    }
    fn cudaGraphExecMemcpyNodeSetParams(exec: Handle, node: Handle, copy: *const Volume) |driver| {
        call!(driver.cuGraphExecMemcpyNodeSetParams(exec, node, &copy_node(copy)?, Handle::NULL))
    }
    fn cudaGraphExecMemcpyNodeSetParams1D(exec: Handle, node: Handle, to: u64, from: u64, size: u64,
        kind: u32) |driver| {
        let copy = Volume::rows([(to, size), (from, size)], size, 1, kind).for_driver()?;
        call!(driver.cuGraphExecMemcpyNodeSetParams(exec, node, &copy, Handle::NULL))
    }
    fn cudaGraphExecMemsetNodeSetParams(exec: Handle, node: Handle, memset: *const MemsetNode) |driver| {
        call!(driver.cuGraphExecMemsetNodeSetParams(exec, node, memset, Handle::NULL))
    }
    fn cudaGraphExecNodeSetParams(exec: Handle, node: Handle, given: *const NodeParameters) |driver| {
        const KERNEL: i32 = 0;
        const COPY: i32 = 1;
        let mut new = NodeParameters { ..*get(given)? };
        match new.kind {
            KERNEL => new.rest[0] = kernel(driver, new.rest[0] as usize)?.0 as u64,
            COPY => {
                let copy = copy_node(new.rest[2..].as_ptr().cast())?;
                return call!(driver.cuGraphExecMemcpyNodeSetParams(exec, node, &copy, Handle::NULL));
            }
            _ => {}
        }
        call!(driver.cuGraphExecNodeSetParams(exec, node, &mut new))
    }
}
