//! Memory that changes with no call: pinned memory, which the host writes to, and memory that is shared
//! with another process. Before work that can reach such a region, the pages that replay lacks are logged.

mod indirect;

use std::collections::BTreeMap;
use std::time::Duration;

use rewarp_trace::{Event, Origin, Span, StreamId, page};
use twox_hash::XxHash3_64;

use super::pages_of;
use crate::host;
use crate::recording::Recording;
use crate::recording::streams::Awaited;

const PATIENCE_FOR_PINNED: Duration = Duration::from_secs(2);
const PATIENCE_FOR_SHARED: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Regions {
    /// By start. A pinned region joins when it is first looked at.
    all: BTreeMap<u64, Region>,
    pub indirect: indirect::Indirect,
    has_shared: bool,
}

struct Region {
    span: Span,
    is_shared: bool,
    /// Of each page as replay has it, where that is known.
    hashes: Vec<Option<u64>>,
    /// Of each page when it was last looked at with no work on it, and how much work had been supplied by then.
    seen: Vec<u64>,
    seen_in: u64,
    /// Streams whose work may still be changing it.
    users: Vec<StreamId>,
    /// A wait for its users has run out, so they probably wait for the host.
    is_polled: bool,
}

impl Region {
    fn new(span: Span, is_shared: bool) -> Self {
        let hashes = vec![None; span.pieces(page::SIZE).count()];
        Region { span, is_shared, hashes, seen: Vec::new(), seen_in: 0, users: Vec::new(), is_polled: false }
    }

    /// The host hashes pinned memory itself: a kernel that waits for the host may fill the GPU.
    fn hash_on_host(&self) -> impl Iterator<Item = u64> + use<> {
        self.span.pieces(page::SIZE).map(|page| XxHash3_64::oneshot(host::bytes(page)))
    }

    /// Replay will compute what the GPU changed, and the host or a peer may then change it back.
    fn forget_changed(&mut self, now: impl IntoIterator<Item = u64>) {
        self.hashes.iter_mut().zip(now).for_each(|(known, now)| *known = known.filter(|&it| it == now));
    }

    /// The pages that do not have their known hashes.
    fn news<'a>(&'a self, now: &'a [u64]) -> impl Iterator<Item = Span> {
        let pages = self.span.pieces(page::SIZE).zip(&self.hashes).zip(now);
        pages.filter_map(|((page, known), &now)| (*known != Some(now)).then_some(page))
    }

    /// Takes these hashes as known, and gives the pages for which they are news.
    fn update(&mut self, now: impl IntoIterator<Item = u64>) -> Vec<Span> {
        let pages = self.span.pieces(page::SIZE).zip(&mut self.hashes).zip(now);
        pages.filter_map(|((page, known), now)| (known.replace(now) != Some(now)).then_some(page)).collect()
    }
}

impl Regions {
    fn at(&self, address: u64) -> Option<&Region> {
        self.all
            .range(..=address)
            .next_back()
            .map(|(_, region)| region)
            .filter(|it| it.span.contains(address))
    }

    pub fn shared_at(&self, address: u64) -> Option<Span> {
        self.at(address).filter(|region| region.is_shared).map(|region| region.span)
    }

    pub fn touches_shared(&self, span: Span) -> bool {
        let below = self.all.range(..span.end()).rev().map(|(_, region)| region);
        below.take_while(|region| region.span.end() > span.start).any(|region| region.is_shared)
    }

    pub fn is_lent(&self, address: u64) -> bool {
        self.at(address).is_some_and(|region| !region.users.is_empty())
    }

    pub fn forget(&mut self, span: Span) {
        self.all.retain(|_, region| region.span.intersection(span).is_none());
        self.indirect.forget(span);
    }

    pub fn forget_contents(&mut self) {
        self.all.values_mut().for_each(|region| region.hashes.fill(None));
    }

    pub fn forget_contents_of(&mut self, span: Span) {
        let below = self.all.range_mut(..span.end()).rev().map(|(_, region)| region);
        for region in below.take_while(|region| region.span.end() > span.start) {
            let first = region.span.start / page::SIZE;
            let index = |address: u64| (address / page::SIZE).saturating_sub(first) as usize;
            let end = region.hashes.len().min(index(span.end() - 1) + 1);
            region.hashes[index(span.start).min(end)..end].fill(None);
        }
    }
}

impl Recording {
    /// From now on another process can write to these mapped addresses.
    pub(crate) fn share(&mut self, span: Span) {
        if self.watched.shared_at(span.start).is_none() {
            self.watched.all.insert(span.start, Region::new(span, true));
            self.watched.has_shared = true;
            self.pointers.of_note.add(span);
            self.log.event(Event::Share { span });
        }
    }

    /// Before work on `stream` that can reach a pinned or shared region.
    pub(crate) fn lend(&mut self, span: Span, stream: StreamId) {
        self.expose(span.start, |it| it.was_reached = true);
        let mut region = self.watched.all.remove(&span.start).unwrap_or_else(|| Region::new(span, false));
        if region.is_shared {
            self.log_shared(&mut region, stream);
        } else if self.waits_for_host(stream) && region.users.iter().all(|&user| user == stream) {
            region.hashes.fill(None);
            self.input_in_turn(span.into(), span.into(), Origin::Host, stream);
            self.watched.indirect.note_lent(span.start);
        } else if self.log_pinned(&mut region) {
            self.watched.indirect.note_lent(span.start);
        }
        self.answers.reached(span);
        if !region.users.contains(&stream) {
            region.users.push(stream);
        }
        self.watched.all.insert(span.start, region);
    }

    /// False if it has changes that could not be logged.
    fn log_pinned(&mut self, region: &mut Region) -> bool {
        let mut now: Vec<_> = region.hash_on_host().collect();
        let is_unchanged = region.hashes.iter().zip(&now).all(|(known, &now)| *known == Some(now));
        let users: Vec<_> = self.pinned.streams_copying_to(region.span).chain(region.users.clone()).collect();
        if !users.is_empty() {
            // Changes may be the GPU's, and half made. Once it has finished, all are safe to log.
            let patience =
                if is_unchanged || region.is_polled { Duration::ZERO } else { PATIENCE_FOR_PINNED };
            if !self.held.is_empty() || !users.iter().all(|&user| self.falls_idle(user, patience)) {
                region.is_polled |= !is_unchanged;
                return is_unchanged;
            }
            now = region.hash_on_host().collect();
            if !std::mem::take(&mut region.users).is_empty() {
                self.answers.changed(region.news(&now));
            }
            // A host that polls a flag can put back what a kernel changed, with no call between.
            if region.span.len <= page::SIZE {
                region.hashes.fill(None);
            }
        }
        self.log_host_stores(region.update(now));
        true
    }

    fn log_shared(&mut self, region: &mut Region, stream: StreamId) {
        // The stream may be waiting for the peer's event.
        if !self.falls_idle(stream, PATIENCE_FOR_SHARED) {
            return self.unsupported("what another process wrote before work whose stream stayed busy");
        }
        self.release_held_for(stream);
        let Some(now) = self.hash_pages(&pages_of(&[region.span])) else { return };
        self.log_pages(&pages_of(&region.update(now)), Origin::Shared);
    }

    /// Right after work was queued: a peer may be told that it has finished by the stream's very next step.
    pub fn reclaim_shared(&mut self) {
        if !self.watched.has_shared {
            return;
        }
        let lent = self.watched.all.extract_if(.., |_, region| region.is_shared && !region.users.is_empty());
        for (start, mut region) in lent.collect::<Vec<_>>() {
            let has_ended = region.users.drain(..).all(|user| self.falls_idle(user, PATIENCE_FOR_SHARED));
            match has_ended.then(|| self.hash_pages(&pages_of(&[region.span]))).flatten() {
                Some(now) => region.forget_changed(now),
                None => region.hashes.fill(None),
            }
            self.watched.all.insert(start, region);
        }
    }

    /// After the host has seen `awaited` finish, or else only learned that some work has.
    pub(crate) fn reclaim_pinned(&mut self, awaited: Option<Awaited>) {
        self.reclaim_lent(awaited);
        self.look_after_wait();
    }

    pub(crate) fn reclaim_lent(&mut self, awaited: Option<Awaited>) {
        let (mut regions, mut finished) = (std::mem::take(&mut self.watched), None);
        for region in regions.all.values_mut().filter(|it| !it.is_shared && !it.users.is_empty()) {
            let is_own = self.answers.is_own(region.span);
            region.users.retain(|&user| match awaited {
                Some(awaited) if !self.is_among(user, awaited) => true,
                Some(_) if is_own => false,
                Some(_) => self.is_idle(user) == Some(false),
                None => self.is_idle(user) != Some(true),
            });
            region.is_polled &= !region.users.is_empty();
            let finished = *finished.get_or_insert_with(|| self.finished_turn(regions.indirect.turn));
            let now: Vec<_> = region.hash_on_host().collect();
            self.answers.changed(region.news(&now));
            region.forget_changed(now.iter().copied());
            (region.seen, region.seen_in) = (now, finished);
        }
        self.watched = regions;
    }

    /// Whether the work that has reached a pinned region ends in time.
    pub(crate) fn users_fall_idle(&self, span: Span) -> bool {
        let users = self.watched.at(span.start).into_iter().flat_map(|region| region.users.iter().copied());
        let has_ended = |user| self.falls_idle(user, PATIENCE_FOR_PINNED) || self.is_idle(user).is_none();
        users.chain(self.pinned.streams_copying_to(span)).all(has_ended)
    }
}
