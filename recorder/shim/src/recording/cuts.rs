//! Hashes and checkpoints, taken where the program has itself let the GPU fall idle.

use std::time::{Duration, Instant};

use rewarp_trace::{Cut, Event, page};

use super::memory::pages_of;
use super::{Recording, relaxed};
use crate::interpose::driver;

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
        if self.schedule.has_news && self.schedule.is_due() && self.context_is_current() {
            let began = self.schedule.age();
            self.cut_if_idle();
            self.schedule.seconds_spent += self.schedule.age() - began;
        }
    }

    /// Takes a cut whatever it costs, since the context may be about to end.
    pub fn last_cut(&mut self) {
        self.release_retired_blocks();
        let Some(context) = self.context.as_ref().filter(|_| self.schedule.has_news) else { return };
        // The thread that ends a process need not be one that used the GPU.
        let Ok(before) = driver().current_context() else { return };
        if driver().set_current_context(context.handle).is_ok() {
            let deadline = Instant::now() + PATIENCE_AT_EXIT;
            while !self.cut_if_idle() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(1));
            }
            let _ = driver().set_current_context(before);
        }
    }

    /// False if it is worth trying again.
    fn cut_if_idle(&mut self) -> bool {
        if self.context.as_ref().is_none_or(|context| context.pages.is_none()) {
            return true;
        }
        match relaxed(|| self.streams.all_idle()) {
            Ok(true) if self.unlogged_calls == 0 => drop(self.cut()),
            Ok(_) => return false,
            Err(error) => self.own_call_failed(error),
        }
        true
    }

    fn cut(&mut self) -> Option<()> {
        self.settle_managed();
        let spans = self.memory.spans();
        let pages = pages_of(&spans);
        let mut hashes = self.with_pages(|reader, _| reader.hash(&pages))?;
        let saved_hash = |start| self.memory.saved.get(&start).copied().unwrap_or(page::ZERO_HASH);
        let indices: Vec<_> =
            (0..pages.len()).filter(|&index| saved_hash(pages[index].0) != hashes[index]).collect();
        let changed: Vec<_> = indices.iter().map(|&index| pages[index]).collect();
        let changed_bytes = changed.iter().map(|(_, len)| len).sum();
        let checkpoint = self.schedule.can_save(changed_bytes);
        if checkpoint {
            let is_pinned: Vec<_> =
                changed.iter().map(|&(start, _)| self.memory.pinned_at(start).is_some()).collect();
            let mut places = indices.iter().zip(is_pinned);
            self.with_pages(|reader, log| {
                reader.read(&changed, |address, bytes| {
                    // Another thread may have written pinned memory since it was hashed.
                    if let Some((&index, true)) = places.next() {
                        hashes[index] = page::hash(bytes);
                    }
                    log.event_with(bytes, |data| Event::Saved { address, data });
                })
            })?;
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
