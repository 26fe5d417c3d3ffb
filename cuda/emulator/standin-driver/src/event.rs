//! Events, which mark a moment of a stream for the host, other streams and other processes.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;

use crate::context::Context;
use crate::sharing::SharedPages;
use crate::stream::Ticket;
use crate::{Result, capture, host, lock, require};

/// The counters that the processes with one event share: its records so far, and those that streams have reached.
const RECORDED: usize = 0;
const REACHED: usize = 1;

pub struct Event {
    timed: bool,
    pub shared: Option<SharedPages>,
    last: Mutex<Record>,
}

#[derive(Clone)]
enum Record {
    /// Such an event counts as done.
    Never,
    /// With when the stream got there.
    Queued(Ticket, Arc<OnceLock<Instant>>),
    Captured(capture::CapturePoint),
}

impl Event {
    pub fn new(timed: bool, shared: Option<SharedPages>) -> Self {
        Event { timed, shared, last: Mutex::new(Record::Never) }
    }

    pub fn record(self: Arc<Self>, context: &Arc<Context>, stream: Handle) -> Result {
        if let Some(place) = capture::place_of(&context.stream(stream)?) {
            *lock(&self.last) = Record::Captured(place);
            return Ok(());
        }
        let pages = self.shared.as_ref().map(|shared| shared.pages.clone());
        let number =
            pages.as_ref().map_or(0, |it| host::counter(it, RECORDED).fetch_add(1, Ordering::SeqCst) + 1);
        let time = Arc::new(OnceLock::new());
        let reached = time.clone();
        let ticket = context.enqueue_always(stream, None, move |_, _| {
            reached.get_or_init(Instant::now);
            pages.map(|pages| host::counter(&pages, REACHED).fetch_max(number, Ordering::SeqCst));
            Ok(())
        })?;
        *lock(&self.last) = Record::Queued(ticket, time);
        Ok(())
    }

    /// Tells whether every record that any process has made so far has been reached.
    fn progress_elsewhere(&self) -> impl Fn() -> bool + Send + use<> {
        let pages = self.shared.as_ref().map(|shared| shared.pages.clone());
        let wanted = pages.as_ref().map_or(0, |pages| host::counter(pages, RECORDED).load(Ordering::SeqCst));
        move || pages.as_ref().is_none_or(|it| host::counter(it, REACHED).load(Ordering::SeqCst) >= wanted)
    }

    fn ticket(&self) -> Result<Option<Ticket>> {
        match &*lock(&self.last) {
            Record::Never => Ok(None),
            Record::Queued(ticket, _) => Ok(Some(ticket.clone())),
            Record::Captured(_) => Err(capture::CAPTURED_EVENT),
        }
    }

    pub fn hold(&self, context: &Arc<Context>, stream: Handle) -> Result {
        let (waiter, last) = (context.stream(stream)?, lock(&self.last).clone());
        if let Record::Captured(place) = last {
            return capture::join(waiter, &place);
        }
        if capture::place_of(&waiter).is_some() {
            return require(matches!(last, Record::Never), capture::ISOLATION);
        }
        let is_reached = self.progress_elsewhere();
        let wait = move |context: &Context, _| {
            context.poll(is_reached);
            Ok(())
        };
        context.enqueue_always(stream, self.ticket()?, wait).map(drop)
    }

    pub fn synchronize(&self, context: &Context) -> Result {
        context.poll(self.progress_elsewhere());
        context.wait(self.ticket()?.as_slice())
    }

    pub fn query(&self, context: &Context) -> Result {
        context.query(self.ticket()?.as_slice()).and(require(self.progress_elsewhere()(), Status::NOT_READY))
    }

    pub fn time(&self) -> Result<Instant> {
        match &*lock(&self.last) {
            Record::Queued(_, time) if self.timed => time.get().copied().ok_or(Status::NOT_READY),
            _ => Err(Status::INVALID_HANDLE),
        }
    }
}
