//! Has nvdisasm read a whole cubin, and checks the functions that it lists.

use std::fmt;
use std::process::Command;
use std::rc::Rc;

use rewarp_image::cubin::{Cubin, instructions};
use rewarp_isa::sass::LEN;
use rustc_hash::FxHashMap;

use crate::instruction::{Instruction, Schedule};
use crate::paths::{Function, Kind};

/// What nvdisasm 13 says of cubins as older toolkits wrote them.
const HARMLESS_WARNINGS: [&str; 3] =
    ["switching to Old format", "Dataflow analysis disabled", "must go via symbolic table base"];

#[derive(Debug)]
pub struct Report {
    pub function: String,
    pub instructions: usize,
    pub findings: Vec<Finding>,
}

/// A hazard between two instructions, each with its offset.
#[derive(Debug)]
pub struct Finding {
    pub kind: Kind,
    pub first: (usize, String),
    pub second: (usize, String),
    /// The first is in a stub. Otherwise it is in the kernel's own code, as ptxas scheduled it.
    pub is_in_stub: bool,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { kind, first, second, .. } = self;
        write!(f, "{kind:?}: {:#x} `{}`, then {:#x} `{}`", first.0, first.1, second.0, second.1)
    }
}

/// A report for each function of `probed`, or only for those with these symbols. nvdisasm reads all of the file's
/// other sections either way, and an error is its complaint. For code that is not probed, both cubins are the same.
pub fn inspect(original: &Cubin<'_>, probed: &[u8], only: Option<&[usize]>) -> Result<Vec<Report>, String> {
    let (listing, cubin) = (disassemble(probed, only)?, Cubin::parse(probed).map_err(|it| it.to_string())?);
    let indices: FxHashMap<_, _> =
        cubin.sections.iter().enumerate().map(|(index, it)| (it.name, index)).collect();
    // Most instructions of probes recur, so each is read only once.
    let (mut reports, mut known) = (Vec::new(), FxHashMap::default());
    for (name, lines) in listing.split("\t.section\t").skip(1).filter_map(|section| section.split_once(',')) {
        let (Some(function), Some(&index)) = (name.strip_prefix(".text."), indices.get(name)) else {
            continue;
        };
        let ops: Vec<_> = instructions(cubin.sections[index].data).collect();
        let texts =
            lines.lines().filter_map(|line| Some(line.trim_start().strip_prefix("/*")?.split_once("*/")?.1));
        let mut listed = Vec::with_capacity(ops.len());
        for (op, text) in ops.iter().zip(texts) {
            let entry = known.entry(op.0 & ((1 << Schedule::FIRST_BIT) - 1));
            listed.push(entry.or_insert_with(|| Rc::new(Instruction::of(&tidy(text), cubin.sm))).clone());
        }
        if listed.len() < ops.len() {
            return Err(format!("nvdisasm left out part of {function}"));
        }
        // A probed function begins with a table for each of its two copies.
        let stubs = 2 * original.sections[index].data.len() / LEN;
        let hazards = Function { sm: cubin.sm, ops: &ops, instructions: &listed, stubs }.hazards();
        let place = |index: usize| (index * LEN, listed[index].text.clone());
        let findings = hazards.into_iter().map(|it| Finding {
            kind: it.kind,
            first: place(it.first),
            second: place(it.second),
            is_in_stub: it.first >= stubs,
        });
        reports.push(Report {
            function: function.into(),
            instructions: ops.len(),
            findings: findings.collect(),
        });
    }
    match known.values().find(|it| it.text.contains("INVALID") || it.text.contains("???")) {
        Some(invalid) => Err(format!("nvdisasm does not know `{}`", invalid.text)),
        None => Ok(reports),
    }
}

fn disassemble(cubin: &[u8], only: Option<&[usize]>) -> Result<String, String> {
    let file = tempfile::NamedTempFile::new().map_err(|error| error.to_string())?;
    std::fs::write(&file, cubin).map_err(|error| error.to_string())?;
    let mut nvdisasm = Command::new(rewarp_toolkit::tool("nvdisasm"));
    if let Some(symbols) = only {
        nvdisasm
            .arg("--cuda-function-index")
            .arg(symbols.iter().map(usize::to_string).collect::<Vec<_>>().join(","));
    }
    let output =
        nvdisasm.arg("--no-dataflow").arg(file.path()).output().map_err(|error| error.to_string())?;
    let messages = String::from_utf8_lossy(&output.stderr);
    match messages.lines().find(|line| !HARMLESS_WARNINGS.iter().any(|warning| line.contains(warning))) {
        Some(complaint) => Err(complaint.into()),
        None if !output.status.success() => Err(format!("nvdisasm ended with {}", output.status)),
        None => String::from_utf8(output.stdout).map_err(|error| error.to_string()),
    }
}

/// With no symbol, label or remark.
fn tidy(text: &str) -> String {
    let end = ["`", "32@", "(*", ";"].iter().filter_map(|mark| text.find(mark)).min().unwrap_or(text.len());
    text[..end].replace(".reuse", "").split_whitespace().collect::<Vec<_>>().join(" ")
}
