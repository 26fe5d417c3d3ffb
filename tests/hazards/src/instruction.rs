//! What an instruction reads and writes, from its text; and how it is scheduled, from its bits.

use rewarp_isa::sass::{self, Flow, Op, Register};

use crate::latency::Role;
use crate::units::Unit;

pub const SCOREBOARDS: usize = 6;

/// The fields that ptxas's scheduler fills in.
#[derive(Clone, Copy)]
pub struct Schedule {
    /// The fewest cycles until the next instruction is issued.
    pub stall: u8,
    /// The next instruction is issued only when all earlier ones have finished.
    pub drains: bool,
    pub write_scoreboard: Option<usize>,
    pub read_scoreboard: Option<usize>,
    /// A bit for each scoreboard.
    pub waits: u8,
}

impl Schedule {
    pub const FIRST_BIT: u32 = 105;

    pub fn of(op: Op) -> Schedule {
        let field = |first: u32, width: u32| (op.0 >> (Self::FIRST_BIT + first)) as u8 & ((1 << width) - 1);
        let scoreboard = |first| Some(usize::from(field(first, 3))).filter(|&number| number < SCOREBOARDS);
        Schedule {
            stall: field(0, 4).max(1),
            // With no yield flag either.
            drains: field(0, 5) == 0,
            write_scoreboard: scoreboard(5),
            read_scoreboard: scoreboard(8),
            waits: field(11, 6),
        }
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Registers([u64; Register::COUNT.div_ceil(64)]);

impl Registers {
    pub fn is_empty(self) -> bool {
        self == Registers::default()
    }

    pub fn meets(&self, other: &Registers) -> bool {
        self.0.iter().zip(other.0).any(|(ours, theirs)| ours & theirs != 0)
    }

    pub fn contains(&self, register: Register) -> bool {
        self.meets(&Registers::from_iter([register]))
    }

    pub fn without(self, other: &Registers) -> Registers {
        Registers(std::array::from_fn(|word| self.0[word] & !other.0[word]))
    }
}

impl FromIterator<Register> for Registers {
    fn from_iter<I: IntoIterator<Item = Register>>(registers: I) -> Self {
        let mut set = Registers::default();
        for index in registers.into_iter().filter(|it| it.constant_value().is_none()).map(Register::index) {
            set.0[index as usize / 64] |= 1 << (index % 64);
        }
        set
    }
}

pub struct Instruction {
    pub text: String,
    pub effect: sass::Instruction,
    pub unit: Unit,
    pub reads: Vec<(Register, Role)>,
    pub written: Registers,
    pub read_or_written: Registers,
    /// The general registers that it reads, which a queue reads only when the instruction's turn comes.
    pub operands: Registers,
    /// Control may reach the next instruction from it directly, even where its guard holds.
    pub falls_through: bool,
    /// For `DEPBAR.LE`: scoreboards, and how many signals of each may still be outstanding.
    pub counted_waits: Vec<(usize, u8)>,
}

impl Instruction {
    pub fn of(text: &str, sm: u32) -> Instruction {
        let mut effect = sass::Instruction::parse(text);
        if effect.is_asynchronous_product() {
            // Its registers are guarded by waits of the warpgroup, which probes keep.
            effect.writes.clear();
        }
        let after_mnemonic = text.split_once(effect.mnemonic()).map_or("", |(_, rest)| rest);
        let operands: Vec<_> = after_mnemonic.split(',').map(str::trim).collect();
        let sources = &operands[results(&effect, &operands)..];
        let mut reads: Vec<_> = effect.guard.iter().map(|guard| (guard.register, Role::Guard)).collect();
        reads.extend((0..sources.len()).flat_map(|nth| read_by(&effect, sources, nth)));
        let registers = || reads.iter().map(|(register, _)| *register);
        let is_conditional = effect.second_guard.is_some()
            || effect.opcode() == "BRA" && (effect.has("DIV") || effect.has("CONV"));
        let stays = matches!(
            effect.flow,
            Flow::Next | Flow::OwnAddress | Flow::Wait | Flow::Barrier | Flow::Collective
        );
        Instruction {
            text: text.into(),
            unit: Unit::of(&effect, sm),
            written: effect.writes.iter().copied().collect(),
            read_or_written: registers().chain(effect.writes.iter().copied()).collect(),
            operands: registers().filter(|it| matches!(it, Register::General(_))).collect(),
            falls_through: stays || is_conditional || effect.opcode() == "BSSY",
            counted_waits: if effect.opcode() == "DEPBAR" { counted_waits(&operands) } else { Vec::new() },
            reads,
            effect,
        }
    }

    /// ptxas pads with instructions that never run.
    pub fn never_runs(&self) -> bool {
        self.effect.guard.is_some_and(|guard| guard.negated && guard.register.constant_value().is_some())
    }
}

/// `SB0, 0x2, {3,1}` lets two signals of scoreboard 0 be outstanding, and none of 3 and 1.
fn counted_waits(operands: &[&str]) -> Vec<(usize, u8)> {
    let count = operands.get(1).and_then(|it| u8::from_str_radix(it.strip_prefix("0x")?, 16).ok());
    let first = operands[0].strip_prefix("SB").and_then(|it| it.parse().ok()).zip(count);
    let others = operands.iter().filter_map(|it| Some((it.trim_matches(['{', '}']).parse().ok()?, 0)));
    first.into_iter().chain(others).collect()
}

/// How many of the first operands are results.
fn results(effect: &sass::Instruction, operands: &[&str]) -> usize {
    if matches!(effect.opcode(), "R2P" | "UR2UP") {
        return 1;
    }
    let mut left = effect.writes.clone();
    let is_result = |register: &Register| {
        let is_written = left.contains(register);
        // The other words of a wide result are not named.
        left.retain(|other| other != register && (register.is_predicate() || other.is_predicate()));
        is_written || register.constant_value().is_some()
    };
    let named = operands.iter().map_while(|operand| Register::parse(operand)).take_while(is_result).count();
    // Constants after the last result are sources, and sources are told apart by their position.
    let is_source =
        |nth: &usize| *nth > 0 && matches!(operands[*nth], "RZ" | "URZ") && !operands[nth - 1].contains('P');
    (0..named).find(is_source).unwrap_or(named)
}

/// The registers that the `nth` source names, with the higher words of wide ones.
fn read_by(effect: &sass::Instruction, sources: &[&str], nth: usize) -> Vec<(Register, Role)> {
    let source = sources[nth];
    if let Some(first) = [("PR", Register::Predicate(0)), ("UPR", Register::UniformPredicate(0))]
        .into_iter()
        .find_map(|(name, first)| (name == source).then_some(first))
    {
        let mask = sources.last().and_then(|last| u32::from_str_radix(last.strip_prefix("0x")?, 16).ok());
        let bits = (0..7).filter(|bit| mask.is_none_or(|mask| mask >> bit & 1 == 1));
        return bits.map(|bit| (first.plus(bit), Role::Operand)).collect();
    }
    let mut found = Vec::new();
    for term in source.split(|c: char| !c.is_ascii_alphanumeric() && !"._".contains(c)) {
        let (name, suffix) = term.split_once('.').unwrap_or((term, ""));
        let Some(register) = Register::parse(name) else { continue };
        let width = match () {
            () if register.is_predicate() => 1,
            () if source.contains('[') => 1 + u8::from(is_wide_address(effect, source, register, suffix)),
            () => width(effect, nth),
        };
        found.extend((0..width).map(|word| (register.plus(word), role(effect, register, nth, word))));
    }
    found
}

fn role(effect: &sass::Instruction, register: Register, nth: usize, word: u8) -> Role {
    match register {
        // A vote reads its predicate as early as a guard is read.
        Register::Predicate(_) if effect.opcode() == "VOTE" => Role::Guard,
        Register::General(_) if nth == 2 && effect.has("WIDE") && word == 1 => Role::AddendHigh,
        Register::General(_) if nth == 2 => Role::Addend,
        _ => Role::Operand,
    }
}

/// Of a register between brackets. sm_75 does not mark a pair, and no architecture does so for a descriptor.
fn is_wide_address(effect: &sass::Instruction, source: &str, register: Register, suffix: &str) -> bool {
    let is_shared_side = effect.opcode() == "LDGSTS" && !source.contains(".64") && !source.contains(".U32");
    match register {
        Register::General(_) => suffix == "64" || suffix.is_empty() && effect.has("E") && !is_shared_side,
        _ => effect.has("E") && !is_shared_side,
    }
}

/// In registers, of the `nth` source if it is not an address. Textures' coordinates count as one.
fn width(effect: &sass::Instruction, nth: usize) -> u8 {
    let pair_if = |is_wide: bool| 1 + u8::from(is_wide);
    let floats: Vec<_> =
        effect.mnemonic().split('.').filter(|it| ["F16", "BF16", "F32", "F64"].contains(it)).collect();
    match effect.opcode() {
        "DADD" | "DFMA" | "DMUL" | "DMNMX" | "DSETP" | "RET" | "CALL" | "BRX" | "JMX" => 2,
        "IMAD" | "UIMAD" => pair_if(nth == 2 && (effect.has("WIDE") || effect.has("HI"))),
        "F2F" | "FRND" | "F2I" => pair_if(floats.last() == Some(&"F64")),
        "I2F" | "MATCH" => pair_if(effect.has("S64") || effect.has("U64")),
        "HMMA" | "IMMA" | "BMMA" | "DMMA" => fragment(effect, nth),
        "ST" | "STG" | "STS" | "STL" | "ATOM" | "ATOMG" | "ATOMS" | "RED" | "REDG" => {
            effect.size().div_ceil(4) as u8
        }
        "STSM" if effect.has("4") => 4,
        "STSM" => pair_if(effect.has("2")),
        _ => 1,
    }
}

/// A warp's 32 threads share each of a product's matrices evenly.
fn fragment(effect: &sass::Instruction, nth: usize) -> u8 {
    let shape =
        effect.mnemonic().split('.').find(|it| it.starts_with(|c: char| c.is_ascii_digit())).unwrap_or("");
    let shape = shape.replace('x', "");
    let (rows, depth) =
        shape.strip_prefix("168").map_or((8, shape.get(2..).unwrap_or("")), |depth| (16, depth));
    let bits = match effect.opcode() {
        "DMMA" => 64,
        "BMMA" => 1,
        "IMMA" if effect.has("S4") || effect.has("U4") => 4,
        "IMMA" => 8,
        _ if effect.has("TF32") => 32,
        _ => 16,
    };
    let registers = |lines: u32| (lines * depth.parse().unwrap_or(0) * bits / (32 * 32)).max(1) as u8;
    match nth {
        0 => registers(if effect.has("SP") { rows / 2 } else { rows }),
        1 => registers(8),
        2 => effect.writes.len() as u8,
        _ => 1,
    }
}
