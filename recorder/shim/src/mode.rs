//! What the shim is doing in this process, and in the calling thread.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

/// Set by `rewarp record` when the driver is the emulator.
const EMULATED_VARIABLE: &str = "REWARP_EMULATED";
/// Names a folder with the `trace`, the `check` to make and the launches that are `stops`. The shim leaves a
/// `report` there.
const RERUN_VARIABLE: &str = "REWARP_RERUN";

static STOPPED: AtomicBool = AtomicBool::new(false);

thread_local! {
    // It has no destructor, so it is still there while the thread or the process exits.
    static IN_HOOK: Cell<bool> = const { Cell::new(false) };
}

pub fn is_emulated() -> bool {
    std::env::var_os(EMULATED_VARIABLE).is_some()
}

pub fn rerun_folder() -> Option<&'static Path> {
    static FOLDER: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| std::env::var_os(RERUN_VARIABLE).map(PathBuf::from));
    FOLDER.as_deref()
}

pub fn is_rerun() -> bool {
    rerun_folder().is_some()
}

/// From now on nothing is recorded. Hooks still run, since managed memory must still be served.
pub fn stop() {
    STOPPED.store(true, Ordering::Relaxed);
}

pub fn is_stopped() -> bool {
    STOPPED.load(Ordering::Relaxed)
}

pub fn is_in_hook() -> bool {
    IN_HOOK.get()
}

pub fn unless_nested<T>(action: impl FnOnce() -> T) -> Option<T> {
    if IN_HOOK.replace(true) {
        return None;
    }
    let result = crate::host::stack::with_room(action);
    IN_HOOK.set(false);
    Some(result)
}
