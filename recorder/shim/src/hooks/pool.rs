//! Stream-ordered allocation. The program gets pools that can be exported, so that their memory can be read after a fault.

use rewarp_driver::Status;
use rewarp_driver::abi::{HANDLE_FILE_DESCRIPTOR, Handle, LOCATION_DEVICE, MemProperties, PoolProperties};
use rewarp_trace::Span;

use super::arguments::{answer, read, slice};
use super::memory::allocate;
use crate::api_log::Operation;
use crate::call::{Call, Undecoded};
use crate::real::driver;
use crate::recording::with_recording;
use crate::state::drain::with_room;

unsafe fn from_pool(
    call: Call,
    address: *mut u64,
    size: usize,
    asked: Option<Handle>,
    stream: Handle,
) -> Status {
    let handle = call.stream(stream);
    let pool =
        with_recording(|recording| recording.exports.pool_for(asked, handle, &recording.gpu)).flatten();
    let real = || match pool {
        Some(pool) => with_room(&|| driver().cuMemAllocFromPoolAsync(address, size, pool, handle)),
        None => (call.real)(),
    };
    Call { real: &real, ..call }.enqueue(stream, |recording, _| {
        let span = Span::new(read(address), size as u64);
        recording.allocate_in_stream(span, handle);
        pool.into_iter().for_each(|pool| recording.exports.add_pooled(span, pool));
    })
}

pub unsafe fn cuMemAllocAsync(call: Undecoded, address: *mut u64, size: usize, stream: Handle) -> Status {
    allocate(call, address, size, |call| from_pool(call, address, size, None, stream))
}

pub unsafe fn cuMemAllocFromPoolAsync(
    call: Undecoded,
    address: *mut u64,
    size: usize,
    pool: Handle,
    stream: Handle,
) -> Status {
    allocate(call, address, size, |call| from_pool(call, address, size, Some(pool), stream))
}

pub fn cuMemFreeAsync(call: Undecoded, address: u64, stream: Handle) -> Status {
    call.serve(Operation::Free { address, size: 1, stays: false }, |call| {
        call.enqueue(stream, |recording, stream| {
            recording.shield_allocation(address, Some(stream));
            recording.note_queued_free(address, stream);
            recording.free_in_stream(address);
        })
    })
}

pub unsafe fn cuDeviceGetMemPool(call: Call, pool: *mut Handle, device: i32) -> Status {
    call.then(|recording| answer(pool, recording.exports.substitute_pool(read(pool), device)))
}

pub use cuDeviceGetMemPool as cuDeviceGetDefaultMemPool;

pub unsafe fn cuMemGetMemPool(
    call: Call,
    pool: *mut Handle,
    location: *const [i32; 2],
    _kind: i32,
) -> Status {
    match slice(location, 1) {
        &[[LOCATION_DEVICE, device]] => cuDeviceGetMemPool(call, pool, device),
        _ => (call.real)(),
    }
}

pub use cuMemGetMemPool as cuMemGetDefaultMemPool;

pub unsafe fn cuMemPoolCreate(call: Call, pool: *mut Handle, properties: *const PoolProperties) -> Status {
    let [mut properties] = *slice(properties, 1) else { return (call.real)() };
    let is_made = may_make_exportable(&properties.front) && {
        properties.front.handle_kinds = HANDLE_FILE_DESCRIPTOR;
        driver().cuMemPoolCreate(pool, &properties).is_ok()
    };
    let real = || if is_made { Status::SUCCESS } else { (call.real)() };
    Call { real: &real, ..call }.then(|recording| {
        recording.exports.note_pool(read(pool), is_made.then_some(properties.front.location))
    })
}

/// A second process can then read the memory after a fault.
pub fn may_make_exportable(properties: &MemProperties) -> bool {
    (properties.handle_kinds, properties.location_kind) == (0, LOCATION_DEVICE)
        && with_recording(|recording| recording.exports.is_on) == Some(true)
}
