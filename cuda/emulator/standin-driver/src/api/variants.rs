//! Functions that are another one with more arguments, which mean nothing to the emulator, or with fewer.

use std::ffi::{c_char, c_void};

use rewarp_driver::abi::{Handle, IpcHandle};

use super::*;

macro_rules! variants {
    ($($name:ident($($arguments:tt)*) = $call:expr;)*) => {$(
        pub fn $name($($arguments)*) -> Result {
            $call
        }
    )*};
}

variants! {
    cuCtxCreate_v3(context: *mut Handle, _: *mut c_void, _: i32, flags: u32, device: i32)
        = cuCtxCreate_v2(context, flags, device);
    cuCtxCreate_v4(context: *mut Handle, _: *mut c_void, flags: u32, device: i32)
        = cuCtxCreate_v2(context, flags, device);
    cuCtxGetDevice(device: *mut i32) = cuCtxGetDevice_v2(device, Handle::NULL);

    cuMemHostAlloc(address: *mut *mut c_void, size: usize, _flags: u32) = cuMemAllocHost_v2(address, size);
    cuMemcpyWithAttributesAsync(to: u64, from: u64, size: usize, _: *const c_void, stream: Handle)
        = cuMemcpyAsync(to, from, size, stream);
    cuMemcpyPeerAsync(to: u64, _: Handle, from: u64, _: Handle, size: usize, stream: Handle)
        = cuMemcpyDtoDAsync_v2(to, from, size, stream);
    cuMemPoolImportPointer(address: *mut u64, _pool: Handle, handle: *mut IpcHandle)
        = cuIpcOpenMemHandle(address, *get(handle)?, 0);

    // The options are for a compiler, and there is none.
    cuModuleLoadDataEx(module: *mut Handle, image: *const c_void, _: u32, _: *mut i32, _: Pointers)
        = cuModuleLoadData(module, image);
    cuLibraryLoadData(library: *mut Handle, image: *const c_void, _: *mut i32, _: Pointers, _: u32,
        _: *mut i32, _: Pointers, _: u32) = load_data(library, image);
    cuLibraryLoadFromFile(library: *mut Handle, path: *const c_char, _: *mut i32, _: Pointers, _: u32,
        _: *mut i32, _: Pointers, _: u32) = load_file(library, path);

    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(blocks: *mut i32, function: Handle, threads: i32,
        shared_bytes: usize, _flags: u32)
        = cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);

    cuGraphInstantiate(exec: *mut Handle, graph: Handle, _: *mut Handle, _: *mut c_char, _: usize)
        = cuGraphInstantiateWithFlags(exec, graph, 0);
    cuGraphInstantiate_v2(exec: *mut Handle, graph: Handle, _: *mut Handle, _: *mut c_char, _: usize)
        = cuGraphInstantiateWithFlags(exec, graph, 0);
    cuGraphInstantiateWithParams(exec: *mut Handle, graph: Handle, _: *mut c_void)
        = cuGraphInstantiateWithFlags(exec, graph, 0);

    cuStreamCreate(stream: *mut Handle, flags: u32) = cuStreamCreateWithPriority(stream, flags, 0);
    cuStreamBeginCapture_v2(stream: Handle, _mode: i32) = cuStreamBeginCapture(stream);
    cuLaunchHostFunc_v2(stream: Handle, function: *mut c_void, data: *mut c_void, _mode: u32)
        = cuLaunchHostFunc(stream, function, data);
    cuEventRecordWithFlags(event: Handle, stream: Handle, _flags: u32) = cuEventRecord(event, stream);
}
