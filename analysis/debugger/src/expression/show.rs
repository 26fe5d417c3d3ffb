//! Reads a value, and what it refers to, for showing.

use rewarp_image::debug::{Encoding, Type};
use rewarp_trace::Span;

use super::Evaluator;
use crate::unknown::Byte;
use crate::values::format::{self, Format, MAX_ELEMENTS, PointerReader};
use crate::values::value::{Area, Content, Value};

/// Text is read in aligned pieces, since it may end just before unmapped memory.
const TEXT_PIECE: u64 = 64;

impl Evaluator<'_> {
    /// The value with its bytes read, so that it no longer depends on the position, and its text.
    pub fn show(&mut self, value: Value, format: Format) -> (Value, String) {
        let value = match value.ty {
            Type::Array { count: 0, .. } => self.decayed(value.clone()).unwrap_or(value),
            _ => value,
        };
        let bytes = self.bytes(&value);
        let marks: Vec<_> = match value.content {
            Content::At(Area::Global, start) => {
                let bytes = (0..bytes.len() as u64).map(|index| Span::new(start.wrapping_add(index), 1));
                bytes.map(|byte| self.source.is_marked(byte)).collect()
            }
            _ => Vec::new(),
        };
        let text = match value.content {
            Content::Unknown(why) => format!("<{why}>"),
            _ => format::render(&self.names.program.info, &value.ty, (&bytes, &marks), format, Some(self)),
        };
        (Value { ty: value.ty, content: Content::Bytes(bytes) }, text)
    }

    /// The bytes from this value's place up to a zero, or one more than are shown.
    pub fn text_at(&mut self, first: &Value) -> Vec<Byte> {
        let Content::At(area, start) = first.content else { return self.bytes(first) };
        let mut text: Vec<Byte> = Vec::new();
        while text.len() <= MAX_ELEMENTS && text.iter().all(|byte| byte.is_ok_and(|byte| byte != 0)) {
            let (offset, element) = (text.len() as u64, Type::scalar("char", Encoding::Signed, 1).into());
            let count = TEXT_PIECE - start.wrapping_add(offset) % TEXT_PIECE;
            text.extend(match (area, start.checked_add(offset + count)) {
                (Area::Global | Area::Constant, Some(end)) => {
                    self.source.read_text(area, Span::new(end - count, count))
                }
                _ => self.bytes(&first.part(Type::Array { element, count }, offset)),
            });
        }
        text
    }
}

impl PointerReader for Evaluator<'_> {
    fn follow(&mut self, pointer: &Type, address: u128) -> Vec<Byte> {
        let Some(target) = self.target(&Value::from_bits(pointer.clone(), Ok(address)), Ok(0)) else {
            return Vec::new();
        };
        match pointer {
            Type::Pointer(pointer) if pointer.reference => self.bytes(&target),
            _ => self.text_at(&target),
        }
    }
}
