//! Restore points in host memory.

use std::collections::BTreeMap;

use rewarp_trace::{Span, page};

use super::Cpu;
use crate::Error;
use crate::device::{Device, RestorePointStore};

/// In all slots together.
const MAX_STASHED_PAGES: usize = 16 << 10;

/// By slot: each page, with its bytes unless they are zeros.
pub type Pages = BTreeMap<usize, Vec<(Span, Option<Vec<u8>>)>>;

impl RestorePointStore for Cpu {
    fn save_restore_point(&mut self, slot: usize, spans: &[Span]) -> Result<bool, Error> {
        let mut kept = self.restore_points.values().flatten().filter(|(_, bytes)| bytes.is_some()).count();
        let mut pages = Vec::new();
        for span in page::pages_of(spans) {
            let bytes =
                Some(self.read(span)?).filter(|bytes| bytes.iter().fold(0, |any, byte| any | byte) != 0);
            kept += usize::from(bytes.is_some());
            if kept > MAX_STASHED_PAGES {
                return Ok(false);
            }
            pages.push((span, bytes));
        }
        self.restore_points.insert(slot, pages);
        Ok(true)
    }

    fn load_restore_point(&mut self, slot: usize) -> Result<bool, Error> {
        let Some(pages) = self.restore_points.get(&slot) else { return Ok(false) };
        pages.iter().try_for_each(|(span, bytes)| match bytes {
            Some(bytes) => self.memory.write(span.start, bytes),
            None => self.memory.fill(*span, &[0]),
        })?;
        Ok(true)
    }

    fn discard(&mut self, slot: usize) -> Result<(), Error> {
        self.restore_points.remove(&slot);
        Ok(())
    }
}
