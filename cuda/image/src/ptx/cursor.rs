//! A position in PTX text, and its tokens.

use std::cell::Cell;
use std::ops::Range;

use super::{Error, Result};

/// A stretch of the module's text that is left for later.
#[derive(Clone, Debug)]
pub(super) struct Extent {
    bytes: Range<usize>,
    line: u32,
}

/// Always rests at the start of a token, or at the end.
#[derive(Clone)]
pub(super) struct Cursor<'a> {
    text: &'a str,
    at: usize,
    /// The line of an earlier position, so that lines are counted once.
    counted: Cell<(usize, u32)>,
}

fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$')
}

/// A cubin's copy of its PTX has NUL for newline.
fn ends_line(byte: u8) -> bool {
    matches!(byte, b'\n' | 0)
}

impl<'a> Cursor<'a> {
    pub fn new(text: &'a str) -> Self {
        let start = text.len() - text.trim_start_matches('\u{feff}').len();
        Self::over(text, &Extent { bytes: start..text.len(), line: 1 })
    }

    pub fn over(text: &'a str, extent: &Extent) -> Self {
        let text = text.get(extent.bytes.clone()).unwrap_or_default();
        let mut cursor = Cursor { text, at: 0, counted: Cell::new((0, extent.line)) };
        cursor.advance(0);
        cursor
    }

    pub fn line(&self) -> u32 {
        let (from, line) = self.counted.get();
        let passed = self.text.as_bytes()[from..self.at].iter().filter(|&&byte| ends_line(byte)).count();
        let line = line.saturating_add(passed as u32);
        self.counted.set((self.at, line));
        line
    }

    pub fn error(&self, message: impl Into<String>) -> Error {
        Error { line: self.line(), message: message.into() }
    }

    pub fn expected(&self, what: &str) -> Error {
        let found: String = self.rest().chars().take_while(|c| !c.is_whitespace()).take(24).collect();
        match found.is_empty() {
            true => self.error(format!("expected {what}, found the end")),
            false => self.error(format!("expected {what}, found {found:?}")),
        }
    }

    pub fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    pub fn peek(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    /// Takes `len` bytes, then passes white space and comments.
    pub fn advance(&mut self, len: usize) -> &'a str {
        let token = &self.rest()[..len];
        self.at += len;
        loop {
            let rest = &self.text.as_bytes()[self.at..];
            self.at += match rest {
                [0..=b' ', ..] => 1,
                [b'/', b'/', ..] | [b'#', ..] => {
                    rest.iter().position(|&b| ends_line(b)).unwrap_or(rest.len())
                }
                [b'/', b'*', ..] => self.rest()[2..].find("*/").map_or(rest.len(), |end| end + 4),
                _ => return token,
            };
        }
    }

    pub fn eat(&mut self, punctuation: &str) -> bool {
        self.rest().starts_with(punctuation) && !self.advance(punctuation.len()).is_empty()
    }

    pub fn expect(&mut self, punctuation: &str) -> Result<()> {
        if self.eat(punctuation) { Ok(()) } else { Err(self.expected(&format!("{punctuation:?}"))) }
    }

    /// The length of the token whose first byte is the next one.
    fn word_len(&self) -> usize {
        1 + self.rest().bytes().skip(1).take_while(|&byte| is_name_byte(byte)).count()
    }

    pub fn name(&mut self) -> Option<&'a str> {
        let first = self.peek()?;
        (first == b'%' || is_name_byte(first) && !first.is_ascii_digit())
            .then(|| self.advance(self.word_len()))
    }

    pub fn expect_name(&mut self) -> Result<&'a str> {
        self.name().ok_or_else(|| self.expected("a name"))
    }

    /// A directive or a modifier such as `.shared::cta`, without its dot.
    pub fn dotted(&mut self) -> Option<&'a str> {
        let bytes = self.rest().as_bytes().strip_prefix(b".")?;
        let mut len = 0;
        loop {
            len += match bytes[len..] {
                [byte, ..] if is_name_byte(byte) => 1,
                [b':', b':', ..] => 2,
                _ => return (len > 0).then(|| &self.advance(len + 1)[1..]),
            };
        }
    }

    pub fn peek_dotted(&self) -> Option<&'a str> {
        self.clone().dotted()
    }

    pub fn string(&mut self) -> Result<String> {
        let Some(inside) = self.rest().as_bytes().strip_prefix(b"\"") else {
            return Err(self.expected("a string"));
        };
        let (mut bytes, mut at) = (Vec::new(), 0);
        loop {
            let (byte, len) = match inside[at..] {
                [] => return Err(self.error("a string does not end")),
                [b'"', ..] => break,
                [byte, ..] => escape(&inside[at..]).unwrap_or((byte, 1)),
            };
            bytes.push(byte);
            at += len;
        }
        self.advance(at + 2);
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Moves to the next of these bytes that is outside strings and comments.
    fn seek(&mut self, wanted: impl Fn(u8) -> bool, what: &str) -> Result<u8> {
        loop {
            let Some(distance) = self.rest().bytes().position(|b| wanted(b) || matches!(b, b'"' | b'/'))
            else {
                return Err(self.error(format!("{what} is missing")));
            };
            self.at += distance;
            match self.text.as_bytes()[self.at..] {
                [b'"', ..] => drop(self.string()?),
                [b'/', b'/' | b'*', ..] => drop(self.advance(0)),
                [b'/', ..] => self.at += 1,
                _ => return Ok(self.text.as_bytes()[self.at]),
            }
        }
    }

    /// Takes the text up to the next semicolon, and passes that.
    pub fn statement(&mut self) -> Result<&'a str> {
        let start = self.at;
        self.seek(|byte| byte == b';', "a semicolon")?;
        let text = &self.text[start..self.at];
        self.advance(1);
        Ok(text.trim_end())
    }

    /// Passes a pair of brackets and returns what is between them.
    pub fn enclosed(&mut self, open: u8, close: u8) -> Result<Extent> {
        if self.peek() != Some(open) {
            return Err(self.expected(&format!("{:?}", char::from(open))));
        }
        let (start, line, mut depth) = (self.at + 1, self.line(), 0usize);
        loop {
            let bracket = self.seek(|byte| byte == open || byte == close, "a closing bracket")?;
            depth = if bracket == open { depth + 1 } else { depth - 1 };
            if depth == 0 {
                let bytes = start..self.at;
                self.advance(1);
                return Ok(Extent { bytes, line });
            }
            self.at += 1;
        }
    }

    /// Parses `item, item, ...` and the closing bracket.
    pub fn list<T>(&mut self, close: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }
}

/// The byte that an escape at the start of `text` stands for, and the escape's length.
pub(crate) fn escape(text: &[u8]) -> Option<(u8, usize)> {
    match *text {
        [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', ..] => {
            Some(((a & 7) << 6 | (b & 7) << 3 | (c & 7), 4))
        }
        [b'\\', byte @ (b'\\' | b'"'), ..] => Some((byte, 2)),
        _ => None,
    }
}
