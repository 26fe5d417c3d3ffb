//! The process that holds the device, and the session's handle on it. They talk over a socket that is the
//! worker's standard input; its output, which has what replayed kernels print, is thrown away.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rewarp_probes::journal::Coverage;
use rewarp_probes::{Catch, Search};
use rewarp_trace::history::{Code, Offender};
use rewarp_trace::{KernelId, Position, Span, SpanSet, Trace, codec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::device::{self, DeviceKind, Finish, Focus, Logged};
use crate::launches::no_such_number;
use crate::machine::{Machine, Place, Question};
use crate::{Error, Found};

pub const WORKER_ARGUMENT: &str = "replay-worker";

const PROGRESS_EVERY: Duration = Duration::from_millis(250);
const INTERRUPT_EVERY_MS: u8 = 50;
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
    Verify(Place),
    /// `Report`
    Retry(Place),
    /// `Option<u64>`
    Varying(Place, u64),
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
    /// `Code`
    Code(u64),
    /// `Option<Found>`
    Search { launch: u64, search: Search, faults: bool },
    /// `(Census, Finish)`
    Census(u64),
    /// `Swept`
    Sweep(Question),
    /// `ByteBuf`
    ReadAt(Place, Span),
    /// `Vec<Span>`: the mapped pages that start at these addresses, which are in order.
    Pages(u64, Vec<u64>),
    /// `Vec<Result<Code, Error>>`
    Listings(Vec<KernelId>),
    /// `Option<(u32, u32)>`
    Gpu,
    /// `Option<Footprint>`
    Footprint { launch: u64, within: SpanSet, faults: bool },
    /// `(Option<Journal>, Finish)`
    Journal { launch: u64, coverage: Coverage, faults: bool },
    /// [`Shaken`]
    Shake { launch: u64, seed: Option<u64>, watching: Watching },
}

/// What a shaken run logs.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Watching {
    Nothing,
    Offenders,
    Block(Focus),
}

#[derive(Serialize, Deserialize)]
pub struct Shaken {
    pub finish: Finish,
    pub pages: Vec<(u64, u64)>,
    pub meets_recording: bool,
    pub offenders: Vec<Offender>,
    pub logged: Option<Logged>,
}

impl Request {
    pub fn is_probed(&self) -> bool {
        matches!(
            self,
            Request::Offenders(_)
                | Request::Capture(..)
                | Request::Search { .. }
                | Request::Census(_)
                | Request::Journal { .. }
                | Request::Shake { .. }
                | Request::Footprint { .. }
        )
    }

    /// The launch that replay heads for, unless that is the trace's end.
    pub fn launch(&self) -> Option<u64> {
        use Request::*;
        match *self {
            Verify(_) | Retry(_) | Varying(..) | RunTail | Gpu => None,
            Pages(launch, _) | Journal { launch, .. } | Shake { launch, .. } => Some(launch),
            Footprint { launch, .. } => Some(launch),
            Sweep(_) | Listings(_) => None,
            ReadAt(at, _) => Some(Position::from(at).launch),
            Examine(launch) | Offenders(launch) | Capture(launch, _) | Read(launch, _) => Some(launch),
            Code(launch) | Search { launch, .. } | Census(launch) => Some(launch),
        }
    }
}

pub type Offenders = (Vec<Offender>, u64);

#[derive(Serialize, Deserialize)]
pub struct Probed {
    pub logged: Option<Logged>,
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
    // It has a process group of its own, so nothing else ends it if the session is killed during a launch.
    std::thread::spawn(|| {
        let stdin = io::stdin();
        while poll(&mut [PollFd::new(stdin.as_fd(), PollFlags::empty())], PollTimeout::NONE)
            == Err(Errno::EINTR)
        {}
        let _ = nix::sys::signal::raise(nix::sys::signal::SIGKILL);
    });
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
        let (choices, request);
        (machine.timeouts, choices, request) = receive(socket)?;
        machine.choose(choices);
        match request {
            Request::Verify(from) => answer(socket, machine, |machine| machine.verify(from.into())),
            Request::Retry(from) => answer(socket, machine, |machine| machine.retry(from.into())),
            Request::Varying(from, end) => {
                answer(socket, machine, |machine| machine.first_varying(from.into(), end))
            }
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
            Request::Gpu => answer(socket, machine, |machine| machine.device.gpu()),
            Request::Code(launch) => answer(socket, machine, |machine| code(machine, &trace, launch)),
            Request::Search { launch, search, faults } => {
                answer(socket, machine, |machine| find(machine, launch, &search, faults))
            }
            Request::Sweep(question) => answer(socket, machine, |machine| machine.sweep(question)),
            Request::ReadAt(at, span) => answer(socket, machine, |machine| {
                machine.seek_event(at.into())?;
                machine.read(span).map(serde_bytes::ByteBuf::from)
            }),
            Request::Pages(launch, starts) => {
                answer(socket, machine, |machine| machine.pages(launch, &starts))
            }
            Request::Listings(kernels) => answer(socket, machine, |machine| {
                machine.device.foresee(&trace, &kernels);
                let bare =
                    |&id| machine.device.listing(&trace, id).map(|code| Code { image: Vec::new(), ..code });
                Ok(kernels.iter().map(bare).collect::<Vec<_>>())
            }),
            Request::Journal { launch, coverage, faults } => answer(socket, machine, |machine| {
                let launch = machine.seek(launch)?;
                machine.run_with(&launch, |device, call| device.journal(call, coverage, faults))
            }),
            Request::Shake { launch, seed, watching } => {
                answer(socket, machine, |machine| shake(machine, launch, seed, watching))
            }
            Request::Footprint { launch, within, faults } => answer(socket, machine, |machine| {
                let launch = machine.seek(launch)?;
                Ok(machine.run_with(&launch, |device, call| device.footprint(call, &within, faults))?.0)
            }),
            Request::Census(launch) => answer(socket, machine, |machine| {
                let launch = machine.seek(launch)?;
                machine.run_with(&launch, |device, call| device.census(call))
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
    let (logged, finish) = machine.run_with(&launch, |device, call| device.capture(call, focus))?;
    let after = if finish == Finish::Completed { machine.hashes()? } else { Vec::new() };
    Ok(Probed { logged, finish, before, after })
}

fn shake(machine: &mut Machine, number: u64, seed: Option<u64>, watching: Watching) -> Result<Shaken, Error> {
    let (launch, mut offenders, mut logged) = (machine.seek(number)?, Vec::new(), None);
    let ((), finish) = machine.run_with(&launch, |device, call| {
        let finish;
        match (seed, watching) {
            (_, Watching::Block(focus)) => (logged, finish) = device.capture(call, focus)?,
            (Some(seed), _) => {
                (offenders, finish) = device.shake(call, seed, matches!(watching, Watching::Offenders))?
            }
            (None, _) => finish = device.launch(call)?,
        }
        Ok(((), finish))
    })?;
    let pages = if finish == Finish::Completed { machine.hashes()? } else { Vec::new() };
    let meets_recording = machine.meets_recording(number, launch, finish)?;
    Ok(Shaken { finish, pages, meets_recording, offenders, logged })
}

fn code(machine: &mut Machine, trace: &Trace, number: u64) -> Result<Code, Error> {
    let (_, launch) = trace.launch(number)?.ok_or_else(|| no_such_number(trace, number))?;
    machine.device.listing(trace, launch.kernel)
}

fn find(machine: &mut Machine, number: u64, search: &Search, faults: bool) -> Result<Option<Found>, Error> {
    let launch = machine.seek(number)?;
    let (catch, finish) = machine.run_with(&launch, |device, call| device.search(call, search, faults))?;
    Ok(catch.map(|Catch { mut hits, blocks }| {
        (0..).zip(&mut hits).for_each(|(arrival, hit)| hit.arrival = arrival);
        hits.sort_by_key(|hit| (launch.grid.rank_of(hit.block), launch.block.rank_of(hit.thread)));
        Found { hits, total: blocks.iter().map(|&(_, count)| u64::from(count)).sum(), blocks, finish }
    }))
}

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
