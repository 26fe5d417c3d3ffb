//! Gathers a kernel and its callees into one decoded program.

use std::collections::{BTreeSet, HashMap};

use rewarp_image::ptx::{self, Body, Operand, Space};
use rewarp_trace::history::{self, Code, Form};

use crate::flow;
use crate::isa::{self, Action, Constants, Control, Frame, Op, Scope};
use crate::layout::RESERVED_SHARED;
use crate::module::Loaded;
use crate::run::Row;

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

/// The addresses of the shared variables that a kernel can reach.
pub struct SharedLayout {
    pub of_module: HashMap<usize, u64>,
    /// By index in the program, then in the body.
    pub of_functions: HashMap<(usize, usize), u64>,
    pub dynamic_start: u64,
    static_end: u64,
}

/// The names from outside a function that an operand uses.
fn symbols<'a>(operand: &Operand<'a>, found: &mut Vec<&'a str>) {
    match operand {
        Operand::Symbol(name) => found.push(name),
        Operand::Offset(base, _) | Operand::Address(base, _) => symbols(base, found),
        Operand::Vector(items) | Operand::List(items) => items.iter().for_each(|item| symbols(item, found)),
        _ => {}
    }
}

fn symbols_of<'a, 'b: 'a>(instructions: impl Iterator<Item = &'a ptx::Instruction<'b>>) -> Vec<&'b str> {
    let mut found = Vec::new();
    instructions
        .flat_map(|instruction| &instruction.operands)
        .for_each(|operand| symbols(operand, &mut found));
    found
}

/// Every function that a pointer can lead to. A recorded pointer may come from any kernel of the module.
fn address_taken(ptx: &ptx::Module) -> Vec<&str> {
    let references = ptx.variables.iter().flat_map(|v| &v.initializer).flat_map(|data| &data.references);
    let mut names: Vec<_> = references.map(|reference| reference.symbol.as_str()).collect();
    for body in ptx.functions.iter().filter_map(|function| ptx.body(function).ok()) {
        names.extend(symbols_of(body.instructions.iter().filter(|instruction| instruction.opcode != "call")));
    }
    names
}

fn calls_indirectly(instruction: &ptx::Instruction) -> bool {
    instruction.opcode == "call" && instruction.operands.iter().any(|o| matches!(o, Operand::Register(_)))
}

impl SharedLayout {
    fn new<'a>(module: &Loaded, bodies: &[Body<'a>], names: &BTreeSet<&'a str>) -> SharedLayout {
        let (mut end, mut dynamic_align) = (RESERVED_SHARED, 16);
        let mut place = |variable: &ptx::Variable| {
            if variable.space != Space::Shared {
                return None;
            }
            if variable.size == 0 {
                dynamic_align = variable.align.max(dynamic_align);
                return None;
            }
            let start = end.next_multiple_of(variable.align);
            // Such a kernel is refused at its launch; the bound only keeps the sum from wrapping.
            end = (start + variable.size).min(1 << 48);
            Some(start)
        };
        let used: BTreeSet<_> =
            names.iter().filter_map(|&name| Some(module.variables.get(name)?.0)).collect();
        let of_module = used.iter().filter_map(|&i| Some((i, place(&module.ptx.variables[i])?))).collect();
        let mut of_functions = HashMap::new();
        for (function, body) in bodies.iter().enumerate() {
            let variables = body.variables.iter().enumerate();
            of_functions
                .extend(variables.filter_map(|(i, variable)| Some(((function, i), place(variable)?))));
        }
        SharedLayout {
            of_module,
            of_functions,
            dynamic_start: end.next_multiple_of(dynamic_align),
            static_end: end,
        }
    }
}

impl Program {
    pub fn link(module: &Loaded, kernel: usize) -> Result<Program, ptx::Error> {
        let ptx = &*module.ptx;
        let (mut members, mut indices) = (vec![kernel], HashMap::from([(kernel, 0)]));
        let (mut bodies, mut names, mut indirect) = (Vec::new(), BTreeSet::new(), false);
        while let Some(&next) = members.get(bodies.len()) {
            let body = ptx.body(&ptx.functions[next])?;
            let mut used = symbols_of(body.instructions.iter());
            if !indirect && body.instructions.iter().any(calls_indirectly) {
                indirect = true;
                used.extend(address_taken(ptx).into_iter().filter(|name| ptx.function(name).is_some()));
            }
            for index in used.iter().filter_map(|name| ptx.function_index(name)) {
                let callable = ptx.functions[index].is_defined() && !ptx.functions[index].kernel;
                if callable && *indices.entry(index).or_insert(members.len()) == members.len() {
                    members.push(index);
                }
            }
            names.extend(used);
            bodies.push(body);
        }

        let shared = SharedLayout::new(module, &bodies, &names);
        let locals = bodies.iter().flat_map(|body| &body.variables).filter(|v| v.space == Space::Local);
        let stack_align = locals.map(|variable| variable.align).fold(16, u64::max);
        let (mut ops, mut functions, mut constants) = (Vec::new(), Vec::new(), Constants::new());
        for (function, (body, &index)) in bodies.iter().zip(&members).enumerate() {
            let frame = Frame::new(&ptx.functions[index], body, stack_align);
            let entry = ops.len() as u32;
            let scope =
                Scope { module, indices: &indices, shared: &shared, body, frame: &frame, function, entry };
            let (mut own, prologue, rows) = isa::decode(&scope, &mut constants);
            rank(&mut own, entry);
            ops.append(&mut own);
            let Frame { local_bytes, reach, registers, .. } = frame;
            let first_register =
                functions.last().map_or(0, |it: &Function| it.first_register + it.registers.len() as u32);
            functions.push(Function {
                index,
                entry,
                rows,
                local_bytes,
                reach,
                registers,
                first_register,
                prologue,
            });
        }
        Ok(Program {
            ops,
            functions,
            indices,
            constants: constants.rows,
            stack_start: if bodies.iter().any(isa::uses_arena) { isa::ARENA_BYTES } else { 0 },
            static_shared_bytes: shared.static_end - RESERVED_SHARED,
            dynamic_shared_start: shared.dynamic_start,
            uses_heap: ["malloc", "free", "__nv_aligned_device_malloc"]
                .iter()
                .any(|name| names.contains(name)),
        })
    }

    /// The text and the PTX line of an instruction.
    pub fn describe(&self, ptx: &ptx::Module, pc: u32) -> Result<(String, u32), ptx::Error> {
        let function = &self.functions[self.ops[pc as usize].function as usize];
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
                instructions.push(history::Instruction {
                    function: number,
                    offset,
                    text,
                    writes: numbered(&op.writes),
                    clobbers: if let Control::Call(call) = &op.control {
                        numbered(&call.results)
                    } else {
                        vec![]
                    },
                    barrier: matches!(&op.control, Control::Barrier(barrier) if barrier.waits),
                });
            }
            let own = body.registers.into_iter();
            registers.extend(own.map(|r| history::Register { name: r.name, bits: r.element.bits }));
            functions
                .push(history::Function { name: declared.name.clone(), container: declared.name.clone() });
        }
        Ok(Code {
            form: Form::Ptx,
            image: ptx.text().as_bytes().to_vec(),
            registers,
            functions,
            instructions,
        })
    }
}

/// Sets `rank` and `joins`, and drops the implied `ret` at the end if nothing leads to it.
fn rank(ops: &mut Vec<Op>, entry: u32) {
    let successors: Vec<Vec<usize>> = (0..ops.len())
        .map(|at| {
            let (targets, goes_on) = match &ops[at].control {
                Control::Branch(target) => (std::slice::from_ref(target), false),
                Control::Table(_, targets) => (&targets[..], false),
                Control::Return | Control::Exit => (&[][..], false),
                _ => (&[][..], true),
            };
            let next = (goes_on || ops[at].guard.is_some()).then_some(at + 1);
            targets.iter().map(|target| (target - entry) as usize).chain(next).collect()
        })
        .collect();
    let ranks = flow::ranks(&successors);
    for (at, rank) in ranks.iter().enumerate() {
        ops[at].rank = entry + rank.unwrap_or(0);
        if !matches!(ops[at].control, Control::Next) {
            successors[at].iter().for_each(|&to| ops[to].joins = true);
        }
    }
    if ranks.last() == Some(&None) {
        ops.pop();
    }
}
