//! Puts hash points together from what the shim sends: a moment among the events, and later its hashes and changed pages.

use std::collections::VecDeque;
use std::time::Instant;

use rewarp_trace::{ChunkId, Position, Span, Writer, page};
use rustc_hash::FxHashMap;

use crate::Fallible;

/// More than the lane of hash points can fall behind by.
const REMEMBERED_MOMENTS: usize = 1 << 19;

/// The tail's checkpoints come late, so this many from before the last checkpoint are remembered too.
const MOMENTS_OF_TAIL: u64 = 1 << 15;

/// By page hash and length.
type Pages = FxHashMap<(u64, u64), ChunkId>;

#[derive(Default)]
pub struct HashPoints {
    /// From number `first_moment` on.
    moments: VecDeque<(Position, Instant)>,
    first_moment: u64,
    hashes: Vec<u8>,
    /// Those of the last checkpoint, and those that have come for the next.
    saved: Pages,
    sent: Pages,
    pub last_page: Option<Instant>,
    /// The first checkpoint since the last request, with the number of requests that came before it.
    pub answered: Option<(u64, Position)>,
}

impl HashPoints {
    pub fn add_moment(&mut self, at: Position) {
        if self.moments.len() == REMEMBERED_MOMENTS {
            self.moments.pop_front();
            self.first_moment += 1;
        }
        self.moments.push_back((at, Instant::now()));
    }

    pub fn has_seen(&self, moment: u64) -> bool {
        moment < self.first_moment + self.moments.len() as u64
    }

    fn moment(&self, moment: u64) -> Option<(Position, Instant)> {
        self.moments.get(moment.checked_sub(self.first_moment)? as usize).copied()
    }

    pub fn place_of(&self, moment: u64) -> Option<Position> {
        self.moment(moment).map(|(at, _)| at)
    }

    /// The last checkpoint's page with this hash and length.
    pub fn saved_page(&self, key: (u64, u64)) -> Option<ChunkId> {
        self.saved.get(&key).copied()
    }

    pub fn add_hashes(&mut self, part: &[u8]) {
        self.hashes.extend_from_slice(part);
    }

    pub fn add_page(&mut self, message: &[u8], writer: &mut Writer) -> Fallible {
        let (hash, bytes) = message.split_first_chunk().ok_or("a page has no hash")?;
        self.sent.insert((u64::from_le_bytes(*hash), bytes.len() as u64), writer.store_chunk(bytes)?);
        self.last_page = Some(Instant::now());
        Ok(())
    }

    pub fn forget_pages(&mut self) {
        self.sent.clear();
    }

    /// At most this much has been stored for a checkpoint that is not yet whole.
    pub fn unsaved_bytes(&self) -> u64 {
        self.sent.len() as u64 * page::SIZE
    }

    /// Those that the next checkpoint may name.
    pub fn chunks(&self) -> impl Iterator<Item = ChunkId> {
        self.saved.values().chain(self.sent.values()).copied()
    }

    /// For a checkpoint, gives its place and when that was.
    pub fn add_hash_point(
        &mut self,
        moment: u64,
        spans: &[(u64, u64)],
        answers: Option<u64>,
        writer: &mut Writer,
    ) -> Fallible<Option<(Position, Instant)>> {
        let spans: Vec<_> = spans.iter().map(|&(start, len)| Span::new(start, len)).collect();
        let hashes = std::mem::take(&mut self.hashes);
        let pages = answers.map(|_| self.name_pages(&spans, &hashes)).transpose()?;
        let Some((at, time)) = self.moment(moment) else { return Ok(None) };
        writer.add_hash_point(at, &spans, &hashes, pages.as_deref())?;
        let Some(answers) = answers else { return Ok(None) };
        if self.answered.is_none_or(|(known, _)| known < answers) {
            self.answered = Some((answers, at));
        }
        let forgotten = (moment - self.first_moment).saturating_sub(MOMENTS_OF_TAIL);
        self.moments.drain(..forgotten as usize);
        self.first_moment += forgotten;
        Ok(Some((at, time)))
    }

    fn name_pages(&mut self, spans: &[Span], hashes: &[u8]) -> Fallible<Vec<ChunkId>> {
        let mut now = Pages::with_capacity_and_hasher(self.saved.len(), Default::default());
        let all = hashes.as_chunks().0.iter().zip(page::pages_of(spans));
        let keys = all.map(|(hash, page)| (u64::from_le_bytes(*hash), page.len));
        let chunks = keys.filter(|&(hash, _)| hash != page::ZERO_HASH).map(|key| {
            let id = *self.sent.get(&key).or_else(|| self.saved.get(&key))?;
            now.insert(key, id);
            Some(id)
        });
        let chunks = chunks.collect::<Option<_>>().ok_or("a checkpoint lacks a page")?;
        self.saved = now;
        self.sent.clear();
        Ok(chunks)
    }
}
