//! `rewarp doctor`: records, replays and probes small kernels whose every value is known. The program that it records
//! is rewarp itself, and the driver compiles the kernels, so it needs no nvcc.

mod fault;
mod features;
mod first_use;
mod program;
mod report;
mod sample;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output, Stdio};
use std::time::{Duration, Instant};

use rewarp_driver::Driver;
use rewarp_replayer::{Options, Session};
use rewarp_trace::{DeviceInfo, Scratch, Trace};

use crate::choices::Device;
use crate::output::destination::{Destination, Kind};
use crate::output::text::{Results, count, plain, tell};
use crate::{Result, status};

pub use first_use::prove;

const DEFAULT_REPORT: &str = "rewarp-doctor.json";
/// For the recording of a sample.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// What to check
    #[arg(long, default_value = "gpu")]
    device: Device,
    /// Print the report instead of writing it
    #[arg(long)]
    json: bool,
    /// The report to write, for attaching to a bug [default: rewarp-doctor.json]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Kill the program after this long
    #[arg(long, value_name = "TIME", value_parser = crate::quantities::time, default_value = "60s")]
    timeout: Duration,
    /// Be the recorded program, on a GPU of this architecture if there is one
    #[arg(long, hide = true, value_name = "SM")]
    sample: Option<u32>,
    /// Be the sample that faults
    #[arg(long, hide = true, requires = "sample")]
    faulting: bool,
    /// Also run this program under the recorder, and step its first launch
    #[arg(trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// One thing that was tried: what it showed, or why it failed.
struct Finding {
    name: &'static str,
    result: std::result::Result<String, String>,
    took: Duration,
}

struct Examination {
    device: Device,
    folder: Scratch,
    findings: Vec<Finding>,
    /// Once a sample has been recorded on it.
    about: Option<DeviceInfo>,
}

pub fn run(Arguments { device, json, output, timeout, sample, faulting, command }: Arguments) -> Result {
    if let Some(sm) = sample {
        return run_sample(sm, faulting).map(|()| ExitCode::SUCCESS);
    }
    let destination = |path: &Path| Destination::new(path, Kind::Checks, Path::new(""));
    let chosen = output.as_deref().map(destination).transpose()?;
    let mut examination = Examination::of_samples(device, 0)?;
    if let Some(about) =
        examination.about.as_ref().filter(|it| !it.emulated && examination.first_failure().is_none())
    {
        first_use::note_pass(about.sm, about.driver_version);
    }
    if examination.about.is_some() && !command.is_empty() {
        examination.try_program(&command, timeout);
    }
    let (report, mut out) = (report::of(&examination), Results);
    if json {
        writeln!(out, "{report:#}")?;
    } else if let Some(path) = report["nvdisasm"].as_str() {
        tell(&format!("nvdisasm is {path}"));
    }
    for Finding { name, result, took } in examination.findings.iter().filter(|_| !json) {
        let (verdict, Ok(detail) | Err(detail)) = (if result.is_ok() { "ok" } else { "FAILED" }, result);
        writeln!(out, "{verdict:6} {name:7} {} ({:.1} s)", plain(detail), took.as_secs_f64())?;
    }
    let path = output.unwrap_or(DEFAULT_REPORT.into());
    let write = |file: Destination| {
        file.create()?
            .get_mut()
            .write_all(format!("{report:#}\n").as_bytes())
            .map_err(|it| file.failed(it))?;
        file.finish().map(|()| tell(&format!("wrote {}, which can be attached to a bug", path.display())))
    };
    match chosen {
        Some(file) => write(file)?,
        None if json => {}
        // The checks are what was asked for, so their status stands in a folder that cannot be written to.
        None => destination(&path)
            .and_then(write)
            .unwrap_or_else(|error| tell(&format!("{error}; choose a place with -o"))),
    }
    Ok(status(examination.first_failure().is_some()))
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(otherwise().into()) }
}

fn run_sample(sm: u32, faulting: bool) -> Result<()> {
    let driver = &Driver::load()?;
    driver.init()?;
    // A GPU in exclusive-process mode may be somebody else's.
    let mut ordinals: Vec<_> = (0..driver.device_count()?).collect();
    ordinals.sort_by_key(|&it| driver.architecture(it) != Ok(sm));
    let free = ordinals.into_iter().find(|&it| driver.enter_primary_context(it).is_ok());
    let ordinal = free.map_or_else(|| driver.enter_primary_context(0).map(|()| 0), Ok)?;
    if faulting {
        return fault::launch(driver);
    }
    sample::launch(driver)?;
    features::of_architecture(driver.architecture(ordinal)?).try_for_each(|feature| feature.launch(driver))
}

/// What rewarp said in a run, on one line.
fn messages(output: &Output) -> String {
    let text = String::from_utf8_lossy(&output.stderr);
    text.lines().filter_map(|line| line.strip_prefix("rewarp: ")).collect::<Vec<_>>().join("; ")
}

impl Examination {
    /// On a GPU of architecture `sm`, if there is one. A check is left out if one that it builds on has failed.
    fn of_samples(device: Device, sm: u32) -> Result<Self> {
        let mut this = Examination { device, folder: Scratch::new()?, findings: Vec::new(), about: None };
        let trace = &this.folder.path().join("sample.rwp");
        if !this.check("record", |this| this.record_samples(sm, trace)) {
            return Ok(this);
        }
        let session = &mut this.open(trace)?;
        if !(this.check("replay", |_| sample::replay(session))
            && this.check("step", |_| sample::step(session)))
        {
            return Ok(this);
        }
        this.check("search", |_| sample::search(session));
        this.check("windows", |_| sample::windows(session));
        for (launch, feature) in
            (1..).zip(features::of_architecture(this.about.as_ref().map_or(0, |it| it.sm)))
        {
            this.check(feature.name, |_| feature.check(session, launch));
        }
        this.check("fault", |this| {
            let trace = &this.folder.path().join("fault.rwp");
            this.record_sample(sm, &["--faulting"], trace)?;
            fault::check(&mut this.open(trace)?)
        });
        Ok(this)
    }

    fn try_program(&mut self, command: &[OsString], timeout: Duration) {
        let (folder, mut chosen) = (self.folder.path().join("program"), PathBuf::new());
        let is_recorded = self.check("runtime", |this| {
            std::fs::create_dir(&folder)?;
            // Its exit status is its own business.
            let output = this.record(command, timeout, &folder.join("run.rwp"))?;
            let traces = folder.read_dir()?.filter_map(|entry| Trace::open(&entry.ok()?.path()).ok());
            let trace =
                traces.max_by_key(|it| (!it.catalog().unsupported.is_empty(), it.catalog().end.launch));
            let trace = trace.ok_or_else(|| messages(&output))?;
            chosen = trace.path().into();
            program::recorded(&trace).map_err(|error| format!("{error} ({})", messages(&output)).into())
        });
        if is_recorded {
            self.check("program", |this| program::stepped(&mut this.open(&chosen)?));
        }
    }

    /// Gives whether it passed.
    fn check(&mut self, name: &'static str, work: impl FnOnce(&mut Self) -> Result<String>) -> bool {
        let began = Instant::now();
        let result = work(self).map_err(|error| error.to_string());
        let has_passed = result.is_ok();
        self.findings.push(Finding { name, result, took: began.elapsed() });
        has_passed
    }

    fn first_failure(&self) -> Option<String> {
        self.findings.iter().find_map(|it| Some(format!("{}: {}", it.name, it.result.as_ref().err()?)))
    }

    fn open(&self, trace: &Path) -> Result<Session> {
        Ok(Session::open(trace, Options { device: Some(self.device.kind()), ..Options::default() })?)
    }

    fn record(&self, command: &[OsString], timeout: Duration, trace: &Path) -> Result<Output> {
        // In exclusive-process mode, a worker would keep the program off the GPU.
        rewarp_replayer::end_workers();
        let mut rewarp = Command::new(rewarp_replayer::program()?);
        rewarp.args(["record", "--device", if self.device == Device::Gpu { "gpu" } else { "cpu" }]);
        rewarp
            .args(["--timeout", &timeout.as_secs_f64().to_string(), "-o"])
            .arg(trace)
            .arg("--")
            .args(command);
        Ok(rewarp.stdin(Stdio::null()).stdout(Stdio::null()).output()?)
    }

    fn record_sample(&self, sm: u32, options: &[&str], trace: &Path) -> Result<()> {
        let mut command = vec![rewarp_replayer::program()?.into_os_string()];
        command.extend(["doctor", "--sample", &sm.to_string()].iter().chain(options).map(OsString::from));
        let output = self.record(&command, PATIENCE, trace)?;
        require(output.status.success(), || format!("{} ({})", messages(&output), output.status))
    }

    fn record_samples(&mut self, sm: u32, trace: &Path) -> Result<String> {
        self.record_sample(sm, &[], trace)?;
        let trace = Trace::open(trace)?;
        let (catalog, launches) = (trace.catalog(), trace.catalog().end.launch);
        let about = catalog.device.as_ref().filter(|about| {
            launches == 1 + features::of_architecture(about.sm).count() as u64
                && catalog.unsupported.is_empty()
        });
        let about =
            self.about.insert(about.ok_or("the trace does not have the launches that were made")?.clone());
        let (major, minor) = (about.driver_version / 1000, about.driver_version % 1000 / 10);
        let launches = count(launches, "launch");
        Ok(format!("{launches} on {}, sm_{}, with a driver for CUDA {major}.{minor}", about.name, about.sm))
    }
}
