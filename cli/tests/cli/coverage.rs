//! The programs of the GPU's coverage checks, on the emulator. Where a test expects digests, they are what the
//! same program printed on an H100.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::*;

const OLD_DRIVER: (&str, &str) = ("REWARP_EMULATED_DRIVER", "11.6");

impl Recording {
    /// `command` runs in a folder that has the source's build as `./program`.
    fn of_job(source: &str, settings: &[(&str, &str)], command: &[&str]) -> Recording {
        let (folder, program) = (Folder::empty(), linked(source));
        symlink(&program, folder.path("program")).unwrap();
        let run = run_on_cpu("record", |rewarp| {
            rewarp
                .current_dir(folder.root())
                .envs(settings.iter().copied())
                .args(["-o", "run.rwp"])
                .args(command)
        });
        Recording { run, trace: folder.path("run.rwp"), program, folder }
    }

    fn alone(source: &str, mode: &str) -> Recording {
        Recording::of_job(source, &[], &["./program", mode])
    }

    /// Two ranks, started as mpirun would.
    fn of_ranks(mode: &str) -> Recording {
        let script = format!("for r in 0 1; do OMPI_COMM_WORLD_RANK=$r ./program {mode} socket & done; wait");
        Recording::of_job("ranks.cu", &[("OMPI_COMM_WORLD_SIZE", "2")], &["sh", "-c", &script])
    }

    fn traces(&self) -> Vec<PathBuf> {
        let files = self.folder.root().read_dir().unwrap().map(|entry| entry.unwrap().path());
        let traces: BTreeSet<_> =
            files.filter(|path| path.extension().is_some_and(|it| it == "rwp")).collect();
        traces.into_iter().collect()
    }

    fn info(&self) -> Value {
        report("info", &self.traces()[0])
    }

    /// Its output ends as given, and each of its traces is whole, has these many launches, and is verified.
    fn assert_all_verify(&self, ending: &str, launches: &[u64]) {
        assert!(self.run.status.success() && self.run.out.trim_end().ends_with(ending), "{:#?}", self.run);
        let verified = self.traces().into_iter().map(|trace| assert_verified(&trace));
        assert_eq!(verified.collect::<Vec<_>>(), launches, "{:#?}", self.run);
    }
}

fn report(command: &str, path: &Path) -> Value {
    Run::of(rewarp().arg(command).arg(path).arg("--json")).json()
}

/// Gives the number of launches.
fn assert_verified(trace: &Path) -> u64 {
    let (info, replayed) = (report("info", trace), replay(trace));
    assert!(info["unsupported"] == json!([]) && replayed["standing"] == "verified", "{info:#}\n{replayed:#}");
    assert_eq!(replayed["launches_verified"], info["launches"], "{info:#}\n{replayed:#}");
    let last = run_on_cpu("replay", |rewarp| rewarp.arg(trace).args(["--launch", "last"]));
    assert!(last.out.starts_with("verified"), "from the last checkpoint: {last:#?}");
    info["launches"].as_u64().unwrap()
}

/// The last launch, which is one of `mix`, steps over its store and back.
fn assert_steps_both_ways(trace: &Path) {
    let stops =
        debug(trace, &["launch last", "print to[0]", "next", "print to[0]", "reverse-next", "print to[0]"]);
    let values: Vec<_> =
        stops.iter().filter_map(|line| Some(line.strip_prefix('$')?.split_once(" = ")?.1)).collect();
    assert!(matches!(values[..], [before, after, back] if before == back && before != after), "{stops:#?}");
}

macro_rules! verified {
    ($($test:ident: $source:literal $mode:literal prints $ending:literal in $launches:literal;)*) => {$(
        #[test]
        fn $test() {
            Recording::alone($source, $mode).assert_all_verify($ending, &[$launches]);
        }
    )*};
}

verified! {
    pitched_and_3d_copies: "memories.cu" "shaped" prints "3a87890b" in 2;
    batched_copies: "memories.cu" "batched" prints "3d711128\nhost b3544ce9" in 2;
    pools_reuse_freed_memory: "memories.cu" "pools" prints "d96b529a" in 8;
    pinned_memory_behind_a_stored_pointer: "memories.cu" "stored-pointer" prints "4500f627" in 4;
    pinned_memory_behind_a_long_table: "memories.cu" "long-table" prints "4500f627" in 4;
    pinned_memory_behind_a_pointer_that_a_kernel_kept: "memories.cu" "kept-pointer" prints "4500f627" in 5;
    a_large_pinned_allocation: "memories.cu" "large" prints "85173829" in 4;
    registered_memory_filled_by_read: "memories.cu" "registered" prints "76853744" in 8;
    the_programs_own_crash_handler: "memories.cu" "own-handler" prints "caught\nfed 85173829" in 4;
    reads_of_unset_memory: "memories.cu" "unset" prints "read" in 2;
    an_overrun_into_a_neighbour: "memories.cu" "overrun" prints "72fb8a60" in 3;
    graph_memory_freed_inside: "graph_nodes.cu" "freed-inside" prints "67875c4d" in 12;
    graph_memory_that_outlives_its_launch: "graph_nodes.cu" "outliving" prints "c1d22b19" in 9;
    a_host_node_that_fills_a_copys_source: "graph_nodes.cu" "host" prints "0c1ce970" in 3;
    a_host_function_that_fills_a_copys_source: "graph_nodes.cu" "host-function" prints "0c1ce970" in 3;
    any_node_updated: "graph_nodes.cu" "set-params" prints "024af794" in 3;
    a_graph_built_by_hand: "graph_nodes.cu" "by-hand" prints "d6c6bf15\n3 calls" in 3;
    the_device_heap: "device_side.cu" "heap" prints "640c42df" in 19;
    managed_variables: "managed_variables.cu" "variables" prints "ok" in 2;
    managed_queries: "managed_variables.cu" "queries" prints "ok" in 1;
    managed_variables_after_a_reset: "managed_variables.cu" "reset" prints "ok" in 3;
    managed_memory_filled_while_a_kernel_runs: "managed_variables.cu" "filled-meanwhile" prints "ok" in 6;
    waits_queued_before_their_writes: "contexts.cu" "memory-operations" prints "fd6d79bd" in 7;
    pinned_buffers_refilled_in_turn: "orderings.cu" "buffered-pinned" prints "143f612f" in 18;
    pinned_memory_changed_after_an_event: "orderings.cu" "event-pinned" prints "1d64d1b5" in 9;
    managed_buffers_refilled_in_turn: "orderings.cu" "buffered-managed" prints "143f612f" in 18;
    managed_memory_changed_after_an_event: "orderings.cu" "event-managed" prints "1d64d1b5" in 9;
    inputs_filled_before_the_host_ends_a_wait: "orderings.cu" "released" prints "f497629b" in 7;
    pool_memory_freed_by_another_stream: "orderings.cu" "pools" prints "f6c7ebc4" in 12;
    graphs_that_feed_each_other_through_pinned_memory: "orderings.cu" "graphs" prints "99ec576f" in 8;
    work_beside_another_threads_capture: "orderings.cu" "capture" prints "b2397d95" in 2;
    copies_that_overlap_kernels: "habits.cu" "overlapped" prints "be6e834c" in 12;
    pinned_memory_filled_chunk_by_chunk: "habits.cu" "pinned-chunks" prints "28868400" in 4;
    managed_memory_filled_chunk_by_chunk: "habits.cu" "managed-chunks" prints "28868400" in 4;
    threads_with_managed_tasks: "habits.cu" "managed-tasks" prints "67b0c58e" in 32;
    a_host_that_polls: "habits.cu" "polling" prints "29e0e33e" in 6;
    a_device_used_again_after_resets: "habits.cu" "resets" prints "b9507d5d" in 6;
    threads_with_a_context_each: "habits.cu" "context-each" prints "9282\n9315\n9348\n9381" in 32;
    pointers_kept_in_managed_memory: "habits.cu" "managed-nested" prints "9d7e6dc4" in 8;
    memory_mapped_twice: "contexts.cu" "aliases" prints "6f0f45aa" in 8;
    forked_children_leave_no_trace: "contexts.cu" "fork" prints "70ebd879" in 2;
    nothing_goes_in_dev_shm: "contexts.cu" "shared-memory" prints "b3544ce9\n0\n0" in 1;
}

#[test]
fn captures_that_go_wrong_give_the_drivers_errors() {
    let errors = ["StreamCaptureUnsupported", "IllegalState", "StreamCaptureUnsupported"];
    let errors = errors.into_iter().chain(["StreamCaptureInvalidated", "StreamCaptureUnjoined"]);
    let out = errors.map(|name| ["cudaError", name, "\n"].concat()).collect::<String>() + "after dc10bce2";
    Recording::alone("graph_nodes.cu", "mistakes").assert_all_verify(&out, &[1]);
}

#[test]
fn each_kernel_of_a_graph_can_be_debugged() {
    let job = Recording::of_job("graph_nodes.cu", &[], &["./program", "freed-inside"]);
    assert_steps_both_ways(&job.traces()[0]);
    let stops = debug(&job.traces()[0], &["launch 4", "print salt", "launch 5", "print salt"]);
    assert!(stops.contains(&"$1 = 1".into()) && stops.contains(&"$2 = 2".into()), "{stops:#?}");
}

#[test]
fn graphs_pools_and_threads_need_no_driver_newer_than_11_6() {
    for (settings, version) in [(&[][..], 13000), (&[OLD_DRIVER], 11060)] {
        let job = Recording::of_job("graphs.cu", settings, &["./program"]);
        job.assert_all_verify("sum 1259399140", &[244]);
        assert_eq!(job.info()["device"]["driver_version"], version);
    }
}

#[test]
fn variables_graph_memory_and_devices_need_no_driver_newer_than_11_6() {
    let old = |source, mode| {
        Recording::of_job(source, &[OLD_DRIVER, ("REWARP_EMULATED_DEVICES", "2")], &["./program", mode])
    };
    old("managed_variables.cu", "variables").assert_all_verify("ok", &[2]);
    old("graph_nodes.cu", "outliving").assert_all_verify("c1d22b19", &[9]);
    old("contexts.cu", "devices").assert_all_verify("b34a829d", &[4]);
    let refused = old("memories.cu", "batched").run;
    assert!(refused.out.ends_with("status 801\n"), "a function of CUDA 13 was not hidden: {refused:#?}");
}

#[test]
fn two_contexts_are_one_trace() {
    let job = Recording::alone("contexts.cu", "two-contexts");
    job.assert_all_verify("alone 3336e987", &[7]);
    assert_steps_both_ways(&job.traces()[0]);
}

#[test]
fn several_devices_are_one_trace() {
    let job =
        Recording::of_job("contexts.cu", &[("REWARP_EMULATED_DEVICES", "3")], &["./program", "devices"]);
    // Two devices that take turns do what two contexts do.
    let two =
        Recording::of_job("contexts.cu", &[("REWARP_EMULATED_DEVICES", "2")], &["./program", "devices"]);
    two.assert_all_verify("mixed b34a829d", &[4]);
    job.assert_all_verify("", &[6]);
    let devices: Vec<_> =
        job.info()["contexts"].as_array().unwrap().iter().map(|it| it["device"].clone()).collect();
    assert_eq!(devices, [0, 1, 2]);
    assert_steps_both_ways(&job.traces()[0]);
}

#[test]
fn devices_pass_values_round_with_no_wait_on_the_host() {
    let job = Recording::of_job("orderings.cu", &[("REWARP_EMULATED_DEVICES", "3")], &["./program", "ring"]);
    job.assert_all_verify("", &[12]);
}

#[test]
fn a_bad_setting_is_named() {
    for setting in [("REWARP_EMULATED_DEVICES", "9"), ("REWARP_EMULATED_DRIVER", "eleven")] {
        let run = Recording::of_job("contexts.cu", &[setting], &["./program", "work"]).run;
        assert!(
            !run.status.success() && run.errors.contains(&format!("{} is {:?}", setting.0, setting.1)),
            "{run:#?}"
        );
    }
}

#[test]
fn each_program_that_a_process_becomes_has_a_trace() {
    Recording::alone("contexts.cu", "exec").assert_all_verify("b3544ce9", &[1, 1, 1]);
}

#[test]
fn each_rank_replays_alone() {
    let in_turns = ["rank 0 23f91472", "rank 1 4fc4d0c4"];
    let by_flag = ["rank 0 c2e52230", "rank 1 cbbf4b96"];
    for (mode, lines, launches, exchanges) in [
        ("host", in_turns, 7, 0),
        ("events", in_turns, 7, 0),
        ("virtual", in_turns, 7, 0),
        ("flag", by_flag, 4, 3),
    ] {
        let job = Recording::of_ranks(mode);
        assert_eq!(job.run.out.lines().collect::<BTreeSet<_>>(), lines.into(), "{mode}: {:#?}", job.run);
        job.assert_all_verify("", &[launches; 2]);
        assert_eq!(job.info()["exchanges"], exchanges, "{mode}");
        assert_steps_both_ways(&job.folder.path("run.rank1.rwp"));
        assert_eq!(report("info", job.folder.root())["failed_first"], Value::Null, "{mode}");
    }
}

#[test]
fn a_folder_shows_which_rank_failed_first() {
    let job = Recording::of_ranks("failing");
    let info = report("info", job.folder.root());
    let failures: Vec<_> =
        info["traces"].as_array().unwrap().iter().map(|it| it["failure"].as_str()).collect();
    assert!(matches!(failures[..], [Some(_), Some(fault)] if fault.contains("illegal memory")), "{info:#}");
    assert_eq!(info["failed_first"]["rank"], 1, "{info:#}");
}

#[test]
fn an_unsupported_call_is_named_and_taints_what_follows() {
    let job = Recording::alone("contexts.cu", "unsupported");
    let (call, trace) = ("cuMemcpy3DBatchAsync_v2", &job.traces()[0]);
    assert!(job.run.out.ends_with("after c0411672\n") && job.run.errors.contains(call), "{:#?}", job.run);
    let replayed = replay(trace);
    assert!(replayed["standing"] == "diverged" && replayed["launches_verified"] == 1, "{replayed:#}");
    assert_eq!(replayed["tainted"], json!({ "call": call, "first_launch": 1 }));
    let log = report("log", trace);
    let launches = log.as_array().unwrap().iter().filter(|entry| entry["kind"] == "launch");
    assert_eq!(launches.map(|it| it["tainted_by"].as_str()).collect::<Vec<_>>(), [None, Some(call)]);
}

#[test]
fn a_kernel_that_reads_malloc_memory_is_named() {
    let job = Recording::alone("memories.cu", "pageable");
    assert_eq!(job.info()["host_pointers"][0]["kernel"], "peek");
    assert!(job.run.errors.contains("plain host memory"), "{:#?}", job.run);
}

#[test]
fn ranks_from_an_h100_replay_alone_on_the_emulator() {
    for (name, launches) in [("ranks-events.rank0", 7), ("ranks-events.rank1", 7), ("ranks-flag.rank1", 4)] {
        assert_eq!(assert_verified(&fixture(name)), launches);
    }
}
