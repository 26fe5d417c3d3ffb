//! The thread on which a trace's questions are answered.
//!
//! A session cannot move between threads, and Python's objects do. With the work elsewhere, the caller's thread is also
//! free to run signal handlers and to show progress. Only that thread ever touches the interpreter.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use rewarp_replayer::Notice;

use crate::errors::{Error, Result};
use crate::opened::{Opened, Settings};

const TICK: Duration = Duration::from_millis(50);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

type Job = Box<dyn FnOnce(&mut Option<Opened>) + Send>;

enum News {
    Began,
    /// The launch that replay has reached, and its goal.
    Progress(Option<(u64, u64)>),
    Warning(String),
    Ended,
}

/// What the two threads share about the call that is being answered.
#[derive(Default)]
pub struct Link(Mutex<Current>);

#[derive(Default)]
struct Current {
    /// Its number, and the way to its caller.
    call: Option<(u64, Sender<News>)>,
    is_interrupted: bool,
    /// Of the sessions.
    flags: Vec<Weak<AtomicBool>>,
}

impl Current {
    fn set_interrupted(&mut self, is_interrupted: bool) {
        self.is_interrupted = is_interrupted;
        self.flags.retain(|flag| flag.upgrade().map(|flag| flag.store(is_interrupted, Relaxed)).is_some());
    }

    /// Whether the caller still waits.
    fn tell(&self, news: News) -> bool {
        self.call.as_ref().is_some_and(|(_, caller)| caller.send(news).is_ok())
    }
}

impl Link {
    fn current(&self) -> MutexGuard<'_, Current> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// From now on, an interruption sets this flag.
    pub fn add_flag(&self, flag: &Arc<AtomicBool>) {
        let mut current = self.current();
        flag.store(current.is_interrupted, Relaxed);
        current.flags.push(Arc::downgrade(flag));
    }

    pub fn notify(&self, notice: Notice<'_>) {
        self.current().tell(match notice {
            Notice::Progress { reached, total } => News::Progress(Some((reached.launch, total))),
            Notice::Warning(warning) => News::Warning(rewarp::views::plain(warning)),
            Notice::Device(_) | Notice::Done => News::Progress(None),
        });
    }
}

/// Tells the caller of the end of its call, even one that panics.
struct Turn(Arc<Link>);

impl Turn {
    /// `None` if the caller has given up meanwhile.
    fn begin(link: Arc<Link>, call: (u64, Sender<News>)) -> Option<Turn> {
        let turn = Turn(link);
        let mut current = turn.0.current();
        current.call = Some(call);
        current.set_interrupted(false);
        let is_wanted = current.tell(News::Began);
        drop(current);
        is_wanted.then_some(turn)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut current = self.0.current();
        current.tell(News::Ended);
        current.call = None;
    }
}

pub struct Runner {
    jobs: Sender<Job>,
    link: Arc<Link>,
    calls: AtomicU64,
    /// A forked child has no such thread.
    process: u32,
    /// A `rewarp._progress.Listener`.
    listener: Py<PyAny>,
}

impl Runner {
    pub fn start(py: Python<'_>, settings: Settings, listener: Py<PyAny>) -> PyResult<Runner> {
        let (jobs, queue) = channel::<Job>();
        std::thread::Builder::new().name("rewarp".into()).stack_size(STACK_BYTES).spawn(move || {
            let mut opened = None;
            queue.into_iter().for_each(|job| job(&mut opened));
        })?;
        let (link, calls) = Default::default();
        let runner = Runner { jobs, link, calls, process: std::process::id(), listener };
        let link = runner.link.clone();
        runner.call(py, "open", move |slot| Opened::new(settings, link).map(|it| *slot = Some(it)))?;
        Ok(runner)
    }

    /// `what` names the work in the line of progress.
    pub fn run<T: Send + 'static>(
        &self,
        py: Python<'_>,
        what: &str,
        work: impl FnOnce(&mut Opened) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let closed = || Error::new_err("the trace has been closed");
        self.call(py, what, |slot| slot.as_mut().map(work).transpose())?.ok_or_else(closed)
    }

    /// Stops what is under way, ends the worker and removes its files.
    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.process != std::process::id() {
            return Ok(());
        }
        self.link.current().set_interrupted(true);
        self.call(py, "close", |slot| {
            *slot = None;
            Ok(())
        })
    }

    fn call<T: Send + 'static>(
        &self,
        py: Python<'_>,
        what: &str,
        work: impl FnOnce(&mut Option<Opened>) -> Result<T> + Send + 'static,
    ) -> PyResult<T> {
        if self.process != std::process::id() {
            return Err(Error::new_err("the trace was opened before a fork; open it again in this process"));
        }
        let (number, link) = (self.calls.fetch_add(1, Relaxed), self.link.clone());
        let ((teller, mut news), (answerer, answer)) = (channel(), channel());
        let job = move |slot: &mut Option<Opened>| {
            if let Some(_turn) = Turn::begin(link, (number, teller)) {
                let _ = answerer.send(work(slot));
            }
        };
        // If the thread has panicked, the job is dropped, and with it the senders.
        let _ = self.jobs.send(Box::new(job));

        let (listener, began, mut progress) = (self.listener.bind(py), Instant::now(), None);
        let waited = (|| loop {
            let news = &mut news;
            match py.detach(move || news.recv_timeout(TICK)) {
                Ok(News::Ended) | Err(RecvTimeoutError::Disconnected) => return Ok(()),
                Ok(News::Progress(latest)) => progress = latest,
                Ok(News::Warning(warning)) => drop(listener.call_method1("warn", (warning,))?),
                Ok(News::Began) | Err(RecvTimeoutError::Timeout) => {}
            }
            py.check_signals()?;
            if began.elapsed() >= TICK {
                listener.call_method1("show", (what, began.elapsed().as_secs_f64(), progress))?;
            }
        })();
        // In this order, a call that has not begun by now never does.
        drop(news);
        let mut current = self.link.current();
        if current.call.as_ref().is_some_and(|call| call.0 == number) {
            current.set_interrupted(true);
        }
        drop(current);
        let cleared = listener.call_method0("clear");
        waited.and(cleared)?;
        let died =
            |_| Error::new_err("rewarp has failed, as printed on standard error; open the trace again");
        Ok(answer.try_recv().map_err(died)??)
    }
}
