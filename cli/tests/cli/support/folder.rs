//! A folder of a test's own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{DEBUG, Run, shared};

pub const PASS: &str = "./pass launches 0 3";

pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn empty() -> Folder {
        Folder(tempfile::tempdir().unwrap())
    }

    /// With `./pass`, `./fail`, and a TMPDIR of its own.
    pub fn new() -> Folder {
        let folder = Folder::empty();
        fs::create_dir(folder.path("tmp")).unwrap();
        for (name, source) in [("pass", "long_runs.cu"), ("fail", "device_assert.cu")] {
            std::os::unix::fs::symlink(shared(source, DEBUG), folder.path(name)).unwrap();
        }
        folder
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// A line of bash, in which `rewarp` is the command under test.
    pub fn shell(&self, line: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_rewarp")).with_file_name("");
        let mut bash = Command::new("bash");
        bash.args(["-o", "pipefail", "-c", line]).current_dir(&self.0).env("TMPDIR", self.path("tmp"));
        bash.env("PATH", format!("{}:{}", binaries.display(), std::env::var("PATH").unwrap()));
        bash.env("CUDA_VISIBLE_DEVICES", "");
        bash
    }

    #[track_caller]
    pub fn run(&self, line: &str, status: i32) -> Run {
        let run = Run::of(&mut self.shell(line));
        assert_eq!(run.status.code(), Some(status), "{line}: {run:#?}");
        run
    }
}
