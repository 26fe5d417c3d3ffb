//! The types of declarations.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Predicate,
    Bits,
    Unsigned,
    Signed,
    Float,
    /// A reference to a texture, a sampler or a surface, which is not in memory that has an address.
    Opaque,
}

/// A type that a declaration can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub kind: Kind,
    /// 1 for a predicate.
    pub bits: u16,
}

impl Type {
    /// From a modifier without its dot, such as `u32`.
    pub fn from_name(name: &str) -> Option<Type> {
        let (kind, bits) = match name {
            "pred" => (Kind::Predicate, 1),
            "f16x2" | "bf16x2" => (Kind::Bits, 32),
            "bf16" => (Kind::Bits, 16),
            "texref" | "samplerref" | "surfref" => (Kind::Opaque, 64),
            _ => {
                let (letter, bits) = name.split_at_checked(1)?;
                let kinds =
                    [("b", Kind::Bits), ("u", Kind::Unsigned), ("s", Kind::Signed), ("f", Kind::Float)];
                let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64 | 128))?;
                (kinds.iter().find(|(known, _)| *known == letter)?.1, bits)
            }
        };
        Some(Type { kind, bits })
    }

    pub fn bytes(self) -> u64 {
        self.bits.div_ceil(8).into()
    }
}
