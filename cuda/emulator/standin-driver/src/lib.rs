//! `libcuda.so.1` for `rewarp record --device cpu`: devices whose kernels run on the emulator.
//!
//! `exports` makes a symbol of each function in the driver's table, `api` reads their raw arguments, and
//! the other modules hold the state. No lock is held while a call waits for a stream.

mod api;
mod arena;
mod capture;
mod context;
mod event;
mod exports;
mod graph;
mod handles;
mod host;
mod image;
mod launch;
mod limits;
mod page_kernels;
mod pool;
mod settings;
mod sharing;
mod space;
mod stream;
mod transfer;
mod work;

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_driver::Status;

type Result<T = ()> = std::result::Result<T, Status>;

fn require(condition: bool, otherwise: Status) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}

/// A panic has already been reported as that call's error, and must not fail all later ones.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Tells the user, once, why a call fails with `status`.
fn explain(status: Status, reason: impl ToString) -> Status {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let reason = reason.to_string().replace(char::is_control, " ");
    if lock(&SAID).insert(reason.clone()) {
        let _ = writeln!(std::io::stderr(), "rewarp: {reason}");
    }
    status
}

fn lacking(what: &str) -> Result {
    Err(explain(Status::NOT_SUPPORTED, format!("the emulator lacks {what}")))
}
