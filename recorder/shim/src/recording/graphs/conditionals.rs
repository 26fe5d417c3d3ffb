//! Compiles conditional nodes to steps that replay can run.

use rewarp_trace::conditional::{self, CONDITIONS, Step};
use rewarp_trace::{Data, Event, MemoryKind, Origin, StreamId};

use crate::host::transfer::Layer;
use crate::recording::Recording;
use crate::recording::launches::describe;
use crate::state::graphs::{self, Conditional, Work, enabled, rows};

const IF: u32 = 0;
const WHILE: u32 = 1;

impl Recording {
    /// At the start of a launch of a graph that has conditional nodes.
    pub fn reset_conditions(&mut self, defaults: &[(u64, u32)], stream: StreamId) {
        if !std::mem::replace(&mut self.graphs.conditionals.are_mapped, true) {
            self.log.event(Event::Map { span: CONDITIONS, kind: MemoryKind::Variable });
        }
        for &(condition, value) in defaults {
            let (to, data) =
                (conditional::place_of(condition).into(), Data::Inline(value.to_le_bytes().into()));
            self.inputs().work(stream, Event::Write { to, data, origin: Origin::Initializer });
        }
    }

    pub fn log_conditional(&mut self, node: &Conditional<Vec<graphs::Step>>, stream: StreamId) {
        let mut steps = Vec::new();
        if self.compile(node, stream, &mut steps).is_none() {
            self.log.unsupported("a conditional node with work that could not be read");
        } else if !self.inputs.is_exchanging(&self.gpu) {
            self.inputs().log_current(stream);
            self.inputs().work(stream, Event::Conditional { steps, stream });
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
                for Layer { to, from } in self.layers(copy)? {
                    let (to, from) = (*to, *from);
                    self.inputs().before_writing(to);
                    steps.push(Step::Copy { to, from });
                }
            }
            Work::Memset(memset) => {
                self.inputs().before_writing(rows(memset));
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
