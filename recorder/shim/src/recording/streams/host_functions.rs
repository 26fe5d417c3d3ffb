//! Host functions, which run in stream order and may fill the memory that later work reads.
//!
//! In a stream, work that takes inputs from the host first waits for the functions before it. A graph is
//! queued whole, so there each function runs through a relay that copies that memory as the function left
//! it, and the graph is logged once it has run.

use std::ffi::c_void;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rewarp_driver::abi::{Handle, HostNode};
use rewarp_trace::{Event, Origin, Rect, Span, StreamId};

use crate::host;
use crate::interpose::driver;
use crate::recording::Recording;
use crate::recording::contexts::Context;
use crate::recording::copies::gather;

/// A function may be waiting for the very thread that waits for it.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_FOR_GRAPH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HostFunctions {
    /// Streams that may have one that has not run.
    pending: Vec<StreamId>,
    /// While a graph is being logged: what its latest function left.
    left: Vec<(Span, Vec<u8>)>,
}

pub struct Relay {
    node: Handle,
    program: HostNode,
    spans: Vec<Span>,
    left: OnceLock<Vec<Vec<u8>>>,
}

impl HostFunctions {
    pub fn queued(&mut self, stream: StreamId) {
        self.pending.extend((!self.pending.contains(&stream)).then_some(stream));
    }

    pub fn are_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn left_in(&self, span: Span) -> Option<&[u8]> {
        let (around, bytes) = self.left.iter().find(|(around, _)| around.covers(span))?;
        bytes.get((span.start - around.start) as usize..)?.get(..span.len as usize)
    }

    pub fn graph_logged(&mut self) {
        self.left.clear();
    }
}

impl Relay {
    /// For the next launch of `exec`. It is freed by [`Recording::relayed`], once it has run.
    pub fn install(
        exec: Handle,
        node: Handle,
        program: HostNode,
        spans: Vec<Span>,
    ) -> Option<Pin<Box<Relay>>> {
        let relay = Box::pin(Relay { node, program, spans, left: OnceLock::new() });
        let data = std::ptr::from_ref(&*relay) as usize;
        driver()
            .set_host_function(exec, node, HostNode { function: Some(run), data })
            .is_ok()
            .then_some(relay)
    }

    /// Launches that are already queued keep the relay.
    pub fn uninstall(&self, exec: Handle) {
        let _ = driver().set_host_function(exec, self.node, self.program);
    }

    pub fn is_for(&self, node: Handle) -> bool {
        self.node == node
    }
}

#[allow(unsafe_code)]
unsafe extern "C" fn run(relay: *mut c_void) {
    // SAFETY: the data is the relay, which lives until its graph has run; and the function is the program's,
    // with its own data.
    let relay = unsafe {
        let relay = &*relay.cast::<Relay>();
        relay.program.function.inspect(|function| function(relay.program.data as *mut c_void));
        relay
    };
    relay.left.get_or_init(|| relay.spans.iter().map(|&span| host::bytes(span).to_vec()).collect());
}

/// Rows of the host's memory, which a function of the shim's reads in a stream's turn.
#[derive(Clone)]
pub struct Reading(Arc<(Rect, OnceLock<Vec<u8>>)>);

impl Reading {
    pub fn of(rows: Rect) -> Self {
        Reading(Arc::new((rows, OnceLock::new())))
    }

    pub fn rows(&self) -> Rect {
        self.0.0
    }

    /// If the stream has not got there, they are read at once.
    pub fn now(&self) -> &[u8] {
        let (rows, bytes) = &*self.0;
        bytes.get_or_init(|| gather(*rows).into_owned())
    }
}

#[allow(unsafe_code)]
unsafe extern "C" fn read(reading: *mut c_void) {
    // SAFETY: the data is a count of a `Reading`'s that was given up for this one call.
    Reading(unsafe { Arc::from_raw(reading.cast()) }).now();
}

impl Recording {
    #[allow(unsafe_code)]
    pub(crate) fn read_in_turn(&self, rows: Rect, stream: StreamId) -> Option<Reading> {
        let ((context, handle), Reading(shared)) = (self.locate(stream)?, Reading::of(rows));
        let data = Arc::into_raw(shared.clone()).cast_mut().cast();
        // SAFETY: `read` takes this data, and freeing pinned memory waits for the streams.
        let queue = || unsafe { driver().cuLaunchHostFunc(handle, read as *mut c_void, data) };
        Context::run(context.handle, queue).is_ok().then_some(Reading(shared))
    }

    /// Before inputs for `stream` are read from the host's memory. True if a function may just have changed it.
    pub(crate) fn await_host_functions(&mut self, stream: StreamId) -> bool {
        if self.host_functions.pending.is_empty() || self.held.holds(stream) {
            return false;
        }
        // An event may make this stream wait for another's function.
        let has_waited = self.falls_idle(stream, PATIENCE);
        let mut pending = std::mem::take(&mut self.host_functions.pending);
        pending.retain(|&other| has_waited && self.is_idle(other) == Some(false));
        self.host_functions.pending = pending;
        has_waited
    }

    /// The host has waited for these streams, so what their functions did counts as the host's own doing.
    pub(crate) fn host_functions_ran(&mut self, has_finished: impl Fn(&Self, StreamId) -> bool) -> bool {
        let mut pending = std::mem::take(&mut self.host_functions.pending);
        let count = pending.len();
        pending.retain(|&stream| !has_finished(self, stream));
        self.host_functions.pending = pending;
        self.host_functions.pending.len() < count
    }

    /// Waits for a graph with relays. If that takes too long, they are left to it for good.
    pub(crate) fn relayed(&mut self, relays: Vec<Pin<Box<Relay>>>, stream: StreamId) -> Vec<Pin<Box<Relay>>> {
        if crate::recording::within(PATIENCE_FOR_GRAPH, || self.is_idle(stream) != Some(false))
            && self.streams.may_ask()
        {
            return relays;
        }
        relays.leak();
        self.unsupported("what a graph's host node wrote, since the graph took too long");
        Vec::new()
    }

    /// At a host node's place in the log. The first `regions` of its spans are ones that kernels reach.
    pub(crate) fn log_left(&mut self, relay: &mut Relay, regions: usize, stream: StreamId) {
        let left: Vec<_> = relay.spans.iter().copied().zip(relay.left.take().unwrap_or_default()).collect();
        for (span, bytes) in left.iter().take(regions) {
            let to = (*span).into();
            self.before_writing(to);
            self.work_with(stream, bytes, |data| Event::Write { to, data, origin: Origin::Host });
        }
        self.host_functions.left = left;
    }
}
