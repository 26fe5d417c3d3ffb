//! Instantiated graphs. A launch of one is logged as the launches, copies and memsets of its nodes, in an
//! order that keeps its dependencies, so that nothing else needs to know about graphs.

use std::collections::HashMap;

use rewarp_driver::Shape;
use rewarp_driver::abi::{Handle, Memcpy3D, MemsetNode};
use rewarp_trace::{Rect, StreamId};

use super::Recording;
use super::copies::Timing;

#[derive(Default)]
pub struct Graphs(HashMap<Handle, Vec<Step>>);

pub struct Step {
    /// In the graph that was instantiated. Updates name it, whatever has become of that graph.
    node: Handle,
    pub enabled: bool,
    pub work: Work,
}

pub enum Work {
    Kernel { function: Handle, shape: Shape, parameters: Vec<u8> },
    Copy(Memcpy3D),
    Memset(MemsetNode),
    HostFunction,
    Child(Vec<Step>),
    Unsupported(&'static str),
}

impl Step {
    pub fn new(node: Handle, work: Work) -> Self {
        Step { node, enabled: true, work }
    }

    pub fn replace_work(&mut self, work: Work) {
        match (&mut self.work, work) {
            (Work::Child(old), Work::Child(new)) => update(old, new),
            (old, new) => *old = new,
        }
    }
}

/// The driver accepts only a graph of the same shape.
fn update(old: &mut Vec<Step>, new: Vec<Step>) {
    if old.len() != new.len() {
        *old = new;
    } else {
        old.iter_mut().zip(new).for_each(|(old, new)| old.replace_work(new.work));
    }
}

fn find(steps: &mut [Step], node: Handle) -> Option<&mut Step> {
    steps.iter_mut().find_map(|step| match step {
        Step { node: known, .. } if *known == node => Some(step),
        Step { work: Work::Child(inner), .. } => find(inner, node),
        _ => None,
    })
}

impl Graphs {
    pub fn instantiate(&mut self, exec: Handle, steps: Vec<Step>) {
        self.0.insert(exec, steps);
    }

    pub fn update(&mut self, exec: Handle, steps: Vec<Step>) {
        update(self.0.entry(exec).or_default(), steps);
    }

    pub fn destroy(&mut self, exec: Handle) {
        self.0.remove(&exec);
    }

    pub fn step(&mut self, exec: Handle, node: Handle) -> Option<&mut Step> {
        find(self.0.get_mut(&exec)?, node)
    }
}

impl Recording {
    pub fn change_step(&mut self, exec: Handle, node: Handle, change: impl FnOnce(&mut Step)) {
        match self.graphs.step(exec, node) {
            Some(step) => change(step),
            None => self.unsupported("an update of a graph node that was not seen"),
        }
    }

    pub fn launch_graph(&mut self, exec: Handle, handle: Handle) {
        let Some(stream) = self.working_stream(handle) else { return };
        let Some(steps) = self.graphs.0.remove(&exec) else {
            return self.unsupported("a launch of a graph that was not seen");
        };
        self.log_steps(&steps, handle, stream);
        self.graphs.instantiate(exec, steps);
    }

    fn log_steps(&mut self, steps: &[Step], handle: Handle, stream: StreamId) {
        for step in steps.iter().filter(|step| step.enabled) {
            match step.work {
                Work::Kernel { function, shape, ref parameters } => {
                    let prepared = self.prepare_launch(function, shape, handle, |_| parameters.clone());
                    self.launched(prepared);
                }
                Work::Copy(copy) => self.strided_copy(copy, stream, Timing::InGraph),
                Work::Memset(MemsetNode { start, pitch, value, element_size, width, height }) => {
                    let to = Rect { start, width: width * u64::from(element_size), height, pitch };
                    self.fill(to, value, element_size as u8, stream);
                }
                Work::HostFunction => self.host_function(stream),
                Work::Child(ref steps) => self.log_steps(steps, handle, stream),
                Work::Unsupported(what) => self.unsupported(what),
            }
        }
    }
}
