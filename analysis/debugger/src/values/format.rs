//! Values as gdb writes them.

use rewarp_image::debug::{DebugInfo, Encoding, Pointer, RecordId, Scalar, Type, Window};

use super::library::{Container, Extent, Field, array_of_view, container};
use super::value::{self, Number};
use crate::unknown::{Byte, Unknown};

/// gdb's own limits: on the scalars shown, and on equal elements before they are counted instead.
pub(crate) const MAX_ELEMENTS: usize = 200;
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
    /// The text that a pointer or an array of bytes holds.
    String,
}

/// What is needed to show a value beyond its own bytes.
pub(crate) trait PointerReader {
    /// The bytes of the text that a pointer points at, or those of a reference's target.
    fn follow(&mut self, pointer: &Type, address: u128) -> Vec<Byte>;
}

/// `marks` says, for some first bytes, whether another block may have changed them.
pub(crate) fn render(
    info: &DebugInfo,
    ty: &Type,
    (bytes, marks): (&[Byte], &[bool]),
    format: Format,
    reader: Option<&mut dyn PointerReader>,
) -> String {
    let text = Renderer { info, format, elements_left: MAX_ELEMENTS, bytes, marks, reader }.value(ty, 0, 0);
    match ty {
        Type::Pointer(_) if format == Format::Natural && !text.starts_with('<') => format!("({ty}) {text}"),
        _ => text,
    }
}

/// Up to its end, in quotes. `None` if some of that is not known.
pub(crate) fn quoted(bytes: &[Byte]) -> Option<String> {
    let text = bytes.iter().take(MAX_ELEMENTS).take_while(|byte| **byte != Ok(0));
    let text = text.copied().collect::<Result<Vec<_>, _>>().ok()?;
    let is_cut = text.len() == MAX_ELEMENTS && bytes.get(MAX_ELEMENTS).is_some_and(|byte| *byte != Ok(0));
    Some(format!("\"{}\"{}", text.escape_ascii(), if is_cut { "..." } else { "" }))
}

struct Renderer<'a, 'f> {
    info: &'a DebugInfo,
    format: Format,
    elements_left: usize,
    bytes: &'a [Byte],
    marks: &'a [bool],
    reader: Option<&'f mut dyn PointerReader>,
}

fn slice<T>(all: &[T], offset: u64, len: u64) -> &[T] {
    let rest = all.get(offset as usize..).unwrap_or_default();
    &rest[..rest.len().min(len as usize)]
}

impl Renderer<'_, '_> {
    fn is_text(&self, element: &Type) -> bool {
        let is_char = matches!(element, Type::Scalar(scalar) if &*scalar.name == "char");
        self.format == Format::String || self.format == Format::Natural && is_char
    }

    fn marked(&self, text: String, offset: u64, len: u64) -> String {
        let is_marked = !text.starts_with('<') && slice(self.marks, offset, len).contains(&true);
        if is_marked { text + " <?>" } else { text }
    }

    /// A pointer to text with the text, and a reference with its target.
    fn pointer(&mut self, ty: &Type, pointer: &Pointer, address: u128) -> String {
        let text = format!("{}{address:#x}", if pointer.reference { "@" } else { "" });
        let is_followed = address != 0 && (pointer.reference || self.is_text(&pointer.target));
        let Some(reader) = self.reader.as_mut().filter(|_| is_followed) else { return text };
        let bytes = reader.follow(ty, address);
        match quoted(&bytes) {
            _ if pointer.reference => {
                format!("{text}: {}", render(self.info, &pointer.target, (&bytes, &[]), self.format, None))
            }
            Some(quoted) => format!("{text} {quoted}"),
            None => text,
        }
    }

    fn value(&mut self, ty: &Type, offset: u64, depth: usize) -> String {
        let bytes = slice(self.bytes, offset, ty.size());
        let wholly_unknown =
            matches!(bytes, [first @ Err(_), rest @ ..] if rest.iter().all(|byte| byte == first));
        let parts = match ty {
            _ if wholly_unknown => return self.leaf(ty, value::bits(bytes, 1)),
            Type::Array { .. } | Type::Record { .. } if depth == MAX_DEPTH => vec!["...".to_owned()],
            // What follows the end of a text would be hidden, so such an array is shown by its elements.
            Type::Array { element, .. }
                if element.size() == 1
                    && self.is_text(element)
                    && (self.format == Format::String || is_whole_text(bytes))
                    && let Some(text) = quoted(bytes) =>
            {
                self.elements_left = self.elements_left.saturating_sub(1);
                return self.marked(text, offset, ty.size());
            }
            Type::Array { element, count } => self.elements(element, *count, offset, depth + 1),
            Type::Record { .. }
                if let Some(text) =
                    container(self.info, ty).and_then(|it| self.container(it, offset, depth + 1)) =>
            {
                return text;
            }
            Type::Record { id, .. } => self.members(*id, offset, depth + 1),
            _ => {
                let text = self.leaf(ty, value::bits(bytes, ty.size()));
                return self.marked(text, offset, ty.size());
            }
        };
        if parts.len() < 2 {
            self.elements_left = self.elements_left.saturating_sub(1);
        }
        format!("{{{}}}", parts.join(", "))
    }

    /// `None` if it depends on bytes that are not known.
    fn container(&mut self, container: Container, start: u64, depth: usize) -> Option<String> {
        let bytes = self.bytes;
        let bits = |it: &Field| {
            value::bits(slice(bytes, start.saturating_add(it.offset), it.ty.size()), it.ty.size()).ok()
        };
        let mut shown = |it: &Field| self.value(&it.ty, start.saturating_add(it.offset), depth);
        Some(match container {
            Container::Array(elements) => shown(&elements),
            Container::Optional { engaged, .. } if bits(&engaged)? == 0 => "nullopt".into(),
            Container::Optional { value, .. } => format!("{{{}}}", shown(&value)),
            Container::Tuple(fields) => {
                format!("{{{}}}", Vec::from_iter(fields.iter().map(shown)).join(", "))
            }
            Container::Complex([real, imaginary]) => {
                format!("{} + {}i", shown(&real), shown(&imaginary)).replace("+ -", "- ")
            }
            Container::View { pointer, extents, is_by_column } => {
                let extents = extents.iter().map(|it| match it {
                    Extent::Fixed(count) => Some(*count),
                    Extent::Stored(field) => Some(bits(field)? as u64),
                });
                let (extents, address) = (extents.collect::<Option<Vec<_>>>()?, bits(&pointer)?);
                let shape = Vec::from_iter(extents.iter().map(u64::to_string)).join("×");
                let order = if is_by_column && extents.len() > 1 { " by column" } else { "" };
                let (head, target) = (
                    format!("{shape}{order} at {address:#x}"),
                    array_of_view(&pointer.ty, &extents, is_by_column)?,
                );
                let reference = Pointer {
                    target: target.clone(),
                    to_const: false,
                    reference: true,
                    window: Window::Generic,
                };
                match self.reader.as_mut().filter(|_| address != 0 && target.size() > 0) {
                    Some(reader) => {
                        let bytes = reader.follow(&Type::Pointer(reference.into()), address);
                        format!(
                            "{{{head}: {}}}",
                            render(self.info, &target, (&bytes, &[]), self.format, None)
                        )
                    }
                    None => format!("{{{head}}}"),
                }
            }
        })
    }

    fn elements(&mut self, element: &Type, count: u64, offset: u64, depth: usize) -> Vec<String> {
        let (size, bytes, marks) = (element.size().max(1), self.bytes, self.marks);
        let read = slice(bytes, offset, size.saturating_mul(count)).len() as u64 / size;
        let at = |index: u64| {
            (slice(bytes, offset + index * size, size), slice(marks, offset + index * size, size))
        };
        let (mut parts, mut index) = (Vec::new(), 0);
        while index < read && self.elements_left > 0 {
            let text = self.value(element, offset + index * size, depth);
            let repeats = (index..read).take_while(|&other| at(other) == at(index)).count();
            let run = if repeats >= MAX_REPEATS { repeats as u64 } else { 1 };
            parts.push(if run > 1 { format!("{text} <repeats {run} times>") } else { text });
            index += run;
        }
        parts.extend((index < count).then(|| "...".to_owned()));
        parts
    }

    fn members(&mut self, record: RecordId, start: u64, depth: usize) -> Vec<String> {
        let mut parts = Vec::new();
        for member in &self.info.record(record).members {
            if self.elements_left == 0 {
                parts.push("...".to_owned());
                break;
            }
            let offset = start.saturating_add(member.offset);
            let text = match member.bits {
                Some(field) => {
                    let text =
                        self.leaf(&member.ty, value::bit_field(member, field, slice(self.bytes, offset, 16)));
                    self.marked(text, offset, member.ty.size())
                }
                None => self.value(&member.ty, offset, depth),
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
            (Format::Natural | Format::String, Type::Pointer(pointer), _) => {
                self.pointer(ty, pointer, unsigned)
            }
            (Format::Hexadecimal, ..) => format!("{unsigned:#x}"),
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

fn is_whole_text(bytes: &[Byte]) -> bool {
    let (text, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == Ok(0)).unwrap_or(bytes.len()));
    !text.is_empty() && rest.iter().all(|byte| matches!(byte, Ok(0) | Err(Unknown::NotYetSet)))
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
