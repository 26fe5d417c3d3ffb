//! The worker's side: it answers each request with its machine.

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

use super::protocol::{Message, Offenders, Probed, Request, Setup, Shaken, Watching, receive, send};
use crate::device::{self, Finish, Focus};
use crate::launches::no_such_number;
use crate::machine::Machine;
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
        let (choices, findings, request);
        (machine.timeouts, choices, findings, request) = receive(socket)?;
        machine.choose(choices);
        machine.go_by(findings);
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
            Request::Footprint { launch, within, accesses, faults } => answer(socket, machine, |machine| {
                let launch = machine.seek(launch)?;
                Ok(machine
                    .run_with(&launch, |device, call| device.footprint(call, &within, accesses, faults))?
                    .0)
            }),
            Request::CompareWithLastState(launch) => {
                answer(socket, machine, |it| it.compare_with_last_state(launch))
            }
            Request::MissingFromLastState(launch) => {
                answer(socket, machine, |it| it.missing_from_last_state(launch))
            }
            Request::TryOnLastState(launches) => answer(socket, machine, |it| it.try_on_last_state(launches)),
            Request::DivergenceAt(launch) => answer(socket, machine, |it| it.divergence_at(launch)),
            Request::JudgeSpans(at, spans) => answer(socket, machine, |it| it.judge_spans(at.into(), &spans)),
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
