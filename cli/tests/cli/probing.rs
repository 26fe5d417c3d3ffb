//! `rewarp doctor`.

use std::process::Command;

use serde_json::Value;

use crate::Run;
use crate::emulator::run_on_cpu;

#[test]
fn the_doctor_proves_the_emulator() {
    let run = run_on_cpu("doctor", |rewarp| rewarp.arg("--json"));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:#?}"));
    let passed = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == true);
    let names: Vec<_> = passed.map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["record", "replay", "step", "search", "windows"], "{run:#?}");
    assert!(run.status.success() && report["ok"] == true);
}

#[test]
fn the_doctor_says_what_is_wrong_where_there_is_no_gpu() {
    let run =
        Run::of(Command::new(env!("CARGO_BIN_EXE_rewarp")).arg("doctor").env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!((run.status.code(), run.out.lines().count()), (Some(1), 1), "{run:#?}");
    assert!(run.out.starts_with("FAILED record") && run.out.contains("NVIDIA"), "{run:#?}");
}
