//! Contexts that rewarp makes and ends for itself. Every pointer is to a local.
#![allow(unsafe_code)]

use crate::abi::{COMPUTE_MODE_EXCLUSIVE_PROCESS, DEVICE_COMPUTE_MODE, Handle};
use crate::calls::{call, get};
use crate::{CallError, Driver};

type Result<T> = std::result::Result<T, CallError>;

impl Driver {
    /// Makes the device's primary context the current one.
    pub fn enter_primary_context(&self, device: i32) -> Result<()> {
        self.set_current_context(self.retain_primary_context(device)?)
    }

    /// Ends the primary context, and with it all that it holds.
    pub fn reset_primary_context(&self, device: i32) -> Result<()> {
        call!(self.cuDevicePrimaryCtxReset_v2(device))
    }

    /// It becomes the current one.
    pub fn create_context(&self, device: i32) -> Result<Handle> {
        get!(self.cuCtxCreate_v2(0, device))
    }

    pub fn destroy_context(&self, context: Handle) -> Result<()> {
        call!(self.cuCtxDestroy_v2(context))
    }

    /// Whether only one process at a time can have a context on it.
    pub fn is_exclusive(&self, device: i32) -> bool {
        self.device_attribute(device, DEVICE_COMPUTE_MODE) == Ok(COMPUTE_MODE_EXCLUSIVE_PROCESS)
    }

    /// A device's free and total bytes. It takes a context to ask, which is ended again.
    pub fn memory_of(&self, device: i32) -> Result<(u64, u64)> {
        let (context, mut total) = (self.create_context(device)?, 0);
        let free: Result<usize> = get!(self.cuMemGetInfo_v2(&mut total));
        self.destroy_context(context).and(free).map(|free| (free as u64, total as u64))
    }
}
