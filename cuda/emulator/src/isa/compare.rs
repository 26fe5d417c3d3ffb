//! Comparison and selection.

use super::bits::combine;
use super::decoder::Decoder;
use super::float::{FloatMode, single};
use super::format::{F32, F64, Rounding};
use super::types::Type;
use crate::run::{Source, Target};

/// The outcomes for which a comparison holds, each as 0 or 1: less, equal, greater, unordered.
#[derive(Clone, Copy)]
pub struct Relation([u32; 4]);

impl Relation {
    pub fn from_name(name: &str) -> Option<Relation> {
        let (ordered, unordered) =
            name.strip_suffix('u').filter(|o| o.len() == 2).map_or((name, 0), |o| (o, 1));
        Some(Relation(match ordered {
            "eq" => [0, 1, 0, unordered],
            "ne" => [1, 0, 1, unordered],
            "lt" | "lo" => [1, 0, 0, unordered],
            "le" | "ls" => [1, 1, 0, unordered],
            "gt" | "hi" => [0, 0, 1, unordered],
            "ge" | "hs" => [0, 1, 1, unordered],
            "num" => [1, 1, 1, 0],
            "nan" => [0, 0, 0, 1],
            _ => return None,
        }))
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> u32 {
        let Relation([less, equal, greater, unordered]) = self;
        let outcome = if a < b { less } else { unordered };
        let outcome = if a == b { equal } else { outcome };
        if a > b { greater } else { outcome }
    }
}

/// Compares one element of each source.
fn test(
    d: &mut Decoder,
    relation: Relation,
    ty: Type,
    flush: bool,
    element: u32,
    target: Target,
    [a, b]: [Source; 2],
) {
    match ty.format() {
        Some(F32) if !flush => d.words(target, [a, b], move |[a, b]| relation.holds(single(a), single(b))),
        Some(F64) => {
            d.wide(target, [a, b], move |[a, b]| relation.holds(f64::from_bits(a), f64::from_bits(b)).into())
        }
        Some(format) => {
            let mode = FloatMode { format, flush, rounding: Rounding::Nearest, saturate: false, relu: false };
            let value = move |bits: u64| mode.input(bits >> (element * ty.bits) & ty.mask());
            d.scalar(target, [a, b], move |[a, b]| relation.holds(value(a), value(b)).into());
        }
        None if ty.bits == 64 => {
            let flip = u64::from(ty.is_signed()) << 63;
            d.wide(target, [a, b], move |[a, b]| relation.holds(a ^ flip, b ^ flip).into());
        }
        None => {
            let (kept, flip) = (ty.mask() as u32, u32::from(ty.is_signed()) << (ty.bits - 1));
            d.words(target, [a, b], move |[a, b]| relation.holds(a & kept ^ flip, b & kept ^ flip));
        }
    }
}

pub fn compare(d: &mut Decoder) -> Option<()> {
    let (relation, operation, flush) =
        (d.take(Relation::from_name)?, d.one_of(&["and", "or", "xor"]), d.flag("ftz"));
    let result = if d.opcode() == "set" { d.take_type()? } else { Type::PRED };
    let ty = d.take_type().filter(|ty| (16..=64).contains(&ty.bits))?;
    let (target, second) = d.target_pair()?;
    let (sources, other) = match operation {
        Some(_) => d.typed_sources([ty, ty, Type::PRED]).map(|[a, b, c]| ([a, b], c))?,
        None => (d.sources(ty)?, Source::ZERO),
    };
    if result == Type::PRED && operation.is_none() && second.is_none() {
        test(d, relation, ty, flush, 0, target, sources);
        return Some(());
    }
    // The second outcome is that of the second element, or else the opposite of the first.
    let outcomes = [d.scratch(), d.scratch()];
    test(d, relation, ty, flush, 0, outcomes[0], sources);
    match ty.count {
        1 => d.words(outcomes[1], [outcomes[0].into()], |[first]| first ^ 1),
        _ => test(d, relation, ty, flush, 1, outcomes[1], sources),
    }
    for outcome in outcomes {
        combine(d, operation.unwrap_or("or"), outcome, [outcome.into(), other]);
    }
    if result == Type::PRED {
        d.copy(target, outcomes[0].into());
        second.into_iter().for_each(|second| d.copy(second, outcomes[1].into()));
        return Some(());
    }
    let all_ones = if ty.count == 2 { 0xffff } else { u32::MAX };
    let truth = result.format().map_or(all_ones, |format| format.round(1.0, Rounding::Nearest) as u32);
    let upper_truth = if ty.count == 2 { truth << 16 } else { 0 };
    d.words(target, outcomes.map(Source::from), move |[low, high]| {
        low.wrapping_mul(truth) | high.wrapping_mul(upper_truth)
    });
    Some(())
}

pub fn select(d: &mut Decoder) -> Option<()> {
    let (flush, ty, target) = (d.flag("ftz"), d.take_type()?, d.target()?);
    let by = if d.opcode() == "slct" { d.take_type().filter(|by| by.bits == 32)? } else { Type::PRED };
    let [a, b, mut condition] = d.typed_sources([ty, ty, by])?;
    if by != Type::PRED {
        let not_negative = d.scratch();
        test(d, Relation::from_name("ge")?, by, flush, 0, not_negative, [condition, Source::ZERO]);
        condition = not_negative.into();
    }
    match ty.bits {
        64 => d.halves(target, [a, b, condition], |[a, b, [c, _]]| if c != 0 { a } else { b }),
        _ => d.words(target, [a, b, condition], |[a, b, c]| if c != 0 { a } else { b }),
    }
    Some(())
}

pub fn classify(d: &mut Decoder) -> Option<()> {
    let class = d.one_of(&["finite", "infinite", "number", "notanumber", "normal", "subnormal"])?;
    let ty = d.take_type()?;
    let format = ty.format()?;
    // The manual counts zero as normal.
    let belongs: fn(f64, bool) -> bool = match class {
        "finite" => |value, _| value.is_finite(),
        "infinite" => |value, _| value.is_infinite(),
        "number" => |value, _| !value.is_nan(),
        "notanumber" => |value, _| value.is_nan(),
        "normal" => |value, subnormal| value.is_finite() && !subnormal,
        _ => |_, subnormal| subnormal,
    };
    d.compute([ty], move |[a]| belongs(format.value(a), format.flush(a) != a).into())
}
