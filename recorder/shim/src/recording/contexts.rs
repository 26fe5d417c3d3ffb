//! Contexts as they come and go.

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_trace::Event;

use super::Recording;
use crate::real::driver;
use crate::state::gpu::Context;

impl Recording {
    /// Makes the calling thread's context the active one. False if it has none.
    pub(super) fn enter_context(&mut self) -> bool {
        driver().current_context().is_ok_and(|handle| self.enter(handle))
    }

    pub(super) fn enter(&mut self, handle: Handle) -> bool {
        match self.gpu.contexts.with_handle(handle) {
            Some(context) => self.gpu.activate(context.id, &mut self.log),
            None if handle == Handle::NULL => return false,
            None => {
                if let Err(error) = Context::run(handle, || self.adopt(handle)) {
                    self.log.abandon(&error.to_string());
                    return false;
                }
            }
        }
        true
    }

    fn adopt(&mut self, handle: Handle) -> Result<(), CallError> {
        let id = self.gpu.adopt(handle, &mut self.log)?;
        self.timeline().prepare_chaos(id)
    }

    pub fn set_limit(&mut self, limit: i32, value: u64) {
        if self.enter_context() {
            self.log.event(Event::Limit { limit, value });
        }
    }

    pub fn primary_context_released(&mut self, device: i32) {
        let primary =
            self.gpu.contexts.all.iter().find(|context| context.is_primary && context.device == device);
        if let Some(handle) = primary.map(|context| context.handle)
            && driver().primary_context_is_active(device) != Ok(true)
        {
            self.forget_context(handle);
        }
    }

    pub fn forget_context(&mut self, handle: Handle) {
        let Some(id) = self.gpu.contexts.with_handle(handle).map(|context| context.id) else { return };
        if self.results.context() == handle {
            self.await_tail_writer();
            self.results().forget();
        }
        self.stop_hash_points();
        self.forget_lists_of(handle);
        self.inputs().release_held();
        self.inputs.exchanges.forget(id);
        self.arrays.forget_context(id);
        self.unmap_all_of(id);
        self.modules.forget_context(id, handle);
        self.gpu.streams.forget_context(id);
        self.timeline.forget_context(id);
        self.gpu.contexts.all.retain(|context| context.id != id);
    }
}
