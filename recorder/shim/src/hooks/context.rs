use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use crate::call::{Call, with_recording};
use crate::recording::Recording;

/// Its failure tells the user why nothing was recorded.
pub fn cuInit(call: Call, _flags: u32) -> Status {
    let status = (call.real)();
    if status.is_ok() {
        crate::interpose::loaders::install();
    }
    status
}

/// Hooked for its answer alone, which a rerun gives again.
pub fn cuEventElapsedTime(call: Call, _milliseconds: *mut f32, _start: Handle, _end: Handle) -> Status {
    (call.real)()
}

pub use cuEventElapsedTime as cuEventElapsedTime_v2;

pub fn cuCtxDestroy_v2(call: Call, context: Handle) -> Status {
    call.after(|recording| {
        recording.last_hash_point();
        recording.forget_context(context);
    })
}

/// Whether these calls destroy the context shows only afterwards. They hold the lock, so that no hash point
/// reads memory that is going away.
pub fn cuDevicePrimaryCtxRelease_v2(call: Call, device: i32) -> Status {
    with_recording(Recording::last_hash_point);
    call.locked(|recording| recording.primary_context_released(device))
}

pub use cuDevicePrimaryCtxRelease_v2 as cuDevicePrimaryCtxRelease;
pub use cuDevicePrimaryCtxRelease_v2 as cuDevicePrimaryCtxReset;
pub use cuDevicePrimaryCtxRelease_v2 as cuDevicePrimaryCtxReset_v2;

pub fn cuCtxSetLimit(call: Call, limit: i32, value: usize) -> Status {
    call.then(|recording| recording.set_limit(limit, value as u64))
}

pub fn cuCtxSynchronize(call: Call) -> Status {
    cuCtxSynchronize_v2(call, Handle::NULL)
}

pub fn cuCtxSynchronize_v2(call: Call, context: Handle) -> Status {
    call.then(|recording| recording.device_finished(context))
}
