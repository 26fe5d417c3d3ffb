//! End-to-end tests of the `rewarp` command.

mod coverage;
mod debugging;
mod drift;
mod editors;
mod emulator;
mod format_3;
mod host;
mod interposing;
mod jobs;
mod long_runs;
mod manual;
mod messages;
mod order;
mod ordinary_input;
mod origins;
mod outputs;
mod probing;
mod races;
mod recorded_process;
mod rerun;
mod secrets;
mod sharing;
mod sites;
mod toolkits;
mod untrusted;
mod watchdog;

use std::path::PathBuf;
use std::process::{Command, ExitStatus};

/// A finished run of the `rewarp` command.
#[derive(Debug)]
struct Run {
    status: ExitStatus,
    out: String,
    errors: String,
}

impl Run {
    fn of(command: &mut Command) -> Run {
        let _watchdog = watchdog::Watchdog::start();
        let output = command.output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status, out, errors }
    }
}

fn fixture(name: &str) -> PathBuf {
    rewarp_toolkit::workspace().join(format!("tests/fixtures/{name}.rwp"))
}
