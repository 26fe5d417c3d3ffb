//! Streams and events: their numbers in the trace, and whether any still has work.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_trace::{Event, MarkerId, Order, StreamId};

use super::Recording;
use crate::interpose::driver;

const LEGACY: StreamId = StreamId(0);

thread_local! {
    static OWN_STREAM: Cell<Option<StreamId>> = const { Cell::new(None) };
}

#[derive(Default)]
pub struct Streams {
    ids: HashMap<Handle, StreamId>,
    created: u32,
    markers: HashMap<Handle, MarkerId>,
    markers_created: u32,
    /// Streams with work that the driver cannot be asked about: destroyed ones, and threads' own.
    out_of_sight: HashSet<StreamId>,
    /// Streams on which a capture began, and has not ended.
    capturing: Vec<Handle>,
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

    pub fn forget_marker(&mut self, event: Handle) {
        self.markers.remove(&event);
    }

    pub(super) fn forget_context(&mut self) {
        *self =
            Streams { created: self.created, markers_created: self.markers_created, ..Streams::default() };
    }

    pub(super) fn finished(&mut self, stream: Option<StreamId>) {
        self.out_of_sight.retain(|&other| stream.is_some_and(|stream| stream != other));
    }

    /// Asking about a stream during a capture would spoil the capture.
    fn may_ask(&self) -> bool {
        self.capturing.is_empty()
    }

    pub(super) fn is_idle(&self, stream: StreamId) -> bool {
        let handle = match stream {
            LEGACY => Some(Handle::LEGACY_STREAM),
            _ if OWN_STREAM.get() == Some(stream) => Some(Handle::PER_THREAD_STREAM),
            _ => self.ids.iter().find(|(_, id)| **id == stream).map(|(handle, _)| *handle),
        };
        self.may_ask() && handle.is_some_and(|handle| driver().is_idle(handle) == Ok(true))
    }

    /// Whether all work has finished. It never waits.
    pub(super) fn all_idle(&self) -> Result<bool, CallError> {
        if !self.may_ask() || !self.out_of_sight.iter().all(|&stream| self.is_idle(stream)) {
            return Ok(false);
        }
        let mut handles = self.ids.keys().chain([&Handle::LEGACY_STREAM]);
        handles.try_fold(true, |idle, &handle| Ok(idle && driver().is_idle(handle)?))
    }
}

impl Recording {
    pub fn create_stream(&mut self, handle: Handle, blocking: bool) {
        if self.enter_context() {
            self.new_stream(handle, blocking);
        }
    }

    fn new_stream(&mut self, handle: Handle, blocking: bool) -> StreamId {
        self.streams.created += 1;
        let stream = StreamId(self.streams.created);
        match handle {
            Handle::PER_THREAD_STREAM => OWN_STREAM.set(Some(stream)),
            _ => drop(self.streams.ids.insert(handle, stream)),
        }
        self.order(Order::StreamCreated { stream, blocking });
        stream
    }

    fn known_stream(&self, handle: Handle) -> Option<StreamId> {
        match handle {
            Handle::LEGACY_STREAM => Some(LEGACY),
            Handle::PER_THREAD_STREAM => OWN_STREAM.get(),
            _ => self.streams.ids.get(&handle).copied(),
        }
    }

    /// The stream that is being given work, unless that work is not for the trace.
    pub fn working_stream(&mut self, handle: Handle) -> Option<StreamId> {
        if !self.streams.capturing.is_empty() && driver().is_capturing(handle) || !self.enter_context() {
            return None;
        }
        let is_own = handle == Handle::PER_THREAD_STREAM;
        let stream = self.known_stream(handle).unwrap_or_else(|| self.new_stream(handle, is_own));
        if is_own {
            self.streams.out_of_sight.insert(stream);
        }
        Some(stream)
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        let Some(stream) = self.streams.ids.remove(&handle) else { return };
        if !self.streams.may_ask() || driver().is_idle(handle) != Ok(true) {
            self.streams.out_of_sight.insert(stream);
        }
        self.order(Order::StreamDestroyed(stream));
    }

    pub fn stream_finished(&mut self, handle: Handle) {
        if let Some(stream) = self.known_stream(handle).filter(|_| self.context_is_current()) {
            self.order(Order::StreamFinished(stream));
            self.host_waited(Some(stream));
        }
    }

    pub fn device_finished(&mut self) {
        if self.context_is_current() {
            self.order(Order::DeviceFinished);
            self.host_waited(None);
        }
    }

    pub fn record_marker(&mut self, event: Handle, stream: StreamId) {
        let marker = *self.streams.markers.entry(event).or_insert_with(|| {
            self.streams.markers_created += 1;
            MarkerId(self.streams.markers_created - 1)
        });
        self.order(Order::MarkerRecorded { marker, stream });
    }

    pub fn wait_for_marker(&mut self, stream: StreamId, event: Handle) {
        if let Some(&marker) = self.streams.markers.get(&event) {
            self.order(Order::StreamWaits { stream, marker });
        }
    }

    pub fn marker_finished(&mut self, event: Handle) {
        if let Some(&marker) = self.streams.markers.get(&event) {
            self.order(Order::MarkerFinished(marker));
            self.pinned.host_may_know();
            self.reclaim_idle_regions();
            self.reclaim_managed();
            self.offer_cut();
        }
    }

    pub fn host_function(&mut self, stream: StreamId) {
        self.order(Order::HostFunction(stream));
        self.pinned.host_may_know();
    }

    fn order(&mut self, order: Order) {
        self.log.event(Event::Order(order));
    }
}
