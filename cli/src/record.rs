//! `rewarp record`

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use rewarp_driver::Status;
use rewarp_recorder::Staging;
use rewarp_replayer::{describe_code, recorded_fault};
use rewarp_trace::Trace;

use crate::session::Device;
use crate::text::{count, size, tell};
use crate::{Result, standin};

const SHIM: &[u8] = include_bytes!(env!("REWARP_SHIM"));

pub fn run(output: Option<PathBuf>, device: Option<Device>, command: &[OsString]) -> Result {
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
    let outcome = rewarp_recorder::record(program, &shim, &output, tell)?;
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
    if !catalog.unsupported.is_empty() {
        let calls: Vec<_> = catalog.unsupported.keys().map(String::as_str).collect();
        tell(&format!(
            "the trace lacks the effect of: {}; replay may diverge from there on",
            calls.join(", ")
        ));
    }
    if let Some((code, _)) = recorded_fault(catalog) {
        tell(&format!("a kernel failed with {}; `rewarp debug {path}` opens at it", describe_code(code)));
    }
}
