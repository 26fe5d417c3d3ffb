//! Bytes spelled as numbers and names: initialisers and `.section` contents.

use super::Result;
use super::cursor::Cursor;
use super::expression::{Constant, MAX_NESTING};
use super::types::{Kind, Type};

/// Zeros that a short row of an initialiser may stand for. It keeps a small text from taking much memory.
const MAX_PADDING: u64 = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Data {
    /// Zero where a reference goes.
    pub bytes: Vec<u8>,
    pub references: Vec<Reference>,
    /// The labels defined in a section, with their offsets.
    pub labels: Vec<(String, u64)>,
}

/// A field that holds the low `size` bytes of `(symbol - minus + addend) >> shift`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reference {
    pub offset: u64,
    pub size: u8,
    /// A variable, a function, a label, or a section such as `.debug_abbrev`.
    pub symbol: String,
    pub minus: Option<String>,
    pub addend: i64,
    /// Not 0 where a packed structure spells a pointer byte by byte.
    pub shift: u8,
    /// The symbol's generic address is meant, not its address within its space.
    pub generic: bool,
}

impl Cursor<'_> {
    /// `sizes` are those of the variable, of a row, and so on down to an element.
    pub(super) fn initializer(&mut self, element: Type, sizes: &[u64]) -> Result<Data> {
        let mut data = Data::default();
        self.rows(element, sizes, 0, &mut data)?;
        Ok(data)
    }

    fn rows(&mut self, element: Type, sizes: &[u64], depth: u32, data: &mut Data) -> Result<()> {
        if !self.eat("{") {
            return self.field(element, data);
        }
        if depth > MAX_NESTING {
            return Err(self.error("an initialiser is nested too deeply"));
        }
        let end = data.bytes.len() as u64 + sizes.get(depth as usize).unwrap_or(&0);
        self.list("}", |cursor| cursor.rows(element, sizes, depth + 1, data))?;
        let padding = end.saturating_sub(data.bytes.len() as u64);
        if depth > 0 && padding > 0 && self.peek() == Some(b',') {
            if padding > MAX_PADDING || end > 1 << 28 {
                return Err(self.error("an initialiser leaves out too much of a row"));
            }
            data.bytes.resize(end as usize, 0);
        }
        Ok(())
    }

    /// Appends the contents of a section, up to the end of the text.
    pub(super) fn section(&mut self, data: &mut Data) -> Result<()> {
        while self.peek().is_some() {
            if let Some(label) = self.name() {
                self.expect(":")?;
                data.labels.push((label.to_owned(), data.bytes.len() as u64));
                continue;
            }
            let element = self.dotted().and_then(Type::from_name).ok_or_else(|| self.expected("data"))?;
            self.field(element, data)?;
            while self.eat(",") {
                self.field(element, data)?;
            }
        }
        Ok(())
    }

    fn field(&mut self, element: Type, data: &mut Data) -> Result<()> {
        let (offset, size) = (data.bytes.len() as u64, element.bytes() as u8);
        let place = Reference { offset, size, ..Reference::default() };
        let mut bits = 0;
        if let Some(reference) = self.reference(&place)? {
            data.references.push(reference);
        } else {
            bits = match (self.constant()?, element.kind, element.bits) {
                (Constant::Integer(mask), ..) if self.eat("(") => {
                    let shift = mask.trailing_zeros() % 64;
                    let byte = match self.reference(&Reference { shift: shift as u8, ..place })? {
                        Some(reference) => {
                            data.references.push(reference);
                            0
                        }
                        None => (self.integer()? & mask) as u64 >> shift,
                    };
                    self.expect(")")?;
                    byte.into()
                }
                (Constant::Integer(value), Kind::Float, 32) => (value as f32).to_bits().into(),
                (Constant::Integer(value), Kind::Float, 64) => (value as f64).to_bits().into(),
                (Constant::Integer(value), ..) => value.into(),
                (Constant::Single(bits), _, 64) => f64::from(f32::from_bits(bits)).to_bits().into(),
                (Constant::Single(bits), ..) => bits.into(),
                (Constant::Double(value), _, 32) => (value as f32).to_bits().into(),
                (Constant::Double(value), ..) => i128::from(value.to_bits()),
            };
        }
        data.bytes.extend_from_slice(&bits.to_le_bytes()[..element.bytes() as usize]);
        Ok(())
    }

    fn reference(&mut self, place: &Reference) -> Result<Option<Reference>> {
        let symbol = match self.peek() {
            Some(b'.') => self.dotted().map(|section| format!(".{section}")),
            _ => self.name().map(str::to_owned),
        };
        let Some(symbol) = symbol else { return Ok(None) };
        let mut reference = Reference { symbol, ..place.clone() };
        if reference.symbol == "generic" && self.eat("(") {
            reference.generic = true;
            reference.symbol = self.expect_name()?.to_owned();
            self.expect(")")?;
        }
        let mut ahead = self.clone();
        if ahead.eat("-")
            && let Some(other) = ahead.name()
        {
            reference.minus = Some(other.to_owned());
            *self = ahead;
        }
        reference.addend = self.offset()?;
        Ok(Some(reference))
    }
}
