//! The pager's ways to the device: one in each of the program's contexts, and one in a context of its own.
//!
//! A context's streams share a few hardware queues, and a call that waits may hold the context's lock. So a copy of the
//! pager's can be stuck behind the program's work, which is a deadlock if that work waits for the host. Nothing of the
//! program's holds up another context. That takes half a gigabyte and a tenth of a second, so it is made only once there
//! is such work.

use rewarp_driver::abi::Handle;
use rewarp_driver::paging::Channel;
use rewarp_driver::{CallError, Status};

use super::work::InFlight;
use super::{Pager, Result};
use crate::real::{driver, relaxed};
use crate::state::gpu::Context;

#[derive(Default)]
pub struct Channels {
    programs: Vec<Known>,
    own: Option<Own>,
    /// There was no room for it, or the program has needed the room.
    lacks_own: bool,
}

struct Known {
    context: Handle,
    device: i32,
    is_primary: bool,
    channel: Channel,
}

struct Own {
    context: Handle,
    channel: Channel,
}

impl Channels {
    /// Every device can reach all managed memory, so any context will do that `work` cannot hold up for ever.
    pub fn with_any<T>(
        &mut self,
        work: &InFlight,
        action: impl FnOnce(&mut Channel) -> Result<T>,
    ) -> Result<T> {
        let own =
            self.own.as_mut().filter(|_| work.may_wait_for_host()).map(|it| (it.context, &mut it.channel));
        let any = own.or(self.programs.first_mut().map(|it| (it.context, &mut it.channel)));
        let (context, channel) =
            any.ok_or(CallError { call: "cuCtxSetCurrent", status: Status::INVALID_CONTEXT })?;
        Context::run(context, || action(channel))
    }

    /// Before the driver gets work that may wait for the host.
    pub fn prepare_own(&mut self) {
        let Some(device) =
            self.programs.first().map(|it| it.device).filter(|_| self.own.is_none() && !self.lacks_own)
        else {
            return;
        };
        self.own = relaxed(|| driver().create_context(device)).ok().and_then(|context| {
            let channel = Context::run(context, || Channel::new(driver()));
            channel
                .inspect_err(|_| _ = driver().destroy_context(context))
                .ok()
                .map(|channel| Own { context, channel })
        });
        self.lacks_own = self.own.is_none();
    }

    /// With no work in flight. True if there was one.
    pub fn give_up_own(&mut self) -> bool {
        let Some(Own { context, channel }) = self.own.take() else { return false };
        Context::run(context, || drop(channel));
        self.lacks_own = true;
        relaxed(|| driver().destroy_context(context)).is_ok()
    }

    pub fn has_own(&self) -> bool {
        self.own.is_some()
    }

    pub fn has(&self, context: Handle) -> bool {
        self.programs.iter().any(|it| it.context == context)
    }

    pub fn is_empty(&self) -> bool {
        self.programs.is_empty()
    }

    pub fn devices(&self) -> Vec<i32> {
        let mut devices: Vec<_> = self.programs.iter().map(|it| it.device).collect();
        devices.sort_unstable();
        devices.dedup();
        devices
    }

    pub fn primary_context_of(&self, device: i32) -> Option<Handle> {
        self.programs.iter().find(|it| it.is_primary && it.device == device).map(|it| it.context)
    }

    pub fn forget(&mut self, context: Handle) {
        let devices = self.devices();
        self.programs.retain(|it| it.context != context);
        // New memory is mapped only for the devices that are left.
        if self.devices() != devices {
            self.give_up_own();
            self.lacks_own = false;
        }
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
            self.channels.programs.push(Known { context, device, is_primary, channel });
            if is_new {
                relaxed(|| self.admit(device))?;
            }
        }
        Ok(context)
    }
}
