use std::ffi::c_void;
use std::os::fd::IntoRawFd;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, PoolProperties};

use super::{check_device, get, lacking, put};
use crate::context::of_stream;
use crate::pool::{self, POOLS, Pool};
use crate::sharing::SharedPages;
use crate::work::{GraphMemory, Work};
use crate::{Result, capture, lock};

const RELEASE_THRESHOLD: i32 = 4;

pub fn cuDeviceGetDefaultMemPool(result: *mut Handle, device: i32) -> Result {
    check_device(device).and_then(|()| put(result, pool::default_of(device)))
}

pub use cuDeviceGetDefaultMemPool as cuDeviceGetMemPool;

pub fn cuMemPoolCreate(result: *mut Handle, properties: *const PoolProperties) -> Result {
    check_device(get(properties)?.front.location).and_then(|()| put(result, POOLS.add(Pool::default())))
}

pub fn cuMemPoolDestroy(handle: Handle) -> Result {
    POOLS.remove(handle).map(|_| pool::trim(handle, 0))
}

pub fn cuMemPoolTrimTo(handle: Handle, kept: usize) -> Result {
    POOLS.get(handle).map(|_| pool::trim(handle, kept as u64))
}

pub fn cuMemPoolSetAttribute(handle: Handle, attribute: i32, value: *mut c_void) -> Result {
    match (POOLS.get(handle)?, attribute) {
        (pool, RELEASE_THRESHOLD) => get(value.cast()).map(|&bytes| *lock(&pool.threshold) = bytes),
        _ => lacking(&format!("pool attribute {attribute}")),
    }
}

pub fn cuMemPoolGetAttribute(handle: Handle, attribute: i32, value: *mut c_void) -> Result {
    match (POOLS.get(handle)?, attribute) {
        (pool, RELEASE_THRESHOLD) => put(value.cast(), *lock(&pool.threshold)),
        _ => lacking(&format!("pool attribute {attribute}")),
    }
}

pub fn cuMemAllocAsync(address: *mut u64, size: usize, stream: Handle) -> Result {
    cuMemAllocFromPoolAsync(address, size, pool::default_of(of_stream(stream)?.device), stream)
}

pub fn cuMemAllocFromPoolAsync(address: *mut u64, size: usize, handle: Handle, stream: Handle) -> Result {
    let context = of_stream(stream)?;
    POOLS.get(handle).map_err(|_| Status::INVALID_VALUE).and_then(|_| put(address, 0))?;
    if size == 0 {
        return Ok(());
    }
    let captured = capture::add(&context.stream(stream)?, || {
        let memory = GraphMemory::new(size as u64)?;
        put(address, memory.0.start).map(|()| Work::Allocate(memory))
    });
    captured.unwrap_or_else(|| put(address, pool::allocate(&context, handle, stream, size as u64)?))
}

pub fn cuMemFreeAsync(address: u64, stream: Handle) -> Result {
    if address == 0 { Ok(()) } else { Work::Free(address).submit(stream) }
}

/// The handles of its pointers say all, so the file is empty.
pub fn cuMemPoolExportToShareableHandle(
    handle: *mut c_void,
    pool: Handle,
    _kind: i32,
    _flags: u64,
) -> Result {
    POOLS.get(pool).and_then(|_| put(handle.cast(), SharedPages::new(1)?.file.into_raw_fd()))
}

pub fn cuMemPoolImportFromShareableHandle(
    pool: *mut Handle,
    _: *mut c_void,
    _kind: i32,
    _flags: u64,
) -> Result {
    put(pool, POOLS.add(Pool::default()))
}

pub use super::cuIpcGetMemHandle as cuMemPoolExportPointer;
