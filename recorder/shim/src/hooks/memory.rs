use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_trace::Span;

use super::arguments::{answer, read, stored};
use crate::api_log::{Operation, Subject};
use crate::call::{Call, Undecoded};
use crate::host::memory::Rows;
use crate::recording::{Recording, managed, with_recording};
use crate::state::drain;

/// For a call that stores the start of `size` new bytes at `address`.
pub(super) unsafe fn allocate(
    call: Undecoded,
    address: *mut u64,
    size: usize,
    make: impl Fn(Call) -> Status,
) -> Status {
    let (size, make) = (size as u64, &make);
    let operation = Operation::Allocate { size: Some(size), read: &|| [stored(address), size] };
    call.serve(operation, |call| managed::with_room(size, || make(call)))
}

/// For a call that gives the device memory at an address of the program's choice.
pub(super) fn adopt(call: Undecoded, span: Span, record: impl Fn(&mut Recording)) -> Status {
    let operation = Operation::Allocate { size: Some(span.len), read: &|| [span.start, span.len] };
    call.serve(operation, |call| call.then(&record))
}

/// For a call that makes a handle which kernels are given.
pub(super) unsafe fn create_handle(
    call: Undecoded,
    handle: *mut u64,
    record: impl Fn(&mut Recording, u64),
) -> Status {
    let operation = Operation::Allocate { size: None, read: &|| [stored(handle), 0] };
    call.serve(operation, |call| call.locked(|recording| record(recording, read(handle))))
}

pub unsafe fn cuMemAlloc_v2(call: Undecoded, address: *mut u64, size: usize) -> Status {
    allocate(call, address, size, |call| {
        call.then(|it| it.allocate_plain(Span::new(read(address), size as u64)))
    })
}

pub unsafe fn cuMemAllocPitch_v2(
    call: Undecoded,
    address: *mut u64,
    pitch: *mut usize,
    width: usize,
    height: usize,
    _: u32,
) -> Status {
    let read = &|| [stored(address), (stored(pitch) * height) as u64];
    let size = width.saturating_mul(height) as u64;
    call.serve(Operation::Allocate { size: Some(size), read }, |call| {
        managed::with_room(size, || call.then(|it| it.allocate_plain(Span::new(read()[0], read()[1]))))
    })
}

/// What a checkpoint or the tail has borrowed counts as free, since the program can have it.
pub unsafe fn cuMemGetInfo_v2(call: Undecoded, free: *mut usize, total: *mut usize) -> Status {
    let read = &|| [free, total].map(|it| stored(it) as u64);
    let store =
        &|sizes: [u64; 2]| [free, total].into_iter().zip(sizes).for_each(|(to, it)| answer(to, it as usize));
    call.serve(Operation::Question { subject: Subject::FreeMemory, read, store }, |call| {
        let (status, borrowed) = drain::with_borrowed(call.real);
        if status.is_ok() {
            answer(free, stored(free) + borrowed as usize);
        }
        status
    })
}

/// `instead` frees the memory, and records that, if the driver's function cannot.
fn free(call: Undecoded, address: u64, stays: bool, instead: fn(u64) -> Option<Status>) -> Status {
    call.serve(Operation::Free { address, size: 1, stays }, |call| {
        let status = instead(address).unwrap_or_else(|| call.after(|recording| recording.free(address)));
        with_recording(Recording::after_free);
        status
    })
}

pub fn cuMemFree_v2(call: Undecoded, address: u64) -> Status {
    free(call, address, false, super::served::free)
}

pub unsafe fn cuMemAllocHost_v2(call: Undecoded, address: *mut *mut c_void, size: usize) -> Status {
    let pinned = || Rows::new(Span::new(read(address) as u64, size as u64));
    allocate(call, address.cast(), size, |call| call.then(|recording| recording.pin(pinned())))
}

pub unsafe fn cuMemHostAlloc(call: Undecoded, address: *mut *mut c_void, size: usize, _flags: u32) -> Status {
    cuMemAllocHost_v2(call, address, size)
}

pub unsafe fn cuMemHostRegister_v2(call: Undecoded, address: *mut c_void, size: usize, flags: u32) -> Status {
    const IO_MEMORY: u32 = 4;
    let span = Span::new(address as u64, size as u64);
    adopt(call, span, |recording| match flags & IO_MEMORY {
        0 => recording.pin(Rows::new(span)),
        _ => recording.log.unsupported("cuMemHostRegister of another device's registers"),
    })
}

pub fn cuMemFreeHost(call: Undecoded, address: *mut c_void) -> Status {
    free(call, address as u64, false, |_| None)
}

pub fn cuMemHostUnregister(call: Undecoded, address: *mut c_void) -> Status {
    free(call, address as u64, true, |_| None)
}
