//! The global words that a journal stores to, and that more than one thread touches. Most kernels have none, and
//! no other word needs a shadow.

use rewarp_replayer::journal::{Journal, Location, MemoryEvent};
use rewarp_trace::history::AccessKind;
use rustc_hash::FxHashMap;

use crate::shadow::{PAGE_WORDS, words_of};

const MAX_PAGES: usize = 1 << 21;
/// In place of the number of a word's only thread.
const SEVERAL: u32 = u32::MAX;

#[derive(Default)]
pub struct Contested {
    pages: FxHashMap<u64, [u32; PAGE_WORDS]>,
    has_any: bool,
    /// Some stores found no room.
    pub is_partial: bool,
}

impl Contested {
    pub fn of(journal: &Journal) -> Contested {
        let mut contested = Contested::default();
        for stores in [true, false] {
            for record in journal.records() {
                let MemoryEvent::Access { kind, space, .. } = record.event else { continue };
                if (kind != AccessKind::Load) != stores {
                    continue;
                }
                for (lane, entry) in record.entries() {
                    if let Location::Global(address) = journal.location(space, entry.address) {
                        let thread = (record.block << 10 | record.warp << 5 | lane) % (SEVERAL - 1) + 1;
                        words_of(address, entry.len)
                            .for_each(|(word, _)| contested.touch(word, thread, stores));
                    }
                }
            }
        }
        contested
    }

    fn touch(&mut self, word: u64, thread: u32, stores: bool) {
        let (number, has_room) = (word / PAGE_WORDS as u64, self.pages.len() < MAX_PAGES);
        let page = if stores && has_room {
            Some(self.pages.entry(number).or_default())
        } else {
            self.pages.get_mut(&number)
        };
        match page.map(|page| &mut page[word as usize % PAGE_WORDS]) {
            Some(owner @ 0) if stores => *owner = thread,
            Some(owner) if *owner != 0 && *owner != thread => (*owner, self.has_any) = (SEVERAL, true),
            Some(_) => {}
            None => self.is_partial |= stores,
        }
    }

    pub fn is_empty(&self) -> bool {
        !self.has_any
    }

    pub fn has(&self, word: u64) -> bool {
        self.has_any
            && self
                .pages
                .get(&(word / PAGE_WORDS as u64))
                .is_some_and(|page| page[word as usize % PAGE_WORDS] == SEVERAL)
    }
}
