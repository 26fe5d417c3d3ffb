//! Device `printf`, which formats as the C library does.

use rewarp_trace::history::Cause;

use super::{Invocation, MAX_STRING};
use crate::Output;

/// Bounds a width or a precision.
const MAX_FIELD: usize = 1 << 15;
/// A GPU takes no more arguments, and prints the rest of the format as it stands.
const MAX_ARGUMENTS: u32 = 32;

#[derive(Default)]
struct Specification {
    flags: Vec<u8>,
    width: usize,
    precision: Option<usize>,
    /// Of an integer argument.
    bytes: usize,
}

struct Printer<'p, 'c, 'a> {
    call: &'p mut Invocation<'c, 'a>,
    next_argument: u64,
    arguments: u32,
    text: Vec<u8>,
}

pub(super) fn print(call: &mut Invocation) -> Result<(), Cause> {
    let (format, next_argument) = (call.argument(0, 8)?, call.argument(1, 8)?);
    if format == 0 {
        call.give(2, &(-1i32).to_le_bytes());
        return Ok(());
    }
    let format = call.string(format, MAX_STRING)?;
    let (mut printer, mut rest) =
        (Printer { call, next_argument, arguments: 0, text: Vec::new() }, &format[..]);
    while let Some(at) =
        rest.iter().position(|&byte| byte == b'%').filter(|_| printer.arguments < MAX_ARGUMENTS)
    {
        printer.text.extend(&rest[..at]);
        let directive = &rest[at..];
        rest = &directive[1..];
        if !printer.conversion(&mut rest)? {
            printer.text.extend(&directive[..directive.len() - rest.len()]);
        }
    }
    let Printer { mut text, arguments, .. } = printer;
    text.extend(rest);
    call.say(Output::Print, &text);
    call.give(2, &arguments.to_le_bytes());
    Ok(())
}

fn take_while<'t>(rest: &mut &'t [u8], set: &[u8]) -> &'t [u8] {
    let taken;
    (taken, *rest) = rest.split_at(rest.iter().take_while(|byte| set.contains(byte)).count());
    taken
}

impl Printer<'_, '_, '_> {
    fn argument(&mut self, size: usize) -> Result<u64, Cause> {
        let address = self.next_argument.wrapping_add(size as u64 - 1) & !(size as u64 - 1);
        (self.next_argument, self.arguments) = (address.wrapping_add(size as u64), self.arguments + 1);
        self.call.load(address, size)
    }

    fn number(&mut self, rest: &mut &[u8]) -> Result<i64, Cause> {
        if !take_while(rest, b"*").is_empty() {
            return Ok((self.argument(4)? as i32).into());
        }
        let digits = take_while(rest, b"0123456789").iter();
        Ok(digits.fold(0, |value, digit| (value * 10 + i64::from(digit - b'0')).min(MAX_FIELD as i64)))
    }

    /// Prints the conversion after a `%`, or returns false if it is none.
    fn conversion(&mut self, rest: &mut &[u8]) -> Result<bool, Cause> {
        let mut spec =
            Specification { flags: take_while(rest, b"-+ #0").to_vec(), ..Specification::default() };
        let width = self.number(rest)?;
        spec.flags.extend((width < 0).then_some(b'-'));
        spec.width = MAX_FIELD.min(width.unsigned_abs() as usize);
        if !take_while(rest, b".").is_empty() {
            spec.precision =
                usize::try_from(self.number(rest)?).ok().map(|precision| precision.min(MAX_FIELD));
        }
        spec.bytes = match take_while(rest, b"hlzjtL") {
            b"" => 4,
            b"h" => 2,
            b"hh" => 1,
            _ => 8,
        };
        let Some(&letter) = rest.split_off_first() else { return Ok(false) };
        let plain = |body: &[u8]| (String::new(), body.to_vec(), false);
        let (prefix, body, zeros) = match letter {
            b'%' => plain(b"%"),
            b'c' => plain(&[self.argument(4)? as u8]),
            b's' => match self.argument(8)? {
                0 => plain(b"(null)"),
                address => plain(&self.call.string(address, spec.precision.unwrap_or(MAX_STRING))?),
            },
            b'p' => match self.argument(8)? {
                0 => plain(b"(nil)"),
                address => ("0x".to_owned(), format!("{address:x}").into_bytes(), true),
            },
            b'd' | b'i' | b'u' | b'o' | b'x' | b'X' => {
                let (prefix, digits) = spec.integer(letter, self.argument(spec.bytes.max(4))?);
                (prefix, digits.into_bytes(), spec.precision.is_none())
            }
            b'f' | b'F' | b'e' | b'E' | b'g' | b'G' | b'a' | b'A' => {
                let value = f64::from_bits(self.argument(8)?);
                let hex = if letter.eq_ignore_ascii_case(&b'a') && value.is_finite() { "0x" } else { "" };
                let case =
                    |text: String| if letter.is_ascii_uppercase() { text.to_uppercase() } else { text };
                let digits = case(spec.float(letter.to_ascii_lowercase(), value.abs()));
                (case(spec.sign(value.is_sign_negative()) + hex), digits.into_bytes(), value.is_finite())
            }
            _ => return Ok(false),
        };
        let padding = spec.width.saturating_sub(prefix.len() + body.len());
        let (spaces, prefix) = (vec![b' '; padding], prefix.into_bytes());
        self.text.extend(match (spec.has(b'-'), zeros && spec.has(b'0')) {
            (true, _) => [prefix, body, spaces].concat(),
            (_, true) => [prefix, vec![b'0'; padding], body].concat(),
            _ => [spaces, prefix, body].concat(),
        });
        Ok(true)
    }
}

impl Specification {
    fn has(&self, flag: u8) -> bool {
        self.flags.contains(&flag)
    }

    fn sign(&self, negative: bool) -> String {
        let signs = [(negative, "-"), (self.has(b'+'), "+"), (self.has(b' '), " ")];
        signs.iter().find(|(wanted, _)| *wanted).map_or("", |(_, sign)| sign).to_owned()
    }

    fn integer(&self, letter: u8, bits: u64) -> (String, String) {
        let unused = 64 - 8 * self.bytes;
        let (signed, value) = ((bits << unused) as i64 >> unused, bits << unused >> unused);
        let marked = |mark: &str| if self.has(b'#') && value != 0 { mark.to_owned() } else { String::new() };
        let (prefix, digits) = match letter {
            b'u' => (String::new(), value.to_string()),
            b'o' => (String::new(), marked("0") + &format!("{value:o}")),
            b'x' => (marked("0x"), format!("{value:x}")),
            b'X' => (marked("0X"), format!("{value:X}")),
            _ => (self.sign(signed < 0), signed.unsigned_abs().to_string()),
        };
        let least = self.precision.unwrap_or(1);
        (prefix, format!("{:0>least$}", if value == 0 { "" } else { &digits }))
    }

    /// `value` is not negative.
    fn float(&self, letter: u8, value: f64) -> String {
        if !value.is_finite() {
            return value.to_string().to_lowercase();
        }
        let precision = self.precision.unwrap_or(6);
        let scientific = |precision: usize| {
            let text = format!("{value:.precision$e}");
            let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
            (digits.to_owned(), exponent.parse::<i32>().unwrap_or(0))
        };
        let power = |(digits, exponent): (String, i32)| (digits, format!("e{exponent:+03}"));
        let (mut digits, suffix) = match letter {
            b'f' => (format!("{value:.precision$}"), String::new()),
            b'e' => power(scientific(precision)),
            b'a' => self.hexadecimal(value),
            _ => match (precision.max(1) - 1, scientific(precision.max(1) - 1).1) {
                (last, exponent) if (-4..=last as i32).contains(&exponent) => {
                    (format!("{value:.*}", (last as i32 - exponent) as usize), String::new())
                }
                (last, _) => power(scientific(last)),
            },
        };
        let trims = letter == b'g' && !self.has(b'#') || letter == b'a' && self.precision.is_none();
        if trims && digits.contains('.') {
            digits = digits.trim_end_matches('0').trim_end_matches('.').to_owned();
        }
        digits.extend((self.has(b'#') && !digits.contains('.')).then_some('.'));
        digits + &suffix
    }

    fn hexadecimal(&self, value: f64) -> (String, String) {
        let (field, places) = (value.to_bits() >> 52, self.precision.unwrap_or(13));
        let significand = value.to_bits() - (field.saturating_sub(1) << 52);
        let kept = places.min(13);
        let rounded = (significand as f64 / 16f64.powi(13 - kept as i32)).round_ties_even() as u64;
        let mut digits = format!("{rounded:0width$x}", width = kept + 1) + &"0".repeat(places - kept);
        if places > 0 {
            digits.insert(1, '.');
        }
        (digits, format!("p{:+}", if value == 0.0 { 0 } else { field.max(1) as i64 - 1023 }))
    }
}
