//! What an instruction reads, from its text. A history lists only what it writes.

mod machine;
mod ptx;

use rewarp_trace::history::{Code, Form};

use crate::value::{Float, Type};

#[derive(Clone, Debug, Default)]
pub struct DecodedInstruction {
    pub kind: Kind,
    /// With its modifiers: `FADD.FTZ`, `div.rn.f32`.
    pub name: String,
    pub guard: Option<Condition>,
    /// Of a select, which takes its first source if this holds; or a branch's second guard.
    pub condition: Option<Condition>,
    /// For a store, its data, in order of address.
    pub sources: Vec<Source>,
    /// The registers of an address, or of an indirect call's target.
    pub address: Vec<Source>,
    pub result: Type,
    /// In PTX, the number of the parameter that it loads, and the offset in that.
    pub parameter: Option<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    Move,
    Select,
    /// Its result is floating-point.
    Arithmetic,
    /// A product of matrices whose parts lie in all lanes of the warp.
    Matrix,
    #[default]
    Other,
    Load,
    Store,
    Atomic {
        exchanges: bool,
    },
    /// From global to shared memory.
    Copy,
    Shuffle,
    /// A branch, call, return, exit or trap.
    Control,
    /// Its inputs are not in its operands.
    Opaque(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Condition {
    pub register: u32,
    pub negated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub operand: Operand,
    pub ty: Type,
    /// In bytes.
    pub size: u8,
    /// The value starts at this byte of the operand.
    pub offset: u8,
    pub negated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operand {
    /// Low word first.
    Registers(Vec<u32>),
    /// `None` for an address that the linker gives.
    Immediate(Option<u64>),
    /// This many bytes into the kernel's parameters.
    Parameter(u32),
    /// Constant memory other than the parameters.
    Bank { number: u32, offset: u32 },
    /// Such as the thread's index or a clock.
    Special(String),
}

impl Source {
    fn new(operand: Operand, ty: Type, size: u8) -> Source {
        Source { operand, ty, size, offset: 0, negated: false }
    }

    pub fn registers(&self) -> &[u32] {
        if let Operand::Registers(registers) = &self.operand { registers } else { &[] }
    }

    pub fn float(&self) -> Option<Float> {
        if let Type::Float(float) = self.ty { Some(float) } else { None }
    }
}

impl DecodedInstruction {
    pub fn opcode(&self) -> &str {
        self.name.split('.').next().unwrap_or_default()
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.name.split('.').skip(1).any(|it| it.eq_ignore_ascii_case(modifier))
    }

    pub fn float_result(&self) -> Option<Float> {
        match (self.kind, self.result) {
            (Kind::Arithmetic | Kind::Matrix | Kind::Opaque(_), Type::Float(float)) => Some(float),
            _ => None,
        }
    }

    /// Whether it compares a floating-point value with zero for equality.
    pub fn tests_for_zero(&self) -> bool {
        let is_equality = ["eq", "ne", "equ", "neu"].iter().any(|it| self.has(it));
        is_equality
            && self.sources.iter().any(|it| it.float().is_some() && it.operand == Operand::Immediate(Some(0)))
    }
}

/// One for each instruction.
pub fn decoded_instructions(code: &Code) -> Vec<DecodedInstruction> {
    match code.form {
        Form::Sass { sm } => machine::decoded_instructions(code, sm),
        Form::Ptx => ptx::decoded_instructions(code),
    }
}

/// The guard, the name, and the operands.
fn split(text: &str) -> (Option<&str>, &str, Vec<&str>) {
    let text = text.trim().trim_end_matches(';');
    let (guard, rest) = match text.strip_prefix('@').and_then(|rest| rest.split_once(' ')) {
        Some((guard, rest)) => (Some(guard), rest.trim_start()),
        None => (None, text),
    };
    let (name, operands) = rest.split_at(rest.find([' ', '{', '(', '[']).unwrap_or(rest.len()));
    let mut depth = 0;
    let at_top = |letter| {
        depth += i32::from("{([".contains(letter)) - i32::from("})]".contains(letter));
        letter == ',' && depth == 0
    };
    (guard, name, operands.split(at_top).map(str::trim).filter(|it| !it.is_empty()).collect())
}

fn integer(text: &str) -> Option<u64> {
    let digits = text.trim_start_matches(['-', '+']).trim_end_matches('U');
    let size =
        digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16)).ok()?;
    Some(if text.starts_with('-') { size.wrapping_neg() } else { size })
}
