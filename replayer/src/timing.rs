//! Profiling where there is no profiler, as on many GPU machines.

use std::sync::LazyLock;
use std::time::Instant;

/// When this process first asked, if timings are wanted.
static START: LazyLock<Option<Instant>> =
    LazyLock::new(|| std::env::var_os("REWARP_TIMINGS").map(|_| Instant::now()));

/// In seconds. What takes less is not told.
const SHORTEST: f64 = 0.01;

pub fn is_on() -> bool {
    START.is_some()
}

pub fn timed<T>(what: &str, action: impl FnOnce() -> T) -> T {
    let Some(start) = *START else { return action() };
    let (began, outcome) = (Instant::now(), action());
    let (at, took) = ((began - start).as_secs_f64(), began.elapsed().as_secs_f64());
    if took >= SHORTEST {
        eprintln!("rewarp: at {at:.3} s, {} took {took:.3} s", what.rsplit("::").next().unwrap_or(what));
    }
    outcome
}
