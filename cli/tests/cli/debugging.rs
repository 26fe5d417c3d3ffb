//! The prompt, on histories captured on an H100. The fixtures never change, so their lines can be named.

use std::fs;
use std::path::Path;

use assert_cmd::Command;
use rewarp_toolkit::program;

use crate::support::*;

mod control;

const OFFENDER: &str =
    "launch 6273 bin_particles#3136 block (10,0,0) thread (181,0,0) at illegal_access_late.cu:34";

#[derive(Debug)]
struct Transcript {
    status: Option<i32>,
    out: String,
    errors: String,
}

impl Transcript {
    /// In a folder that has no sources.
    fn of(trace: &Path, arguments: &[&str], input: &str) -> Transcript {
        let mut rewarp = Command::new(env!("CARGO_BIN_EXE_rewarp"));
        let _watchdog = crate::watchdog::Watchdog::start();
        let output = rewarp.arg("debug").arg(trace).args(arguments).write_stdin(input).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Transcript { status: output.status.code(), out: text(output.stdout), errors: text(output.stderr) }
    }

    fn stops(&self) -> Vec<&str> {
        self.out.lines().filter(|line| line.starts_with("launch ")).collect()
    }

    /// The line of each stop, the opening one included.
    fn lines(&self) -> Vec<u32> {
        self.stops().iter().map(|stop| stop.rsplit(':').next().unwrap().parse().unwrap()).collect()
    }

    fn values(&self) -> Vec<&str> {
        self.out.lines().filter_map(|line| Some(line.strip_prefix('$')?.split_once(" = ")?.1)).collect()
    }

    #[track_caller]
    fn says(&self, text: &str) -> &Self {
        assert!(self.out.contains(text), "no {text:?} in\n{}{}", self.out, self.errors);
        self
    }
}

/// Commands are parted by semicolons, and must all succeed.
#[track_caller]
fn session(name: &str, launch: &str, commands: &str) -> Transcript {
    let commands = commands.split(';').flat_map(|command| ["-ex", command]);
    let arguments: Vec<_> = ["--batch", "--launch", launch].into_iter().chain(commands).collect();
    let transcript = Transcript::of(&fixture(name), &arguments, "");
    assert_eq!(transcript.status, Some(0), "{}{}", transcript.out, transcript.errors);
    transcript
}

#[test]
fn an_illegal_access_leads_back_to_its_cause() {
    for name in ["illegal_access_late-debug", "illegal_access_late-jit-debug"] {
        let commands = "print cell\nreverse-next\nreverse-next\nprint cell\nprint x\nprint d->x[i]\n";
        let transcript = Transcript::of(&fixture(name), &[], commands);
        assert_eq!((transcript.stops()[0], transcript.lines()), (OFFENDER, vec![34, 34, 33]));
        assert_eq!(transcript.values(), ["4294967295", "<not yet set>", "-0.0078125", "-0.0078125"]);
        transcript.says("illegal memory access").says("1 thread offended").says("$1 = 4294967295\n");
    }
}

#[test]
fn a_fault_selects_the_frame_outside_the_toolkit() {
    session("illegal_access_late-debug", "fault", "backtrace; frame; down; print val")
        .says("val=1) at device_atomic_functions.hpp:")
        .says("#2  bin_particles (d=0x")
        .says("$1 = 1\n");
    session("illegal_access_late-optimised", "fault", "backtrace")
        .says("#0  atomicAdd () [inlined] at device_atomic_functions.hpp:")
        .says("#1  bin_particles () at illegal_access_late.cu:34");
}

#[test]
fn optimised_code_steps_both_ways() {
    let transcript = session("illegal_access_late-optimised", "fault", "rn; rn; rn; next; next; continue");
    assert_eq!((transcript.stops()[0], transcript.lines()), (OFFENDER, vec![34, 34, 33, 34, 33, 34, 34]));
}

#[test]
fn the_session_goes_on_after_an_assert() {
    for name in ["device_assert-debug", "device_assert-optimised"] {
        let transcript =
            session(name, "fault", "step; reverse-step; reverse-step; launch 2; reverse-continue");
        transcript.says("The thread has ended, in a failed assertion.").says("at the start of the launch");
        transcript.says("State before launch 2: recorded; probed output is bit-identical.");
        assert!(transcript.stops()[0].starts_with("launch 3 check_sorted#3 block (2,0,0) thread (5,0,0)"));
        assert!(matches!(transcript.lines()[..], [14, 14, 14, 12 | 13, 10, 9]), "{transcript:?}");
    }
    session("device_assert-debug", "fault", "info locals").says("i = 133\nleft = 132\nright = -1\n");
}

#[test]
fn a_virtual_call_is_entered_in_a_good_frame_and_faults_in_the_bad_one() {
    let fault = "launch 138 shade_pixels#137 block (6,0,0) thread (9,0,0) at virtual_call_host_vtable.cu:49";
    let start = "cuda block (6,0,0) thread 9; break 49; continue";
    let good =
        session("virtual_call-debug", "88", &format!("{start}; step; bt; print ior; finish; launch fault"));
    good.says("bit-identical").says("#0  Glass::shade (this=0x").says("$1 = 1.5\n").says(fault);
    assert_eq!(good.lines(), [46, 46, 49, 31, 49, 49]);
    session("virtual_call-optimised", "88", "cuda block 6 thread 9; break shade; continue; bt; launch fault")
        .says("#0  Glass::shade () at virtual_call_host_vtable.cu:31")
        .says(fault);
}

#[test]
fn stepping_back_restores_everything() {
    const STEPS: usize = 150;
    for (name, look) in [("features-debug", "info locals; bt"), ("features-optimised", "bt")] {
        let look = format!("info registers; {look}; info breakpoints;");
        let commands = [format!("stepi; {look}").repeat(STEPS), format!("rsi; {look}").repeat(STEPS - 1)];
        let transcript = session(name, "6", &format!("cuda thread 3; stepi; rsi; {}", commands.concat()));
        let states: Vec<_> =
            transcript.out.rsplit("\nlaunch ").take(2 * STEPS - 1).map(str::trim_end).collect();
        assert!(states.windows(2).all(|pair| pair[0] != pair[1]), "each step changes something");
        assert!(states.iter().eq(states.iter().rev()));
    }
}

#[test]
fn line_steps_are_undone_one_by_one() {
    for name in ["features-debug", "features-optimised"] {
        for motion in ["step", "next"] {
            let commands = [format!("{motion};").repeat(14), format!("reverse-{motion};").repeat(14)];
            let lines = session(name, "6", &format!("cuda thread 3; {}", commands.concat())).lines();
            assert!(lines[1..].iter().eq(lines[1..].iter().rev()), "{name}: {lines:?}");
        }
    }
}

#[test]
fn variables_are_read_from_every_kind_of_memory() {
    let commands = "cuda thread 3; break 49; continue; print local; print weights; print tile[3]; \
                    print *from_host; print state->name[1]; print failure == kNone; print/x threadIdx; \
                    print *counter_address == counter; reverse-next; print local[0]; print $1[0]";
    let transcript = session("features-debug", "6", commands);
    let expected = ["{7, 2, 3, 4, 5, 6}", "{9, 8, 7, 6}", "3071", "19", "116 't'", "true"];
    assert_eq!(transcript.values()[..6], expected);
    assert_eq!(transcript.values()[6..], ["{x = 0x3, y = 0x0, z = 0x0}", "true", "1", "7"]);
    transcript.says("note: global memory is shown without the stores of other blocks");
}

#[test]
fn each_recursive_call_keeps_its_variables() {
    let commands = "cuda thread 3; break triangle; continue 3; print n; up 2; print n; up; print i";
    assert_eq!(session("features-debug", "6", commands).values(), ["1", "3", "3"]);
}

#[test]
fn a_breakpoint_stops_only_threads_that_run_its_line() {
    let commands = format!("break 56; {}", "continue; print value & 7;".repeat(2));
    let transcript = session("features-debug", "6", &commands);
    assert_eq!((transcript.lines(), transcript.values()), (vec![38, 56, 56], vec!["5"; 2]));
}

#[test]
fn another_thread_is_met_at_the_same_moment() {
    let commands =
        "break 44; continue; cuda thread 7; print i; next 2; cuda thread 40; print tile[7] == 11103";
    let transcript = session("features-debug", "6", commands);
    assert_eq!(transcript.values(), ["7", "true"]);
    assert_eq!(transcript.lines()[..4], [38, 44, 44, 46]);
    assert!(transcript.lines()[4] >= 45, "it has reached the barrier: {transcript:?}");
}

#[test]
fn registers_and_instructions_are_listed() {
    let commands =
        "reverse-continue; info registers; info registers R1 $pc; break *0x20; continue; disassemble";
    session("illegal_access_late-optimised", "fault", commands)
        .says("pc       0x0                0\nR1       <not yet set>\npc ")
        .says("Breakpoint 1 at bin_particles+0x20")
        .says("\n=> 0x0020  ");
}

#[test]
fn a_mistake_is_named_and_ends_only_a_batch() {
    let trace = fixture("illegal_access_late-debug");
    let mistakes = [
        ("stop", "there is no command \"stop\""),
        ("re", "could be any of reverse-step, "),
        ("next many", "found \"many\""),
        ("print nothing", "no variable \"nothing\""),
        ("print d->nothing", "Domain has no member \"nothing\""),
        ("print/q 1", "no format /q"),
        ("break 999", "no code at or after line 999"),
        ("delete 4", "no breakpoint 4"),
        ("cuda thread 256", "the block is (256,1,1)"),
        ("cuda block 0,1", "the grid is (16,1,1)"),
        ("launch 7000", "no launch 7000"),
        ("info registers R999", "no register \"R999\""),
        ("finish", "outermost frame"),
        ("print \u{1b}[2J", "\\u{1b}[2J"),
    ];
    let input: String = mistakes.iter().map(|(command, _)| format!("{command}\n")).collect();
    let transcript = Transcript::of(&trace, &[], &(input + "cuda\nquit\nprint 1\n"));
    for (command, complaint) in mistakes {
        assert!(transcript.errors.contains(complaint), "{command}: {}", transcript.errors);
    }
    assert_eq!(
        (transcript.status, transcript.stops(), transcript.values()),
        (Some(0), vec![OFFENDER; 2], vec![])
    );
    let batch = Transcript::of(&trace, &["--batch", "-ex", "print nothing", "-ex", "print 1"], "");
    assert_eq!((batch.status, batch.values()), (Some(2), vec![]));
}

#[test]
fn an_empty_line_repeats_a_movement_and_nothing_else() {
    let transcript = Transcript::of(&fixture("illegal_access_late-debug"), &[], "rn\r\n\r\n\nprint i\n\n");
    assert_eq!((transcript.lines(), transcript.values()), (vec![34, 34, 33, 32], vec!["2741"]));
}

#[test]
fn scripts_run_as_editors_save_them() {
    let (folder, trace) = (tempfile::tempdir().unwrap(), fixture("illegal_access_late-debug"));
    let (script, endless) = (folder.path().join("my commands"), folder.path().join("endless"));
    fs::write(&script, "\u{feff}# go back\r\nrn 2\r\n\r\n  print x\r\nprint y\r\nprint i").unwrap();
    fs::write(&endless, format!("source {}", endless.display())).unwrap();
    let transcript = Transcript::of(&trace, &[], &format!("source {}\nsource {endless:?}", script.display()));
    assert_eq!((transcript.lines(), transcript.values()), (vec![34, 33], vec!["-0.0078125"]));
    assert!(transcript.errors.contains("my commands:5: there is no variable"), "{transcript:?}");
    assert!(transcript.errors.contains("nested more than"), "{transcript:?}");
}

#[test]
fn a_saved_trace_finds_its_source_beside_it() {
    let folder = tempfile::tempdir().unwrap();
    let (copy, source) = (folder.path().join("copy.rwp"), folder.path().join("illegal_access_late.cu"));
    let without =
        session("illegal_access_late-debug", "fault", &format!("list; next; save {}", copy.display()));
    assert_eq!(without.errors.matches("cannot find").count(), 1, "{without:?}");

    let text = fs::read_to_string(program("illegal_access_late.cu")).unwrap();
    for (text, warnings) in [(text.clone(), 0), (text.replace('\n', "\r\n"), 1)] {
        fs::write(&source, text).unwrap();
        let transcript = Transcript::of(&copy, &[], "list\nreverse-next\n");
        transcript.says(&format!("{OFFENDER}\n34          atomicAdd(&d->occupancy[cell], 1u);\n29\n30  "));
        assert_eq!(transcript.errors.matches("has changed").count(), warnings, "{transcript:?}");
    }
}

#[test]
fn code_with_no_lines_and_no_ptx_is_stepped_by_instruction() {
    let commands = "info registers\nstepi 40\ninfo registers R1\nreverse-stepi 40\ninfo registers\n";
    let session = Transcript::of(&fixture("features-separate"), &["--launch", "1"], commands);
    let places: Vec<_> = session.stops().iter().map(|stop| stop.rsplit(' ').next().unwrap()).collect();
    assert_eq!(places, ["everything+0x0", "everything+0x280", "everything+0x0"], "{session:#?}");
    // At the first instruction no register is set, however it was reached.
    assert_eq!(session.out.lines().filter(|line| line.starts_with('R')).count(), 1, "{session:#?}");
}
