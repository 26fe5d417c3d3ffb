//! Instantiated graphs, each as the work of its nodes in an order that keeps their dependencies.

mod conditionals;

use std::collections::HashMap;

use rewarp_driver::Shape;
use rewarp_driver::abi::{Handle, MemOp, MemsetNode};
use rewarp_trace::{Rect, Span};

use crate::host::callback::Callback;
use crate::host::transfer::Transfer;
use crate::real::driver;
use crate::state::sites::Scope;

pub use conditionals::{Conditional, Conditionals};

#[derive(Default)]
pub struct Graphs {
    all: HashMap<Handle, Vec<Step>>,
    pub conditionals: Conditionals,
}

#[derive(Clone)]
pub struct Step {
    /// In the graph that was instantiated. Updates name it, whatever has become of that graph.
    pub node: Handle,
    pub enabled: bool,
    pub work: Work,
    /// The indices of the steps that it depends on, in a graph that has branches.
    pub after: Option<Vec<u32>>,
    /// Of a kernel that was captured from Python.
    pub scope: Option<Scope>,
}

#[derive(Clone)]
pub enum Work {
    Kernel {
        function: Handle,
        shape: Shape,
        parameters: Vec<u8>,
    },
    Copy(Transfer),
    Memset(MemsetNode),
    MemoryOperations(Vec<MemOp>),
    Allocate(Span),
    Free(u64),
    HostFunction(Callback),
    Child(Vec<Step>),
    /// It comes first in a graph that has conditional nodes.
    ResetConditions(Vec<(u64, u32)>),
    Conditional(Conditional<Vec<Step>>),
    Unsupported(&'static str),
}

impl Step {
    pub fn new(node: Handle, work: Work) -> Self {
        Step { node, enabled: true, work, after: None, scope: None }
    }

    pub fn replace_work(&mut self, work: Work) {
        self.scope = None;
        match (&mut self.work, work) {
            (Work::Child(old), Work::Child(new)) => update(old, new),
            (old, new) => *old = new,
        }
    }
}

/// Notes a graph's edges in its steps. One that is a chain needs none, and one whose work may be held back or has
/// conditions counts as a chain.
pub fn linked(mut steps: Vec<Step>, graph: Handle) -> Vec<Step> {
    let is_plain = |work: &Work| !matches!(work, Work::MemoryOperations(_) | Work::ResetConditions(_));
    let Ok(edges) = driver().graph_edges(graph) else { return steps };
    let indices: HashMap<_, _> = steps.iter().map(|step| step.node).zip(0u32..).collect();
    let mut after = vec![Vec::new(); steps.len()];
    for (&from, &to) in edges.iter().filter_map(|(from, to)| indices.get(from).zip(indices.get(to))) {
        after[to as usize].push(from);
    }
    let is_chain = after.iter().skip(1).zip(0..).all(|(after, before)| after.contains(&before));
    if !is_chain && enabled(&steps).into_iter().all(is_plain) {
        steps.iter_mut().zip(after).for_each(|(step, after)| step.after = Some(after));
    }
    steps
}

/// The driver accepts only a graph of the same shape.
fn update(old: &mut Vec<Step>, new: Vec<Step>) {
    if old.len() != new.len() {
        *old = new;
    } else {
        old.iter_mut().zip(new).for_each(|(old, new)| {
            old.replace_work(new.work);
            old.scope = new.scope;
        });
    }
}

fn find(steps: &mut [Step], node: Handle) -> Option<&mut Step> {
    steps.iter_mut().find_map(|step| match step {
        Step { node: known, .. } if *known == node => Some(step),
        Step { work: Work::Child(inner), .. } => find(inner, node),
        Step { work: Work::Conditional(it), .. } => it.bodies.iter_mut().find_map(|body| find(body, node)),
        _ => None,
    })
}

impl Graphs {
    pub fn instantiate(&mut self, exec: Handle, steps: Vec<Step>) {
        self.all.insert(exec, steps);
    }

    pub fn update(&mut self, exec: Handle, steps: Vec<Step>) {
        update(self.all.entry(exec).or_default(), steps);
    }

    pub fn remove(&mut self, exec: Handle) -> Option<Vec<Step>> {
        self.all.remove(&exec)
    }

    pub fn steps(&self, exec: Handle) -> &[Step] {
        self.all.get(&exec).map_or(&[], |steps| steps)
    }

    /// What a launch of `exec` does, in the order in which it is logged. A conditional node stands for the copies
    /// that it may make.
    pub fn work_of(&self, exec: Handle) -> Vec<&Work> {
        fn add<'a>(work: &'a Work, is_sure: bool, all: &mut Vec<&'a Work>) {
            match work {
                Work::Conditional(it) => {
                    it.bodies.iter().flat_map(|body| enabled(body)).for_each(|work| add(work, false, all));
                }
                _ if is_sure || matches!(work, Work::Copy(_)) => all.push(work),
                _ => {}
            }
        }
        let mut all = Vec::new();
        enabled(self.steps(exec)).into_iter().for_each(|work| add(work, true, &mut all));
        all
    }

    pub fn step(&mut self, exec: Handle, node: Handle) -> Option<&mut Step> {
        find(self.all.get_mut(&exec)?, node)
    }
}

/// What one launch does, in order, with that of children in their place.
pub fn enabled_steps(steps: &[Step]) -> Vec<&Step> {
    let steps = steps.iter().filter(|step| step.enabled);
    steps
        .flat_map(|it| if let Work::Child(inner) = &it.work { enabled_steps(inner) } else { vec![it] })
        .collect()
}

pub fn enabled(steps: &[Step]) -> Vec<&Work> {
    enabled_steps(steps).into_iter().map(|step| &step.work).collect()
}

pub fn rows(MemsetNode { start, pitch, element_size, width, height, .. }: MemsetNode) -> Rect {
    Rect { start, width: width * u64::from(element_size), height, pitch }
}
