//! A kernel and its callees, decoded: what a launch runs.

use std::collections::HashMap;

use rewarp_image::ptx;
use rewarp_trace::history::{self, Code, Form};

use super::context::{Context, Row, Source, Stop, Target};

pub struct Program {
    /// Of all functions, the kernel's first. An index here is a `pc`, and an index of a history's listing.
    pub ops: Vec<Op>,
    pub functions: Vec<Function>,
    /// From an index in the module to one in `functions`.
    pub indices: HashMap<usize, usize>,
    pub constants: Vec<Row>,
    pub static_shared_bytes: u64,
    pub dynamic_shared_start: u64,
    pub uses_heap: bool,
    /// The local address of the kernel's frame.
    pub stack_start: u32,
}

pub struct Function {
    /// In the module.
    pub index: usize,
    pub entry: u32,
    /// The rows of registers that a call of it takes.
    pub rows: u32,
    /// Its local memory, up to where its callees' begins.
    pub local_bytes: u32,
    /// The same with the slots of its calls, which are the first bytes of its callees'.
    pub reach: u32,
    /// The first row and the width of each register.
    pub registers: Vec<(u32, u16)>,
    /// The index of the first of them in a listing.
    pub first_register: u32,
    /// Runs when it is called.
    pub prologue: Option<Action>,
}

/// Acts for the lanes in `Context::mask`. If it fails, it has changed nothing that can be seen.
pub type Action = Box<dyn Fn(&mut Context) -> Result<(), Stop> + Send + Sync>;

pub struct Op {
    pub action: Option<Action>,
    /// Takes effect after the action.
    pub control: Control,
    /// The predicate's row, and all ones if it is negated.
    pub guard: Option<(u32, u32)>,
    /// Index in the program.
    pub function: u32,
    /// See [`crate::flow`].
    pub rank: u32,
    /// Lanes may be waiting here for others to catch up.
    pub joins: bool,
    pub caveats: u8,
    /// Indices of the function's registers.
    pub writes: Vec<u32>,
}

pub enum Control {
    Next,
    /// Goes on to the next instruction once the warp has slept.
    Pause,
    Branch(u32),
    Table(Source, Vec<u32>),
    Call(Box<Call>),
    Return,
    Exit,
    Collective(Box<Collective>),
    Barrier(Box<Barrier>),
    Unsupported,
}

pub struct Call {
    pub callee: Callee,
    /// Fetches the results that go to registers.
    pub epilogue: Option<Action>,
    pub results: Vec<u32>,
}

#[derive(Clone, Copy)]
pub enum Callee {
    /// Index in the program.
    Direct(usize),
    Indirect(Source),
}

/// An instruction at which lanes of a warp wait for each other.
pub struct Collective {
    pub members: Source,
    /// What each lane shows the others.
    pub value: Source,
    pub finish: Option<Action>,
}

/// Gives a barrier's result from the numbers of true and false votes.
pub type Reduction = fn([u32; 2]) -> u32;

pub struct Barrier {
    pub number: Source,
    pub threads: Option<Source>,
    pub waits: bool,
    pub vote: Source,
    pub result: Option<(Target, Reduction)>,
}

impl Program {
    /// The one that has this instruction.
    #[inline]
    pub fn function_at(&self, pc: u32) -> &Function {
        &self.functions[self.ops[pc as usize].function as usize]
    }

    /// The text and the PTX line of an instruction.
    pub fn describe(&self, ptx: &ptx::Module, pc: u32) -> Result<(String, u32), ptx::Error> {
        let function = self.function_at(pc);
        let body = ptx.body(&ptx.functions[function.index])?;
        let instruction = body.instructions.get((pc - function.entry) as usize);
        Ok(instruction.map_or(("ret".to_owned(), 0), |instruction| (instruction.listing(), instruction.line)))
    }

    pub fn listing(&self, ptx: &ptx::Module) -> Result<Code, ptx::Error> {
        let (mut registers, mut functions, mut instructions) = (Vec::new(), Vec::new(), Vec::new());
        for (number, function) in (0..).zip(&self.functions) {
            let declared = &ptx.functions[function.index];
            let (body, first) = (ptx.body(declared)?, function.first_register);
            let ops = self.ops[function.entry as usize..].iter().take_while(|op| op.function == number);
            for (offset, op) in (0..).zip(ops) {
                let text = body.instructions.get(offset as usize).map_or("ret".to_owned(), |i| i.listing());
                let numbered = |own: &[u32]| own.iter().map(|register| first + register).collect();
                let results = if let Control::Call(call) = &op.control { &call.results[..] } else { &[] };
                instructions.push(history::Instruction {
                    function: number,
                    offset,
                    text,
                    writes: numbered(&op.writes),
                    clobbers: numbered(results),
                    barrier: matches!(&op.control, Control::Barrier(barrier) if barrier.waits),
                });
            }
            let own = body.registers.into_iter();
            registers.extend(own.map(|r| history::Register { name: r.name, bits: r.element.bits }));
            functions
                .push(history::Function { name: declared.name.clone(), container: declared.name.clone() });
        }
        let image = ptx.text().as_bytes().to_vec();
        Ok(Code { form: Form::Ptx, image, registers, functions, instructions })
    }
}
