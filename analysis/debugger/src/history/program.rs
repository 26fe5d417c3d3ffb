//! What the debugger has worked out about a kernel's code. All launches and blocks of the kernel share it.

use std::cell::{OnceCell, RefCell};
use std::collections::HashMap;
use std::ops::Deref;
use std::rc::Rc;

use rewarp_image::debug::short_name;
use rewarp_trace::Variable;
use rewarp_trace::history::{Code, Instruction, Register};

use crate::error::{Error, Result};
use crate::source_constants::Constant;

pub(crate) struct Program {
    pub checked: Rc<rewarp_history::Program>,
    pub module_variables: Vec<Variable>,
    /// By name, once it has been looked for in the sources: each with the number of its file.
    pub constants: RefCell<HashMap<String, Vec<(usize, Constant)>>>,
    /// By instruction.
    glue: Vec<OnceCell<bool>>,
    /// By function.
    body_starts: Vec<OnceCell<u32>>,
    /// A template's symbol takes longer to demangle than a step takes.
    short_names: RefCell<HashMap<String, String>>,
}

impl Deref for Program {
    type Target = rewarp_history::Program;

    fn deref(&self) -> &Self::Target {
        &self.checked
    }
}

impl Program {
    pub fn new(code: &Code, module_variables: Vec<Variable>) -> Result<Self> {
        Ok(Program {
            checked: Rc::new(rewarp_history::Program::new(code.clone())?),
            glue: vec![OnceCell::new(); code.instructions.len()],
            body_starts: vec![OnceCell::new(); code.functions.len()],
            short_names: RefCell::default(),
            constants: RefCell::default(),
            module_variables,
        })
    }

    pub fn short_name(&self, symbol: &str) -> String {
        if let Some(known) = self.short_names.borrow().get(symbol) {
            return known.clone();
        }
        self.short_names.borrow_mut().entry(symbol.to_owned()).or_insert(short_name(symbol)).clone()
    }

    /// The instruction that is listed just before this one, if it is of the same function.
    pub fn previous(&self, index: u32) -> Option<u32> {
        index.checked_sub(1).filter(|&it| self.instruction(it).function == self.instruction(index).function)
    }

    /// Every instruction with each of its levels.
    pub fn levels(&self) -> impl Iterator<Item = (u32, usize)> {
        self.instructions().flat_map(|at| (0..self.places(at).len()).map(move |level| (at, level)))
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
}
