//! The shape that SASS and PTX listings share: a guard, a mnemonic with its modifiers, and operands.

use std::ops::Range;

/// One line of a listing, such as `@!P2 LDG.E.64 R4, [R2]` or `@%p1 ld.global.f32 %f1, [%rd4]`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Text {
    line: Box<str>,
    mnemonic: Range<usize>,
}

impl Text {
    pub fn new(line: &str) -> Text {
        let line = line.trim().trim_end_matches(';');
        let guarded = line.strip_prefix('@').and_then(|rest| rest.split_once(' '));
        let rest = guarded.map_or(line, |(_, rest)| rest.trim_start());
        let start = line.len() - rest.len();
        Text {
            line: line.into(),
            mnemonic: start..start + rest.find([' ', '{', '(', '[']).unwrap_or(rest.len()),
        }
    }

    /// Without its `@`.
    pub fn guard(&self) -> Option<&str> {
        self.line[..self.mnemonic.start].trim_end().strip_prefix('@')
    }

    pub fn mnemonic(&self) -> &str {
        &self.line[self.mnemonic.clone()]
    }

    pub fn opcode(&self) -> &str {
        self.mnemonic().split('.').next().unwrap_or_default()
    }

    /// Without qualifiers: `shared::cta` counts as `shared`.
    pub fn modifiers(&self) -> impl Iterator<Item = &str> {
        self.mnemonic().split('.').skip(1).filter_map(|modifier| modifier.split(':').next())
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers().any(|known| known == modifier)
    }

    pub fn has_any(&self, modifiers: &[&str]) -> bool {
        self.modifiers().any(|known| modifiers.contains(&known))
    }

    /// A vector or a list of arguments is one operand.
    pub fn operands(&self) -> Vec<&str> {
        let mut depth = 0;
        let at_top = |letter| {
            depth += i32::from("{([".contains(letter)) - i32::from("})]".contains(letter));
            letter == ',' && depth == 0
        };
        self.line[self.mnemonic.end..].split(at_top).map(str::trim).filter(|it| !it.is_empty()).collect()
    }

    /// The registers, symbols and numbers in the guard and the operands.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let parts = [&self.line[..self.mnemonic.start], &self.line[self.mnemonic.end..]];
        parts
            .into_iter()
            .flat_map(|part| part.split(|sign: char| !sign.is_alphanumeric() && !"%_".contains(sign)))
    }
}

/// A negative one wraps.
pub(crate) fn integer(text: &str) -> Option<u64> {
    let digits = text.trim_start_matches(['-', '+']).trim_end_matches('U');
    let size =
        digits.strip_prefix("0x").map_or_else(|| digits.parse(), |hex| u64::from_str_radix(hex, 16)).ok()?;
    Some(if text.starts_with('-') { size.wrapping_neg() } else { size })
}
