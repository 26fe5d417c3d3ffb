//! Values as gdb writes them.

use rewarp_image::debug::{DebugInfo, Encoding, RecordId, Scalar, Type};

use crate::value::{self, Byte, Number, Unknown};

/// gdb's own limits: on the scalars shown, and on equal elements before they are counted instead.
const MAX_ELEMENTS: usize = 200;
const MAX_REPEATS: usize = 10;
const MAX_DEPTH: usize = 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Natural,
    Hexadecimal,
    Decimal,
    Unsigned,
    Octal,
    Binary,
    Character,
    /// An integer's bits are taken as those of a floating-point number of its size.
    Float,
}

pub(crate) fn render(info: &DebugInfo, ty: &Type, bytes: &[Byte], format: Format) -> String {
    let text = Renderer { info, format, elements_left: MAX_ELEMENTS }.value(ty, bytes, 0);
    match ty {
        Type::Pointer(_) if format == Format::Natural && !text.starts_with('<') => format!("({ty}) {text}"),
        _ => text,
    }
}

struct Renderer<'a> {
    info: &'a DebugInfo,
    format: Format,
    elements_left: usize,
}

impl Renderer<'_> {
    fn value(&mut self, ty: &Type, bytes: &[Byte], depth: usize) -> String {
        let bytes = &bytes[..bytes.len().min(ty.size() as usize)];
        let wholly_unknown =
            matches!(bytes, [first @ Err(_), rest @ ..] if rest.iter().all(|byte| byte == first));
        let parts = match ty {
            _ if wholly_unknown => return self.leaf(ty, value::bits(bytes, 1)),
            Type::Array { .. } | Type::Record { .. } if depth == MAX_DEPTH => vec!["...".to_owned()],
            Type::Array { element, count } => self.elements(element, *count as usize, bytes, depth + 1),
            Type::Record { id, .. } => self.members(*id, bytes, depth + 1),
            _ => return self.leaf(ty, value::bits(bytes, ty.size())),
        };
        if parts.len() < 2 {
            self.elements_left = self.elements_left.saturating_sub(1);
        }
        format!("{{{}}}", parts.join(", "))
    }

    fn elements(&mut self, element: &Type, count: usize, bytes: &[Byte], depth: usize) -> Vec<String> {
        let all: Vec<_> = bytes.chunks_exact((element.size() as usize).max(1)).collect();
        let (mut parts, mut index) = (Vec::new(), 0);
        while index < all.len() && self.elements_left > 0 {
            let text = self.value(element, all[index], depth);
            let repeats = all[index..].iter().take_while(|other| **other == all[index]).count();
            parts.push(if repeats >= MAX_REPEATS {
                format!("{text} <repeats {repeats} times>")
            } else {
                text
            });
            index += if repeats >= MAX_REPEATS { repeats } else { 1 };
        }
        parts.extend((index < count).then(|| "...".to_owned()));
        parts
    }

    fn members(&mut self, record: RecordId, bytes: &[Byte], depth: usize) -> Vec<String> {
        let mut parts = Vec::new();
        for member in &self.info.record(record).members {
            if self.elements_left == 0 {
                parts.push("...".to_owned());
                break;
            }
            let bytes = bytes.get(member.offset as usize..).unwrap_or_default();
            let text = match member.bits {
                Some(field) => self.leaf(&member.ty, value::bit_field(member, field, bytes)),
                None => self.value(&member.ty, bytes, depth),
            };
            let name = member.name.clone().unwrap_or_else(|| format!("<{}>", member.ty));
            parts.push(format!("{name} = {text}"));
        }
        parts
    }

    fn leaf(&mut self, ty: &Type, bits: Result<u128, Unknown>) -> String {
        self.elements_left = self.elements_left.saturating_sub(1);
        let (bits, scalar) = match (bits, value::scalar_of(ty)) {
            (Err(why), _) => return format!("<{why}>"),
            (_, None) => return "void".to_owned(),
            (Ok(bits), Some(scalar)) => (bits, scalar),
        };
        let width = u32::from(scalar.size) * 8;
        let (unsigned, signed) =
            (value::extend(bits, width, false) as u128, value::extend(bits, width, true));
        match (self.format, ty, Number::decode(&scalar, bits)) {
            (Format::Hexadecimal, ..) | (Format::Natural, Type::Pointer(_), _) => format!("{unsigned:#x}"),
            (Format::Octal, ..) => format!("0{unsigned:o}"),
            (Format::Binary, ..) => format!("{unsigned:b}"),
            (Format::Unsigned, ..) => unsigned.to_string(),
            (Format::Decimal, ..) => signed.to_string(),
            (Format::Character, ..) => character((bits as i8).into()),
            (Format::Float, ..)
                if scalar.encoding != Encoding::BrainFloat && [2, 4, 8].contains(&scalar.size) =>
            {
                let float = Scalar { encoding: Encoding::Float, ..scalar };
                decimal(Number::decode(&float, bits).as_float(), float.size)
            }
            (_, _, Number::Float(float)) => decimal(float, scalar.size),
            (_, Type::Enumeration(enumeration), Number::Integer(integer)) => {
                let enumerator = enumeration.enumerators.iter().find(|(_, value)| *value == integer);
                enumerator.map_or_else(|| integer.to_string(), |(name, _)| name.clone())
            }
            (_, _, Number::Integer(integer)) => match scalar.encoding {
                Encoding::Boolean if integer < 2 => (integer == 1).to_string(),
                _ if scalar.size == 1 => character(integer),
                Encoding::Signed => integer.to_string(),
                _ => unsigned.to_string(),
            },
        }
    }
}

fn character(code: i128) -> String {
    format!("{code} '{}'", (code as u8).escape_ascii())
}

/// The shortest digits that read back as the same `float`, or `double` if the size is 8.
fn decimal(float: f64, size: u8) -> String {
    let plain = float == 0.0 || (1e-5..1e16).contains(&float.abs());
    match (size, plain) {
        _ if float.is_nan() => "nan".to_owned(),
        (8.., true) => format!("{float}"),
        (8.., false) => format!("{float:e}"),
        (_, true) => format!("{}", float as f32),
        (_, false) => format!("{:e}", float as f32),
    }
}
