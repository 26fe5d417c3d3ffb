//! Writes the tail out at a trigger, and takes the last state if the run ends there.
//!
//! | Trigger | Seen by | The program |
//! |---|---|---|
//! | A fault, a failing exit | The thread that meets it | is held |
//! | A fatal signal, `_exit` | Its handler or hook, which leaves the work to the tending thread | is held |
//! | `--timeout` | The collector | is held |
//! | A snapshot, a NaN, matching output | The collector | goes on, while a thread writes |

mod last_state;
mod remote;
mod sending;

use std::sync::atomic::{AtomicU8, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rewarp_trace::{Progress, Span, TriggerCause};

use super::contexts::Context;
use super::hash_points::drain;
use super::memory::exports::Export;
use super::memory::pages_of;
use super::results::tail::{self, Record};
use super::{Recording, within};
use crate::host;
use crate::interpose::driver;
use remote::{Outcome, Remote};
use sending::Sender;

/// For work that is still running when the program ends. After that it is taken to hang.
const PATIENCE_FOR_WORK: Duration = Duration::from_secs(1);
/// For each of the copies that are queued behind the program's work, while it goes on.
const PATIENCE_FOR_COPY: Duration = Duration::from_secs(4);
const PATIENCE_FOR_WRITER: Duration = Duration::from_secs(100);
/// A request waits this long for a launch to give the tail a closing checkpoint; a snapshot, for its own.
const GRACE: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(5));
/// A sudden end waits this long for the tending thread to begin, which needs the lock, and this long in all.
const PATIENCE_AT_END: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(45));

/// How far the work for a sudden end has got.
static SUDDEN_END: AtomicU8 = AtomicU8::new(NOT_TENDED);
const NOT_TENDED: u8 = 0;
const READY: u8 = 1;
const BEGUN: u8 = 2;
/// The causes that can be asked for, each with its state.
const ASKED: [(TriggerCause, u8); 2] = [(TriggerCause::Signal, 3), (TriggerCause::FailingExit, 4)];

/// Safe in a signal's handler: it allocates nothing and takes no lock.
pub fn at_sudden_end(cause: TriggerCause) {
    let Some(&(_, args)) = ASKED.iter().find(|(known, _)| *known == cause) else { return };
    if SUDDEN_END.compare_exchange(READY, args, Ordering::SeqCst, Ordering::SeqCst).is_ok()
        && within(PATIENCE_AT_END.0, || SUDDEN_END.load(Ordering::SeqCst) != args)
    {
        within(PATIENCE_AT_END.1, || SUDDEN_END.load(Ordering::SeqCst) != BEGUN);
    }
}

#[derive(Default)]
pub struct Triggers {
    has_ended: bool,
    writer: Option<JoinHandle<()>>,
    requested_since: Option<Instant>,
}

/// Through the program's own context, or from the host's memory.
fn read_tail(span: Span, stream: rewarp_driver::abi::Handle) -> Outcome<Vec<u8>> {
    match tail::memory().as_ref().filter(|memory| memory.holds(span)) {
        Some(memory) if memory.on_device() == 0 => Ok(host::bytes(span).to_vec()),
        Some(_) => driver().read_on(stream, span.start, span.len).map_err(|error| error.to_string()),
        None => Err("the program needed its memory".into()),
    }
}

fn send_tail_locally(sender: &mut Sender, records: &[Record], context: rewarp_driver::abi::Handle) {
    Context::run(context, || {
        // After a fault there is no stream, but the host's memory needs none.
        let stream = driver().create_stream().unwrap_or_default();
        sender.tail(records, &mut |span| read_tail(span, stream));
    });
}

impl Recording {
    /// From the tending thread.
    pub(super) fn tend_triggers(&mut self) {
        for (cause, args) in ASKED {
            if SUDDEN_END.compare_exchange(args, BEGUN, Ordering::SeqCst, Ordering::SeqCst).is_ok() {
                self.end_run(cause);
            }
        }
        self.collect_results();
        if self.triggers.writer.take_if(|writer| writer.is_finished()).is_some() {
            self.results.tail.reset();
        }
        let Some(cause) = self.log.requested_trigger() else { return };
        let waited = self.triggers.requested_since.get_or_insert_with(Instant::now).elapsed();
        let grace =
            if cause == TriggerCause::Snapshot && self.schedule.is_requested() { GRACE.1 } else { GRACE.0 };
        if cause.ends_run() {
            self.end_run(cause);
        } else if waited > grace || cause != TriggerCause::Snapshot && !self.results.tail.is_running() {
            if self.results.tail.is_running() && self.managed.is_empty() {
                self.hash_point_if_idle(false);
            }
            self.write_tail(cause);
        }
    }

    /// With the first launch there is something to save.
    pub(super) fn arm_triggers(&self) {
        let _ = SUDDEN_END.compare_exchange(NOT_TENDED, READY, Ordering::SeqCst, Ordering::SeqCst);
    }

    pub(super) fn disarm_triggers(&self) {
        SUDDEN_END.store(NOT_TENDED, Ordering::SeqCst);
    }

    /// Nothing else would check the end of the tail, so it gets a rolling checkpoint first.
    pub(super) fn trigger_that_closes_tail(&self) -> Option<TriggerCause> {
        let is_closing = |cause: &TriggerCause| !cause.ends_run() && self.triggers.writer.is_none();
        self.results.tail.is_running().then(|| self.log.requested_trigger().filter(is_closing)).flatten()
    }

    fn begin_trigger(&mut self, cause: TriggerCause) -> Option<Sender> {
        self.log.take_trigger(cause);
        self.triggers.requested_since = None;
        let mut sender = Sender::new(self.log.hash_point_lane()?, cause);
        sender.notes.extend(self.results.tail.trouble.map(|trouble| format!("there is no tail: {trouble}")));
        Some(sender)
    }

    /// While the program goes on. If an earlier trigger is still being written, the request stays.
    pub(super) fn write_tail(&mut self, cause: TriggerCause) {
        if self.triggers.writer.is_some() {
            return;
        }
        self.flush_results(false);
        let (Some(mut sender), end) = (self.begin_trigger(cause), self.results.launches) else { return };
        let Some(batches) = self.results.batches.as_ref().filter(|batches| !batches.is_dead) else {
            return sender.end(end);
        };
        let (mut records, context) = (self.results.tail.lasting_records(), batches.context);
        let (unended, stamps) = (batches.unended_numbers(), batches.waiter.stamps.clone());
        let write = move || {
            if unended.iter().all(|&batch| within(PATIENCE_FOR_COPY, || stamps.has_ended(batch))) {
                records.retain(|record| !record.is_void());
                send_tail_locally(&mut sender, &records, context);
            } else {
                sender.notes.push("the tail was not written, since the GPU did not get to its end".into());
            }
            // The results that go to the disk have to be there by the end too. Whoever has the lock may be waiting
            // for this thread, and then sends them itself.
            within(GRACE.0, || {
                crate::call::try_with_recording(|recording| recording.flush_results(false)).is_some()
            });
            sender.end(end);
        };
        self.triggers.writer = host::spawn(write).ok();
        self.results.tail.is_frozen = self.triggers.writer.is_some();
    }

    pub(super) fn await_tail_writer(&mut self) {
        if let Some(writer) = self.triggers.writer.take() {
            within(PATIENCE_FOR_WRITER, || writer.is_finished());
            self.results.tail.reset();
        }
    }

    /// At an exit that is no failure, what has been asked for is still written.
    pub(super) fn finish_triggers(&mut self) {
        self.disarm_triggers();
        if self.results.tail.is_running() {
            self.log.await_collector();
        }
        self.await_tail_writer();
        if let Some(cause) = self.log.requested_trigger().filter(|cause| !cause.ends_run()) {
            self.write_tail(cause);
            self.await_tail_writer();
        }
        self.flush_results(false);
    }

    /// It holds the program. Only the first call does anything but answer.
    pub(super) fn end_run(&mut self, mut cause: TriggerCause) {
        if self.results.launches == 0 || std::mem::replace(&mut self.triggers.has_ended, true) {
            let sender = (cause == TriggerCause::Timeout).then(|| self.begin_trigger(cause)).flatten();
            return sender.into_iter().for_each(|sender| sender.end(0));
        }
        let mut idle = Ok(false);
        if cause != TriggerCause::Fault {
            within(PATIENCE_FOR_WORK, || {
                idle = self.all_idle();
                idle != Ok(false)
            });
        }
        if let Some(error) = idle.err().filter(|error| error.status.is_fault()) {
            self.own_call_failed(error);
            // A request that is left gets its answer from the next call.
            cause = TriggerCause::Fault;
        }
        let is_idle = idle == Ok(true) && self.unlogged_calls == 0;
        self.results.batches.iter_mut().for_each(|batches| batches.is_dead = cause == TriggerCause::Fault);
        self.log.take_trigger(cause);
        self.await_tail_writer();
        drain::stop();
        self.follow_up();
        if is_idle {
            self.settle();
        }
        let progress = Progress { is_idle, ..self.results.progress() };
        let records = self.results.batches.as_ref().map(|batches| self.results.tail.good_records(batches));
        let end = progress.unended.unwrap_or(self.results.launches);
        self.flush_results(cause == TriggerCause::Fault);
        if let Some(mut sender) = self.begin_trigger(cause) {
            self.save(&mut sender, cause, progress, &records.unwrap_or_default());
            sender.end(end);
        }
        self.disarm_triggers();
    }

    fn save(&mut self, sender: &mut Sender, cause: TriggerCause, progress: Progress, records: &[Record]) {
        let is_faulted = cause == TriggerCause::Fault;
        let pieces: Vec<_> = tail::memory().iter().flat_map(tail::Memory::device_pieces).collect();
        let tail_needs_remote = is_faulted && !pieces.is_empty() && !records.is_empty();
        // The emulator cannot give a handle while a kernel runs.
        let wants_state =
            self.takes_last_state() && (progress.is_idle || is_faulted || !super::is_emulated());
        let mut remotes = match tail_needs_remote || wants_state && !progress.is_idle {
            true => self.contexts.all.iter().map(|context| Remote::start(context.device)).collect(),
            false => Ok(Vec::new()),
        };
        if wants_state {
            let saved = remotes.as_mut().map_err(|cause| cause.clone()).and_then(|remotes| {
                for (span, export) in if progress.is_idle { Vec::new() } else { self.exported() } {
                    let mut owners = self.contexts.all.iter().zip(&mut *remotes);
                    let owner = owners.find(|(context, _)| context.spans.covers(span));
                    owner.into_iter().for_each(|(_, remote)| remote.open(span, export));
                }
                self.send_last_state(sender, remotes, progress)
            });
            sender.notes.extend(saved.err().map(|cause| format!("there is no last state: {cause}")));
        }
        match (remotes.as_mut().map(|remotes| remotes.first_mut()), &self.results.batches) {
            (Ok(Some(remote)), _) if tail_needs_remote => {
                pieces.into_iter().for_each(|piece| remote.open(piece, Export::Virtual));
                sender.tail(records, &mut |span| remote.read(&pages_of(&[span])));
            }
            (Err(cause), _) if tail_needs_remote => sender.notes.push(format!("the tail is lost: {cause}")),
            (_, Some(batches)) if !records.is_empty() => send_tail_locally(sender, records, batches.context),
            _ => {}
        }
    }
}
