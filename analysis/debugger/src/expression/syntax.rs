//! Text to a tree.

use rewarp_image::debug::{DebugInfo, Encoding, ScopeId, Type};

use super::kokkos::has_views;
use super::lookup::{integer, is_in_name, name_len};
use super::types::parse_type;
use crate::error::{Error, Result};
use crate::unknown::Unknown;
use crate::values::value::{Number, Value, float_type, integer_type};

/// It bounds the height of a tree, and so the recursion over it.
const MAX_OPERATORS: usize = 200;

/// Loosest first.
const BINARY: [&[&str]; 11] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<=", ">=", "<", ">"],
    &["<<", ">>"],
    &["@"],
    &["+", "-"],
    &["*", "/", "%"],
];
const UNARY: [&str; 6] = ["-", "+", "!", "~", "*", "&"];
const CASTS: [&str; 3] = ["static_cast", "reinterpret_cast", "const_cast"];
const LONG_SIGNS: [&str; 9] = ["||", "&&", "==", "!=", "<=", ">=", "<<", ">>", "->"];

#[derive(Clone, Debug)]
pub(crate) enum Expression {
    Literal(Value),
    /// With a `$`, it is a register, a parameter, an earlier value or a convenience variable.
    Name(String),
    /// `.` and `->` are one, as in gdb.
    Member(Box<Expression>, String),
    /// An `mdspan` takes several indices.
    Index(Box<Expression>, Vec<Expression>),
    /// Only a `Kokkos::View` can be called.
    Call(Box<Expression>, Vec<Expression>),
    Unary(&'static str, Box<Expression>),
    Binary(&'static str, Box<[Expression; 2]>),
    Conditional(Box<[Expression; 3]>),
    Cast(Type, Box<Expression>),
    SizeOf(Box<Expression>),
}

/// For use in any frame.
pub(crate) fn parse(text: &str, info: &DebugInfo) -> Result<Expression> {
    parse_in(text, info, &[])
}

pub(crate) fn parse_in(text: &str, info: &DebugInfo, scopes: &[ScopeId]) -> Result<Expression> {
    let mut parser = Parser { rest: text.trim_start(), operators: 0, info, scopes };
    let expression = parser.conditional()?;
    if parser.rest.is_empty() { Ok(expression) } else { Err(parser.expected("an operator")) }
}

fn literal(token: &str) -> Option<Value> {
    let digits = token.trim_end_matches(['u', 'l']);
    let (scalar, number) = match integer(digits) {
        Some(value) => {
            let (unsigned, long) = (token.contains('u'), token.contains('l'));
            let may_be_unsigned = unsigned || digits.starts_with('0');
            let fits = |&(size, signed): &(u8, bool)| {
                let allowed = if signed { !unsigned } else { may_be_unsigned };
                allowed && (size == 8 || !long) && u128::from(value) >> (size * 8 - u8::from(signed)) == 0
            };
            let (size, signed) =
                [(4, true), (4, false), (8, true)].into_iter().find(fits).unwrap_or((8, false));
            (integer_type(size, signed), Number::Integer(value.into()))
        }
        None if !token.contains(['.', 'e']) => return None,
        None => {
            let (digits, size) = token.strip_suffix('f').map_or((token, 8), |digits| (digits, 4));
            (float_type(size), Number::Float(digits.parse().ok()?))
        }
    };
    let bits = number.encode(&scalar);
    Some(Value::from_bits(Type::Scalar(scalar), Ok(bits)))
}

struct Parser<'a> {
    /// It never begins with a space.
    rest: &'a str,
    operators: usize,
    info: &'a DebugInfo,
    scopes: &'a [ScopeId],
}

impl<'a> Parser<'a> {
    fn expected(&self, expected: &'static str) -> Error {
        let found = if self.rest.is_empty() { "the end".to_owned() } else { format!("\"{}\"", self.rest) };
        Error::Syntax { expected, found }
    }

    fn take(&mut self, len: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest.trim_start();
        taken
    }

    fn eat(&mut self, signs: &[&'static str]) -> Result<Option<&'static str>> {
        let long = LONG_SIGNS.into_iter().find(|sign| self.rest.starts_with(sign));
        let next = long.or(self.rest.get(..1));
        let Some(sign) = signs.iter().copied().find(|&sign| Some(sign) == next) else { return Ok(None) };
        self.count_operator()?;
        self.take(sign.len());
        Ok(Some(sign))
    }

    fn count_operator(&mut self) -> Result<()> {
        self.operators += 1;
        if self.operators > MAX_OPERATORS { Err(self.expected("a shorter expression")) } else { Ok(()) }
    }

    fn eat_word(&mut self, word: &str) -> Result<bool> {
        let is_next = self.rest.strip_prefix(word).is_some_and(|rest| !rest.starts_with(is_in_name));
        if is_next {
            self.count_operator()?;
            self.take(word.len());
        }
        Ok(is_next)
    }

    /// A type between these two signs, if that is what comes next.
    fn enclosed_type(&mut self, open: char, close: char) -> Option<Result<Type>> {
        let (ty, rest) = parse_type(self.rest.strip_prefix(open)?, self.info, self.scopes)?;
        self.rest = rest.strip_prefix(close)?.trim_start();
        Some(ty)
    }

    fn conditional(&mut self) -> Result<Expression> {
        let condition = self.binary(0)?;
        if self.eat(&["?"])?.is_none() {
            return Ok(condition);
        }
        Ok(Expression::Conditional(Box::new([condition, self.enclosed(":")?, self.conditional()?])))
    }

    fn enclosed(&mut self, close: &'static str) -> Result<Expression> {
        let inner = self.conditional()?;
        self.eat(&[close])?.map(|_| inner).ok_or_else(|| self.expected(close))
    }

    fn list(&mut self, end: &'static str) -> Result<Vec<Expression>> {
        let mut indices = vec![self.conditional()?];
        while self.eat(&[","])?.is_some() {
            indices.push(self.conditional()?);
        }
        self.eat(&[end])?.map(|_| indices).ok_or_else(|| self.expected(end))
    }

    /// An expression whose operators are those of `BINARY[loosest..]`.
    fn binary(&mut self, loosest: usize) -> Result<Expression> {
        let mut left = self.unary()?;
        'operators: loop {
            for (level, signs) in BINARY.iter().enumerate().skip(loosest) {
                if let Some(sign) = self.eat(signs)? {
                    left = Expression::Binary(sign, Box::new([left, self.binary(level + 1)?]));
                    continue 'operators;
                }
            }
            return Ok(left);
        }
    }

    fn unary(&mut self) -> Result<Expression> {
        if let Some(sign) = self.eat(&UNARY)? {
            return Ok(Expression::Unary(sign, Box::new(self.unary()?)));
        }
        if self.eat_word("sizeof")? {
            let of_type =
                |ty: Result<Type>| Ok(Expression::Literal(Value::unknown(&ty?, Unknown::NotYetSet)));
            let operand = self.enclosed_type('(', ')').map_or_else(|| self.unary(), of_type)?;
            return Ok(Expression::SizeOf(Box::new(operand)));
        }
        let whole = self.rest;
        if let Some(ty) = self.enclosed_type('(', ')') {
            // With no operand after it, the name was that of a variable too.
            if self.rest.starts_with(|next| is_in_name(next) || "($'-+!~*&.".contains(next)) {
                self.count_operator()?;
                return Ok(Expression::Cast(ty?, Box::new(self.unary()?)));
            }
            self.rest = whole;
        }
        let mut expression = self.primary()?;
        while let Some(sign) = self.eat(&[".", "->", "[", "("])? {
            expression = match sign {
                "[" => Expression::Index(Box::new(expression), self.list("]")?),
                "(" if !has_views(self.info) => return Err(Error::NoCalls),
                "(" if self.eat(&[")"])?.is_some() => Expression::Call(Box::new(expression), Vec::new()),
                "(" => Expression::Call(Box::new(expression), self.list(")")?),
                _ => Expression::Member(Box::new(expression), self.name("a member's name")?),
            };
        }
        Ok(expression)
    }

    fn primary(&mut self) -> Result<Expression> {
        if self.eat(&["("])?.is_some() {
            return self.enclosed(")");
        }
        for cast in CASTS {
            if self.eat_word(cast)? {
                let ty = self.enclosed_type('<', '>').ok_or_else(|| self.expected("a type"))??;
                let mut operand = Box::new(self.primary()?);
                // That way it does not move to a base class.
                if cast == "reinterpret_cast" && matches!(&ty, Type::Pointer(it) if !it.reference) {
                    operand = Box::new(Expression::Cast(Type::pointer_to(Type::Void), operand));
                }
                return Ok(Expression::Cast(ty, operand));
            }
        }
        match self.rest.as_bytes() {
            [b'\'', ..] => self.character(),
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => self.number(),
            [b'$', rest @ ..] => {
                let percent = usize::from(matches!(rest.first(), Some(b'%' | b'$')));
                let name =
                    rest[percent..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_');
                Ok(Expression::Name(self.take(1 + percent + name.count()).to_owned()))
            }
            _ => self.name("a value").map(Expression::Name),
        }
    }

    fn number(&mut self) -> Result<Expression> {
        let (text, mut previous) = (self.rest.to_ascii_lowercase(), ' ');
        let end = text.find(|next: char| {
            let in_exponent = std::mem::replace(&mut previous, next) == 'e' && !text.starts_with("0x");
            !(next.is_ascii_alphanumeric() || next == '.' || in_exponent && "+-".contains(next))
        });
        let len = end.unwrap_or(text.len());
        let value = literal(&text[..len]).ok_or_else(|| self.expected("a number"))?;
        self.take(len);
        Ok(Expression::Literal(value))
    }

    fn character(&mut self) -> Result<Expression> {
        let (code, len) = match *self.rest.as_bytes() {
            [_, b'\\', b'r', b'\'', ..] => (b'\r', 4),
            [_, b'\\', b'n', b'\'', ..] => (b'\n', 4),
            [_, b'\\', b't', b'\'', ..] => (b'\t', 4),
            [_, b'\\', sign @ (b'\\' | b'\'' | b'"'), b'\'', ..] => (sign, 4),
            [_, letter, b'\'', ..] => (letter, 3),
            _ => numbered_character(self.rest).ok_or_else(|| self.expected("a character"))?,
        };
        self.take(len);
        Ok(Expression::Literal(Value::from_bits(Type::scalar("char", Encoding::Signed, 1), Ok(code.into()))))
    }

    fn name(&mut self, what: &'static str) -> Result<String> {
        match name_len(self.rest) {
            0 => Err(self.expected(what)),
            len => Ok(self.take(len).to_owned()),
        }
    }
}

/// The code and length of `'\x41'` or `'\101'`, if the text begins with such a one.
fn numbered_character(text: &str) -> Option<(u8, usize)> {
    let (escape, _) = text.strip_prefix("'\\")?.split_once('\'')?;
    let (digits, radix) = escape.strip_prefix('x').map_or((escape, 8), |digits| (digits, 16));
    Some((u8::from_str_radix(digits, radix).ok()?, escape.len() + 3))
}
