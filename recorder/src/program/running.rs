//! Starts a program under the shim.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use rewarp_trace::Ending;

use super::signals;
use crate::Error;

/// Puts `shim` before whatever else the program would have preloaded.
pub fn preload(program: &mut Command, shim: &Path) {
    prepend(program, "LD_PRELOAD", shim.into());
    // AddressSanitizer would refuse to start behind the shim, which hides none of its functions.
    prepend(program, "ASAN_OPTIONS", "verify_asan_link_order=0".into());
}

/// To a list with colons between its items.
fn prepend(program: &mut Command, variable: &str, mut list: OsString) {
    let chosen = program.get_envs().find(|(name, _)| *name == variable).and_then(|(_, value)| value);
    if let Some(others) = chosen.map(OsString::from).or_else(|| std::env::var_os(variable)) {
        list.extend([":".as_ref(), others.as_os_str()]);
    }
    program.env(variable, list);
}

/// Runs a program that is not recorded. Signals are left to it.
pub fn run_to_end(mut program: Command) -> Result<ExitStatus, Error> {
    let mut child =
        program.spawn().map_err(|source| Error::Start { program: program.get_program().into(), source })?;
    signals::leave_to(child.id());
    Ok(child.wait()?)
}

pub fn ending_of(status: ExitStatus) -> Ending {
    status.code().map_or(Ending::Signalled(status.signal().unwrap_or(0)), Ending::Exited)
}
