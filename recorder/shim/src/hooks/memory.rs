use std::ffi::c_void;

use rewarp_driver::Status;

use rewarp_trace::Span;

use super::read;
use crate::call::{Call, with_recording};
use crate::recording::Recording;

fn allocated(recording: &mut Recording, span: Span) {
    recording.allocate(span);
    recording.export_plain(span);
}

pub fn cuMemAlloc_v2(call: Call, address: *mut u64, size: usize) -> Status {
    call.then(|recording| allocated(recording, Span::new(read(address), size as u64)))
}

pub fn cuMemAllocPitch_v2(
    call: Call,
    address: *mut u64,
    pitch: *mut usize,
    _: usize,
    height: usize,
    _: u32,
) -> Status {
    call.then(|recording| allocated(recording, Span::new(read(address), (read(pitch) * height) as u64)))
}

/// What a checkpoint or the tail has borrowed counts as free, since the program can have it.
pub fn cuMemGetInfo_v2(call: Call, free: *mut usize, _total: *mut usize) -> Status {
    let (status, borrowed) = crate::recording::hash_points::drain::with_borrowed(call.real);
    // SAFETY: see the parent module's header.
    if let Some(free) = unsafe { free.as_mut() }.filter(|_| status.is_ok()) {
        *free += borrowed as usize;
    }
    status
}

pub fn cuMemFree_v2(call: Call, address: u64) -> Status {
    let real = || super::managed::free(address).unwrap_or_else(call.real);
    let status = Call { real: &real, ..call }.after(|recording| recording.free(address));
    with_recording(Recording::after_free);
    status
}

pub fn cuMemAllocHost_v2(call: Call, address: *mut *mut c_void, size: usize) -> Status {
    call.then(|recording| recording.pin(Span::new(read(address) as u64, size as u64)))
}

pub fn cuMemHostAlloc(call: Call, address: *mut *mut c_void, size: usize, _flags: u32) -> Status {
    cuMemAllocHost_v2(call, address, size)
}

pub fn cuMemHostRegister_v2(call: Call, address: *mut c_void, size: usize, flags: u32) -> Status {
    const IO_MEMORY: u32 = 4;
    call.then(|recording| match flags & IO_MEMORY {
        0 => recording.pin(Span::new(address as u64, size as u64)),
        _ => recording.unsupported("cuMemHostRegister of another device's registers"),
    })
}

pub fn cuMemFreeHost(call: Call, address: *mut c_void) -> Status {
    let status = call.after(|recording| recording.free(address as u64));
    with_recording(Recording::after_free);
    status
}

pub use cuMemFreeHost as cuMemHostUnregister;
