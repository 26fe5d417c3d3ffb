use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, MEMORY_TYPE_DEVICE, POINTER_MEMORY_TYPE};
use rewarp_trace::Span;

use super::advice::Location;
use super::arguments::{answer, slice, stored};
use super::served;
use crate::api_log::Operation;
use crate::call::{Call, Undecoded, Unlogged};
use crate::real::driver;

pub unsafe fn cuMemAllocManaged(call: Undecoded, address: *mut u64, size: usize, flags: u32) -> Status {
    const ATTACH_GLOBAL_OR_HOST: [u32; 2] = [1, 2];
    let read = &|| [stored(address), size as u64];
    call.serve(Operation::Allocate { size: Some(size as u64), read }, |_| {
        if address.is_null() || size == 0 || !ATTACH_GLOBAL_OR_HOST.contains(&flags) {
            return Status::INVALID_VALUE;
        }
        let made = served::allocate(size as u64, None).inspect(|span| answer(address, span.start));
        made.map_or_else(|error| error.status, |_| Status::SUCCESS)
    })
}

fn advise(call: Call, address: u64, size: usize, advice: i32, location: Location) -> Status {
    served::with_advice(Span::new(address, size as u64), |it, pages| it.advise(pages, advice, location))
        .unwrap_or_else(call.real)
}

pub fn cuMemAdvise(call: Call, address: u64, size: usize, advice: i32, device: i32) -> Status {
    advise(call, address, size, advice, Location::of_device(device))
}

pub fn cuMemAdvise_v2(call: Call, address: u64, size: usize, advice: i32, location: u64) -> Status {
    advise(call, address, size, advice, Location::unpacked(location))
}

fn prefetch(call: Call, address: u64, size: usize, location: Location) -> Status {
    let note = |advice: &mut super::advice::Advice, pages| {
        advice.prefetch(pages, location);
        Some(())
    };
    served::with_advice(Span::new(address, size as u64), note).unwrap_or_else(call.real)
}

pub fn cuMemPrefetchAsync(call: Call, address: u64, size: usize, device: i32, _: Handle) -> Status {
    prefetch(call, address, size, Location::of_device(device))
}

pub fn cuMemPrefetchAsync_v2(
    call: Call,
    address: u64,
    size: usize,
    location: u64,
    _: u32,
    _: Handle,
) -> Status {
    prefetch(call, address, size, Location::unpacked(location))
}

pub fn cuStreamAttachMemAsync(call: Call, _: Handle, address: u64, _size: usize, _flags: u32) -> Status {
    served::allocation_at(address).map_or_else(call.real, |_| Status::SUCCESS)
}

pub unsafe fn cuPointerGetAttribute(
    Unlogged(call): Unlogged,
    value: *mut c_void,
    attribute: i32,
    address: u64,
) -> Status {
    let found = served::allocation_at(address).filter(|_| !value.is_null());
    let is_answered = found.is_some_and(|allocation| answer_attribute(value, attribute, address, allocation));
    if is_answered { Status::SUCCESS } else { (call.real)() }
}

pub unsafe fn cuPointerGetAttributes(
    Unlogged(call): Unlogged,
    count: u32,
    attributes: *const i32,
    values: *const *mut c_void,
    address: u64,
) -> Status {
    let status = (call.real)();
    if let Some(allocation) = served::allocation_at(address).filter(|_| status.is_ok()) {
        for (&attribute, &value) in
            slice(attributes, count as usize).iter().zip(slice(values, count as usize))
        {
            answer_attribute(value, attribute, address, allocation);
        }
    }
    status
}

/// The driver takes served memory for a mapping of device memory. False if its answer is right all the same.
unsafe fn answer_attribute(
    value: *mut c_void,
    attribute: i32,
    address: u64,
    (allocation, context): (Span, Option<Handle>),
) -> bool {
    const CONTEXT: i32 = 1;
    const HOST_POINTER: i32 = 4;
    const IS_MANAGED: i32 = 8;
    const RANGE_START: i32 = 11;
    const RANGE_SIZE: i32 = 12;
    const ALLOWED_HANDLE_TYPES: i32 = 14;
    match attribute {
        CONTEXT => {
            answer(value.cast(), context.or_else(|| driver().current_context().ok()).unwrap_or_default())
        }
        POINTER_MEMORY_TYPE => answer(value.cast(), MEMORY_TYPE_DEVICE),
        HOST_POINTER => answer(value.cast(), address),
        IS_MANAGED => answer(value.cast(), 1u32),
        RANGE_START => answer(value.cast(), allocation.start),
        RANGE_SIZE => answer(value.cast(), allocation.len),
        ALLOWED_HANDLE_TYPES => answer(value.cast(), 0u32),
        _ => return false,
    }
    true
}

pub unsafe fn cuMemGetAddressRange_v2(
    Unlogged(call): Unlogged,
    start: *mut u64,
    size: *mut usize,
    address: u64,
) -> Status {
    let Some((allocation, _)) = served::allocation_at(address) else { return (call.real)() };
    answer(start, allocation.start);
    answer(size, allocation.len as usize);
    Status::SUCCESS
}

pub unsafe fn cuMemRangeGetAttribute(
    call: Unlogged,
    value: *mut c_void,
    size: usize,
    attribute: i32,
    address: u64,
    len: usize,
) -> Status {
    cuMemRangeGetAttributes(call, &value, &size, &attribute, 1, address, len)
}

pub unsafe fn cuMemRangeGetAttributes(
    Unlogged(call): Unlogged,
    values: *const *mut c_void,
    sizes: *const usize,
    attributes: *const i32,
    count: usize,
    address: u64,
    len: usize,
) -> Status {
    let answered = served::with_advice(Span::new(address, len as u64), |advice, pages| {
        let mut wanted = slice(values, count).iter().zip(slice(sizes, count)).zip(slice(attributes, count));
        wanted.try_for_each(|((&value, &size), &attribute)| {
            let is_valid = !value.is_null() && size.is_multiple_of(4);
            let words = advice.attribute(pages, attribute, size / 4).filter(|_| is_valid)?;
            (0..).zip(words).for_each(|(index, word)| answer(value.cast::<i32>().add(index), word));
            Some(())
        })
    });
    answered.unwrap_or_else(call.real)
}
