//! What the commands say of traces, and of mistakes. A GPU, if there is one, is hidden.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::*;

/// Runs in a folder with an empty file, a text file and a trace, which must hold no more afterwards.
fn rewarp(arguments: &[&str]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty"), "").unwrap();
    fs::write(folder.path().join("notes.txt"), "These words are not a trace.\n").unwrap();
    fs::copy(fixture("device_assert-debug"), folder.path().join("run.rwp")).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_rewarp"));
    let run = Run::of(command.args(arguments).current_dir(&folder).env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3, "{arguments:?} left a file");
    run
}

#[track_caller]
fn assert_one_message(arguments: &[&str], status: i32, words: &str) {
    let run = rewarp(arguments);
    assert_eq!((run.status.code(), &*run.out, run.errors.lines().count()), (Some(status), "", 1), "{run:#?}");
    assert!(run.errors.starts_with("rewarp: ") && run.errors.contains(words), "{run:#?}");
}

fn output(arguments: &[&str]) -> String {
    let run = rewarp(arguments);
    assert!(run.status.success() && run.errors.is_empty(), "{run:#?}");
    run.out
}

#[test]
fn asking_for_a_gpu_that_is_not_there_points_to_the_emulator() {
    assert_one_message(&["record", "--device", "gpu", "true"], 2, "--device cpu");
    assert_one_message(&["replay", "--device", "gpu", "run.rwp"], 2, "--device cpu");
}

#[test]
fn with_no_gpu_the_emulator_steps_in_and_says_so() {
    for run in [rewarp(&["replay", "run.rwp"]), rewarp(&["debug", "--batch", "--launch", "1", "run.rwp"])] {
        assert!(run.status.success(), "{run:#?}");
        assert_eq!(run.errors.matches("replaying on the emulator, since").count(), 1, "{run:#?}");
    }
}

#[test]
fn a_program_that_cannot_run_is_named() {
    assert_one_message(&["record", "--device", "cpu", "./absent"], 2, "cannot run ./absent");
    assert_one_message(&["record", "--device", "cpu", "./notes.txt"], 2, "that the file is executable");
}

#[test]
fn a_program_without_cuda_keeps_its_status_and_an_older_trace() {
    assert_one_message(
        &["record", "--device", "cpu", "-o", "run.rwp", "sh", "-c", "exit 7"],
        7,
        "there is no trace",
    );
    assert_one_message(&["record", "--device", "cpu", "true"], 0, "there is no trace");
}

#[test]
fn an_unwritable_output_is_refused_before_the_program_runs() {
    for output in [".", "absent/run.rwp", "empty/run.rwp"] {
        assert_one_message(
            &["record", "--device", "cpu", "-o", output, "echo", "ran"],
            2,
            "another place with -o",
        );
    }
}

#[test]
fn what_is_no_trace_is_refused_by_every_command() {
    for command in ["info", "log", "replay", "debug"] {
        for path in ["empty", "notes.txt", "/"] {
            assert_one_message(&[command, path], 2, &format!("{path} is not a rewarp trace; make one with"));
        }
        assert_one_message(&[command, "absent\x1b[2J"], 2, r"cannot open absent\u{1b}[2J");
    }
}

#[test]
fn a_launch_that_is_not_there_is_refused_with_those_that_are() {
    for command in ["replay", "debug"] {
        let with = |launch| [command, "run.rwp", "--launch", launch];
        assert_one_message(&with("4"), 2, "the trace has launches 0 to 3");
        assert_one_message(&with("check_sorted#4"), 2, "its launches are #0 to #3");
        assert_one_message(&with("absent#0"), 2, "absent");
        for malformed in ["", "#", "check_sorted#x", "1.5"] {
            let run = rewarp(&with(malformed));
            assert!(
                run.status.code() == Some(2) && run.errors.contains("give a number, KERNEL#N"),
                "{run:#?}"
            );
        }
    }
}

#[test]
fn info_describes_the_run() {
    let text = output(&["info", "run.rwp"]);
    for words in
        ["exited with status 1", "H100", "device-side assert (CUDA error 710)", "check_sorted, 4 launches"]
    {
        assert!(text.contains(words), "no {words:?} in\n{text}");
    }
    let info: Value = serde_json::from_str(&output(&["info", "run.rwp", "--json"])).unwrap();
    assert_eq!(info["ending"], json!({ "kind": "exited", "status": 1 }));
    assert_eq!(info["copies"], json!({ "count": 4, "bytes": 4096 }));
    assert!(
        info["launches"] == 4 && info["device"]["sm"] == 90 && info["errors"][0]["code"] == 710,
        "{info:#}"
    );
}

#[test]
fn log_lists_and_filters() {
    let text = output(&["log", "run.rwp"]);
    assert_eq!(text.lines().nth(7), Some("launch 3 check_sorted#3 grid (4,1,1) block (64,1,1) stream 0"));
    let kinds = |filter: &[&str]| -> Vec<Value> {
        let entries: Vec<Value> =
            serde_json::from_str(&output(&[&["log", "run.rwp", "--json"], filter].concat())).unwrap();
        entries.iter().map(|entry| entry["kind"].clone()).collect()
    };
    assert_eq!(kinds(&[]), [["copy", "launch"].repeat(4), vec!["error"]].concat());
    assert_eq!(kinds(&["--kernel", "sorted"]), ["launch"; 4]);
    assert!(kinds(&["--kernel", "absent"]).is_empty());
}
