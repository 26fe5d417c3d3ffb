//! Machine code, as nvdisasm writes it.

use std::collections::HashMap;

use rewarp_trace::history::{Code, Instruction, Space};

use super::{Condition, DecodedInstruction, Float, Kind, Operand, Source, Special, Type};
use crate::sass::{self, Flow};
use crate::text::integer;

const SINGLE: Type = Type::Float(Float::Single);
const DOUBLE: Type = Type::Float(Float::Double);

struct Reader<'a> {
    registers: HashMap<&'a str, u32>,
    /// Where a kernel's parameters begin in constant bank 0.
    parameters: u32,
}

pub fn decoded_instructions(code: &Code, sm: u32) -> Vec<DecodedInstruction> {
    let reader = Reader {
        registers: code.registers.iter().map(|it| it.name.as_str()).zip(0..).collect(),
        parameters: match sm {
            ..90 => 0x160,
            90..100 => 0x210,
            _ => 0x380,
        },
    };
    code.instructions.iter().map(|instruction| reader.decoded(instruction)).collect()
}

fn is_predicate(operand: &str) -> bool {
    let name = operand.trim_start_matches('!').trim_start_matches('U');
    name.len() == 2 && name.starts_with('P') && name != "PR"
}

fn kind_of(op: &sass::Instruction, instruction: &Instruction, operands: &[&str]) -> Kind {
    match op.opcode().trim_end_matches("32I").trim_end_matches('_') {
        "MOV" | "UMOV" | "R2UR" | "LDC" | "ULDC" | "LDCU" | "S2R" | "S2UR" | "CS2R" | "CS2UR" => Kind::Move,
        "IMAD" if matches!(operands, [_, "RZ", "RZ", last] if !last.starts_with("-R")) => Kind::Move,
        "SEL" | "FSEL" | "USEL" => Kind::Select,
        "MUFU" if op.mnemonic().contains("64H") => Kind::Other,
        "F2FP" if op.mnemonic().contains(".E") => Kind::Other,
        "FADD" | "FMUL" | "FFMA" | "FADD2" | "FMUL2" | "FFMA2" | "FMNMX" | "FMNMX3" | "FRND" | "MUFU"
        | "DADD" | "DMUL" | "DFMA" | "DMNMX" | "HADD2" | "HMUL2" | "HFMA2" | "HMNMX2" | "F2F" | "F2FP"
        | "I2F" | "I2FP" => Kind::Arithmetic,
        "HMMA" | "DMMA" | "IMMA" | "QMMA" => Kind::Matrix,
        "LD" | "LDG" | "LDS" | "LDL" => Kind::Load,
        "ST" | "STG" | "STS" | "STL" | "STSM" => Kind::Store,
        "ATOM" | "ATOMG" | "ATOMS" | "RED" | "REDG" => Kind::Atomic { exchanges: op.has("EXCH") },
        "LDGSTS" | "UBLKCP" => Kind::Copy,
        "SHFL" => Kind::Shuffle,
        "CALL" if !instruction.writes.is_empty() => Kind::Opaque("a function of the driver's"),
        _ if op.is_branch() => Kind::Control,
        _ if matches!(op.flow, Flow::Call { .. } | Flow::Return { .. } | Flow::Exit | Flow::Trap) => {
            Kind::Control
        }
        "WARPGROUP" | "LDTM" => Kind::Opaque("a tensor-core product"),
        "LDSM" | "MOVM" => Kind::Opaque("a warp's load of a matrix"),
        "TEX" | "TLD" | "TLD4" | "TXD" | "SULD" | "SUATOM" => Kind::Opaque("a texture or surface"),
        "VOTE" | "VOTEU" | "REDUX" | "CREDUX" | "MATCH" | "B2R" => {
            Kind::Opaque("a vote or reduction of many threads")
        }
        _ => Kind::Other,
    }
}

/// Those of the result and of the sources.
fn types_of(op: &sass::Instruction, kind: Kind) -> (Type, Type) {
    let mut named = op.text.modifiers().filter_map(|modifier| match modifier {
        "F16" | "F16_V2" => Some(Type::Float(Float::Half)),
        "BF16" | "BF16_V2" => Some(Type::Float(Float::Brain)),
        "F32" | "TF32" => Some(SINGLE),
        "F64" => Some(DOUBLE),
        _ => None,
    });
    let (first, second) = (named.next(), named.next());
    let half = Type::Float(if op.mnemonic().contains("BF16") { Float::Brain } else { Float::Half });
    let integer = if op.mnemonic().contains(".U") { Type::Unsigned } else { Type::Signed };
    match op.opcode() {
        "F2F" => (first.unwrap_or(SINGLE), second.or(first).unwrap_or(SINGLE)),
        "F2FP" => (half, SINGLE),
        "F2I" => (integer, first.unwrap_or(SINGLE)),
        "I2F" | "I2FP" => (first.unwrap_or(SINGLE), integer),
        "MUFU" | "FRND" if kind == Kind::Arithmetic => (first.unwrap_or(SINGLE), first.unwrap_or(SINGLE)),
        "HMMA" => (first.unwrap_or(SINGLE), second.unwrap_or(half)),
        "HGMMA" => (Type::Untyped, second.unwrap_or(half)),
        "QMMA" => (first.unwrap_or(SINGLE), Type::Untyped),
        "WARPGROUP" => (SINGLE, Type::Untyped),
        "FSETP" | "FSET" | "FCHK" => (Type::Untyped, SINGLE),
        "DSETP" => (Type::Untyped, DOUBLE),
        "HSETP2" | "HSET2" => (Type::Untyped, half),
        "DMMA" => (DOUBLE, DOUBLE),
        _ if matches!(kind, Kind::Atomic { .. }) => (first.unwrap_or_default(), first.unwrap_or_default()),
        _ if kind != Kind::Arithmetic => (Type::Untyped, Type::Untyped),
        opcode if opcode.starts_with('D') => (DOUBLE, DOUBLE),
        opcode if opcode.starts_with('H') => (if first == Some(SINGLE) { SINGLE } else { half }, half),
        _ => (SINGLE, SINGLE),
    }
}

/// Results come first: predicates, then a register, then its carries.
fn result_count(op: &sass::Instruction, kind: Kind, operands: &[&str]) -> usize {
    let predicates =
        |from: usize| operands.iter().skip(from).take(2).take_while(|it| is_predicate(it)).count();
    match op.opcode() {
        _ if matches!(kind, Kind::Store | Kind::Control | Kind::Copy) => 0,
        "RED" | "REDG" => 0,
        "PLOP3" | "UPLOP3" | "FCHK" => predicates(0),
        opcode if opcode.contains("SETP") => predicates(0),
        _ => predicates(0) + 1 + predicates(predicates(0) + 1),
    }
}

/// The bytes in one operand of a move or an access. An access of 32 bytes has two.
fn width(op: &sass::Instruction) -> u8 {
    match op.opcode() {
        "STSM" => op.accesses.first().map_or(4, |rows| rows.lanes / 2) as u8,
        _ => op.size().min(16) as u8,
    }
}

fn special_of(op: &sass::Instruction) -> Option<Special> {
    Some(match op.opcode() {
        "FCHK" => Special::DivisionCheck,
        "MUFU" if op.mnemonic().contains("64H") => Special::Estimate,
        "SHFL" if op.has("BFLY") => Special::ShuffleXor,
        "SHFL" if op.has("DOWN") => Special::ShuffleDown,
        "SHFL" if op.has("UP") => Special::ShuffleUp,
        "LDSM" if op.has("16") && op.text.has_any(&["M88", "MT88"]) => {
            Special::MatrixLoad { is_transposed: op.has("MT88") }
        }
        "STSM" => Special::MatrixStore,
        "UTMASTG" | "UTMAREDG" | "UBLKCP" | "UBLKRED" => Special::BulkStore,
        "WARPGROUP" => Special::ProductWait,
        "PRMT" => Special::Permutation,
        // The tables of an or of two or three sources.
        "LOP3"
            if op
                .operands()
                .iter()
                .rev()
                .nth(1)
                .is_some_and(|it| ["0xee", "0xfa", "0xfc", "0xfe"].contains(it)) =>
        {
            Special::Disjunction
        }
        "FMUL" | "DMUL" | "HMUL2" | "FFMA" | "DFMA" | "HFMA2" | "IMAD" => Special::Product,
        opcode if opcode.contains("MNMX") => Special::Extremum,
        opcode if opcode.contains("ADD") => Special::Sum,
        opcode if opcode.contains("SETP") || matches!(opcode, "FSET" | "HSET2") => {
            Special::Comparison { is_for_equality: op.text.has_any(&["EQ", "NE", "EQU", "NEU"]) }
        }
        _ if op.has("CAS") => Special::CompareAndSwap,
        _ => return None,
    })
}

impl Reader<'_> {
    fn decoded(&self, instruction: &Instruction) -> DecodedInstruction {
        let op = sass::Instruction::parse(&instruction.text);
        let operands = op.operands();
        let mut decoded = DecodedInstruction {
            kind: kind_of(&op, instruction, &operands),
            name: op.mnemonic().into(),
            guard: op.text.guard().and_then(|it| self.condition(it)),
            special: special_of(&op),
            ..DecodedInstruction::default()
        };
        let space = op.accesses.first().and_then(|access| access.space);
        decoded.inner_space = space.filter(|&space| decoded.kind == Kind::Store && space != Space::Global);
        let ty;
        (decoded.result, ty) = types_of(&op, decoded.kind);
        let mut read = operands.get(result_count(&op, decoded.kind, &operands)..).unwrap_or_default();
        match decoded.kind {
            Kind::Move => {
                let size = if op.opcode().starts_with("CS2") && !op.has("32") { 8 } else { width(&op) };
                decoded.sources.extend(read.last().map(|last| self.source(last, ty, size)));
                decoded.address = read.last().map_or(Vec::new(), |last| self.address(last, false));
            }
            Kind::Load | Kind::Store | Kind::Atomic { .. } | Kind::Copy => {
                let is_wide = op.has("E");
                while let Some(place) = read.split_off_first().filter(|it| it.ends_with(']')) {
                    decoded.address.extend(self.address(place, is_wide));
                    if read.first().is_some_and(|next| !next.ends_with(']')) {
                        break;
                    }
                }
                let data = read.iter().filter(|it| !is_predicate(it));
                decoded.sources = data.flat_map(|it| self.words(it, ty, width(&op))).collect();
            }
            Kind::Control => {
                decoded.condition = read.first().and_then(|it| self.condition(it));
                let target = read.iter().filter(|it| !is_predicate(it)).filter_map(|it| it.split(' ').next());
                let size = if op.has("ABS") { 8 } else { 4 };
                let targets = target.map(|it| self.source(it, ty, size));
                decoded.address = targets.filter(|it| !it.registers().is_empty()).collect();
            }
            Kind::Matrix => {
                let (left, right) = if op.has("16816") || op.has("TF32") { (16, 8) } else { (8, 4) };
                let sums = instruction.writes.len().min(16) as u8 * 4;
                let parts = read.iter().zip([(ty, left), (ty, right), (decoded.result, sums)]);
                decoded.sources = parts.flat_map(|(it, (ty, size))| self.words(it, ty, size)).collect();
            }
            _ => {
                if decoded.kind == Kind::Select {
                    decoded.condition = read.split_off_last().and_then(|it| self.condition(it));
                }
                let is_pair = |nth: usize| match op.opcode() {
                    "IMAD" | "UIMAD" => nth == 2 && (op.has("WIDE") || op.has("HI")),
                    "I2F" => op.has("S64") || op.has("U64"),
                    _ => ty == DOUBLE || op.has("64"),
                };
                let read = read.iter().filter(|it| !it.ends_with("PT")).enumerate();
                let sources = read.map(|(nth, it)| self.source(it, ty, if is_pair(nth) { 8 } else { 4 }));
                decoded.sources = sources.collect();
            }
        }
        // ptxas also sets registers to constants with arithmetic on zeros.
        let is_constant = decoded.sources.iter().all(|it| matches!(it.operand, Operand::Immediate(_)));
        if decoded.kind == Kind::Arithmetic && is_constant {
            (decoded.kind, decoded.result) = (Kind::Move, Type::Untyped);
            decoded.sources = vec![Source::new(Operand::Immediate(None), Type::Untyped, 4)];
        }
        decoded
    }

    fn condition(&self, text: &str) -> Option<Condition> {
        let register = *self.registers.get(text.trim_start_matches('!')).filter(|_| is_predicate(text))?;
        Some(Condition { register, negated: text.starts_with('!') })
    }

    /// A wide operand, one element at a time.
    fn words(&self, text: &str, ty: Type, size: u8) -> Vec<Source> {
        let (whole, unit) = (self.source(text, ty, size), if ty == DOUBLE { 8 } else { size.min(4) });
        match whole.registers() {
            [] => vec![Source { size: unit, ..whole }; usize::from(size / unit.max(1))],
            all => {
                let elements = all.chunks(usize::from(unit.div_ceil(4)).max(1));
                elements.map(|it| Source::new(Operand::Registers(it.to_vec()), ty, unit)).collect()
            }
        }
    }

    /// The registers within the last brackets.
    fn address(&self, text: &str, is_wide: bool) -> Vec<Source> {
        let terms = text.strip_suffix(']').and_then(|it| it.rsplit_once('[')).map_or("", |(_, terms)| terms);
        let size = |term: &str| if is_wide && !term.ends_with(".U32") { 8 } else { 4 };
        let sources = terms.split('+').map(|term| self.source(term, Type::Untyped, size(term)));
        sources.filter(|it| !it.registers().is_empty()).collect()
    }

    fn source(&self, text: &str, ty: Type, size: u8) -> Source {
        let bare = text.trim_start_matches(['-', '~', '!', '|']);
        let name = bare.split(['.', '|', ' ']).next().unwrap_or_default();
        let mut source = Source::new(Operand::Immediate(Some(0)), ty, size);
        if let Some(&first) = self.registers.get(name) {
            let last = (first + u32::from(size.div_ceil(4))).min(self.registers.len() as u32);
            source.operand = Operand::Registers((first..last).collect());
            source.negated = text.starts_with('-') && !text.contains('|');
        } else if let Some((bank, offset)) = name.strip_prefix("c[").and_then(|it| it.split_once("][")) {
            let offset =
                offset.trim_end_matches(']').rsplit('+').next().and_then(integer).unwrap_or(0) as u32;
            source.operand = match (integer(bank).unwrap_or(0) as u32, offset.checked_sub(self.parameters)) {
                (0, Some(offset)) if !name.contains('R') => Operand::Parameter(offset),
                (0, None) if offset < 24 && !name.contains('R') => {
                    Operand::Special("the launch's shape".into())
                }
                (number, _) => Operand::Bank { number, offset },
            };
        } else if name == "PR" {
            let all = (0..7).filter_map(|number| self.registers.get(format!("P{number}").as_str()).copied());
            source.operand = Operand::Registers(all.collect());
        } else if name.starts_with("SR_") {
            source.operand = Operand::Special(bare.into());
        } else if !["RZ", "URZ", "SRZ"].contains(&name) {
            source.operand = Operand::Immediate(match (ty, text.trim().replace("QNAN", "NAN").parse()) {
                (Type::Float(float), Ok(number)) => Some(float.encode(number)),
                _ => integer(text),
            });
        }
        match (is_predicate(text), source.float().map(Float::size)) {
            (true, _) => (source.ty, source.size) = (Type::Predicate, 1),
            (_, Some(2)) if text.ends_with(".F32") => source.ty = SINGLE,
            (_, Some(2)) if text.contains(".H1_H1") => (source.size, source.offset) = (2, 2),
            (_, Some(2)) if text.contains(".H0_H0") || source.registers().is_empty() => source.size = 2,
            _ => {}
        }
        source
    }
}

#[cfg(test)]
mod tests {
    use rewarp_trace::history::{Form, Register};

    use super::*;

    /// Register `Rn` has index n, and `Pn` has index 100 + n.
    fn read(text: &str) -> DecodedInstruction {
        let names = (0..100).map(|n| format!("R{n}")).chain((0..7).map(|n| format!("P{n}")));
        let instruction = Instruction {
            function: 0,
            offset: 0,
            text: text.into(),
            writes: vec![],
            clobbers: vec![],
            barrier: false,
        };
        let code = Code {
            form: Form::Sass { sm: 90 },
            image: Vec::new(),
            registers: names.map(|name| Register { name, bits: 32 }).collect(),
            functions: Vec::new(),
            instructions: vec![instruction],
        };
        decoded_instructions(&code, 90).remove(0)
    }

    fn registers(sources: &[Source]) -> Vec<Vec<u32>> {
        sources.iter().map(|it| it.registers().to_vec()).collect()
    }

    #[test]
    fn results_and_carries_are_no_sources() {
        assert_eq!(registers(&read("IADD3 R8, P0, R10, R6, RZ").sources), [vec![10], vec![6], vec![]]);
        assert_eq!(
            registers(&read("IADD3.X R9, R6, R7, RZ, P0, !PT").sources),
            [vec![6], vec![7], vec![], vec![100]]
        );
        assert_eq!(registers(&read("FSETP.GEU.AND P1, PT, |R11|, 1.5, PT").sources), [vec![11], vec![]]);
        assert_eq!(registers(&read("IMAD.WIDE R8, R7, 0x4, R8").sources), [vec![7], vec![], vec![8, 9]]);
    }

    #[test]
    fn a_store_has_an_address_and_data() {
        let store = read("@!P2 STG.E.128 desc[UR4][R2.64+0x10], R4");
        assert_eq!(store.guard, Some(Condition { register: 102, negated: true }));
        assert_eq!(
            (registers(&store.address), registers(&store.sources).concat()),
            (vec![vec![2, 3]], vec![4, 5, 6, 7])
        );
        assert_eq!(registers(&read("ATOMG.E.EXCH.STRONG.GPU PT, RZ, desc[UR4][R2.64], R7").sources), [[7]]);
    }

    #[test]
    fn vectors_of_floats_and_the_widest_accesses_have_all_their_words() {
        let words = |text| registers(&read(text).sources).concat();
        assert_eq!(words("REDG.E.ADD.F32x4.FTZ.RN.STRONG.GPU desc[UR4][R2.64], R4"), [4, 5, 6, 7]);
        assert_eq!(words("STG.E.ENL2.256 desc[UR4][R2.64], R4, R12"), [4, 5, 6, 7, 12, 13, 14, 15]);
        assert_eq!([words("STSM.16.M88.2 [R0], R4").len(), words("STSM.16.M88.4 [R0], R4").len()], [2, 4]);
    }

    #[test]
    fn floating_point_results_have_their_types() {
        for (text, result) in [
            ("HADD2.BF16_V2 R0, R13.H0_H0, -R0.H0_H0", Some(Float::Brain)),
            ("HADD2.F32 R0, -RZ, R1.H1_H1", Some(Float::Single)),
            ("F2F.F32.F64 R0, R2", Some(Float::Single)),
            ("DFMA R14, -R12, R2, 1", Some(Float::Double)),
            ("F2FP.F16.F32.PACK_AB R0, RZ, R0", Some(Float::Half)),
            ("HFMA2.MMA R5, -RZ, RZ, +QNAN , +QNAN", None),
            ("FSEL R5, R4, -INF , P0", None),
        ] {
            assert_eq!(read(text).float_result(), result, "{text}");
        }
        assert_eq!(read("FMUL R0, R1, c[0x0][0x218]").sources[1].operand, Operand::Parameter(8));
    }
}
