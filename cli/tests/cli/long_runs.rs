//! Checkpoints, size caps, snapshots and recordings that are cut short, on the emulator.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use rewarp_trace::{Catalog, Ending, Trace};
use serde_json::Value;

use crate::support::*;
use crate::watchdog::{Watchdog, wait_until};

/// A recording of `long_runs.cu`. With the length `stdin`, the program runs until [`Live::finish`].
pub struct Live {
    pub recorder: Child,
    out: BufReader<ChildStdout>,
    pub program: Pid,
    pub trace: PathBuf,
    _folder: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl Live {
    pub fn start(options: &[&str], arguments: [&str; 3]) -> Live {
        Live::of(options, &shared("long_runs.cu", DEBUG), &arguments)
    }

    /// For another program that prints `started` and its id.
    pub fn of(options: &[&str], program: &Path, arguments: &[&str]) -> Live {
        Live::by(rewarp(), options, program, arguments)
    }

    fn by(mut command: Command, options: &[&str], program: &Path, arguments: &[&str]) -> Live {
        let (_folder, _watchdog) = (tempfile::tempdir().unwrap(), Watchdog::start());
        let trace = _folder.path().join("a run.rwp");
        command.args(["record", "--device", "cpu", "-o"]).arg(&trace).args(options);
        command.arg(program).args(arguments);
        let mut recorder =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (mut out, mut line) = (BufReader::new(recorder.stdout.take().unwrap()), String::new());
        out.read_line(&mut line).unwrap();
        let program = Pid::from_raw(line.strip_prefix("started ").expect(&line).trim().parse().unwrap());
        Live { recorder, out, program, trace, _folder, _watchdog }
    }

    /// Lets the program run until its trace is as wanted.
    pub fn until(&self, is_as_wanted: impl Fn(&Trace) -> bool) {
        wait_until("the trace is as wanted", || {
            Trace::open(&self.trace).is_ok_and(|trace| is_as_wanted(&trace))
        });
    }

    fn finish(&mut self) -> Run {
        drop(self.recorder.stdin.take());
        let (mut out, mut errors) = (String::new(), String::new());
        self.out.read_to_string(&mut out).unwrap();
        self.recorder.stderr.take().unwrap().read_to_string(&mut errors).unwrap();
        Run { status: self.recorder.wait().unwrap(), out, errors }
    }

    pub fn succeed(&mut self) -> Trace {
        let run = self.finish();
        assert!(run.status.success() && !run.errors.contains("has stopped"), "{run:#?}");
        Trace::open(&self.trace).unwrap()
    }
}

/// The launch after each checkpoint, but for those of the program's set-up.
fn checkpoints(catalog: &Catalog) -> Vec<u64> {
    let all = catalog
        .hash_points
        .iter()
        .filter(|hash_point| hash_point.checkpoint)
        .map(|hash_point| hash_point.at.launch);
    all.filter(|launch| (3..catalog.end.launch).contains(launch)).collect()
}

fn assert_restores(trace: &Path, launch: u64) {
    let run = run_on_cpu("replay", |it| it.arg(trace).args(["--json", "--launch", &launch.to_string()]));
    let report: Value = serde_json::from_str(&run.out).unwrap_or_else(|_| panic!("{run:#?}"));
    assert!(report["standing"] == "verified" && report["first_launch"] == launch, "{report:#}");
}

fn debug(trace: &Path, launch: &str, commands: &[&str]) -> Run {
    let commands = commands.iter().flat_map(|command| ["-ex", command]);
    run_on_cpu("debug", |it| it.arg(trace).args(["--batch", "--launch", launch]).args(commands))
}

#[test]
fn programs_that_leave_the_gpu_no_rest_get_checkpoints() {
    // Only streams that nothing orders need a fence.
    for (mode, size, fences) in [("stencil", "8", 0), ("two-streams", "32", 1), ("freeing", "1", 0)] {
        let mut live = Live::start(&["--time-budget", "100"], [mode, size, "stdin"]);
        live.until(|trace| !checkpoints(trace.catalog()).is_empty() && trace.catalog().fences >= fences);
        let trace = live.succeed();
        assert!(mode != "stencil" || trace.catalog().fences == 0);
        assert_restores(&live.trace, checkpoints(trace.catalog())[0]);
    }
}

#[test]
fn no_hash_point_makes_a_kernel_wait_for_a_host_that_waits_for_it() {
    Live::start(&[], ["waiting", "64", "70"]).succeed();
    let mut exact = Live::start(&["--exact"], ["waiting", "64", "5"]);
    let run = exact.finish();
    assert!(run.status.success() && run.errors.contains("may be waiting for the program"), "{run:#?}");
}

#[test]
fn exact_records_every_state() {
    let mut live = Live::start(&["--exact"], ["small-steps", "256", "40"]);
    assert_eq!(checkpoints(live.succeed().catalog()), (3..41).collect::<Vec<_>>());
    let run = debug(&live.trace, "touch#17", &[]);
    assert!(run.out.contains("launch 18 touch#17") && run.out.contains("recorded"), "{run:#?}");
}

#[test]
fn old_checkpoints_are_thinned_and_every_launch_stays() {
    let mut live = Live::start(&["--exact", "--max-size", "4M"], ["small-steps", "128", "300"]);
    let trace = live.succeed();
    let kept = checkpoints(trace.catalog());
    assert!(trace.intact_len() <= 4 << 20 && kept.len() < 70 && kept[0] < 200, "{kept:?}");
    [kept[0], kept[kept.len() / 2]].into_iter().for_each(|launch| assert_restores(&live.trace, launch));
    let report = replay(&live.trace);
    assert!(report["standing"] == "verified" && report["launches"] == 301, "{report:#}");
    assert_eq!(live.trace.with_file_name("").read_dir().unwrap().count(), 1);
}

#[test]
fn keep_last_drops_the_start_and_keeps_all_names() {
    let mut live = Live::start(&["--keep-last", "4M"], ["inputs", "32", "600"]);
    let trace = live.succeed();
    let first = trace.start().launch;
    assert!(trace.intact_len() <= 4 << 20 && (400..600).contains(&first), "{first}");
    let report = replay(&live.trace);
    assert!(report["standing"] == "verified" && report["first_launch"] == first, "{report:#}");
    let log = Run::of(rewarp().arg("log").arg(&live.trace).args(["--kernel", "mix"])).out;
    assert!(log.starts_with(&format!("launch {first} mix#{first} ")), "{log}");
    assert!(log.lines().all(|line| line.contains(" from ")), "{log}");
    assert!(debug(&live.trace, "mix#599", &[]).out.contains("launch 599 mix#599 "));
    for dropped in ["3", "mix#3"] {
        let run = debug(&live.trace, dropped, &[]);
        assert!(run.status.code() == Some(2) && run.errors.contains("size cap has dropped"), "{run:#?}");
    }
}

#[test]
fn keep_last_takes_a_time() {
    let mut live = Live::start(&["--keep-last", "300ms"], ["inputs", "1", "stdin"]);
    live.until(|trace| trace.start().launch > 0);
    live.succeed();
    assert_eq!(replay(&live.trace)["standing"], "verified");
}

#[test]
fn going_back_gives_the_states_that_going_straight_gives() {
    let mut live = Live::start(&[], ["stencil", "8", "40"]);
    live.succeed();
    let value = |run: &Run| -> Vec<String> {
        assert!(run.status.success() && !run.out.contains("diverged"), "{run:#?}");
        run.out.lines().filter_map(|line| Some(line.strip_prefix('$')?.split_once(" = ")?.1.into())).collect()
    };
    let (launches, print) = (["40", "39", "38", "20", "21", "3", "39"], "print cells[1]");
    let goings = launches.map(|launch| format!("launch {launch}"));
    let commands: Vec<_> = goings.iter().flat_map(|going| [going, print]).collect();
    let straight: Vec<_> = launches.iter().flat_map(|it| value(&debug(&live.trace, it, &[print]))).collect();
    assert_eq!(value(&debug(&live.trace, "41", &commands)), straight);
    assert!(straight.len() == launches.len() && straight[0] != straight[1], "{straight:?}");
}

#[test]
fn a_snapshot_is_whole_while_the_program_goes_on() {
    let mut live = Live::start(&[], ["stencil", "16", "stdin"]);
    let snapshot = |pid: String, more: &[&Path]| Run::of(rewarp().args(["snapshot", &pid]).args(more));
    for pid in [live.program.to_string(), live.recorder.id().to_string()] {
        let run = snapshot(pid, &[]);
        assert!(run.status.success() && run.errors.contains("end in a checkpoint"), "{run:#?}");
        assert_eq!(replay(run.out.trim_end().as_ref())["standing"], "verified");
    }
    let run = snapshot(live.program.to_string(), &["-o".as_ref(), &live.trace]);
    assert!(run.status.code() == Some(2) && run.errors.contains("it is the running recording"), "{run:#?}");
    assert_eq!(live.succeed().catalog().ending, Some(Ending::Exited(0)));
    let run = snapshot(live.program.to_string(), &[]);
    assert!(run.status.code() == Some(2) && run.errors.contains("is being recorded"), "{run:#?}");
}

#[test]
fn a_snapshot_finds_a_program_whose_name_the_kernel_cuts_within_a_character() {
    let folder = Folder::empty();
    std::os::unix::fs::symlink(shared("long_runs.cu", DEBUG), folder.path("wärmeleitung-ä")).unwrap();
    let mut live = Live::of(&[], &folder.path("wärmeleitung-ä"), &["stencil", "16", "stdin"]);
    let run = Run::of(rewarp().args(["snapshot", &live.recorder.id().to_string()]));
    assert!(run.status.success(), "{run:#?}");
    live.succeed();
}

fn assert_replays_to_its_end(trace: &Path) {
    let (launches, report) = (Trace::open(trace).unwrap().catalog().end.launch, replay(trace));
    assert!(report["divergence"].is_null() && report["launches"] == launches, "{report:#}");
}

#[test]
fn a_kill_at_any_moment_leaves_a_trace_that_replays() {
    let at_moment = |moment: u64| {
        for (kills_program, kills_collector) in [(true, false), (false, true), (true, true)] {
            let mut live = Live::start(&[], ["inputs", "4", "stdin"]);
            live.until(|_| true);
            std::thread::sleep(Duration::from_millis(moment * 83 % 250));
            if kills_collector {
                live.recorder.kill().unwrap();
                wait_until("the recorder has ended", || live.recorder.try_wait().unwrap().is_some());
            }
            if kills_program {
                kill(live.program, Signal::SIGKILL).unwrap();
            }
            let run = live.finish();
            assert!(kills_program || run.out.contains("ended") && run.errors.contains("goes on"), "{run:#?}");
            assert_replays_to_its_end(&live.trace);
        }
    };
    (0..20).for_each(at_moment);
}

#[test]
fn a_full_disk_ends_the_recording_and_not_the_program() {
    // The limit is put on once the ring, which is a file too, has been made.
    let mut live = Live::start(&[], ["inputs", "256", "stdin"]);
    live.until(|trace| trace.catalog().end.launch > 0);
    let limit = format!("--fsize={}", live.trace.metadata().unwrap().len() + 100_000);
    assert!(
        Command::new("prlimit")
            .args(["--pid", &live.recorder.id().to_string(), &limit])
            .status()
            .unwrap()
            .success()
    );
    let mut line = String::new();
    BufReader::new(live.recorder.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.contains("has stopped: cannot write"), "{line}");
    let run = live.finish();
    assert!(run.status.success() && run.out.contains("ended"), "{run:#?}");
    assert_replays_to_its_end(&live.trace);
}

#[test]
fn a_process_that_is_not_the_recorders_child_tells_its_own_status() {
    let trace = Live::start(&["sh", "-c", r#""$@"; true"#, "sh"], ["launches", "0", "3"]).succeed();
    assert!(trace.catalog().ending == Some(Ending::Exited(0)) && trace.catalog().clock.is_some());
}

#[test]
fn a_full_device_gets_its_checkpoint_through_the_hosts_memory() {
    let (mut command, program) = (rewarp(), shared("long_runs.cu", DEBUG));
    command.env("REWARP_EMULATED_MEMORY", "64");
    // This budget allows the program to be held for a few MiB only.
    let options = ["--time-budget", "0.002", "--no-host-memory"];
    let mut live = Live::by(command, &options, &program, &["sparse", "36864", "stdin"]);
    live.until(|trace| !checkpoints(trace.catalog()).is_empty());
    let launch = checkpoints(live.succeed().catalog())[0].to_string();
    let shown = run_on_cpu("debug", |it| it.arg(&live.trace).args(["--batch", "--launch", &launch]));
    assert!(shown.expect(0).out.contains(&format!("State before launch {launch}: recorded")));
    assert_eq!(replay(&live.trace)["standing"], "verified");
}
