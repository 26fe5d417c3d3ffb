//! The types that instructions name.

use rewarp_image::ptx::{self, Kind};

use super::format::{BF16, E4M3, E5M2, F16, F32, F64, Format, TF32};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float(Format),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Type {
    pub class: Class,
    /// Of one element.
    pub bits: u32,
    /// 2 for a packed type such as `.f16x2`.
    pub count: u32,
}

impl Type {
    pub const PRED: Type = Type::new(Class::Predicate, 1);
    pub const B32: Type = Type::new(Class::Bits, 32);
    pub const B64: Type = Type::new(Class::Bits, 64);
    pub const F32: Type = Type::new(Class::Float(F32), 32);

    pub const fn new(class: Class, bits: u32) -> Type {
        Type { class, bits, count: 1 }
    }

    pub fn from_name(name: &str) -> Option<Type> {
        if let Some(element) = name.strip_suffix("x2") {
            return Type::from_name(element).filter(|ty| ty.width() <= 16).map(|ty| Type { count: 2, ..ty });
        }
        let (class, bits) = match name {
            "f16" => (Class::Float(F16), 16),
            "bf16" => (Class::Float(BF16), 16),
            "tf32" => (Class::Float(TF32), 32),
            "f32" => (Class::Float(F32), 32),
            "f64" => (Class::Float(F64), 64),
            "e4m3" => (Class::Float(E4M3), 8),
            "e5m2" => (Class::Float(E5M2), 8),
            "b1" => (Class::Bits, 1),
            "u2" => (Class::Unsigned, 2),
            "s2" => (Class::Signed, 2),
            "u4" => (Class::Unsigned, 4),
            "s4" => (Class::Signed, 4),
            _ => match ptx::Type::from_name(name)? {
                ptx::Type { kind: Kind::Predicate, .. } => (Class::Predicate, 1),
                ptx::Type { kind: Kind::Bits, bits } => (Class::Bits, bits),
                ptx::Type { kind: Kind::Unsigned, bits } => (Class::Unsigned, bits),
                ptx::Type { kind: Kind::Signed, bits } => (Class::Signed, bits),
                _ => return None,
            },
        };
        Some(Type::new(class, bits.into()))
    }

    pub fn width(self) -> u32 {
        self.bits * self.count
    }

    pub fn format(self) -> Option<Format> {
        if let Class::Float(format) = self.class { Some(format) } else { None }
    }

    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class, Class::Bits | Class::Unsigned | Class::Signed) && self.bits <= 64
    }

    /// Ones in the bits of an element.
    #[inline(always)]
    pub fn mask(self) -> u64 {
        u64::MAX >> 64u32.saturating_sub(self.bits)
    }

    /// The integer in the low bits.
    #[inline(always)]
    pub fn integer(self, bits: u64) -> i128 {
        let unused = 64u32.saturating_sub(self.bits);
        if self.is_signed() {
            ((bits << unused) as i64 >> unused).into()
        } else {
            (bits & self.mask()).into()
        }
    }

    pub fn saturate(self, value: i128) -> i128 {
        let most = i128::from(self.mask() >> u32::from(self.is_signed()));
        value.clamp(if self.is_signed() { !most } else { 0 }, most)
    }

    /// Applies a function of single elements to each element of packed values.
    #[inline(always)]
    pub fn each<const N: usize>(self, values: [u64; N], function: impl Fn([u64; N]) -> u64) -> u64 {
        (0..self.count).map(|element| element * self.bits).fold(0, |packed, shift| {
            packed | (function(values.map(|value| value >> shift & self.mask())) & self.mask()) << shift
        })
    }
}
