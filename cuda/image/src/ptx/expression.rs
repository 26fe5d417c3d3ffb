//! Literals and constant expressions, which follow C.

use super::Result;
use super::cursor::Cursor;

/// Bounds the recursion on brackets and prefix operators.
pub(super) const MAX_NESTING: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(super) enum Constant {
    Integer(i64),
    /// The bits of a `0f` literal, which stay exact even for a signalling NaN.
    Single(u32),
    Double(f64),
}

/// Longer spellings come before their prefixes.
const OPERATORS: [(&str, u8); 18] = [
    ("||", 1),
    ("&&", 2),
    ("==", 6),
    ("!=", 6),
    ("<=", 7),
    (">=", 7),
    ("<<", 8),
    (">>", 8),
    ("|", 3),
    ("^", 4),
    ("&", 5),
    ("<", 7),
    (">", 7),
    ("+", 9),
    ("-", 9),
    ("*", 10),
    ("/", 10),
    ("%", 10),
];

impl Cursor<'_> {
    pub(super) fn literal(&mut self) -> Result<Constant> {
        let rest = self.rest();
        let mut len = rest.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'.').count();
        let decimal = rest.as_bytes().get(1).is_none_or(|second| !b"xXbBfFdD".contains(second));
        if decimal && rest[..len].ends_with(['e', 'E']) && rest[len..].starts_with(['+', '-']) {
            len += 1 + rest[len + 1..].bytes().take_while(u8::is_ascii_digit).count();
        }
        let word = rest[..len].trim_end_matches('U');
        let digits = |skip: usize, radix| u64::from_str_radix(&word[skip..], radix).ok();
        let integer = |skip, radix| digits(skip, radix).map(|value| Constant::Integer(value as i64));
        let constant = match word.as_bytes() {
            [b'0', b'x' | b'X', ..] => integer(2, 16),
            [b'0', b'b' | b'B', ..] => integer(2, 2),
            [b'0', b'f' | b'F', ..] => digits(2, 16).map(|bits| Constant::Single(bits as u32)),
            [b'0', b'd' | b'D', ..] => digits(2, 16).map(|bits| Constant::Double(f64::from_bits(bits))),
            [b'0'..=b'9' | b'.', ..] if word.contains(['.', 'e', 'E']) => {
                word.parse().ok().map(Constant::Double)
            }
            [b'0', ..] => integer(0, 8),
            _ => integer(0, 10),
        };
        let constant = constant.ok_or_else(|| self.expected("a number"))?;
        self.advance(len);
        Ok(constant)
    }

    /// A literal that counts something.
    pub(super) fn count<T: TryFrom<i64>>(&mut self) -> Result<T> {
        match self.literal()? {
            Constant::Integer(value) => {
                T::try_from(value).map_err(|_| self.error("a number is out of range"))
            }
            _ => Err(self.error("expected an integer")),
        }
    }

    pub(super) fn constant(&mut self) -> Result<Constant> {
        self.conditional(0)
    }

    pub(super) fn integer(&mut self) -> Result<i64> {
        match self.constant()? {
            Constant::Integer(value) => Ok(value),
            _ => Err(self.error("expected an integer")),
        }
    }

    /// What follows a name in `name+4`, `name+-4` or `name-4`.
    pub(super) fn offset(&mut self) -> Result<i64> {
        if matches!(self.peek(), Some(b'+' | b'-')) { self.integer() } else { Ok(0) }
    }

    fn conditional(&mut self, depth: u32) -> Result<Constant> {
        let condition = self.binary(1, depth)?;
        if !self.eat("?") {
            return Ok(condition);
        }
        let yes = self.conditional(depth + 1)?;
        self.expect(":")?;
        let no = self.conditional(depth + 1)?;
        Ok(if matches!(condition, Constant::Integer(0)) { no } else { yes })
    }

    fn binary(&mut self, least: u8, depth: u32) -> Result<Constant> {
        let mut left = self.unary(depth)?;
        while !matches!(self.peek(), None | Some(b',' | b';' | b']'))
            && let Some(&(operator, rank)) = OPERATORS.iter().find(|(text, _)| self.rest().starts_with(text))
            && rank >= least
        {
            self.advance(operator.len());
            let right = self.binary(rank + 1, depth + 1)?;
            left = apply(operator, left, right).ok_or_else(|| self.error("a constant has no value"))?;
        }
        Ok(left)
    }

    fn unary(&mut self, depth: u32) -> Result<Constant> {
        if depth > MAX_NESTING {
            return Err(self.error("an expression is nested too deeply"));
        }
        if self.eat("WARP_SZ") {
            return Ok(Constant::Integer(32));
        }
        if self.eat("(") {
            if self.eat(".s64") || self.eat(".u64") {
                self.expect(")")?;
                return self.unary(depth + 1);
            }
            let value = self.conditional(depth + 1)?;
            return self.expect(")").map(|()| value);
        }
        let Some(operator @ (b'+' | b'-' | b'!' | b'~')) = self.peek() else { return self.literal() };
        self.advance(1);
        Ok(match (operator, self.unary(depth + 1)?) {
            (b'+', value) => value,
            (b'-', Constant::Integer(value)) => Constant::Integer(value.wrapping_neg()),
            (b'-', Constant::Single(bits)) => Constant::Single(bits ^ 1 << 31),
            (b'-', Constant::Double(value)) => Constant::Double(-value),
            (b'!', Constant::Integer(value)) => Constant::Integer((value == 0).into()),
            (_, Constant::Integer(value)) => Constant::Integer(!value),
            _ => return Err(self.error("expected an integer")),
        })
    }
}

fn apply(operator: &str, left: Constant, right: Constant) -> Option<Constant> {
    match (left, right) {
        (Constant::Integer(a), Constant::Integer(b)) => Some(Constant::Integer(match operator {
            "||" => (a != 0 || b != 0).into(),
            "&&" => (a != 0 && b != 0).into(),
            "==" => (a == b).into(),
            "!=" => (a != b).into(),
            "<=" => (a <= b).into(),
            ">=" => (a >= b).into(),
            "<" => (a < b).into(),
            ">" => (a > b).into(),
            "<<" => a.wrapping_shl(b as u32),
            ">>" => a.wrapping_shr(b as u32),
            "|" => a | b,
            "^" => a ^ b,
            "&" => a & b,
            "+" => a.wrapping_add(b),
            "-" => a.wrapping_sub(b),
            "*" => a.wrapping_mul(b),
            "/" => a.checked_div(b)?,
            _ => (a as u64).checked_rem(b as u64)? as i64,
        })),
        (Constant::Double(a), Constant::Double(b)) => Some(Constant::Double(match operator {
            "+" => a + b,
            "-" => a - b,
            "*" => a * b,
            "/" => a / b,
            _ => return None,
        })),
        _ => None,
    }
}
