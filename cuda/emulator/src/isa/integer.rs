//! Integer arithmetic.

use super::decoder::Decoder;
use super::frame::CARRY;
use super::types::{Class, Type};
use crate::run::{Source, Target};

const S32: Type = Type::new(Class::Signed, 32);

/// Where the carry comes from and where it goes.
fn carry(d: &mut Decoder) -> (Option<Source>, Option<Target>) {
    (d.opcode().ends_with('c').then_some(Source::row(CARRY)), d.flag("cc").then_some(Target::row(CARRY)))
}

/// The flag is the adder's carry, so a subtraction sets it if it does *not* borrow.
fn sum(ty: Type, a: u64, b: u64, carry: u64) -> [u64; 2] {
    let total = u128::from(a & ty.mask()) + u128::from(b & ty.mask()) + u128::from(carry & 1);
    [total as u64, (total >> ty.bits) as u64]
}

pub fn add(d: &mut Decoder) -> Option<()> {
    let (subtract, saturate) = (d.opcode().starts_with("sub"), d.flag("sat"));
    let (ty, (carry_in, carry_out)) = (d.take_type().filter(|ty| ty.is_integer())?, carry(d));
    let (target, [a, b]) = (d.target()?, d.sources(ty)?);
    if carry_in.is_some() || carry_out.is_some() {
        let carry_in = carry_in.unwrap_or(d.constant(subtract.into()));
        let targets = [target, carry_out.unwrap_or(Target::NONE)];
        d.scalars(targets, [a, b, carry_in], move |[a, b, carry]| {
            sum(ty, a, if subtract { !b } else { b }, carry)
        });
    } else if saturate || ty.count > 1 {
        d.scalar(target, [a, b], move |values| {
            ty.each(values, |[a, b]| {
                let exact = ty.integer(a) + if subtract { -ty.integer(b) } else { ty.integer(b) };
                (if saturate { ty.saturate(exact) } else { exact }) as u64
            })
        });
    } else {
        match (ty.bits, subtract) {
            (64, false) => d.halves(target, [a, b], |[a, b]| {
                let low = a[0].wrapping_add(b[0]);
                [low, a[1].wrapping_add(b[1]).wrapping_add((low < a[0]).into())]
            }),
            (64, true) => d.wide(target, [a, b], |[a, b]| a.wrapping_sub(b)),
            (_, false) => d.words(target, [a, b], |[a, b]| a.wrapping_add(b)),
            (_, true) => d.words(target, [a, b], |[a, b]| a.wrapping_sub(b)),
        }
    }
    Some(())
}

pub fn multiply(d: &mut Decoder) -> Option<()> {
    let (part, saturate, ty) =
        (d.one_of(&["lo", "hi", "wide"]).unwrap_or("lo"), d.flag("sat"), d.take_integer()?);
    let ((carry_in, carry_out), short) = (carry(d), d.opcode().ends_with("24"));
    let result = Type { bits: if part == "wide" { ty.bits * 2 } else { ty.bits }, ..ty };
    let target = d.target().filter(|_| result.bits <= 64)?;
    let [a, b, c] = match d.opcode().starts_with("mad") {
        true => d.typed_sources([ty, ty, result])?,
        false => d.sources(ty).map(|[a, b]| [a, b, Source::ZERO])?,
    };
    let plain = !short && !saturate && carry_in.is_none() && carry_out.is_none();
    match (part, ty.bits) {
        ("lo", ..=32) if plain => d.words(target, [a, b, c], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ("lo", _) if plain => d.wide(target, [a, b, c], |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        ("wide", 32) if plain && ty.is_signed() => {
            d.wide(target, [a, b, c], |[a, b, c]| {
                ((i64::from(a as i32) * i64::from(b as i32)) as u64).wrapping_add(c)
            });
        }
        ("wide", 32) if plain => {
            d.wide(target, [a, b, c], |[a, b, c]| {
                (u64::from(a as u32) * u64::from(b as u32)).wrapping_add(c)
            });
        }
        ("hi", 32) if plain => {
            let signed = u32::from(ty.is_signed()).wrapping_neg();
            d.words(target, [a, b, c], move |[a, b, c]| {
                let high = ((u64::from(a) * u64::from(b)) >> 32) as u32;
                let excess = ((a as i32 >> 31) as u32 & b).wrapping_add((b as i32 >> 31) as u32 & a);
                high.wrapping_sub(excess & signed).wrapping_add(c)
            });
        }
        _ => {
            let factor = if short { Type { bits: 24, ..ty } } else { ty };
            let shift = match part {
                "hi" if short => 16,
                "hi" => ty.bits,
                _ => 0,
            };
            let targets = [target, carry_out.unwrap_or(Target::NONE)];
            d.scalars(targets, [a, b, c, carry_in.unwrap_or(Source::ZERO)], move |[a, b, c, carry]| {
                let product = (factor.integer(a).wrapping_mul(factor.integer(b)) >> shift) as u64;
                match saturate {
                    true => [S32.saturate(S32.integer(product) + S32.integer(c)) as u64, 0],
                    false => sum(result, product, c, carry),
                }
            });
        }
    }
    Some(())
}

/// Dividing by zero gives all ones, as on an H100.
pub fn divide(d: &mut Decoder) -> Option<()> {
    let (remainder, ty) = (d.opcode() == "rem", d.take_integer()?);
    d.compute([ty; 2], move |[a, b]| {
        let (a, b) = (ty.integer(a) as u64, ty.integer(b) as u64);
        match (b, ty.is_signed(), remainder) {
            (0, ..) => u64::MAX,
            (_, true, false) => (a as i64).wrapping_div(b as i64) as u64,
            (_, true, true) => (a as i64).wrapping_rem(b as i64) as u64,
            (_, false, false) => a / b,
            (_, false, true) => a % b,
        }
    })
}

pub fn extreme(d: &mut Decoder) -> Option<()> {
    let (largest, relu, ty) =
        (d.opcode() == "max", d.flag("relu"), d.take_type().filter(|ty| ty.is_integer())?);
    let (target, sources) = (d.target()?, d.sources(ty)?);
    if ty.bits == 32 && !relu {
        // Flipping these bits turns each of the four orders into that of an unsigned minimum.
        let flip = u32::from(ty.is_signed()) << 31 ^ u32::from(largest).wrapping_neg();
        d.words(target, sources, move |[a, b]| (a ^ flip).min(b ^ flip) ^ flip);
        return Some(());
    }
    d.scalar(target, sources, move |values| {
        ty.each(values, |[a, b]| {
            let chosen =
                if largest { ty.integer(a).max(ty.integer(b)) } else { ty.integer(a).min(ty.integer(b)) };
            (if relu { chosen.max(0) } else { chosen }) as u64
        })
    });
    Some(())
}

pub fn magnitude(d: &mut Decoder) -> Option<()> {
    let ty = d.take_integer()?;
    if d.opcode() == "sad" {
        return d.compute([ty; 3], move |[a, b, c]| {
            (ty.integer(a).abs_diff(ty.integer(b)) as u64).wrapping_add(c)
        });
    }
    let (target, sources) = (d.target()?, d.sources(ty)?);
    let (always, sign) = (d.opcode() == "neg", 1 << (ty.bits - 1));
    d.wide(target, sources, move |[a]| if always || a & sign != 0 { a.wrapping_neg() } else { a });
    Some(())
}

pub fn dot(d: &mut Decoder) -> Option<()> {
    let terms = if d.opcode() == "dp4a" { 4 } else { 2 };
    let skipped = if terms == 2 && d.one_of(&["lo", "hi"])? == "hi" { 16 } else { 0 };
    let (left, right) =
        (Type { bits: 32 / terms, ..d.take_integer()? }, Type { bits: 8, ..d.take_integer()? });
    d.compute([Type::B32; 3], move |[a, b, c]| {
        let term =
            |n| left.integer(a >> (n * left.bits)) as i64 * right.integer(b >> (skipped + n * 8)) as i64;
        c.wrapping_add_signed((0..terms).map(term).sum())
    })
}
