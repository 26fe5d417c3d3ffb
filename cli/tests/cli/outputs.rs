//! No command loses a file, leaves part of one behind, or hides its status from a pipeline.

use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rewarp_trace::{Ending, Event, Trace};

use crate::long_runs::Live;
use crate::support::*;
use crate::watchdog::{Watchdog, wait_until};

impl Folder {
    /// All that it has besides what it began with.
    fn files(&self) -> Vec<String> {
        let entries = [self.path(""), self.path("tmp")].into_iter().flat_map(|it| it.read_dir().unwrap());
        let mut names: Vec<_> = entries.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.retain(|name| !["tmp", "pass", "fail"].contains(&name.as_str()));
        names.sort();
        names
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn ending(&self, name: &str) -> Option<Ending> {
        Trace::open(&self.path(name)).unwrap().catalog().ending.clone()
    }
}

#[test]
fn record_moves_a_failure_or_a_read_only_trace_aside_and_replaces_a_pass() {
    let folder = Folder::new();
    folder.run("rewarp record -o run.rwp ./fail", 1);
    let failure = folder.bytes("run.rwp");
    let run = folder.run(&format!("rewarp record -o run.rwp {PASS}"), 0);
    assert!(run.errors.contains("holds a failure, so it is kept as run.earlier-1.rwp"), "{run:#?}");
    folder.run(&format!("rewarp record -o run.rwp {PASS}"), 0);
    assert_eq!(folder.files(), ["run.earlier-1.rwp", "run.rwp"]);
    assert!(
        folder.bytes("run.earlier-1.rwp") == failure && folder.ending("run.rwp") == Some(Ending::Exited(0))
    );

    fs::set_permissions(folder.path("run.rwp"), Permissions::from_mode(0o400)).unwrap();
    let read_only = folder.bytes("run.rwp");
    folder.run("rewarp record -o run.rwp ./fail; rewarp record --until-failure 2 -o run.rwp ./fail", 1);
    assert_eq!(folder.files(), ["run.earlier-1.rwp", "run.earlier-2.rwp", "run.earlier-3.rwp", "run.rwp"]);
    assert!(folder.bytes("run.earlier-2.rwp") == read_only);
    assert_eq!(folder.ending("run.earlier-3.rwp"), Some(Ending::Exited(1)));
}

#[test]
fn a_running_recording_goes_on_under_another_name() {
    let mut live = Live::start(&["--keep-last", "300ms"], ["inputs", "1", "stdin"]);
    live.until(|_| true);
    let (folder, name) = (Folder::new(), live.trace.clone());
    let run = folder.run(&format!("rewarp record -o '{}' {PASS}", name.display()), 0);
    assert!(run.errors.contains("is still being recorded"), "{run:#?}");
    // Thinning replaces the file, and must do so under its new name.
    live.trace = name.with_extension("earlier-1.rwp");
    let start = Trace::open(&live.trace).unwrap().start();
    live.until(|trace| trace.start() > start);
    assert_eq!(live.succeed().catalog().ending, Some(Ending::Exited(0)));
    assert!(replay(&live.trace)["standing"] == "verified" && replay(&name)["launches"] == 4);
}

#[test]
fn recordings_at_once_all_survive() {
    let folder = Folder::new();
    folder.run(&format!("rewarp record -o run.rwp {PASS}"), 0);
    // No program starts before every recorder has.
    let program = "touch tmp/$0; until [ -e tmp/1 -a -e tmp/2 -a -e tmp/3 ]; do sleep 0.05; done; exec ./pass launches 0 $0";
    folder.run(
        &format!("for n in 1 2 3; do rewarp record -o run.rwp sh -c '{program}' $n & done; wait; rm tmp/?"),
        0,
    );
    let launches = |name: &String| Trace::open(&folder.path(name)).unwrap().catalog().end.launch;
    let mut counts: Vec<_> = folder.files().iter().map(launches).collect();
    counts.sort_unstable();
    // One more launch makes the checksum.
    assert_eq!(counts, [2, 3, 4]);
}

#[test]
fn no_command_replaces_a_file_of_another_kind() {
    let folder = Folder::new();
    folder.run(&format!("rewarp record -o run.rwp {PASS}; cp run.rwp other.rwp; cp pass program"), 0);
    folder.run("echo '<!doctype html>mine' > notes", 0);
    let writers = [
        "rewarp dump run.rwp --launch 0 -o $out",
        "rewarp report run.rwp -o $out",
        "rewarp core run.rwp -o $out",
        "rewarp log run.rwp --timeline $out",
        "rewarp pack run.rwp --launch 0 -o $out",
        "rewarp debug run.rwp --batch -ex \"save $out\"",
        "rewarp record -o $out ./program launches 0 1",
        "rewarp record --until-failure 1 -o $out ./program launches 0 1",
    ];
    for (number, line) in writers.into_iter().enumerate() {
        for name in ["program", "notes"].into_iter().chain((number < 4).then_some("other.rwp")) {
            let before = folder.bytes(name);
            let run = folder.run(&format!("out={name}; {line}"), 2);
            assert!(
                run.errors.contains("it exists, and is not a") && folder.bytes(name) == before,
                "{run:#?}"
            );
        }
        // An empty file, as from mktemp, and the command's own output are replaced.
        folder.run(&format!("out=own; touch own; {line} && {line} && rm own"), 0);
    }
    assert_eq!(folder.files(), ["notes", "other.rwp", "program", "run.rwp"]);

    folder.run("rewarp pack run.rwp --launch 0 -o other.rwp", 0);
    assert!(folder.bytes("other.earlier-1.rwp") == folder.bytes("run.rwp"));
}

#[test]
fn save_onto_the_open_trace_loses_nothing() {
    let folder = Folder::new();
    folder.run("rewarp record -o run.rwp ./fail", 1);
    let (before, save) = (folder.bytes("run.rwp"), "rewarp debug run.rwp --batch -ex 'save run.rwp'");
    let run = folder.run(&format!("ulimit -f {}; {save}", before.len() / 2048), 2);
    assert!(run.errors.contains("cannot write run.rwp") && folder.bytes("run.rwp") == before, "{run:#?}");
    folder.run(save, 0);
    let saved = folder.bytes("run.rwp");
    assert!(saved.starts_with(&before) && saved.len() > before.len() && folder.files() == ["run.rwp"]);
}

#[test]
fn an_interrupted_command_leaves_nothing_behind() {
    let folder = Folder::new();
    fs::copy(fixture("illegal_access_late-debug"), folder.path("run.rwp")).unwrap();
    for (command, signal) in [
        ("dump --launch 6272", Signal::SIGINT),
        ("pack --launch 6272", Signal::SIGTERM),
        ("report", Signal::SIGHUP),
        ("pack --launch 6272", Signal::SIGKILL),
    ] {
        let line = format!("exec env --default-signal rewarp {command} run.rwp -o out");
        let (_watchdog, mut child) = (Watchdog::start(), folder.shell(&line).spawn().unwrap());
        wait_until("replay has begun", || folder.path("tmp").read_dir().unwrap().count() > 0);
        kill(Pid::from_raw(child.id().cast_signed()), signal).unwrap();
        assert_eq!(child.wait().unwrap().signal(), Some(signal as i32));
        // Nothing can remove a folder at SIGKILL, so that one is in TMPDIR.
        if signal == Signal::SIGKILL {
            folder.run("rm -r tmp/.rewarp-*", 0);
        }
        assert_eq!(folder.files(), ["run.rwp"], "{command}");
    }
}

#[test]
fn each_run_until_a_failure_ignores_the_signals_that_a_plain_run_does() {
    let (folder, program) = (Folder::new(), "grep SigIgn /proc/self/status");
    let out =
        folder.run(&format!("trap '' HUP; {program}; rewarp record --until-failure 2 {program}"), 0).out;
    // The C library ignores two signals of its own in what it spawns, and those come after the standard ones.
    let standard = |line: &str| u64::from_str_radix(line["SigIgn:".len()..].trim(), 16).unwrap() << 33;
    let masks: Vec<_> = out.lines().map(standard).collect();
    assert!(masks[0] != 0 && masks == [masks[0]; 3], "{out}");
}

#[test]
fn a_closed_pipe_changes_no_status() {
    let folder = Folder::new();
    folder.run("rewarp record -o good.rwp ./pass stencil 8 2", 0);
    rewrite(&folder.path("good.rwp"), &folder.path("diverging.rwp"), |event, _| {
        if let Event::Launch(launch) = event {
            launch.block.x = 1;
        }
    });
    for (line, status) in [
        ("rewarp replay diverging.rwp", 1),
        ("rewarp replay diverging.rwp --json", 1),
        ("rewarp dump diverging.rwp --launch last -o out.npz", 1),
        ("rewarp debug good.rwp --batch -ex 'print absent'", 2),
        ("rewarp debug good.rwp --batch -ex 'save copy.rwp' && test -s copy.rwp", 0),
        ("rewarp debug good.rwp < <(yes 'print 1')", 0),
        ("rewarp replay good.rwp", 0),
        ("rewarp log good.rwp", 0),
    ] {
        let (_, unread) = std::io::pipe().unwrap();
        let run = Run::of(folder.shell(line).stdout(unread));
        assert!(run.status.code() == Some(status) && !run.errors.contains("pipe"), "{line}: {run:#?}");
    }
}

/// Runs `change` once the prompt has opened `run.rwp`, and then `commands`. Returns all that follows.
fn debug_across(folder: &Folder, change: &str, commands: &str) -> String {
    let mut shell = folder.shell("rewarp debug run.rwp -ex 'echo ready\\n' 2>&1");
    let (_watchdog, mut child) =
        (Watchdog::start(), shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(lines.any(|line| line == "ready"));
    folder.run(change, 0);
    child.stdin.take().unwrap().write_all(commands.as_bytes()).unwrap();
    let rest = lines.collect::<Vec<_>>().join("\n");
    assert!(child.wait().unwrap().success(), "{rest}");
    rest
}

#[test]
fn a_trace_may_be_truncated_or_replaced_under_the_debugger() {
    let folder = Folder::new();
    let restore = || fs::copy(fixture("device_assert-debug"), folder.path("run.rwp")).unwrap();
    restore();
    let out = debug_across(&folder, ": > run.rwp", "launch 1\nsave copy.rwp\nprint 6 * 7\n");
    assert!(
        out.contains("run.rwp has been truncated since it was opened") && out.contains("$1 = 42"),
        "{out}"
    );
    assert_eq!(folder.files(), ["run.rwp"]);

    restore();
    let change = format!("rewarp record -o new.rwp {PASS} && mv new.rwp run.rwp");
    let out = debug_across(&folder, &change, "launch 2\ncuda block 1\nprint blockDim.x\n");
    assert!(out.contains("launch 2 check_sorted#2 block (1,0,0)") && out.contains("$1 = 64"), "{out}");
}
