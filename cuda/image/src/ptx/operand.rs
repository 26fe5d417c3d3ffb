//! Operands of instructions.

use super::Result;
use super::cursor::Cursor;
use super::expression::{Constant, MAX_NESTING};

#[derive(Clone, Debug, PartialEq)]
pub enum Operand<'a> {
    /// Index into [`super::Body::registers`].
    Register(u32),
    /// Index into [`super::Body::variables`].
    Variable(u32),
    /// The ordinal of the instruction that a label of this function stands before.
    Label(u32),
    /// Those of a `.branchtargets` list.
    Labels(Vec<u32>),
    /// Any other name: a module's variable or function, a special register, a call's prototype.
    Symbol(&'a str),
    /// `%tid.x`, or a video instruction's `%r1.b0`.
    Part(Box<Operand<'a>>, &'a str),
    Integer(i64),
    /// The bits of a `0f` literal.
    Single(u32),
    /// Any other floating-point literal.
    Double(f64),
    /// `!p`
    Not(Box<Operand<'a>>),
    /// `d|p`
    Pair(Box<[Operand<'a>; 2]>),
    /// `_`
    Sink,
    /// `{a, b}`, or a register of a vector type.
    Vector(Vec<Operand<'a>>),
    /// `(a, b)` in a call.
    List(Vec<Operand<'a>>),
    /// `name+4` or `name[1]`, in bytes.
    Offset(Box<Operand<'a>>, i64),
    /// `[base+4]`
    Address(Box<Operand<'a>>, i64),
    /// `[texture, {x, y}]`
    Coordinates(Vec<Operand<'a>>),
    /// The rest of an instruction whose operands have none of these forms.
    Unknown(&'a str),
}

impl<'a> Operand<'a> {
    pub fn symbol(&self) -> Option<&'a str> {
        if let Operand::Symbol(name) = self { Some(name) } else { None }
    }

    /// The registers, names and numbers that it is made of, in order.
    pub fn leaves(&self) -> Vec<&Self> {
        use Operand::*;
        match self {
            Part(inner, _) | Not(inner) | Offset(inner, _) | Address(inner, _) => inner.leaves(),
            Pair(pair) => pair.iter().flat_map(Self::leaves).collect(),
            Vector(all) | List(all) | Coordinates(all) => all.iter().flat_map(Self::leaves).collect(),
            leaf => vec![leaf],
        }
    }
}

/// What names mean at an instruction.
pub(super) trait Resolver<'a> {
    fn resolve(&mut self, name: &'a str) -> Operand<'a>;
    fn element_size(&self, array: &Operand) -> Option<u64>;
}

/// The operands in `text`, which is all that follows an instruction's modifiers.
pub(super) fn parse<'a>(text: &'a str, call: bool, names: &mut dyn Resolver<'a>) -> Vec<Operand<'a>> {
    let mut parser = Parser { cursor: Cursor::new(text), call, names };
    let mut operands = Vec::new();
    while parser.cursor.peek().is_some() {
        let rest = parser.cursor.rest();
        match parser.operand(0) {
            Ok(operand) if parser.cursor.eat(",") || parser.cursor.peek().is_none() => operands.push(operand),
            _ => {
                operands.push(Operand::Unknown(rest));
                break;
            }
        }
    }
    operands
}

struct Parser<'a, 'n> {
    cursor: Cursor<'a>,
    /// Parentheses enclose lists, not expressions.
    call: bool,
    names: &'n mut dyn Resolver<'a>,
}

impl<'a> Parser<'a, '_> {
    fn operand(&mut self, depth: u32) -> Result<Operand<'a>> {
        if depth > MAX_NESTING {
            return Err(self.cursor.error("an operand is nested too deeply"));
        }
        if self.cursor.eat("{") {
            return self.list("}", depth).map(Operand::Vector);
        }
        if self.call && self.cursor.eat("(") {
            return self.list(")", depth).map(Operand::List);
        }
        if self.cursor.eat("[") {
            return Ok(match <[_; 1]>::try_from(self.list("]", depth)?) {
                Ok([Operand::Offset(base, offset)]) => Operand::Address(base, offset),
                Ok([base]) => Operand::Address(Box::new(base), 0),
                Err(several) => Operand::Coordinates(several),
            });
        }
        let before = self.cursor.clone();
        let inverted = self.cursor.eat("!");
        match self.cursor.name().filter(|&name| name != "WARP_SZ") {
            Some(name) if inverted => Ok(Operand::Not(Box::new(self.named(name, depth)?))),
            Some(name) => self.named(name, depth),
            None => {
                self.cursor = before;
                Ok(match self.cursor.constant()? {
                    Constant::Integer(value) => Operand::Integer(value),
                    Constant::Single(bits) => Operand::Single(bits),
                    Constant::Double(value) => Operand::Double(value),
                })
            }
        }
    }

    fn list(&mut self, close: &str, depth: u32) -> Result<Vec<Operand<'a>>> {
        let mut items = Vec::new();
        while !self.cursor.eat(close) {
            items.push(self.operand(depth + 1)?);
            self.cursor.eat(",");
        }
        Ok(items)
    }

    fn named(&mut self, name: &'a str, depth: u32) -> Result<Operand<'a>> {
        let mut operand = self.names.resolve(name);
        if let Some(part) = self.cursor.dotted() {
            let element = "xyzw".find(part).or("rgba".find(part));
            operand = match (operand, element) {
                (Operand::Vector(mut all), Some(index)) if index < all.len() => all.swap_remove(index),
                (whole, _) => Operand::Part(Box::new(whole), part),
            };
        }
        Ok(match self.cursor.peek() {
            Some(b'+' | b'-') => Operand::Offset(Box::new(operand), self.cursor.offset()?),
            Some(b'|') => {
                self.cursor.advance(1);
                Operand::Pair(Box::new([operand, self.operand(depth + 1)?]))
            }
            Some(b'[') => {
                self.cursor.advance(1);
                let size =
                    self.names.element_size(&operand).ok_or_else(|| self.cursor.expected("an array"))?;
                let index = self.cursor.integer()?;
                self.cursor.expect("]")?;
                Operand::Offset(Box::new(operand), index.wrapping_mul(size as i64))
            }
            _ => operand,
        })
    }
}
