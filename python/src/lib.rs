//! `rewarp._native`, which the typed classes in `python/rewarp` wrap. `_native.pyi` declares it, and must change with it.

mod debugger;
mod errors;
mod launches;
mod memory;
mod objects;
mod opened;
mod runner;
mod trace;

use pyo3::prelude::*;

/// Whether this process is being recorded, and its trace has got a checkpoint.
#[pyfunction]
fn snapshot(py: Python<'_>) -> PyResult<bool> {
    let mut signals = Ok(());
    let is_kept = py.detach(|| {
        rewarp_recorder::snapshot_of_self(|| {
            signals = Python::attach(|py| py.check_signals());
            signals.is_ok()
        })
    });
    signals.map(|()| is_kept)
}

#[pyfunction]
fn set_program(path: std::path::PathBuf) -> PyResult<()> {
    Ok(rewarp_replayer::set_program(&path)?)
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    #[expect(non_upper_case_globals, reason = "it is Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use super::{debugger::Debugger, memory::Bytes, set_program, snapshot, trace::Trace};
}
