//! What the shim knows of the program, and the events that it makes of that. Each file below adds the
//! methods for one subject.

pub mod answers;
mod contexts;
pub mod copies;
pub mod graphs;
pub mod hash_points;
pub mod launches;
mod log;
pub mod memory;
pub mod modules;
mod results;
mod sites;
mod streams;
pub mod triggers;

use std::time::{Duration, Instant, SystemTime};

use rewarp_driver::abi::CAPTURE_MODE_RELAXED;
use rewarp_driver::{CallError, Status};
use rewarp_trace::{Ending, Event, TriggerCause};

use crate::interpose::driver;

/// Set by `rewarp record` when the driver is the emulator.
const EMULATED_VARIABLE: &str = "REWARP_EMULATED";

#[derive(Default)]
pub struct Recording {
    pub conditionals: graphs::conditionals::Conditionals,
    pub exports: memory::exports::Exports,
    pub graphs: graphs::Graphs,
    pub modules: modules::Modules,
    pub peers: memory::peers::Peers,
    pub streams: streams::Streams,
    /// Calls that other threads have made and not yet logged.
    pub unlogged_calls: u32,
    log: log::Log,
    answers: answers::Answers,
    arrays: memory::arrays::Arrays,
    arrivals: answers::arrivals::Arrivals,
    contexts: contexts::Contexts,
    exchanges: memory::exchanges::Exchanges,
    held: streams::waits::Held,
    host_functions: streams::host_functions::HostFunctions,
    managed: memory::managed::Regions,
    memory: memory::Memory,
    pinned: memory::pinned::Downloads,
    pointers: memory::reach::StoredPointers,
    hash_points: hash_points::HashPoints,
    results: results::Results,
    triggers: triggers::Triggers,
    schedule: hash_points::schedule::Schedule,
    sites: sites::Sites,
    /// The last launch's, to save the next an allocation.
    spare_parameters: Vec<u8>,
    watched: memory::watched::Regions,
}

pub fn is_emulated() -> bool {
    std::env::var_os(EMULATED_VARIABLE).is_some()
}

impl Recording {
    pub fn unsupported(&mut self, call: &str) {
        self.log.event(Event::Unsupported { call: call.into() });
    }

    pub fn error(&mut self, call: &str, status: Status) {
        if status.is_fault() {
            self.release_held();
            self.finish_marks();
            self.context_faulted();
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_micros() as u64);
        self.log.event(Event::Clock(now));
        self.log.event(Event::Error { call: call.into(), code: status.0 });
        if status.is_fault() && call.starts_with("cu") {
            crate::host::checkpoint::take_at_fault();
        }
        if status.is_fault() {
            self.end_run(TriggerCause::Fault);
        }
    }

    pub fn abandon(&mut self, reason: &str) {
        self.log.event(Event::End(Ending::Abandoned(reason.into())));
        crate::call::stop();
    }

    fn own_call_failed(&mut self, error: CallError) {
        match error.status {
            Status::DEINITIALIZED => {}
            status if status.is_fault() => self.error("the recorder's check", status),
            _ => self.abandon(&error.to_string()),
        }
    }

    /// Whether a hash point needs [`Recording::settle`], and so an idle GPU. Otherwise it may be queued among the work.
    fn hash_point_needs_idle_gpu(&self) -> bool {
        !(self.managed.is_empty() && self.exchanges.is_empty() && self.held.is_empty())
            || self.memory.has_arrays()
            || self.contexts.all.len() != 1
    }

    /// With the GPU idle: logs all that is still owed, so that the trace describes what memory holds now.
    fn settle(&mut self) {
        self.release_held();
        self.finish_exchanges();
        self.settle_managed();
        self.settle_arrays();
    }

    /// A checkpoint gives replay its own view of memory that others write to.
    fn checkpoint_taken(&mut self) {
        self.watched.forget_contents();
    }
}

/// Without this, a call of the shim's own would spoil a stream capture anywhere in the process.
fn relaxed<T>(action: impl FnOnce() -> T) -> T {
    let before = driver().exchange_capture_mode(CAPTURE_MODE_RELAXED);
    let result = action();
    let _ = before.and_then(|mode| driver().exchange_capture_mode(mode));
    result
}

/// Whether `is_over` came true in time. The GPU may be waiting for this very thread, so every wait has an end.
fn within(patience: Duration, mut is_over: impl FnMut() -> bool) -> bool {
    const SPIN: Duration = Duration::from_millis(1);
    let began = Instant::now();
    while !is_over() {
        match began.elapsed() {
            waited if waited > patience => return false,
            waited if waited > SPIN => std::thread::sleep(Duration::from_micros(100)),
            _ => std::thread::yield_now(),
        }
    }
    true
}
