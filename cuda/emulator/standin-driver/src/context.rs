//! A context: its streams and the order among them, its sticky fault, and what its kernels printed.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_emulator::exclusive::{self, Claim, Refusal};
use rewarp_trace::Span;

use crate::handles::{self, Handles};
use crate::image::Instance;
use crate::space::{Owner, space};
use crate::stream::{IS_STREAM_THREAD, Stream, Ticket};
use crate::{Result, capture, explain, host, limits, lock, pool, require};

/// Text is held back until the host waits, as on a GPU, but no more than this.
const MAX_HELD_TEXT: usize = 1 << 20;

pub static CONTEXTS: Handles<Context> = Handles::new();
/// The one that called `cuInit`. A forked child has none of the streams' threads, so, as on a GPU, it cannot use
/// the device.
pub static PROCESS: OnceLock<u32> = OnceLock::new();

thread_local! {
    // No destructors, so that calls from exit handlers still work.
    pub static CURRENT: Cell<Handle> = const { Cell::new(Handle::NULL) };
    /// In the call under way, a null stream means the thread's own.
    pub static PER_THREAD: Cell<bool> = const { Cell::new(false) };
    static OWN_STREAM: Cell<Handle> = const { Cell::new(Handle::NULL) };
}

pub struct Context {
    pub handle: Handle,
    pub device: i32,
    /// The contexts whose memory it has asked to reach. Kernels reach all memory anyway.
    pub peers: Mutex<HashSet<Handle>>,
    pub limits: Mutex<[u64; 7]>,
    /// By the handle of the module or library.
    pub instances: Mutex<HashMap<Handle, Arc<Instance>>>,
    /// For device `malloc`, with the module that lists it among its variables: the first that was asked.
    pub heap: Mutex<Option<(Span, Option<Handle>)>>,
    /// Set with the fault, which ends every kernel.
    pub cancelled: AtomicBool,
    fault: OnceLock<Status>,
    legacy: Arc<Stream>,
    streams: Mutex<Streams>,
    printed: Mutex<Vec<u8>>,
    _claim: Claim,
}

#[derive(Default)]
struct Streams {
    named: HashMap<Handle, Arc<Stream>>,
    /// Those that may have work, destroyed ones too.
    busy: Vec<Arc<Stream>>,
}

pub fn initialized() -> Result {
    require(PROCESS.get() == Some(&std::process::id()), Status::NOT_INITIALIZED)
}

/// The calling thread's context, unless a kernel's fault has ended it.
pub fn current() -> Result<Arc<Context>> {
    named(CURRENT.get())
}

pub fn named(handle: Handle) -> Result<Arc<Context>> {
    require(!IS_STREAM_THREAD.get(), Status::NOT_PERMITTED)?;
    initialized()?;
    let context = CONTEXTS.get(handle).map_err(|_| Status::INVALID_CONTEXT)?;
    context.health().map(|()| context)
}

/// The context that a stream was made in. Default streams are the current one's.
pub fn of_stream(stream: Handle) -> Result<Arc<Context>> {
    let mut all = (stream.0 > Handle::PER_THREAD_STREAM.0).then(|| CONTEXTS.all()).into_iter().flatten();
    named(all.find(|it| lock(&it.streams).named.contains_key(&stream)).map_or(CURRENT.get(), |it| it.handle))
}

/// Only the current context's fault is reported.
pub fn synchronize_all() -> Result {
    let context = current()?;
    for other in CONTEXTS.all() {
        let _ = other.synchronize();
    }
    context.health()
}

impl Context {
    pub fn create(handle: Handle, device: i32) -> Result {
        let claim = exclusive::claim(device).map_err(|refusal| match refusal {
            Refusal::Taken => Status::DEVICE_UNAVAILABLE,
            setting => explain(Status::INVALID_VALUE, setting),
        })?;
        let context = Context {
            handle,
            device,
            peers: Mutex::default(),
            limits: Mutex::new(limits::CONTEXT_DEFAULTS),
            instances: Mutex::default(),
            heap: Mutex::default(),
            cancelled: AtomicBool::new(false),
            fault: OnceLock::new(),
            legacy: Stream::new(false, 0),
            streams: Mutex::default(),
            printed: Mutex::default(),
            _claim: claim,
        };
        CONTEXTS.set(handle, context);
        Ok(())
    }

    pub fn destroy(handle: Handle) -> Result {
        let context = CONTEXTS.remove(handle).map_err(|_| Status::INVALID_CONTEXT)?;
        let _ = context.synchronize();
        pool::forget_context(handle);
        space().free_all_of(handle);
        Ok(())
    }

    pub fn owner(&self) -> Owner {
        Owner { device: self.device, context: self.handle, group: self.handle }
    }

    pub fn is_legacy(&self, stream: &Arc<Stream>) -> bool {
        Arc::ptr_eq(stream, &self.legacy)
    }

    pub fn health(&self) -> Result {
        self.fault.get().map_or(Ok(()), |&fault| {
            self.flush();
            Err(fault)
        })
    }

    pub fn create_stream(&self, blocking: bool, priority: i32) -> Handle {
        let handle = handles::fresh();
        lock(&self.streams).named.insert(handle, Stream::new(blocking, priority));
        handle
    }

    pub fn destroy_stream(&self, handle: Handle) -> Result {
        lock(&self.streams).named.remove(&handle).map(drop).ok_or(Status::INVALID_HANDLE)
    }

    pub fn stream(&self, handle: Handle) -> Result<Arc<Stream>> {
        match handle {
            Handle::NULL if PER_THREAD.get() => self.stream(Handle::PER_THREAD_STREAM),
            Handle::NULL | Handle::LEGACY_STREAM => Ok(self.legacy.clone()),
            Handle::PER_THREAD_STREAM => {
                if OWN_STREAM.get() == Handle::NULL {
                    OWN_STREAM.set(handles::fresh());
                }
                let mut streams = lock(&self.streams);
                Ok(streams.named.entry(OWN_STREAM.get()).or_insert_with(|| Stream::new(true, 0)).clone())
            }
            _ => lock(&self.streams).named.get(&handle).cloned().ok_or(Status::INVALID_HANDLE),
        }
    }

    /// What new work on `stream` must wait for in other streams.
    fn implied(&self, stream: &Arc<Stream>, streams: &Streams) -> Vec<Ticket> {
        if self.is_legacy(stream) {
            return streams.busy.iter().filter(|other| other.blocking).map(Stream::end).collect();
        }
        stream.blocking.then(|| self.legacy.end()).into_iter().collect()
    }

    /// Queues work, which is told of any earlier fault. An error from it becomes the context's fault.
    pub fn enqueue_always(
        self: &Arc<Self>,
        stream: Handle,
        after: Option<Ticket>,
        work: impl FnOnce(&Context, Result) -> Result + Send + 'static,
    ) -> Result<Ticket> {
        let (stream, context) = (self.stream(stream)?, self.clone());
        capture::forbid(&stream)?;
        let guarded = move || {
            let result = catch_unwind(AssertUnwindSafe(|| work(&context, context.health())));
            let crashed = |_| Err(explain(Status::LAUNCH_FAILED, "the emulator met an internal error"));
            if let Err(fault) = result.unwrap_or_else(crashed) {
                context.fault.get_or_init(|| fault);
                context.cancelled.store(true, Ordering::Relaxed);
            }
        };
        stream.wait_for_room();
        let mut streams = lock(&self.streams);
        streams.busy.retain(|other| !Arc::ptr_eq(other, &stream) && !other.end().is_done());
        let mut tickets = self.implied(&stream, &streams);
        tickets.extend(after);
        streams.busy.push(stream.clone());
        stream.push(tickets, Box::new(guarded)).map_err(|_| Status::OUT_OF_MEMORY)
    }

    /// Queues work that a fault cancels.
    pub fn enqueue(
        self: &Arc<Self>,
        stream: Handle,
        work: impl FnOnce(&Context) -> Result + Send + 'static,
    ) -> Result<Ticket> {
        self.enqueue_always(stream, None, |context, health| health.and_then(|()| work(context)))
    }

    /// What a wait for `stream` waits for. The legacy stream is not done before the blocking ones are.
    pub fn ends(&self, stream: Handle) -> Result<Vec<Ticket>> {
        let stream = self.stream(stream)?;
        capture::forbid(&stream)?;
        let is_legacy = self.is_legacy(&stream);
        let others = if is_legacy { self.implied(&stream, &lock(&self.streams)) } else { Vec::new() };
        Ok(others.into_iter().chain([stream.end()]).collect())
    }

    pub fn wait(&self, tickets: &[Ticket]) -> Result {
        tickets.iter().for_each(Ticket::wait);
        pool::host_waited_for(tickets);
        self.flush();
        self.health()
    }

    pub fn query(&self, tickets: &[Ticket]) -> Result {
        let done = tickets.iter().all(Ticket::is_done);
        self.health().and(require(done, Status::NOT_READY))
    }

    pub fn synchronize(&self) -> Result {
        let ends: Vec<_> = lock(&self.streams).busy.iter().map(Stream::end).collect();
        let health = self.wait(&ends);
        pool::host_waited_for_all_of(self.handle);
        health
    }

    /// Waits for something that gives no notice, or for a fault.
    pub fn poll(&self, has_happened: impl Fn() -> bool) {
        while !has_happened() && !self.cancelled.load(Ordering::Relaxed) {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    pub fn print(&self, text: &[u8]) {
        let mut printed = lock(&self.printed);
        printed.extend(text);
        if printed.len() > MAX_HELD_TEXT {
            host::print(&std::mem::take(&mut *printed));
        }
    }

    pub fn flush(&self) {
        host::print(&std::mem::take(&mut *lock(&self.printed)));
    }
}
