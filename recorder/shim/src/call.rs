//! One call of the program's on its way through the shim: the lock, re-entry and panics.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::StreamId;
use rewarp_trace::api_log::HostThread;

use crate::api_log::{CallArgs, Role, threads};
use crate::recording::hash_points::drain;
use crate::recording::memory::exchanges;
use crate::recording::{Recording, answers};
use crate::rerun;

static RECORDING: LazyLock<Mutex<Recording>> = LazyLock::new(Mutex::default);
static STOPPED: AtomicBool = AtomicBool::new(false);

thread_local! {
    // It has no destructor, so it is still there while the thread or the process exits.
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub name: &'static str,
    /// A null stream means the calling thread's own.
    pub per_thread: bool,
    pub real: &'a dyn Fn() -> Status,
}

/// From now on nothing is recorded. Handlers still run, since managed memory must still be served.
pub fn stop() {
    STOPPED.store(true, Ordering::Relaxed);
}

fn unless_nested<T>(action: impl FnOnce() -> T) -> Option<T> {
    if IN_HOOK.replace(true) {
        return None;
    }
    let result = crate::host::stack::with_room(action);
    IN_HOOK.set(false);
    Some(result)
}

/// Runs `handler`, which makes the real call at most once, and records its answer.
pub fn enter(call: Call<'_>, args: CallArgs<'_>, handler: impl Fn(Call<'_>) -> Status) -> Status {
    let recorded = unless_nested(|| {
        let make = || handler(Call { real: &|| drain::with_room(call.real), ..call });
        let status = match args.role {
            _ if rerun::is_on() => return rerun::answer(call, args, &make),
            // Its own event says all.
            Role::Launch => match make() {
                Status::SUCCESS => return Status::SUCCESS,
                failure => answers::record(call, args, &|| failure),
            },
            _ => answers::record(call, args, &make),
        };
        // These are answers to questions, or come from teardown.
        if !matches!(status, Status::SUCCESS | Status::NOT_READY | Status::NOT_FOUND | Status::DEINITIALIZED)
        {
            with_recording(|recording| recording.error(call.name, status));
        }
        status
    });
    recorded.unwrap_or_else(call.real)
}

/// The program's thread whose call is being served.
#[inline]
pub fn speaker() -> HostThread {
    if IN_HOOK.get() { threads::current() } else { HostThread::NOBODY }
}

pub fn outside_hooks(action: impl FnOnce(&mut Recording)) {
    unless_nested(|| with_recording(action));
}

pub fn with_recording<T>(action: impl FnOnce(&mut Recording) -> T) -> Option<T> {
    // In a forked child the lock may be held by a thread that is not there.
    if STOPPED.load(Ordering::Relaxed) {
        return None;
    }
    with_locked(RECORDING.lock().unwrap_or_else(PoisonError::into_inner), action)
}

/// [`with_recording`] unless another thread has the lock.
pub fn try_with_recording<T>(action: impl FnOnce(&mut Recording) -> T) -> Option<T> {
    with_locked(RECORDING.try_lock().ok()?, action)
}

#[inline]
fn with_locked<T>(
    mut recording: MutexGuard<'_, Recording>,
    action: impl FnOnce(&mut Recording) -> T,
) -> Option<T> {
    if STOPPED.load(Ordering::Relaxed) {
        return None;
    }
    let result = catch_unwind(AssertUnwindSafe(|| action(&mut recording)));
    let result = result.inspect_err(|_| recording.abandon("the shim met an internal error")).ok();
    if STOPPED.load(Ordering::Relaxed) {
        let _ = catch_unwind(AssertUnwindSafe(|| recording.stop_hash_points()));
    }
    result
}

impl Call<'_> {
    /// Makes the call with no lock held, and records it if it succeeded.
    pub fn then(self, record: impl FnOnce(&mut Recording)) -> Status {
        let status = (self.real)();
        if status.is_ok() {
            with_recording(record);
        }
        status
    }

    /// Records first: once the driver has let go of something, another thread may get its address.
    pub fn after(self, record: impl FnOnce(&mut Recording)) -> Status {
        with_recording(record);
        (self.real)()
    }

    /// Makes a call that does not wait, under the lock, so that the log has the driver's order.
    pub fn locked(self, record: impl FnOnce(&mut Recording)) -> Status {
        self.locked_between(
            |_| (),
            |recording, (), status| {
                if status.is_ok() {
                    record(recording);
                }
            },
        )
    }

    /// [`Call::locked`] with a step before the call. The call is made exactly once, even if the recording
    /// has stopped or either step panics.
    pub fn locked_between<T>(
        self,
        before: impl FnOnce(&mut Recording) -> T,
        after: impl FnOnce(&mut Recording, T, Status),
    ) -> Status {
        let mut made = None;
        with_recording(|recording| {
            let prepared = before(recording);
            after(recording, prepared, *made.insert((self.real)()));
            recording.after_call();
        });
        made.unwrap_or_else(self.real)
    }

    /// [`Call::locked`] for work on a stream. Work that a graph captures does not run, and is left out.
    pub fn enqueue(self, stream: Handle, record: impl FnOnce(&mut Recording, StreamId)) -> Status {
        let stream = self.stream(stream);
        self.locked_between(
            |recording| recording.before_work(stream),
            |recording, (), status| {
                if status.is_ok()
                    && let Some(stream) = recording.working_stream(stream)
                {
                    record(recording, stream);
                }
            },
        )
    }

    /// [`Call::enqueue`] for work that the driver may wait for. No hash point is taken while its effect is in
    /// memory but not yet in the log.
    pub fn perform(self, stream: Handle, record: impl FnOnce(&mut Recording, StreamId)) -> Status {
        self.await_exchange(stream, None);
        with_recording(|recording| {
            recording.before_work(self.stream(stream));
            recording.unlogged_calls += 1;
        });
        let status = (self.real)();
        with_recording(|recording| {
            recording.unlogged_calls -= 1;
            if status.is_ok()
                && let Some(stream) = recording.working_stream(self.stream(stream))
            {
                record(recording, stream);
            }
        });
        status
    }

    /// Holds work back while its context waits for a peer, with the lock free: the peer may be another thread.
    pub fn await_exchange(self, stream: Handle, function: Option<Handle>) {
        if exchanges::UNDER_WAY.load(Ordering::Relaxed) {
            let (stream, began) = (self.stream(stream), Instant::now());
            while with_recording(|it| it.must_wait(stream, function, began.elapsed())) == Some(true) {
                std::thread::sleep(Duration::from_micros(20));
            }
        }
    }

    /// The stream that `handle` means in this call.
    pub fn stream(self, handle: Handle) -> Handle {
        match handle {
            Handle::NULL if self.per_thread => Handle::PER_THREAD_STREAM,
            Handle::NULL => Handle::LEGACY_STREAM,
            other => other,
        }
    }
}
