//! Finds the pages that change with no call, by their hashes.

use std::collections::BTreeMap;

use rewarp_trace::{Span, StreamId, page};

use crate::state::memory::Memory;

/// Regions by start, each with what its user keeps of it.
pub type DirtyTracker<T> = BTreeMap<u64, Region<T>>;

pub fn region_at<T>(tracker: &DirtyTracker<T>, address: u64) -> Option<&Region<T>> {
    tracker.range(..=address).next_back().map(|(_, region)| region).filter(|it| it.span.contains(address))
}

pub struct Region<T> {
    pub span: Span,
    /// Of each page as replay has it, where that is known.
    pub hashes: Vec<Option<u64>>,
    /// Streams whose work may still be changing it.
    pub users: Vec<StreamId>,
    /// A wait for its users has run out, so they probably wait for the host.
    pub is_polled: bool,
    pub state: T,
}

impl<T> Region<T> {
    /// `known` is the hash of each page.
    pub fn new(span: Span, known: Option<u64>, state: T) -> Self {
        let hashes = vec![known; span.pieces(page::SIZE).count()];
        Region { span, hashes, users: Vec::new(), is_polled: false, state }
    }

    /// The host does this itself, since a kernel that waits for the host may fill the GPU.
    pub fn hash_on_host(&self, memory: &Memory, hash: fn(&[u8]) -> u64) -> Vec<u64> {
        self.span.pieces(page::SIZE).map(|page| hash(&memory.host_bytes(page))).collect()
    }

    pub fn add_user(&mut self, stream: StreamId) {
        self.users.extend((!self.users.contains(&stream)).then_some(stream));
    }

    /// The pages that do not have their known hashes.
    pub fn news<'a>(&'a self, now: &'a [u64]) -> impl Iterator<Item = Span> {
        let pages = self.span.pieces(page::SIZE).zip(&self.hashes).zip(now);
        pages.filter_map(|((page, known), &now)| (*known != Some(now)).then_some(page))
    }

    /// Takes these hashes as known, and gives the pages for which they are news.
    pub fn update(&mut self, now: impl IntoIterator<Item = u64>) -> Vec<Span> {
        let pages = self.span.pieces(page::SIZE).zip(&mut self.hashes).zip(now);
        pages.filter_map(|((page, known), now)| (known.replace(now) != Some(now)).then_some(page)).collect()
    }

    /// Replay will compute what the GPU changed, and the host or a peer may then change it back.
    pub fn forget_changed(&mut self, now: &[u64]) {
        self.hashes.iter_mut().zip(now).for_each(|(known, now)| *known = known.filter(|it| it == now));
    }

    /// Of the pages that `span` reaches into.
    pub fn hashes_in(&mut self, span: Span) -> &mut [Option<u64>] {
        let index =
            |address: u64| (address / page::SIZE).saturating_sub(self.span.start / page::SIZE) as usize;
        let end = self.hashes.len().min(index(span.end() - 1) + 1);
        &mut self.hashes[index(span.start).min(end)..end]
    }
}
