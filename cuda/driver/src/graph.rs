//! Reads a graph's nodes back from the driver.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, HashMap};
use std::ptr::null_mut;

use crate::abi::*;
use crate::{CallError, Driver, Shape, Status};

type Result<T> = std::result::Result<T, CallError>;

pub enum Node {
    /// Its parameters are the node's own, and last until the node is changed or destroyed. The shape has
    /// only what the node's attributes say.
    Kernel(KernelNode, Shape),
    Copy(Memcpy3D),
    /// Its arrays are the node's own, like a kernel's parameters.
    Copies(CopyBatchNode),
    Memset(MemsetNode),
    /// Its operations are the node's own, like a kernel's parameters.
    MemoryOperations(MemOpNode),
    HostFunction(HostNode),
    Child(Handle),
    /// It only orders other work.
    Ordering,
    Allocation {
        address: u64,
        size: u64,
    },
    Free(u64),
    Conditional,
    Other,
}

/// Calls a function that fills in a structure of plain numbers and pointers.
///
/// # Safety
/// All zeros are a valid `T`.
unsafe fn filled<T>(call: &'static str, fill: impl FnOnce(*mut T) -> Status) -> Result<T> {
    // SAFETY: the caller's promise.
    let mut value = unsafe { std::mem::zeroed() };
    fill(&raw mut value).check(call).map(|()| value)
}

impl NodeParameters {
    pub fn conditional(&self) -> Option<ConditionalNode> {
        // SAFETY: it is plain data that fits in `rest`, and is aligned like it.
        (self.kind == 13).then(|| unsafe { self.rest.as_ptr().cast::<ConditionalNode>().read() })
    }

    /// For the kinds that can change in an instantiated graph.
    pub fn node(&self) -> Node {
        let rest = self.rest.as_ptr();
        // SAFETY: each structure is plain data that fits in `rest`, and is aligned like it.
        unsafe {
            match self.kind {
                0 => Node::Kernel(rest.cast::<KernelNodeV2>().read().into(), Shape::default()),
                1 => Node::Copy(rest.cast::<CopyNode>().read().copy),
                2 => Node::Memset(rest.cast::<MemsetNode>().read()),
                3 => Node::HostFunction(rest.cast::<HostNode>().read()),
                4 => Node::Child(rest.cast::<Handle>().read()),
                5..=7 => Node::Ordering,
                12 => Node::MemoryOperations(rest.cast::<MemOpNode>().read()),
                14 => Node::Copies(rest.cast::<CopyBatchNode>().read()),
                _ => Node::Other,
            }
        }
    }
}

impl Driver {
    /// The nodes, each after those that it depends on, and otherwise in the driver's order.
    pub fn graph_nodes(&self, graph: Handle) -> Result<Vec<Handle>> {
        let mut count = 0;
        // SAFETY: the first call gives the count, and the second gets room for that many.
        let nodes = unsafe {
            self.cuGraphGetNodes(graph, null_mut(), &mut count).check("cuGraphGetNodes")?;
            let mut nodes = vec![Handle::NULL; count];
            if count > 0 {
                self.cuGraphGetNodes(graph, nodes.as_mut_ptr(), &mut count).check("cuGraphGetNodes")?;
            }
            nodes
        };
        Ok(in_order(&nodes, &self.graph_edges(graph)?))
    }

    pub fn set_host_function(&self, exec: Handle, node: Handle, host: HostNode) -> Result<()> {
        // SAFETY: the driver copies the structure.
        unsafe { self.cuGraphExecHostNodeSetParams(exec, node, &host) }.check("cuGraphExecHostNodeSetParams")
    }

    /// Each as `(from, to)`.
    pub fn graph_edges(&self, graph: Handle) -> Result<Vec<(Handle, Handle)>> {
        // SAFETY: each call below passes null arrays, or arrays of `count` entries.
        let get = |from, to, data, count: &mut usize| match unsafe {
            self.cuGraphGetEdges_v2(graph, from, to, data, count)
        } {
            // SAFETY: likewise. The older form refuses edges that have data, which its drivers never make.
            Status::NOT_SUPPORTED => unsafe { self.cuGraphGetEdges(graph, from, to, count) },
            status => status,
        };
        let mut count = 0;
        get(null_mut(), null_mut(), null_mut(), &mut count).check("cuGraphGetEdges")?;
        let (mut from, mut to, mut data) =
            (vec![Handle::NULL; count], vec![Handle::NULL; count], vec![0; count]);
        if count > 0 {
            get(from.as_mut_ptr(), to.as_mut_ptr(), data.as_mut_ptr(), &mut count)
                .check("cuGraphGetEdges")?;
        }
        Ok(from.into_iter().zip(to).collect())
    }

    pub fn graph_node(&self, node: Handle) -> Result<Node> {
        // SAFETY: each structure is plain data, of the type that the call fills in.
        unsafe {
            Ok(match filled("cuGraphNodeGetType", |kind| self.cuGraphNodeGetType(node, kind))? {
                0 => {
                    let call = "cuGraphKernelNodeGetParams";
                    let newer =
                        filled::<KernelNodeV2>(call, |to| self.cuGraphKernelNodeGetParams_v2(node, to));
                    let kernel = newer
                        .map(KernelNode::from)
                        .or_else(|_| filled(call, |to| self.cuGraphKernelNodeGetParams(node, to)))?;
                    // A driver that lacks an attribute has no node with it.
                    let attribute = |id| {
                        let mut attribute = LaunchAttribute::new(id, &[]);
                        let _ = self.cuGraphKernelNodeGetAttribute(node, id, &raw mut attribute.value);
                        attribute.value
                    };
                    let [x, y, z, ..] = attribute(LaunchAttribute::CLUSTER);
                    let (cooperative, cluster) =
                        (attribute(LaunchAttribute::COOPERATIVE)[0] != 0, (x != 0).then_some([x, y, z]));
                    Node::Kernel(kernel, Shape { cooperative, cluster, ..Shape::default() })
                }
                1 => Node::Copy(filled("cuGraphMemcpyNodeGetParams", |to| {
                    self.cuGraphMemcpyNodeGetParams(node, to)
                })?),
                2 => Node::Memset(filled("cuGraphMemsetNodeGetParams", |to| {
                    self.cuGraphMemsetNodeGetParams(node, to)
                })?),
                3 => Node::HostFunction(filled("cuGraphHostNodeGetParams", |to| {
                    self.cuGraphHostNodeGetParams(node, to)
                })?),
                4 => Node::Child(filled("cuGraphChildGraphNodeGetGraph", |to| {
                    self.cuGraphChildGraphNodeGetGraph(node, to)
                })?),
                5..=7 => Node::Ordering,
                10 => {
                    let AllocationNode { address, size, .. } =
                        filled("cuGraphMemAllocNodeGetParams", |to| {
                            self.cuGraphMemAllocNodeGetParams(node, to)
                        })?;
                    Node::Allocation { address, size }
                }
                11 => Node::Free(filled("cuGraphMemFreeNodeGetParams", |to| {
                    self.cuGraphMemFreeNodeGetParams(node, to)
                })?),
                12 => Node::MemoryOperations(filled("cuGraphBatchMemOpNodeGetParams", |to| {
                    self.cuGraphBatchMemOpNodeGetParams(node, to)
                })?),
                13 => Node::Conditional,
                14 => filled::<NodeParameters>("cuGraphNodeGetParams", |to| {
                    self.cuGraphNodeGetParams(node, to)
                })?
                .node(),
                _ => Node::Other,
            })
        }
    }
}

fn in_order(nodes: &[Handle], edges: &[(Handle, Handle)]) -> Vec<Handle> {
    let indices: HashMap<_, _> = nodes.iter().zip(0usize..).collect();
    let (mut waits_for, mut followers) = (vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (&from, &to) in edges.iter().filter_map(|(from, to)| indices.get(from).zip(indices.get(to))) {
        waits_for[to] += 1;
        followers[from].push(to);
    }
    let mut ready: BTreeSet<_> = (0..nodes.len()).filter(|&index| waits_for[index] == 0).collect();
    let mut order = Vec::new();
    while let Some(next) = ready.pop_first() {
        order.push(nodes[next]);
        for &follower in &followers[next] {
            waits_for[follower] -= 1;
            ready.extend((waits_for[follower] == 0).then_some(follower));
        }
    }
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_follow_their_dependencies_and_otherwise_keep_their_order() {
        let [a, b, c, d] = [1, 2, 3, 4].map(Handle);
        assert_eq!(in_order(&[a, b, c, d], &[(c, a), (a, d), (b, d)]), [b, c, a, d]);
    }
}
