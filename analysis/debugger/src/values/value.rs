//! Typed values, each byte of which may be unknown.

use half::{bf16, f16};
use rewarp_image::debug::{Encoding, Member, Scalar, Type};
use rewarp_trace::Dim3;
use rewarp_trace::history::{Space, Windows};

use crate::unknown::{Byte, Unknown};

#[derive(Clone, Debug)]
pub(crate) struct Value {
    pub ty: Type,
    pub content: Content,
}

#[derive(Clone, Debug)]
pub(crate) enum Content {
    /// Bytes past their end are optimized out.
    Bytes(Vec<Byte>),
    /// Not read until it is needed.
    At(Area, u64),
    Unknown(Unknown),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Area {
    Global,
    Constant,
    Shared,
    /// Of a variable whose function was called at this step.
    Local {
        since: u32,
    },
    Parameters,
    /// The words that a search logs for each thread.
    Sampled,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Number {
    Integer(i128),
    Float(f64),
}

impl Content {
    pub fn at_generic(windows: Windows, address: u64) -> Content {
        match windows {
            Windows { shared, .. } if shared.contains(address) => {
                Content::At(Area::Shared, address - shared.start)
            }
            Windows { local, .. } if local.contains(address) => {
                Content::At(Area::Local { since: 0 }, address - local.start)
            }
            _ => Content::At(Area::Global, address),
        }
    }
}

impl Area {
    /// Of the accesses that can change it.
    pub fn space(self) -> Option<Space> {
        match self {
            Area::Global => Some(Space::Global),
            Area::Shared => Some(Space::Shared),
            Area::Local { .. } => Some(Space::Local),
            _ => None,
        }
    }
}

impl Value {
    pub fn of_index(Dim3 { x, y, z }: Dim3) -> Value {
        Value::from_bits(Type::uint3(), Ok(u128::from(z) << 64 | u128::from(y) << 32 | u128::from(x)))
    }

    pub fn unknown(ty: &Type, why: Unknown) -> Value {
        Value { ty: ty.clone(), content: Content::Unknown(why) }
    }

    pub fn from_bits(ty: Type, bits: Result<u128, Unknown>) -> Value {
        let bytes = |bits: u128| bits.to_le_bytes().into_iter().take(ty.size() as usize).map(Ok).collect();
        Value { content: bits.map(bytes).map_or_else(Content::Unknown, Content::Bytes), ty }
    }

    /// The value of type `ty` that lies this far into this one.
    pub fn part(&self, ty: Type, offset: u64) -> Value {
        let content = match &self.content {
            Content::Bytes(bytes) => {
                Content::Bytes(bytes.iter().skip(offset as usize).take(ty.size() as usize).copied().collect())
            }
            Content::At(area, address) => Content::At(*area, address.wrapping_add(offset)),
            unknown => unknown.clone(),
        };
        Value { ty, content }
    }
}

/// The first `size` bytes, at most 16, as a little-endian number.
pub(crate) fn bits(bytes: &[Byte], size: u64) -> Result<u128, Unknown> {
    let bytes = bytes.get(..size as usize).ok_or(Unknown::OptimizedOut)?;
    bytes.iter().try_rfold(0, |high, byte| Ok(high << 8 | u128::from((*byte)?)))
}

/// The value of a bit field, from the bytes at its offset. Only those that it has a bit in need be known.
pub(crate) fn bit_field(
    member: &Member,
    (lowest, width): (u32, u32),
    bytes: &[Byte],
) -> Result<u128, Unknown> {
    let from_lowest = bytes.get(lowest as usize / 8..).unwrap_or_default();
    let field = bits(from_lowest, (lowest % 8 + width).div_ceil(8).into())? >> (lowest % 8);
    let signed = scalar_of(&member.ty).is_some_and(|scalar| scalar.encoding == Encoding::Signed);
    Ok(extend(field, width, signed) as u128)
}

pub(crate) fn extend(bits: u128, width: u32, signed: bool) -> i128 {
    let spare = u128::BITS.saturating_sub(width);
    let top = bits.unbounded_shl(spare);
    if signed { (top as i128).unbounded_shr(spare) } else { top.unbounded_shr(spare) as i128 }
}

pub(crate) fn scalar_of(ty: &Type) -> Option<Scalar> {
    match ty {
        Type::Scalar(scalar) => Some(scalar.clone()),
        Type::Enumeration(enumeration) => Some(enumeration.scalar.clone()),
        Type::Pointer(_) => Some(integer_type(8, false)),
        _ => None,
    }
}

pub(crate) fn integer_type(size: u8, signed: bool) -> Scalar {
    let name = match size {
        ..=4 => "int",
        5..=8 => "long",
        _ => "__int128",
    };
    let (prefix, encoding) = if signed { ("", Encoding::Signed) } else { ("unsigned ", Encoding::Unsigned) };
    Scalar { name: format!("{prefix}{name}").into(), encoding, size }
}

pub(crate) fn array_of(element: Type, count: u64) -> Type {
    Type::Array { element: element.into(), count }
}

pub(crate) fn float_type(size: u8) -> Scalar {
    Scalar { name: if size == 8 { "double" } else { "float" }.into(), encoding: Encoding::Float, size }
}

impl Number {
    pub fn decode(scalar: &Scalar, bits: u128) -> Number {
        match (scalar.encoding, scalar.size) {
            (Encoding::BrainFloat, _) => Number::Float(bf16::from_bits(bits as u16).into()),
            (Encoding::Float, 2) => Number::Float(f16::from_bits(bits as u16).into()),
            (Encoding::Float, 4) => Number::Float(f32::from_bits(bits as u32).into()),
            (Encoding::Float, _) => Number::Float(f64::from_bits(bits as u64)),
            (encoding, size) => {
                Number::Integer(extend(bits, u32::from(size) * 8, encoding == Encoding::Signed))
            }
        }
    }

    pub fn encode(self, scalar: &Scalar) -> u128 {
        match (self, scalar.encoding, scalar.size) {
            (_, Encoding::BrainFloat, _) => bf16::from_f32(self.as_float() as f32).to_bits().into(),
            (_, Encoding::Boolean, _) => (self.as_float() != 0.0).into(),
            (_, Encoding::Float, 2) => f16::from_f32(self.as_float() as f32).to_bits().into(),
            (_, Encoding::Float, 4) => (self.as_float() as f32).to_bits().into(),
            (_, Encoding::Float, _) => self.as_float().to_bits().into(),
            (Number::Integer(integer), ..) => integer as u128,
            // The GPU saturates, to 32 bits at least.
            (Number::Float(float), Encoding::Signed, ..=4) => float as i32 as u128,
            (Number::Float(float), _, ..=4) => (float as u32).into(),
            (Number::Float(float), Encoding::Signed, ..=8) => float as i64 as u128,
            (Number::Float(float), _, ..=8) => (float as u64).into(),
            (Number::Float(float), ..) => float as i128 as u128,
        }
    }

    pub fn as_float(self) -> f64 {
        match self {
            Number::Integer(integer) => integer as f64,
            Number::Float(float) => float,
        }
    }
}
