//! One block's history, checked, with what is known of its code.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::Arc;

use rewarp_image::debug::{DebugInfo, Line, Place};
use rewarp_trace::history::{Capture, Code, Form, Function, Instruction, Register};
use rewarp_trace::{Launch, Variable};

use crate::error::{Error, Result};

use crate::timeline::{Indices, Timeline};

pub(crate) struct Block {
    pub capture: Arc<Capture>,
    pub launch: Launch,
    pub module_variables: Vec<Variable>,
    pub info: DebugInfo,
    /// Why `info` is empty although there is an image.
    pub info_error: Option<String>,
    /// Registers that share a name, as those of different PTX functions do, go by the first of them.
    pub register_numbers: HashMap<String, u32>,
    toolkit_files: Vec<bool>,
    /// By instruction.
    places: Vec<OnceCell<Vec<Place>>>,
    glue: Vec<OnceCell<bool>>,
    /// By function.
    body_starts: Vec<OnceCell<u32>>,
    /// By thread.
    indices: Vec<Indices>,
}

impl Block {
    pub fn new(capture: Arc<Capture>, launch: Launch, module_variables: Vec<Variable>) -> Result<Self> {
        check(&capture, &launch).map_err(Error::DamagedHistory)?;
        let code = &capture.history.code;
        let info = match code.form {
            _ if code.image.is_empty() => Ok(DebugInfo::default()),
            Form::Machine { .. } => DebugInfo::of_cubin(&code.image),
            Form::Ptx => DebugInfo::of_ptx(&String::from_utf8_lossy(&code.image)),
        };
        let info_error = info.as_ref().err().map(ToString::to_string);
        let info = info.unwrap_or_default();
        let numbered = code.registers.iter().enumerate().rev();
        Ok(Block {
            register_numbers: numbered
                .map(|(number, register)| (register.name.clone(), number as u32))
                .collect(),
            toolkit_files: info.files().iter().map(|file| file.is_toolkit()).collect(),
            places: vec![OnceCell::new(); code.instructions.len()],
            glue: vec![OnceCell::new(); code.instructions.len()],
            body_starts: vec![OnceCell::new(); code.functions.len()],
            indices: capture.history.threads.iter().map(|_| Indices::default()).collect(),
            capture,
            launch,
            module_variables,
            info,
            info_error,
        })
    }

    pub fn code(&self) -> &Code {
        &self.capture.history.code
    }

    pub fn thread(&self, rank: usize) -> Timeline<'_> {
        Timeline {
            block: self,
            rank,
            thread: &self.capture.history.threads[rank],
            indices: &self.indices[rank],
        }
    }

    pub fn threads(&self) -> impl Iterator<Item = Timeline<'_>> {
        (0..self.indices.len()).map(|rank| self.thread(rank))
    }

    pub fn instruction(&self, index: u32) -> &Instruction {
        &self.code().instructions[index as usize]
    }

    pub fn function(&self, instruction: u32) -> &Function {
        &self.code().functions[self.instruction(instruction).function as usize]
    }

    /// The real function, then the calls inlined in it. An index into these is a *level*.
    pub fn places(&self, instruction: u32) -> &[Place] {
        self.places[instruction as usize].get_or_init(|| {
            self.info.places(&self.function(instruction).container, self.instruction(instruction).offset)
        })
    }

    /// The symbol of the function at this level.
    pub fn symbol(&self, instruction: u32, level: usize) -> &str {
        let inlined = self.places(instruction)[level].inlined.as_ref();
        inlined.map_or(&self.function(instruction).name, |call| &call.function)
    }

    /// Whether the instruction belongs to no statement, and must not be taken for the line that it has. The
    /// wait for the warp that ptxas adds where branches meet is one such.
    pub fn is_glue(&self, instruction: u32) -> bool {
        let Instruction { text, offset, .. } = self.instruction(instruction);
        *self.glue[instruction as usize].get_or_init(|| {
            text.starts_with("BSYNC")
                || self.info.is_line_inherited(&self.function(instruction).container, *offset)
        })
    }

    pub fn is_before_body(&self, instruction: u32) -> bool {
        let (function, Instruction { function: number, offset, .. }) =
            (self.function(instruction), self.instruction(instruction));
        let start =
            self.body_starts[*number as usize].get_or_init(|| self.info.body_start(&function.container));
        offset < start
    }

    /// `r4` finds `R4`, and `rd1` finds `%rd1`.
    pub fn find_register(&self, name: &str) -> Result<&Register> {
        let spellings = [name.to_owned(), name.to_uppercase(), format!("%{name}")];
        let number = spellings.iter().find_map(|spelling| self.register_numbers.get(spelling));
        Ok(&self.code().registers[*number.ok_or_else(|| Error::NoSuchRegister(name.to_owned()))? as usize])
    }

    /// Whether the line is in the program's own source.
    pub fn is_own(&self, line: Option<Line>) -> bool {
        line.is_some_and(|line| !self.toolkit_files[line.file])
    }
}

/// All that the rest of this crate relies on to index without checking.
fn check(capture: &Capture, launch: &Launch) -> Result<(), &'static str> {
    let (code, threads) = (&capture.history.code, &capture.history.threads);
    let require = |holds: bool, complaint| holds.then_some(()).ok_or(complaint);
    require(threads.len() as u64 == launch.block.volume(), "it has the wrong number of threads")?;
    for instruction in &code.instructions {
        require((instruction.function as usize) < code.functions.len(), "an instruction is in no function")?;
        let mut registers = instruction.writes.iter().chain(&instruction.clobbers);
        require(registers.all(|&number| (number as usize) < code.registers.len()), "a register is unknown")?;
    }
    for thread in threads {
        let known = thread.steps.iter().all(|&index| (index as usize) < code.instructions.len());
        require(known, "a step is at no instruction")?;
        let sorted = thread.call_depth.is_sorted_by_key(|change| change.step)
            && thread.active_lanes.is_sorted_by_key(|change| change.step)
            && thread.accesses.is_sorted_by_key(|access| access.step);
        let inside = thread.accesses.last().is_none_or(|access| (access.step as usize) < thread.steps.len());
        require(sorted && inside, "a thread's records are out of order")?;
    }
    Ok(())
}
