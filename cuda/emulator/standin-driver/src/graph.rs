//! Graphs. A launch queues the nodes on its stream one after another, in an order that the edges allow.

use std::collections::{BTreeSet, HashMap};
use std::mem::discriminant;
use std::sync::{Arc, Mutex};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use crate::handles::Handles;
use crate::work::Work;
use crate::{Result, lock, require};

pub const UPDATE_FAILURE: Status = Status(910);

pub static GRAPHS: Handles<Graph> = Handles::new();
pub static NODES: Handles<Work> = Handles::new();
pub static EXECS: Handles<Exec> = Handles::new();

#[derive(Default)]
pub struct Graph {
    /// Each node with those that it depends on.
    nodes: Mutex<Vec<(Handle, Vec<Handle>)>>,
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.nodes().into_iter().for_each(|node| drop(NODES.remove(node)));
    }
}

impl Graph {
    pub fn nodes(&self) -> Vec<Handle> {
        lock(&self.nodes).iter().map(|&(node, _)| node).collect()
    }

    pub fn edges(&self) -> Vec<(Handle, Handle)> {
        lock(&self.nodes).iter().flat_map(|(to, after)| after.iter().map(|from| (*from, *to))).collect()
    }

    pub fn add(&self, after: &[Handle], work: impl Into<Arc<Work>>) -> Result<Handle> {
        let mut nodes = lock(&self.nodes);
        let is_here = |wanted| nodes.iter().rev().any(|(node, _)| node == wanted);
        require(after.iter().all(is_here), Status::INVALID_VALUE)?;
        let node = NODES.add(work);
        nodes.push((node, after.to_vec()));
        Ok(node)
    }

    pub fn connect(&self, from: Handle, to: Handle) -> Result {
        let mut nodes = lock(&self.nodes);
        require(nodes.iter().any(|&(node, _)| node == from), Status::INVALID_VALUE)?;
        let found = nodes.iter_mut().find(|(node, after)| *node == to && !after.contains(&from));
        found.map(|(_, after)| after.push(from)).ok_or(Status::INVALID_VALUE)
    }

    pub fn duplicate(&self) -> Result<Graph> {
        let (copy, mut twins) = (Graph::default(), HashMap::new());
        for node in self.nodes() {
            twins.insert(node, copy.add(&[], NODES.get(node)?)?);
        }
        self.edges().into_iter().try_for_each(|(from, to)| copy.connect(twins[&from], twins[&to]))?;
        Ok(copy)
    }

    /// Of the nodes that are ready, the oldest goes first. A cycle is an error.
    pub fn steps(&self) -> Result<Vec<Step>> {
        let nodes = lock(&self.nodes);
        let mut followers: HashMap<Handle, Vec<usize>> = HashMap::new();
        for (index, (_, after)) in nodes.iter().enumerate() {
            after.iter().for_each(|&from| followers.entry(from).or_default().push(index));
        }
        let mut missing: Vec<_> = nodes.iter().map(|(_, after)| after.len()).collect();
        let mut ready: BTreeSet<_> = (0..nodes.len()).filter(|&index| missing[index] == 0).collect();
        let mut steps = Vec::new();
        while let Some((node, _)) = ready.pop_first().map(|index| &nodes[index]) {
            steps.push(Step { node: *node, work: NODES.get(*node)?, is_enabled: true });
            for index in followers.remove(node).unwrap_or_default() {
                missing[index] -= 1;
                ready.extend((missing[index] == 0).then_some(index));
            }
        }
        require(steps.len() == nodes.len(), Status::INVALID_VALUE).map(|()| steps)
    }
}

/// The copy of a graph that a child node holds.
pub struct Child(pub Handle);

impl Child {
    pub fn of(graph: Handle) -> Result<Child> {
        Ok(Child(GRAPHS.add(GRAPHS.get(graph)?.duplicate()?)))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        drop(GRAPHS.remove(self.0));
    }
}

#[derive(Clone)]
pub struct Step {
    node: Handle,
    pub work: Arc<Work>,
    pub is_enabled: bool,
}

impl Step {
    fn can_do(&self, work: &Work) -> bool {
        discriminant(&*self.work) == discriminant(work)
    }

    pub fn replace_work(&mut self, work: Work) -> Result {
        require(self.can_do(&work), Status::INVALID_VALUE).map(|()| self.work = work.into())
    }
}

pub fn run(steps: &[Step], stream: Handle) -> Result {
    steps.iter().filter(|step| step.is_enabled).try_for_each(|step| step.work.queue(stream))
}

/// An instantiated graph.
pub struct Exec(pub Mutex<Vec<Step>>);

impl Exec {
    pub fn change(&self, node: Handle, change: impl FnOnce(&mut Step) -> Result) -> Result {
        change(lock(&self.0).iter_mut().find(|step| step.node == node).ok_or(Status::INVALID_VALUE)?)
    }

    /// Takes the work of a graph with the same kinds of node, in the same order.
    pub fn update(&self, graph: &Graph) -> Result {
        let (new, mut steps) = (graph.steps()?, lock(&self.0));
        let is_alike =
            new.len() == steps.len() && steps.iter().zip(&new).all(|(old, new)| old.can_do(&new.work));
        require(is_alike, UPDATE_FAILURE)?;
        steps.iter_mut().zip(new).for_each(|(old, new)| old.work = new.work);
        Ok(())
    }
}
