//! A finished run of `record` on the emulator, with its trace.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Folder, Run, run_on_cpu};

pub struct Recording {
    pub run: Run,
    pub trace: PathBuf,
    pub program: PathBuf,
    pub folder: Folder,
}

impl Recording {
    pub fn of(options: &[&str], program: &Path, arguments: &[&str]) -> Recording {
        Recording::to(Folder::empty(), "a run.rwp", options, program, arguments)
    }

    /// The trace gets this name in `folder`.
    pub fn to(folder: Folder, name: &str, options: &[&str], program: &Path, arguments: &[&str]) -> Recording {
        let trace = folder.path(name);
        let run =
            run_on_cpu("record", |it| it.arg("-o").arg(&trace).args(options).arg(program).args(arguments));
        Recording { run, trace, program: program.into(), folder }
    }

    /// What a command prints for the trace.
    #[track_caller]
    pub fn text(&self, command: &str, arguments: &[&str], status: i32) -> String {
        run_on_cpu(command, |rewarp| rewarp.arg(&self.trace).args(arguments)).expect(status).out
    }

    #[track_caller]
    pub fn json(&self, command: &str, arguments: &[&str], status: i32) -> Value {
        serde_json::from_str(&self.text(command, &[arguments, &["--json"]].concat(), status)).unwrap()
    }

    #[track_caller]
    pub fn debug(&self, options: &[&str], commands: &[&str]) -> String {
        let commands = commands.iter().flat_map(|&command| ["-ex", command]);
        self.text("debug", &options.iter().copied().chain(["--batch"]).chain(commands).collect::<Vec<_>>(), 0)
    }
}
