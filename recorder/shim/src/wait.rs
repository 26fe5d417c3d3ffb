//! Waiting with a bound.

use std::time::{Duration, Instant};

/// Whether `is_over` came true in time. The GPU may be waiting for this very thread, so every wait has an end.
pub fn within(patience: Duration, mut is_over: impl FnMut() -> bool) -> bool {
    const SPIN: Duration = Duration::from_millis(1);
    let began = Instant::now();
    while !is_over() {
        match began.elapsed() {
            waited if waited > patience => return false,
            waited if waited > SPIN => std::thread::sleep(Duration::from_micros(100)),
            _ => std::thread::yield_now(),
        }
    }
    true
}
