//! What each host node of a graph finds in the host's memory. Later nodes, or the function itself, may change that
//! before the graph ends, so for one launch each node runs through a wrapper that copies the memory first.
#![allow(unsafe_code)]

use std::ffi::c_void;

use rewarp_driver::abi::{Handle, HostNode};
use rewarp_trace::{Rect, Span};

use crate::api_log::layers_of;
use crate::interpose::driver;
use crate::recording::Recording;
use crate::recording::graphs::Work;
use crate::recording::streams::host_functions::Reading;

/// One host node of the graph that is being launched.
pub struct Wrapped {
    node: Handle,
    program: HostNode,
    /// `None` if there is nothing to copy, or the driver refused it.
    wrapper: Option<HostNode>,
    /// The destinations of the copies since the host node before.
    pub copies: Vec<Reading>,
    /// The regions that the graph's kernels reach.
    pub regions: Vec<Reading>,
}

type Wrapper = (HostNode, Vec<Reading>);

unsafe extern "C" fn run(wrapper: *mut c_void) {
    // SAFETY: the box was given up for this one call; and the function is the program's, with its own data.
    unsafe {
        let (program, readings) = *Box::from_raw(wrapper.cast::<Wrapper>());
        readings.iter().for_each(|reading| _ = reading.now());
        program.function.inspect(|function| function(program.data as *mut c_void));
    }
}

impl Recording {
    /// Before a launch of `exec`, whose kernels reach `regions`.
    pub(in crate::recording) fn wrap_host_nodes<'a>(
        &mut self,
        exec: Handle,
        steps: impl Iterator<Item = (Handle, &'a Work)> + Clone,
        regions: &[Span],
    ) {
        self.answers.host_nodes.clear();
        if !steps.clone().any(|(_, work)| matches!(work, Work::HostFunction(_))) {
            return;
        }
        let mut copies = Vec::new();
        for (node, work) in steps {
            match *work {
                Work::Copy(copy) => copies.extend(
                    layers_of(copy).iter().map(|it| it.to).filter(|&to| self.is_late_result(to, true)),
                ),
                Work::HostFunction(program) => {
                    let regions = regions.iter().copied().filter(|&region| self.afford_for_function(region));
                    let regions: Vec<_> = regions.map(|region| Reading::of(Rect::from(region))).collect();
                    let copies = copies.drain(..).map(Reading::of).collect();
                    self.wrap(exec, Wrapped { node, program, wrapper: None, copies, regions });
                }
                _ => {}
            }
        }
    }

    fn wrap(&mut self, exec: Handle, mut it: Wrapped) {
        let readings: Vec<_> = it.copies.iter().chain(&it.regions).cloned().collect();
        if let Some(first) = readings.first().map(Reading::rows) {
            let data = Box::into_raw(Box::<Wrapper>::new((it.program, readings))) as usize;
            let wrapper = HostNode { function: Some(run), data };
            it.wrapper = driver().set_host_function(exec, it.node, wrapper).is_ok().then_some(wrapper);
            if it.wrapper.is_none() {
                // SAFETY: the driver has not taken it.
                drop(unsafe { Box::from_raw(data as *mut Wrapper) });
                (it.copies, it.regions) = Default::default();
                self.withhold(first.bounds());
            }
        }
        self.answers.host_nodes.push(it);
    }

    /// What the driver now calls for this node.
    pub(in crate::recording) fn function_of(&self, node: Handle, program: HostNode) -> HostNode {
        self.answers.host_nodes.iter().find(|it| it.node == node).and_then(|it| it.wrapper).unwrap_or(program)
    }

    /// After the launch, with the lock held since. The launch keeps the wrappers.
    pub fn unwrap_host_nodes(&mut self, exec: Handle) {
        let nodes = std::mem::take(&mut self.answers.host_nodes);
        for it in nodes.iter().filter(|it| it.wrapper.is_some()) {
            let _ = driver().set_host_function(exec, it.node, it.program);
        }
        if !nodes.is_empty() {
            self.answers.launched_nodes.insert(crate::api_log::threads::current(), nodes);
        }
    }
}
