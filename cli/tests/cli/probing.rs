//! `rewarp doctor`.

use serde_json::Value;

use crate::support::*;

#[test]
fn the_doctor_proves_the_emulator() {
    let run = run_on_cpu("doctor", |rewarp| rewarp.arg("--json"));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:#?}"));
    let passed = report["checks"].as_array().unwrap().iter().filter(|check| check["ok"] == true);
    let names: Vec<_> = passed.map(|check| check["name"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        ["record", "replay", "step", "search", "windows", "doubles", "tensor", "calls", "async", "fault"],
        "{run:#?}"
    );
    assert!(run.status.success() && report["ok"] == true);
}

#[test]
fn the_doctor_says_what_is_wrong_where_there_is_no_gpu() {
    let run = Folder::new().run("rewarp doctor", 1);
    assert_eq!(run.out.lines().count(), 1, "{run:#?}");
    assert!(run.out.starts_with("FAILED record") && run.out.contains("NVIDIA"), "{run:#?}");
}

#[test]
fn the_doctor_tries_a_program_and_writes_a_report_without_its_arguments() {
    let folder = Folder::new();
    let run = folder.run("SECRET=hunter2 rewarp doctor --device cpu env TOKEN=hunter2 ./fail", 0);
    let text = std::fs::read_to_string(folder.path("rewarp-doctor.json")).unwrap();
    let report: Value = serde_json::from_str(&text).unwrap();
    let [.., runtime, program] = &report["checks"].as_array().unwrap()[..] else { panic!("{text}") };
    assert!(runtime["detail"].as_str().unwrap().ends_with("of code from CUDA 13.0"), "{text}");
    assert_eq!(program["detail"], "the probes change no result of check_sorted#0");
    assert!(report["system"].as_str().unwrap().starts_with("Linux") && !text.contains("hunter2"), "{text}");
    assert!(run.errors.contains("wrote rewarp-doctor.json"), "{run:#?}");

    let run = folder.run("rewarp doctor --device cpu true", 1);
    assert!(run.out.contains("FAILED runtime true ran nothing on the emulator"), "{run:#?}");
    assert!(run.errors.contains("wrote rewarp-doctor.json"), "{run:#?}");
    let run = folder.run("echo mine >notes; rewarp doctor --device cpu -o notes; cat notes", 0);
    assert!(run.out == "mine\n" && run.errors.contains("cannot write notes"), "{run:#?}");
}
