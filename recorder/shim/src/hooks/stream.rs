use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, MemOp, STREAM_NON_BLOCKING};

use super::arguments::{read, slice};
use crate::api_log::{Operation, Subject};
use crate::call::{Call, Undecoded};
use crate::pager;
use crate::recording::with_recording;

/// A question whose status is all of its answer.
fn query(subject: Subject) -> Operation<'static> {
    Operation::Question { subject, read: &|| [0; 2], store: &|_| {} }
}

pub unsafe fn cuStreamCreate(call: Call, stream: *mut Handle, flags: u32) -> Status {
    call.then(|recording| recording.create_stream(read(stream), flags & STREAM_NON_BLOCKING == 0))
}

pub unsafe fn cuStreamCreateWithPriority(
    call: Call,
    stream: *mut Handle,
    flags: u32,
    _priority: i32,
) -> Status {
    cuStreamCreate(call, stream, flags)
}

pub fn cuStreamDestroy_v2(call: Call, stream: Handle) -> Status {
    if pager::is_active() {
        pager::with(|pager| pager.stream_destroyed(stream));
    }
    call.after(|recording| recording.destroy_stream(stream))
}

pub fn cuStreamSynchronize(call: Undecoded, stream: Handle) -> Status {
    call.serve(Operation::Wait, |call| call.then(|it| it.stream_finished(call.stream(stream))))
}

pub fn cuStreamQuery(call: Undecoded, stream: Handle) -> Status {
    let stream = call.stream(stream);
    call.serve(query(Subject::Stream(stream)), |call| call.then(|it| it.stream_finished(stream)))
}

pub fn cuStreamWaitEvent(call: Call, stream: Handle, event: Handle, _flags: u32) -> Status {
    call.enqueue(stream, |recording, stream| recording.wait_for_cuda_event(stream, event))
}

pub fn cuStreamBeginCapture(call: Call, stream: Handle) -> Status {
    call.locked(|recording| {
        recording.gpu.streams.begin_capture(call.stream(stream));
        recording.sites.begin_capture();
    })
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
    with_recording(|recording| recording.gpu.streams.end_capture(call.stream(stream)));
    status
}

pub fn cuEventRecord(call: Call, event: Handle, stream: Handle) -> Status {
    call.enqueue(stream, |recording, stream| recording.record_cuda_event(event, stream))
}

pub fn cuEventRecordWithFlags(call: Call, event: Handle, stream: Handle, _flags: u32) -> Status {
    cuEventRecord(call, event, stream)
}

pub fn cuEventSynchronize(call: Undecoded, event: Handle) -> Status {
    call.serve(Operation::Wait, |call| call.then(|it| it.cuda_event_finished(event)))
}

pub fn cuEventQuery(call: Undecoded, event: Handle) -> Status {
    call.serve(query(Subject::Event(event)), |call| call.then(|it| it.cuda_event_finished(event)))
}

pub fn cuEventDestroy_v2(call: Call, event: Handle) -> Status {
    call.after(|recording| recording.gpu.streams.forget_cuda_event(event))
}

pub unsafe fn cuStreamBatchMemOp(
    call: Undecoded,
    stream: Handle,
    count: u32,
    operations: *const MemOp,
    _flags: u32,
) -> Status {
    let operations = slice(operations, count as usize);
    call.serve_on(stream, Operation::MemoryOperations(operations), |call| {
        call.enqueue(stream, |recording, stream| recording.inputs().memory_operations(operations, stream))
    })
}

pub use cuStreamBatchMemOp as cuStreamBatchMemOp_v2;

macro_rules! memory_operations {
    ($($name:ident, $newer:ident: $kind:ident, $value:ty;)*) => {$(
        pub unsafe fn $name(call: Undecoded, stream: Handle, address: u64, value: $value, flags: u32) -> Status {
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
