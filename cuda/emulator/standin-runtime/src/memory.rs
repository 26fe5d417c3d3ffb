use std::ffi::c_void;

use rewarp_driver::Driver;
use rewarp_driver::abi::{Handle, LOCATION_DEVICE, MEMORY_TYPE_HOST, POINTER_MEMORY_TYPE, PoolProperties};

use crate::copy::{Extent, Pitched};
use crate::{Result, put};

const DEVICE_CPU: i32 = -1;

/// The part of `cudaPointerAttributes` that CUDA 12 and 13 share.
#[repr(C)]
pub struct PointerAttributes {
    kind: u32,
    device: i32,
    on_device: u64,
    on_host: u64,
}

forward! {
    cudaMallocHost(address: *mut *mut c_void, size: usize) = cuMemAllocHost_v2;
    cudaHostAlloc(address: *mut *mut c_void, size: usize, flags: u32) = cuMemHostAlloc;
    cudaFreeHost(address: *mut c_void) = cuMemFreeHost;
    cudaHostRegister(address: *mut c_void, size: usize, flags: u32) = cuMemHostRegister_v2;
    cudaHostUnregister(address: *mut c_void) = cuMemHostUnregister;
    cudaHostGetDevicePointer(address: *mut u64, host: *mut c_void, flags: u32) = cuMemHostGetDevicePointer_v2;
    cudaMemGetInfo(free: *mut usize, total: *mut usize) = cuMemGetInfo_v2;
    cudaMemRangeGetAttribute(value: *mut c_void, size: usize, attribute: i32, address: u64, len: usize) =
        cuMemRangeGetAttribute;
    cudaMemRangeGetAttributes(values: *const *mut c_void, sizes: *const usize, attributes: *const i32, count: usize,
        address: u64, len: usize) = cuMemRangeGetAttributes;
    cudaFree(address: u64) = cuMemFree_v2;
    cudaMallocAsync | cudaMallocAsync_ptsz(address: *mut u64, size: usize, stream: Handle) = cuMemAllocAsync;
    cudaMallocFromPoolAsync | cudaMallocFromPoolAsync_ptsz(address: *mut u64, size: usize, pool: Handle,
        stream: Handle) = cuMemAllocFromPoolAsync;
    cudaFreeAsync | cudaFreeAsync_ptsz(address: u64, stream: Handle) = cuMemFreeAsync;
    cudaDeviceGetDefaultMemPool(pool: *mut Handle, device: i32) = cuDeviceGetDefaultMemPool;
    cudaDeviceGetMemPool(pool: *mut Handle, device: i32) = cuDeviceGetMemPool;
    cudaMemPoolCreate(pool: *mut Handle, properties: *const PoolProperties) = cuMemPoolCreate;
    cudaMemPoolDestroy(pool: Handle) = cuMemPoolDestroy;
    cudaMemPoolTrimTo(pool: Handle, kept: usize) = cuMemPoolTrimTo;
    cudaMemPoolSetAttribute(pool: Handle, attribute: i32, value: *mut c_void) = cuMemPoolSetAttribute;
    cudaMemPoolGetAttribute(pool: Handle, attribute: i32, value: *mut c_void) = cuMemPoolGetAttribute;
}

fn allocate(driver: &Driver, address: *mut u64, size: usize) -> Result {
    if size == 0 { put(address, 0) } else { call!(driver.cuMemAlloc_v2(address, size)) }
}

fn allocate_rows(driver: &Driver, address: *mut u64, pitch: *mut usize, width: usize, rows: usize) -> Result {
    if width == 0 || rows == 0 {
        return put(address, 0).and(put(pitch, 0));
    }
    call!(driver.cuMemAllocPitch_v2(address, pitch, width, rows, 4))
}

runtime! {
    fn cudaMalloc(address: *mut u64, size: usize) |driver| {
        allocate(driver, address, size)
    }
    fn cudaMallocPitch(address: *mut u64, pitch: *mut usize, width: usize, height: usize) |driver| {
        allocate_rows(driver, address, pitch, width, height)
    }
    fn cudaMalloc3D(result: *mut Pitched, size: Extent) |driver| {
        let (mut start, mut pitch, rows) = (0, 0, size.height.saturating_mul(size.depth));
        allocate_rows(driver, &mut start, &mut pitch, size.width as usize, rows as usize)?;
        put(result, Pitched { start, pitch: pitch as u64, width: size.width, height: size.height })
    }
    fn cudaMallocManaged(address: *mut u64, size: usize, flags: u32) |driver| {
        if size == 0 { put(address, 0) } else { call!(driver.cuMemAllocManaged(address, size, flags)) }
    }
    fn cudaPointerGetAttributes(attributes: *mut PointerAttributes, address: u64) |driver| {
        const IS_MANAGED: i32 = 8;
        const DEVICE: i32 = 9;
        let ask = |attribute| {
            let mut value = 0u32;
            call!(driver.cuPointerGetAttribute((&raw mut value).cast(), attribute, address)).map(|()| value)
        };
        let device = ask(DEVICE).map_or(-2, u32::cast_signed);
        let (kind, on_device, on_host) = match (ask(POINTER_MEMORY_TYPE), ask(IS_MANAGED)) {
            (Err(_), _) => (0, 0, address),
            (_, Ok(1)) => (3, address, address),
            (Ok(kind), _) => (kind, address, if kind == MEMORY_TYPE_HOST { address } else { 0 }),
        };
        put(attributes, PointerAttributes { kind, device, on_device, on_host })
    }
    // `facade.c` gives the program the forms that its version of CUDA has.
    fn rewarpMemPrefetchAsync | rewarpMemPrefetchAsync_ptsz(address: u64, size: usize, location: u64, stream: Handle)
        |driver| {
        let (is_device, device) = (location as i32 == LOCATION_DEVICE, (location >> 32) as i32);
        call!(driver.cuMemPrefetchAsync(address, size, if is_device { device } else { DEVICE_CPU }, stream))
    }
    fn rewarpMemAdvise(address: u64, size: usize, advice: i32, location: u64) |driver| {
        let (is_device, device) = (location as i32 == LOCATION_DEVICE, (location >> 32) as i32);
        call!(driver.cuMemAdvise(address, size, advice, if is_device { device } else { DEVICE_CPU }))
    }
    // Managed memory is in one place, so the arguments are not read.
    fn cudaStreamAttachMemAsync | cudaStreamAttachMemAsync_ptsz() |_| { Ok(()) }
}
