//! Breakpoints, watchpoints and movement across blocks and launches, on the emulator; and stepping against what
//! cuda-gdb gave on an H100.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rewarp_toolkit::{build, program, workspace};

use super::Transcript;
use crate::support::*;

const REWARP: &str = env!("CARGO_BIN_EXE_rewarp");
const DEBUG: &[&str] = &["-arch=sm_90", "-g", "-G", "--extended-lambda"];

struct Recording {
    source: String,
    trace: PathBuf,
    folder: tempfile::TempDir,
}

impl Recording {
    fn of(source: &Path, flags: &[&str]) -> Recording {
        let folder = tempfile::tempdir().unwrap();
        let (trace, executable) =
            (folder.path().join("run.rwp"), build(source, &[flags, &["-cudart", "shared"]].concat()));
        Run::of(Command::new(REWARP).args(["record", "--device", "cpu", "-o"]).arg(&trace).arg(executable));
        Recording { source: fs::read_to_string(source).unwrap(), trace, folder }
    }

    fn steering() -> Recording {
        Recording::of(&program("steering.cu"), DEBUG)
    }

    /// Each `@MARK` stands for the number of the line that ends in that comment.
    fn expand(&self, text: &str) -> String {
        let marks = (1..)
            .zip(self.source.lines())
            .filter_map(|(number, line)| Some((number, line.split_once("  // ")?.1)));
        marks.fold(text.to_owned(), |text, (number, mark): (u32, _)| {
            text.replace(&format!("@{mark}"), &number.to_string())
        })
    }

    /// Commands are parted by semicolons, and must all succeed. The parts must come in this order.
    #[track_caller]
    fn expect(&self, launch: &str, commands: &str, parts: &[&str]) -> Transcript {
        let commands = self.expand(commands);
        let arguments = ["--batch", "--device", "cpu", "--launch", launch].into_iter();
        let arguments: Vec<_> = arguments.chain(commands.split(';').flat_map(|it| ["-ex", it])).collect();
        let transcript = Transcript::of(&self.trace, &arguments, "");
        assert_eq!(transcript.status, Some(0), "{}{}", transcript.out, transcript.errors);
        let mut rest = &*transcript.out;
        for part in parts.iter().map(|part| self.expand(part)) {
            let Some((_, after)) = rest.split_once(&part) else {
                panic!("no {part:?} at its place in\n{}", transcript.out)
            };
            rest = after;
        }
        transcript
    }
}

#[test]
fn a_condition_finds_its_thread_in_every_launch_and_back() {
    let recording = Recording::steering();
    for (condition, thread) in [
        ("i == 5000", "block (39,0,0) thread (8,0,0)"),
        ("i == 5", "block (0,0,0) thread (5,0,0)"),
        ("n - 2 < i", "block (63,0,0) thread (127,0,0)"),
        ("cell.weight * 2 == 777", "block (6,0,0) thread (9,0,0)"),
        ("keys[i] < 0", "block (54,0,0) thread (89,0,0)"),
        ("blockIdx.x == 3 && threadIdx.x == 70 && out[i] >= 0", "block (3,0,0) thread (70,0,0)"),
    ] {
        let [first, second] = ["0 fill#0", "2 fill#1"]
            .map(|it| format!("Breakpoint 1\nlaunch {it} {thread} at steering.cu:@STORE"));
        let commands = format!("break @STORE if {condition}; c; c; rc; c; c; info breakpoints");
        recording.expect(
            "0",
            &commands,
            &[&first, &second, &first, &second, "The thread has ended", "hit 4 times"],
        );
    }
}

#[test]
fn no_block_is_missed_for_lying_before_the_focus() {
    let commands = "cuda block 40 thread 100; next; break @STORE if i % 4000 == 1; c; c; c; c; rc";
    let hits =
        [(0, 62, 65), (0, 0, 1), (0, 31, 33), (2, 0, 1), (0, 31, 33)].map(|(launch, block, thread)| {
            format!("fill#{} block ({block},0,0) thread ({thread},0,0)", launch / 2)
        });
    Recording::steering().expect("0", commands, &hits.each_ref().map(String::as_str));
}

#[test]
fn breakpoints_keep_to_their_terms() {
    let recording = Recording::steering();
    let commands = "break @MIX thread 40; ignore 1 2; c; p value; disable; tbreak fold; c; enable 1; condition 1 value == 6; c; \
                    p sum; info breakpoints";
    let listed = "1    steering.cu:@MIX block (0,0,0) thread (40,0,0) if value == 6; hit 4 times\n";
    let parts =
        ["fold#0 block (0,0,0) thread (40,0,0)", "$1 = 2", "Breakpoint 2\nlaunch 3", "$2 = 179", listed];
    assert!(recording.expect("0", commands, &parts).out.ends_with(&recording.expand(listed)));
    let launches = recording.expect("3", "break fill; run; c; c; rc; rc", &[]);
    let numbers: Vec<_> = launches.stops().iter().map(|stop| &stop[7..8]).collect();
    assert_eq!(numbers, ["3", "0", "2", "2", "2", "0"]);
    recording.expect("0", "break fill; c; rc", &["Breakpoint 1\nlaunch 2", "Breakpoint 1\nlaunch 0"]);
    let logged = recording.expect("1", "break @CALL thread; commands; p k; continue; end; c", &["ended"]);
    assert_eq!(logged.values(), ["0", "1", "2", "3", "4", "5"].repeat(2));
    let refused = Transcript::of(
        &recording.trace,
        &["--device", "cpu", "--launch", "1"],
        "b mix if nothing\nb mix thread 64\ni b\n",
    );
    assert!(
        refused.errors.contains("no variable \"nothing\"") && refused.errors.contains("no thread (64,0,0)"),
        "{refused:?}"
    );
    refused.says("No breakpoints.");
}

#[test]
fn watchpoints_stop_at_the_very_instruction_both_ways() {
    let recording = Recording::steering();
    let [first, second] = ["Old value = 1\nNew value = 5\n", "Old value = 5\nNew value = 18\n"];
    recording.expect(
        "3",
        "advance @LOAD; watch sum if sum > 1; c; c; rc; rc; p k",
        &[first, second, second, first, "$1 = 1"],
    );
    recording.expect(
        "3",
        "advance @MIX; watch mixed; c; c",
        &["New value = 1", "has left the call", "cu:@CALL"],
    );
    let store = |launch| format!("launch {launch} block (39,0,0) thread (8,0,0) at steering.cu:@STORE");
    let parts =
        ["Old value = 2500\nNew value = 2501", &store("2 fill#1"), "Old value = 0", &store("0 fill#0")];
    recording.expect("3", "watch in[5000]; rc; rc", &parts);
    let parts = ["Value = 3\nlaunch 3", "cu:@LOAD", "New value = 3\nlaunch 2"];
    recording.expect("3", "advance @AFTER; awatch -l in[4]; rc; rc", &parts);
    recording.expect(
        "3",
        "advance @TOTAL; watch last[1]; rc",
        &["New value = 576", "thread (33,0,0) at steering.cu:@LAST"],
    );
    recording.expect(
        "0",
        "advance @STORE; rwatch cell.weight; c; delete; watch cell; rc",
        &["Value = 0", "New value = {key = 0, weight = 0}"],
    );
    recording.expect("1", "advance @CALL; rwatch value; c", &["Value = 0", "cu:@CALL"]);
}

#[test]
fn movement_leaves_loops_calls_and_launches() {
    let recording = Recording::steering();
    let walk = recording.expect(
        "3",
        "until @CALL; until; until; reverse-until @LOAD; p k; advance mix; finish",
        &["$1 = 5", "$2 = 543"],
    );
    let lines = ["@CALL", "@LOOP", "@AFTER", "@LOAD", "@MIX", "@CALL"]
        .map(|mark| recording.expand(mark).parse::<u32>().unwrap());
    assert_eq!(walk.lines()[1..], lines);
    let stops = [
        "launch 1 fold#0 block (0,0,0) thread (0,0,0)",
        "fill#0 block (9,0,0) thread (99,0,0)",
        "launch 3",
        "launch 1",
    ];
    recording.expect("0", "cuda block 9 thread 99; c; stepi; bookmark; rsi; c; goto-bookmark 1", &stops);
}

#[test]
fn many_threads_and_many_passes_are_seen_at_once() {
    let commands = "cuda thread 1; advance @LAST; info cuda warps; info cuda barriers; values; values @CALL; \
                    rn; lanes threadIdx.x / 16 + sum; launch 0; p out[127]@2";
    let parts = [
        "* 0     0x00000002  0x00000000  0xfffffffd",
        "31 threads, (0,0,0) (2,0,0)..(31,0,0)",
        "last[0] = 544",
        "6 times",
        "sum = 1\n",
        "sum = 543\n",
        "* (0,0,0)..(15,0,0)   543\n  (16,0,0)..(31,0,0)  544\n",
        "{0, 0 <?>}",
    ];
    Recording::steering().expect("3", commands, &parts);
}

#[test]
fn the_stack_goes_on_into_the_host() {
    let parts = [
        "#0  mix (sum=0, value=0)",
        "#1  fold (",
        "#2  run_round () [host] at steering.cu:@LAUNCH",
        "#3  main",
        "// LAUNCH",
        "$1 = 0",
    ];
    Recording::steering().expect("1", "advance mix; backtrace; up 2; down; print k", &parts);
}

#[test]
fn optimised_code_has_raw_parameters_memory_and_conditions() {
    let recording = Recording::of(&program("steering.cu"), &["-arch=sm_90", "-O2", "-lineinfo"]);
    let commands = "info args; x/2 $arg1 + 7000; x/2xh $arg0 + 2; tbreak @STORE if blockIdx.x * 128 + threadIdx.x == 700; c; values";
    let parts = [
        "$arg1 = (const int *) 0x",
        "$arg2 = 8192",
        "\t0\t-4\n",
        "\t0x0000\t0x3f80\n",
        "block (5,0,0) thread (60,0,0)",
        "global 0x",
    ];
    recording.expect("2", commands, &parts);
}

#[test]
fn a_long_thread_is_the_same_in_windows() {
    let recording = Recording::steering();
    let commands = "launch 3; next 9; p sum; bookmark; break @MIX thread if value == 6; c; bt 2; rs 12; delete; watch sum; c; rc; rc; \
                    delete; c; rn 3; goto-bookmark 1; rsi 70; stepi 150; p k; rc";
    let [whole, windowed] = ["", "set window 64;"]
        .map(|setting| recording.expect("0", &format!("{setting} {commands}"), &[]).out);
    assert_eq!(whole, windowed);
}

#[test]
fn a_launch_that_does_not_end_is_shown_where_it_spins() {
    let spins = [6, 7].map(|block| format!("In block ({block},0,0), thread (0,0,0) is spinning in wait_for_turn at hang_split_k.cu:31, reading 5 "));
    let commands = "set timeout 0.3; launch 417; cuda block 7; print *turn; print mine";
    let parts = ["2 blocks still running, 6 finished", &spins[0], &spins[1], "$1 = 5", "$2 = 7"];
    Recording::of(&program("hang_split_k.cu"), DEBUG).expect("0", commands, &parts);
}

#[test]
fn the_trace_keeps_the_source_and_files_run_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("kept.cu");
    fs::copy(program("walk_calls.cu"), &source).unwrap();
    let recording = Recording::of(&source, DEBUG);
    fs::write(&source, recording.source.replace("threadIdx", "edited_up")).unwrap();
    let script = recording.folder.path().join("my script");
    fs::write(&script, "\r\nset pagination off\r\n\r\nprint 2\r\ndisplay seed\r\n").unwrap();
    let arguments = [
        "--device",
        "cpu",
        "--launch",
        "0",
        "-ex",
        "print 1",
        "-x",
        script.to_str().unwrap(),
        "-ex",
        "print 3",
    ];
    let transcript = Transcript::of(&recording.trace, &arguments, "next\n");
    transcript.says("int t = threadIdx.x;").says("twice_plus(seed, 1);\n1: seed = 10\n");
    assert_eq!(transcript.values(), ["1", "2", "3"]);
}

#[test]
fn ctrl_c_returns_to_the_prompt() {
    let recording = Recording::steering();
    let mut command = Command::new(REWARP);
    command.arg("debug").arg(&recording.trace).args(["--device", "cpu", "--launch", "1"]);
    let mut session =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let _watchdog = crate::watchdog::Watchdog::start();
    let endless = "break mix\ncommands\nrun\nend\ncontinue\nprint 42\n";
    session.stdin.take().unwrap().write_all(endless.as_bytes()).unwrap();
    let mut lines = BufReader::new(session.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.by_ref().filter(|line| line == "Breakpoint 1").take(20).count(), 20);
    kill(Pid::from_raw(session.id() as i32), Signal::SIGINT).unwrap();
    assert_eq!(lines.last().unwrap(), "$1 = 42");
    assert!(session.wait().unwrap().success());
}

/// tests/gpu/walks.py steps as cuda-gdb did, and then at random, there and back.
#[track_caller]
fn walk(name: &str, trace: &Path, flags: &[&str]) {
    let mut python = Command::new("python3");
    python.arg("-B").arg(workspace().join("tests/gpu/walks.py")).args([REWARP, "cpu", name]).arg(trace);
    let run = Run::of(
        python.arg(workspace().join(format!("tests/fixtures/walk_{name}-cuda-gdb.jsonl"))).args(flags),
    );
    assert!(run.status.success(), "{name}: {}", run.errors);
}

#[test]
fn histories_of_an_h100_step_as_cuda_gdb_did_and_back_again() {
    for name in ["calls", "classes", "control", "memory", "numbers", "thrust"] {
        let is_of_same_run = ["calls", "control", "memory"].contains(&name);
        walk(
            name,
            &fixture(&format!("walk_{name}-debug")),
            if is_of_same_run { &[] } else { &["--other-run"] },
        );
    }
}

#[test]
fn the_emulator_steps_as_cuda_gdb_did_and_back_again() {
    for name in ["calls", "classes", "control", "memory", "numbers", "thrust"] {
        walk(name, &Recording::of(&program(&format!("walk_{name}.cu")), DEBUG).trace, &["--emulated"]);
    }
}

#[test]
fn a_name_means_what_it_does_in_the_frames_function() {
    let recording = Recording::of(&program("scopes.cu"), DEBUG);
    let ask = "print step; print rate; print +kOrder; print ::rate";
    let commands =
        format!("break @FINE; break @SECOND; break @COARSE; c; {ask}; c; print slot; info locals; c; {ask}");
    let transcript = recording.expect("0", &commands, &["\nslot = 22\n"]);
    assert_eq!(transcript.values(), ["2", "3", "4", "1", "22", "5", "1", "6", "1"]);
    let outside = Transcript::of(&recording.trace, &["--launch", "0"], "print step\nprint coarse::step\n");
    assert!(
        outside.errors.contains("\"step\" has several meanings here, named fine::step, coarse::step"),
        "{outside:?}"
    );
    assert_eq!(outside.values(), ["5"]);
    let sizes = recording.expect(
        "0",
        "tbreak @FINE; c; print sizeof(Cell); tbreak @COARSE; c; print sizeof(Cell)",
        &[],
    );
    assert_eq!(sizes.values(), ["4", "8"]);
    let unsure = Transcript::of(&recording.trace, &["--launch", "0"], "print sizeof(Cell)\n");
    assert!(unsure.errors.contains("\"Cell\" has several meanings"), "{unsure:?}");
    recording.expect("2", "break @ODD; c; lanes own", &["<not in scope>", "101"]);
    let log = Run::of(Command::new(REWARP).arg("log").arg(&recording.trace));
    assert!(log.out.contains(&recording.expand("from scopes.cu:@LAUNCH")), "{log:#?}");
}

#[test]
fn a_constant_that_nvcc_omits_is_never_answered_by_a_global() {
    let recording = Recording::of(&program("shadows.cu"), DEBUG);
    let names = ["width", "depth", "lanes", "rounds", "tile", "plain", "level", "::depth"];
    // A constant that nvcc describes has its value, and one that it omits is `-`.
    for (place, expected) in [
        ("BEFORE", "10 - 3 4 5 6 7 2"),
        ("AFTER", "10 - 3 - 5 6 7 2"),
        ("INSIDE", "1 2 - 4 - 6 7 2"),
        ("OUTSIDE", "1 2 3 4 - 6 7 2"),
        ("TUNED", "1 2 3 4 5 6 - 2"),
        ("KERNEL", "1 2 3 4 5 6 7 2"),
    ] {
        let prints = names.map(|name| format!("print {name}\n")).concat();
        let input = recording.expand(&format!("tbreak @{place}\ncontinue\n{prints}"));
        let transcript = Transcript::of(&recording.trace, &["--launch", "0"], &input);
        let is_refused =
            |name| transcript.errors.contains(&format!("\"{name}\" is the constant at shadows.cu:"));
        let mut values = transcript.values().into_iter();
        let shown = names.map(|name| if is_refused(name) { "-" } else { values.next().unwrap_or("?") });
        assert_eq!(shown.join(" "), expected, "{place}: {transcript:?}");
    }
}

#[test]
fn lanes_keeps_to_the_selected_functions_members_and_globals() {
    let recording = Recording::of(&program("shadows.cu"), DEBUG);
    recording.expect("1", "break @MEMBER; c; lanes own", &["(0,0,0)    <not in scope>", "(1,0,0)    101"]);
    recording.expect("1", "break @MEMBER; c; lanes shade + 1000", &["(0,0,0)..(1,0,0)  1008"]);
}

#[test]
fn an_operand_that_c_does_not_evaluate_is_not_read() {
    let recording = Recording::of(&program("shadows.cu"), DEBUG);
    let commands = "print out ? 7 : *(int *) 8 + 1; print (!out ? **(double **) 8 : 7) / 2; print sizeof(*(int *) 8 + 1L)";
    let transcript = recording.expect("0", commands, &[]);
    assert!(transcript.values() == ["7", "3.5", "8"] && !transcript.out.contains("note:"), "{transcript:?}");
}

#[test]
fn casts_move_between_a_class_and_its_bases_and_text_may_end_with_its_variable() {
    let recording = Recording::of(&program("scopes.cu"), DEBUG);
    let cases = [
        ("((Charge *) whole)->charge", "8"),
        ("(Charge) ion", "{charge = 8}"),
        ("((Charge &) ion).charge", "8"),
        ("static_cast<Ion *>(part)->state", "9"),
        ("reinterpret_cast<Charge *>(whole)->charge", "7"),
        ("part == whole && whole == part", "true"),
        ("(long) (Charge *) (Ion *) 0", "0"),
        ("(part ? 1 : 2.0) / 2", "0.5"),
        ("(int) 3e9", "2147483647"),
        ("(unsigned) -1.5", "0"),
        ("flags.low - 18 < 0", "true"),
        ("'\\x41' + '\\1'", "66"),
    ];
    let commands = cases.map(|(expression, _)| format!("print {expression}")).join(";");
    let transcript = recording.expect("0", &format!("advance @BEGIN;{commands}"), &[]);
    assert_eq!(transcript.values(), cases.map(|(_, value)| value));
    let text = recording.expect("0", "advance @BEGIN; print word; x/s tag", &["\"short\"", "\"hello\""]);
    assert!(!format!("{text:?}").contains("nothing mapped"), "{text:?}");
    recording.expect("0", "tbreak @SECOND; continue; finish 9", &["scopes.cu:@SECOND", "scopes.cu:@BEGIN"]);
}

#[test]
fn sources_with_letters_beyond_ascii_in_their_paths_are_kept() {
    let text = fs::read_to_string(program("scopes.cu")).unwrap();
    for name in ["josé/项目/plain.cu", "größe.cu"] {
        let built = rewarp_toolkit::build_text(name, &text, &[DEBUG, &["-cudart", "shared"]].concat());
        let folder = tempfile::tempdir().unwrap();
        let trace = folder.path().join("run.rwp");
        Run::of(Command::new(REWARP).args(["record", "--device", "cpu", "-o"]).arg(&trace).arg(built));
        let trace = rewarp_trace::Trace::open(&trace).unwrap();
        let kept = trace.catalog().sources.iter().find(|(path, _)| path.ends_with(name));
        assert_eq!(trace.bytes(kept.expect(name).1).unwrap(), text.as_bytes());
    }
}
