//! Streams and events: their numbers in the trace, and whether any still has work.

mod chaos;
mod deliveries;
pub(crate) mod host_functions;
mod marks;
mod turns;
pub(crate) mod waits;

use std::cell::Cell;
use std::time::Duration;

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_trace::{ContextId, CudaEventId, Event, Order, StreamId};
use rustc_hash::FxHashMap;

use super::contexts::Context;
use super::{Recording, relaxed, within};
use crate::interpose::driver;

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
    pub(super) ids: FxHashMap<Handle, (StreamId, ContextId)>,
    created: u32,
    /// Each with the stream that it was last recorded on.
    cuda_events: FxHashMap<Handle, (CudaEventId, StreamId)>,
    cuda_events_created: u32,
    /// Streams with work that the driver cannot be asked about: destroyed ones, and threads' own.
    pub(super) out_of_sight: FxHashMap<StreamId, ContextId>,
    /// Streams on which a capture began, and has not ended.
    capturing: Vec<Handle>,
    pub(super) turns: turns::Turns,
    pub(super) deliveries: deliveries::Deliveries,
    marks: marks::Marks,
    chaos: Option<chaos::Chaos>,
}

impl Streams {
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

    pub(super) fn next_id(&mut self) -> StreamId {
        self.created += 1;
        StreamId(self.created)
    }

    pub(super) fn forget_context(&mut self, id: ContextId) {
        self.capturing.retain(|handle| self.ids.get(handle).is_some_and(|(_, owner)| *owner != id));
        self.ids.retain(|_, (_, owner)| *owner != id);
        self.out_of_sight.retain(|_, owner| *owner != id);
        if self.marks.forget_context(id) {
            self.deliveries = Default::default();
        }
    }

    /// Asking about a stream during a capture would spoil the capture.
    pub(super) fn may_ask(&self) -> bool {
        self.capturing.is_empty()
    }
}

/// What the host has waited for.
#[derive(Clone, Copy)]
pub enum Awaited {
    Stream(StreamId),
    Context(ContextId),
}

impl Recording {
    /// A stream's context and its handle there, if the calling thread has one for it.
    pub(super) fn locate(&self, stream: StreamId) -> Option<(&Context, Handle)> {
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
    pub(super) fn is_idle(&self, stream: StreamId) -> Option<bool> {
        let (context, handle) = self.locate(stream).filter(|_| self.streams.may_ask())?;
        Context::run(context.handle, || driver().is_idle(handle)).ok()
    }

    pub(super) fn falls_idle(&self, stream: StreamId, patience: Duration) -> bool {
        within(patience, || self.is_idle(stream) != Some(false)) && self.is_idle(stream) == Some(true)
    }

    /// Whether all of a context's work has finished. It never waits.
    pub(super) fn context_is_idle(&self, context: &Context) -> Result<bool, CallError> {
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

    pub(super) fn all_idle(&self) -> Result<bool, CallError> {
        self.contexts.all.iter().try_fold(true, |idle, context| Ok(idle && self.context_is_idle(context)?))
    }

    /// Whether any stream that the driver can be asked about has work.
    pub(super) fn is_seen_busy(&self) -> bool {
        let implicit = self.contexts.all.iter().flat_map(|it| [Some(it.default_stream), own_stream(it.id)]);
        let mut streams = implicit.flatten().chain(self.streams.ids.values().map(|&(stream, _)| stream));
        streams.any(|stream| self.is_idle(stream) == Some(false))
    }

    pub(super) fn is_among(&self, stream: StreamId, awaited: Awaited) -> bool {
        match awaited {
            Awaited::Stream(other) => other == stream,
            Awaited::Context(_) if self.contexts.all.len() == 1 => true,
            Awaited::Context(id) => match self.locate(stream) {
                Some((context, _)) => context.id == id,
                None => self.streams.out_of_sight.get(&stream).is_none_or(|&owner| owner == id),
            },
        }
    }

    pub fn create_stream(&mut self, handle: Handle, blocking: bool) {
        if self.enter_context() {
            self.new_stream(handle, blocking);
        }
    }

    /// In the active context.
    fn new_stream(&mut self, handle: Handle, blocking: bool) -> Option<StreamId> {
        let (context, stream) = (self.contexts.active()?.id, self.streams.next_id());
        match handle {
            Handle::PER_THREAD_STREAM => {
                OWN.with(|own| own[context.0 as usize % OWN_STREAMS].set(Some((stream, context))));
            }
            _ => drop(self.streams.ids.insert(handle, (stream, context))),
        }
        self.log_order(Order::StreamCreated { stream, blocking });
        Some(stream)
    }

    pub(super) fn known_stream(&self, handle: Handle) -> Option<(StreamId, ContextId)> {
        match handle {
            Handle::LEGACY_STREAM => self.contexts.current().map(|it| (it.default_stream, it.id)),
            Handle::PER_THREAD_STREAM => {
                self.contexts.current().and_then(|it| Some((own_stream(it.id)?, it.id)))
            }
            _ => self.streams.ids.get(&handle).copied(),
        }
    }

    pub(super) fn is_capturing(&self, handle: Handle) -> bool {
        !self.streams.capturing.is_empty() && driver().is_capturing(handle)
    }

    /// The stream that is being given work, unless that work is not for the trace. Its context becomes the
    /// active one.
    pub fn working_stream(&mut self, handle: Handle) -> Option<StreamId> {
        if self.is_capturing(handle) {
            return None;
        }
        let is_own = handle == Handle::PER_THREAD_STREAM;
        let (stream, context) = self.known_stream(handle).or_else(|| {
            let has_context = match handle {
                Handle::LEGACY_STREAM | Handle::PER_THREAD_STREAM => self.enter_context(),
                _ => self.enter(relaxed(|| driver().context_of(handle)).ok()?),
            };
            has_context.then_some(())?;
            self.known_stream(handle)
                .or_else(|| self.new_stream(handle, is_own).and(self.known_stream(handle)))
        })?;
        self.activate(context);
        if is_own {
            self.streams.out_of_sight.insert(stream, context);
        }
        Some(stream)
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        let Some(&(stream, context)) = self.streams.ids.get(&handle) else { return };
        if !self.streams.may_ask() || driver().is_idle(handle) != Ok(true) {
            self.streams.out_of_sight.insert(stream, context);
            self.mark_if_unmarked(stream);
        } else {
            self.streams.turns.forget(stream);
        }
        self.streams.ids.remove(&handle);
        self.order(stream, Order::StreamDestroyed(stream));
    }

    pub fn stream_finished(&mut self, handle: Handle) {
        if let Some((stream, _)) = self.known_stream(handle) {
            self.release_held_for(stream);
            self.log_order(Order::StreamFinished(stream));
            self.host_waited(Awaited::Stream(stream));
        }
    }

    /// A null context is the calling thread's.
    pub fn device_finished(&mut self, context: Handle) {
        let known = self.contexts.with_handle(context).or_else(|| self.contexts.current());
        if let Some(id) = known.filter(|it| [it.handle, Handle::NULL].contains(&context)).map(|it| it.id) {
            self.release_held();
            self.activate(id);
            self.log_order(Order::DeviceFinished);
            self.host_waited(Awaited::Context(id));
        }
    }

    /// The host has waited, and has not yet got control back.
    pub(super) fn host_waited(&mut self, awaited: Awaited) {
        self.finish_exchanges();
        self.check_arrivals(awaited);
        if self.host_functions_ran(|recording, stream| recording.is_among(stream, awaited)) {
            self.managed.host_had_a_turn();
        }
        self.reclaim_pinned(Some(awaited));
        self.streams.out_of_sight.retain(|&stream, &mut owner| match awaited {
            Awaited::Stream(done) => stream != done,
            Awaited::Context(done) => owner != done,
        });
        self.reclaim_managed_from(Some(awaited), None);
        self.offer_hash_point();
    }

    pub fn record_cuda_event(&mut self, event: Handle, stream: StreamId) {
        let &mut (cuda_event, ref mut last) = self.streams.cuda_events.entry(event).or_insert_with(|| {
            self.streams.cuda_events_created += 1;
            (CudaEventId(self.streams.cuda_events_created - 1), stream)
        });
        *last = stream;
        self.order(stream, Order::CudaEventRecorded { cuda_event, stream });
    }

    pub fn wait_for_cuda_event(&mut self, stream: StreamId, event: Handle) {
        if let Some(&(cuda_event, leader)) = self.streams.cuda_events.get(&event) {
            self.managed.follow(leader, stream);
            self.order(stream, Order::StreamWaits { stream, cuda_event });
        }
    }

    pub fn cuda_event_finished(&mut self, event: Handle) {
        if let Some(&(cuda_event, stream)) = self.streams.cuda_events.get(&event) {
            self.release_held_up_to(cuda_event);
            self.log_order(Order::CudaEventFinished(cuda_event));
            self.pinned.host_may_know();
            self.reclaim_pinned(None);
            self.reclaim_managed_from(None, Some(stream));
            self.offer_hash_point();
        }
    }

    pub fn host_function(&mut self, stream: StreamId) {
        self.order(stream, Order::HostFunction(stream));
        self.pinned.host_may_know();
        self.streams.deliveries.forget_sources();
        self.host_functions.queued(stream);
        self.watched.indirect.forget_looks();
    }

    fn order(&mut self, stream: StreamId, order: Order) {
        self.follow_order(order);
        self.work(stream, Event::Order(order));
    }
}
