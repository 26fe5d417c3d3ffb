//! Instantiated graphs. A launch of one is logged as the launches, copies and memsets of its nodes, in an
//! order that keeps its dependencies, so that nothing else needs to know about graphs.

use std::collections::HashMap;

use rewarp_driver::Shape;
use rewarp_driver::abi::{Handle, MemOp, Memcpy3D, MemsetNode};
use rewarp_trace::{Rect, Span, StreamId};

use super::Recording;
use super::conditionals::Conditional;
use super::copies::Timing;
use super::launches::{Needs, Prepared, describe};
use crate::interpose::driver;

#[derive(Default)]
pub struct Graphs(HashMap<Handle, Vec<Step>>);

pub struct Step {
    /// In the graph that was instantiated. Updates name it, whatever has become of that graph.
    node: Handle,
    pub enabled: bool,
    pub work: Work,
}

pub enum Work {
    Kernel {
        function: Handle,
        shape: Shape,
        parameters: Vec<u8>,
    },
    Copy(Memcpy3D),
    Memset(MemsetNode),
    MemoryOperations(Vec<MemOp>),
    Allocate(Span),
    Free(u64),
    HostFunction,
    Child(Vec<Step>),
    /// It comes first in a graph that has conditional nodes.
    ResetConditions(Vec<(u64, u32)>),
    Conditional(Conditional<Vec<Step>>),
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
        Step { work: Work::Conditional(it), .. } => it.bodies.iter_mut().find_map(|body| find(body, node)),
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
        let works = enabled(&steps);
        // A graph's memory is mapped only when it is launched, or else uploaded.
        if works.iter().any(|work| matches!(work, Work::Allocate(_))) {
            let _ = driver().upload_graph(exec, handle);
        }
        self.supply(stream, |recording, needs| works.iter().for_each(|it| recording.add_needs_of(it, needs)));
        works.into_iter().for_each(|work| self.log_work(work, handle, stream));
        self.graphs.instantiate(exec, steps);
    }

    fn add_needs_of(&mut self, work: &Work, needs: &mut Needs) {
        let ends = match *work {
            Work::Kernel { function, ref parameters, .. } => {
                return self.add_needs(function, parameters, needs);
            }
            Work::Copy(copy) => self.layers(copy).and_then(|layers| layers.first().copied()),
            Work::Memset(memset) => Some((rows(memset), Span::new(0, 0).into())),
            Work::Conditional(ref conditional) => {
                for work in conditional.bodies.iter().flat_map(|body| enabled(body)) {
                    self.add_needs_of(work, needs);
                    // A body's copy runs who knows when, so replay makes it from its own pinned memory.
                    if let Work::Copy(copy) = *work {
                        self.add_reached([copy.rows(copy.from, 0).0].into_iter(), &mut needs.regions);
                    }
                }
                None
            }
            _ => None,
        };
        if let Some((to, from)) = ends {
            self.add_needs_of_copy(to, from, &mut needs.regions);
        }
    }

    fn log_work(&mut self, work: &Work, handle: Handle, stream: StreamId) {
        match *work {
            Work::Kernel { function, shape, ref parameters } => {
                let launch =
                    self.logged_kernel(function).map(|it| describe(it.id, shape, stream, parameters.clone()));
                self.launched(launch.map_or(Prepared::Unknown, Prepared::Launch));
            }
            Work::Copy(copy) => self.strided_copy(copy, stream, Timing::InGraph),
            Work::Memset(memset) => {
                self.fill(rows(memset), memset.value, memset.element_size as u8, stream, Timing::InGraph);
            }
            Work::MemoryOperations(ref operations) => self.memory_operations(operations, stream),
            Work::Allocate(span) => {
                // A graph may free its last launch's allocations by itself.
                self.free_in_stream(span.start);
                self.allocate_in_stream(span, handle);
            }
            Work::Free(address) => self.free_in_stream(address),
            Work::HostFunction => self.host_function(stream),
            Work::ResetConditions(ref defaults) => self.reset_conditions(defaults, stream),
            Work::Conditional(ref conditional) => self.log_conditional(conditional, stream),
            Work::Child(_) => {}
            Work::Unsupported(what) => self.unsupported(what),
        }
    }
}

/// What one launch does, in order, with that of children in their place.
pub(super) fn enabled(steps: &[Step]) -> Vec<&Work> {
    let works = steps.iter().filter(|step| step.enabled).map(|step| &step.work);
    works.flat_map(|work| if let Work::Child(steps) = work { enabled(steps) } else { vec![work] }).collect()
}

pub(super) fn rows(MemsetNode { start, pitch, element_size, width, height, .. }: MemsetNode) -> Rect {
    Rect { start, width: width * u64::from(element_size), height, pitch }
}
