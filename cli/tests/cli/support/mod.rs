//! What the tests share: programs to record, a folder to work in, and runs of the command.

mod folder;
mod programs;
mod recording;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};

use rewarp_trace::{Event, Trace, Writer};
use serde_json::Value;

use crate::watchdog;
pub use folder::{Folder, PASS};
pub use programs::{DEBUG, OPTIMISED, linked, shared};
pub use recording::Recording;

/// A finished run of the `rewarp` command.
#[derive(Debug)]
pub struct Run {
    pub status: ExitStatus,
    pub out: String,
    pub errors: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Run {
        let _watchdog = watchdog::Watchdog::start();
        let output = command.output().unwrap();
        let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { status: output.status, out, errors }
    }

    #[track_caller]
    pub fn expect(self, status: i32) -> Run {
        assert_eq!(self.status.code(), Some(status), "{self:#?}");
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{self:#?}"))
    }
}

pub fn fixture(name: &str) -> PathBuf {
    rewarp_toolkit::workspace().join(format!("tests/fixtures/{name}.rwp"))
}

pub fn rewarp() -> Command {
    Command::new(env!("CARGO_BIN_EXE_rewarp"))
}

pub fn run_on_cpu(command: &str, configure: impl FnOnce(&mut Command) -> &mut Command) -> Run {
    Run::of(configure(rewarp().args([command, "--device", "cpu"])))
}

pub fn replay(trace: &Path) -> Value {
    let run = run_on_cpu("replay", |rewarp| rewarp.arg(trace).arg("--json"));
    let report = run.json();
    assert_eq!(run.status.code(), Some((report["standing"] == "diverged").into()), "{run:#?}");
    report
}

/// The stop lines, printed values and notes of a session.
pub fn debug(trace: &Path, commands: &[&str]) -> Vec<String> {
    let commands = commands.iter().flat_map(|command| ["-ex", command]);
    let run = run_on_cpu("debug", |rewarp| rewarp.arg(trace).arg("--batch").args(commands));
    assert!(run.status.success(), "{run:#?}");
    run.out
        .lines()
        .filter(|line| ["launch ", "$", "note: "].iter().any(|start| line.starts_with(start)))
        .map(String::from)
        .collect()
}

/// Copies a trace's events, and leaves out its saved histories.
pub fn rewrite(from: &Path, to: &Path, edit: impl Fn(&mut Event, &mut Writer)) {
    let (trace, mut writer) = (Trace::open(from).unwrap(), Writer::create(to).unwrap());
    for (_, mut event) in trace.events(0).map(Result::unwrap) {
        if let Some(data) = event.data_mut() {
            *data = writer.store(&trace.bytes(data).unwrap()).unwrap();
        }
        edit(&mut event, &mut writer);
        writer.append(&event).unwrap();
    }
    writer.flush().unwrap();
}

/// Their hashes stay.
pub fn drop_checkpoints(path: &Path) {
    let trace = Trace::open(path).unwrap();
    let mut copy = Writer::continuing(&trace, trace.start(), path).unwrap();
    copy.copy_run(&trace, trace.catalog().end.event, false, |_| {}).unwrap();
    for &hash_point in &trace.catalog().hash_points {
        copy.copy_hash_point(&trace, rewarp_trace::HashPointInfo { checkpoint: false, ..hash_point })
            .unwrap();
    }
    copy.rename(path).unwrap();
}

#[track_caller]
pub fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("expected {part:?} at its place in:\n{text}")).1
    });
}
