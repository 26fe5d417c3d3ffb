//! Memory that changes with no call: pinned memory, which the host writes to, and memory that is shared
//! with another process. Before work that can reach such a region, the pages that replay lacks are logged.

use std::time::Duration;

use rewarp_trace::{Event, Origin, Span, StreamId, page};
use twox_hash::XxHash3_64;

use super::Inputs;
use super::dirty::{DirtyTracker, Region, region_at};
use crate::state::gpu::Awaited;
use crate::state::memory::pages_of;

const PATIENCE_FOR_PINNED: Duration = Duration::from_secs(2);
const PATIENCE_FOR_SHARED: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Regions {
    /// By start. A pinned region joins when it is first looked at.
    pub(super) all: DirtyTracker<Watch>,
    has_shared: bool,
}

#[derive(Default)]
pub(super) struct Watch {
    pub is_shared: bool,
    /// Of each page when it was last looked at with no work on it, and how much work had been supplied by then.
    pub seen: Vec<u64>,
    pub seen_in: u64,
}

impl Regions {
    fn at(&self, address: u64) -> Option<&Region<Watch>> {
        region_at(&self.all, address)
    }

    /// It is to be put back.
    pub(super) fn take(&mut self, span: Span) -> Region<Watch> {
        self.all.remove(&span.start).unwrap_or_else(|| Region::new(span, None, Watch::default()))
    }

    pub fn shared_at(&self, address: u64) -> Option<Span> {
        self.at(address).filter(|region| region.state.is_shared).map(|region| region.span)
    }

    pub fn touches_shared(&self, span: Span) -> bool {
        let below = self.all.range(..span.end()).rev().map(|(_, region)| region);
        below.take_while(|region| region.span.end() > span.start).any(|region| region.state.is_shared)
    }

    pub fn is_lent(&self, address: u64) -> bool {
        self.at(address).is_some_and(|region| !region.users.is_empty())
    }

    pub fn forget(&mut self, span: Span) {
        self.all.retain(|_, region| region.span.intersection(span).is_none());
    }

    pub fn forget_contents(&mut self) {
        self.all.values_mut().for_each(|region| region.hashes.fill(None));
    }

    pub fn forget_contents_of(&mut self, span: Span) {
        let below = self.all.range_mut(..span.end()).rev().map(|(_, region)| region);
        below.take_while(|it| it.span.end() > span.start).for_each(|it| it.hashes_in(span).fill(None));
    }
}

impl Inputs<'_> {
    /// From now on another process can write to these mapped addresses.
    pub fn share(&mut self, span: Span) {
        if self.state.watched.shared_at(span.start).is_none() {
            self.state
                .watched
                .all
                .insert(span.start, Region::new(span, None, Watch { is_shared: true, ..Watch::default() }));
            self.state.watched.has_shared = true;
            self.state.pointers.of_note.add(span);
            self.log.event(Event::Share { span });
        }
    }

    /// Before work on `stream` that can reach a pinned or shared region.
    pub fn lend(&mut self, span: Span, stream: StreamId) {
        self.expose(span.start, |it| it.was_reached = true);
        let mut region = self.state.watched.take(span);
        if region.state.is_shared {
            self.log_shared(&mut region, stream);
        } else if self.waits_for_host(stream) && region.users.iter().all(|&user| user == stream) {
            region.hashes.fill(None);
            self.memory
                .host_rows(span)
                .inspect(|&rows| self.input_in_turn(rows, *rows, Origin::Host, stream));
            self.state.indirect.note_lent(span.start);
        } else if self.log_pinned(&mut region) {
            self.state.indirect.note_lent(span.start);
        }
        if self.answers.reached(span) && !region.state.is_shared {
            self.answers().log_unchanged(span, &region.hashes, XxHash3_64::oneshot);
        }
        region.add_user(stream);
        self.state.watched.all.insert(span.start, region);
    }

    /// False if it has changes that could not be logged.
    fn log_pinned(&mut self, region: &mut Region<Watch>) -> bool {
        let mut now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
        let is_unchanged = region.news(&now).next().is_none();
        let users: Vec<_> =
            self.state.downloads.streams_copying_to(region.span).chain(region.users.clone()).collect();
        if !users.is_empty() {
            // Changes may be the GPU's, and half made. Once it has finished, all are safe to log.
            let patience =
                if is_unchanged || region.is_polled { Duration::ZERO } else { PATIENCE_FOR_PINNED };
            if !self.state.held.is_empty() || !users.iter().all(|&user| self.gpu.falls_idle(user, patience)) {
                region.is_polled |= !is_unchanged;
                return is_unchanged;
            }
            now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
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

    pub(super) fn log_host_stores(&mut self, pages: Vec<Span>) {
        for page in pages {
            let bytes = self.memory.host_bytes(page);
            self.note_pointers(page, &bytes);
            self.log.event_with(&bytes, |data| Event::Write { to: page.into(), data, origin: Origin::Host });
        }
    }

    fn log_shared(&mut self, region: &mut Region<Watch>, stream: StreamId) {
        // The stream may be waiting for the peer's event.
        if !self.gpu.falls_idle(stream, PATIENCE_FOR_SHARED) {
            return self.log.unsupported("what another process wrote before work whose stream stayed busy");
        }
        self.release_held_for(stream);
        let Some(now) = self.gpu.hash_pages(&pages_of(&[region.span]), self.log) else { return };
        self.gpu.log_pages(&pages_of(&region.update(now)), Origin::Shared, self.log);
    }

    /// Right after work was queued: a peer may be told that it has finished by the stream's very next step.
    #[inline]
    pub fn reclaim_shared(&mut self) {
        if !self.state.watched.has_shared {
            return;
        }
        let lent = self
            .state
            .watched
            .all
            .extract_if(.., |_, region| region.state.is_shared && !region.users.is_empty());
        for (start, mut region) in lent.collect::<Vec<_>>() {
            let has_ended = region.users.drain(..).all(|user| self.gpu.falls_idle(user, PATIENCE_FOR_SHARED));
            match has_ended.then(|| self.gpu.hash_pages(&pages_of(&[region.span]), self.log)).flatten() {
                Some(now) => region.forget_changed(&now),
                None => region.hashes.fill(None),
            }
            self.state.watched.all.insert(start, region);
        }
    }

    /// After the host has seen `awaited` finish, or else only learned that some work has.
    pub fn reclaim_pinned(&mut self, awaited: Option<Awaited>) {
        self.reclaim_lent(awaited);
        self.look_after_wait();
    }

    pub fn reclaim_lent(&mut self, awaited: Option<Awaited>) {
        let (mut regions, mut finished) = (std::mem::take(&mut self.state.watched), None);
        for region in regions.all.values_mut().filter(|it| !it.state.is_shared && !it.users.is_empty()) {
            let is_own = self.answers.is_own(region.span);
            region.users.retain(|&user| match awaited {
                Some(awaited) if !self.gpu.is_among(user, awaited) => true,
                Some(_) if is_own => false,
                Some(_) => self.gpu.is_idle(user) == Some(false),
                None => self.gpu.is_idle(user) != Some(true),
            });
            region.is_polled &= !region.users.is_empty();
            let finished = *finished.get_or_insert_with(|| self.finished_turn(self.state.indirect.turn));
            let now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
            self.answers.changed(region.news(&now));
            region.forget_changed(&now);
            (region.state.seen, region.state.seen_in) = (now, finished);
        }
        self.state.watched = regions;
    }

    /// Whether the work that has reached a pinned region ends in time.
    pub fn users_fall_idle(&self, span: Span) -> bool {
        let users =
            self.state.watched.at(span.start).into_iter().flat_map(|region| region.users.iter().copied());
        let has_ended =
            |user| self.gpu.falls_idle(user, PATIENCE_FOR_PINNED) || self.gpu.is_idle(user).is_none();
        users.chain(self.state.downloads.streams_copying_to(span)).all(has_ended)
    }
}
