//! Compares the registers that `rewarp-isa` says an instruction writes with those that nvdisasm's life ranges mark.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rewarp_isa::sass::{Flow, Instruction, Register};

#[derive(Debug, Default)]
pub struct Comparison {
    pub instructions: u64,
    /// Those for which nvdisasm gave life ranges.
    pub compared: u64,
    /// By mnemonic and what is wrong: how many, and the first.
    pub differences: BTreeMap<(String, &'static str), (u64, String)>,
}

impl Comparison {
    /// Adds the functions that have these symbols. nvdisasm gives no ranges for a list if it cannot for one of them.
    pub fn add(&mut self, cubin: &Path, symbols: &[usize]) -> io::Result<()> {
        let before = (self.instructions, self.compared);
        if symbols.is_empty() || list(cubin, symbols, true, |line| self.compare(line))? {
            return Ok(());
        }
        (self.instructions, self.compared) = before;
        match symbols.split_at(symbols.len() / 2) {
            ([], _) if list(cubin, symbols, false, |line| self.compare(line))? => Ok(()),
            ([], _) => Err(io::Error::other("nvdisasm cannot list a function")),
            (first, second) => self.add(cubin, first).and_then(|()| self.add(cubin, second)),
        }
    }

    fn compare(&mut self, Line { instruction, text, marked, .. }: Line) {
        let written: BTreeSet<_> = instruction.writes.iter().copied().collect();
        self.instructions += 1;
        self.compared += u64::from(marked.is_some());
        let has_no_address = instruction.engine().is_some() || instruction.sends_to_cluster();
        let what = match &marked {
            Some(marked) if !marked.is_subset(&written) => "a written register is missing",
            Some(marked) if *marked != written => "a register too many",
            _ if !has_no_address && instruction.accesses.iter().any(|it| it.address.is_none()) => {
                "its address is not read"
            }
            _ => return,
        };
        let example = || format!("{text}: {written:?}, marked {marked:?}");
        self.differences.entry((instruction.mnemonic().into(), what)).or_insert_with(|| (0, example())).0 +=
            1;
    }
}

pub struct Line {
    pub offset: u32,
    pub text: String,
    pub instruction: Instruction,
    /// The registers that it writes, where nvdisasm can tell.
    pub marked: Option<BTreeSet<Register>>,
}

impl Line {
    fn read(code: &str, marked: Option<BTreeSet<Register>>) -> Option<Line> {
        let (offset, text) = code.trim_start().strip_prefix("/*")?.split_once("*/")?;
        let text = text.split("(*").next()?.trim().trim_end_matches([';', ' ']).replace(".reuse", "");
        let instruction = Instruction::parse(&text);
        // nvdisasm marks what a callee may change, and misses the results of R2P.
        let leaves = matches!(instruction.flow, Flow::Call { .. } | Flow::Return { .. } | Flow::TableBranch);
        let mut marked = marked.filter(|_| !leaves && instruction.opcode() != "R2P");
        // It also takes the condition after a load's address for a result, even where that is negated.
        if let (Some(marked), Some(condition)) =
            (&mut marked, instruction.accesses.first().and_then(|it| it.condition))
        {
            marked.remove(&condition.register);
        }
        Some(Line { offset: u32::from_str_radix(offset, 16).ok()?, text, instruction, marked })
    }
}

/// Visits each instruction of the functions that have these symbols. False if nvdisasm fails.
pub fn list(
    cubin: &Path,
    symbols: &[usize],
    with_ranges: bool,
    mut visit: impl FnMut(Line),
) -> io::Result<bool> {
    let symbols = symbols.iter().map(usize::to_string).collect::<Vec<_>>().join(",");
    let mut nvdisasm = Command::new(rewarp_toolkit::tool("nvdisasm"));
    nvdisasm.args(["--print-code", "--cuda-function-index", &symbols]);
    nvdisasm.arg(if with_ranges { "--life-range-mode=narrow" } else { "--no-dataflow" }).arg(cubin);
    let mut nvdisasm = nvdisasm.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    let (mut heading, mut columns) = (Vec::new(), Vec::new());
    for line in nvdisasm.stdout.take().into_iter().flat_map(|out| BufReader::new(out).lines()) {
        let line = line?;
        let (code, marks) = line.split_once("// |").unwrap_or((&line, ""));
        let written = marks.match_indices(['^', 'x']).filter_map(|(at, _)| *columns.get(at)?);
        if let Some(line) = Line::read(code, (!marks.is_empty()).then(|| written.collect())) {
            visit(line);
        } else if marks.contains("GPR") {
            heading = vec![marks.to_owned()];
        } else if !heading.is_empty() && !marks.is_empty() {
            heading.push(marks.to_owned());
            if marks.contains('#') {
                columns = registers_under(&std::mem::take(&mut heading));
            }
        }
    }
    Ok(nvdisasm.wait()?.success())
}

/// By column. A heading names each register file in its first row; under that, each number is written downwards.
fn registers_under(heading: &[String]) -> Vec<Option<Register>> {
    let register = |column: usize| {
        let file = heading[0].split('|').nth(heading[0].get(..column)?.matches('|').count())?.trim();
        let digits = heading.iter().filter_map(|row| row.chars().nth(column)).filter(char::is_ascii_digit);
        let number: u8 = digits.collect::<String>().parse().ok()?;
        Register::parse(&format!("{}{number}", file.replace("GPR", "R").replace("PRED", "P")))
    };
    (0..heading[0].len()).map(register).collect()
}
