//! A kernel's code, checked, with what is known of it. All launches and blocks of the kernel share it.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::sync::Arc;

use rewarp_image::debug::{CodeContext, DebugInfo, Line, short_name};
use rewarp_trace::Variable;
use rewarp_trace::history::{Code, Form, Function, Instruction, Register};

use crate::error::{Error, Result};
use crate::expression::Constant;

pub(crate) struct Program {
    code: Arc<Code>,
    pub module_variables: Vec<Variable>,
    pub info: DebugInfo,
    /// Why `info` is empty although there is an image.
    pub info_error: Option<String>,
    /// Registers that share a name, as those of different PTX functions do, go by the first of them.
    pub register_numbers: HashMap<String, u32>,
    /// By register, the number that it goes by.
    pub register_aliases: Vec<u32>,
    /// By name, once it has been looked for in the sources: each with the number of its file.
    pub constants: RefCell<HashMap<String, Vec<(usize, Constant)>>>,
    toolkit_files: Vec<bool>,
    /// By instruction.
    places: Vec<OnceCell<Vec<CodeContext>>>,
    glue: Vec<OnceCell<bool>>,
    decoded: Vec<OnceCell<Box<rewarp_isa::Instruction>>>,
    /// By function.
    body_starts: Vec<OnceCell<u32>>,
    /// A template's symbol takes longer to demangle than a step takes.
    short_names: RefCell<HashMap<String, String>>,
}

impl Program {
    pub fn new(code: Arc<Code>, module_variables: Vec<Variable>) -> Result<Self> {
        for instruction in &code.instructions {
            if instruction.function as usize >= code.functions.len() {
                return Err(Error::DamagedHistory("an instruction is in no function"));
            }
            if instruction
                .writes
                .iter()
                .chain(&instruction.clobbers)
                .any(|&it| it as usize >= code.registers.len())
            {
                return Err(Error::DamagedHistory("a register is unknown"));
            }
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
            register_aliases: code
                .registers
                .iter()
                .map(|register| register_numbers[&register.name])
                .collect(),
            register_numbers,
            toolkit_files: info.files().iter().map(|file| file.is_toolkit()).collect(),
            places: vec![OnceCell::new(); code.instructions.len()],
            glue: vec![OnceCell::new(); code.instructions.len()],
            decoded: vec![OnceCell::new(); code.instructions.len()],
            body_starts: vec![OnceCell::new(); code.functions.len()],
            short_names: RefCell::default(),
            constants: RefCell::default(),
            code,
            module_variables,
            info,
            info_error,
        })
    }

    pub fn code(&self) -> &Code {
        &self.code
    }

    pub fn instructions(&self) -> std::ops::Range<u32> {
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

    pub fn short_name(&self, symbol: &str) -> String {
        if let Some(known) = self.short_names.borrow().get(symbol) {
            return known.clone();
        }
        self.short_names.borrow_mut().entry(symbol.to_owned()).or_insert(short_name(symbol)).clone()
    }

    pub fn instruction(&self, index: u32) -> &Instruction {
        &self.code().instructions[index as usize]
    }

    pub fn function(&self, instruction: u32) -> &Function {
        &self.code().functions[self.instruction(instruction).function as usize]
    }

    /// The real function, then the calls inlined in it. An index into these is a *level*.
    pub fn places(&self, instruction: u32) -> &[CodeContext] {
        self.places[instruction as usize].get_or_init(|| {
            self.info.places(&self.function(instruction).container, self.instruction(instruction).offset)
        })
    }

    pub fn decoded(&self, instruction: u32) -> &rewarp_isa::Instruction {
        let parse =
            || rewarp_isa::Instruction::parse(self.code.form, &self.instruction(instruction).text).into();
        self.decoded[instruction as usize].get_or_init(parse)
    }

    /// The symbol of the function at this level.
    pub fn symbol(&self, instruction: u32, level: usize) -> &str {
        let inlined = self.places(instruction)[level].inlined.as_ref();
        inlined.map_or(&self.function(instruction).name, |call| &call.function)
    }

    /// Whether the instruction belongs to no statement, and must not be taken for the line that it has. The
    /// wait for the warp that ptxas adds where branches meet is one such.
    pub fn is_glue(&self, instruction: u32) -> bool {
        let offset = &self.instruction(instruction).offset;
        *self.glue[instruction as usize].get_or_init(|| {
            self.decoded(instruction).is_reconvergence()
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
