//! Conditional nodes. No call reads one back, so they are noted as the program adds them.

use std::collections::HashMap;

use rewarp_driver::abi::Handle;
use rewarp_trace::conditional::{self, CONDITIONS, Step};
use rewarp_trace::{Data, Event, MemoryKind, Origin, StreamId};

use super::{Work, enabled, rows};
use crate::recording::Recording;
use crate::recording::graphs::{self};
use crate::recording::launches::describe;

const IF: u32 = 0;
const WHILE: u32 = 1;

#[derive(Default)]
pub struct Conditionals {
    /// Each with the graph that it is in.
    nodes: HashMap<Handle, (Handle, Conditional<Handle>)>,
    /// For each graph: its conditions that every launch resets, and their values.
    defaults: HashMap<Handle, Vec<(u64, u32)>>,
    are_mapped: bool,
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

impl Recording {
    /// At the start of a launch of a graph that has conditional nodes.
    pub(crate) fn reset_conditions(&mut self, defaults: &[(u64, u32)], stream: StreamId) {
        if !std::mem::replace(&mut self.conditionals.are_mapped, true) {
            self.log.event(Event::Map { span: CONDITIONS, kind: MemoryKind::Variable });
        }
        for &(condition, value) in defaults {
            let (to, data) =
                (conditional::place_of(condition).into(), Data::Inline(value.to_le_bytes().into()));
            self.work(stream, Event::Write { to, data, origin: Origin::Initializer });
        }
    }

    pub(crate) fn log_conditional(&mut self, node: &Conditional<Vec<graphs::Step>>, stream: StreamId) {
        let mut steps = Vec::new();
        if self.compile(node, stream, &mut steps).is_none() {
            self.unsupported("a conditional node with work that could not be read");
        } else if !self.is_exchanging() {
            self.log_current(stream);
            self.work(stream, Event::Conditional { steps, stream });
        }
        self.schedule.launched();
    }

    fn compile(
        &mut self,
        node: &Conditional<Vec<graphs::Step>>,
        stream: StreamId,
        steps: &mut Vec<Step>,
    ) -> Option<()> {
        let mut exits = Vec::new();
        for (index, body) in (0..).zip(&node.bodies) {
            let test = steps.len();
            steps.push(Step::Jump(0));
            enabled(body).into_iter().try_for_each(|work| self.compile_work(work, stream, steps))?;
            exits.extend((node.kind != WHILE).then_some(steps.len()));
            steps.push(Step::Jump(test as u32));
            // The first body of an `if`, and a loop's, are for any value but 0. Each of a switch has its own.
            let (value, is_equal) =
                if node.kind == IF || node.kind == WHILE { (0, index == 0) } else { (index, false) };
            steps[test] = Step::JumpIf { condition: node.condition, value, is_equal, to: steps.len() as u32 };
        }
        let end = steps.len() as u32;
        exits.into_iter().for_each(|exit| steps[exit] = Step::Jump(end));
        Some(())
    }

    fn compile_work(&mut self, work: &Work, stream: StreamId, steps: &mut Vec<Step>) -> Option<()> {
        match *work {
            Work::Kernel { function, shape, ref parameters } => {
                let kernel = self.logged_kernel(function)?.id;
                steps.push(Step::Launch(describe(kernel, shape, stream, parameters.clone())));
            }
            Work::Copy(copy) => {
                for (to, from) in self.layers(copy)? {
                    self.before_writing(to);
                    steps.push(Step::Copy { to, from });
                }
            }
            Work::Memset(memset) => {
                self.before_writing(rows(memset));
                steps.push(Step::Fill {
                    to: rows(memset),
                    value: memset.value,
                    element_size: memset.element_size as u8,
                });
            }
            Work::Conditional(ref inner) => self.compile(inner, stream, steps)?,
            // The outermost graph's launch has reset them.
            Work::ResetConditions(_) => {}
            _ => return None,
        }
        Some(())
    }
}
