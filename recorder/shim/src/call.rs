//! One call of the program's on its way through the shim.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::{SiteId, StreamId};

use crate::api_log::{CallArgs, Operation, Role};
use crate::recording::{Recording, answers, managed, with_recording};
use crate::state::drain;
use crate::state::inputs::exchanges;
use crate::state::log::from_site;
use crate::{mode, rerun};

#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub name: &'static str,
    /// A null stream means the calling thread's own.
    pub per_thread: bool,
    pub real: &'a dyn Fn() -> Status,
}

/// A call that a rerun has to know more of than its name. Its hook gets the [`Call`] only by saying what it asks for.
#[derive(Clone, Copy)]
pub struct Undecoded<'a>(Call<'a>);

impl<'a> Undecoded<'a> {
    /// The stream that `handle` means in this call.
    pub fn stream(self, handle: Handle) -> Handle {
        self.0.stream(handle)
    }

    pub fn serve(self, operation: Operation, make: impl Fn(Call<'a>) -> Status) -> Status {
        self.serve_on(Handle::NULL, operation, make)
    }

    /// `make` makes the real call at most once, and records its effect. A rerun may answer without it.
    pub fn serve_on(self, stream: Handle, operation: Operation, make: impl Fn(Call<'a>) -> Status) -> Status {
        let args = CallArgs { function: self.0.name, stream: self.stream(stream), operation };
        debug_assert_eq!(args.role(), Role::of(args.function));
        let make = || make(self.0);
        if mode::is_rerun() {
            return rerun::answer(args, self.0.real, &make);
        }
        let status = managed::around_call(args, || match operation {
            // Its own event says all.
            Operation::Launch { .. } => match make() {
                Status::SUCCESS => Status::SUCCESS,
                failure => answers::record(args, &|| failure),
            },
            Operation::Copy { .. }
            | Operation::Fill(_)
            | Operation::Wait
            | Operation::Allocate { .. }
            | Operation::Free { .. } => from_site(site_of_caller(), || answers::record(args, &make)),
            _ => answers::record(args, &make),
        });
        // These are answers to questions, or come from teardown.
        if !matches!(status, Status::SUCCESS | Status::NOT_READY | Status::NOT_FOUND | Status::DEINITIALIZED)
        {
            from_site(site_of_caller(), || {
                with_recording(|recording| recording.error(args.function, status))
            });
        }
        status
    }
}

fn site_of_caller() -> Option<SiteId> {
    let python = crate::caller::python::interpreter();
    with_recording(|recording| recording.sites.of_caller(python, &mut recording.log))?
}

/// What a hook takes first.
pub trait Entry<'a>: Sized {
    fn run(call: Call<'a>, hook: impl Fn(Self) -> Status) -> Status;
}

impl<'a> Entry<'a> for Call<'a> {
    fn run(call: Call<'a>, hook: impl Fn(Self) -> Status) -> Status {
        Undecoded(call).serve(Operation::Other, hook)
    }
}

impl<'a> Entry<'a> for Undecoded<'a> {
    fn run(call: Call<'a>, hook: impl Fn(Self) -> Status) -> Status {
        hook(Undecoded(call))
    }
}

/// A question that the shim may answer itself, and that neither the trace nor a rerun needs. Programs ask about plain
/// memory too, so its failure is no news.
#[derive(Clone, Copy)]
pub struct Unlogged<'a>(pub Call<'a>);

impl<'a> Entry<'a> for Unlogged<'a> {
    fn run(call: Call<'a>, hook: impl Fn(Self) -> Status) -> Status {
        hook(Unlogged(call))
    }
}

/// A call that is made from inside a hook goes straight to the driver.
pub fn enter(call: Call<'_>, handler: impl Fn(Call<'_>) -> Status) -> Status {
    mode::unless_nested(|| handler(Call { real: &|| drain::with_room(call.real), ..call }))
        .unwrap_or_else(call.real)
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
            recording.gpu.unlogged_calls += 1;
        });
        let status = (self.real)();
        with_recording(|recording| {
            recording.gpu.unlogged_calls -= 1;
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
