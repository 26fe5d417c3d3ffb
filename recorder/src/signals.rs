//! Signals belong to the program: the recorder outlives them to finish the trace, and then ends as the
//! program did.
#![allow(unsafe_code)]

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use nix::libc::{SI_KERNEL, SIGUSR1, SIGUSR2, c_int, c_void, siginfo_t};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, raise, sigaction};
use nix::unistd::Pid;

static PROGRAM: AtomicI32 = AtomicI32::new(0);
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

extern "C" fn forward(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid record to a handler that was installed with SA_SIGINFO.
    let from_terminal = unsafe { (*info).si_code } == SI_KERNEL;
    IS_INTERRUPTED.fetch_or(![SIGUSR1, SIGUSR2].contains(&number), Ordering::Relaxed);
    // The terminal signals the whole process group, so the program has that one already.
    if !from_terminal && let Ok(signal) = Signal::try_from(number) {
        let _ = kill(Pid::from_raw(PROGRAM.load(Ordering::Relaxed)), signal);
    }
}

fn handle(signal: Signal, handler: SigHandler) {
    // SAFETY: `forward` makes only calls that are safe in a signal handler.
    let _ = unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty())) };
}

pub fn leave_to(program: u32) {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
    PROGRAM.store(program.cast_signed(), Ordering::Relaxed);
    for signal in [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2] {
        handle(signal, SigHandler::SigAction(forward));
    }
    // A limit on file sizes then shows as an error from `write`, like a full disk.
    handle(SIGXFSZ, SigHandler::SigIgn);
}

/// Whether a signal has asked a recording of this process's to end.
pub fn was_interrupted() -> bool {
    IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// False if there was no such process.
pub fn end(process: u32) -> bool {
    kill(Pid::from_raw(process.cast_signed()), Signal::SIGKILL).is_ok()
}

/// The program's exit code. If a signal ended the program, the same signal ends this process.
pub fn exit_like(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal().and_then(|number| Signal::try_from(number).ok()) {
        // A core file of the recorder would replace the program's.
        let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
        handle(signal, SigHandler::SigDfl);
        let _ = raise(signal);
    }
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
