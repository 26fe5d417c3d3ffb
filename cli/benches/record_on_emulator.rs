//! `cargo bench --bench record_on_emulator`: how long `rewarp record --device cpu` takes on each
//! deterministic program, built with `-G`.

use std::process::{Command, Stdio};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use rewarp_toolkit::{build, program};

const PROGRAMS: [&str; 5] = [
    "hang_split_k.cu",
    "host_segfault_late.cu",
    "illegal_access_late.cu",
    "nan_masked_softmax.cu",
    "virtual_call_host_vtable.cu",
];

fn children_cpu_seconds() -> nix::Result<f64> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    Ok((usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let trace = folder.path().join("run.rwp");
    println!("{:30}{:>10}{:>8}{:>8}   (seconds; the median of 3 runs)", "program", "launches", "wall", "CPU");
    for name in PROGRAMS {
        let mut record = Command::new(env!("CARGO_BIN_EXE_rewarp"));
        record
            .args(["record", "--device", "cpu", "-o"])
            .arg(&trace)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        record.arg(build(&program(name), &["-cudart", "shared", "-arch=sm_90", "-g", "-G"]));
        let mut runs = [(0.0, 0.0); 3];
        for run in &mut runs {
            let (began, cpu_before) = (Instant::now(), children_cpu_seconds()?);
            record.status()?;
            *run = (began.elapsed().as_secs_f64(), children_cpu_seconds()? - cpu_before);
        }
        runs.sort_by(|a, b| a.0.total_cmp(&b.0));
        let ((wall, cpu), launches) = (runs[1], rewarp_trace::Trace::open(&trace)?.catalog().end.launch);
        std::fs::remove_file(&trace)?;
        println!("{name:30}{launches:>10}{wall:>8.2}{cpu:>8.2}");
    }
    Ok(())
}
