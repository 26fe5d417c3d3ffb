use std::cell::Cell;
use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, HostNode, MemOp, STREAM_NON_BLOCKING};

use super::{get, offer, put, slice};
use crate::context::{current, of_stream};
use crate::event::Event;
use crate::handles::Handles;
use crate::sharing::SharedPages;
use crate::work::Work;
use crate::{Result, require};

/// Priorities are kept, and change nothing.
const GREATEST_PRIORITY: i32 = -5;

pub(super) static EVENTS: Handles<Event> = Handles::new();

pub fn cuStreamCreateWithPriority(stream: *mut Handle, flags: u32, priority: i32) -> Result {
    require(flags <= STREAM_NON_BLOCKING, Status::INVALID_VALUE)?;
    put(stream, current()?.create_stream(flags == 0, priority.clamp(GREATEST_PRIORITY, 0)))
}

pub fn cuCtxGetStreamPriorityRange(least: *mut i32, greatest: *mut i32) -> Result {
    offer(least, 0);
    offer(greatest, GREATEST_PRIORITY);
    Ok(())
}

pub fn cuStreamGetFlags(stream: Handle, flags: *mut u32) -> Result {
    let is_default = stream.0 <= Handle::LEGACY_STREAM.0;
    let is_blocking = of_stream(stream)?.stream(stream)?.blocking || is_default;
    put(flags, if is_blocking { 0 } else { STREAM_NON_BLOCKING })
}

pub fn cuStreamGetPriority(stream: Handle, priority: *mut i32) -> Result {
    put(priority, of_stream(stream)?.stream(stream)?.priority)
}

pub fn cuStreamGetCtx(stream: Handle, result: *mut Handle) -> Result {
    let context = of_stream(stream)?;
    context.stream(stream).and_then(|_| put(result, context.handle))
}

pub fn cuStreamDestroy_v2(stream: Handle) -> Result {
    of_stream(stream)?.destroy_stream(stream)
}

pub fn cuStreamSynchronize(stream: Handle) -> Result {
    let context = of_stream(stream)?;
    context.wait(&context.ends(stream)?)
}

pub fn cuStreamQuery(stream: Handle) -> Result {
    let context = of_stream(stream)?;
    context.query(&context.ends(stream)?)
}

pub fn cuLaunchHostFunc(stream: Handle, function: *mut c_void, data: *mut c_void) -> Result {
    require(!function.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: see the parent module's header.
    let function =
        unsafe { std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(*mut c_void)>>(function) };
    Work::Host(HostNode { function, data: data as usize }).submit(stream)
}

pub fn cuStreamAddCallback(stream: Handle, function: *mut c_void, data: *mut c_void, _flags: u32) -> Result {
    type Callback = extern "C" fn(Handle, Status, usize);
    // SAFETY: see the parent module's header.
    let function = unsafe { std::mem::transmute::<*mut c_void, Option<Callback>>(function) };
    let (function, data) = (function.ok_or(Status::INVALID_VALUE)?, data as usize);
    let ticket = of_stream(stream)?.enqueue_always(stream, None, move |context, health| {
        context.flush();
        function(stream, health.err().unwrap_or(Status::SUCCESS), data);
        Ok(())
    });
    ticket.map(drop)
}

pub fn cuEventCreate(event: *mut Handle, flags: u32) -> Result {
    const DISABLE_TIMING: u32 = 2;
    const INTERPROCESS: u32 = 4;
    current()?;
    let (timed, is_shared) = (flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
    require(!(timed && is_shared), Status::INVALID_VALUE)?;
    put(event, EVENTS.add(Event::new(timed, is_shared.then(|| SharedPages::new(16)).transpose()?)))
}

pub fn cuEventDestroy_v2(event: Handle) -> Result {
    EVENTS.remove(event).map(drop)
}

pub fn cuEventRecord(event: Handle, stream: Handle) -> Result {
    EVENTS.get(event)?.record(&of_stream(stream)?, stream)
}

pub fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Result {
    EVENTS.get(event)?.hold(&of_stream(stream)?, stream)
}

pub fn cuEventSynchronize(event: Handle) -> Result {
    EVENTS.get(event)?.synchronize(&*current()?)
}

pub fn cuEventQuery(event: Handle) -> Result {
    EVENTS.get(event)?.query(&*current()?)
}

pub fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) -> Result {
    current()?;
    let (start, end) = (EVENTS.get(start)?.time()?, EVENTS.get(end)?.time()?);
    put(milliseconds, 1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
}

pub use cuEventElapsedTime as cuEventElapsedTime_v2;

pub fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) -> Result {
    thread_local! {
        static MODE: Cell<i32> = const { Cell::new(0) };
    }
    put(mode, MODE.replace(*get(mode)?))
}

pub fn cuStreamBatchMemOp(stream: Handle, count: u32, operations: *const MemOp, _flags: u32) -> Result {
    Work::MemoryOperations(slice(operations, count as usize)?.to_vec()).submit(stream)
}

pub use cuStreamBatchMemOp as cuStreamBatchMemOp_v2;

macro_rules! memory_operations {
    ($($name:ident $newer:ident($type:ty) = $kind:ident;)*) => {$(
        pub fn $name(stream: Handle, address: u64, value: $type, flags: u32) -> Result {
            let operation = MemOp { kind: MemOp::$kind, address, value: value.into(), flags, reserved: [0; 2] };
            cuStreamBatchMemOp(stream, 1, &operation, 0)
        }

        pub use $name as $newer;
    )*};
}

memory_operations! {
    cuStreamWaitValue32 cuStreamWaitValue32_v2(u32) = WAIT_32;
    cuStreamWaitValue64 cuStreamWaitValue64_v2(u64) = WAIT_64;
    cuStreamWriteValue32 cuStreamWriteValue32_v2(u32) = WRITE_32;
    cuStreamWriteValue64 cuStreamWriteValue64_v2(u64) = WRITE_64;
}
