//! What each host node of a graph finds in the host's memory. Later nodes, or the function itself, may change that
//! before the graph ends, so for one launch each node runs through a wrapper that copies the memory first.

use rewarp_driver::abi::Handle;
use rewarp_driver::addresses::MANAGED;
use rewarp_trace::Span;

use super::{Answers, State};
use crate::api_log::threads;
use crate::host::callback::{Callback, Reading};
use crate::pager;
use crate::state::graphs::Work;

/// One host node of the graph that is being launched.
pub struct Wrapped {
    node: Handle,
    program: Callback,
    /// `None` if there is nothing to copy, or the driver refused it.
    wrapper: Option<Callback>,
    /// The destinations of the copies since the host node before.
    pub copies: Vec<Reading>,
    /// The regions that the graph's kernels reach.
    pub regions: Vec<Reading>,
}

impl State {
    /// What the driver now calls for this node.
    pub fn function_of(&self, node: Handle, program: Callback) -> Callback {
        self.host_nodes.iter().find(|it| it.node == node).and_then(|it| it.wrapper).unwrap_or(program)
    }
}

impl Answers<'_> {
    /// Before a launch of `exec`, whose kernels reach `regions`.
    pub fn wrap_host_nodes<'a>(
        &mut self,
        exec: Handle,
        steps: impl Iterator<Item = (Handle, &'a Work)> + Clone,
        regions: &[Span],
    ) {
        self.state.host_nodes.clear();
        if !steps.clone().any(|(_, work)| matches!(work, Work::HostFunction(_))) {
            return;
        }
        let mut copies = Vec::new();
        for (node, work) in steps {
            match *work {
                Work::Copy(copy) => copies.extend(
                    copy.layers().map(|it| it.to).filter(|&to| self.memory.is_late_result(*to, true)),
                ),
                Work::HostFunction(program) => {
                    let regions =
                        regions.iter().filter_map(|&it| self.for_function(it)).map(Reading::of).collect();
                    let copies = copies.drain(..).map(Reading::of).collect();
                    self.wrap(exec, Wrapped { node, program, wrapper: None, copies, regions });
                }
                _ => {}
            }
        }
    }

    fn wrap(&mut self, exec: Handle, mut it: Wrapped) {
        let readings: Vec<_> = it.copies.iter().chain(&it.regions).cloned().collect();
        // The wrapper also hands back the managed memory that the function has touched.
        let managed = pager::is_active().then_some(Span::new(MANAGED.start, 0));
        if let Some(first) = readings.first().map(|it| it.rows().bounds()).or(managed) {
            let program = it.program;
            let wrapper = Callback::once(move || {
                readings.iter().for_each(|reading| _ = reading.now());
                program.call();
            });
            it.wrapper = wrapper.put_in(exec, it.node).then_some(wrapper);
            if it.wrapper.is_none() {
                (it.copies, it.regions) = Default::default();
                self.withhold(first);
            }
        }
        self.state.host_nodes.push(it);
    }

    /// After the launch, with the lock held since. The launch keeps the wrappers.
    pub fn unwrap_host_nodes(&mut self, exec: Handle) {
        let nodes = std::mem::take(&mut self.state.host_nodes);
        for it in nodes.iter().filter(|it| it.wrapper.is_some()) {
            it.program.put_in(exec, it.node);
        }
        if !nodes.is_empty() {
            self.state.launched_nodes.insert(threads::current(), nodes);
        }
    }
}
