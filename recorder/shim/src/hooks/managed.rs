//! Managed allocations are served from pinned host memory. Both sides reach it at one address, and the
//! host's stores can be found by hashing it. Nothing is protected, so system calls can write to it, and
//! the program's signal handlers are left alone.

use std::collections::BTreeMap;
use std::ffi::c_void;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::Span;

use crate::call::Call;
use crate::interpose::driver;

/// Portable, and mapped for the device.
const FLAGS: u32 = 3;

/// By start. It is apart from the recording, which may stop before the program frees them.
fn served() -> MutexGuard<'static, BTreeMap<u64, Span>> {
    static SERVED: Mutex<BTreeMap<u64, Span>> = Mutex::new(BTreeMap::new());
    SERVED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn cuMemAllocManaged(call: Call, address: *mut u64, size: usize, _flags: u32) -> Status {
    if address.is_null() || size == 0 {
        return (call.real)();
    }
    let allocate = || {
        // SAFETY: `address` is the program's place for the result, and on success has `size` bytes behind it.
        unsafe {
            let status = driver().cuMemHostAlloc(address.cast(), size, FLAGS);
            if status.is_ok() {
                (*address as *mut u8).write_bytes(0, size);
                served().insert(*address, Span::new(*address, size as u64));
            }
            status
        }
    };
    Call { real: &allocate, ..call }
        .then(|recording| recording.allocate_managed(Span::new(super::read(address), size as u64)))
}

/// `None` if the address is not that of a served allocation. One whose context is gone has been freed with
/// it, and its address may have been given out again.
pub(super) fn free(address: u64) -> Option<Status> {
    served().remove(&address)?;
    // SAFETY: the driver checks that this is pinned memory of its own.
    Some(unsafe { driver().cuMemFreeHost(address as *mut c_void) })
        .filter(|&status| status != Status::INVALID_VALUE)
}

/// Advice on where memory should be, which for served memory has nothing to do.
fn hint(call: Call, address: u64) -> Status {
    let is_served = served().range(..=address).next_back().is_some_and(|(_, span)| span.contains(address));
    if is_served { Status::SUCCESS } else { (call.real)() }
}

pub fn cuMemAdvise(call: Call, address: u64, _size: usize, _advice: i32, _device: i32) -> Status {
    hint(call, address)
}

pub fn cuMemAdvise_v2(call: Call, address: u64, _size: usize, _advice: i32, _location: u64) -> Status {
    hint(call, address)
}

pub fn cuMemPrefetchAsync(call: Call, address: u64, _size: usize, _device: i32, _: Handle) -> Status {
    hint(call, address)
}

pub fn cuMemPrefetchAsync_v2(
    call: Call,
    address: u64,
    _size: usize,
    _location: u64,
    _: u32,
    _: Handle,
) -> Status {
    hint(call, address)
}

pub fn cuStreamAttachMemAsync(call: Call, _: Handle, address: u64, _size: usize, _flags: u32) -> Status {
    hint(call, address)
}
