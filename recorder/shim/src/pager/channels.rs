//! The pager's way to the device, in each context that has managed memory or may use it.

use rewarp_driver::abi::Handle;
use rewarp_driver::paging::Channel;
use rewarp_driver::{CallError, Status};

use super::{Pager, Result};
use crate::real::{driver, relaxed};
use crate::state::gpu::Context;

#[derive(Default)]
pub struct Channels(Vec<Known>);

struct Known {
    context: Handle,
    device: i32,
    is_primary: bool,
    channel: Channel,
}

impl Channels {
    /// Every device can reach all managed memory, so any context will do.
    pub fn with_any<T>(&mut self, action: impl FnOnce(&mut Channel) -> Result<T>) -> Result<T> {
        let none = CallError { call: "cuCtxSetCurrent", status: Status::INVALID_CONTEXT };
        let Known { context, channel, .. } = self.0.first_mut().ok_or(none)?;
        Context::run(*context, || action(channel))
    }

    pub fn has(&self, context: Handle) -> bool {
        self.0.iter().any(|it| it.context == context)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn devices(&self) -> Vec<i32> {
        let mut devices: Vec<_> = self.0.iter().map(|it| it.device).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    pub fn primary_context_of(&self, device: i32) -> Option<Handle> {
        self.0.iter().find(|it| it.is_primary && it.device == device).map(|it| it.context)
    }

    pub fn forget(&mut self, context: Handle) {
        self.0.retain(|it| it.context != context);
    }
}

impl Pager {
    /// Gives the calling thread's context, which from now on can use managed memory.
    pub(super) fn enter_context(&mut self) -> Result<Handle> {
        let context = driver().current_context()?;
        if !self.channels.has(context) {
            let device = driver().current_device()?;
            let is_primary = driver().is_primary_context(context, device)?;
            let is_new = !self.channels.devices().contains(&device);
            let channel = relaxed(|| Channel::new(driver()))?;
            self.channels.0.push(Known { context, device, is_primary, channel });
            if is_new {
                relaxed(|| self.admit(device))?;
            }
        }
        Ok(context)
    }
}
