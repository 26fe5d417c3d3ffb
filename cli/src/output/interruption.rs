//! A command that a signal ends removes its temporary folders first.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rewarp_trace::{Scratch, procfs};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU, SIGXFSZ};
use signal_hook::iterator::Signals;

static SURVIVES_CTRL_C: AtomicBool = AtomicBool::new(false);

/// Signals that are ignored, as under `nohup`, stay so.
pub fn clean_up_at_signals() -> io::Result<()> {
    let mask = procfs::status("self", "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    let is_heeded = |signal: &i32| mask.unwrap_or(0) >> (signal - 1) & 1 == 0;
    let mut signals =
        Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXCPU, SIGXFSZ].into_iter().filter(is_heeded))?;
    std::thread::Builder::new().stack_size(256 << 10).spawn(move || {
        // After SIGXFSZ the write fails as on a full disk, and the command reports that.
        let is_fatal = |&signal: &i32| {
            signal != SIGXFSZ && (signal != SIGINT || !SURVIVES_CTRL_C.load(Ordering::Relaxed))
        };
        if let Some(signal) = signals.forever().find(is_fatal) {
            Scratch::remove_all_then(|| drop(signal_hook::low_level::emulate_default_handler(signal)));
        }
    })?;
    Ok(())
}

/// From now on SIGINT only sets this flag.
pub fn divert_ctrl_c(flag: Arc<AtomicBool>) -> io::Result<()> {
    SURVIVES_CTRL_C.store(true, Ordering::Relaxed);
    signal_hook::flag::register(SIGINT, flag).map(drop)
}
