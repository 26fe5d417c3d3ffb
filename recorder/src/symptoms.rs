//! Watches what the program reads back and prints, for a reason to write the tail out.

use regex::bytes::Regex;
use rewarp_trace::host::Channel;
use rewarp_trace::{TriggerCause, has_nan};
use rustc_hash::FxHashMap;

/// Of each cause. A job that has gone wrong often goes on saying so.
const MAX_NANS: u32 = 3;
const MAX_MATCHES: u32 = 8;
const MAX_LINE_BYTES: usize = 4096;
const MAX_REMEMBERED_SIZES: usize = 1024;

pub struct Symptoms {
    pattern: Option<Regex>,
    nan: Regex,
    /// For each channel: the line that has begun.
    lines: [Vec<u8>; 2],
    has_printed_nan: bool,
    /// By the size of a copy to the host: whether the last had a NaN. A loop reads each of its values with one size.
    had_nan: FxHashMap<u64, bool>,
    /// The bulk bytes of the next event have one.
    is_nan_coming: bool,
    nans: u32,
    matches: u32,
}

impl Symptoms {
    pub fn new(pattern: Option<Regex>) -> Self {
        let nan = Regex::new(r"(?i-u)\bnan\b").expect("the pattern is valid");
        let (lines, had_nan) = Default::default();
        Symptoms {
            pattern,
            nan,
            lines,
            has_printed_nan: false,
            had_nan,
            is_nan_coming: false,
            nans: 0,
            matches: 0,
        }
    }

    fn count_nan(&mut self) -> Option<TriggerCause> {
        self.nans += 1;
        (self.nans <= MAX_NANS).then_some(TriggerCause::Nan)
    }

    /// The first chunk of the next event, which stands for all of them.
    pub fn chunk(&mut self, bytes: &[u8]) {
        self.is_nan_coming = self.nans < MAX_NANS && has_nan(bytes);
    }

    /// A copy to the host of `size` bytes, with them unless they came as chunks.
    pub fn read(&mut self, size: u64, bytes: Option<&[u8]>) -> Option<TriggerCause> {
        let is_nan = bytes.map_or(self.is_nan_coming, has_nan);
        if self.had_nan.len() == MAX_REMEMBERED_SIZES {
            self.had_nan.clear();
        }
        let was_nan = self.had_nan.insert(size, is_nan) == Some(true);
        (is_nan && !was_nan).then(|| self.count_nan()).flatten()
    }

    pub fn printed(&mut self, channel: Channel, bytes: &[u8]) -> Option<TriggerCause> {
        let (mut line, mut cause) = (std::mem::take(&mut self.lines[channel as usize]), None);
        for part in bytes.split_inclusive(|byte| b"\n\r".contains(byte)) {
            line.extend(part);
            if line.ends_with(b"\n") || line.ends_with(b"\r") || line.len() > MAX_LINE_BYTES {
                cause = self.line(line.trim_ascii_end()).or(cause);
                line.clear();
            }
        }
        self.lines[channel as usize] = line;
        cause
    }

    fn line(&mut self, line: &[u8]) -> Option<TriggerCause> {
        if self.matches < MAX_MATCHES && self.pattern.as_ref().is_some_and(|pattern| pattern.is_match(line)) {
            self.matches += 1;
            return Some(TriggerCause::Pattern);
        }
        // Only a line with numbers in it shows that they are finite again.
        let is_nan = self.nan.is_match(line);
        let was_nan = self.has_printed_nan;
        self.has_printed_nan = is_nan || was_nan && !line.iter().any(u8::is_ascii_digit);
        (is_nan && !was_nan).then(|| self.count_nan()).flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_nan_after_finite_values_counts() {
        let mut symptoms = Symptoms::new(None);
        let mut read = |bytes: &[u8]| symptoms.read(bytes.len() as u64, Some(bytes)).is_some();
        let reads: [&[u8]; 6] = [
            &1f32.to_le_bytes(),
            &(-1i32).to_le_bytes(),
            &f32::NAN.to_le_bytes(),
            &[1],
            &f32::NAN.to_le_bytes(),
            &f64::NAN.to_le_bytes(),
        ];
        assert_eq!(reads.map(&mut read), [false, false, true, false, false, true]);
    }

    #[test]
    fn lines_are_matched_whole_however_they_are_written() {
        let mut symptoms = Symptoms::new(Regex::new("^diverged at \\d+$").ok());
        let parts = ["a banana, 3 nanoseconds\n", "diverged", " at 7\r\n", "loss -nan\n", "loss NaN\n"];
        let causes = parts.map(|part| symptoms.printed(Channel::Stdout, part.as_bytes()));
        assert_eq!(causes, [None, None, Some(TriggerCause::Pattern), Some(TriggerCause::Nan), None]);
    }
}
