//! Float sums that are too many for the disk, and that a later launch rounds. See `rounded_sums.cu`.

use rewarp_trace::{Ending, Event, Sketch, Span, Trace};

use super::*;

/// Elements. The disk takes no sums of the first size. Of the second, a slow one takes those of the first 40 steps or so.
const LARGE: u32 = 1_100_000;
const SMALL: u32 = 65_536;
const STEPS_OF_SMALL: u64 = 70;

impl Recording {
    /// With no checkpoints, whose places depend on timing, and which would put replay right by themselves.
    fn rounding(flags: &[&str], options: &str, arguments: &str, status: i32) -> Recording {
        let line =
            format!("{RECORD} {options} -- {} {arguments}", shared("rounded_sums.cu", flags).display());
        let case = Recording::of_line(Folder::new(), &line, status);
        drop_checkpoints(&case.trace);
        case
    }

    fn rounding_small(words: &str, status: i32) -> Recording {
        let options = format!("{SLOW_DISK} --tail-memory 0");
        Recording::rounding(OPTIMISED, &options, &format!("{STEPS_OF_SMALL} {SMALL} {words}"), status)
    }

    /// Gives what `replay` says of its repairs.
    #[track_caller]
    fn assert_verifies(&self) -> Value {
        let report = self.report("replay run.rwp", 0);
        assert!(report["standing"] == "verified" && report["first_launch"] == 0, "{report:#}");
        assert!(report["repairs"]["words"].as_u64() > Some(0), "{report:#}");
        report["repairs"].clone()
    }

    /// The address that the program printed after this word.
    fn address(&self, name: &str) -> &str {
        self.run.out.split_whitespace().skip_while(|word| *word != name).nth(1).unwrap()
    }

    /// What the debugger says of the state before a launch, and of its allocations.
    fn opened_at(&self, launch: &str) -> String {
        self.folder
            .run(&format!("rewarp debug run.rwp --launch '{launch}' --batch -ex 'info allocations'"), 0)
            .out
    }

    /// Writes `edited.rwp`.
    fn edit_sketches(&self, edit: impl Fn(&mut Option<Box<Sketch>>)) {
        let trace = Trace::open(&self.trace).unwrap();
        rewrite(&self.trace, &self.folder.path("edited.rwp"), |event, writer| {
            if *event == Event::End(Ending::Exited(0)) {
                let mut all = Vec::from_iter(trace.results(0..u64::MAX).unwrap().into_values());
                for results in &mut all {
                    edit(&mut results.sketch);
                    for (_, data) in &mut results.pieces {
                        *data = writer.store(&trace.bytes(data).unwrap()).unwrap();
                    }
                }
                writer.add_results(&all, false).unwrap();
            }
        });
    }
}

#[test]
fn a_run_verifies_from_its_first_step_by_sketches_of_a_few_thousandths() {
    let case = Recording::rounding(OPTIMISED, "", &format!("3 {LARGE}"), 0);
    let repairs = case.assert_verifies();
    assert!(repairs["sketches"] == 3 && repairs["reruns"] == 0, "{repairs}");
    assert!(repairs["bytes"].as_u64() < Some(3 * 2 * u64::from(LARGE) / 100), "{repairs}");

    case.edit_sketches(|sketch| *sketch = None);
    assert_eq!(case.report("replay edited.rwp --launch 3", 1)["standing"], "diverged");
}

#[test]
fn sketches_take_over_from_stored_sums_in_a_debug_build_too() {
    let case = Recording::rounding(DEBUG, SLOW_DISK, &format!("{STEPS_OF_SMALL} {SMALL}"), 0);
    let sketches = case.assert_verifies()["sketches"].as_u64().unwrap();
    assert!((20..STEPS_OF_SMALL).contains(&sketches), "{sketches}");
    // The count of steps among the parameters does not make each launch a new shape.
    assert!(case.report("info run.rwp", 0)["fences"].as_u64() < Some(10));
}

#[test]
fn sums_are_never_verified_until_they_are_overwritten() {
    let case = Recording::rounding_small("", 0);
    case.assert_verifies();
    let (report, text) = (case.report("replay run.rwp", 0), case.folder.run("rewarp replay run.rwp", 0).out);
    assert_eq!(
        report["unverified"],
        serde_json::json!([{ "address": case.address("sums"), "bytes": 4 * SMALL }])
    );
    assert!(text.contains("not verified: 256.00 KiB with float sums"), "{text}");

    for (kernel, of_state, of_sums) in [
        ("backward", "verified", "verified"),
        ("narrow", "replayed", "replayed"),
        ("update", "verified", "replayed"),
        ("clear", "verified", "replayed"),
    ] {
        let shown = case.opened_at(&format!("{kernel}#60"));
        let says = |line: &str, word| shown.lines().any(|it| it.contains(line) && it.contains(word));
        assert!(says("State before launch", of_state), "{shown}");
        assert!(says(&format!("{} ", case.address("sums")), of_sums), "{shown}");
        assert!(says(&format!("{} ", case.address("weights")), "verified"), "{shown}");
    }
}

#[test]
fn buffers_may_move_and_change_size_in_a_pool_beside_old_sums() {
    let case = Recording::rounding_small("pool", 0);
    case.assert_verifies();
    // It reads the half of the accumulator that has been overwritten, and the other half still has sums.
    let shown = case.opened_at("update#60");
    assert!(shown.contains("State before launch 304: verified"), "{shown}");
    let unverified = &case.report("replay run.rwp --launch 304", 0)["unverified"];
    let pool = u64::from_str_radix(&case.address("sums")[2..], 16).unwrap();
    let has = |offset: u32| {
        unverified.as_array().unwrap().iter().any(|it| {
            let start = u64::from_str_radix(&it["address"].as_str().unwrap()[2..], 16).unwrap();
            Span::new(start, it["bytes"].as_u64().unwrap()).contains(pool + u64::from(offset))
        })
    };
    assert_eq!(
        [0, 2 * SMALL - 4, 2 * SMALL, 4 * SMALL - 4].map(has),
        [false, false, true, true],
        "{unverified}"
    );
}

#[test]
fn launches_run_again_until_each_group_can_be_repaired() {
    for words in ["coin", "coin apart"] {
        let case = Recording::rounding(OPTIMISED, "", &format!("1 {LARGE} {words}"), 0);
        let repairs = case.assert_verifies();
        assert!(repairs["reruns"].as_u64() > Some(0), "{repairs}");
    }
}

#[test]
fn sums_that_differ_even_when_rounded_diverge_and_the_tail_has_the_end() {
    let line = format!(
        "{RECORD} {SLOW_DISK} -- {} 200 {SMALL} wide fail",
        shared("rounded_sums.cu", OPTIMISED).display()
    );
    let case = Recording::of_line(Folder::new(), &line, 1);
    let end = case.report("replay run.rwp --launch 798", 0);
    assert!(end["standing"] == "verified" && end["repairs"]["words"] == 0, "{end:#}");
    assert_eq!(end["unverified"], serde_json::json!([]));

    let report = Recording::rounding_small("wide", 0).report("replay run.rwp", 1);
    let divergence = &report["divergence"];
    assert!(
        divergence["difference"].as_str().unwrap().contains("than their sketch can repair"),
        "{report:#}"
    );
    assert!(divergence["label"].as_str().unwrap().starts_with("narrow#"), "{report:#}");
}

#[test]
fn a_late_fault_opens_exactly_with_no_tail() {
    let case = Recording::rounding_small("pool assert", 1);
    let report = case.report("explain run.rwp", 0);
    assert_eq!(report["label"], format!("update#{}", STEPS_OF_SMALL - 1), "{report:#}");
    assert!(report["caution"].is_null() && report["last_state"].is_null(), "{report:#}");
}

#[test]
fn a_pack_has_its_sketches_and_does_not_call_sums_verified() {
    let case = Recording::rounding_small("", 0);
    for (launches, standing) in [("240..247", "replayed"), ("242", "replayed"), ("243", "verified")] {
        case.folder.run(&format!("rm -f case.rwp; rewarp pack run.rwp --launch {launches} -o case.rwp"), 0);
        let report = case.report("replay case.rwp", 0);
        assert_eq!(report["standing"], standing, "{launches}: {report:#}");
    }
}

#[test]
fn a_damaged_sketch_is_an_error_or_a_divergence() {
    let case = Recording::rounding_small("", 0);
    let cases: [(fn(&mut Sketch), _, _); 5] = [
        (|it| it.sums.truncate(100), 2, "a sketch does not fit its memory"),
        (|it| it.spans[0].len = u64::MAX - 3, 2, "a sketch does not fit its memory"),
        (|it| it.spans[0].start = u64::MAX - 3, 2, "not mapped"),
        (|it| it.sums[5] ^= 1, 1, "than their sketch can repair"),
        (|it| (it.source, it.accumulators) = (u64::MAX, vec![Span::new(0, u64::MAX)]), 1, "diverged"),
    ];
    for (damage, status, message) in cases {
        case.edit_sketches(|sketch| sketch.iter_mut().for_each(|it| damage(it)));
        let run = case.folder.run("rewarp replay edited.rwp --launch 270", status);
        assert!(run.out.contains(message) || run.errors.contains(message), "{run:#?}");
    }
}

#[test]
fn sums_that_nothing_rounds_get_no_sketch_and_few_studies() {
    let case = Recording::of_drifting("scatter_nan.cu", SLOW_DISK, &format!("100 {SMALL} 0"), 0);
    let trace = Trace::open(&case.trace).unwrap();
    assert!(trace.results(0..u64::MAX).unwrap().values().all(|it| it.sketch.is_none()));
    assert!((1..10).contains(&trace.catalog().fences), "{}", trace.catalog().fences);
}

#[test]
fn a_study_gives_up_on_a_gpu_that_waits_for_the_host() {
    let case = Recording::rounding(OPTIMISED, "", &format!("3 {SMALL} blocked"), 0);
    assert_eq!(case.report("replay run.rwp", 0)["standing"], "verified");
}
