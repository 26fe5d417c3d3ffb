//! The whole product on the emulator: recording through the stand-ins, replaying, and debugging.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use rewarp_toolkit::{build, fetch_wheels, program};
use rewarp_trace::{Ending, Event, Trace};

use crate::support::*;

const MACHINE_CODE_ONLY: &str = "-gencode=arch=compute_90,code=sm_90";

fn record(executable: &Path, arguments: &[&str]) -> Recording {
    Recording::of(&[], executable, arguments)
}

impl Recording {
    /// The program printed this, and the replay checks all of its launches.
    fn assert_prints_and_verifies(&self, out: &str) {
        assert_eq!(self.run.out, out, "{:#?}", self.run);
        let report = replay(&self.trace);
        assert_eq!(report["standing"], "verified", "{report:#}");
        assert!(report["launches"].as_u64() > Some(0), "{report:#}");
    }

    fn assert_faults_in(&self, label: &str, out: &str) {
        assert_eq!((self.run.status.code(), &*self.run.out), (Some(1), out), "{:#?}", self.run);
        let report = replay(&self.trace);
        assert!(report["divergence"].is_null() && report["failure"]["label"] == label, "{report:#}");
    }

    /// The trace is whole, and says that the signal ended the program.
    fn assert_killed_by(&self, signal: i32, launches: u64) {
        assert_eq!(self.run.status.signal(), Some(signal), "{:#?}", self.run);
        let trace = Trace::open(&self.trace).unwrap();
        assert!(trace.damage().is_none());
        assert_eq!(trace.catalog().ending, Some(Ending::Signalled(signal)));
        let report = replay(&self.trace);
        assert!(report["divergence"].is_null() && report["launches"] == launches, "{report:#}");
    }

    /// What a GPU would have recorded, had it computed the same results from `image`.
    fn as_if_on_a_gpu(&self, image: &Path, keep_checkpoints: bool) -> PathBuf {
        let path = self.trace.with_file_name("gpu.rwp");
        rewrite(&self.trace, &path, |event, writer| match event {
            Event::Device(device) => device.emulated = false,
            Event::Module(module) => module.image = writer.store(&std::fs::read(image).unwrap()).unwrap(),
            Event::HashPoint(hash_point) => hash_point.checkpoint &= keep_checkpoints,
            _ => {}
        });
        path
    }
}

fn in_both_builds(name: &str, flags: &[&str], arguments: &[&str]) -> [Recording; 2] {
    [DEBUG, OPTIMISED].map(|kind| record(&shared(name, &[kind, flags].concat()), arguments))
}

/// The answers that `illegal_access_late.cu` has on any device, when built with `-G`.
fn assert_answers_of_illegal_access(trace: &Path) {
    let commands =
        ["print cell", "reverse-next", "reverse-next", "print cell", "print x", "next", "print cell"];
    let (on_33, on_34) = (fault_place(33), fault_place(34));
    let expected = [
        &on_34,
        "$1 = 4294967295",
        &on_34,
        &on_33,
        "$2 = <not yet set>",
        "$3 = -0.0078125",
        &on_34,
        "$4 = 4294967295",
    ];
    assert_eq!(debug(trace, &commands), expected);
}

fn fault_place(line: u32) -> String {
    format!("launch 6273 bin_particles#3136 block (10,0,0) thread (181,0,0) at illegal_access_late.cu:{line}")
}

#[test]
fn a_late_illegal_access_is_found_and_stepped_both_ways() {
    let [debuggable, optimised] = in_both_builds("illegal_access_late.cu", &[], &[]);
    for recording in [&debuggable, &optimised] {
        let symptom = "FAIL: an illegal memory access was encountered, reported at step 3499\n";
        recording.assert_faults_in("bin_particles#3136", symptom);
    }
    assert_answers_of_illegal_access(&debuggable.trace);
    let stops = debug(&optimised.trace, &["reverse-next", "reverse-next", "continue"]);
    assert!(stops[0] == fault_place(34) && stops[2] != stops[0] && stops[3] == stops[0], "{stops:#?}");
}

#[test]
fn atomics_and_bools_have_their_values() {
    let recording = record(&shared("values.cu", DEBUG), &[]);
    let print = |mark: &str, expression: &str| {
        let line = include_str!("../../../tests/programs/values.cu")
            .lines()
            .position(|line| line.ends_with(mark))
            .unwrap()
            + 1;
        let commands = ["launch 0", &format!("break {line}"), "continue", &format!("print {expression}")];
        debug(&recording.trace, &commands)[3..].join("; ")
    };
    assert_eq!(print("COUNTED", "count"), "$1 = 70");
    assert_eq!(print("COUNTED", "hits"), "$1 = 150");
    assert_eq!(print("ASSIGNED", "both"), "$1 = false");
    assert_eq!(print("FLIPPED", "given"), "$1 = false");
    assert_eq!(print("TESTED", "flag"), "$1 = true");
    assert!(print("UNLISTED", "both").starts_with("$1 = false"));
    let flag = print("UNLISTED", "flag");
    assert!(flag == "$1 = false" || flag.contains("may be out of date"), "{flag}");
}

#[test]
fn a_virtual_call_through_a_host_vtable_faults() {
    for recording in in_both_builds("virtual_call_host_vtable.cu", &[], &[]) {
        recording.assert_faults_in(
            "shade_pixels#137",
            "FAIL: frame 137: an illegal memory access was encountered\n",
        );
        let stops = debug(&recording.trace, &[]);
        assert!(
            stops[0].starts_with("launch 138 shade_pixels#137 block (6,0,0) thread (9,0,0)"),
            "{stops:?}"
        );
    }
}

#[test]
fn a_hang_ends_by_its_watchdog() {
    for recording in in_both_builds("hang_split_k.cu", &[], &[]) {
        recording.assert_prints_and_verifies("FAIL: batch 417 hung: 2 blocks gave up waiting\n");
    }
}

#[test]
fn a_nan_appears_at_its_step() {
    for recording in in_both_builds("nan_masked_softmax.cu", &[], &[]) {
        recording.assert_prints_and_verifies("FAIL: weights are NaN at step 1999\n");
    }
}

#[test]
fn a_host_segfault_leaves_a_whole_trace() {
    for recording in in_both_builds("host_segfault_late.cu", &[], &[]) {
        assert_eq!(recording.run.out, "FAIL: host segmentation fault\n");
        recording.assert_killed_by(nix::libc::SIGSEGV, 2 * 2601);
    }
}

#[test]
fn a_race_inside_a_block_replays_as_it_was_recorded() {
    for recording in in_both_builds("missing_syncthreads.cu", &["-DKEYS=1024", "-DTRIALS=1"], &[]) {
        assert!(
            recording.run.out.starts_with("FAIL: launch ") || recording.run.out == "ok\n",
            "{:#?}",
            recording.run
        );
        recording.assert_prints_and_verifies(&recording.run.out);
    }
}

const RUNTIME_API_OUTPUT: &str = "kernel says 42\nok\n";

#[test]
fn the_runtime_serves_ordinary_calls() {
    for default_stream in ["legacy", "per-thread"] {
        let executable = shared("runtime_api.cu", &["-arch=sm_80", "-default-stream", default_stream]);
        record(&executable, &[]).assert_prints_and_verifies(RUNTIME_API_OUTPUT);
    }
}

/// The wheels have no nvcc for CUDA 12, so this takes its headers, its library and its way of launching.
#[test]
fn the_runtime_of_cuda_12_is_replaced_despite_an_rpath() {
    let wheels =
        fetch_wheels("cuda12", &["nvidia-cuda-runtime-cu12==12.6.77", "nvidia-cuda-cccl-cu12==12.6.77"]);
    let wheels = wheels.display();
    let flags = [
        &format!("-I{wheels}/nvidia/cuda_runtime/include"),
        &format!("-I{wheels}/nvidia/cuda_cccl/include"),
        &format!("-L{wheels}/nvidia/cuda_runtime/lib"),
        &format!("-Xlinker=--disable-new-dtags,-rpath,{wheels}/nvidia/cuda_runtime/lib"),
        "-Xcompiler=-D__NV_LEGACY_LAUNCH",
        "-arch=sm_80",
        "-cudart=none",
        "-l:libcudart.so.12",
    ];
    let recording = record(&build(&program("runtime_api.cu"), &flags), &[]);
    recording.assert_prints_and_verifies(RUNTIME_API_OUTPUT);
    assert!(
        recording
            .run
            .errors
            .lines()
            .all(|line| line.starts_with("rewarp: recorded") || line.contains("refused 2 launches")),
        "{:#?}",
        recording.run
    );
}

#[test]
fn thrust_runs_with_no_architecture_named() {
    record(&shared("thrust_sort.cu", &[]), &[]).assert_prints_and_verifies("ok\n");
}

fn record_driver_program(image_flags: &[&str]) -> Recording {
    let source = program("driver_api.cu");
    let image = build(&source, image_flags);
    record(&build(&source, &["-x", "c++", "-cudart", "none"]), &[image.to_str().unwrap()])
}

#[test]
fn the_driver_takes_ptx_fatbins_and_cubins_that_embed_ptx() {
    for flags in [&["-ptx"][..], &["-fatbin", "-arch=sm_90"], &["-cubin", "-G", "-arch=sm_80"]] {
        record_driver_program(flags).assert_prints_and_verifies("total 1488\n");
    }
}

fn assert_said_once(run: &Run, words: &str) {
    assert_eq!(run.errors.matches(words).count(), 1, "{run:#?}");
}

#[test]
fn a_kernel_with_machine_code_only_is_named() {
    let run = record_driver_program(&["-cubin", "-arch=sm_90"]).run;
    assert_eq!(run.out, "FAIL: cuModuleGetFunction: CUDA_ERROR_NO_BINARY_FOR_GPU\n");
    assert_said_once(&run, "add_up comes as machine code only");
}

#[test]
fn a_static_runtime_is_told_which_flag_to_use() {
    let recording = record(&build(&program("hang_split_k.cu"), &[]), &[]);
    assert_said_once(&recording.run, "-cudart shared");
    assert!(!recording.run.status.success() && !recording.trace.exists());
}

fn record_ending(ending: &str) -> Recording {
    record(&shared("endings.cu", &["-gencode=arch=compute_90a,code=compute_90a"]), &[ending])
}

#[test]
fn traces_are_whole_however_the_program_ends() {
    record_ending("abort").assert_killed_by(nix::libc::SIGABRT, 3);
    record_ending("kill").assert_killed_by(nix::libc::SIGKILL, 3);

    let asserted = record_ending("assert");
    asserted.assert_faults_in("count#3", "cudaErrorAssert\n");
    assert_said_once(&asserted.run, "Assertion `atomicAdd(total, 1) < limit` failed");

    let deadlocked = record_ending("deadlock");
    deadlocked.assert_faults_in("mismatch#0", "cudaErrorLaunchTimeout\n");
    assert!(debug(&deadlocked.trace, &[])[0].starts_with("launch 3 mismatch#0"));

    let endless = record_ending("endless");
    let replayed = run_on_cpu("replay", |rewarp| rewarp.arg(&endless.trace).args(["--timeout", "1"]));
    assert!(endless.run.status.success() && replayed.out.contains("spin#0 does not end"), "{replayed:#?}");
}

#[test]
fn what_the_emulator_lacks_is_named_once() {
    let instruction = record_ending("wgmma");
    assert_said_once(&instruction.run, "wgmma.fence");
    assert_said_once(&run_on_cpu("replay", |rewarp| rewarp.arg(&instruction.trace)), "a GPU is needed");

    let function = record_ending("array").run;
    assert_eq!(function.out, "cudaErrorNotSupported\n");
    assert_said_once(&function, "the emulator lacks cudaFreeArray");
}

#[test]
fn the_hosts_stores_to_managed_memory_are_inputs() {
    record(&shared("managed.cu", OPTIMISED), &[]).assert_prints_and_verifies("ok\n");
}

#[test]
fn a_fault_that_only_the_replay_has_is_explained_by_what_the_trace_lacks() {
    let mut recording = record(&shared("rounding.cu", DEBUG), &[]);
    let path = recording.trace.with_file_name("gap.rwp");
    rewrite(&recording.trace, &path, |event, _| match event {
        Event::Allocate { .. } => *event = Event::Unsupported { call: "cuIpcOpenMemHandle".into() },
        Event::Launch(launch) => launch.parameters = 0x1234_0000_u64.to_le_bytes().into(),
        _ => {}
    });
    recording.trace = path;
    assert_opens_with(&recording, "the recording has no fault and the replay illegal memory access");
    assert_opens_with(&recording, "the trace lacks the effect of cuIpcOpenMemHandle");
}

fn assert_opens_with(recording: &Recording, words: &str) {
    let run = run_on_cpu("debug", |rewarp| rewarp.arg(&recording.trace).arg("--batch"));
    assert!(run.status.success() && run.out.contains(words), "{run:#?}");
}

#[test]
fn a_fault_after_more_steps_than_one_history_holds_is_reached() {
    assert_opens_with(&record_ending("late"), "st.global.u32");
}

#[test]
fn other_arithmetic_is_measured_and_replay_goes_on() {
    let recording = record(&shared("rounding.cu", &[]), &[]);
    recording.assert_prints_and_verifies("ok\n");
    let image = build(&program("rounding.cu"), &["-ptx", "--use_fast_math"]);
    let report = replay(&recording.as_if_on_a_gpu(&image, true));
    let drift = &report["divergence"]["drift"];
    assert!(report["launches"] == 3 && drift["corrections"].as_u64() > Some(0), "{report:#}");
    assert!((1..64).contains(&drift["ulps"].as_u64().unwrap()), "{report:#}");
    assert!(report["reason"].as_str().unwrap().contains("approximate functions"), "{report:#}");
}

#[test]
fn recorded_results_stand_in_for_machine_code() {
    let recording = record(&shared("rounding.cu", &[]), &[]);
    let image = build(&program("rounding.cu"), &["-fatbin", MACHINE_CODE_ONLY]);
    let report = replay(&recording.as_if_on_a_gpu(&image, true));
    assert!(report["standing"] == "replayed" && report["launches_verified"] == 0, "{report:#}");
    assert!(report["reason"].as_str().unwrap().contains("stood in for 3 launches"), "{report:#}");

    let refused = run_on_cpu("replay", |rewarp| rewarp.arg(recording.as_if_on_a_gpu(&image, false)));
    assert_eq!(refused.status.code(), Some(2));
    assert_said_once(&refused, "decay comes as machine code only; a GPU is needed");
}

#[test]
fn traces_from_an_h100_replay_bit_for_bit() {
    for kind in ["debug", "optimised"] {
        assert_eq!(replay(&fixture(&format!("features-{kind}")))["standing"], "verified");
        for (name, faulting) in [("device_assert", "check_sorted#3"), ("virtual_call", "shade_pixels#137")] {
            let report = replay(&fixture(&format!("{name}-{kind}")));
            assert!(report["divergence"].is_null() && report["failure"]["label"] == faulting, "{report:#}");
        }
    }
}

#[test]
fn a_trace_from_an_h100_is_stepped_both_ways_without_its_histories() {
    let bare = tempfile::NamedTempFile::new().unwrap();
    for name in ["illegal_access_late-debug", "illegal_access_late-jit-debug"] {
        rewrite(&fixture(name), bare.path(), |_, _| {});
        assert_answers_of_illegal_access(bare.path());
    }
}

#[test]
fn an_h100s_exponentials_differ_by_one_unit_in_the_last_place() {
    let report = replay(&fixture("rounding-optimised"));
    assert!(report["launches"] == 3 && report["divergence"]["drift"]["ulps"] == 1, "{report:#}");
}
