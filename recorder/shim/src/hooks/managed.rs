use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, MEMORY_TYPE_DEVICE, POINTER_MEMORY_TYPE};
use rewarp_trace::Span;

use super::advice::Location;
use super::arguments::{answer, slice};
use super::memory::allocate;
use super::served;
use crate::call::{Call, Undecoded, Unlogged};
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
    call: Unlogged,
    value: *mut c_void,
    attribute: i32,
    address: u64,
) -> Status {
    cuPointerGetAttributes(call, 1, &attribute, &value, address)
}

/// The driver takes served memory for the host's, so some of its answers are put right.
pub unsafe fn cuPointerGetAttributes(
    Unlogged(call): Unlogged,
    count: u32,
    attributes: *const i32,
    values: *const *mut c_void,
    address: u64,
) -> Status {
    const IS_MANAGED: i32 = 8;
    const RANGE_SIZE: i32 = 12;
    let status = (call.real)();
    if let Some(allocation) = served::allocation_at(address).filter(|_| status.is_ok()) {
        for (&attribute, &value) in
            slice(attributes, count as usize).iter().zip(slice(values, count as usize))
        {
            match attribute {
                POINTER_MEMORY_TYPE => answer(value.cast(), MEMORY_TYPE_DEVICE),
                // The driver has stored a zero, of whatever width it uses.
                IS_MANAGED => answer(value.cast(), true),
                RANGE_SIZE => answer(value.cast(), allocation.len),
                _ => {}
            }
        }
    }
    status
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
