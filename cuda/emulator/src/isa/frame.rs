//! Where a function's registers and variables are within a call of it, and where shared variables are.
//!
//! Local memory holds its parameters and results, then its variables, then the slots of its own calls.
//! Those slots *are* the callee's parameters and results, so a call copies nothing.

use std::collections::{BTreeSet, HashMap};

use rewarp_image::ptx::{self, Body, Instruction, Operand, Space};

use super::registers;
use crate::layout::{PARAMETERS, RESERVED_SHARED};
use crate::module::Loaded;
use crate::run::Target;

/// The row of the carry flag. The one before it is [`Target::DISCARD`].
pub const CARRY: u32 = Target::DISCARD + 1;
/// See [`super::alloca`].
pub const ARENA_MARK: u32 = CARRY + 1;
const SLOT_ALIGN: u64 = 16;
/// Far above what a thread may reach, and low enough for sums not to wrap.
const TOO_LARGE: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// From the start of the call's local memory.
    Stack(u64),
    /// An address that all threads share.
    Fixed(u64),
}

pub struct Frame {
    /// The first row and the width of each register.
    pub registers: Vec<(u32, u16)>,
    /// The first row that no register has.
    pub rows: u32,
    /// By index in the body, for all but shared variables.
    pub homes: HashMap<u32, Home>,
    pub local_bytes: u32,
    pub reach: u32,
    /// By register: it may hold a floating-point product with no stated rounding.
    pub products: Vec<bool>,
    pub uses_arena: bool,
}

/// The callee, the arguments and the results of a call.
pub fn call_lists<'i, 'a>(call: &'i Instruction<'a>) -> Option<[&'i [Operand<'a>]; 3]> {
    let (results, rest) = match &call.operands[..] {
        [Operand::List(results), rest @ ..] => (&results[..], rest),
        rest => (&[][..], rest),
    };
    let (callee, rest) = rest.split_at_checked(1)?;
    Some([callee, if let [Operand::List(arguments), ..] = rest { arguments } else { &[] }, results])
}

/// The offsets of consecutive slots, and their end.
pub fn slots<'i, 'a: 'i>(
    body: &Body,
    operands: impl IntoIterator<Item = &'i Operand<'a>>,
) -> (Vec<u64>, u64) {
    let mut end = 0;
    let offsets = operands.into_iter().map(|operand| {
        let size =
            if let Operand::Variable(index) = operand { body.variables[*index as usize].size } else { 1 };
        let start = end;
        end = (start + size.max(1).next_multiple_of(SLOT_ALIGN)).min(TOO_LARGE);
        start
    });
    (offsets.collect(), end)
}

impl Frame {
    pub fn new(function: &ptx::Function, body: &Body, stack_align: u64) -> Frame {
        let (registers, rows) = registers::assign(body, ARENA_MARK + 1);
        let (mut homes, mut end) = (HashMap::new(), 0);
        let interface = || body.parameters.iter().chain(&body.results);
        let mut place = |operand: &Operand, home| {
            if let Operand::Variable(index) = operand {
                homes.entry(*index).or_insert(home);
            }
        };
        if function.kernel {
            for (operand, parameter) in interface().zip(&function.parameters) {
                place(operand, Home::Fixed(PARAMETERS + parameter.offset));
            }
        } else {
            let offsets;
            (offsets, end) = slots(body, interface());
            interface().zip(offsets).for_each(|(operand, offset)| place(operand, Home::Stack(offset)));
        }
        for (index, variable) in (0..).zip(&body.variables).filter(|(_, v)| v.space == Space::Local) {
            let start = end.next_multiple_of(variable.align.max(SLOT_ALIGN));
            place(&Operand::Variable(index), Home::Stack(start));
            end = (start + variable.size).min(TOO_LARGE);
        }
        let local_bytes = end.next_multiple_of(stack_align).min(TOO_LARGE);
        let mut reach = local_bytes;
        let calls = body.instructions.iter().filter(|instruction| instruction.opcode == "call");
        for [_, arguments, results] in calls.filter_map(call_lists) {
            let operands = arguments.iter().chain(results);
            let (offsets, end) = slots(body, operands.clone());
            operands.zip(offsets).for_each(|(operand, at)| place(operand, Home::Stack(local_bytes + at)));
            reach = reach.max(local_bytes + end);
        }
        Frame {
            registers,
            rows,
            homes,
            local_bytes: local_bytes as u32,
            reach: reach as u32,
            products: products(body),
            uses_arena: uses_arena(body),
        }
    }
}

pub fn uses_arena(body: &Body) -> bool {
    body.instructions.iter().any(|it| matches!(it.opcode, "alloca" | "stacksave" | "stackrestore"))
}

pub fn states_rounding(instruction: &Instruction) -> bool {
    instruction.modifiers.iter().any(|modifier| matches!(*modifier, "rn" | "rz" | "rm" | "rp"))
}

fn products(body: &Body) -> Vec<bool> {
    let mut products = vec![false; body.registers.len()];
    for instruction in &body.instructions {
        let is_product = |operand: &Operand| matches!(operand, Operand::Register(r) if products[*r as usize]);
        let is_float = |modifier: &&str| ["f1", "f3", "f6"].iter().any(|part| modifier.contains(part));
        let result = match instruction.opcode {
            "mul" => !states_rounding(instruction) && instruction.modifiers.iter().any(is_float),
            "mov" | "neg" => instruction.operands.iter().skip(1).any(is_product),
            _ => false,
        };
        if let (true, Some(Operand::Register(target))) = (result, instruction.operands.first()) {
            products[*target as usize] = true;
        }
    }
    products
}

/// The addresses of the shared variables that a kernel can reach.
pub struct SharedLayout {
    pub of_module: HashMap<usize, u64>,
    /// By index in the program, then in the body.
    pub of_functions: HashMap<(usize, usize), u64>,
    pub dynamic_start: u64,
    pub static_end: u64,
}

impl SharedLayout {
    pub fn new<'a>(module: &Loaded, bodies: &[Body<'a>], names: &BTreeSet<&'a str>) -> SharedLayout {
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
            of_functions.extend(variables.filter_map(|(i, it)| Some(((function, i), place(it)?))));
        }
        let dynamic_start = end.next_multiple_of(dynamic_align);
        SharedLayout { of_module, of_functions, dynamic_start, static_end: end }
    }
}
