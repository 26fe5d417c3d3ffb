//! Conditional nodes. No call reads one back, so they are noted as the program adds them.

use std::collections::HashMap;

use rewarp_driver::abi::Handle;

#[derive(Default)]
pub struct Conditionals {
    /// Each with the graph that it is in.
    nodes: HashMap<Handle, (Handle, Conditional<Handle>)>,
    /// For each graph: its conditions that every launch resets, and their values.
    defaults: HashMap<Handle, Vec<(u64, u32)>>,
    pub are_mapped: bool,
}

#[derive(Clone)]
pub struct Conditional<Body> {
    pub condition: u64,
    /// A `CUgraphConditionalNodeType`.
    pub kind: u32,
    pub bodies: Vec<Body>,
}

impl Conditionals {
    pub fn add_node(&mut self, node: Handle, graph: Handle, conditional: Conditional<Handle>) {
        self.nodes.insert(node, (graph, conditional));
    }

    pub fn add_default(&mut self, graph: Handle, condition: u64, value: u32) {
        self.defaults.entry(graph).or_default().push((condition, value));
    }

    pub fn node(&self, node: Handle) -> Option<Conditional<Handle>> {
        self.nodes.get(&node).map(|(_, conditional)| conditional.clone())
    }

    fn bodies_in(&self, graph: Handle) -> Vec<Handle> {
        let nodes = self.nodes.values().filter(|(owner, _)| *owner == graph);
        nodes.flat_map(|(_, conditional)| conditional.bodies.clone()).collect()
    }

    /// Those of a graph and of its bodies. `None` if it has no conditional node.
    pub fn defaults(&self, graph: Handle) -> Option<Vec<(u64, u32)>> {
        let bodies = self.bodies_in(graph);
        let own = self.defaults.get(&graph).into_iter().flatten().copied();
        let inner = bodies.iter().filter_map(|&body| self.defaults(body)).flatten();
        (!bodies.is_empty() || self.defaults.contains_key(&graph)).then(|| own.chain(inner).collect())
    }

    pub fn forget(&mut self, graph: Handle) {
        self.bodies_in(graph).into_iter().for_each(|body| self.forget(body));
        self.nodes.retain(|_, (owner, _)| *owner != graph);
        self.defaults.remove(&graph);
    }
}
