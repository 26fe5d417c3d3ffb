//! `rewarp doctor`: records, replays and probes a small kernel whose every value is known. The program that
//! it records is rewarp itself, and the driver compiles the kernel, so it needs no nvcc.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Shape};
use rewarp_probes::Disassembler;
use rewarp_recorder::Staging;
use rewarp_replayer::{DeviceKind, Options, Part, Session, Watched};
use rewarp_trace::history::{AccessKind, Capture, End, Outcome, Space, Standing};
use rewarp_trace::{Dim3, Span};
use serde_json::json;

use crate::session::Device;
use crate::text::{Results, plain, tell};
use crate::{EXIT_FINDING, Result};

/// Those on which rewarp's own GPU checks run.
const TESTED_ARCHITECTURES: [u32; 1] = [90];
const BLOCKS: u32 = 4;
const THREADS: u32 = 64;
const ROUNDS: u32 = 100;
/// The thread that is looked at.
const BLOCK: Dim3 = Dim3::new(2, 0, 0);
const THREAD: Dim3 = Dim3::new(37, 0, 0);

#[derive(clap::Args)]
pub struct Arguments {
    /// What to check
    #[arg(long, default_value = "gpu")]
    device: Device,
    #[arg(long)]
    json: bool,
    /// Be the recorded program, on a GPU of this architecture if there is one
    #[arg(long, hide = true, value_name = "SM")]
    sample: Option<u32>,
}

/// One thing that was tried: what it showed, or why it failed.
struct Finding {
    name: &'static str,
    result: std::result::Result<String, String>,
    took: Duration,
}

pub fn run(Arguments { device, json, sample }: Arguments) -> Result {
    if let Some(sm) = sample {
        return run_sample(sm).map(|()| ExitCode::SUCCESS);
    }
    let findings = examine(device, 0)?;
    let (is_well, mut out) = (findings.iter().all(|finding| finding.result.is_ok()), Results);
    let nvdisasm = Disassembler::find().ok().map(|found| found.program().to_string_lossy().into_owned());
    if json {
        let checks = findings.iter().map(|Finding { name, result, took }| {
            let (Ok(detail) | Err(detail)) = result;
            json!({ "name": name, "ok": result.is_ok(), "detail": detail, "seconds": took.as_secs_f64() })
        });
        writeln!(
            out,
            "{:#}",
            json!({ "ok": is_well, "checks": checks.collect::<Vec<_>>(), "nvdisasm": nvdisasm })
        )?;
    } else if let Some(path) = nvdisasm {
        tell(&format!("nvdisasm is {path}"));
    }
    for Finding { name, result, took } in findings.iter().filter(|_| !json) {
        let (verdict, Ok(detail) | Err(detail)) = (if result.is_ok() { "ok" } else { "FAILED" }, result);
        writeln!(out, "{verdict:6} {name:7} {} ({:.1} s)", plain(detail), took.as_secs_f64())?;
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::from(EXIT_FINDING) })
}

/// Runs the checks before a GPU is first probed, unless its architecture is tested or has passed them here.
pub fn prove(sm: u32, driver_version: u32) {
    if TESTED_ARCHITECTURES.contains(&sm) {
        return;
    }
    let folder = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let name = format!("rewarp/proved-{}-sm_{sm}-driver-{driver_version}", env!("CARGO_PKG_VERSION"));
    let note = folder.or_else(|| Some(std::env::home_dir()?.join(".cache"))).map(|folder| folder.join(name));
    let proof = once(note.as_deref(), || {
        tell(&format!("rewarp's tests have not run on sm_{sm}, so `rewarp doctor` checks this GPU first"));
        let findings = examine(Device::Gpu, sm).map_err(|error| error.to_string())?;
        findings
            .into_iter()
            .try_for_each(|it| it.result.map(drop).map_err(|why| format!("{}: {why}", it.name)))
    });
    if let Err(why) = proof {
        tell(&format!("this GPU failed that check ({why}); do not trust what is shown inside its kernels"));
    }
}

/// Runs `proof` unless the file `note` says that it has passed. A note that cannot be left costs only time.
fn once<E>(
    note: Option<&Path>,
    proof: impl FnOnce() -> std::result::Result<(), E>,
) -> std::result::Result<(), E> {
    if !note.is_some_and(Path::exists) {
        proof()?;
        let _ = note.map(|it| std::fs::create_dir_all(it.with_file_name("")).and(std::fs::write(it, "")));
    }
    Ok(())
}

/// Up to the first check that fails, since each builds on those before it.
fn examine(device: Device, sm: u32) -> Result<Vec<Finding>> {
    let (folder, mut findings) = (Staging::new()?, Vec::new());
    let trace = folder.path().join("sample.rwp");
    let mut check = |name, work: &mut dyn FnMut() -> Result<String>| {
        let began = Instant::now();
        let result = work().map_err(|error| error.to_string());
        findings.push(Finding { name, result, took: began.elapsed() });
        findings.iter().all(|finding| finding.result.is_ok())
    };
    if check("record", &mut || record(device, sm, &trace)) {
        let device = Some(if device == Device::Gpu { DeviceKind::Gpu } else { DeviceKind::Cpu });
        let options = Options { device, timeout: Duration::from_secs(20), notify: Box::new(|_| {}) };
        let session = &mut Session::open(&trace, options)?;
        let _ = check("replay", &mut || replay(session))
            && check("step", &mut || step(session))
            && check("search", &mut || search(session))
            && check("windows", &mut || windows(session));
    }
    Ok(findings)
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}

/// What a thread computes, round by round.
fn sequence(number: u32) -> impl Iterator<Item = u32> {
    let next = |x: &u32| Some(x.wrapping_mul(3).wrapping_add(1));
    std::iter::successors(Some(number), next).skip(1).take(ROUNDS as usize)
}

fn stored_by(number: u32) -> [u8; 4] {
    sequence(number ^ (THREADS - 1)).last().unwrap_or_default().to_le_bytes()
}

fn run_sample(sm: u32) -> Result<()> {
    let driver = Driver::load()?;
    driver.init()?;
    let ordinal = (0..driver.device_count()?).find(|&it| driver.architecture(it).is_ok_and(|it| it == sm));
    driver.set_current_context(driver.retain_primary_context(ordinal.unwrap_or(0))?)?;
    let module = driver.load_module(include_bytes!("doctor.ptx"))?;
    let (function, (results, len)) =
        (driver.function(module, "sample")?, driver.variable(module, "results")?);
    driver.launch(function, Shape::linear(BLOCKS, THREADS), Handle::NULL, &ROUNDS.to_le_bytes())?;
    let is_right = driver.read(results, len)?.into_iter().eq((0..BLOCKS * THREADS).flat_map(stored_by));
    require(is_right, || "the kernel's results are wrong".into())
}

fn record(device: Device, sm: u32, trace: &Path) -> Result<String> {
    let rewarp = std::env::current_exe()?;
    let mut command = Command::new(&rewarp);
    command.args(["record", "--device", if device == Device::Gpu { "gpu" } else { "cpu" }, "-o"]).arg(trace);
    command.arg("--").arg(&rewarp).args(["doctor", "--sample", &sm.to_string()]);
    let output = command.stdin(Stdio::null()).output()?;
    let said = String::from_utf8_lossy(&output.stderr).replace("rewarp: ", "");
    require(output.status.success(), || said.lines().collect::<Vec<_>>().join("; "))?;
    let trace = rewarp_trace::Trace::open(trace)?;
    let (catalog, about) = (trace.catalog(), trace.catalog().device.as_ref());
    let about = about.filter(|_| catalog.end.launch == 1 && catalog.unsupported.is_empty());
    let about = about.ok_or("the trace does not have the one launch that was made")?;
    let (major, minor) = (about.driver_version / 1000, about.driver_version % 1000 / 10);
    Ok(format!("a launch on {}, sm_{}, with a driver for CUDA {major}.{minor}", about.name, about.sm))
}

fn replay(session: &mut Session) -> Result<String> {
    match session.replay(None)?.standing {
        Standing::Recorded | Standing::Verified => {
            Ok("its results are bit-identical at the recorded addresses".into())
        }
        Standing::Replayed(why) | Standing::Diverged(why) => Err(why.into()),
    }
}

/// Where the thread that is looked at stores its result.
fn place(session: &Session) -> Result<Span> {
    let mut variables = session.trace().catalog().modules.iter().flat_map(|module| &module.variables);
    let results =
        variables.find(|variable| variable.name == "results").ok_or("the trace lacks a variable")?;
    Ok(Span::new(results.span.start + 4 * u64::from(BLOCK.x * THREADS + THREAD.x), 4))
}

/// The thread's last steps store the right value in the right place, and the probes changed no result.
fn require_ending(capture: &Capture, place: Span) -> Result<()> {
    require(capture.outcome == Outcome::Identical, || format!("with probes: {:?}", capture.outcome))?;
    let thread = &capture.history.threads[THREAD.x as usize];
    let store = thread.accesses.iter().rfind(|it| (it.kind, it.space) == (AccessKind::Store, Space::Global));
    let found = store.and_then(|it| Some((it.span?, *it.value?.first_chunk()?)));
    let expected = (place, stored_by(BLOCK.x * THREADS + THREAD.x));
    require(thread.end == End::Exited && found == Some(expected), || {
        format!("the history ends as {:?} with the store {found:?}, not {expected:?}", thread.end)
    })
}

fn step(session: &mut Session) -> Result<String> {
    let capture = session.capture(0, BLOCK, THREAD)?;
    require_ending(&capture, place(session)?)?;
    for (number, thread) in (BLOCK.x * THREADS..).zip(&capture.history.threads) {
        let mut logged = thread.values.iter();
        let has_all = sequence(number).all(|value| logged.any(|&logged| logged == value));
        require(has_all, || format!("the history of thread {number} lacks values that it computed"))?;
    }
    let steps: usize = capture.history.threads.iter().map(|thread| thread.steps.len()).sum();
    Ok(format!("{steps} logged steps hold the right values, and the probes change no result"))
}

fn search(session: &mut Session) -> Result<String> {
    let found = session.accesses(0, Watched { span: place(session)?, reads: false, writes: true })?;
    let writers: Vec<_> = found.hits.iter().map(|hit| (hit.block, hit.thread)).collect();
    require(writers == [(BLOCK, THREAD)], || format!("a word with one writer has these: {writers:?}"))?;
    Ok("the one thread of the grid that wrote a word is found".into())
}

fn windows(session: &mut Session) -> Result<String> {
    session.set_window_steps(ROUNDS);
    let window = session.window(0, BLOCK, THREAD, Part::Last, None)?;
    require_ending(&window.capture, place(session)?)?;
    require(window.first_step > 0, || "the last window begins at the first step".into())?;
    Ok("the end of a long thread is reached".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_proof_that_passed_is_remembered() {
        let folder = tempfile::tempdir().unwrap();
        let note = folder.path().join("cache/rewarp/proved");
        assert_eq!(once(Some(&note), || Err("wrong")), Err("wrong"));
        assert_eq!(once(Some(&note), || Err("wrong again")), Err("wrong again"));
        assert_eq!(once::<()>(Some(&note), || Ok(())), Ok(()));
        assert_eq!(once(Some(&note), || Err("not run")), Ok(()));
    }
}
