//! A kernel's code, checked, with its debug information. All launches and blocks of the kernel share it.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ops::{Deref, Range};
use std::rc::Rc;

use rewarp_image::debug::{CodeContext, DebugInfo, Line};
use rewarp_isa::Barrier;
use rewarp_trace::KernelId;
use rewarp_trace::history::{Code, Form, Function, Instruction};

use crate::{Damaged, require};

const KEPT_PROGRAMS: usize = 16;

pub struct Program {
    code: Code,
    pub info: DebugInfo,
    /// Why `info` is empty although there is an image.
    pub info_error: Option<String>,
    /// Registers that share a name, as those of different PTX functions do, go by the first of them.
    pub register_numbers: HashMap<String, u32>,
    /// By register, the number that it goes by.
    pub register_aliases: Vec<u32>,
    toolkit_files: Vec<bool>,
    /// By instruction.
    places: Vec<OnceCell<Vec<CodeContext>>>,
    decoded: Vec<OnceCell<Box<rewarp_isa::Instruction>>>,
    barriers: Vec<OnceCell<Option<Box<Barrier>>>>,
}

impl Program {
    /// Debug information that cannot be read only costs the lines and variables.
    pub fn new(code: Code) -> Result<Self, Damaged> {
        for Instruction { function, writes, clobbers, .. } in &code.instructions {
            require((*function as usize) < code.functions.len(), "an instruction is in no function")?;
            let is_known = |&register: &u32| (register as usize) < code.registers.len();
            require(writes.iter().chain(clobbers).all(is_known), "a register is unknown")?;
        }
        let info = match code.form {
            _ if code.image.is_empty() => Ok(DebugInfo::default()),
            Form::Sass { .. } => DebugInfo::of_cubin(&code.image),
            Form::Ptx => DebugInfo::of_ptx(&String::from_utf8_lossy(&code.image)),
        };
        let info_error = info.as_ref().err().map(ToString::to_string);
        let info = info.unwrap_or_default();
        let numbered = code.registers.iter().enumerate().rev();
        let register_numbers: HashMap<_, _> =
            numbered.map(|(number, register)| (register.name.clone(), number as u32)).collect();
        Ok(Program {
            register_aliases: code.registers.iter().map(|it| register_numbers[&it.name]).collect(),
            register_numbers,
            toolkit_files: info.files().iter().map(|file| file.is_toolkit()).collect(),
            places: vec![OnceCell::new(); code.instructions.len()],
            decoded: vec![OnceCell::new(); code.instructions.len()],
            barriers: vec![OnceCell::new(); code.instructions.len()],
            code,
            info,
            info_error,
        })
    }

    pub fn code(&self) -> &Code {
        &self.code
    }

    pub fn instructions(&self) -> Range<u32> {
        0..self.code.instructions.len() as u32
    }

    /// The instruction of the same function as `member` that is at this offset.
    pub fn at_offset(&self, member: u32, offset: u32) -> Option<u32> {
        let all = &self.code.instructions;
        let (function, (before, after)) = (all[member as usize].function, all.split_at(member as usize));
        let start = before.partition_point(|it| it.function != function);
        let end = before.len() + after.partition_point(|it| it.function == function);
        let index = all[start..end].binary_search_by_key(&offset, |it| it.offset).ok()?;
        Some((start + index) as u32)
    }

    pub fn instruction(&self, index: u32) -> &Instruction {
        &self.code().instructions[index as usize]
    }

    pub fn function(&self, instruction: u32) -> &Function {
        &self.code().functions[self.instruction(instruction).function as usize]
    }

    pub fn decoded(&self, instruction: u32) -> &rewarp_isa::Instruction {
        let parse = || rewarp_isa::Instruction::parse(self.code.form, &self.instruction(instruction).text);
        self.decoded[instruction as usize].get_or_init(|| Box::new(parse()))
    }

    pub(crate) fn barrier(&self, instruction: u32) -> Option<&Barrier> {
        let barrier = || self.decoded(instruction).barrier().map(Box::new);
        self.barriers[instruction as usize].get_or_init(barrier).as_deref()
    }

    /// The real function, then the calls inlined in it. An index into these is a *level*.
    pub fn places(&self, instruction: u32) -> &[CodeContext] {
        self.places[instruction as usize].get_or_init(|| {
            self.info.places(&self.function(instruction).container, self.instruction(instruction).offset)
        })
    }

    /// The lines of those, innermost first.
    pub fn lines(&self, instruction: u32) -> impl Iterator<Item = Line> + Clone {
        self.places(instruction).iter().rev().filter_map(|place| place.line)
    }

    pub(crate) fn stack_pointer(&self) -> Option<u32> {
        self.register_numbers.get("R1").copied().filter(|_| self.code.form != Form::Ptx)
    }

    pub fn is_stack_pointer(&self, register: u32) -> bool {
        self.stack_pointer() == Some(register)
    }

    /// Whether the line is in the program's own source.
    pub fn is_own(&self, line: Option<Line>) -> bool {
        line.is_some_and(|line| !self.toolkit_files[line.file])
    }
}

/// The programs that were used last, oldest first. `P` is a [`Program`] with what an analysis adds to it.
pub struct Programs<P>(Vec<(KernelId, Rc<P>)>);

impl<P> Default for Programs<P> {
    fn default() -> Self {
        Programs(Vec::new())
    }
}

impl<P: Deref<Target = Program>> Programs<P> {
    /// A trace's saved histories may be of other code than this device runs, so the kernel alone is no key.
    pub fn get_or_make<E>(
        &mut self,
        kernel: KernelId,
        code: &Code,
        make: impl FnOnce() -> Result<P, E>,
    ) -> Result<Rc<P>, E> {
        let program = match self.0.iter().position(|(it, program)| *it == kernel && program.code() == code) {
            Some(index) => self.0.remove(index).1,
            None => Rc::new(make()?),
        };
        self.0.drain(..self.0.len().saturating_sub(KEPT_PROGRAMS - 1));
        self.0.push((kernel, program.clone()));
        Ok(program)
    }
}
