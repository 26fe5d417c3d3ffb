use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::{Mutex, MutexGuard};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use super::{check_device, offer, put};
use crate::context::{CONTEXTS, CURRENT, Context, current, initialized};
use crate::settings::{DEVICES, MAX_DEVICES};
use crate::{Result, handles, limits, lock, require};

/// It stays the same across resets.
fn primary(device: i32) -> Handle {
    Handle(0x100 + 0x10 * device as usize)
}

fn device_of_primary(context: Handle) -> Option<i32> {
    (0..DEVICES.unwrap_or(0)).find(|&device| primary(device) == context)
}

struct Primary {
    retains: u32,
    flags: u32,
}

fn state(device: i32) -> Result<MutexGuard<'static, Primary>> {
    static STATES: [Mutex<Primary>; MAX_DEVICES] =
        [const { Mutex::new(Primary { retains: 0, flags: 0 }) }; MAX_DEVICES];
    check_device(device).map(|()| lock(&STATES[device as usize]))
}

thread_local! {
    /// The contexts under the current one. It has no destructor, so that exit handlers can use it.
    static STACK: ManuallyDrop<RefCell<Vec<Handle>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn device_of(context: Handle) -> Result<i32> {
    let device = device_of_primary(context).or_else(|| CONTEXTS.get(context).ok().map(|it| it.device));
    initialized().and(device.ok_or(Status::INVALID_CONTEXT))
}

fn check_context(context: Handle) -> Result {
    device_of(context).map(drop)
}

pub fn cuDevicePrimaryCtxRetain(context: *mut Handle, device: i32) -> Result {
    let mut state = state(device)?;
    put(context, primary(device))?;
    if CONTEXTS.get(primary(device)).is_err() {
        Context::create(primary(device), device)?;
    }
    state.retains += 1;
    Ok(())
}

pub fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Result {
    let mut state = state(device)?;
    state.retains = state.retains.checked_sub(1).ok_or(Status::INVALID_CONTEXT)?;
    if state.retains == 0 { cuDevicePrimaryCtxReset_v2(device) } else { Ok(()) }
}

pub fn cuDevicePrimaryCtxReset_v2(device: i32) -> Result {
    // Resetting a context that is not active is no error.
    check_device(device).and_then(|()| Context::destroy(primary(device)).or(Ok(())))
}

pub use cuDevicePrimaryCtxRelease_v2 as cuDevicePrimaryCtxRelease;
pub use cuDevicePrimaryCtxReset_v2 as cuDevicePrimaryCtxReset;

pub fn cuDevicePrimaryCtxGetState(device: i32, flags: *mut u32, active: *mut i32) -> Result {
    put(flags, state(device)?.flags).and(put(active, CONTEXTS.get(primary(device)).is_ok().into()))
}

pub fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) -> Result {
    state(device).map(|mut state| state.flags = flags)
}

pub fn cuCtxCreate_v2(context: *mut Handle, _flags: u32, device: i32) -> Result {
    let handle = handles::fresh();
    check_device(device).and_then(|()| put(context, handle))?;
    Context::create(handle, device)?;
    cuCtxPushCurrent_v2(handle)
}

pub fn cuCtxDestroy_v2(context: Handle) -> Result {
    require(device_of_primary(context).is_none(), Status::INVALID_CONTEXT)
        .and_then(|()| Context::destroy(context))?;
    if CURRENT.get() == context { cuCtxPopCurrent_v2(std::ptr::null_mut()) } else { Ok(()) }
}

pub fn cuCtxPushCurrent_v2(context: Handle) -> Result {
    check_context(context).map(|()| STACK.with(|stack| stack.borrow_mut().push(CURRENT.replace(context))))
}

pub fn cuCtxPopCurrent_v2(context: *mut Handle) -> Result {
    require(CURRENT.get() != Handle::NULL, Status::INVALID_CONTEXT)?;
    offer(context, CURRENT.replace(STACK.with(|stack| stack.borrow_mut().pop()).unwrap_or_default()));
    Ok(())
}

pub fn cuCtxGetCurrent(context: *mut Handle) -> Result {
    initialized().and_then(|()| put(context, CURRENT.get()))
}

pub fn cuCtxSetCurrent(context: Handle) -> Result {
    match context {
        Handle::NULL => cuCtxPopCurrent_v2(std::ptr::null_mut()).or(initialized()),
        _ => check_context(context).map(|()| CURRENT.set(context)),
    }
}

fn or_current(context: Handle) -> Handle {
    if context == Handle::NULL { CURRENT.get() } else { context }
}

pub fn cuCtxGetDevice_v2(device: *mut i32, context: Handle) -> Result {
    put(device, device_of(or_current(context))?)
}

pub fn cuCtxGetApiVersion(context: Handle, version: *mut u32) -> Result {
    check_context(or_current(context)).and_then(|()| put(version, 3020))
}

pub fn cuCtxSynchronize() -> Result {
    current()?.synchronize()
}

pub fn cuCtxSynchronize_v2(context: Handle) -> Result {
    CONTEXTS.get(or_current(context)).map_err(|_| Status::INVALID_CONTEXT)?.synchronize()
}

pub fn cuCtxSetLimit(limit: i32, value: usize) -> Result {
    let context = current()?;
    require(limit as usize != limits::HEAP_LIMIT || lock(&context.heap).is_none(), Status::INVALID_VALUE)?;
    *lock(&context.limits).get_mut(limit as usize).ok_or(Status::INVALID_VALUE)? = value as u64;
    Ok(())
}

pub fn cuCtxGetLimit(value: *mut usize, limit: i32) -> Result {
    put(value.cast(), *lock(&current()?.limits).get(limit as usize).ok_or(Status::INVALID_VALUE)?)
}

pub fn cuCtxSetCacheConfig(_config: i32) -> Result {
    current().map(drop)
}
