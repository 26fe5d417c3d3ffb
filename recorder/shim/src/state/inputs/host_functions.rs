//! Host functions, which run in stream order and may fill the memory that later work reads.
//!
//! In a stream, work that takes inputs from the host first waits for the functions before it. A graph is
//! queued whole, so there each function runs through a relay that copies that memory as the function left
//! it, and the graph is logged once it has run.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use rewarp_driver::abi::Handle;
use rewarp_trace::{Event, Origin, Rect, StreamId};

use super::Inputs;
use crate::host::callback::{Callback, Reading};
use crate::host::memory::Rows;
use crate::pager::{self, journal::Entry};
use crate::state::gpu::Awaited;
use crate::wait::within;

/// A function may be waiting for the very thread that waits for it.
const PATIENCE: Duration = Duration::from_secs(2);
const PATIENCE_FOR_GRAPH: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct HostFunctions {
    /// Streams that may have one that has not run.
    pending: Vec<StreamId>,
    /// While a graph is being logged: what its latest function left.
    left: Vec<Reading>,
}

pub struct Relay {
    pub node: Handle,
    program: Callback,
    readings: Vec<Reading>,
    /// What the pager had to tell when the function had run.
    paging: Arc<Mutex<Vec<Entry<'static>>>>,
}

impl HostFunctions {
    pub fn queued(&mut self, stream: StreamId) {
        self.pending.extend((!self.pending.contains(&stream)).then_some(stream));
    }

    pub fn are_pending(&self) -> bool {
        !self.pending.is_empty()
    }

    pub fn left_in(&self, rect: Rect) -> Option<&[u8]> {
        self.left.iter().find(|it| *it.rows() == rect).and_then(Reading::taken)
    }

    pub fn graph_logged(&mut self) {
        self.left.clear();
    }
}

impl Relay {
    /// For the next launch of `exec`.
    pub fn install(exec: Handle, node: Handle, program: Callback, rows: Vec<Rows>) -> Option<Relay> {
        let readings: Vec<_> = rows.into_iter().map(Reading::of).collect();
        let paging = Arc::new(Mutex::default());
        let (shared, journal) = (readings.clone(), paging.clone());
        let relay = Callback::once(move || {
            program.call();
            shared.iter().for_each(|reading| _ = reading.now());
            if let Some(mut entries) = journal.lock().ok().filter(|_| pager::is_active()) {
                *entries = pager::with(|pager| pager.journal.take());
            }
        });
        relay.put_in(exec, node).then_some(Relay { node, program, readings, paging })
    }

    /// Launches that are already queued keep the relay.
    pub fn uninstall(&self, exec: Handle) {
        self.program.put_in(exec, self.node);
    }
}

impl Inputs<'_> {
    /// Before inputs for `stream` are read from the host's memory.
    pub fn await_host_functions(&mut self, stream: StreamId) {
        // An event may make this stream wait for another's function. Another thread's own stream cannot be asked about, and
        // stays for that thread to wait for.
        let is_known = |other| other == stream || self.gpu.is_idle(other).is_some();
        if !self.state.host_functions.pending.iter().copied().any(is_known) || self.state.held.holds(stream) {
            return;
        }
        let has_waited = self.gpu.falls_idle(stream, PATIENCE);
        self.state.host_functions.pending.retain(|&other| match self.gpu.is_idle(other) {
            Some(is_idle) => has_waited && !is_idle,
            None => other != stream,
        });
        self.log_journal();
    }

    pub fn host_functions_ran(&mut self, awaited: Awaited) {
        // Another thread may have queued one after the wait began. The pager can tell, even on that thread's own stream.
        if self.state.host_functions.are_pending() && !pager::has_waiting_work() {
            self.state.host_functions.pending.retain(|&stream| !self.gpu.is_among(stream, awaited));
        }
    }

    /// Waits for a graph with relays.
    pub fn relayed(&mut self, relays: Vec<Relay>, stream: StreamId) -> Vec<Relay> {
        if within(PATIENCE_FOR_GRAPH, || self.gpu.is_idle(stream) != Some(false))
            && self.gpu.streams.may_ask()
        {
            return relays;
        }
        self.log.unsupported("what a graph's host node wrote, since the graph took too long");
        Vec::new()
    }

    /// At a host node's place in the log. The first `regions` of its readings are regions that kernels reach.
    pub fn log_left(&mut self, relay: &Relay, regions: usize, stream: StreamId) {
        for reading in relay.readings.iter().take(regions) {
            let (to, Some(bytes)) = (*reading.rows(), reading.taken()) else { continue };
            self.before_writing(to);
            self.work_with(stream, bytes, |data| Event::Write { to, data, origin: Origin::Host });
        }
        let entries = relay.paging.lock().map(|mut it| std::mem::take(&mut *it));
        entries.into_iter().flatten().for_each(|entry| self.log_paging(entry));
        self.state.host_functions.left.clone_from(&relay.readings);
    }
}
