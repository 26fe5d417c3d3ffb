//! Keeps the values of secret variables out of a trace. Each byte of one becomes `*`, so nothing moves.

mod environment;
mod stream;
mod variables;

use std::collections::BTreeSet;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use rustc_hash::FxHashMap;

pub(crate) use environment::Environment;
pub(crate) use stream::Stream;

const BLANK: u8 = b'*';
/// A shorter value occurs by chance, so it is blanked only after its variable's name.
const LEAST_BARE_LEN: usize = 6;
/// A part of a value that has this many characters is blanked too: an allocator overwrites only the start of a freed
/// copy, and registers hold pieces. A part of this length always covers an aligned word, which the search relies on.
const LEAST_PART_LEN: usize = 15;
const WORD: usize = 8;
const WIDE_CHARACTER: usize = 4;
const FILTER_BITS: u32 = 16;

/// Bytes to look for.
#[derive(Clone, PartialEq)]
struct Pattern {
    bytes: Vec<u8>,
    /// So many at the start are no secret.
    kept: usize,
    /// A run of this many of them counts.
    least: usize,
}

#[derive(Clone, Default)]
pub struct Secrets {
    names: BTreeSet<String>,
    patterns: Vec<Pattern>,
    /// For each 8 bytes of a long pattern: that pattern, and their offset in it.
    words: FxHashMap<u64, Vec<(usize, usize)>>,
    /// By [`slot`], whether `words` may have a word. It makes the search one look-up for each word of memory.
    filter: Vec<bool>,
}

fn slot(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - FILTER_BITS)) as usize
}

impl Secrets {
    /// How far [`Secrets::blank`] must see past both ends of some bytes, to find all that reaches into them.
    pub(crate) fn margin(&self) -> usize {
        self.patterns.iter().map(|pattern| pattern.least - 1).max().unwrap_or(0)
    }

    pub fn of_this_process() -> Self {
        let mut secrets = Secrets::default();
        std::env::vars_os().for_each(|(name, value)| secrets.learn(name.as_bytes(), value.as_bytes()));
        secrets
    }

    /// Of the variables that have a secret.
    pub fn names(&self) -> Vec<String> {
        self.names.iter().cloned().collect()
    }

    /// Takes `NAME=value`.
    fn learn_entry(&mut self, entry: &[u8]) {
        memchr::memchr(b'=', entry).into_iter().for_each(|at| self.learn(&entry[..at], &entry[at + 1..]));
    }

    fn learn(&mut self, name: &[u8], value: &[u8]) {
        let name = String::from_utf8_lossy(name);
        for part in variables::secret_parts(&name, value) {
            self.names.insert(name.to_string());
            if part.len() < LEAST_BARE_LEN {
                let end = part.as_ptr().addr() - value.as_ptr().addr() + part.len();
                let bytes = [name.as_bytes(), b"=", &value[..end]].concat();
                self.add(Pattern { kept: bytes.len() - part.len(), least: bytes.len(), bytes });
                continue;
            }
            self.add(Pattern { bytes: part.to_vec(), kept: 0, least: part.len().min(LEAST_PART_LEN) });
            // CPython keeps its arguments as `wchar_t`.
            let wide: Vec<_> =
                String::from_utf8_lossy(part).chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
            self.add(Pattern {
                least: wide.len().min(LEAST_PART_LEN * WIDE_CHARACTER),
                bytes: wide,
                kept: 0,
            });
        }
    }

    fn add(&mut self, pattern: Pattern) {
        if self.patterns.contains(&pattern) {
            return;
        }
        self.filter.resize(1 << FILTER_BITS, false);
        for (offset, word) in
            pattern.bytes.array_windows().enumerate().filter(|_| pattern.least >= LEAST_PART_LEN)
        {
            let word = u64::from_ne_bytes(*word);
            self.filter[slot(word)] = true;
            self.words.entry(word).or_default().push((self.patterns.len(), offset));
        }
        self.patterns.push(pattern);
    }

    pub(crate) fn blank(&self, bytes: &mut [u8]) {
        // All are found before any is blanked, since one secret may be part of another.
        let mut found = self.find_long(bytes);
        for pattern in self.patterns.iter().filter(|it| it.least < LEAST_PART_LEN) {
            let starts = memchr::memmem::find_iter(bytes, &pattern.bytes);
            found.extend(starts.map(|start| start + pattern.kept..start + pattern.bytes.len()));
        }
        found.into_iter().for_each(|range| bytes[range].fill(BLANK));
    }

    pub fn blanked(&self, text: &str) -> String {
        let mut bytes = text.as_bytes().to_vec();
        self.blank(&mut bytes);
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn find_long(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut found = Vec::new();
        let Some(filter) = self.filter.first_chunk::<{ 1 << FILTER_BITS }>() else { return found };
        let mut covered = 0;
        for (index, word) in bytes.as_chunks::<WORD>().0.iter().enumerate() {
            let (at, word) = (index * WORD, u64::from_ne_bytes(*word));
            if !filter[slot(word)] || at + WORD <= covered {
                continue;
            }
            for &(pattern, offset) in self.words.get(&word).into_iter().flatten() {
                let Pattern { bytes: wanted, kept, least } = &self.patterns[pattern];
                let before = bytes[..at].iter().rev().zip(wanted[..offset].iter().rev());
                let before = before.take_while(|(a, b)| a == b).count();
                let after = bytes[at..].iter().zip(&wanted[offset..]).take_while(|(a, b)| a == b).count();
                if before + after >= *least {
                    found.push(at - before + kept..at + after);
                    covered = covered.max(at + after);
                }
            }
        }
        found
    }

    /// How many of the last of these bytes may be the start of a secret that later bytes will complete.
    fn unfinished_len(&self, bytes: &[u8]) -> usize {
        let begun =
            |pattern: &Pattern| (1..pattern.least).rev().find(|&len| bytes.ends_with(&pattern.bytes[..len]));
        self.patterns.iter().filter_map(begun).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    pub const LONG: &str = "Zq81-vvvvvvvvvvvv-0123456789-abcZ";

    pub fn secrets() -> Secrets {
        let mut secrets = Secrets::default();
        for entry in [&format!("A_TOKEN={LONG}"), "B_TOKEN=0123456789", "PASS=pin", "HOME=0123456789-abcZ!"] {
            secrets.learn_entry(entry.as_bytes());
        }
        secrets
    }

    #[test]
    fn values_and_their_long_parts_are_blanked_at_every_alignment() {
        let (secrets, stars) = (secrets(), |len| "*".repeat(len));
        for pad in (0..WORD).map(|len| ".".repeat(len)) {
            for (text, blanked) in [
                (LONG, &*stars(LONG.len())),
                (&LONG[18..], &stars(15)),
                (&LONG[..14], &LONG[..14]),
                ("x0123456789y", "x**********y"),
                ("pin PASS=pin", "pin PASS=***"),
            ] {
                assert_eq!(secrets.blanked(&format!("{pad}{text}{pad}")), format!("{pad}{blanked}{pad}"));
            }
            let wide: String = LONG.chars().flat_map(|c| [c, '\0', '\0', '\0']).collect();
            assert_eq!(secrets.blanked(&format!("{pad}{wide}")), pad + &stars(wide.len()));
        }
        assert_eq!(secrets.names(), ["A_TOKEN", "B_TOKEN", "PASS"]);
    }
}
