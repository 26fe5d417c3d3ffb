//! Signals belong to the program: the recorder outlives them to finish the trace, and then ends as the
//! program did.
#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Mutex, PoisonError};

use nix::libc::{SI_KERNEL, SIGUSR1, SIGUSR2, c_int, c_void, siginfo_t};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, kill, raise, sigaction};
use nix::unistd::Pid;

static PROGRAM: AtomicI32 = AtomicI32::new(0);
static IS_INTERRUPTED: AtomicBool = AtomicBool::new(false);
/// What [`leave_to`] has replaced.
static INHERITED: Mutex<Vec<(Signal, SigHandler)>> = Mutex::new(Vec::new());

extern "C" fn forward(number: c_int, info: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid record to a handler that was installed with SA_SIGINFO.
    let from_terminal = unsafe { (*info).si_code } == SI_KERNEL;
    IS_INTERRUPTED.fetch_or(![SIGUSR1, SIGUSR2].contains(&number), Ordering::Relaxed);
    // The terminal signals the whole process group, so the program has that one already.
    if !from_terminal && let Ok(signal) = Signal::try_from(number) {
        let _ = kill(Pid::from_raw(PROGRAM.load(Ordering::Relaxed)), signal);
    }
}

/// Gives the handler that it had.
fn handle(signal: Signal, handler: SigHandler) -> SigHandler {
    // SAFETY: `forward` makes only calls that are safe in a signal handler, and any other was installed before.
    let before = unsafe { sigaction(signal, &SigAction::new(handler, SaFlags::SA_RESTART, SigSet::empty())) };
    before.map_or(SigHandler::SigDfl, |action| action.handler())
}

/// Undoes [`leave_to`], so that the next program too ignores just the signals that rewarp was started to ignore.
pub fn take_back() {
    for (signal, handler) in INHERITED.lock().unwrap_or_else(PoisonError::into_inner).drain(..) {
        handle(signal, handler);
    }
}

pub fn leave_to(program: u32) {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
    PROGRAM.store(program.cast_signed(), Ordering::Relaxed);
    let mut inherited = INHERITED.lock().unwrap_or_else(PoisonError::into_inner);
    for signal in [SIGINT, SIGQUIT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2] {
        inherited.push((signal, handle(signal, SigHandler::SigAction(forward))));
    }
    // A limit on file sizes then shows as an error from `write`, like a full disk.
    inherited.push((SIGXFSZ, handle(SIGXFSZ, SigHandler::SigIgn)));
}

/// Whether a signal has asked a recording of this process's to end.
pub fn was_interrupted() -> bool {
    IS_INTERRUPTED.load(Ordering::Relaxed)
}

/// False if there was no such process.
pub fn end(process: u32) -> bool {
    kill(Pid::from_raw(process.cast_signed()), Signal::SIGKILL).is_ok()
}

/// The status of `child`, at least once, when it has ended. With `adopted`, this process's other children that have ended are reaped.
///
/// `Child::try_wait` alone would take a checkpoint's stopping of the child for its end.
pub fn reap(child: &mut Child, adopted: bool) -> io::Result<Option<ExitStatus>> {
    use nix::libc::{
        CLD_DUMPED, CLD_EXITED, CLD_KILLED, P_ALL, P_PID, WEXITED, WNOHANG, WNOWAIT, waitid, waitpid,
    };
    let (among, id) = if adopted { (P_ALL, 0) } else { (P_PID, child.id()) };
    loop {
        // SAFETY: zeros are a record, which the call fills in if a child has news.
        let (code, process) = unsafe {
            let mut info: siginfo_t = std::mem::zeroed();
            if waitid(among, id, &mut info, WEXITED | WNOHANG | WNOWAIT) != 0 {
                return child.try_wait();
            }
            (info.si_code, info.si_pid())
        };
        if ![CLD_EXITED, CLD_KILLED, CLD_DUMPED].contains(&code) {
            return Ok(None);
        } else if process.cast_unsigned() == child.id() {
            return child.try_wait();
        }
        // SAFETY: it is given no memory.
        unsafe { waitpid(process, std::ptr::null_mut(), WNOHANG) };
    }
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
