//! Instantiated graphs. A launch of one is logged as the launches, copies and memsets of its nodes, in an
//! order that keeps its dependencies, so that nothing else needs to know about graphs.

pub(crate) mod conditionals;

use std::collections::HashMap;
use std::pin::Pin;

use rewarp_driver::Shape;
use rewarp_driver::abi::{Handle, HostNode, MemOp, Memcpy3D, MemsetNode};
use rewarp_image::Variation;
use rewarp_trace::{Concurrency, Event, Rect, Span, StreamId};

use super::Recording;
use super::copies::Timing;
use super::launches::{Needs, Prepared, describe};
use super::memory::Residence;
use super::results::Varying;
use super::streams::host_functions::Relay;
use crate::interpose::driver;
use conditionals::Conditional;

#[derive(Default)]
pub struct Graphs {
    all: HashMap<Handle, Vec<Step>>,
    /// A launch is being logged, and the driver gets it next.
    pub(super) is_about_to_launch: bool,
}

pub struct Step {
    /// In the graph that was instantiated. Updates name it, whatever has become of that graph.
    node: Handle,
    pub enabled: bool,
    pub work: Work,
    /// The indices of the steps that it depends on, in a graph that has branches.
    after: Option<Vec<u32>>,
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
    HostFunction(HostNode),
    Child(Vec<Step>),
    /// It comes first in a graph that has conditional nodes.
    ResetConditions(Vec<(u64, u32)>),
    Conditional(Conditional<Vec<Step>>),
    Unsupported(&'static str),
}

/// A launch of a graph that is logged only once it has run, because its host nodes may give it inputs.
pub struct Deferred {
    exec: Handle,
    handle: Handle,
    stream: StreamId,
    relays: Vec<Pin<Box<Relay>>>,
    /// How many of each relay's spans are regions that kernels reach.
    regions: usize,
}

impl Step {
    pub fn new(node: Handle, work: Work) -> Self {
        Step { node, enabled: true, work, after: None }
    }

    pub fn replace_work(&mut self, work: Work) {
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
        self.all.insert(exec, steps);
    }

    pub fn update(&mut self, exec: Handle, steps: Vec<Step>) {
        update(self.all.entry(exec).or_default(), steps);
    }

    pub fn destroy(&mut self, exec: Handle) {
        self.all.remove(&exec);
    }

    pub fn steps(&self, exec: Handle) -> &[Step] {
        self.all.get(&exec).map_or(&[], |steps| steps)
    }

    pub fn step(&mut self, exec: Handle, node: Handle) -> Option<&mut Step> {
        find(self.all.get_mut(&exec)?, node)
    }
}

impl Recording {
    pub fn change_step(&mut self, exec: Handle, node: Handle, change: impl FnOnce(&mut Step)) {
        match self.graphs.step(exec, node) {
            Some(step) => change(step),
            None => self.unsupported("an update of a graph node that was not seen"),
        }
    }

    /// Before the driver gets the graph, which may overwrite its own pinned inputs.
    pub fn launch_graph(&mut self, exec: Handle, handle: Handle) -> Option<Deferred> {
        let stream = self.launching_stream(handle, exec)?;
        let Some(steps) = self.graphs.all.remove(&exec) else {
            self.unsupported("a launch of a graph that was not seen");
            return None;
        };
        let flat = enabled_steps(&steps);
        // A graph's memory is mapped only when it is launched, or else uploaded.
        if flat.iter().any(|step| matches!(step.work, Work::Allocate(_))) {
            let _ = driver().upload_graph(exec, handle);
        }
        let mut regions = self.supply(stream, |recording, needs| {
            flat.iter().for_each(|step| recording.add_needs_of(&step.work, needs));
        });
        regions.retain(|region| self.watched.shared_at(region.start).is_none());
        self.wrap_host_nodes(exec, flat.iter().map(|step| (step.node, &step.work)), &regions);
        let relays = self.install_relays(exec, &flat, &regions);
        self.begin_turn(stream, &regions);
        if relays.is_empty() {
            self.expect_results_of_graph(exec, &flat, handle, stream);
            self.graphs.is_about_to_launch = true;
            self.log_steps(&steps, stream, |recording, step| recording.log_work(&step.work, handle, stream));
            self.graphs.is_about_to_launch = false;
        }
        self.graphs.instantiate(exec, steps);
        (!relays.is_empty()).then_some(Deferred { exec, handle, stream, relays, regions: regions.len() })
    }

    /// Nothing can be put between a graph's kernels, so its results are all that it has written by its end. Replay
    /// puts them in place after its last kernel, so a conditional node, which may come later, rules them out.
    fn expect_results_of_graph(&mut self, exec: Handle, steps: &[&Step], handle: Handle, stream: StreamId) {
        let (mut words, mut kernels, mut lead) = (Vec::new(), 0, None);
        for step in steps {
            match step.work {
                Work::Kernel { function, ref parameters, .. } => {
                    let varies = lead.is_none()
                        && self.logged_kernel(function).is_some_and(|it| it.variation != Variation::None);
                    lead = lead.or(varies.then_some(kernels));
                    words.push(parameters.as_chunks::<8>().0);
                    kernels += 1;
                }
                Work::Conditional(_) => return,
                _ => {}
            }
        }
        if let Some(lead) = lead {
            let words = words.concat();
            let (variation, parameters) = (Variation::Any, words.as_flattened());
            self.expect_results(
                Varying { launched: exec, variation, blocks: kernels, parameters, lead },
                handle,
                stream,
            );
        }
    }

    fn install_relays(&mut self, exec: Handle, steps: &[&Step], regions: &[Span]) -> Vec<Pin<Box<Relay>>> {
        let mut relays = Vec::new();
        for (index, step) in steps.iter().enumerate() {
            let (Work::HostFunction(function), later) = (&step.work, &steps[index + 1..]) else { continue };
            let copies =
                later.iter().filter_map(|it| if let Work::Copy(copy) = it.work { Some(copy) } else { None });
            let layers: Vec<_> = copies.filter_map(|copy| self.layers(copy)).flatten().collect();
            let is_hosts =
                |from: &Rect| matches!(self.memory.place(*from), Residence::Pinned | Residence::Pageable);
            let sources = layers.into_iter().map(|(_, from)| from).filter(is_hosts).map(Rect::bounds);
            let spans: Vec<_> = regions.iter().copied().chain(sources).collect();
            if !spans.is_empty() && !later.is_empty() && !self.is_exchanging() {
                match Relay::install(exec, step.node, self.function_of(step.node, *function), spans) {
                    Some(relay) => relays.push(relay),
                    None => self.unsupported("what a graph's host node wrote"),
                }
            }
        }
        relays
    }

    /// After the driver has been given the graph.
    pub fn finish_graph(&mut self, deferred: Deferred) {
        let Deferred { exec, handle, stream, relays, regions } = deferred;
        relays.iter().for_each(|relay| relay.uninstall(exec));
        let mut relays = self.relayed(relays, stream);
        let steps = self.graphs.all.remove(&exec).unwrap_or_default();
        self.log_steps(&steps, stream, |recording, step| {
            recording.log_work(&step.work, handle, stream);
            if let Some(relay) = relays.iter_mut().find(|relay| relay.is_for(step.node)) {
                recording.log_left(relay, regions, stream);
            }
        });
        self.host_functions.graph_logged();
        self.graphs.instantiate(exec, steps);
    }

    /// A child graph's steps count as a chain within their node.
    fn log_steps(&mut self, steps: &[Step], stream: StreamId, mut log: impl FnMut(&mut Self, &Step)) {
        if !self.held.is_empty() || steps.iter().any(|step| step.after.is_none()) {
            return enabled_steps(steps).into_iter().for_each(|step| log(self, step));
        }
        for step in steps {
            let after = step.after.clone().unwrap_or_default();
            self.log.event(Event::Concurrency(Concurrency::Node { stream, after }));
            enabled_steps(std::slice::from_ref(step)).into_iter().for_each(|step| log(self, step));
        }
        self.log.event(Event::Concurrency(Concurrency::GraphEnd(stream)));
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
            Work::HostFunction(_) => self.host_function(stream),
            Work::ResetConditions(ref defaults) => self.reset_conditions(defaults, stream),
            Work::Conditional(ref conditional) => self.log_conditional(conditional, stream),
            Work::Child(_) => {}
            Work::Unsupported(what) => self.unsupported(what),
        }
    }
}

/// What one launch does, in order, with that of children in their place.
fn enabled_steps(steps: &[Step]) -> Vec<&Step> {
    let steps = steps.iter().filter(|step| step.enabled);
    steps
        .flat_map(|it| if let Work::Child(inner) = &it.work { enabled_steps(inner) } else { vec![it] })
        .collect()
}

pub(super) fn enabled(steps: &[Step]) -> Vec<&Work> {
    enabled_steps(steps).into_iter().map(|step| &step.work).collect()
}

pub fn rows(MemsetNode { start, pitch, element_size, width, height, .. }: MemsetNode) -> Rect {
    Rect { start, width: width * u64::from(element_size), height, pitch }
}
