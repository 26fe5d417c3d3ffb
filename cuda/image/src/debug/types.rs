//! The types of variables. Typedefs are seen through.

use std::fmt;
use std::sync::{Arc, LazyLock};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Type {
    /// Also a function, and whatever else has no values that can be shown.
    Void,
    Scalar(Scalar),
    Enumeration(Arc<Enumeration>),
    Pointer(Arc<Pointer>),
    /// `count` is 0 where the source gives none.
    Array {
        element: Arc<Type>,
        count: u64,
    },
    /// A structure, class or union. [`super::DebugInfo::record`] has its members.
    Record {
        id: RecordId,
        name: Arc<str>,
        size: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scalar {
    pub name: Arc<str>,
    pub encoding: Encoding,
    /// From 1 to 16.
    pub size: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Boolean,
    Signed,
    Unsigned,
    /// IEEE 754, of any size.
    Float,
    BrainFloat,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Enumeration {
    pub scalar: Scalar,
    pub enumerators: Vec<(String, i128)>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pointer {
    pub target: Type,
    pub to_const: bool,
    pub reference: bool,
    pub window: Window,
}

/// What an address counts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    Generic,
    Shared,
    Local,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordId(pub(super) usize);

#[derive(Debug, Default)]
pub struct Record {
    pub members: Vec<Member>,
    pub is_union: bool,
}

pub(super) static UINT3: LazyLock<Record> = LazyLock::new(|| {
    let ty = Type::scalar("unsigned int", Encoding::Unsigned, 4);
    let member =
        |(name, offset): (&str, _)| Member { name: Some(name.into()), ty: ty.clone(), offset, bits: None };
    Record { members: [("x", 0), ("y", 4), ("z", 8)].map(member).into(), is_union: false }
});

#[derive(Debug)]
pub struct Member {
    /// `None` for a base class and for an anonymous union, whose members count as the record's own.
    pub name: Option<String>,
    pub ty: Type,
    pub offset: u64,
    /// For a bit field, its lowest bit, counted from `offset`, and its width.
    pub bits: Option<(u32, u32)>,
}

impl Type {
    pub fn scalar(name: &str, encoding: Encoding, size: u8) -> Type {
        Type::Scalar(Scalar { name: name.into(), encoding, size })
    }

    pub fn pointer_to(target: Type) -> Type {
        Type::Pointer(Arc::new(Pointer {
            target,
            to_const: false,
            reference: false,
            window: Window::Generic,
        }))
    }

    /// That of `threadIdx` and its kin, which every image has.
    pub fn uint3() -> Type {
        Type::Record { id: RecordId(usize::MAX), name: "uint3".into(), size: 12 }
    }

    pub fn size(&self) -> u64 {
        match self {
            Type::Void => 0,
            Type::Scalar(scalar) => scalar.size.into(),
            Type::Enumeration(enumeration) => enumeration.scalar.size.into(),
            Type::Pointer(_) => 8,
            Type::Array { element, count } => element.size().saturating_mul(*count),
            Type::Record { size, .. } => *size,
        }
    }

    /// As C declares something of this type, with `declarator` for the name.
    fn declare(&self, declarator: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self {
            Type::Void => "void",
            Type::Scalar(Scalar { name, .. }) | Type::Record { name, .. } => name,
            Type::Enumeration(enumeration) => &enumeration.scalar.name,
            Type::Pointer(pointer) => {
                let sign = if pointer.reference { '&' } else { '*' };
                if pointer.to_const && !matches!(pointer.target, Type::Pointer(_)) {
                    f.write_str("const ")?;
                }
                return pointer.target.declare(&format!("{sign}{declarator}"), f);
            }
            Type::Array { element, count } if declarator.starts_with(['*', '&']) => {
                return element.declare(&format!("({declarator})[{count}]"), f);
            }
            Type::Array { element, count } => return element.declare(&format!("{declarator}[{count}]"), f),
        };
        f.write_str(format!("{name} {declarator}").trim_end())
    }
}

impl Member {
    /// As C declares it: `int cells[4]`.
    pub fn declaration(&self) -> String {
        fmt::from_fn(|f| self.ty.declare(self.name.as_deref().unwrap_or_default(), f)).to_string()
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.declare("", f)
    }
}
