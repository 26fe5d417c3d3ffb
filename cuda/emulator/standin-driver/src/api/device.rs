use std::ffi::c_char;

use rewarp_driver::Status;
use rewarp_driver::abi::{COMPUTE_MODE_EXCLUSIVE_PROCESS, DEVICE_COMPUTE_MODE};
use rewarp_emulator::exclusive;

use super::{offer, put};
use crate::context::{PROCESS, initialized};
use crate::settings::{DEVICES, DRIVER_VERSION, MEMORY_BYTES};
use crate::{Result, limits, require};

pub(super) fn check_device(device: i32) -> Result {
    initialized().and(require((0..(*DEVICES)?).contains(&device), Status::INVALID_DEVICE))
}

pub fn cuInit(flags: u32) -> Result {
    require(flags == 0, Status::INVALID_VALUE)?;
    DEVICES.and(*DRIVER_VERSION).and(*MEMORY_BYTES)?;
    PROCESS.get_or_init(std::process::id);
    initialized()
}

pub fn cuDriverGetVersion(version: *mut i32) -> Result {
    put(version, (*DRIVER_VERSION)?)
}

pub fn cuDeviceGetCount(count: *mut i32) -> Result {
    initialized().and_then(|()| put(count, (*DEVICES)?))
}

pub fn cuDeviceGet(device: *mut i32, ordinal: i32) -> Result {
    check_device(ordinal).and_then(|()| put(device, ordinal))
}

pub fn cuDeviceGetName(name: *mut c_char, capacity: i32, device: i32) -> Result {
    check_device(device).and(require(capacity > 0 && !name.is_null(), Status::INVALID_VALUE))?;
    let bytes = limits::NAME.bytes().take(capacity as usize - 1).chain([0]);
    bytes.enumerate().for_each(|(index, byte)| offer(name.wrapping_add(index).cast(), byte));
    Ok(())
}

pub fn cuDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) -> Result {
    check_device(device).and(require(attribute > 0, Status::INVALID_VALUE))?;
    match attribute {
        DEVICE_COMPUTE_MODE if exclusive::folder().is_some() => {
            put(value.cast(), COMPUTE_MODE_EXCLUSIVE_PROCESS)
        }
        _ => put(value.cast(), limits::attribute(attribute)),
    }
}

pub fn cuDeviceTotalMem_v2(bytes: *mut usize, device: i32) -> Result {
    check_device(device).and_then(|()| put(bytes.cast(), (*MEMORY_BYTES)?))
}

pub fn cuDeviceGetUuid(uuid: *mut [u8; 16], device: i32) -> Result {
    let mut name = *b"rewarp emulator\0";
    name[15] = device as u8;
    check_device(device).and_then(|()| put(uuid, name))
}

pub use cuDeviceGetUuid as cuDeviceGetUuid_v2;

pub fn cuDeviceComputeCapability(major: *mut i32, minor: *mut i32, device: i32) -> Result {
    check_device(device)?;
    put(major.cast(), limits::SM / 10).and(put(minor.cast(), limits::SM % 10))
}
