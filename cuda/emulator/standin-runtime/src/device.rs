use std::ffi::{c_char, c_void};

use rewarp_driver::Status;

use crate::state::{LAST_ERROR, device, primary_context, symbol, use_primary_context};
use crate::{Result, checked, put};

forward! {
    cudaDriverGetVersion(version: *mut i32) = cuDriverGetVersion;
    cudaGetDeviceCount(count: *mut i32) = cuDeviceGetCount;
    cudaGetDevice(device: *mut i32) = cuCtxGetDevice;
    cudaDeviceGetAttribute(value: *mut i32, attribute: i32, device: i32) = cuDeviceGetAttribute;
    cudaDeviceGetLimit(value: *mut usize, limit: i32) = cuCtxGetLimit;
    cudaDeviceSetLimit(limit: i32, value: usize) = cuCtxSetLimit;
    cudaDeviceSetCacheConfig(config: i32) = cuCtxSetCacheConfig;
    cudaDeviceSynchronize() = cuCtxSynchronize;
    cudaThreadSynchronize() = cuCtxSynchronize;
}

fn entry_point(name: *const c_char, function: Pointer, version: i32, flags: u64, found: *mut i32) -> Result {
    type GetProcAddress = extern "C" fn(*const c_char, Pointer, i32, u64, *mut i32) -> Status;
    // SAFETY: that is the function's signature.
    let get =
        unsafe { std::mem::transmute::<*mut c_void, Option<GetProcAddress>>(symbol(c"cuGetProcAddress_v2")) };
    checked(get.ok_or(Status::NOT_SUPPORTED)?(name, function, version, flags, found))
}

type Pointer = *mut *mut c_void;

runtime! {
    fn cudaSetDevice(device: i32) |driver| {
        use_primary_context(driver, device)
    }
    fn cudaInitDevice(device: i32, _device_flags: u32, _flags: u32) |driver| {
        ask!(driver.cuDeviceGet(device)).map(|_: i32| ())
    }
    fn cudaChooseDevice(device: *mut i32, _wanted: *const c_void) |_| {
        put(device, 0)
    }
    fn cudaSetDeviceFlags(flags: u32) |driver| {
        call!(driver.cuDevicePrimaryCtxSetFlags_v2(device(driver)?, flags))
    }
    fn cudaGetDeviceFlags(flags: *mut u32) |driver| {
        call!(driver.cuDevicePrimaryCtxGetState(device(driver)?, flags, &mut 0))
    }
    fn cudaDeviceReset() |driver| {
        LAST_ERROR.set(Status::SUCCESS);
        let device = device(driver)?;
        crate::registry::forget_modules(driver)?;
        // Other threads still have the context as their current one, so it must be there again.
        call!(driver.cuDevicePrimaryCtxReset_v2(device))?;
        primary_context(driver, device).map(drop)
    }
    fn cudaGetDriverEntryPointByVersion | cudaGetDriverEntryPointByVersion_ptsz(name: *const c_char,
        function: Pointer, version: i32, flags: u64, found: *mut i32) |_| {
        entry_point(name, function, version, flags, found)
    }
    fn cudaGetDriverEntryPoint | cudaGetDriverEntryPoint_ptsz(name: *const c_char, function: Pointer,
        flags: u64, found: *mut i32) |_| {
        entry_point(name, function, 12000, flags, found)
    }
    // There is no profiler to start, and shared memory has one configuration.
    fn cudaProfilerStart() |_| { Ok(()) }
    fn cudaProfilerStop() |_| { Ok(()) }
    fn cudaDeviceSetSharedMemConfig(_config: i32) |_| { Ok(()) }
}
