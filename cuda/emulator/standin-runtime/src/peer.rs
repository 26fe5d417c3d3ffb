//! Other devices and other processes.

use rewarp_driver::abi::{Handle, IpcHandle};

use crate::state::primary_context;

forward! {
    cudaDeviceCanAccessPeer(can: *mut i32, device: i32, peer: i32) = cuDeviceCanAccessPeer;
    cudaIpcGetMemHandle(handle: *mut IpcHandle, address: u64) = cuIpcGetMemHandle;
    cudaIpcOpenMemHandle(address: *mut u64, handle: IpcHandle, flags: u32) = cuIpcOpenMemHandle_v2;
    cudaIpcCloseMemHandle(address: u64) = cuIpcCloseMemHandle;
    cudaIpcGetEventHandle(handle: *mut IpcHandle, event: Handle) = cuIpcGetEventHandle;
    cudaIpcOpenEventHandle(event: *mut Handle, handle: IpcHandle) = cuIpcOpenEventHandle;
}

runtime! {
    fn cudaDeviceEnablePeerAccess(peer: i32, flags: u32) |driver| {
        let peer = primary_context(driver, peer)?;
        call!(driver.cuCtxEnablePeerAccess(peer, flags))
    }
    fn cudaDeviceDisablePeerAccess(peer: i32) |driver| {
        let peer = primary_context(driver, peer)?;
        call!(driver.cuCtxDisablePeerAccess(peer))
    }
    fn cudaMemcpyPeer(to: u64, to_device: i32, from: u64, from_device: i32, size: usize) |driver| {
        let (target, source) = (primary_context(driver, to_device)?, primary_context(driver, from_device)?);
        call!(driver.cuMemcpyPeer(to, target, from, source, size))
    }
    fn cudaMemcpyPeerAsync(to: u64, to_device: i32, from: u64, from_device: i32, size: usize,
        stream: Handle) |driver| {
        let (target, source) = (primary_context(driver, to_device)?, primary_context(driver, from_device)?);
        call!(driver.cuMemcpyPeerAsync(to, target, from, source, size, stream))
    }
}
