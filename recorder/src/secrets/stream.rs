//! Blanks output, in which a secret may be spread over many writes.

use super::Secrets;

#[derive(Default)]
pub struct Stream {
    /// The last bytes that were passed on, as they came, and then those that are held back.
    recent: Vec<u8>,
    held: usize,
}

impl Stream {
    /// Gives what can be stored now. An end that looks like the start of a secret waits for the next call.
    pub fn pass(&mut self, bytes: &[u8], secrets: &Secrets) -> Vec<u8> {
        let start = self.recent.len() - self.held;
        self.recent.extend_from_slice(bytes);
        self.held = secrets.unfinished_len(&self.recent[start..]);
        self.release(start, secrets)
    }

    /// Gives what was held back, when nothing more can complete it.
    pub fn finish(&mut self, secrets: &Secrets) -> Vec<u8> {
        let start = self.recent.len() - std::mem::take(&mut self.held);
        self.release(start, secrets)
    }

    fn release(&mut self, start: usize, secrets: &Secrets) -> Vec<u8> {
        let (end, mut blanked) = (self.recent.len() - self.held, self.recent.clone());
        secrets.blank(&mut blanked);
        self.recent.drain(..end.saturating_sub(secrets.margin()));
        blanked[start..end].to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::{LONG, secrets};
    use super::*;

    #[test]
    fn the_result_does_not_depend_on_where_writes_end() {
        let (secrets, text) = (secrets(), format!("Z{LONG}{LONG} PASS=pin 00123456789 Zq8"));
        for len in 1..=text.len() {
            let mut stream = Stream::default();
            let mut stored: Vec<_> =
                text.as_bytes().chunks(len).flat_map(|it| stream.pass(it, &secrets)).collect();
            stored.extend(stream.finish(&secrets));
            assert_eq!(String::from_utf8(stored).unwrap(), secrets.blanked(&text), "{len}");
        }
    }
}
