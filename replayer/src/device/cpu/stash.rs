//! Restore points in host memory.

use rewarp_trace::{Span, page};

use super::Cpu;
use crate::Error;
use crate::device::{Device, Stash};

const MAX_STASHED_PAGES: usize = 32 << 10;

/// Each page, with its bytes unless they are zeros.
pub type Pages = Vec<(Span, Option<Vec<u8>>)>;

impl Stash for Cpu {
    fn stash(&mut self, spans: &[Span]) -> Result<bool, Error> {
        self.stash.clear();
        let mut kept = 0;
        for span in page::pages_of(spans) {
            let bytes =
                Some(self.read(span)?).filter(|bytes| bytes.iter().fold(0, |any, byte| any | byte) != 0);
            kept += usize::from(bytes.is_some());
            if kept > MAX_STASHED_PAGES {
                self.stash.clear();
                return Ok(false);
            }
            self.stash.push((span, bytes));
        }
        Ok(true)
    }

    fn unstash(&mut self) -> Result<(), Error> {
        Ok(self.stash.iter().try_for_each(|(span, bytes)| match bytes {
            Some(bytes) => self.memory.write(span.start, bytes),
            None => self.memory.fill(*span, &[0]),
        })?)
    }
}
