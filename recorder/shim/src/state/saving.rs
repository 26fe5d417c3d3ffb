//! Which pages a checkpoint has to send, and sending them.

use std::sync::Arc;

use rewarp_driver::pages::Page;
use rewarp_trace::{Span, SpanSet, page};
use rustc_hash::FxHashSet;

use super::log::HashPointLane;

/// The pages of a hash point. Most hash points share the one before's.
#[derive(Default)]
pub struct Layout {
    pub spans: Vec<Span>,
    pub pages: Vec<Page>,
}

/// The last checkpoint that the collector got whole.
#[derive(Default)]
pub struct Saved {
    layout: Arc<Layout>,
    hashes: Arc<Vec<u64>>,
}

impl Saved {
    /// For each page of `layout`, the hash of what the collector has for it, or that of zeros.
    pub fn known_of(&self, layout: &Arc<Layout>) -> Arc<Vec<u64>> {
        if Arc::ptr_eq(layout, &self.layout) {
            return self.hashes.clone();
        }
        Arc::new(self.hashes_of(&layout.pages))
    }

    /// [`Saved::known_of`] for any pages that are in order.
    pub fn hashes_of(&self, pages: &[Page]) -> Vec<u64> {
        let (saved, mut next) = (&self.layout.pages, 0);
        let hash_of = |wanted: &Page| {
            while next < saved.len() && saved[next] < *wanted {
                next += 1;
            }
            if saved.get(next) == Some(wanted) { self.hashes[next] } else { page::ZERO_HASH }
        };
        pages.iter().map(hash_of).collect()
    }
}

/// The indices of the pages that the collector lacks.
pub fn changed(hashes: &[u64], known: &[u64]) -> impl Iterator<Item = usize> {
    (0..hashes.len()).filter(|&index| hashes[index] != known[index] && hashes[index] != page::ZERO_HASH)
}

/// One checkpoint on its way to the collector.
pub struct Saving {
    pub layout: Arc<Layout>,
    pub known: Arc<Vec<u64>>,
    /// Another thread or process may write to it between its hashing and its copying.
    pub volatile: SpanSet,
    pub lane: HashPointLane,
    /// Hashes and lengths. Memory that is filled with one value costs one page.
    sent: FxHashSet<(u64, u64)>,
    /// Indices, with the hashes of what was really sent.
    rehashed: Vec<(usize, u64)>,
    pub bytes: u64,
}

impl Saving {
    pub fn new(layout: Arc<Layout>, saved: &Saved, volatile: SpanSet, lane: HashPointLane) -> Self {
        let (known, sent) = (saved.known_of(&layout), FxHashSet::default());
        Saving { layout, known, volatile, lane, sent, rehashed: Vec::new(), bytes: 0 }
    }

    fn is_volatile(&self, index: usize) -> bool {
        let (start, len) = self.layout.pages[index];
        self.volatile.overlapping(Span::new(start, len)).next().is_some()
    }

    /// The indices of the pages that are still to be sent.
    pub fn owed(&self, hashes: &[u64]) -> Vec<usize> {
        let mut seen = self.sent.clone();
        let done: FxHashSet<_> = self.rehashed.iter().map(|&(index, _)| index).collect();
        let is_owed = |&index: &usize| match self.is_volatile(index) {
            true => !done.contains(&index),
            false => seen.insert((hashes[index], self.layout.pages[index].1)),
        };
        changed(hashes, &self.known).filter(is_owed).collect()
    }

    pub fn send(&mut self, index: usize, mut hash: u64, bytes: &[u8]) {
        if self.is_volatile(index) {
            hash = page::hash(bytes);
            self.rehashed.push((index, hash));
        }
        if self.sent.insert((hash, bytes.len() as u64)) {
            self.lane.page(hash, bytes);
            self.bytes += bytes.len() as u64;
        }
    }

    pub fn finish(self, moment: u64, mut hashes: Vec<u64>, answers: u64) -> Saved {
        self.rehashed.into_iter().for_each(|(index, hash)| hashes[index] = hash);
        self.lane.send_hash_point(moment, &self.layout.spans, &hashes, Some(answers));
        Saved { layout: self.layout, hashes: Arc::new(hashes) }
    }
}
