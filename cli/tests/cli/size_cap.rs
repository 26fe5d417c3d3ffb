//! Runs whose inputs or calls do not fit under the size cap, on the emulator.

use std::ops::Range;

use rewarp_trace::Trace;
use serde_json::json;

use crate::long_runs::Live;
use crate::support::*;

const CAP: u64 = 16 << 20;

/// 62 MiB of inputs, in steps of four launches.
fn recorded(options: &[&str], ending: &str) -> Recording {
    let options = [&["--max-size", "16M"], options].concat();
    Recording::of(&options, &shared("steady_uploads.cu", DEBUG), &["1000", "64", "4", ending])
}

fn stretches(case: &Recording) -> Vec<Range<u64>> {
    let info = Run::of(rewarp().args(["info", "--json"]).arg(&case.trace)).json();
    assert!(info["bytes"].as_u64().unwrap() <= CAP, "{info:#}");
    let range = |it: &serde_json::Value| {
        let first = it["first_launch"].as_u64().unwrap();
        first..first + it["launches"].as_u64().unwrap()
    };
    info["replayable"].as_array().unwrap().iter().map(range).collect()
}

fn rerun(case: &Recording, ending: &str) -> Run {
    Run::of(
        rewarp().arg("rerun").arg(&case.trace).arg("--").arg(&case.program).args(["1000", "64", "4", ending]),
    )
}

#[test]
fn old_inputs_go_and_the_fault_is_still_followed_to_its_batch() {
    let case = recorded(&[], "fault");
    let [Range { start, end: 4000 }] = stretches(&case)[..] else { panic!("{:?}", stretches(&case)) };
    assert!((2900..3990).contains(&start) && case.run.errors.contains("cannot be replayed"), "{start}");
    let replayed = case.json("replay", &[], 0);
    assert_eq!(
        (&replayed["first_launch"], &replayed["launches_verified"]),
        (&json!(start), &json!(3999 - start))
    );
    let explained = case.json("explain", &[], 0);
    assert_eq!((&explained["launch"], &explained["origin"]["end"]), (&json!(3999), &json!("host")));
    assert_eq!(
        Run::of(rewarp().args(["log", "--kernel", "count"]).arg(&case.trace)).out.lines().count(),
        1000
    );

    for (command, more) in [("replay", &[][..]), ("debug", &["--batch"])] {
        let said = run_on_cpu(command, |it| it.arg(&case.trace).args(["--launch", "100"]).args(more))
            .expect(2)
            .errors;
        assert!(said.contains(&format!("the nearest that can is launch {start}")), "{said}");
    }
    assert!(rerun(&case, "fault").expect(2).errors.contains("--keep-all"));
}

#[test]
fn the_way_to_an_early_nan_is_kept_and_saved() {
    let case = recorded(&[], "nan");
    let kept = stretches(&case);
    assert!(kept.len() == 2 && kept[0].contains(&80) && kept[1].end == 4000, "{kept:?}");
    let explained = case.json("explain", &[], 0);
    assert_eq!((&explained["label"], &explained["origin"]["end"]), (&json!("average#20"), &json!("host")));
    assert_eq!(case.json("replay", &["--launch", "80"], 0)["standing"], "verified");

    let copy = case.folder.path("copy.rwp");
    let commands = ["continue", "continue", "continue", &format!("save {}", copy.display())];
    let shown = case.debug(&["--launch", "80"], &commands);
    assert_in_order(&shown, &[&format!("launch {} ", kept[0].end - 1), "cannot be replayed"]);
    assert_eq!(Trace::open(&copy).unwrap().holes(), Trace::open(&case.trace).unwrap().holes());
}

#[test]
fn no_answer_is_made_up_for_what_was_dropped() {
    let text = recorded(&[], "old-index").text("explain", &[], 0);
    assert_in_order(&text, &["loaded 2000000000", "it was set before launch", "size cap"]);
    let case = recorded(&[], "pass");
    assert_eq!(case.json("explain", &[], 0)["cannot_tell"], true);
    assert!(case.text("races", &[], 0).contains("cannot be replayed"));
}

#[test]
fn a_race_between_streams_is_shown_where_it_can_be_replayed() {
    let text = recorded(&[], "race").text("races", &[], 1);
    assert!(text.contains("Race between") && !text.contains("nothing was compared"), "{text}");
}

#[test]
fn keep_all_passes_the_cap_and_says_so() {
    let case = recorded(&["--keep-all"], "pass");
    assert!(case.run.errors.contains("has grown past its size cap"), "{:#?}", case.run);
    assert_eq!(case.json("replay", &[], 0)["launches_verified"], 4000);
    rerun(&case, "pass").expect(0);
}

#[test]
fn the_file_is_under_the_cap_all_along_and_old_calls_go_last() {
    let mut live = Live::start(&["--max-size", "2M", "--no-host-memory"], ["inputs", "2", "stdin"]);
    let had_hole = std::cell::Cell::new(false);
    live.until(|trace| {
        assert!(trace.intact_len() <= 2 << 20, "{}", trace.intact_len());
        had_hole.set(had_hole.get() || trace.start().event == 0 && !trace.holes().is_empty());
        trace.start().launch > 0
    });
    let trace = live.succeed();
    assert!(had_hole.get() && trace.damage().is_none());
    assert_eq!(replay(&live.trace)["standing"], "verified");
}
