//! PTX, as the emulator lists it.

use std::collections::HashMap;

use rewarp_trace::history::{Code, Instruction, Space};

use super::{Condition, DecodedInstruction, Float, Kind, Operand, Source, Special, Type};
use crate::text::{Text, integer};

struct Reader<'a> {
    code: &'a Code,
    /// Inner scopes use a name again, so it stands for the register of that name that was written last.
    registers: HashMap<&'a str, u32>,
}

pub fn decoded_instructions(code: &Code) -> Vec<DecodedInstruction> {
    let written = |instruction: &Instruction| {
        let all = instruction.writes.iter().chain(&instruction.clobbers);
        all.filter_map(|&index| Some((code.registers.get(index as usize)?.name.as_str(), index)))
            .collect::<Vec<_>>()
    };
    let mut decoded_instructions = Vec::new();
    for function in code.instructions.chunk_by(|a, b| a.function == b.function) {
        let mut reader = Reader { code, registers: function.iter().rev().flat_map(written).collect() };
        for instruction in function {
            decoded_instructions.push(reader.decoded(instruction));
            reader.registers.extend(written(instruction));
        }
    }
    decoded_instructions
}

/// With its size in bytes.
fn type_of(modifier: &str) -> Option<(Type, u8)> {
    let (ty, bits) = match modifier {
        "pred" => return Some((Type::Predicate, 1)),
        "f16" => (Type::Float(Float::Half), 16),
        "f16x2" => (Type::Float(Float::Half), 32),
        "bf16" => (Type::Float(Float::Brain), 16),
        "bf16x2" => (Type::Float(Float::Brain), 32),
        "f32" | "tf32" => (Type::Float(Float::Single), 32),
        "f64" => (Type::Float(Float::Double), 64),
        _ => match modifier.split_at_checked(1)? {
            ("b", bits) => (Type::Untyped, bits.parse().ok()?),
            // nvcc moves and adds signed and unsigned numbers alike.
            ("s" | "u", bits) => (Type::Untyped, bits.parse::<u8>().ok()?),
            _ => return None,
        },
    };
    Some((ty, (bits / 8).max(1)))
}

fn kind_of(text: &Text, operands: &[&str], is_float: bool) -> Kind {
    match text.opcode() {
        "mov" if operands.iter().all(|it| !it.starts_with('{')) => Kind::Move,
        "cvta" => Kind::Move,
        "selp" => Kind::Select,
        "ld" | "ldu" => Kind::Load,
        "st" | "stmatrix" => Kind::Store,
        "atom" | "red" => Kind::Atomic { exchanges: text.has("exch") },
        "cp" => Kind::Copy,
        "shfl" => Kind::Shuffle,
        "bra" | "brx" | "call" | "ret" | "exit" | "trap" => Kind::Control,
        "wmma" if text.has("store") => Kind::Store,
        "mma" => Kind::Matrix,
        "wmma" if text.has("mma") => Kind::Matrix,
        "ldmatrix" | "wmma" | "movmatrix" => Kind::Opaque("a warp's load of a matrix"),
        "tex" | "tld4" | "suld" => Kind::Opaque("a texture or surface"),
        "vote" | "redux" | "match" | "bar" | "barrier" => Kind::Opaque("a vote or reduction of many threads"),
        "mov" | "setp" | "set" | "testp" | "slct" => Kind::Other,
        _ if is_float => Kind::Arithmetic,
        _ => Kind::Other,
    }
}

fn special_of(text: &Text) -> Option<Special> {
    Some(match text.opcode() {
        "shfl" if text.has("bfly") => Special::ShuffleXor,
        "shfl" if text.has("down") => Special::ShuffleDown,
        "shfl" if text.has("up") => Special::ShuffleUp,
        "ldmatrix" if text.has("m8n8") && text.has("b16") => {
            Special::MatrixLoad { is_transposed: text.has("trans") }
        }
        "stmatrix" | "wmma" => Special::MatrixStore,
        "mul" | "mad" | "fma" => Special::Product,
        "or" => Special::Disjunction,
        "min" | "max" => Special::Extremum,
        "setp" | "set" => Special::Comparison { is_for_equality: text.has_any(&["eq", "ne", "equ", "neu"]) },
        _ if text.has("cas") => Special::CompareAndSwap,
        _ if text.has("param") => Special::ParameterAccess,
        _ => return None,
    })
}

impl Reader<'_> {
    fn decoded(&self, instruction: &Instruction) -> DecodedInstruction {
        let text = Text::new(&instruction.text);
        let (operands, types) = (text.operands(), Vec::from_iter(text.modifiers().filter_map(type_of)));
        let is_local = text.has_any(&["local", "param"]);
        let (result, _) = types.first().copied().unwrap_or_default();
        let mut decoded = DecodedInstruction {
            name: text.mnemonic().into(),
            special: special_of(&text),
            inner_space: text.has("shared").then_some(Space::Shared).or(is_local.then_some(Space::Local)),
            guard: text.guard().and_then(|it| self.condition(it)),
            result,
            ..DecodedInstruction::default()
        };
        decoded.kind = kind_of(&text, &operands, matches!(result, Type::Float(_)));
        if matches!(decoded.kind, Kind::Opaque(_)) || ["setp", "testp"].contains(&text.opcode()) {
            decoded.result = Type::Untyped;
        }
        let has_result =
            decoded.kind != Kind::Control && operands.first().is_some_and(|it| !it.starts_with('['));
        let mut read = operands.get(usize::from(has_result)..).unwrap_or_default();
        if decoded.kind == Kind::Select {
            decoded.condition = read.split_off_last().and_then(|it| self.condition(it));
        }
        let last = types.last().copied().unwrap_or((Type::Untyped, 4));
        for (nth, operand) in read.iter().enumerate() {
            if decoded.kind == Kind::Control || operand.starts_with('[') {
                let base = operand.trim_matches(['[', ']']).split('+').next().unwrap_or_default();
                let offset =
                    operand.trim_matches([']']).split_once('+').and_then(|(_, it)| integer(it)).unwrap_or(0);
                decoded.parameter =
                    base.rsplit_once("_param_").and_then(|(_, it)| Some((it.parse().ok()?, offset as u32)));
                let base = self.source(base.trim(), (Type::Untyped, 8));
                decoded.address.extend(Some(base).filter(|it| !it.registers().is_empty()));
                continue;
            }
            // A product names the types of its result and its three sources; one of halves names only the sums'.
            let ty = match (decoded.kind, types.len()) {
                (Kind::Matrix, 2) if nth < 2 => (Type::Float(Float::Half), 4),
                (Kind::Matrix, _) => types.get(nth + 1).map_or(last, |&(ty, size)| (ty, size.max(4))),
                _ if text.opcode() == "stmatrix" => (Type::Untyped, 4),
                _ if text.has("wide") && nth == 2 => (last.0, 2 * last.1),
                _ => last,
            };
            decoded
                .sources
                .extend(operand.trim_matches(['{', '}']).split(',').map(|it| self.source(it.trim(), ty)));
        }
        decoded
    }

    fn condition(&self, text: &str) -> Option<Condition> {
        Some(Condition {
            register: *self.registers.get(text.trim_start_matches('!'))?,
            negated: text.starts_with('!'),
        })
    }

    fn source(&self, text: &str, (ty, size): (Type, u8)) -> Source {
        if let Some(&index) = self.registers.get(text.trim_start_matches('!')) {
            let bits = self.code.registers[index as usize].bits;
            let (ty, size) = if bits == 1 { (Type::Predicate, 1) } else { (ty, size.min((bits / 8) as u8)) };
            return Source::new(Operand::Registers(vec![index]), ty, size);
        }
        let hex = ["0f", "0F", "0d", "0D"]
            .iter()
            .find_map(|it| u64::from_str_radix(text.strip_prefix(it)?, 16).ok());
        let is_numbered = text.ends_with(|it: char| it.is_ascii_digit()) && !text.contains("clock");
        let operand = match ty {
            // nvcc reads registers that nothing writes where a variable is not initialised.
            _ if text.starts_with('%') && is_numbered => Operand::Registers(Vec::new()),
            _ if text.starts_with('%') => Operand::Special(text.into()),
            Type::Float(float) if hex.is_none() => {
                Operand::Immediate(text.parse().ok().map(|it| float.encode(it)))
            }
            _ => Operand::Immediate(hex.or_else(|| integer(text))),
        };
        Source::new(operand, ty, size)
    }
}
