use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use super::arguments::answer;
use super::memory::allocate;
use super::served;
use crate::call::{Call, Undecoded};
use crate::recording::with_recording;

pub unsafe fn cuMemAllocManaged(call: Undecoded, address: *mut u64, size: usize, _flags: u32) -> Status {
    allocate(call, address, size, |call| {
        match (!address.is_null() && size > 0).then(|| served::allocate(size)) {
            None => (call.real)(),
            Some(Err(status)) => status,
            Some(Ok(memory)) => {
                answer(address, memory.start);
                with_recording(|recording| recording.allocate_managed(memory));
                Status::SUCCESS
            }
        }
    })
}

/// Advice on where memory should be, which for served memory has nothing to do.
fn hint(call: Call, address: u64) -> Status {
    if served::holds(address) { Status::SUCCESS } else { (call.real)() }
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
