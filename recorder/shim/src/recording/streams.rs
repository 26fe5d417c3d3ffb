//! What the program does with streams and events, and what follows from its waits.

use rewarp_driver::abi::Handle;
use rewarp_trace::{Event, Order, StreamId};

use super::Recording;
use crate::real::{driver, relaxed};
use crate::state::gpu::Awaited;

impl Recording {
    pub fn create_stream(&mut self, handle: Handle, blocking: bool) {
        if self.enter_context() {
            self.new_stream(handle, blocking);
        }
    }

    /// In the active context.
    fn new_stream(&mut self, handle: Handle, blocking: bool) -> Option<StreamId> {
        let stream = self.gpu.streams.add(handle, self.gpu.contexts.active()?.id);
        self.timeline().log_order(Order::StreamCreated { stream, blocking });
        Some(stream)
    }

    /// The stream that is being given work, unless that work is not for the trace. Its context becomes the
    /// active one.
    pub fn working_stream(&mut self, handle: Handle) -> Option<StreamId> {
        if self.gpu.is_capturing(handle) {
            return None;
        }
        let is_own = handle == Handle::PER_THREAD_STREAM;
        let (stream, context) = self.gpu.known_stream(handle).or_else(|| {
            let has_context = match handle {
                Handle::LEGACY_STREAM | Handle::PER_THREAD_STREAM => self.enter_context(),
                _ => self.enter(relaxed(|| driver().context_of(handle)).ok()?),
            };
            has_context.then_some(())?;
            self.gpu
                .known_stream(handle)
                .or_else(|| self.new_stream(handle, is_own).and(self.gpu.known_stream(handle)))
        })?;
        self.gpu.activate(context, &mut self.log);
        if is_own {
            self.gpu.streams.out_of_sight.insert(stream, context);
        }
        Some(stream)
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        let Some(&(stream, context)) = self.gpu.streams.ids.get(&handle) else { return };
        if !self.gpu.streams.may_ask() || driver().is_idle(handle) != Ok(true) {
            self.gpu.streams.out_of_sight.insert(stream, context);
            self.timeline().mark_if_unmarked(stream);
        } else {
            self.timeline.turns.forget(stream);
        }
        self.gpu.streams.ids.remove(&handle);
        self.order(stream, Order::StreamDestroyed(stream));
    }

    pub fn stream_finished(&mut self, handle: Handle) {
        if let Some((stream, _)) = self.gpu.known_stream(handle) {
            self.inputs().release_held_for(stream);
            self.timeline().log_order(Order::StreamFinished(stream));
            self.host_waited(Awaited::Stream(stream));
        }
    }

    /// A null context is the calling thread's.
    pub fn device_finished(&mut self, context: Handle) {
        let known = self.gpu.contexts.with_handle(context).or_else(|| self.gpu.contexts.current());
        if let Some(id) = known.filter(|it| [it.handle, Handle::NULL].contains(&context)).map(|it| it.id) {
            self.inputs().release_held();
            self.gpu.activate(id, &mut self.log);
            self.timeline().log_order(Order::DeviceFinished);
            self.host_waited(Awaited::Context(id));
        }
    }

    /// The host has waited, and has not yet got control back.
    pub(super) fn host_waited(&mut self, awaited: Awaited) {
        self.inputs().finish_exchanges();
        self.inputs().check_arrivals(awaited);
        self.inputs().host_functions_ran(awaited);
        self.inputs().reclaim_pinned(Some(awaited));
        self.gpu.streams.out_of_sight.retain(|&stream, &mut owner| match awaited {
            Awaited::Stream(done) => stream != done,
            Awaited::Context(done) => owner != done,
        });
        self.offer_hash_point();
    }

    pub fn record_cuda_event(&mut self, event: Handle, stream: StreamId) {
        let cuda_event = self.gpu.streams.record_cuda_event(event);
        self.order(stream, Order::CudaEventRecorded { cuda_event, stream });
    }

    pub fn wait_for_cuda_event(&mut self, stream: StreamId, event: Handle) {
        if let Some(cuda_event) = self.gpu.streams.cuda_event(event) {
            self.order(stream, Order::StreamWaits { stream, cuda_event });
        }
    }

    pub fn cuda_event_finished(&mut self, event: Handle) {
        if let Some(cuda_event) = self.gpu.streams.cuda_event(event) {
            self.inputs().release_held_up_to(cuda_event);
            self.timeline().log_order(Order::CudaEventFinished(cuda_event));
            self.inputs.downloads.host_may_know();
            self.inputs().reclaim_pinned(None);
            self.offer_hash_point();
        }
    }

    pub fn host_function(&mut self, stream: StreamId) {
        self.order(stream, Order::HostFunction(stream));
        self.inputs.downloads.host_may_know();
        self.timeline.deliveries.forget_sources();
        self.inputs.host_functions.queued(stream);
        self.inputs.indirect.forget_looks();
    }

    fn order(&mut self, stream: StreamId, order: Order) {
        self.timeline().follow_order(order);
        self.inputs().work(stream, Event::Order(order));
    }
}
