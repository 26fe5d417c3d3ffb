//! Which registers an instruction writes. Its text names only the first of a wide result.
//!
//! nvdisasm's life ranges know the widths, but it refuses to give them for cubins of an older toolkit and
//! for kernels with 255 registers. So they are worked out here, and the tests compare the two. Listing a
//! register too many is harmless, since its true value is logged.

use super::{Instruction, Register};

pub fn of(instruction: &Instruction, operands: &[&str]) -> Vec<Register> {
    let opcode = instruction.opcode();
    if let Some(predicate) = [("R2P", Register::Predicate(0)), ("UR2UP", Register::UniformPredicate(0))]
        .iter()
        .find(|it| it.0 == opcode)
    {
        let mask = operands.last().and_then(|last| u32::from_str_radix(last.strip_prefix("0x")?, 16).ok());
        return (0..7)
            .filter(|bit| mask.is_none_or(|mask| mask >> bit & 1 == 1))
            .map(|bit| predicate.1.plus(bit))
            .collect();
    }
    // Results come first: predicates, then a register, then its carries.
    let mut named = operands.iter().map_while(|operand| Register::parse(operand)).peekable();
    let mut results: Vec<_> = std::iter::from_fn(|| named.next_if(|it| it.is_predicate())).take(2).collect();
    let (registers, carries) = match opcode {
        "FCHK" | "PLOP3" | "UPLOP3" | "BAR" | "USETMAXREG" => (0, 0),
        _ if opcode.ends_with("SETP") || opcode.ends_with("SETP2") => (0, 0),
        "VOTE" | "VOTEU" if !results.is_empty() => {
            return results.into_iter().take(1).filter(is_variable).collect();
        }
        "VOTE" | "VOTEU" => (1, 1),
        "TEX" | "TLD" | "TLD4" | "TXD" | "TXQ" | "TMML" => (2, 0),
        _ if instruction.size() == 32 => (2, 0),
        _ => (1, 2),
    };
    for first in named.by_ref().take(registers).collect::<Vec<_>>() {
        // A wide result begins at a multiple of its width, or of four.
        let aligned = if first.number() % 4 == 0 { u8::MAX } else { 2 - first.number() % 2 };
        results.extend((0..width(instruction).min(aligned)).map(|word| first.plus(word)));
    }
    results.extend(named.take(carries).take_while(|it| it.is_predicate()));
    results.retain(is_variable);
    results
}

fn is_variable(register: &Register) -> bool {
    register.constant_value().is_none()
}

/// In registers.
fn width(instruction: &Instruction) -> u8 {
    let modifiers: Vec<_> = instruction.text.modifiers().collect();
    let pair_if = |is_wide: bool| 1 + u8::from(is_wide);
    let shape =
        modifiers.iter().copied().find(|it| it.starts_with(|c: char| c.is_ascii_digit())).unwrap_or("");
    let first_float = modifiers.iter().copied().find(|it| ["F16", "BF16", "F32", "F64"].contains(it));
    match instruction.opcode() {
        "LD" | "LDG" | "LDS" | "LDL" | "LDC" | "ULDC" | "LDCU" | "ATOM" | "ATOMG" | "ATOMS" | "SUATOM" => {
            instruction.size().div_ceil(4).min(4) as u8
        }
        "LDTM" => {
            let repeats = modifiers.iter().find_map(|it| it.strip_prefix('x')?.parse().ok()).unwrap_or(1_u8);
            repeats.saturating_mul(match shape {
                "16dp128bit" => 2,
                "16dp256bit" => 4,
                _ => 1,
            })
        }
        "IMNMX" | "UIMNMX" => pair_if(instruction.size() == 8),
        "FADD2" | "FMUL2" | "FFMA2" => 2,
        "LDSM" => {
            if instruction.has("4") {
                4
            } else {
                pair_if(instruction.has("2"))
            }
        }
        "DADD" | "DMUL" | "DFMA" | "DMNMX" | "LEPC" | "GETLMEMBASE" | "SYNCS" => 2,
        "TEX" | "TLD" | "TLD4" | "TXD" | "TXQ" | "TMML" => 2,
        "SULD" => {
            if instruction.has("P") {
                4
            } else {
                instruction.size().div_ceil(4) as u8
            }
        }
        "CS2R" | "CS2UR" => pair_if(!instruction.has("32")),
        // The result's type is named first.
        "F2F" | "I2F" | "FRND" => pair_if(first_float == Some("F64")),
        "F2I" => pair_if(instruction.has("S64") || instruction.has("U64")),
        "DMMA" => {
            if shape.starts_with("16") {
                8
            } else {
                4
            }
        }
        "IMMA" | "BMMA" => {
            if shape.starts_with("16") {
                4
            } else {
                2
            }
        }
        "HMMA" | "QMMA" | "OMMA" => {
            if first_float == Some("F16") {
                2
            } else {
                4
            }
        }
        // A 64xNxK product is spread over 128 threads.
        _ if instruction.is_asynchronous_product() => {
            let columns: u16 = shape.split('x').nth(1).and_then(|columns| columns.parse().ok()).unwrap_or(0);
            (columns / if first_float == Some("F16") { 4 } else { 2 }) as u8
        }
        _ => pair_if(instruction.has("WIDE") || instruction.has("64")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_move_to_predicates_writes_those_in_its_mask() {
        assert_eq!(
            Instruction::parse("@!P4 R2P PR, R39.B1, 0x5").writes,
            [Register::Predicate(0), Register::Predicate(2)]
        );
        assert_eq!(Instruction::parse("R2P PR, R39").writes.len(), 7);
    }

    #[test]
    fn a_warpgroup_product_writes_half_as_many_registers_as_it_has_columns() {
        let writes = Instruction::parse("HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24, gsb0").writes;
        assert_eq!(writes, (24..152).map(Register::General).collect::<Vec<_>>());
    }
}
