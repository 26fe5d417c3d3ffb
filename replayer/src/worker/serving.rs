//! The worker's side: it answers each request with its engine.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rewarp_trace::Trace;

use super::protocol::{Message, Setup, receive, send};
use super::request;
use crate::budget::Meter;
use crate::engine::ReplayEngine;
use crate::{Error, device};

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
    let setup: Setup = receive(socket)?;
    let opened = Trace::open(Path::new(&setup.trace)).map_err(Error::from);
    let opened = opened.and_then(|trace| device::open(&trace, setup.device).map(|device| (trace, device)));
    let result = opened.as_ref().map(|(_, (_, name))| name).map_err(Error::clone);
    send(socket, &Message::Answer { result, is_spent: opened.is_err(), meter: Meter::default() })?;
    let Ok((trace, (device, _))) = opened else { return Ok(()) };

    let mut told = Instant::now();
    let engine = &mut ReplayEngine::new(&trace, device, setup.timeout, |reached| {
        if told.elapsed() >= PROGRESS_EVERY {
            told = Instant::now();
            if send(socket, &Message::<()>::Progress(reached)).is_err() {
                std::process::exit(1);
            }
        }
    });
    engine.handoff =
        std::env::var_os(device::SESSION_CACHE_VARIABLE).map(|cache| Path::new(&cache).join("handoff"));
    loop {
        let (choices, findings, tag);
        (engine.timeouts, choices, findings, tag) = receive(socket)?;
        engine.choose(choices);
        engine.go_by(findings);
        request::serve(tag, socket, engine)?;
        // Whatever bars the way will bar that of the request which needs the state.
        engine.goal.take().map(|at| engine.seek_event(at));
    }
}
