//! Hashes and checkpoints, taken where the program has itself let the GPU fall idle.

use std::time::{Duration, Instant};

use rewarp_trace::{Cut, Event, Span, page};

use super::memory::pages_of;
use super::{Recording, within};

/// Cuts may stall the program for this much, and after that for this share of its time.
const FIRST_SECONDS: f64 = 0.2;
const SHARE_OF_TIME: f64 = 0.03;
/// Checkpoints may save this many bytes, counted before compression, and after that this many a second.
const FIRST_BYTES: f64 = 32e6;
const BYTES_PER_SECOND: f64 = 4e6;
/// Cuts lie at least this share of the run's age apart, so their number grows with its logarithm.
const SPACING: f64 = 0.001;
/// How long the last cut waits for work that the program left running.
const PATIENCE_AT_EXIT: Duration = Duration::from_secs(1);

pub struct Schedule {
    began: Instant,
    seconds_spent: f64,
    bytes_saved: f64,
    last_cut: f64,
    /// A kernel has run since the last cut. All else that changes memory is in the trace as it is.
    pub has_news: bool,
}

impl Default for Schedule {
    fn default() -> Self {
        Schedule {
            began: Instant::now(),
            seconds_spent: 0.0,
            bytes_saved: 0.0,
            last_cut: 0.0,
            has_news: false,
        }
    }
}

impl Schedule {
    fn age(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn is_due(&self) -> bool {
        let age = self.age();
        let affordable = self.seconds_spent <= FIRST_SECONDS + SHARE_OF_TIME * age;
        affordable && (self.seconds_spent <= FIRST_SECONDS || age - self.last_cut >= SPACING * age)
    }

    fn can_save(&self, bytes: u64) -> bool {
        self.bytes_saved + bytes as f64 <= FIRST_BYTES + BYTES_PER_SECOND * self.age()
    }
}

impl Recording {
    /// Takes a cut if the GPU is idle and the budget allows.
    pub(super) fn offer_cut(&mut self) {
        self.release_retired_blocks();
        if self.schedule.has_news && self.schedule.is_due() {
            let began = self.schedule.age();
            self.cut_if_idle();
            self.schedule.seconds_spent += self.schedule.age() - began;
        }
    }

    /// Takes a cut whatever it costs, since the context may be about to end.
    pub fn last_cut(&mut self) {
        self.release_retired_blocks();
        if self.schedule.has_news {
            within(PATIENCE_AT_EXIT, || self.cut_if_idle());
        }
        self.release_held();
    }

    /// False if it is worth trying again.
    fn cut_if_idle(&mut self) -> bool {
        if self.contexts.all.is_empty() || self.contexts.all.iter().any(|context| context.pages.is_none()) {
            return true;
        }
        match self.all_idle() {
            Ok(true) if self.unlogged_calls == 0 => drop(self.cut()),
            Ok(_) => return false,
            Err(error) => self.own_call_failed(error),
        }
        true
    }

    fn cut(&mut self) -> Option<()> {
        self.settle();
        let spans = self.memory.spans();
        let pages = pages_of(&spans);
        let mut hashes = self.hash_pages(&pages)?;
        let saved_hash = |start| self.memory.saved.get(&start).copied().unwrap_or(page::ZERO_HASH);
        let indices: Vec<_> =
            (0..pages.len()).filter(|&index| saved_hash(pages[index].0) != hashes[index]).collect();
        let changed: Vec<_> = indices.iter().map(|&index| pages[index]).collect();
        let changed_bytes = changed.iter().map(|(_, len)| len).sum();
        let checkpoint = self.schedule.can_save(changed_bytes);
        if checkpoint {
            let is_volatile = |start| {
                self.memory.pinned_at(start).is_some()
                    || self.watched.touches_shared(Span::new(start, page::SIZE))
            };
            let is_volatile: Vec<_> = changed.iter().map(|&(start, _)| is_volatile(start)).collect();
            let mut places = indices.iter().zip(is_volatile);
            self.read_pages(&changed, |log, address, bytes| {
                // Another thread or process may have written to it since it was hashed.
                if let Some((&index, true)) = places.next() {
                    hashes[index] = page::hash(bytes);
                }
                log.event_with(bytes, |data| Event::Saved { address, data });
            })?;
            self.checkpoint_taken();
            self.memory.saved.extend(indices.iter().map(|&index| (pages[index].0, hashes[index])));
            self.schedule.bytes_saved += changed_bytes as f64;
        }
        let bytes: Vec<u8> = hashes.iter().flat_map(|hash| hash.to_le_bytes()).collect();
        self.log.event_with(&bytes, |hashes| Event::Cut(Cut { spans, hashes, checkpoint }));
        self.schedule.has_news = false;
        self.schedule.last_cut = self.schedule.age();
        Some(())
    }
}
