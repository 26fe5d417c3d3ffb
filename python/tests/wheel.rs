//! Makes the wheel from this build, installs it outside the checkout, and runs the tests beside this file with it.
//!
//! `PYTEST_ADDOPTS` chooses among them.

use std::path::Path;
use std::process::Command;

use rewarp_toolkit::{build, fetch_wheels, program, workspace};

const TOOLS: [&str; 6] =
    ["hatchling==1.27.0", "ml-dtypes==0.5.3", "mypy==1.18.2", "numpy==2.2.6", "pip==25.2", "pytest==8.4.2"];
const PROGRAMS: [&str; 5] = ["growth", "nan_masked_softmax", "short_memcpy", "two_runs", "typed_buffers"];

fn run(command: &mut Command) {
    assert!(command.status().is_ok_and(|it| it.success()), "{command:?} failed");
}

#[test]
fn the_installed_wheel_passes_its_tests() {
    let (tools, folder) = (
        fetch_wheels("python-package", &TOOLS),
        tempfile::Builder::new().prefix("rewarp é").tempdir().unwrap(),
    );
    let (folder, prefix) = (folder.path(), folder.path().join("prefix"));
    let module = |name: &str| {
        let mut command = Command::new("timeout");
        command.arg("30m").arg(prefix.join("bin/python")).args(["-B", "-m", name]);
        command.current_dir(folder).env("PYTHONPATH", &tools).env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    run(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&prefix));

    // Compressing their debug information would take longer than all the tests.
    let command = Path::new(env!("CARGO_BIN_EXE_rewarp-for-wheel"));
    let native = std::env::current_exe().unwrap().with_file_name("librewarp_python.so");
    let mut hatchling = module("hatchling");
    for (variable, file) in [("REWARP_BUILT_COMMAND", command), ("REWARP_BUILT_MODULE", &native)] {
        run(Command::new("strip").arg(file).arg("-o").arg(folder.join(variable)));
        hatchling.env(variable, folder.join(variable));
    }
    run(hatchling.current_dir(workspace()).args(["build", "-t", "wheel", "-d"]).arg(folder));
    run(module("pip").args(["install", "--quiet", "--no-deps", "--no-index", "--find-links", ".", "rewarp"]));

    for name in PROGRAMS {
        let built = build(&program(&format!("{name}.cu")), &["-cudart", "shared", "-arch=sm_90", "-g", "-G"]);
        std::os::unix::fs::symlink(built, folder.join(name)).unwrap();
    }
    let mock = build(&program("mock_torch.c"), &["-cudart", "none", "-shared", "-Xcompiler", "-fPIC"]);
    std::os::unix::fs::symlink(mock, folder.join("mock_torch")).unwrap();
    let tests = workspace().join("python/tests");
    run(module("pytest").args(["-q", "-p", "no:cacheprovider", "--basetemp", "tests"]).arg(tests));
}
