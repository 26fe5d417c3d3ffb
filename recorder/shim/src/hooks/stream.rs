use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, MemOp, STREAM_NON_BLOCKING};

use super::{read, slice};
use crate::call::{Call, with_recording};

pub fn cuStreamCreate(call: Call, stream: *mut Handle, flags: u32) -> Status {
    call.then(|recording| recording.create_stream(read(stream), flags & STREAM_NON_BLOCKING == 0))
}

pub fn cuStreamCreateWithPriority(call: Call, stream: *mut Handle, flags: u32, _priority: i32) -> Status {
    cuStreamCreate(call, stream, flags)
}

pub fn cuStreamDestroy_v2(call: Call, stream: Handle) -> Status {
    call.after(|recording| recording.destroy_stream(stream))
}

pub fn cuStreamSynchronize(call: Call, stream: Handle) -> Status {
    call.then(|recording| recording.stream_finished(call.stream(stream)))
}

pub use cuStreamSynchronize as cuStreamQuery;

pub fn cuStreamWaitEvent(call: Call, stream: Handle, event: Handle, _flags: u32) -> Status {
    call.enqueue(stream, |recording, stream| recording.wait_for_cuda_event(stream, event))
}

pub fn cuStreamBeginCapture(call: Call, stream: Handle) -> Status {
    call.locked(|recording| recording.streams.begin_capture(call.stream(stream)))
}

pub fn cuStreamBeginCapture_v2(call: Call, stream: Handle, _mode: i32) -> Status {
    cuStreamBeginCapture(call, stream)
}

pub fn cuStreamBeginCaptureToGraph(
    call: Call,
    stream: Handle,
    _graph: Handle,
    _nodes: *const Handle,
    _edges: *const c_void,
    _count: usize,
    _mode: i32,
) -> Status {
    cuStreamBeginCapture(call, stream)
}

pub fn cuStreamBeginRecaptureToGraph(
    call: Call,
    stream: Handle,
    _mode: i32,
    _graph: Handle,
    _callback: *mut c_void,
    _data: *mut c_void,
) -> Status {
    cuStreamBeginCapture(call, stream)
}

/// A capture that has gone wrong ends too, though the call fails.
pub fn cuStreamEndCapture(call: Call, stream: Handle, _graph: *mut Handle) -> Status {
    let status = (call.real)();
    with_recording(|recording| recording.streams.end_capture(call.stream(stream)));
    status
}

pub fn cuEventRecord(call: Call, event: Handle, stream: Handle) -> Status {
    call.enqueue(stream, |recording, stream| recording.record_cuda_event(event, stream))
}

pub fn cuEventRecordWithFlags(call: Call, event: Handle, stream: Handle, _flags: u32) -> Status {
    cuEventRecord(call, event, stream)
}

pub fn cuEventSynchronize(call: Call, event: Handle) -> Status {
    call.then(|recording| recording.cuda_event_finished(event))
}

pub use cuEventSynchronize as cuEventQuery;

pub fn cuEventDestroy_v2(call: Call, event: Handle) -> Status {
    call.after(|recording| recording.streams.forget_cuda_event(event))
}

pub fn cuStreamBatchMemOp(
    call: Call,
    stream: Handle,
    count: u32,
    operations: *const MemOp,
    _flags: u32,
) -> Status {
    call.enqueue(stream, |recording, stream| {
        recording.memory_operations(slice(operations, count as usize), stream);
    })
}

pub use cuStreamBatchMemOp as cuStreamBatchMemOp_v2;

macro_rules! memory_operations {
    ($($name:ident, $newer:ident: $kind:ident, $value:ty;)*) => {$(
        pub fn $name(call: Call, stream: Handle, address: u64, value: $value, flags: u32) -> Status {
            let operation = MemOp { kind: MemOp::$kind, address, value: value.into(), flags, ..MemOp::default() };
            cuStreamBatchMemOp(call, stream, 1, &operation, 0)
        }

        pub use $name as $newer;
    )*};
}

memory_operations! {
    cuStreamWaitValue32, cuStreamWaitValue32_v2: WAIT_32, u32;
    cuStreamWaitValue64, cuStreamWaitValue64_v2: WAIT_64, u64;
    cuStreamWriteValue32, cuStreamWriteValue32_v2: WRITE_32, u32;
    cuStreamWriteValue64, cuStreamWriteValue64_v2: WRITE_64, u64;
}
