//! Text to a tree.

use rewarp_image::debug::Type;

use crate::error::{Error, Result};
use crate::value::{Number, Value, float_type, integer_type};

/// It bounds the height of a tree, and so the recursion over it.
const MAX_OPERATORS: usize = 200;

/// Loosest first.
const BINARY: [&[&str]; 10] = [
    &["||"],
    &["&&"],
    &["|"],
    &["^"],
    &["&"],
    &["==", "!="],
    &["<=", ">=", "<", ">"],
    &["<<", ">>"],
    &["+", "-"],
    &["*", "/", "%"],
];
const UNARY: [&str; 6] = ["-", "+", "!", "~", "*", "&"];
const LONG_SIGNS: [&str; 9] = ["||", "&&", "==", "!=", "<=", ">=", "<<", ">>", "->"];

#[derive(Debug)]
pub(crate) enum Expression {
    Literal(Value),
    Name(String),
    /// What follows a `$`: a register, or the number of an earlier value.
    Dollar(String),
    /// `.` and `->` are one, as in gdb.
    Member(Box<Expression>, String),
    Index(Box<[Expression; 2]>),
    Unary(&'static str, Box<Expression>),
    Binary(&'static str, Box<[Expression; 2]>),
}

pub(crate) fn parse(text: &str) -> Result<Expression> {
    let mut parser = Parser { rest: text.trim_start(), operators: 0 };
    let expression = parser.binary(0)?;
    if parser.rest.is_empty() { Ok(expression) } else { Err(parser.expected("an operator")) }
}

/// As C writes one, without a suffix.
pub(crate) fn integer(text: &str) -> Option<u64> {
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', b'b' | b'B', ..] => (&text[2..], 2),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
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
        self.operators += 1;
        if self.operators > MAX_OPERATORS {
            return Err(self.expected("a shorter expression"));
        }
        self.take(sign.len());
        Ok(Some(sign))
    }

    fn enclosed(&mut self, close: &'static str) -> Result<Expression> {
        let inner = self.binary(0)?;
        self.eat(&[close])?.map(|_| inner).ok_or_else(|| self.expected(close))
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
        let mut expression = self.primary()?;
        while let Some(sign) = self.eat(&[".", "->", "["])? {
            expression = match sign {
                "[" => Expression::Index(Box::new([expression, self.enclosed("]")?])),
                _ => Expression::Member(Box::new(expression), self.name("a member's name")?),
            };
        }
        Ok(expression)
    }

    fn primary(&mut self) -> Result<Expression> {
        if self.eat(&["("])?.is_some() {
            return self.enclosed(")");
        }
        match self.rest.as_bytes() {
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => self.number(),
            [b'$', rest @ ..] => {
                let percent = usize::from(rest.first() == Some(&b'%'));
                let name =
                    rest[percent..].iter().take_while(|byte| byte.is_ascii_alphanumeric() || **byte == b'_');
                Ok(Expression::Dollar(self.take(1 + percent + name.count())[1..].to_owned()))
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

    fn name(&mut self, what: &'static str) -> Result<String> {
        match self
            .rest
            .find(|next: char| !(next.is_alphanumeric() || "_:".contains(next)))
            .unwrap_or(self.rest.len())
        {
            0 => Err(self.expected(what)),
            len => Ok(self.take(len).to_owned()),
        }
    }
}
