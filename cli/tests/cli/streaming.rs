//! Copies that come faster than the disk's budget allows, on the emulator.

use std::ops::Range;

use rewarp_trace::Trace;
use serde_json::json;

use crate::support::*;

/// Batches of 64 KiB outrun this after the first twenty or so, and the tail has room for about a hundred.
const TIGHT: &[&str] =
    &["--disk-rate", "1M", "--tail-memory", "12M", "--tail-time", "100", "--no-host-memory"];
const STEPS: u64 = 600;

fn recorded(options: &[&str], mode: &str, ending: &str) -> Recording {
    Recording::of(
        &[TIGHT, options].concat(),
        &shared("streamed_copies.cu", DEBUG),
        &[mode, "600", "64", ending],
    )
}

fn last_stretch(case: &Recording) -> Range<u64> {
    let stretch = Trace::open(&case.trace).unwrap().last_stretch();
    stretch.start.launch..stretch.end.launch
}

/// All batches would take 37 MiB.
fn assert_most_is_withheld(case: &Recording) {
    let size = case.trace.metadata().unwrap().len();
    let is_told = case.run.errors.matches("outrun --disk-rate, so from now on").count() == 1;
    assert!(size < 14 << 20 && is_told, "{size}: {:#?}", case.run);
}

fn rerun(case: &Recording, mode: &str) -> Run {
    Run::of(
        rewarp().arg("rerun").arg(&case.trace).arg("--").arg(&case.program).args([mode, "600", "64", "pass"]),
    )
}

#[test]
fn a_fault_is_followed_to_a_batch_that_only_the_tail_had() {
    for (mode, ending, launch) in
        [("pageable", "fault", 599), ("pinned", "fault", 599), ("pinned", "early-fault", 589)]
    {
        let case = recorded(&[], mode, ending);
        assert_most_is_withheld(&case);
        assert!(last_stretch(&case).contains(&(launch - 5)));
        let explained = case.json("explain", &[], 0);
        assert_eq!(
            (&explained["launch"], &explained["origin"]["end"]),
            (&json!(launch), &json!("host")),
            "{explained:#}"
        );
        let shown = case.debug(&[], &["print label"]);
        assert_in_order(&shown, &["verified", "$1 = -2000000000"]);
        assert_eq!(case.json("replay", &[], 0)["launches_verified"], launch - last_stretch(&case).start);
    }
}

#[test]
fn a_prefetched_batch_is_kept_in_the_tail_or_else_on_the_disk() {
    let explained = recorded(&[], "prefetch", "fault").json("explain", &[], 0);
    assert_eq!(
        (&explained["launch"], &explained["origin"]["end"]),
        (&json!(599), &json!("host")),
        "{explained:#}"
    );
}

#[test]
fn a_fault_whose_tail_is_lost_opens_on_the_last_state() {
    const INPUT_FRAME: u32 = 16;
    let case = recorded(&[], "pinned", "fault");
    let whole = std::fs::read(&case.trace).unwrap();
    let (mut kept, mut rest) = (whole[..12].to_vec(), &whole[12..]);
    while !rest.is_empty() {
        let word = |at: usize| u32::from_le_bytes(rest[at..at + 4].try_into().unwrap());
        let (kind, len) = (word(0), 40 + word(4) as usize);
        kept.extend(rest.split_off(..len).unwrap().iter().filter(|_| kind != INPUT_FRAME));
    }
    std::fs::write(&case.trace, kept).unwrap();
    assert!(last_stretch(&case).end < STEPS);
    let shown = case.debug(&[], &["print label", "reverse-continue", "continue"]);
    // Launches that were queued together fail alike on the last state, unless a hash point tells them apart.
    assert!(
        shown.contains("launch 599 absorb#599") || shown.contains("to 599 fails on the last state"),
        "{shown}"
    );
    assert!(shown.contains("$1 = -2000000000"), "{shown}");
    let text = case.text("explain", &[], 0);
    assert!(
        text.starts_with("Launch 599 absorb#599 failed") || text.starts_with("The launch is not certain"),
        "{text}"
    );
    assert_in_order(&text, &["loaded -2000000000", "it was set before launch 59"]);
}

#[test]
fn the_end_of_a_run_that_passes_can_be_replayed_and_saved() {
    for ending in ["pass", "reset"] {
        let case = recorded(&[], "pinned", ending);
        assert_most_is_withheld(&case);
        let Range { start, end: STEPS } = last_stretch(&case) else { panic!("{:#?}", case.run) };
        let replayed = case.json("replay", &[], 0);
        assert_eq!(
            (&replayed["standing"], &replayed["launches_verified"]),
            (&json!("verified"), &json!(STEPS - start))
        );

        let (copy, holes) =
            (case.folder.path("copy.rwp"), Trace::open(&case.trace).unwrap().holes().to_vec());
        let hole = &holes[0];
        let said =
            run_on_cpu("replay", |it| it.arg(&case.trace).arg("--launch").arg(hole.start.launch.to_string()));
        assert!(
            said.expect(2)
                .errors
                .contains(&format!("the nearest that can is launch {}", hole.start.launch - 1))
        );
        case.debug(&[], &[&format!("save {}", copy.display())]);
        assert_eq!(Trace::open(&copy).unwrap().holes(), holes);
        assert!(run_on_cpu("replay", |it| it.arg(&copy)).expect(0).out.contains("verified"));
        assert!(rerun(&case, "pinned").expect(2).errors.contains("--keep-all"));
    }
}

#[test]
fn a_streams_pinned_buffer_is_never_called_recorded() {
    let case = recorded(&[], "pinned", "pass");
    for launch in [last_stretch(&case).start, STEPS - 1] {
        let shown = case.debug(&["--launch", &launch.to_string()], &["info allocations"]);
        let pinned = shown.lines().find(|line| line.contains("pinned")).unwrap();
        assert!(pinned.contains("replayed"), "{shown}");
    }
}

#[test]
fn a_run_that_is_killed_loses_its_tail_and_says_so() {
    let case = recorded(&[], "pinned", "kill");
    assert!(
        last_stretch(&case).end < STEPS && case.run.errors.contains("cannot be replayed"),
        "{:#?}",
        case.run
    );
    assert_eq!(case.json("replay", &[], 0)["divergence"], json!(null));
    assert!(case.text("explain", &[], 0).contains("cannot be replayed"));
}

#[test]
fn an_early_nan_is_followed_to_a_batch_that_was_withheld() {
    let options = ["--disk-rate", "128K", "--tail-memory", "12M", "--tail-time", "100", "--no-host-memory"];
    let case = Recording::of(&options, &shared("steady_uploads.cu", DEBUG), &["600", "64", "4", "nan"]);
    let explained = case.json("explain", &[], 0);
    assert_eq!(
        (&explained["label"], &explained["origin"]["end"]),
        (&json!("average#20"), &json!("host")),
        "{explained:#}"
    );
}

#[test]
fn with_no_tail_or_on_request_every_input_is_kept() {
    for options in [&["--keep-all"], &["--no-results"]] {
        let case = recorded(options, "pinned", "pass");
        assert_eq!(case.json("replay", &[], 0)["launches_verified"], STEPS);
        assert_eq!(rerun(&case, "pinned").expect(0).out, case.run.out);
    }
}

#[test]
fn streamed_outputs_leave_the_whole_run_to_replay_and_stop_a_rerun() {
    for mode in ["download", "queued-download"] {
        let case = recorded(&[], mode, "pass");
        assert_most_is_withheld(&case);
        let replayed = case.json("replay", &[], 0);
        assert_eq!(
            (&replayed["launches_verified"], &replayed["outputs_checked"]),
            (&json!(STEPS), &json!(STEPS))
        );
        let stopped = rerun(&case, mode).expect(1);
        assert!(stopped.out.is_empty() && stopped.errors.contains("record with --keep-all"), "{stopped:#?}");

        let whole = recorded(&["--keep-all"], mode, "pass");
        assert_eq!(rerun(&whole, mode).expect(0).out, case.run.out);
    }
}
