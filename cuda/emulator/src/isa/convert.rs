//! `cvt`.

use super::decoder::Decoder;
use super::float::{FloatMode, QUIET, canonical, single};
use super::format::{BF16, F16, F32, F64, Format, Rounding, TF32, power_of_two};
use super::types::Type;
use crate::run::Target;

pub fn convert(d: &mut Decoder) -> Option<()> {
    let (packs, to, from, target) = (d.flag("pack"), d.take_type()?, d.take_type()?, d.target()?);
    if to.bits > 64 || from.bits > 64 {
        return None;
    }
    let to_integer = d.take(|modifier| Rounding::from_name(modifier.strip_suffix('i')?));
    match (to.format(), from.format()) {
        _ if packs => pack(d, target, to, from),
        (None, None) => between_integers(d, target, to, from),
        (None, Some(_)) => from_float(d, target, to, from, to_integer?),
        (Some(format), None) => from_integer(d, target, format, from),
        (Some(_), Some(_)) => between_floats(d, target, to, from, to_integer),
    }
}

/// A result narrower than its register is extended as its own type says.
fn between_integers(d: &mut Decoder, target: Target, to: Type, from: Type) -> Option<()> {
    let (saturate, [source]) = (d.flag("sat"), d.sources(from)?);
    if saturate {
        d.scalar(target, [source], move |[a]| to.saturate(from.integer(a)) as u64);
    } else if from.bits == 64 && to.bits == 64 {
        d.copy(target, source);
    } else if to.bits <= from.bits {
        d.extend_into(target, source, to);
    } else if to.bits == 64 || to.is_signed() || !from.is_signed() {
        d.extend_into(target, source, from);
    } else {
        let source = d.extended(source, from);
        d.extend_into(target, source, to);
    }
    Some(())
}

fn pack(d: &mut Decoder, target: Target, to: Type, from: Type) -> Option<()> {
    d.flag("sat").then_some(())?;
    let sources = match d.take_type() {
        Some(rest) => d.typed_sources([from, from, rest])?,
        None => d.sources(from).map(|[a, b]| [a, b, b])?,
    };
    let field = move |value| to.saturate(from.integer(value)) as u64 & to.mask();
    d.scalar(target, sources, move |[a, b, rest]| {
        (rest.unbounded_shl(to.bits) | field(a)).unbounded_shl(to.bits) | field(b)
    });
    Some(())
}

fn from_float(d: &mut Decoder, target: Target, to: Type, from: Type, rounding: Rounding) -> Option<()> {
    let format = from.format()?;
    let (mode, sources) = (FloatMode::take(d, format), d.sources(from)?);
    if (format, to.bits, to.is_signed(), rounding) == (F32, 32, true, Rounding::Zero) && !target.is_wide() {
        d.words(target, sources, |[a]| single(a) as i32 as u32);
        return Some(());
    }
    let nan = if format == F64 || to.bits == 64 { to.integer(1 << (to.bits - 1)) } else { 0 };
    d.scalar(target, sources, move |[a]| {
        let value = rounding.to_integer(mode.input(a & from.mask()));
        let whole = if value < 0.0 { (value as i64).into() } else { (value as u64).into() };
        (if value.is_nan() { nan } else { to.saturate(whole) }) as u64
    });
    Some(())
}

fn from_integer(d: &mut Decoder, target: Target, format: Format, from: Type) -> Option<()> {
    let (mode, sources) = (FloatMode::take(d, format), d.sources(from)?);
    match (format, from.bits, mode.rounding, mode.saturate) {
        (F32, 32, Rounding::Nearest, false) if from.is_signed() => {
            d.words(target, sources, |[a]| (a as i32 as f32).to_bits())
        }
        (F32, 32, Rounding::Nearest, false) => d.words(target, sources, |[a]| (a as f32).to_bits()),
        _ => d.scalar(target, sources, move |[a]| {
            let (negative, magnitude) = (from.integer(a) < 0, from.integer(a).unsigned_abs() as u64);
            let size = match (64 - magnitude.leading_zeros()).checked_sub(format.fraction_bits + 1) {
                Some(dropped @ 1..) => {
                    mode.rounding.shorten(magnitude, dropped, negative) as f64 * power_of_two(dropped as i32)
                }
                _ => magnitude as f64,
            };
            mode.output(if negative { -size } else { size })
        }),
    }
    Some(())
}

fn between_floats(
    d: &mut Decoder,
    target: Target,
    to: Type,
    from: Type,
    to_integer: Option<Rounding>,
) -> Option<()> {
    let (mode, finite) = (FloatMode::take(d, to.format()?), d.flag("satfinite"));
    // `.ftz` is about `f32` values only, and an H100 ignores it on the way to `f16`.
    let flush = mode.flush && from.format() == Some(F32) && mode.format != F16;
    let input = FloatMode { format: from.format()?, flush, ..mode };
    let output = FloatMode { flush: mode.flush && mode.format == F32, ..mode };
    let largest = if finite { output.format.largest() } else { f64::INFINITY };
    let element = move |bits: u64| {
        let value = input.input(bits & from.mask());
        if value.is_nan() && !output.saturate {
            return match (input.format, output.format) {
                // ptxas does this one with integer instructions, which pass the bits on.
                (F32, TF32) if output.rounding == Rounding::Away => {
                    let cut = bits & 0xffff_e000;
                    if finite { cut - 0x2000 } else { cut }
                }
                (BF16, F32) if !mode.flush => (bits & from.mask()) << 16,
                (from, to) => convert_nan(if flush { F32.nan() } else { bits }, from, to),
            };
        }
        output
            .output(to_integer.map_or(value, |rounding| rounding.to_integer(value)).clamp(-largest, largest))
    };
    if to.count > from.count {
        let sources = d.sources(from)?;
        d.scalar(target, sources, move |[high, low]| element(high) << to.bits | element(low));
        return Some(());
    }
    let sources = d.sources(from)?;
    match (to_integer, input.format, output.format) {
        (Some(rounding), F32, F32) if !mode.flush && !mode.saturate => {
            d.words(target, sources, move |[a]| canonical(rounding.to_integer(single(a).into()) as f32));
        }
        (None, F32, F32) if mode.saturate && !mode.flush => {
            d.words(target, sources, |[a]| if single(a) > 0.0 { single(a).min(1.0).to_bits() } else { 0 });
        }
        _ if to.count == 2 => {
            d.scalar(target, sources, move |[a]| element(a >> from.bits) << to.bits | element(a))
        }
        _ => d.scalar(target, sources, move |[a]| element(a)),
    }
    Some(())
}

/// Conversions that involve `f64` keep a NaN's sign and the top of its payload.
fn convert_nan(bits: u64, from: Format, to: Format) -> u64 {
    if from != F64 && to != F64 {
        return to.nan();
    }
    let payload = (bits << (52 - from.fraction_bits) & (2 * QUIET - 1) | QUIET) >> (52 - to.fraction_bits);
    let sign = if bits & from.sign() == 0 { 0 } else { to.sign() };
    sign | to.round(f64::INFINITY, Rounding::Nearest) | payload
}
