//! What `doctor` found, as JSON that can be attached to a bug. It has nothing of the environment, nor a program's
//! arguments or output.

use std::process::Command;

use rewarp_probes::Disassembler;
use serde_json::{Value, json};

use super::{Examination, Finding};

pub fn of(examination: &Examination) -> Value {
    let checks = examination.findings.iter().map(|Finding { name, result, took }| {
        let (Ok(detail) | Err(detail)) = result;
        json!({ "name": name, "ok": result.is_ok(), "detail": detail, "seconds": took.as_secs_f64() })
    });
    let nvdisasm = Disassembler::find().ok().map(|found| found.program().to_string_lossy().into_owned());
    let gpus = ["--query-gpu=name,compute_cap,driver_version,compute_mode,mig.mode.current", "--format=csv"];
    json!({
        "ok": examination.first_failure().is_none(),
        "checks": checks.collect::<Vec<_>>(),
        "nvdisasm": nvdisasm,
        "nvdisasm_version": nvdisasm.as_ref().and_then(|it| output_of(it, &["--version"])),
        "rewarp": env!("CARGO_PKG_VERSION"),
        "system": output_of("uname", &["-srm"]),
        "libc": output_of("getconf", &["GNU_LIBC_VERSION"]),
        "gpus": output_of("nvidia-smi", &gpus),
    })
}

/// `None` if the tool is missing or fails.
fn output_of(tool: &str, arguments: &[&str]) -> Option<String> {
    let output = Command::new(tool).args(arguments).output().ok().filter(|it| it.status.success())?;
    Some(String::from_utf8_lossy(&output.stdout).trim().into())
}
