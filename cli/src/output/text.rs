//! Words and numbers for the terminal.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::sys::signal::Signal;
use rewarp_trace::Ending;
use rewarp_trace::history::Fidelity;

/// Text from a trace or a user, with nothing in it that a terminal would act on.
pub fn plain(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut plain = String::with_capacity(text.len());
    for c in text.chars() {
        if (c.is_control() && c != '\t') || reorders(c) {
            plain.extend(c.escape_default())
        } else {
            plain.push(c)
        }
    }
    plain
}

type Listener = Box<dyn Fn(&str) + Send + Sync>;

static LISTENER: OnceLock<Listener> = OnceLock::new();

/// Editors do not show standard error, so their front end takes each line of [`tell`] too.
pub fn repeat_to(listener: impl Fn(&str) + Send + Sync + 'static) {
    LISTENER.get_or_init(|| Box::new(listener));
}

/// A message of rewarp's own, on standard error.
pub fn tell(message: &str) {
    let line = format!("rewarp: {}\n", plain(message));
    let _ = io::stderr().write_all(line.as_bytes());
    LISTENER.get().into_iter().for_each(|listener| listener(&line));
}

static IS_OUTPUT_CLOSED: AtomicBool = AtomicBool::new(false);

/// Standard output, for a command that must finish whether or not its reader does. Once the pipe is closed, as by
/// `head`, the rest is dropped, so the exit status still tells of a finding or an error.
pub struct Results;

impl Results {
    fn unless_closed<T>(dropped: T, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match write() {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                IS_OUTPUT_CLOSED.store(true, Ordering::Relaxed);
                Ok(dropped)
            }
            outcome => outcome,
        }
    }
}

impl Write for Results {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Self::unless_closed(bytes.len(), || io::stdout().write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Self::unless_closed((), || io::stdout().flush())
    }
}

/// Results, made plain.
pub fn print(lines: impl IntoIterator<Item = impl ToString>) -> io::Result<()> {
    lines.into_iter().try_for_each(|line| writeln!(Results, "{}", plain(&line.to_string())))
}

pub fn is_output_closed() -> bool {
    IS_OUTPUT_CLOSED.load(Ordering::Relaxed)
}

/// `1 launch`, `2 launches`.
pub fn count(number: u64, noun: &str) -> String {
    match (number, noun.strip_suffix('y')) {
        (1, _) => format!("1 {noun}"),
        (_, Some(stem)) => format!("{number} {stem}ies"),
        _ if noun.ends_with('h') => format!("{number} {noun}es"),
        _ => format!("{number} {noun}s"),
    }
}

/// `launch 7`, `launches 7 to 9`.
pub fn launches(range: std::ops::Range<u64>) -> String {
    match range.end.saturating_sub(range.start) {
        0 => "no launches".into(),
        1 => format!("launch {}", range.start),
        _ => format!("launches {} to {}", range.start, range.end - 1),
    }
}

/// Its word, and its reason.
pub fn fidelity(fidelity: &Fidelity) -> (&'static str, Option<&str>) {
    match fidelity {
        Fidelity::Recorded => ("recorded", None),
        Fidelity::Verified => ("verified", None),
        Fidelity::Replayed(why) => ("replayed", Some(why)),
        Fidelity::Diverged(how) => ("diverged", Some(how)),
    }
}

pub fn size(bytes: u64) -> indicatif::BinaryBytes {
    indicatif::BinaryBytes(bytes)
}

pub fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or(format!("signal {number}"), |signal| signal.to_string())
}

pub fn ending(ending: Option<&Ending>) -> String {
    match ending {
        Some(Ending::Exited(code)) => format!("exited with status {code}"),
        Some(&Ending::Signalled(number)) => format!("was killed by {}", signal_name(number)),
        Some(Ending::Gone) => "ended; only the status of the process that rewarp started is known".into(),
        Some(Ending::Abandoned(reason)) => format!("went on after the recording had to stop: {reason}"),
        None => "is still running, or the recorder was killed".into(),
    }
}
