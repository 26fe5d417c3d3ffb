//! A queue of work with a thread of its own, so that streams run beside the host and each other.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal};

use crate::lock;

/// As with the driver, the host waits once it is this far ahead.
const DEPTH: u64 = 1024;
/// How long an idle stream keeps its thread.
const LINGER: Duration = Duration::from_millis(500);
/// Host functions run on the stream's thread, and expect as much stack as any other.
const STACK_BYTES: usize = 8 << 20;

thread_local! {
    /// Waiting for a stream on such a thread could wait for itself.
    pub static IS_STREAM_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// It must not panic.
type Work = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub struct Stream {
    /// It waits for the legacy stream, which waits for it.
    pub blocking: bool,
    pub priority: i32,
    queue: Mutex<Queue>,
    arrived: Condvar,
    progressed: Condvar,
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(Vec<Ticket>, Work)>,
    given: u64,
    finished: u64,
    has_thread: bool,
}

/// The moment at which a stream has finished this many pieces of work.
#[derive(Clone)]
pub struct Ticket(Arc<Stream>, u64);

impl Ticket {
    pub fn is_done(&self) -> bool {
        lock(&self.0.queue).finished >= self.1
    }

    /// Whether it is this very stream's, and no earlier.
    pub fn follows(&self, other: &Ticket) -> bool {
        Arc::ptr_eq(&self.0, &other.0) && self.1 >= other.1
    }

    pub fn wait(&self) {
        drop(self.0.progressed.wait_while(lock(&self.0.queue), |queue| queue.finished < self.1));
    }
}

impl Stream {
    pub fn new(blocking: bool, priority: i32) -> Arc<Self> {
        Arc::new(Stream { blocking, priority, ..Stream::default() })
    }

    /// For all work so far.
    pub fn end(self: &Arc<Self>) -> Ticket {
        Ticket(self.clone(), lock(&self.queue).given)
    }

    pub fn wait_for_room(self: &Arc<Self>) {
        let end = self.end();
        Ticket(end.0, end.1.saturating_sub(DEPTH)).wait();
    }

    pub fn push(self: &Arc<Self>, after: Vec<Ticket>, work: Work) -> std::io::Result<Ticket> {
        let mut queue = lock(&self.queue);
        if !queue.has_thread {
            let (stream, thread) = (self.clone(), std::thread::Builder::new().stack_size(STACK_BYTES));
            thread.name("rewarp stream".into()).spawn(move || stream.serve())?;
            queue.has_thread = true;
        }
        queue.waiting.push_back((after, work));
        queue.given += 1;
        self.arrived.notify_one();
        Ok(Ticket(self.clone(), queue.given))
    }

    fn serve(&self) {
        IS_STREAM_THREAD.set(true);
        // Signals that are sent to the process are for the program's own threads. A host function may still crash.
        let mut blocked = SigSet::all();
        [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGABRT, Signal::SIGTRAP]
            .into_iter()
            .for_each(|crash| blocked.remove(crash));
        let _ = blocked.thread_block();
        while let Some((after, work)) = self.next() {
            after.iter().for_each(Ticket::wait);
            work();
            lock(&self.queue).finished += 1;
            self.progressed.notify_all();
        }
    }

    fn next(&self) -> Option<(Vec<Ticket>, Work)> {
        let woken =
            self.arrived.wait_timeout_while(lock(&self.queue), LINGER, |queue| queue.waiting.is_empty());
        let (mut queue, _) = woken.unwrap_or_else(PoisonError::into_inner);
        queue.has_thread = !queue.waiting.is_empty();
        queue.waiting.pop_front()
    }
}
