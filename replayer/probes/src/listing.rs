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
        let failed = |error: std::io::Error| Error::Disassembly(error.to_string());
        let file = tempfile::NamedTempFile::new().map_err(failed)?;
        std::fs::write(&file, cubin).map_err(failed)?;
        let symbols = symbols.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
        let run = |flags: &[&str]| {
            let mut command = Command::new(&self.0);
            command.args(["--print-code", "--cuda-function-index", &symbols]).args(flags).arg(file.path());
            let output = command.output().map_err(failed)?;
            match output.status.success() {
                true => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
                false => Err(Error::Disassembly(String::from_utf8_lossy(&output.stderr).trim().to_owned())),
            }
        };
        // With life ranges, nvdisasm leaves out what it takes for unreachable, so the text has a run of its own.
        let (text, ranges) = std::thread::scope(|scope| {
            let text = scope.spawn(|| run(&[]));
            let ranges = run(&["--life-range-mode", "narrow"]);
            (text.join().expect("running a program does not panic"), ranges)
        });
        let (text, ranges) = (text?, ranges?);
        let ranges: HashMap<_, _> = sections(&ranges).collect();
        let listed = sections(&text).map(|(name, lines)| {
            let writes =
                ranges.get(name).map(|lines| writes_by_offset(lines)).filter(|writes| !writes.is_empty());
            let writes =
                writes.ok_or_else(|| Error::Disassembly(format!("it gave no register use for {name}")))?;
            Ok((name.to_owned(), instructions(lines, writes)))
        });
        listed.collect()
    }
}

fn sections(listing: &str) -> impl Iterator<Item = (&str, &str)> {
    listing.split("\t.section\t").skip(1).filter_map(|section| section.split_once(','))
}

/// The offset and text of the instruction on this line, if it has one.
fn instruction(line: &str) -> Option<(usize, &str)> {
    let (offset, text) = line.trim().strip_prefix("/*")?.split_once("*/")?;
    Some((usize::from_str_radix(offset, 16).ok()?, text))
}

fn instructions(section: &str, mut writes: HashMap<usize, Vec<Register>>) -> Vec<Listed> {
    let (mut found, mut labels) = (Vec::new(), HashMap::new());
    for line in section.lines() {
        labels.extend(line.strip_suffix(':').map(|label| (label, found.len() * crate::encode::LEN)));
        found.extend(instruction(line));
    }
    let listed = found.into_iter().map(|(offset, text)| {
        let text = tidy(text, &labels);
        let marked = writes.remove(&offset).unwrap_or_else(|| leading_registers(&text));
        Listed { offset, writes: corrected_writes(&text).unwrap_or(marked), text }
    });
    listed.collect()
}

/// For the few instructions that nvdisasm's columns get wrong.
fn corrected_writes(text: &str) -> Option<Vec<Register>> {
    let mut words = text.split(' ').filter(|word| !word.starts_with('@'));
    let predicate = match words.next()?.split('.').next()? {
        // Its predicate is a condition, but is marked as a result.
        "LDGSTS" => return Some(Vec::new()),
        // These write the predicates in a mask, and none is marked.
        "R2P" => Register::Predicate,
        "UR2UP" => Register::UniformPredicate,
        _ => return None,
    };
    let mask = words.next_back().and_then(|last| u32::from_str_radix(last.strip_prefix("0x")?, 16).ok());
    Some((0..7).filter(|bit| mask.is_none_or(|mask| mask >> bit & 1 == 1)).map(predicate).collect())
}

/// The destinations as most instructions spell them: any predicates, and then one register.
fn leading_registers(text: &str) -> Vec<Register> {
    let operands = text.split([' ', ',']).filter(|word| !word.is_empty() && !word.starts_with('@')).skip(1);
    let mut registers: Vec<_> = operands.map_while(Register::parse).collect();
    registers.truncate(registers.iter().take_while(|register| register.is_predicate()).count() + 1);
    registers.retain(|register| register.constant_value().is_none());
    registers
}

fn writes_by_offset(section: &str) -> HashMap<usize, Vec<Register>> {
    let (mut heading, mut columns, mut writes) =
        (Vec::new(), Vec::<(usize, Register)>::new(), HashMap::new());
    for (code, marks) in section.lines().filter_map(|line| line.split_once("// |")) {
        if let Some((offset, _)) = instruction(code) {
            let written = columns
                .iter()
                .filter(|(column, _)| matches!(marks.as_bytes().get(*column), Some(b'^' | b'x')));
            writes.insert(offset, written.map(|&(_, register)| register).collect());
        } else if columns.is_empty() && code.trim().is_empty() {
            heading.push(marks);
            if marks.contains('#') {
                columns = register_columns(&heading);
            }
        }
    }
    writes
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_to_predicates_writes_those_in_its_mask() {
        let writes = corrected_writes("@!P4 R2P PR, R39.B1, 0x5");
        assert_eq!(writes, Some(vec![Register::Predicate(0), Register::Predicate(2)]));
        assert_eq!(corrected_writes("R2P PR, R39").map(|all| all.len()), Some(7));
    }
}
