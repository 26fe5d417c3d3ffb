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

    /// The current context stays as it is.
    pub fn create_context(&self, device: i32) -> Result<Handle> {
        get!(self.cuCtxCreate_v2(0, device)).and_then(|_: Handle| get!(self.cuCtxPopCurrent_v2()))
    }

    pub fn destroy_context(&self, context: Handle) -> Result<()> {
        call!(self.cuCtxDestroy_v2(context))
    }

    /// Runs `action` while the current context has this many more streams.
    pub fn with_idle_streams<T>(&self, count: u64, action: impl FnOnce() -> Result<T>) -> Result<T> {
        let streams = (0..count).map(|_| self.create_stream()).collect::<Result<Vec<_>>>()?;
        let result = action();
        streams.into_iter().try_for_each(|stream| call!(self.cuStreamDestroy_v2(stream))).and(result)
    }

    /// Whether only one process at a time can have a context on it.
    pub fn is_exclusive(&self, device: i32) -> bool {
        self.device_attribute(device, DEVICE_COMPUTE_MODE) == Ok(COMPUTE_MODE_EXCLUSIVE_PROCESS)
    }

    /// A device's free and total bytes. It takes a context to ask, which is ended again.
    pub fn memory_of(&self, device: i32) -> Result<(u64, u64)> {
        let (context, mut total): (Handle, _) = (get!(self.cuCtxCreate_v2(0, device))?, 0);
        let free: Result<usize> = get!(self.cuMemGetInfo_v2(&mut total));
        self.destroy_context(context).and(free).map(|free| (free as u64, total as u64))
    }
}
