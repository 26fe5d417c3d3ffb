//! The process that holds the device, and the session's handle on it. They talk over a socket that is the
//! worker's standard input; its output, which has what replayed kernels print, is thrown away.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rewarp_trace::history::Offender;
use rewarp_trace::{History, Span, Trace, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::device::{self, DeviceKind, Finish, Focus};
use crate::machine::Machine;

pub const WORKER_ARGUMENT: &str = "replay-worker";

const PROGRESS_EVERY: Duration = Duration::from_millis(250);
/// Beyond a launch's own time, the longest silence that is not taken for a hang of the driver or a tool.
const GRACE: Duration = Duration::from_secs(300);
/// The recorded addresses collide with a new process's own about once in seventy starts.
const STARTS: usize = 6;

#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub trace: std::ffi::OsString,
    pub device: Option<DeviceKind>,
    pub timeout: Duration,
}

/// Each comment names the type of the answer.
#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `Report`
    Verify,
    /// `Option<(u64, Finish)>`
    RunTail,
    /// `Examination`
    Examine(u64),
    /// [`Offenders`]
    Offenders(u64),
    /// [`Probed`]
    Capture(u64, Focus),
    /// `ByteBuf`
    Read(u64, Span),
}

pub type Offenders = (Vec<Offender>, u64);

#[derive(Serialize, Deserialize)]
pub struct Probed {
    pub history: History,
    pub finish: Finish,
    pub before: Vec<(u64, u64)>,
    pub after: Vec<(u64, u64)>,
}

#[derive(Serialize, Deserialize)]
enum Message<T> {
    /// The launch that has been reached.
    Progress(u64),
    Answer {
        result: Result<T, Error>,
        is_spent: bool,
    },
}

fn send(mut socket: &UnixStream, value: &impl Serialize) -> io::Result<()> {
    let mut bytes = vec![0; 8];
    codec::encode(value, &mut bytes);
    let len = bytes.len() as u64 - 8;
    bytes[..8].copy_from_slice(&len.to_le_bytes());
    socket.write_all(&bytes)
}

fn receive<T: DeserializeOwned>(mut socket: &UnixStream) -> io::Result<T> {
    let (mut len, mut bytes) = ([0; 8], Vec::new());
    socket.read_exact(&mut len)?;
    socket.take(u64::from_le_bytes(len)).read_to_end(&mut bytes)?;
    codec::decode(&mut &bytes[..]).map_err(io::Error::other)
}

/// The worker's main function. It ends when the session closes the socket.
pub fn serve() -> ExitCode {
    let _ = io::stdin().as_fd().try_clone_to_owned().and_then(|socket| answer_requests(&socket.into()));
    ExitCode::FAILURE
}

fn answer_requests(socket: &UnixStream) -> io::Result<()> {
    fn answer<T: Serialize>(
        socket: &UnixStream,
        machine: &mut Machine,
        work: impl FnOnce(&mut Machine) -> Result<T, Error>,
    ) -> io::Result<()> {
        let result = work(machine);
        let is_spent = machine.is_spent || matches!(result, Err(Error::Device(_)));
        send(socket, &Message::Answer { result, is_spent })
    }

    let setup: Setup = receive(socket)?;
    let opened = Trace::open(Path::new(&setup.trace)).map_err(Error::from);
    let (trace, (device, name)) = match opened
        .and_then(|trace| device::open(&trace, setup.device).map(|device| (trace, device)))
    {
        Ok(both) => both,
        Err(error) => return send(socket, &Message::<String>::Answer { result: Err(error), is_spent: true }),
    };
    send(socket, &Message::Answer { result: Ok(name), is_spent: false })?;

    let mut told = Instant::now();
    let machine = &mut Machine::new(&trace, device, setup.timeout, |launch| {
        if told.elapsed() >= PROGRESS_EVERY {
            told = Instant::now();
            if send(socket, &Message::<()>::Progress(launch)).is_err() {
                std::process::exit(1);
            }
        }
    });
    loop {
        match receive(socket)? {
            Request::Verify => answer(socket, machine, |machine| machine.verify()),
            Request::RunTail => answer(socket, machine, |machine| machine.run_tail()),
            Request::Examine(launch) => answer(socket, machine, |machine| machine.examine(launch)),
            Request::Offenders(launch) => answer(socket, machine, |machine| offenders(machine, launch)),
            Request::Capture(launch, focus) => {
                answer(socket, machine, |machine| capture(machine, launch, focus))
            }
            Request::Read(launch, span) => answer(socket, machine, |machine| {
                machine.seek(launch)?;
                machine.read(span).map(serde_bytes::ByteBuf::from)
            }),
        }?;
    }
}

fn offenders(machine: &mut Machine, number: u64) -> Result<Offenders, Error> {
    let launch = machine.seek(number)?;
    machine.is_spent = true;
    let found = machine.run_with(&launch, |device, call| Ok((device.offenders(call)?, Finish::Completed)));
    found.map(|(offenders, _)| offenders)
}

fn capture(machine: &mut Machine, number: u64, focus: Focus) -> Result<Probed, Error> {
    let launch = machine.seek(number)?;
    let before = machine.hashes()?;
    let (history, finish) = machine.run_with(&launch, |device, call| device.capture(call, focus))?;
    let after = if finish == Finish::Completed { machine.hashes()? } else { Vec::new() };
    Ok(Probed { history, finish, before, after })
}

pub struct Worker {
    process: Child,
    socket: UnixStream,
    errors: File,
    /// It can answer no more, and should be dropped.
    pub is_spent: bool,
}

impl Worker {
    /// Also gives the device's name. `cache` is a folder for what the driver compiles.
    pub fn start(setup: &Setup, cache: &Path) -> Result<(Worker, String), Error> {
        let mut starts = 0;
        loop {
            starts += 1;
            let mut worker = Worker::spawn(setup, cache).map_err(|error| Error::Worker(error.to_string()))?;
            match worker.ask(setup, |_| {}) {
                Err(Error::AddressesTaken(_)) if starts < STARTS => {}
                answer => return answer.map(|name| (worker, name)),
            }
        }
    }

    fn spawn(setup: &Setup, cache: &Path) -> io::Result<Worker> {
        let ((socket, theirs), errors) = (UnixStream::pair()?, tempfile::tempfile()?);
        socket.set_read_timeout(Some(setup.timeout.saturating_add(GRACE)))?;
        // This names the running program even after its file has been replaced.
        let process = Command::new(PathBuf::from(format!("/proc/{}/exe", std::process::id())))
            .arg(WORKER_ARGUMENT)
            .envs(device::gpu::environment(cache))
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?)
            .spawn()?;
        Ok(Worker { process, socket, errors, is_spent: false })
    }

    pub fn ask<T: DeserializeOwned>(
        &mut self,
        request: &impl Serialize,
        mut progress: impl FnMut(u64),
    ) -> Result<T, Error> {
        send(&self.socket, request).map_err(|error| self.post_mortem(&error))?;
        loop {
            match receive(&self.socket).map_err(|error| self.post_mortem(&error))? {
                Message::Progress(launch) => progress(launch),
                Message::Answer { result, is_spent } => {
                    self.is_spent = is_spent;
                    return result;
                }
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
