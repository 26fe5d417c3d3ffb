//! `cargo run --example tour`: builds a program with a bug, records it, and opens the debugger at the bug.
//! Arguments go to `rewarp debug`.

use std::env;
use std::error::Error;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rewarp_toolkit::{build, program, tool, workspace};

const ADVICE: &str = "The kernel faulted thousands of launches in. Try: print cell, reverse-next twice, \
                      print x, list, help, quit.";

fn main() -> Result<(), Box<dyn Error>> {
    let tools = tool("nvcc").with_file_name("");
    eprintln!("Building tests/programs/illegal_access_late.cu");
    let example = build(&program("illegal_access_late.cu"), &["-g", "-G", "-cudart", "shared"]);
    let trace = workspace().join("target/tour.rwp");

    // On a GPU, the program needs the toolkit's runtime, and the debugger its disassembler.
    let extended = |name, folder| {
        let others =
            env::var_os(name).into_iter().flat_map(|list| env::split_paths(&list).collect::<Vec<_>>());
        env::join_paths(others.chain([folder])).map(|list| (name, list))
    };
    let paths = [extended("PATH", tools.clone())?, extended("LD_LIBRARY_PATH", tools.join("../lib64"))?];
    let cargo = |action| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([action, "--package", "rewarp", "--manifest-path"]).arg(workspace().join("Cargo.toml"));
        cargo.args((!cfg!(debug_assertions)).then_some("--release")).envs(paths.clone());
        cargo
    };
    if !cargo("build").status()?.success() {
        return Err("rewarp does not build".into());
    }

    eprintln!("\n$ rewarp record -o target/tour.rwp -- illegal_access_late");
    // The program is meant to fail, and `record` exits as it does. So success shows in a new trace.
    let _ = std::fs::remove_file(&trace);
    cargo("run").args(["--quiet", "--", "record", "-o"]).args([&trace, &example]).status()?;
    if !trace.exists() {
        return Err("nothing was recorded".into());
    }
    eprintln!("\n{ADVICE}\n\n$ rewarp debug target/tour.rwp");
    Err(cargo("run").args(["--quiet", "--", "debug"]).arg(trace).args(env::args_os().skip(1)).exec().into())
}
