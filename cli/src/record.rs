//! `rewarp record`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use rewarp_driver::Status;
use rewarp_recorder::{Budget, KeepLast, Options, Staging};
use rewarp_replayer::{describe_code, recorded_fault};
use rewarp_trace::Trace;

use crate::session::Device;
use crate::text::{count, size, tell};
use crate::{Result, info, quantities, standin};

const SHIM: &[u8] = include_bytes!(env!("REWARP_SHIM"));

#[derive(clap::Args)]
pub struct Arguments {
    /// The trace to write [default: the program's name, with .rwp]
    #[arg(short, long, value_name = "TRACE")]
    output: Option<PathBuf>,
    /// Where kernels run [default: the GPU if there is one]
    #[arg(long)]
    device: Option<Device>,
    /// Wait for each launch and store what it changed, so that every state is recorded
    #[arg(long)]
    exact: bool,
    /// Keep only the end of the run: a size such as 8G, or a time such as 10min
    #[arg(long, value_name = "SIZE|TIME", value_parser = quantities::keep_last)]
    keep_last: Option<KeepLast>,
    /// Thin out old checkpoints to keep a trace under this size [default: 32G, or half of the free disk]
    #[arg(long, value_name = "SIZE", value_parser = quantities::size)]
    max_size: Option<u64>,
    /// The share of the program's time that hashes and checkpoints may take [default: 2]
    #[arg(long, value_name = "PERCENT", value_parser = quantities::percent)]
    time_budget: Option<f64>,
    /// What checkpoints may save each second, before compression [default: 512M]
    #[arg(long, value_name = "SIZE", value_parser = quantities::rate)]
    disk_rate: Option<u64>,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result {
    let Arguments { output, device, exact, keep_last, max_size, time_budget, disk_rate, command } = arguments;
    let budget = Budget {
        time_share: time_budget.unwrap_or(Budget::default().time_share),
        bytes_per_second: disk_rate.unwrap_or(Budget::default().bytes_per_second),
        exact,
    };
    let name = Path::new(&command[0]).file_name().unwrap_or("trace".as_ref());
    let output = output.unwrap_or_else(|| Path::new(name).with_added_extension("rwp"));
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]);
    let staging = Staging::new()?;
    let is_emulated = standin::is_wanted(device)?;
    if is_emulated {
        standin::install(&staging, &mut program)?;
    }

    let shim = staging.unpack("librewarp-shim.so", SHIM)?;
    let outcome =
        rewarp_recorder::record_with(program, &shim, &output, Options { budget, max_size, keep_last }, tell)?;
    drop(staging);
    if outcome.traces.is_empty() && is_emulated {
        tell(&format!("{} ran nothing on the emulator, so there is no trace", command[0].display()));
    } else if outcome.traces.is_empty() {
        tell(&format!(
            "{} never used the GPU, so there is no trace; if it should have, check that it is linked dynamically \
             against glibc, and does not clear LD_PRELOAD for the process that uses CUDA",
            command[0].display()
        ));
    }
    for path in &outcome.traces {
        match Trace::open(path) {
            Ok(trace) => summarize(&trace),
            Err(error) => tell(&error.to_string()),
        }
    }
    Ok(rewarp_recorder::exit_like(outcome.status))
}

fn summarize(trace: &Trace) {
    let (catalog, path) = (trace.catalog(), trace.path().display());
    if let Some((_, code)) = catalog.errors.keys().find(|(call, _)| call == "cuInit") {
        let advice = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or pass --device cpu to use the emulator";
        return tell(&format!("the program could not start the NVIDIA driver: {}; {advice}", Status(*code)));
    }
    tell(&format!(
        "recorded {} in {path} ({})",
        count(catalog.end.launch, "launch"),
        size(trace.intact_bytes().len() as u64)
    ));
    if trace.start().launch > 0 {
        tell(&format!("it keeps those from launch {} on", trace.start().launch));
    }
    let gaps = info::gaps(catalog);
    if !gaps.is_empty() {
        tell(&format!(
            "the trace lacks the effect of: {}; replay may diverge from there on",
            gaps.join(", ")
        ));
    }
    if let Some((code, _)) = recorded_fault(catalog) {
        tell(&format!("a kernel failed with {}; `rewarp debug {path}` opens at it", describe_code(code)));
    }
}
