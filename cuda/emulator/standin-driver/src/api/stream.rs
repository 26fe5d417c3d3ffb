use std::cell::Cell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rewarp_driver::Status;
use rewarp_driver::abi::{Handle, STREAM_NON_BLOCKING};

use super::{get, lacking, offer, put};
use crate::context::current;
use crate::handles::Handles;
use crate::stream::{Marker, Ticket};
use crate::{Result, lock, require};

/// Priorities are kept, and change nothing.
const GREATEST_PRIORITY: i32 = -5;

static MARKERS: Handles<Marker> = Handles::new();

pub fn cuStreamCreate(stream: *mut Handle, flags: u32) -> Result {
    cuStreamCreateWithPriority(stream, flags, 0)
}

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
    put(flags, if current()?.stream(stream)?.blocking || is_default { 0 } else { STREAM_NON_BLOCKING })
}

pub fn cuStreamGetPriority(stream: Handle, priority: *mut i32) -> Result {
    put(priority, current()?.stream(stream)?.priority)
}

pub fn cuStreamDestroy_v2(stream: Handle) -> Result {
    current()?.destroy_stream(stream)
}

pub fn cuStreamSynchronize(stream: Handle) -> Result {
    let context = current()?;
    context.wait(&context.ends(stream)?)
}

pub fn cuStreamQuery(stream: Handle) -> Result {
    let context = current()?;
    context.query(&context.ends(stream)?)
}

pub fn cuLaunchHostFunc(stream: Handle, function: *mut c_void, data: *mut c_void) -> Result {
    // SAFETY: see the parent module's header.
    let function = unsafe { std::mem::transmute::<*mut c_void, Option<extern "C" fn(usize)>>(function) };
    let (function, data) = (function.ok_or(Status::INVALID_VALUE)?, data as usize);
    let ticket = current()?.enqueue(stream, move |context| {
        context.flush();
        function(data);
        Ok(())
    });
    ticket.map(drop)
}

pub fn cuStreamAddCallback(stream: Handle, function: *mut c_void, data: *mut c_void, _flags: u32) -> Result {
    type Callback = extern "C" fn(Handle, Status, usize);
    // SAFETY: see the parent module's header.
    let function = unsafe { std::mem::transmute::<*mut c_void, Option<Callback>>(function) };
    let (function, data) = (function.ok_or(Status::INVALID_VALUE)?, data as usize);
    let ticket = current()?.enqueue_always(stream, None, move |context, health| {
        context.flush();
        function(stream, health.err().unwrap_or(Status::SUCCESS), data);
        Ok(())
    });
    ticket.map(drop)
}

pub fn cuEventCreate(event: *mut Handle, flags: u32) -> Result {
    const DISABLE_TIMING: u32 = 2;
    current()?;
    put(event, MARKERS.add(Marker { timed: flags & DISABLE_TIMING == 0, recorded: Mutex::default() }))
}

pub fn cuEventDestroy_v2(event: Handle) -> Result {
    MARKERS.remove(event).map(drop)
}

pub fn cuEventRecord(event: Handle, stream: Handle) -> Result {
    let (marker, time) = (MARKERS.get(event)?, Arc::new(OnceLock::new()));
    let reached = time.clone();
    let ticket = current()?.enqueue(stream, move |_| reached.set(Instant::now()).or(Ok(())))?;
    *lock(&marker.recorded) = Some((ticket, time));
    Ok(())
}

pub fn cuEventRecordWithFlags(event: Handle, stream: Handle, _flags: u32) -> Result {
    cuEventRecord(event, stream)
}

/// `None` for an event that was never recorded, which counts as done.
fn ticket_of(event: Handle) -> Result<Option<Ticket>> {
    Ok(lock(&MARKERS.get(event)?.recorded).as_ref().map(|(ticket, _)| ticket.clone()))
}

pub fn cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) -> Result {
    current()?.enqueue_always(stream, ticket_of(event)?, |_, _| Ok(())).map(drop)
}

pub fn cuEventSynchronize(event: Handle) -> Result {
    current()?.wait(ticket_of(event)?.as_slice())
}

pub fn cuEventQuery(event: Handle) -> Result {
    current()?.query(ticket_of(event)?.as_slice())
}

pub fn cuEventElapsedTime(milliseconds: *mut f32, start: Handle, end: Handle) -> Result {
    current()?;
    let time = |event| {
        let marker = MARKERS.get(event)?;
        let (_, time) =
            lock(&marker.recorded).clone().filter(|_| marker.timed).ok_or(Status::INVALID_HANDLE)?;
        time.get().copied().ok_or(Status::NOT_READY)
    };
    let (start, end) = (time(start)?, time(end)?);
    put(milliseconds, 1e3 * ((end - start).as_secs_f32() - (start - end).as_secs_f32()))
}

pub use cuEventElapsedTime as cuEventElapsedTime_v2;

pub fn cuStreamIsCapturing(stream: Handle, status: *mut i32) -> Result {
    current()?.stream(stream).and_then(|_| put(status, 0))
}

pub fn cuThreadExchangeStreamCaptureMode(mode: *mut i32) -> Result {
    thread_local! {
        static MODE: Cell<i32> = const { Cell::new(0) };
    }
    put(mode, MODE.replace(*get(mode)?))
}

pub fn cuStreamBeginCapture(_: Handle) -> Result {
    lacking("graphs and stream capture")
}

pub fn cuStreamBeginCapture_v2(stream: Handle, _: i32) -> Result {
    cuStreamBeginCapture(stream)
}

pub fn cuStreamBeginCaptureToGraph(
    stream: Handle,
    _: Handle,
    _: *const Handle,
    _: *const c_void,
    _: usize,
    _: i32,
) -> Result {
    cuStreamBeginCapture(stream)
}

pub fn cuStreamEndCapture(stream: Handle, _: *mut Handle) -> Result {
    cuStreamBeginCapture(stream)
}
