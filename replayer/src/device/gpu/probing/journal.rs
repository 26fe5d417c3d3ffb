//! Keeps journals on the GPU.
//!
//! `check` and `races` ask for one launch's after another's. Loading probed code, mapping the log and enlarging every
//! thread's stack take far longer than most launches, so all three stay for the next journal.

use std::collections::HashSet;

use rewarp_driver::abi::LIMIT_STACK_SIZE;
use rewarp_probes::Pass;
use rewarp_probes::journal::{Coverage, Journal, Keeper};
use rewarp_trace::{Dim3, KernelId, Span};

use super::output::Memory;
use super::{DEVICE_LOG, Gpu, HOST_LOG, Loaded, recorded_module, run};
use crate::Error;
use crate::device::{Call, Finish};

const KEPT_MODULES: usize = 256;

#[derive(Default)]
pub struct Journaling {
    armed: Vec<Armed>,
    /// While the stack's limit is raised for the probes: what it was, and what it is.
    stack: Option<(u64, u64)>,
    /// Kernels that run alike under any limit.
    leaves: HashSet<KernelId>,
}

/// A kernel with the probes for one shape.
struct Armed {
    key: (KernelId, Dim3, Dim3, Coverage),
    keeper: Keeper,
    probed: Loaded,
    stack: u64,
    shared_window: u64,
}

fn read(keeper: &Keeper, shared_window: u64, memory: &Memory<'_>) -> Result<Journal, Error> {
    keeper.finish(shared_window, |at, len| Ok(memory.at(at, len)?.into_owned()))
}

impl Gpu {
    pub(super) fn keep_journal(
        &mut self,
        call: &Call<'_>,
        coverage: Coverage,
        faults: bool,
    ) -> Result<(Option<Journal>, Finish), Error> {
        if faults {
            return self.keep_journal_of_fault(call, coverage);
        }
        self.apply_limits(call)?;
        let key = (call.launch.kernel, call.launch.grid, call.launch.block, coverage);
        let index = match self.probes.journaling.armed.iter().position(|it| it.key == key) {
            Some(known) => known,
            None => self.arm_for_journal(call, key)?,
        };
        let Journaling { armed, stack, .. } = &mut self.probes.journaling;
        let armed = &mut armed[index];
        if stack.is_none_or(|(_, raised)| raised < armed.stack) {
            let usual = stack.map_or_else(|| self.driver.limit(LIMIT_STACK_SIZE), |(usual, _)| Ok(usual))?;
            self.memory.set_stack_size(armed.stack)?;
            *stack = Some((usual, armed.stack));
        }
        self.memory.map(Span::new(DEVICE_LOG.start, armed.keeper.size()))?;
        let finish = run(self.driver, &mut armed.probed, call)?;
        let memory =
            Memory::Device { gpu: self, start: DEVICE_LOG.start, is_running: finish == Finish::TimedOut };
        let Armed { keeper, shared_window, .. } = &self.probes.journaling.armed[index];
        let is_readable = !matches!(finish, Finish::Faulted(_));
        Ok((is_readable.then(|| read(keeper, *shared_window, &memory)).transpose()?, finish))
    }

    fn keep_journal_of_fault(
        &mut self,
        call: &Call<'_>,
        coverage: Coverage,
    ) -> Result<(Option<Journal>, Finish), Error> {
        let kernel = self.kernel(call)?;
        let (plan, keeper) =
            (self.plan(call, &kernel)?, Keeper::new(&kernel, coverage, call.launch.grid, HOST_LOG.start)?);
        let output = self.run_into(
            call,
            &kernel,
            &plan,
            Pass::Journal(&keeper),
            Span::new(HOST_LOG.start, keeper.size()),
        )?;
        output.read(|memory| read(&keeper, plan.windows.shared.start, memory))
    }

    /// Gives its index.
    fn arm_for_journal(
        &mut self,
        call: &Call<'_>,
        key: (KernelId, Dim3, Dim3, Coverage),
    ) -> Result<usize, Error> {
        let (kernel, (_, module)) = (self.kernel(call)?, recorded_module(call));
        let (plan, keeper) =
            (self.plan(call, &kernel)?, Keeper::new(&kernel, key.3, key.1, DEVICE_LOG.start)?);
        let probed =
            Loaded::new(self.driver, &kernel.probe_for(Pass::Journal(&keeper), module, &plan)?, module)?;
        let stack = (self.plain_stack(call)? + plan.extra_stack).into();
        let Journaling { armed, leaves, .. } = &mut self.probes.journaling;
        leaves.extend((kernel.has_fixed_stack()).then_some(key.0));
        if armed.len() == KEPT_MODULES {
            armed.remove(0).probed.unload()?;
        }
        armed.push(Armed { key, keeper, probed, stack, shared_window: plan.windows.shared.start });
        Ok(armed.len() - 1)
    }

    /// Whether a plain run of it would notice a stack that has been enlarged for journals.
    pub(in crate::device::gpu) fn minds_large_stack(&self, call: &Call<'_>) -> bool {
        let Journaling { stack, leaves, .. } = &self.probes.journaling;
        stack.is_some() && !leaves.contains(&call.launch.kernel)
    }

    pub(in crate::device::gpu) fn restore_stack(&mut self) -> Result<(), Error> {
        let usual = self.probes.journaling.stack.take().map(|(usual, _)| usual);
        Ok(usual.map_or(Ok(()), |usual| self.driver.set_limit(LIMIT_STACK_SIZE, usual))?)
    }

    /// The probes' place on the stack depends on the context's limits.
    pub(in crate::device::gpu) fn end_journals(&mut self) -> Result<(), Error> {
        self.restore_stack()?;
        self.probes.journaling.armed.drain(..).try_for_each(|it| it.probed.unload())
    }
}
