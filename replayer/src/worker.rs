//! The process that holds the device, and the session's handle on it. They talk over a socket that is the
//! worker's standard input; its output, which has what replayed kernels print, is thrown away.

mod program;
mod protocol;
pub mod request;
mod serving;

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Error;
use crate::budget::Meter;
use crate::device::{self, Timeouts};
use crate::engine::Findings;
use crate::engine::order::Choices;
pub use program::{program, set_program};
pub use protocol::Setup;
use protocol::{Message, receive, send};
pub use request::Request;
pub use serving::serve;

pub const WORKER_ARGUMENT: &str = "replay-worker";

const INTERRUPT_EVERY_MS: u8 = 50;
/// Beyond a launch's own time, the longest silence that is not taken for a hang of the driver or a tool.
const GRACE: Duration = Duration::from_secs(300);
/// The recorded addresses collide with a new process's own about once in seventy starts.
const STARTS: usize = 8;

/// In a session's cache: the GPU that its workers are shown, of several.
const CHOSEN_GPU: &str = "gpu";

thread_local! {
    /// Those of all the sessions on this thread.
    static PROCESSES: RefCell<Vec<Weak<RefCell<Child>>>> = RefCell::default();
}

/// Frees the device of the workers of this thread's sessions, which start others when they need them.
pub fn end_workers() {
    for process in PROCESSES.take().iter().filter_map(Weak::upgrade) {
        let _ = end(&process);
    }
}

/// Waits, so that its context and its GPU memory are gone before the next one starts.
fn end(process: &RefCell<Child>) -> io::Result<ExitStatus> {
    let mut process = process.borrow_mut();
    let _ = process.kill();
    process.wait()
}

pub struct Worker {
    process: Rc<RefCell<Child>>,
    socket: UnixStream,
    errors: File,
    interrupt: Arc<AtomicBool>,
    /// It can answer no more, and should be dropped.
    pub is_spent: bool,
    /// Of its latest answer.
    pub meter: Meter,
}

impl Worker {
    /// Also gives the device's name. `cache` is a folder for what a session's workers share.
    pub fn start(
        setup: &Setup,
        cache: &Path,
        interrupt: &Arc<AtomicBool>,
    ) -> Result<(Worker, String), Error> {
        let (mut starts, mut has_ended_others) = (0, false);
        loop {
            starts += 1;
            let mut worker = Worker::spawn(cache, interrupt.clone()).map_err(Error::of_worker)?;
            match worker.send(setup).and_then(|()| worker.reply(Duration::ZERO, |_| {})) {
                Err(Error::AddressesTaken(_)) if starts < STARTS => {}
                Err(Error::SeveralGpus(chosen)) if starts < STARTS => {
                    std::fs::write(cache.join(CHOSEN_GPU), chosen).map_err(Error::of_worker)?;
                }
                // The process that has it may be the worker of another session, such as the one that is being packed.
                Err(Error::DeviceTaken) if !std::mem::replace(&mut has_ended_others, true) => {
                    end_workers();
                    let _ = std::fs::remove_file(cache.join(CHOSEN_GPU));
                }
                answer => return answer.map(|name| (worker, name)),
            }
        }
    }

    fn spawn(cache: &Path, interrupt: Arc<AtomicBool>) -> io::Result<Worker> {
        let ((socket, theirs), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        socket.set_read_timeout(Some(GRACE))?;
        let process = Command::new(program::held_path())
            .arg(WORKER_ARGUMENT)
            .envs(device::gpu::environment(&cache.join("compiled")))
            .envs(
                std::fs::read_to_string(cache.join(CHOSEN_GPU)).map(|it| (device::gpu::VISIBLE_VARIABLE, it)),
            )
            .env(device::SESSION_CACHE_VARIABLE, cache)
            // Ctrl-C at a terminal is for the session to deal with.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(if crate::timing::is_on() { Stdio::inherit() } else { errors.try_clone()?.into() })
            .spawn()?;
        let process = Rc::new(RefCell::new(process));
        PROCESSES.with_borrow_mut(|all| {
            all.retain(|other| other.strong_count() > 0);
            all.push(Rc::downgrade(&process));
        });
        Ok(Worker { process, socket, errors, interrupt, is_spent: false, meter: Meter::default() })
    }

    /// Whether [`end_workers`] has ended it.
    pub fn was_ended(&self) -> bool {
        Rc::weak_count(&self.process) == 0
    }

    /// `findings` and `choices` are what the session has found out so far, which a new worker does not know.
    pub fn ask<R: Request>(
        &mut self,
        request: &R,
        (timeouts, choices, findings): (Timeouts, &Choices, &Findings),
        progress: impl FnMut(crate::Reached),
    ) -> Result<R::Reply, Error> {
        self.send(&(timeouts, choices, findings, R::TAG))?;
        self.send(request)?;
        self.reply(timeouts.usual, progress)
    }

    fn send(&mut self, message: &impl Serialize) -> Result<(), Error> {
        send(&self.socket, message).map_err(|error| self.post_mortem(&error))
    }

    fn reply<T: DeserializeOwned>(
        &mut self,
        launch_time: Duration,
        mut progress: impl FnMut(crate::Reached),
    ) -> Result<T, Error> {
        loop {
            self.wait(launch_time.saturating_add(GRACE))?;
            match receive(&self.socket).map_err(|error| self.post_mortem(&error))? {
                Message::Progress(reached) => progress(reached),
                Message::Answer { result, is_spent, meter } => {
                    (self.is_spent, self.meter) = (is_spent, meter);
                    return result;
                }
            }
        }
    }

    /// Until it has something to say.
    fn wait(&mut self, patience: Duration) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            if self.interrupt.load(Ordering::Relaxed) {
                self.is_spent = true;
                return Err(Error::Interrupted);
            }
            match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], INTERRUPT_EVERY_MS) {
                Ok(0) | Err(Errno::EINTR) if began.elapsed() < patience => {}
                Ok(0) => return Err(self.post_mortem(&io::ErrorKind::WouldBlock.into())),
                _ => return Ok(()),
            }
        }
    }

    fn post_mortem(&mut self, error: &io::Error) -> Error {
        self.is_spent = true;
        if error.kind() == io::ErrorKind::WouldBlock {
            return Error::Worker("it stopped answering".to_owned().into());
        }
        let status = end(&self.process).map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut output = String::new();
        let _ = self.errors.rewind().and_then(|()| (&self.errors).take(2000).read_to_string(&mut output));
        Error::Worker(format!("it ended with {status} {}", output.trim()).into())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = end(&self.process);
    }
}
