//! Bounds a test's waits for the processes that it starts.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

/// Far more than any command of a test takes, even on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);
const GRACE: Duration = Duration::from_secs(30);

/// Unless it is dropped in time, it kills all that its thread has started, so that the test fails. If the test still
/// waits, as for a pipe that an orphan holds, it ends the whole run.
pub struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    pub fn start() -> Watchdog {
        let ((_alive, dropped), thread) = (channel(), std::fs::canonicalize("/proc/thread-self").unwrap());
        let test = std::thread::current().name().unwrap_or("a test").to_owned();
        std::thread::spawn(move || {
            let outlasts = |time| dropped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if outlasts(PATIENCE) {
                eprintln!("{test} has waited for {PATIENCE:?}, so its processes are killed");
                kill_children(&thread);
                if outlasts(GRACE) {
                    std::process::exit(101);
                }
            }
        });
        Watchdog { _alive }
    }
}

fn kill_children(thread: &Path) {
    for child in std::fs::read_to_string(thread.join("children")).unwrap_or_default().split_whitespace() {
        let threads = PathBuf::from(format!("/proc/{child}/task")).read_dir().into_iter().flatten().flatten();
        threads.for_each(|thread| kill_children(&thread.path()));
        let _ = kill(Pid::from_raw(child.parse().unwrap()), Signal::SIGKILL);
    }
}

/// Polls until `holds` does.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let began = std::time::Instant::now();
    while !holds() {
        assert!(began.elapsed() < PATIENCE, "it never came true that {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
