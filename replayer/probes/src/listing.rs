//! Asks nvdisasm what each instruction is and which registers it writes. Its life-range columns know
//! every instruction's operand widths, so nothing here does.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Error;
use crate::register::Register;

pub struct Disassembler(PathBuf);

#[derive(Debug, Default)]
pub(crate) struct Listed {
    pub offset: usize,
    /// With offsets in place of labels.
    pub text: String,
    pub writes: Vec<Register>,
}

impl Disassembler {
    /// The program that `REWARP_NVDISASM` names; or else the one on `PATH`, or in the CUDA toolkit.
    pub fn find() -> Result<Self, Error> {
        let found = match std::env::var_os("REWARP_NVDISASM") {
            Some(named) => which::which(named).ok(),
            None => which::which("nvdisasm").ok().or_else(|| {
                let homes =
                    ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
                homes
                    .chain(["/usr/local/cuda".into()])
                    .map(|home| home.join("bin/nvdisasm"))
                    .find(|path| path.is_file())
            }),
        };
        found.map(Disassembler).ok_or(Error::NoDisassembler)
    }

    pub fn at(path: &Path) -> Self {
        Disassembler(path.to_owned())
    }

    /// The instructions of the sections that hold these symbols, by section name.
    pub(crate) fn list(
        &self,
        cubin: &[u8],
        symbols: &[usize],
    ) -> Result<HashMap<String, Vec<Listed>>, Error> {
        let run = || {
            let file = tempfile::NamedTempFile::new()?;
            std::fs::write(&file, cubin)?;
            let symbols: Vec<_> = symbols.iter().map(usize::to_string).collect();
            let flags =
                ["--print-code", "--life-range-mode", "narrow", "--cuda-function-index", &symbols.join(",")];
            Command::new(&self.0).args(flags).arg(file.path()).output()
        };
        let output = run().map_err(|error| Error::Disassembly(error.to_string()))?;
        if !output.status.success() {
            return Err(Error::Disassembly(String::from_utf8_lossy(&output.stderr).trim().to_owned()));
        }
        let listing = String::from_utf8_lossy(&output.stdout);
        listing.split("\t.section\t").skip(1).map(section).collect()
    }
}

fn section(listing: &str) -> Result<(String, Vec<Listed>), Error> {
    let name = listing.split(',').next().unwrap_or_default();
    let (mut heading, mut columns) = (Vec::new(), Vec::new());
    let (mut instructions, mut labels) = (Vec::new(), HashMap::new());
    for line in listing.lines() {
        let (code, marks) = line.split_once("// |").unwrap_or((line, ""));
        let code = code.trim();
        if code.is_empty() && columns.is_empty() && !marks.is_empty() {
            heading.push(marks);
            if marks.contains('#') {
                columns = register_columns(&heading);
            }
        } else if let Some(label) = code.strip_suffix(':').filter(|label| label.starts_with(".L")) {
            labels.insert(label, instructions.len() * crate::encode::LEN);
        } else if let Some((offset, text)) = code.strip_prefix("/*").and_then(|rest| rest.split_once("*/")) {
            let is_written = |column: usize| matches!(marks.as_bytes().get(column), Some(b'^' | b'x'));
            instructions.push(Listed {
                offset: usize::from_str_radix(offset, 16).map_err(|_| Error::Disassembly(code.into()))?,
                text: text.to_owned(),
                writes: columns
                    .iter()
                    .filter(|(column, _)| is_written(*column))
                    .map(|(_, register)| *register)
                    .collect(),
            });
        }
    }
    if heading.is_empty() && !instructions.is_empty() {
        return Err(Error::Disassembly(format!("it gave no register use for {name}")));
    }
    for instruction in &mut instructions {
        instruction.text = tidy(&instruction.text, &labels);
    }
    Ok((name.to_owned(), instructions))
}

/// The heading names each file in its first row. Under that, each register's number is written downwards.
fn register_columns(heading: &[&str]) -> Vec<(usize, Register)> {
    let mut columns = Vec::new();
    let mut start = 0;
    for title in heading[0].split('|') {
        let prefix = match title.trim() {
            "GPR" => "R",
            "PRED" => "P",
            "UGPR" => "UR",
            "UPRED" => "UP",
            _ => "none",
        };
        for column in start..start + title.len() {
            let digits =
                heading.iter().filter_map(|row| row.get(column..=column)).filter(|c| c.parse::<u8>().is_ok());
            let name: String = [prefix].into_iter().chain(digits).collect();
            columns.extend(Register::parse(&name).map(|register| (column, register)));
        }
        start += title.len() + 1;
    }
    columns
}

fn tidy(text: &str, labels: &HashMap<&str, usize>) -> String {
    let text = text.split("(*").next().unwrap_or_default().trim().trim_end_matches(';');
    let mut tidy = text.replace(".reuse", "").replace("@srel", "");
    while let Some(start) = tidy.find(".L_") {
        let len = tidy[start + 1..]
            .find(|c: char| c != '_' && !c.is_ascii_alphanumeric())
            .unwrap_or(tidy.len() - start - 1);
        let label = start..start + 1 + len;
        let offset = labels.get(&tidy[label.clone()]).map_or("?".into(), |offset| format!("{offset:#x}"));
        tidy.replace_range(label, &offset);
    }
    if let Some((before, target)) = tidy.split_once("`(") {
        tidy = before.to_owned() + &target.replacen(')', "", 1);
    }
    tidy.split_whitespace().collect::<Vec<_>>().join(" ")
}
