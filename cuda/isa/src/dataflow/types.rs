//! What an instruction says of the type of its values.

use half::{bf16, f16};

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Float {
    Half,
    Brain,
    Single,
    Double,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub enum Type {
    #[default]
    Untyped,
    Predicate,
    Signed,
    Unsigned,
    /// A value that is wider than its type holds several.
    Float(Float),
}

impl Float {
    pub const ALL: [Float; 4] = [Float::Half, Float::Brain, Float::Single, Float::Double];

    pub fn size(self) -> u8 {
        match self {
            Float::Half | Float::Brain => 2,
            Float::Single => 4,
            Float::Double => 8,
        }
    }

    /// From the low bits.
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Float::Half => f16::from_bits(bits as u16).into(),
            Float::Brain => bf16::from_bits(bits as u16).into(),
            Float::Single => f32::from_bits(bits as u32).into(),
            Float::Double => f64::from_bits(bits),
        }
    }

    pub fn encode(self, number: f64) -> u64 {
        match self {
            Float::Half => f16::from_f64(number).to_bits().into(),
            Float::Brain => bf16::from_f64(number).to_bits().into(),
            Float::Single => (number as f32).to_bits().into(),
            Float::Double => number.to_bits(),
        }
    }
}
