//! The video instructions, which the SIMD intrinsics and CUB use.

use rewarp_image::ptx::Operand;

use super::compare::Relation;
use super::decoder::Decoder;
use super::types::{Class, Type};
use crate::run::Source;

/// An operand, and the selector after its dot.
fn split<'o, 'a>(operand: &'o Operand<'a>) -> (&'o Operand<'a>, Option<&'a str>) {
    if let Operand::Part(whole, part) = operand { (whole, Some(part)) } else { (operand, None) }
}

/// The width of a selector's elements, and their numbers from the lowest.
fn selection(selector: &str) -> Option<(u32, Vec<u32>)> {
    let (letter, digits) = selector.split_at_checked(1)?;
    let numbers = digits.chars().rev().map(|digit| digit.to_digit(8)).collect::<Option<_>>()?;
    Some(([("b", 8), ("h", 16)].iter().find(|(known, _)| *known == letter)?.1, numbers))
}

type Binary = Box<dyn Fn(i128, i128) -> i128 + Send + Sync>;

fn binary(d: &mut Decoder, name: &str) -> Option<Binary> {
    Some(match name {
        "add" => Box::new(|a, b| a + b),
        "sub" => Box::new(|a, b| a - b),
        "absdiff" => Box::new(|a, b| (a - b).abs()),
        "min" => Box::new(i128::min),
        "max" => Box::new(i128::max),
        "avrg" => Box::new(|a, b| (a + b + i128::from(a + b >= 0)) >> 1),
        "set" => {
            let relation = d.take(Relation::from_name)?;
            Box::new(move |a, b| relation.holds(a, b).into())
        }
        "shl" | "shr" => {
            let (left, clamp) = (name == "shl", d.one_of(&["clamp", "wrap"])? == "clamp");
            Box::new(move |a, by| {
                let by = if clamp { by.clamp(0, 32) } else { by & 31 };
                if left { a << by } else { a >> by }
            })
        }
        _ => return None,
    })
}

pub fn operation(d: &mut Decoder) -> Option<()> {
    let name = d.opcode().strip_prefix('v')?;
    let (name, count) =
        [("2", 2), ("4", 4), ("", 1)].iter().find_map(|(end, n)| Some((name.strip_suffix(end)?, *n)))?;
    let (function, saturate) = (binary(d, name)?, d.flag("sat"));
    let second = match d.one_of(&["add", "min", "max"]) {
        Some(second) => Some(binary(d, second)?),
        None => None,
    };
    let result = if name == "set" { Type::new(Class::Unsigned, 32) } else { d.take_integer()? };
    let types = [result, d.take_integer()?, d.take_integer()?];
    let operands = [d.operand(0)?, d.operand(1)?, d.operand(2)?].map(split);
    let rest = if d.operand(3).is_some() { d.source(3, result)? } else { Source::ZERO };
    let target = d.target_of(operands[0].0)?;
    let sources = [d.source_of(operands[1].0, result)?, d.source_of(operands[2].0, result)?, rest];

    // For each of the three: an element's type, and where the elements are. The SIMD forms choose their
    // inputs from both registers side by side, and the scalar forms are one element wide.
    let mut fields = Vec::new();
    for (index, ((_, selector), ty)) in operands.into_iter().zip(types).enumerate() {
        let second_register = if index == 2 { 32 } else { 0 };
        let (bits, shifts): (_, Vec<_>) = match selector {
            None => (32 / count, (0..count).map(|n| second_register + n * 32 / count).collect()),
            Some(selector) => {
                let (bits, numbers) = selection(selector)?;
                let first = if count == 1 { second_register } else { 0 };
                (bits, numbers.iter().map(|n| first + n * bits).collect())
            }
        };
        let fits = shifts.iter().all(|shift| shift + bits <= if index == 0 { 32 } else { 64 });
        (fits && (index == 0 || shifts.len() == count as usize)).then_some(())?;
        fields.push((Type { bits, ..ty }, shifts));
    }
    d.scalar(target, sources, move |[a, b, c]| {
        let (out, shifts) = &fields[0];
        shifts.iter().fold(c, |merged, &shift| {
            let element = (shift * count / 32) as usize;
            let [a, b] =
                [&fields[1], &fields[2]].map(|(ty, shifts)| ty.integer((b << 32 | a) >> shifts[element]));
            let value = if saturate { out.saturate(function(a, b)) } else { function(a, b) };
            match &second {
                Some(second) => second(value, result.integer(merged)) as u64,
                None => merged & !(out.mask() << shift) | (value as u64 & out.mask()) << shift,
            }
        })
    });
    Some(())
}
