use std::ffi::c_void;

use rewarp_driver::abi::Handle;

forward! {
    cudaStreamCreateWithFlags(stream: *mut Handle, flags: u32) = cuStreamCreate;
    cudaStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32) = cuStreamCreateWithPriority;
    cudaDeviceGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) = cuCtxGetStreamPriorityRange;
    cudaStreamDestroy(stream: Handle) = cuStreamDestroy_v2;
    cudaStreamSynchronize | cudaStreamSynchronize_ptsz(stream: Handle) = cuStreamSynchronize;
    cudaStreamQuery | cudaStreamQuery_ptsz(stream: Handle) = cuStreamQuery;
    cudaStreamGetFlags | cudaStreamGetFlags_ptsz(stream: Handle, flags: *mut u32) = cuStreamGetFlags;
    cudaStreamGetPriority | cudaStreamGetPriority_ptsz(stream: Handle, priority: *mut i32)
        = cuStreamGetPriority;
    cudaStreamIsCapturing | cudaStreamIsCapturing_ptsz(stream: Handle, status: *mut i32)
        = cuStreamIsCapturing;
    cudaThreadExchangeStreamCaptureMode(mode: *mut i32) = cuThreadExchangeStreamCaptureMode;
    cudaStreamWaitEvent | cudaStreamWaitEvent_ptsz(stream: Handle, event: Handle, flags: u32)
        = cuStreamWaitEvent;
    cudaLaunchHostFunc | cudaLaunchHostFunc_ptsz(stream: Handle, function: *mut c_void, data: *mut c_void)
        = cuLaunchHostFunc;
    cudaStreamAddCallback | cudaStreamAddCallback_ptsz(stream: Handle, function: *mut c_void,
        data: *mut c_void, flags: u32) = cuStreamAddCallback;
    cudaEventCreateWithFlags(event: *mut Handle, flags: u32) = cuEventCreate;
    cudaEventDestroy(event: Handle) = cuEventDestroy_v2;
    cudaEventRecord | cudaEventRecord_ptsz(event: Handle, stream: Handle) = cuEventRecord;
    cudaEventRecordWithFlags | cudaEventRecordWithFlags_ptsz(event: Handle, stream: Handle, flags: u32)
        = cuEventRecordWithFlags;
    cudaEventSynchronize(event: Handle) = cuEventSynchronize;
    cudaEventQuery(event: Handle) = cuEventQuery;
    cudaEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) = cuEventElapsedTime;
    cudaEventElapsedTime_v2(milliseconds: *mut f32, start: Handle, end: Handle) = cuEventElapsedTime;
}

runtime! {
    fn cudaStreamCreate(stream: *mut Handle) |driver| {
        call!(driver.cuStreamCreate(stream, 0))
    }
    fn cudaEventCreate(event: *mut Handle) |driver| {
        call!(driver.cuEventCreate(event, 0))
    }
    fn cudaStreamGetDevice | cudaStreamGetDevice_ptsz(stream: Handle, device: *mut i32) |driver| {
        let mut context = Handle::NULL;
        call!(driver.cuStreamGetCtx(stream, &mut context))?;
        call!(driver.cuCtxGetDevice_v2(device, context))
    }
}
