//! The worker's side: it answers each request with its engine.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rewarp_probes::{Catch, Search};
use rewarp_trace::Trace;
use rewarp_trace::history::Code;
use serde::Serialize;

use super::protocol::{ChaosLogging, ChaosRun, Message, Offenders, Probed, Request, Setup, receive, send};
use crate::device::{self, Finish, Focus};
use crate::engine::ReplayEngine;
use crate::launches::no_such_number;
use crate::{Error, Found};

const PROGRESS_EVERY: Duration = Duration::from_millis(250);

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
        engine: &mut ReplayEngine,
        work: impl FnOnce(&mut ReplayEngine) -> Result<T, Error>,
    ) -> io::Result<()> {
        let result = work(engine);
        let is_spent = engine.is_spent || matches!(result, Err(Error::Device(_)));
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
    let engine = &mut ReplayEngine::new(&trace, device, setup.timeout, |launch| {
        if told.elapsed() >= PROGRESS_EVERY {
            told = Instant::now();
            if send(socket, &Message::<()>::Progress(launch)).is_err() {
                std::process::exit(1);
            }
        }
    });
    loop {
        let (choices, findings, request);
        (engine.timeouts, choices, findings, request) = receive(socket)?;
        engine.choose(choices);
        engine.go_by(findings);
        match request {
            Request::Verify(from) => answer(socket, engine, |engine| engine.verify(from.into())),
            Request::Retry(from) => answer(socket, engine, |engine| engine.retry(from.into())),
            Request::Varying(from, end) => {
                answer(socket, engine, |engine| engine.first_varying(from.into(), end))
            }
            Request::RunTail => answer(socket, engine, |engine| engine.run_tail()),
            Request::Examine(launch) => answer(socket, engine, |engine| engine.examine(launch)),
            Request::Offenders(launch) => answer(socket, engine, |engine| offenders(engine, launch)),
            Request::Capture(launch, focus) => {
                answer(socket, engine, |engine| capture(engine, launch, focus))
            }
            Request::Read(launch, span) => answer(socket, engine, |engine| {
                engine.seek(launch)?;
                engine.read(span).map(serde_bytes::ByteBuf::from)
            }),
            Request::Gpu => answer(socket, engine, |engine| engine.device.gpu()),
            Request::Code(launch) => answer(socket, engine, |engine| code(engine, &trace, launch)),
            Request::Search { launch, search, faults } => {
                answer(socket, engine, |engine| find(engine, launch, &search, faults))
            }
            Request::Sweep(question) => answer(socket, engine, |engine| engine.sweep(question)),
            Request::ReadAt(at, span) => answer(socket, engine, |engine| {
                engine.seek_event(at.into())?;
                engine.read(span).map(serde_bytes::ByteBuf::from)
            }),
            Request::Pages(launch, starts) => answer(socket, engine, |engine| engine.pages(launch, &starts)),
            Request::Listings(kernels) => answer(socket, engine, |engine| {
                engine.device.foresee(&trace, &kernels);
                let bare =
                    |&id| engine.device.listing(&trace, id).map(|code| Code { image: Vec::new(), ..code });
                Ok(kernels.iter().map(bare).collect::<Vec<_>>())
            }),
            Request::Journal { launch, coverage, faults } => answer(socket, engine, |engine| {
                let launch = engine.seek(launch)?;
                engine.run_with(&launch, |device, call| device.journal(call, coverage, faults))
            }),
            Request::RunWithChaos { launch, seed, watching } => {
                answer(socket, engine, |engine| run_with_chaos(engine, launch, seed, watching))
            }
            Request::Footprint { launch, within, accesses, faults } => answer(socket, engine, |engine| {
                let launch = engine.seek(launch)?;
                Ok(engine
                    .run_with(&launch, |device, call| device.footprint(call, &within, accesses, faults))?
                    .0)
            }),
            Request::CompareWithLastState(launch) => {
                answer(socket, engine, |it| it.compare_with_last_state(launch))
            }
            Request::MissingFromLastState(launch) => {
                answer(socket, engine, |it| it.missing_from_last_state(launch))
            }
            Request::TryOnLastState(launches) => answer(socket, engine, |it| it.try_on_last_state(launches)),
            Request::DivergenceAt(launch) => answer(socket, engine, |it| it.divergence_at(launch)),
            Request::VerifySpans(at, spans) => {
                answer(socket, engine, |it| it.verify_spans(at.into(), &spans))
            }
            Request::Census(launch) => answer(socket, engine, |engine| {
                let launch = engine.seek(launch)?;
                engine.run_with(&launch, |device, call| device.census(call))
            }),
        }?;
    }
}

fn offenders(engine: &mut ReplayEngine, number: u64) -> Result<Offenders, Error> {
    let launch = engine.seek(number)?;
    engine.is_spent = true;
    let found = engine.run_with(&launch, |device, call| Ok((device.offenders(call)?, Finish::Completed)));
    found.map(|(offenders, _)| offenders)
}

fn capture(engine: &mut ReplayEngine, number: u64, focus: Focus) -> Result<Probed, Error> {
    let launch = engine.seek(number)?;
    let before = engine.hashes()?;
    let (logged, finish) = engine.run_with(&launch, |device, call| device.capture(call, focus))?;
    let after = if finish == Finish::Completed { engine.hashes()? } else { Vec::new() };
    Ok(Probed { logged, finish, before, after })
}

fn run_with_chaos(
    engine: &mut ReplayEngine,
    number: u64,
    seed: Option<u64>,
    watching: ChaosLogging,
) -> Result<ChaosRun, Error> {
    let (launch, mut offenders, mut logged) = (engine.seek(number)?, Vec::new(), None);
    let ((), finish) = engine.run_with(&launch, |device, call| {
        let finish;
        match (seed, watching) {
            (_, ChaosLogging::Block(focus)) => (logged, finish) = device.capture(call, focus)?,
            (Some(seed), _) => {
                (offenders, finish) =
                    device.run_with_chaos(call, seed, matches!(watching, ChaosLogging::Offenders))?
            }
            (None, _) => finish = device.launch(call)?,
        }
        Ok(((), finish))
    })?;
    let pages = if finish == Finish::Completed { engine.hashes()? } else { Vec::new() };
    let meets_recording = engine.meets_recording(number, launch, finish)?;
    Ok(ChaosRun { finish, pages, meets_recording, offenders, logged })
}

fn code(engine: &mut ReplayEngine, trace: &Trace, number: u64) -> Result<Code, Error> {
    let (_, launch) = trace.launch(number)?.ok_or_else(|| no_such_number(trace, number))?;
    engine.device.listing(trace, launch.kernel)
}

fn find(
    engine: &mut ReplayEngine,
    number: u64,
    search: &Search,
    faults: bool,
) -> Result<Option<Found>, Error> {
    let launch = engine.seek(number)?;
    let (catch, finish) = engine.run_with(&launch, |device, call| device.search(call, search, faults))?;
    Ok(catch.map(|Catch { mut hits, blocks }| {
        (0..).zip(&mut hits).for_each(|(arrival, hit)| hit.arrival = arrival);
        hits.sort_by_key(|hit| (launch.grid.rank_of(hit.block), launch.block.rank_of(hit.thread)));
        Found { hits, total: blocks.iter().map(|&(_, count)| u64::from(count)).sum(), blocks, finish }
    }))
}
