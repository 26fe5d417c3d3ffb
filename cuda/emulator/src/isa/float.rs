//! Floating-point arithmetic, in all widths and rounding modes.

use rewarp_image::ptx::Operand;
use rustc_apfloat::ieee::Double;
use rustc_apfloat::{Float, Round};

use super::decoder::Decoder;
use super::format::{F32, F64, Format, Rounding, power_of_two, sum_to_odd};
use super::frame::states_rounding;
use super::types::Type;
use crate::Caveat;
use crate::run::{Source, Target};

/// What an `f64` operation makes of operands that are numbers, such as infinity minus infinity.
pub const INVALID: u64 = 0xfff8 << 48;
pub const QUIET: u64 = 1 << 51;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Add,
    Subtract,
    Multiply,
    MultiplyAdd,
    Divide,
    Root,
}

/// The modifiers that say how values enter and leave an instruction.
#[derive(Clone, Copy)]
pub struct FloatMode {
    pub format: Format,
    pub rounding: Rounding,
    pub flush: bool,
    pub saturate: bool,
    pub relu: bool,
}

impl FloatMode {
    pub fn take(d: &mut Decoder, format: Format) -> FloatMode {
        let rounding = d.take_rounding().unwrap_or(Rounding::Nearest);
        FloatMode { format, rounding, flush: d.flag("ftz"), saturate: d.flag("sat"), relu: d.flag("relu") }
    }

    #[inline(always)]
    pub fn flushed(self, bits: u64) -> u64 {
        if self.flush { self.format.flush(bits) } else { bits }
    }

    #[inline(always)]
    pub fn input(self, bits: u64) -> f64 {
        self.format.value(self.flushed(bits))
    }

    #[inline(always)]
    pub fn output(self, mut value: f64) -> u64 {
        if self.saturate {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        if self.relu && value <= 0.0 {
            value = 0.0;
        }
        let least = power_of_two(self.format.least_exponent());
        // A result is flushed if it would be too small even with no bound on its exponent.
        let doubled = || self.format.value(self.format.round(2.0 * value, self.rounding));
        if self.flush && value.abs() < least && doubled().abs() < 2.0 * least {
            value = 0f64.copysign(value);
        }
        self.format.round(value, self.rounding)
    }
}

#[inline(always)]
pub fn single(bits: u32) -> f32 {
    f32::from_bits(bits)
}

#[inline(always)]
pub fn canonical(value: f32) -> u32 {
    if value.is_nan() { F32.nan() as u32 } else { value.to_bits() }
}

/// An `f64` result passes on the payload of the first of these operands that is a NaN.
#[inline(always)]
pub fn propagate<const N: usize>(result: f64, operands: [u64; N]) -> u64 {
    let nan = operands
        .iter()
        .rev()
        .fold(INVALID, |nan, &bits| if f64::from_bits(bits).is_nan() { bits | QUIET } else { nan });
    if result.is_nan() { nan } else { result.to_bits() }
}

fn take_float(d: &mut Decoder) -> Option<(Type, FloatMode, Target)> {
    let ty = d.take_type()?;
    Some((ty, FloatMode::take(d, ty.format()?), d.target()?))
}

pub fn arithmetic(d: &mut Decoder) -> Option<()> {
    let (ty, mode, target) = take_float(d)?;
    let (one, zero) = (d.constant(mode.format.round(1.0, Rounding::Nearest)), Source::ZERO);
    let pair = |d: &mut Decoder| d.sources(ty).map(|[a, b]| [a, b, zero]);
    let (operation, sources) = match d.opcode() {
        "mad" | "fma" => (Operation::MultiplyAdd, d.sources(ty)?),
        "sqrt" => (Operation::Root, d.sources(ty).map(|[a]| [a, zero, zero])?),
        "rcp" => (Operation::Divide, d.sources(ty).map(|[a]| [one, a, zero])?),
        "add" => (Operation::Add, pair(d)?),
        "sub" => (Operation::Subtract, pair(d)?),
        "mul" => (Operation::Multiply, pair(d)?),
        _ => (Operation::Divide, pair(d)?),
    };
    let is_product =
        |operand: &Operand| matches!(operand, Operand::Register(r) if d.scope.frame.products[*r as usize]);
    let may_fuse = !states_rounding(d.instruction)
        && !d.scope.module.ptx.debug
        && d.operands()[1..].iter().any(is_product);
    if may_fuse && matches!(operation, Operation::Add | Operation::Subtract) {
        d.caveat(Caveat::Fusion);
    }
    if let Some(kind) = d.one_of(&["approx", "full"]) {
        d.caveat(Caveat::Approximation);
        if mode.format == F64 {
            d.scalar(target, [sources[1]], |[a]| coarse(a, f64::recip));
            return Some(());
        }
        if (d.opcode(), kind) == ("div", "approx") {
            // It multiplies by a reciprocal, which is zero where it would be subnormal.
            let reciprocal = move |b| F32.value(F32.flush(F32.round(b, Rounding::Nearest)));
            d.scalar(target, sources, move |[a, b, _]| match (mode.input(a), mode.input(b)) {
                (a, b) if b.abs() > power_of_two(126) => mode.output(a * reciprocal(1.0 / b)),
                (a, b) => mode.output(a / b),
            });
            return Some(());
        }
    }
    let plain = mode.rounding == Rounding::Nearest && !mode.saturate && !mode.relu;
    match (mode.format, plain) {
        (F32, true) => native_single(d, operation, mode.flush, target, sources),
        (F64, true) => native_double(d, operation, target, sources),
        (F64, false) => d.scalar(target, sources, move |values| directed(operation, mode.rounding, values)),
        (F32, false) => {
            d.scalar(target, sources, move |values| {
                narrow(operation, FloatMode { format: F32, ..mode }, values)
            });
        }
        _ => {
            d.scalar(target, sources, move |values| ty.each(values, |values| narrow(operation, mode, values)))
        }
    }
    Some(())
}

fn native_single(d: &mut Decoder, operation: Operation, flush: bool, target: Target, [a, b, c]: [Source; 3]) {
    match operation {
        Operation::Add => singles(d, flush, target, [a, b], |[a, b], _| a + b),
        Operation::Subtract => singles(d, flush, target, [a, b], |[a, b], _| a - b),
        Operation::Multiply => singles(d, flush, target, [a, b], |[a, b], scale| a * scale * b),
        Operation::MultiplyAdd => {
            singles(d, flush, target, [a, b, c], |[a, b, c], scale| (a * scale).mul_add(b, c * scale))
        }
        Operation::Divide => singles(d, flush, target, [a, b], |[a, b], scale| a * scale / b),
        Operation::Root => singles(d, flush, target, [a], |[a], _| a.sqrt()),
    }
}

/// A function whose result can be rounded up to the smallest normal number multiplies it by its second
/// argument, before rounding. That applies the rule of [`FloatMode::output`] without leaving `f32`.
fn singles<const N: usize>(
    d: &mut Decoder,
    flush: bool,
    target: Target,
    sources: [Source; N],
    function: impl Fn([f32; N], f32) -> f32 + Send + Sync + 'static,
) {
    if !flush {
        return d.words(target, sources, move |values| canonical(function(values.map(single), 1.0)));
    }
    d.words(
        target,
        sources,
        #[inline(always)]
        move |values| {
            let values =
                values.map(|bits| single(if bits >> 23 & 0xff == 0 { bits & 1 << 31 } else { bits }));
            let (result, doubled) = (function(values, 1.0), function(values, 2.0));
            let rounded_up = (doubled.abs() < 2.0 * f32::MIN_POSITIVE) & (doubled != result);
            if (result.abs() < f32::MIN_POSITIVE) | rounded_up {
                result.to_bits() & 1 << 31
            } else {
                canonical(result)
            }
        },
    );
}

fn native_double(d: &mut Decoder, operation: Operation, target: Target, [a, b, c]: [Source; 3]) {
    let value = f64::from_bits;
    match operation {
        Operation::Add => d.wide(target, [a, b], move |[a, b]| propagate(value(a) + value(b), [b, a])),
        Operation::Subtract => d.wide(target, [a, b], move |[a, b]| propagate(value(a) - value(b), [b, a])),
        Operation::Multiply => d.wide(target, [a, b], move |[a, b]| propagate(value(a) * value(b), [b, a])),
        Operation::MultiplyAdd => {
            d.wide(target, [a, b, c], move |[a, b, c]| {
                propagate(value(a).mul_add(value(b), value(c)), [b, c, a])
            });
        }
        Operation::Divide => d.wide(target, [a, b], move |[a, b]| propagate(value(a) / value(b), [a, b])),
        Operation::Root => d.wide(target, [a], move |[a]| propagate(value(a).sqrt(), [a])),
    }
}

/// For formats of up to 32 bits. Products are exact in `f64`, and a quotient or a root that is not exact
/// cannot come near enough to a narrow number, or to the middle of two, to be rounded wrongly.
#[inline(always)]
fn narrow(operation: Operation, mode: FloatMode, [a, b, c]: [u64; 3]) -> u64 {
    let (a, b) = (mode.input(a), mode.input(b));
    mode.output(match operation {
        Operation::Add => sum_to_odd(a, b, mode.rounding),
        Operation::Subtract => sum_to_odd(a, -b, mode.rounding),
        Operation::Multiply => a * b,
        Operation::MultiplyAdd => sum_to_odd(a * b, mode.input(c), mode.rounding),
        Operation::Divide => a / b,
        Operation::Root => a.sqrt(),
    })
}

/// `a * b + c` in `f64`.
pub fn fused(rounding: Rounding, values: [u64; 3]) -> u64 {
    directed(Operation::MultiplyAdd, rounding, values)
}

fn directed(operation: Operation, rounding: Rounding, [a, b, c]: [u64; 3]) -> u64 {
    let round = match rounding {
        Rounding::Nearest => Round::NearestTiesToEven,
        Rounding::Away => Round::NearestTiesToAway,
        Rounding::Zero => Round::TowardZero,
        Rounding::Down => Round::TowardNegative,
        Rounding::Up => Round::TowardPositive,
    };
    let [x, y, z] = [a, b, c].map(|bits| Double::from_bits(bits.into()));
    let (result, order) = match operation {
        Operation::Add => (x.add_r(y, round), [b, a, 0]),
        Operation::Subtract => (x.sub_r(y, round), [b, a, 0]),
        Operation::Multiply => (x.mul_r(y, round), [b, a, 0]),
        Operation::MultiplyAdd => (x.mul_add_r(y, z, round), [b, c, a]),
        Operation::Divide => (x.div_r(y, round), [a, b, 0]),
        Operation::Root => return propagate(directed_root(f64::from_bits(a), rounding), [a]),
    };
    propagate(f64::from_bits(result.value.to_bits() as u64), order)
}

fn directed_root(value: f64, rounding: Rounding) -> f64 {
    // Scaling keeps the remainder from underflowing.
    let scale = if value < 1.0 { power_of_two(128) } else { 1.0 };
    let root = value.sqrt();
    let excess = (root * scale).mul_add(root * scale, -value * scale * scale);
    match rounding {
        Rounding::Up if excess < 0.0 => root.next_up(),
        Rounding::Down | Rounding::Zero if excess > 0.0 => root.next_down(),
        _ => root,
    }
}

/// The `.approx.ftz.f64` forms use and give only the high word.
fn coarse(bits: u64, function: fn(f64) -> f64) -> u64 {
    let result = function(f64::from_bits(F64.flush(bits >> 32 << 32)));
    (if result.is_nan() { F64.nan() } else { F64.flush(result.to_bits()) }) >> 32 << 32
}

/// The results are those of the exact function, rounded: within the manual's bounds, but not a GPU's bits.
pub fn approximate(d: &mut Decoder) -> Option<()> {
    let (ty, mode, target) = take_float(d)?;
    let sources = d.flag("approx").then(|| d.sources(ty))??;
    let function: fn(f64) -> f64 = match d.opcode() {
        "rsqrt" => |value| value.sqrt().recip(),
        "sin" => f64::sin,
        "cos" => f64::cos,
        "lg2" => f64::log2,
        "ex2" => f64::exp2,
        _ => f64::tanh,
    };
    d.caveat(Caveat::Approximation);
    match mode.format {
        F64 if mode.flush => d.scalar(target, sources, move |[a]| coarse(a, function)),
        F64 => d.scalar(target, sources, move |[a]| propagate(function(f64::from_bits(a)), [a])),
        _ => d.scalar(target, sources, move |values| {
            ty.each(values, |[a]| mode.output(function(mode.input(a))))
        }),
    }
    Some(())
}

/// `min` or `max` of two numbers, in which -0 is less than +0. A NaN loses to a number.
#[inline(always)]
pub fn choose(format: Format, largest: bool, [a, b]: [u64; 2]) -> u64 {
    let (x, y) = (format.value(a), format.value(b));
    match (x.is_nan(), y.is_nan()) {
        (true, true) if format == F64 => b | QUIET,
        (true, true) => format.nan(),
        (true, false) => b,
        (false, true) => a,
        _ if x.total_cmp(&y).is_gt() == largest => a,
        _ => b,
    }
}

pub fn extreme(d: &mut Decoder) -> Option<()> {
    let (ty, mode, target) = take_float(d)?;
    let (largest, nan_wins, by_size) =
        (d.opcode() == "max", d.flag("NaN"), d.flag("xorsign") && d.flag("abs"));
    let (sources, format) = (d.sources(ty)?, mode.format);
    if format == F32 && !mode.flush && !nan_wins && !by_size {
        d.words(target, sources, move |[a, b]| {
            let order = |bits: u32| bits as i32 ^ (bits as i32 >> 31 & i32::MAX);
            let first = single(b).is_nan() | !single(a).is_nan() & ((order(a) > order(b)) == largest);
            canonical(single(if first { a } else { b }))
        });
        return Some(());
    }
    d.scalar(target, sources, move |values| {
        ty.each(values, |[a, b]| {
            let kept = if by_size { format.sign() - 1 } else { u64::MAX };
            let chosen = choose(format, largest, [mode.flushed(a) & kept, mode.flushed(b) & kept]);
            match format.value(chosen).is_nan() {
                _ if nan_wins && (format.value(a).is_nan() || format.value(b).is_nan()) => format.nan(),
                true => chosen,
                false => chosen | (a ^ b) & !kept,
            }
        })
    });
    Some(())
}

pub fn sign(d: &mut Decoder) -> Option<()> {
    let (ty, mode, target) = take_float(d)?;
    let (format, sign) = (mode.format, mode.format.sign());
    if d.opcode() == "copysign" {
        let sources = d.sources(ty)?;
        d.wide(target, sources, move |[from, value]| from & sign | value & !sign);
        return Some(());
    }
    let (sources, negate) = (d.sources(ty)?, d.opcode() == "neg");
    let change = move |bits: u64| if negate { bits ^ sign } else { bits & !sign };
    match format {
        F32 if !mode.flush => d.words(target, sources, move |[a]| canonical(single(change(a.into()) as u32))),
        F64 => d.wide(target, sources, move |[a]| propagate(f64::from_bits(change(a)), [a])),
        _ => {
            d.scalar(target, sources, move |values| ty.each(values, |[a]| mode.output(mode.input(change(a)))))
        }
    }
    Some(())
}
