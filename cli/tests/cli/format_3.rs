//! Whole traces of format 3, as the release that wrote them left them.

use serde_json::Value;

use crate::support::*;

#[test]
fn they_replay() {
    for (name, verified, launches) in
        [("solver-emulated", 40, 40), ("host_segfault_late-emulated", 2916, 5202)]
    {
        let report = replay(&fixture(name));
        assert!(
            report["divergence"].is_null()
                && report["launches_verified"] == verified
                && report["launches"] == launches,
            "{report:#}"
        );
    }
}

#[test]
fn they_rerun() {
    let mut rerun = rewarp();
    rerun.arg("rerun").arg(fixture("solver-emulated")).arg("--").arg(linked("solver.cu"));
    let run = Run::of(rerun.args(["20", "0.3", "0"]));
    assert!(run.status.success(), "{run:#?}");
    assert!(run.out.ends_with("iteration 19: residual 0.805677414, step 0.210209936\n"), "{run:#?}");
}

#[test]
fn one_from_a_gpu_has_its_launches_and_output() {
    let run = Run::of(rewarp().arg("log").arg(fixture("solver-debug")));
    assert!(
        run.out.contains("launch 39 ") && run.out.contains("iteration 19: residual 0.805677414"),
        "{run:#?}"
    );
}

#[test]
fn their_checkpoints_of_the_host_give_cores() {
    let folder = tempfile::tempdir().unwrap();
    let mut core = rewarp();
    core.arg("core").arg(fixture("host_segfault_late-emulated")).arg("--json").arg("-o");
    let run = Run::of(core.arg(folder.path().join("core")));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:#?}"));
    assert!(report["label"] == "pick_token#2600" && report["signal"] == "SIGSEGV", "{report:#}");
    assert!(std::fs::read(folder.path().join("core")).unwrap().starts_with(b"\x7fELF"));
}
