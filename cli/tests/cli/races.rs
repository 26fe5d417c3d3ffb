//! `races` inside a launch, and `--chaos` at replay, on the emulator.

use std::collections::BTreeSet;
use std::path::PathBuf;

use rewarp_toolkit::{build_text, program};
use serde_json::Value;

use crate::support::*;

const SMALL: [&str; 2] = ["-DKEYS=128", "-DTRIALS=2"];

fn source(name: &str) -> String {
    std::fs::read_to_string(program(name)).unwrap()
}

fn lines_with(name: &str, ending: &str) -> BTreeSet<u64> {
    (1..).zip(source(name).lines()).filter(|(_, text)| text.ends_with(ending)).map(|(line, _)| line).collect()
}

fn line_with(name: &str, ending: &str) -> u64 {
    lines_with(name, ending).pop_first().unwrap()
}

fn lines_of(race: &Value) -> BTreeSet<u64> {
    ["first", "second"].map(|side| race[side]["line"].as_u64().unwrap()).into()
}

/// The program tries tiles up to the number of its keys.
fn ranking(name: &str, flags: &[&str]) -> PathBuf {
    let text = source(name).replace("tile <= kMaxTile", "tile <= kKeys");
    build_text(name, &text, &[&["-cudart", "shared"], flags, &SMALL].concat())
}

#[test]
fn each_kind_of_race_is_found_and_each_kind_of_ordering_is_honoured() {
    let text = source("races.cu");
    let names = text.split("KERNEL ").filter_map(|rest| rest.split_once('(')).map(|(name, _)| name);
    let racy = names.filter(|name| name.starts_with("racy_"));
    let marked: BTreeSet<_> = racy.map(|name| (format!("{name}#0"), lines_with("races.cu", name))).collect();
    assert_eq!(marked.len(), 10);
    for (flags, options) in [(DEBUG, &[][..]), (OPTIMISED, &[]), (OPTIMISED, &["--chaos=5"])] {
        let case = Recording::of(options, &shared("races.cu", flags), &[]);
        assert_eq!(case.run.out, "cudaSuccess\n");
        let report = case.json("races", &[], 1);
        let races = report["races"].as_array().unwrap().iter();
        let found = races.map(|race| (race["first"]["label"].as_str().unwrap().to_owned(), lines_of(race)));
        assert_eq!(found.collect::<BTreeSet<_>>(), marked, "{flags:?} {options:?}");
        assert_eq!(report["unexamined"], serde_json::json!([]), "{flags:?} {options:?}");
    }
}

#[test]
fn a_missing_barrier_is_named_and_its_interleaving_is_kept() {
    let name = "missing_syncthreads.cu";
    let (store, load) = (line_with(name, "// CAUSE"), line_with(name, "< mine;"));
    let case = Recording::of(&["--chaos=3"], &ranking(name, DEBUG), &[]);
    assert!(case.run.out.starts_with("FAIL"), "{}", case.run.out);
    let out = case.text("races", &[], 1);
    let named = |kind: &str, line: u64| {
        out.lines().any(|it| {
            it.starts_with(&format!("  {kind:<6} launch ")) && it.ends_with(&format!("{name}:{line}"))
        })
    };
    assert!(out.starts_with("Race between warps") && named("store", store) && named("load", load), "{out}");
    assert!(out.contains("1 race found"), "{out}");
    assert_eq!(case.json("explain", &[], 0)["failure"], "race");

    let caught = &case.json("replay", &["--launch", "last", "--chaos"], 1)["caught"];
    assert_eq!((&caught["saved"], &caught["is_recorded_outcome"]), (&true.into(), &false.into()), "{caught}");
    let [reader, writer] = ["place", "store"].map(|side| caught[side]["thread"][0].as_u64().unwrap());
    assert_ne!(reader / 32, writer / 32);
    let commands = ["print slot", "watch -l tile[slot]", "reverse-continue", "print base > 0"];
    let out = case.debug(&["--launch", "last"], &commands);
    let stops: Vec<_> =
        out.lines().filter_map(|line| line.strip_prefix("launch ")?.split_once(" thread ")).collect();
    let expected =
        [(reader, load), (writer, store)].map(|(thread, line)| format!("({thread},0,0) at {name}:{line}"));
    assert_eq!(stops.iter().map(|(_, rest)| *rest).collect::<Vec<_>>(), expected, "{out}");
    assert!(out.contains(&format!("$1 = {writer}\n")) && out.contains("not the recorded outcome"), "{out}");
    assert_eq!(out, case.debug(&["--launch", "last"], &commands));
    assert_eq!(case.json("replay", &[], 0)["standing"], "verified");

    let case = Recording::of(&["--chaos=3"], &ranking(name, &[OPTIMISED, &["-DMENDED"]].concat()), &[]);
    assert_eq!(case.run.out, "ok\n");
    let text = case.text("races", &[], 0);
    assert!(text.starts_with("No race found; 6 launches examined inside.\nnot looked for: "), "{text}");
}

#[test]
fn chaos_loses_races_that_a_plain_run_wins() {
    let name = "narrow_races.cu";
    let case = Recording::of(&[], &shared(name, DEBUG), &["3"]);
    assert_eq!(case.run.out, "ok\n");
    assert_eq!(case.json("races", &[], 1)["races"].as_array().unwrap().len(), 3);
    assert_eq!(case.json("races", &["--launch", "steady#0"], 0)["examined"], serde_json::json!([3]));
    for (launch, mark) in [("0", "// LOAD"), ("1", "// FAULT"), ("2", "// OTHER BLOCK")] {
        let caught = &case.json("replay", &["--launch", launch, "--chaos", "0"], 1)["caught"];
        assert_eq!(caught["place"]["line"], line_with(name, mark), "{caught}");
        assert_eq!(caught["fault"].is_null(), launch != "1", "{caught}");
    }
    let out = case.debug(&["--launch", "0"], &["print handed", "launch 1", "print rounds"]);
    assert!(
        out.contains("$1 = 0\n")
            && out.contains("illegal memory access")
            && out.contains("// FAULT\n$2 = 3\n"),
        "{out}"
    );
    assert!(!case.debug(&["--launch", "1", "--plain"], &["continue"]).contains("illegal memory access"));
    let out = case.debug(&["--launch", "3", "--chaos"], &[]);
    assert!(out.contains("ended as a plain run does in each of 200 shaken runs"), "{out}");
    assert_eq!(case.text("replay", &["--chaos"], 2), "");
}

#[test]
fn chaos_does_not_hide_a_recorded_fault() {
    let text = "__global__ void late(int *out) {
        __shared__ int index;
        if (threadIdx.x == 0) index = 1 << 29;
        __syncthreads();
        if (threadIdx.x == 32) index = 0;
        if (threadIdx.x == 0) out[index] = 1;
    }
    int main() { int *out; cudaMalloc(&out, 4); late<<<1, 64>>>(out); return !!cudaDeviceSynchronize(); }";
    let program = build_text("late.cu", text, &[&["-cudart", "shared"], DEBUG].concat());
    let case = Recording::of(&["--until-failure=20", "--chaos=1"], &program, &[]);
    let caught = &case.json("replay", &["--launch", "fault", "--chaos"], 1)["caught"];
    assert!(caught["effect"] == "it completes" && caught["saved"] == false, "{caught}");
    let out = case.debug(&[], &[]);
    assert!(
        out.contains("fails as the plain run does") && out.contains("thread (0,0,0) at late.cu:6"),
        "{out}"
    );
}

#[test]
fn cub_has_no_race() {
    let case = Recording::of(&[], &shared("cub_sort_scan.cu", OPTIMISED), &["12000"]);
    assert_eq!(case.run.out, "ok\n");
    let report = case.json("races", &[], 0);
    assert_eq!(report["examined"].as_array().unwrap().len(), report["launches"], "{report:#}");
}

#[test]
fn a_grid_that_is_too_large_is_sampled_and_said_to_be() {
    let name = "large_races.cu";
    let report = Recording::of(&[], &shared(name, OPTIMISED), &[]).json("races", &[], 1);
    let found: Vec<_> = report["races"].as_array().unwrap().iter().map(lines_of).collect();
    assert_eq!(found, ["// edge", "// total"].map(|mark| lines_with(name, mark)), "{report:#}");
    let sampled = "In launch 0 edge#0 and 1 other, only the first and last few blocks were examined for races within a block.";
    assert_eq!(report["unexamined"], serde_json::json!([sampled]));
}

#[test]
fn a_bulk_copy_whose_wait_is_not_followed_is_named() {
    let text = r#"
        __global__ void store(int *out) {
            __shared__ __align__(16) int tile[4];
            tile[0] = 1;
            asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 16;"
                         :: "l"(out), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
        }
        int main() { int *out; cudaMalloc(&out, 16); store<<<1, 1>>>(out); return cudaDeviceSynchronize(); }"#;
    let case =
        Recording::of(&[], &build_text("bulk.cu", text, &[&["-cudart", "shared"], OPTIMISED].concat()), &[]);
    let unexamined = case.json("races", &[], 0)["unexamined"].to_string();
    assert!(unexamined.contains("waits for bulk copies out of shared memory"), "{unexamined}");
}
