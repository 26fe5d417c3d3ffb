//! Streams and events: their numbers in the trace, and whether any still has work.

use std::cell::Cell;
use std::time::Duration;

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_trace::{ContextId, CudaEventId, StreamId};
use rustc_hash::FxHashMap;

use super::{Context, Gpu};
use crate::host::callback::{Callback, Reading};
use crate::host::memory::Rows;
use crate::real::driver;
use crate::wait::within;

/// A thread that uses more contexts than this may get a new number for a stream of its own.
const OWN_STREAMS: usize = 16;

thread_local! {
    // It has no destructor, so it is still there while the thread exits.
    static OWN: [Cell<Option<(StreamId, ContextId)>>; OWN_STREAMS] =
        const { [const { Cell::new(None) }; OWN_STREAMS] };
}

fn own_stream(context: ContextId) -> Option<StreamId> {
    let (stream, owner) = OWN.with(|own| own[context.0 as usize % OWN_STREAMS].get())?;
    (owner == context).then_some(stream)
}

#[derive(Default)]
pub struct Streams {
    pub ids: FxHashMap<Handle, (StreamId, ContextId)>,
    created: u32,
    cuda_events: FxHashMap<Handle, CudaEventId>,
    cuda_events_created: u32,
    /// Streams with work that the driver cannot be asked about: destroyed ones, and threads' own.
    pub out_of_sight: FxHashMap<StreamId, ContextId>,
    /// Streams on which a capture began, and has not ended.
    capturing: Vec<Handle>,
}

impl Streams {
    pub fn add(&mut self, handle: Handle, context: ContextId) -> StreamId {
        let stream = self.next_id();
        match handle {
            Handle::PER_THREAD_STREAM => {
                OWN.with(|own| own[context.0 as usize % OWN_STREAMS].set(Some((stream, context))));
            }
            _ => drop(self.ids.insert(handle, (stream, context))),
        }
        stream
    }

    /// Whether there has been any but the first context's default one.
    pub fn are_several(&self) -> bool {
        self.created > 0
    }

    pub fn record_cuda_event(&mut self, event: Handle) -> CudaEventId {
        *self.cuda_events.entry(event).or_insert_with(|| {
            self.cuda_events_created += 1;
            CudaEventId(self.cuda_events_created - 1)
        })
    }

    pub fn cuda_event(&self, event: Handle) -> Option<CudaEventId> {
        self.cuda_events.get(&event).copied()
    }

    pub fn begin_capture(&mut self, stream: Handle) {
        self.capturing.push(stream);
    }

    pub fn end_capture(&mut self, stream: Handle) {
        if let Some(index) = self.capturing.iter().position(|&known| known == stream)
            && !driver().is_capturing(stream)
        {
            self.capturing.swap_remove(index);
        }
    }

    pub fn forget_cuda_event(&mut self, event: Handle) {
        self.cuda_events.remove(&event);
    }

    pub fn next_id(&mut self) -> StreamId {
        self.created += 1;
        StreamId(self.created)
    }

    pub fn forget_context(&mut self, id: ContextId) {
        self.capturing.retain(|handle| self.ids.get(handle).is_some_and(|(_, owner)| *owner != id));
        self.ids.retain(|_, (_, owner)| *owner != id);
        self.out_of_sight.retain(|_, owner| *owner != id);
    }

    /// Asking about a stream during a capture would spoil the capture.
    pub fn may_ask(&self) -> bool {
        self.capturing.is_empty()
    }
}

/// What the host has waited for.
#[derive(Clone, Copy)]
pub enum Awaited {
    Stream(StreamId),
    Context(ContextId),
}

impl Gpu {
    /// A stream's context and its handle there, if the calling thread has one for it.
    pub fn locate(&self, stream: StreamId) -> Option<(&Context, Handle)> {
        let implicit = self.contexts.all.iter().find_map(|context| match stream {
            _ if context.default_stream == stream => Some((context, Handle::LEGACY_STREAM)),
            _ => (own_stream(context.id) == Some(stream)).then_some((context, Handle::PER_THREAD_STREAM)),
        });
        implicit.or_else(|| {
            let (&handle, &(_, owner)) = self.streams.ids.iter().find(|(_, (id, _))| *id == stream)?;
            Some((self.contexts.get(owner)?, handle))
        })
    }

    /// `None` if the driver cannot be asked, or has an error to report.
    pub fn is_idle(&self, stream: StreamId) -> Option<bool> {
        let (context, handle) = self.locate(stream).filter(|_| self.streams.may_ask())?;
        Context::run(context.handle, || driver().is_idle(handle)).ok()
    }

    pub fn falls_idle(&self, stream: StreamId, patience: Duration) -> bool {
        within(patience, || self.is_idle(stream) != Some(false)) && self.is_idle(stream) == Some(true)
    }

    /// Whether all of a context's work has finished. It never waits.
    pub fn context_is_idle(&self, context: &Context) -> Result<bool, CallError> {
        let mut hidden = self.streams.out_of_sight.iter().filter(|(_, owner)| **owner == context.id);
        if !self.streams.may_ask() || !hidden.all(|(&stream, _)| self.is_idle(stream) == Some(true)) {
            return Ok(false);
        }
        let created = self.streams.ids.iter().filter(|(_, (_, owner))| *owner == context.id);
        let mut handles = created.map(|(handle, _)| handle).chain([&Handle::LEGACY_STREAM]);
        Context::run(context.handle, || {
            handles.try_fold(true, |idle, &handle| Ok(idle && driver().is_idle(handle)?))
        })
    }

    pub fn all_idle(&self) -> Result<bool, CallError> {
        self.contexts.all.iter().try_fold(true, |idle, context| Ok(idle && self.context_is_idle(context)?))
    }

    /// Whether any stream that the driver can be asked about has work.
    pub fn is_seen_busy(&self) -> bool {
        let implicit = self.contexts.all.iter().flat_map(|it| [Some(it.default_stream), own_stream(it.id)]);
        let mut streams = implicit.flatten().chain(self.streams.ids.values().map(|&(stream, _)| stream));
        streams.any(|stream| self.is_idle(stream) == Some(false))
    }

    pub fn is_among(&self, stream: StreamId, awaited: Awaited) -> bool {
        match awaited {
            Awaited::Stream(other) => other == stream,
            Awaited::Context(_) if self.contexts.all.len() == 1 => true,
            Awaited::Context(id) => match self.locate(stream) {
                Some((context, _)) => context.id == id,
                None => self.streams.out_of_sight.get(&stream).is_none_or(|&owner| owner == id),
            },
        }
    }

    pub fn known_stream(&self, handle: Handle) -> Option<(StreamId, ContextId)> {
        match handle {
            Handle::LEGACY_STREAM => self.contexts.current().map(|it| (it.default_stream, it.id)),
            Handle::PER_THREAD_STREAM => {
                self.contexts.current().and_then(|it| Some((own_stream(it.id)?, it.id)))
            }
            _ => self.streams.ids.get(&handle).copied(),
        }
    }

    pub fn is_capturing(&self, handle: Handle) -> bool {
        !self.streams.capturing.is_empty() && driver().is_capturing(handle)
    }

    /// Whether a hash point on this stream would come after all work so far.
    pub fn has_all_work(&self, handle: Handle, stream: StreamId) -> bool {
        let Some(context) = self.contexts.active() else { return false };
        let mut hidden = self.streams.out_of_sight.keys().filter(|&&other| other != stream);
        let mut others = self.streams.ids.keys().filter(|&&other| other != handle);
        let ask = || -> Result<bool, CallError> {
            let is_implicit = [Handle::LEGACY_STREAM, Handle::PER_THREAD_STREAM].contains(&handle);
            Ok(others.all(|&other| driver().is_idle(other) == Ok(true))
                && (is_implicit
                    || driver().is_blocking(handle)?
                    || driver().is_idle(Handle::LEGACY_STREAM)?))
        };
        hidden.all(|&other| self.is_idle(other) == Some(true))
            && Context::run(context.handle, ask) == Ok(true)
    }

    /// `None` if the stream cannot be given the callback.
    pub fn read_in_turn(&self, rows: Rows, stream: StreamId) -> Option<Reading> {
        let ((context, handle), reading) = (self.locate(stream)?, Reading::of(rows));
        let shared = reading.clone();
        Context::run(context.handle, || Callback::once(move || _ = shared.now()).queue(handle))
            .then_some(reading)
    }
}
