//! The process that holds the device, and the session's handle on it. They talk over a socket that is the
//! worker's standard input; its output, which has what replayed kernels print, is thrown away.

mod protocol;
mod serving;

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, device};
use protocol::{Message, receive, send};
pub use protocol::{Offenders, Probed, Request, Setup, Shaken, Watching};
pub use serving::serve;

pub const WORKER_ARGUMENT: &str = "replay-worker";

const INTERRUPT_EVERY_MS: u8 = 50;
/// Beyond a launch's own time, the longest silence that is not taken for a hang of the driver or a tool.
const GRACE: Duration = Duration::from_secs(300);
/// The recorded addresses collide with a new process's own about once in seventy starts.
const STARTS: usize = 6;

pub struct Worker {
    process: Child,
    socket: UnixStream,
    errors: File,
    interrupt: Arc<AtomicBool>,
    /// It can answer no more, and should be dropped.
    pub is_spent: bool,
}

impl Worker {
    /// Also gives the device's name. `cache` is a folder for what the driver compiles and
    /// nvdisasm lists.
    pub fn start(
        setup: &Setup,
        cache: &Path,
        interrupt: &Arc<AtomicBool>,
    ) -> Result<(Worker, String), Error> {
        let mut starts = 0;
        loop {
            starts += 1;
            let mut worker =
                Worker::spawn(cache, interrupt.clone()).map_err(|error| Error::Worker(error.to_string()))?;
            match worker.ask(setup, Duration::ZERO, |_| {}) {
                Err(Error::AddressesTaken(_)) if starts < STARTS => {}
                answer => return answer.map(|name| (worker, name)),
            }
        }
    }

    fn spawn(cache: &Path, interrupt: Arc<AtomicBool>) -> io::Result<Worker> {
        let ((socket, theirs), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        socket.set_read_timeout(Some(GRACE))?;
        // This names the running program even after its file has been replaced.
        let process = Command::new(PathBuf::from(format!("/proc/{}/exe", std::process::id())))
            .arg(WORKER_ARGUMENT)
            .envs(device::gpu::environment(&cache.join("compiled")))
            .env(device::LISTINGS_VARIABLE, cache)
            // Ctrl-C at a terminal is for the session to deal with.
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()?;
        Ok(Worker { process, socket, errors, interrupt, is_spent: false })
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        launch_time: Duration,
        mut progress: impl FnMut(u64),
    ) -> Result<T, Error> {
        send(&self.socket, request).map_err(|error| self.post_mortem(&error))?;
        loop {
            self.wait(launch_time.saturating_add(GRACE))?;
            match receive(&self.socket).map_err(|error| self.post_mortem(&error))? {
                Message::Progress(launch) => progress(launch),
                Message::Answer { result, is_spent } => {
                    self.is_spent = is_spent;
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
            return Error::Worker("it stopped answering".into());
        }
        let _ = self.process.kill();
        let status = self.process.wait().map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut output = String::new();
        let _ = self.errors.rewind().and_then(|()| (&self.errors).take(2000).read_to_string(&mut output));
        Error::Worker(format!("it ended with {status} {}", output.trim()))
    }
}

impl Drop for Worker {
    /// Waits, so that its GPU memory is free before the next one starts.
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
