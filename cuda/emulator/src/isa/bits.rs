//! Logic, shifts and bit fields.

use rewarp_image::ptx::Operand;

use super::decoder::Decoder;
use super::types::Type;
use crate::run::{Source, Target};

/// `and`, `or` or `xor` of low words.
pub fn combine(d: &mut Decoder, operation: &str, target: Target, sources: [Source; 2]) {
    match operation {
        "and" => d.words(target, sources, |[a, b]| a & b),
        "or" => d.words(target, sources, |[a, b]| a | b),
        _ => d.words(target, sources, |[a, b]| a ^ b),
    }
}

pub fn logic(d: &mut Decoder) -> Option<()> {
    let ty = d.take_type().filter(|&ty| ty == Type::PRED || ty.is_integer())?;
    if d.opcode() == "cnot" {
        return d.compute([ty], move |[a]| (a & ty.mask() == 0).into());
    }
    let target = d.target()?;
    let (operation, [a, b]) = match d.opcode() {
        "lop3" => {
            let (&Operand::Integer(table), [a, b, c, _]) = (d.operand(4)?, d.sources(ty)?) else {
                return None;
            };
            let entries: [u32; 8] = std::array::from_fn(|index| (table as u32 >> index & 1).wrapping_neg());
            d.words(target, [a, b, c], move |[a, b, c]| {
                let pick = |by: u32, yes: u32, no: u32| by & yes | !by & no;
                let by_c = |at: usize| pick(c, entries[at + 1], entries[at]);
                pick(a, pick(b, by_c(6), by_c(4)), pick(b, by_c(2), by_c(0)))
            });
            return Some(());
        }
        "not" => ("xor", [d.sources::<1>(ty)?[0], d.constant(ty.mask())]),
        operation => (operation, d.sources(ty)?),
    };
    combine(d, operation, target, [a, b]);
    if ty.bits == 64 {
        combine(d, operation, Target::row(target.high), [Source::row(a.high), Source::row(b.high)]);
    }
    Some(())
}

pub fn shift(d: &mut Decoder) -> Option<()> {
    let (ty, target) = (d.take_integer()?, d.target()?);
    if d.opcode() == "shf" {
        let (left, clamp) = (d.one_of(&["l", "r"])? == "l", d.one_of(&["clamp", "wrap"])? == "clamp");
        let sources = d.sources(ty)?;
        d.words(target, sources, move |[low, high, by]| {
            let by = if clamp { by.min(32) } else { by % 32 };
            let right = if left { 32 - by } else { by };
            low.unbounded_shr(right) | high.unbounded_shl(32 - right)
        });
        return Some(());
    }
    let [value, by] = d.typed_sources([ty, Type::B32])?;
    let sources = [d.extended(value, ty), by];
    match (d.opcode(), ty.is_signed(), ty.bits) {
        ("shl", _, 64) => d.halves(target, sources, |[[low, high], [by, _]]| {
            let carried = low.unbounded_shr(32u32.wrapping_sub(by)) | low.unbounded_shl(by.wrapping_sub(32));
            [low.unbounded_shl(by), high.unbounded_shl(by) | carried]
        }),
        ("shl", ..) => d.words(target, sources, |[a, by]| a.unbounded_shl(by)),
        (_, false, 64) => d.wide(target, sources, |[a, by]| a.unbounded_shr(by as u32)),
        (_, false, _) => d.words(target, sources, |[a, by]| a.unbounded_shr(by)),
        (_, true, 64) => d.wide(target, sources, |[a, by]| (a as i64 >> by.min(63)) as u64),
        (_, true, _) => d.words(target, sources, |[a, by]| (a as i32 >> by.min(31)) as u32),
    }
    Some(())
}

pub fn count(d: &mut Decoder) -> Option<()> {
    let ty = d.take_integer()?;
    let unused = 64 - ty.bits;
    match d.opcode() {
        "fns" => d.compute([ty; 3], |[mask, base, offset]| {
            nth_set_bit(mask as u32, base as u32, offset as i32).into()
        }),
        "popc" => {
            let (target, sources) = (d.target()?, d.sources(ty)?);
            d.wide(target, sources, |[a]| a.count_ones().into());
            Some(())
        }
        "clz" => d.compute([ty], move |[a]| (a << unused).leading_zeros().min(ty.bits).into()),
        "brev" => d.compute([ty], move |[a]| a.reverse_bits() >> unused),
        _ => {
            let as_shift = d.flag("shiftamt");
            d.compute([ty], move |[a]| {
                let value = ty.integer(a);
                let highest = (value ^ value >> 127).checked_ilog2();
                highest.map_or(u32::MAX, |bit| if as_shift { ty.bits - 1 - bit } else { bit }).into()
            })
        }
    }
}

fn nth_set_bit(mask: u32, base: u32, offset: i32) -> u32 {
    let (is_set, skipped) =
        (|bit: &u32| mask.unbounded_shr(*bit) & 1 != 0, offset.unsigned_abs().saturating_sub(1));
    let found = match offset {
        0 => Some(base).filter(is_set),
        1.. => (base..32).filter(is_set).nth(skipped as usize),
        _ => (0..=base.min(31)).rev().filter(is_set).nth(skipped as usize),
    };
    found.unwrap_or(u32::MAX)
}

fn ones(count: u64) -> u64 {
    !u64::MAX.unbounded_shl(count.min(64) as u32)
}

pub fn field(d: &mut Decoder) -> Option<()> {
    let (clamp, ty) = (d.one_of(&["clamp", "wrap"]) == Some("clamp"), d.take_integer()?);
    let (bits, limit) = (u64::from(ty.bits), move |n: u64| if clamp { n.min(32) } else { n % 32 });
    // The manual says that only the low byte of a position counts, which holds for the 32-bit forms alone.
    let position = if bits == 64 { u64::MAX } else { 0xff };
    match d.opcode() {
        "bfe" => d.compute([ty, Type::B32, Type::B32], move |[a, start, len]| {
            let (start, len) = (start & position, len & position);
            let field = (ty.integer(a) >> start.min(bits)) as u64;
            let negative = ty.is_signed() && len > 0 && field >> (len - 1).min(63) & 1 != 0;
            if negative { field | !ones(len) } else { field & ones(len) }
        }),
        "bfi" => d.compute([ty, ty, Type::B32, Type::B32], move |[field, into, start, len]| {
            let (start, len) = ((start & position) as u32, len & position);
            let mask = ones(len).unbounded_shl(start);
            into & !mask | field.unbounded_shl(start) & mask
        }),
        "bmsk" => d.compute([ty; 2], move |[start, len]| ones(limit(len)) << limit(start)),
        _ => d.compute([ty; 2], move |[a, len]| match limit(len) {
            0 => 0,
            len => Type { bits: len as u32, ..ty }.integer(a) as u64,
        }),
    }
}

pub fn permute(d: &mut Decoder) -> Option<()> {
    // Each mode's selectors, by the low two bits of the control operand.
    let selectors: Option<[u64; 4]> = d.take(|mode| match mode {
        "f4e" => Some([0x3210, 0x4321, 0x5432, 0x6543]),
        "b4e" => Some([0x5670, 0x6701, 0x7012, 0x0123]),
        "rc8" => Some([0x0000, 0x1111, 0x2222, 0x3333]),
        "ecl" => Some([0x3210, 0x3211, 0x3222, 0x3333]),
        "ecr" => Some([0x0000, 0x1110, 0x2210, 0x3210]),
        "rc16" => Some([0x1010, 0x3232, 0x1010, 0x3232]),
        _ => None,
    });
    let ty = d.take_integer()?;
    d.compute([ty; 3], move |[a, b, control]| {
        let (bytes, control) =
            ((b << 32 | a).to_le_bytes(), selectors.map_or(control, |all| all[control as usize % 4]));
        let byte = |selector: u64| match bytes[selector as usize % 8] {
            byte if selector & 8 != 0 => (byte as i8 >> 7) as u8,
            byte => byte,
        };
        u32::from_le_bytes([0, 4, 8, 12].map(|shift| byte(control >> shift))).into()
    })
}
