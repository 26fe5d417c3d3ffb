//! Pinned memory that a launch is not seen to reach. A kernel may still read it, through a pointer that an earlier
//! kernel stored, a copy moved, or the program disguised.
//!
//! Such regions are hashed before a launch as far as a budget allows. The trace says which regions were looked at
//! ([`Event::Current`]), and replay notices a launch that uses any other.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use rewarp_trace::{Event, Span, StreamId};
use twox_hash::XxHash3_64;

use super::Inputs;
use super::dirty::Region;
use super::watched::Watch;

/// A region whose address no input has shown is looked at only up to this size.
const MAX_GUESSED_BYTES: u64 = 1 << 20;
/// Around each wait, this much of the others costs no credit.
const FREE_BYTES: u64 = 256 << 10;
/// Credit is in seconds. It grows by this part of the time budget, and this many seconds of the whole can be saved up.
const SHARE_OF_BUDGET: f64 = 0.25;
const SAVED_SECONDS: f64 = 25.0;
/// The host mostly stores between a wait and the next launch, so this part of the credit is kept for that moment.
const RESERVE: f64 = 0.9;
/// Hashing and logging are charged by their size, so that a busy machine records the same.
const BYTES_PER_SECOND: f64 = 8e9;
const SECONDS_PER_REGION: f64 = 2e-7;
const SECONDS_PER_ROUND: f64 = 1e-6;
const PATIENCE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Indirect {
    /// Every pinned region, by start.
    all: BTreeMap<u64, Exposure>,
    /// The starts of those that are worth a look.
    candidates: BTreeSet<u64>,
    /// For the work that is being logged: the starts of the regions that it reaches and that replay has whole.
    lent: Vec<u64>,
    /// The same, of those that it is not seen to reach.
    looked_at: Vec<u64>,
    /// How often work has been supplied.
    pub turn: u64,
    /// The next launch is the first after a wait, or after memory was pinned.
    is_first: bool,
    /// Other launches are worth looking before too.
    is_eager: bool,
    /// How many regions have become suspects.
    suspects: u64,
    /// The credit that has been used, and the recording's age when that was last reckoned.
    debt: f64,
    reckoned: f64,
}

/// How a region's address has been used.
#[derive(Clone, Copy)]
pub struct Exposure {
    span: Span,
    /// The host has put it in memory that kernels read.
    pub is_stored: bool,
    /// Work was seen to reach it, and may have kept the pointer.
    pub was_reached: bool,
    /// It is an end of copies, as a framework's pool is. Stale bytes in a kernel's parameters often point there.
    pub is_copied: bool,
    /// Some of those were part of a stream.
    pub is_streamed: bool,
}

impl Exposure {
    fn is_known_to_gpu(self) -> bool {
        self.is_stored || self.was_reached
    }

    fn is_suspect(self) -> bool {
        self.is_stored || self.was_reached && !self.is_copied
    }

    fn is_candidate(self) -> bool {
        self.is_suspect() || self.span.len <= MAX_GUESSED_BYTES && (self.was_reached || !self.is_copied)
    }
}

impl Indirect {
    pub fn forget(&mut self, span: Span) {
        self.all.extract_if(span.start..span.end(), |_, _| true).for_each(drop);
        self.candidates.extract_if(span.start..span.end(), |_| true).for_each(drop);
    }

    /// Whether the region at `start` only stages a stream, as far as is known.
    pub fn only_streams(&self, start: u64) -> bool {
        self.all.get(&start).is_some_and(|it| it.is_streamed && !it.is_known_to_gpu())
    }

    /// Before the inputs of new work are logged.
    #[inline]
    pub fn begin_turn(&mut self) {
        self.lent.clear();
        self.looked_at.clear();
        self.turn += 1;
    }

    pub fn note_lent(&mut self, start: u64) {
        self.lent.extend((!self.lent.contains(&start)).then_some(start));
    }

    /// A host function may store to them before the rest of the work runs.
    pub fn forget_looks(&mut self) {
        self.looked_at.clear();
    }
}

fn cost_of(bytes: u64) -> f64 {
    SECONDS_PER_REGION + bytes as f64 / BYTES_PER_SECOND
}

impl Inputs<'_> {
    pub fn note_pinned(&mut self, span: Span) {
        let exposure =
            Exposure { span, is_stored: false, was_reached: false, is_copied: false, is_streamed: false };
        let indirect = &mut self.state.indirect;
        indirect.all.insert(span.start, exposure);
        indirect.candidates.extend(exposure.is_candidate().then_some(span.start));
        indirect.is_first = true;
        self.log.event(Event::Unwatched { span, is_suspect: false });
    }

    /// Does nothing unless a pinned region begins at `start`.
    pub fn expose(&mut self, start: u64, change: impl FnOnce(&mut Exposure)) {
        let indirect = &mut self.state.indirect;
        let Some(exposure) = indirect.all.get_mut(&start) else { return };
        let before = *exposure;
        change(exposure);
        match exposure.is_candidate() {
            true => indirect.candidates.insert(start),
            false => indirect.candidates.remove(&start),
        };
        if exposure.is_suspect() != before.is_suspect() {
            (indirect.is_eager, indirect.suspects) = (true, indirect.suspects + 1);
            self.log.event(Event::Unwatched { span: exposure.span, is_suspect: exposure.is_suspect() });
        }
        // What was logged on a guess is hidden from a rerun, which needs it now.
        if exposure.is_known_to_gpu() && !before.is_known_to_gpu() {
            self.state.watched.forget_contents_of(before.span);
        }
    }

    /// Right before the event of a launch, or of a conditional node.
    #[inline]
    pub fn log_current(&mut self, stream: StreamId) {
        let Indirect { lent, looked_at, .. } = &self.state.indirect;
        if !(lent.is_empty() && looked_at.is_empty()) {
            self.work(stream, Event::Current([&lent[..], looked_at].concat()));
        }
    }

    /// The seconds that may be spent now.
    fn credit(&mut self, may_use_reserve: bool) -> f64 {
        let (budget, now, indirect) = (self.schedule.budget, self.schedule.age(), &mut self.state.indirect);
        let earned =
            (now - std::mem::replace(&mut indirect.reckoned, now)) * budget.time_share * SHARE_OF_BUDGET;
        indirect.debt = (indirect.debt - earned).max(0.0);
        let most = SAVED_SECONDS * budget.time_share * if may_use_reserve { 1.0 } else { 1.0 - RESERVE };
        if budget.exact { f64::INFINITY } else { most - indirect.debt }
    }

    /// Whether there is credit for a pass over so many bytes. If so, it is spent.
    pub fn afford_pass(&mut self, bytes: u64, may_use_reserve: bool) -> bool {
        let is_granted = self.credit(may_use_reserve) >= cost_of(bytes);
        self.state.indirect.debt += if is_granted { cost_of(bytes) } else { 0.0 };
        is_granted
    }

    /// [`Inputs::afford_pass`] right before or after a wait, with `free` bytes left that cost nothing.
    fn afford_at_wait(&mut self, exposure: Exposure, free: &mut u64) -> bool {
        match free.checked_sub(exposure.span.len).filter(|_| exposure.is_known_to_gpu()) {
            Some(left) => *free = left,
            None => return self.afford_pass(exposure.span.len, exposure.is_suspect()),
        }
        true
    }

    fn candidates(&self) -> Vec<Exposure> {
        let Indirect { all, candidates, .. } = &self.state.indirect;
        let mut found: Vec<_> = candidates.iter().filter_map(|start| all.get(start)).copied().collect();
        found.sort_by_key(|it| (!it.is_suspect(), it.span.len));
        found
    }

    /// Before work on `stream`, once the regions that it is seen to have `reached` are lent.
    #[inline]
    pub fn look_beyond(&mut self, stream: StreamId, reached: &[Span]) {
        if !reached.is_empty() {
            self.answers().log_shared_pages();
        }
        let indirect = &mut self.state.indirect;
        if !indirect.candidates.is_empty() && (indirect.is_first || indirect.is_eager) {
            self.look_at_candidates(stream, reached);
        }
    }

    #[cold]
    fn look_at_candidates(&mut self, stream: StreamId, reached: &[Span]) {
        if !self.state.held.is_empty() || self.state.host_functions.are_pending() {
            return;
        }
        self.state.indirect.debt += SECONDS_PER_ROUND;
        let is_first = std::mem::take(&mut self.state.indirect.is_first);
        let (mut free, mut tried, mut suspects) =
            (FREE_BYTES, BTreeSet::from_iter(reached.iter().copied()), None);
        // What the host has stored in one region may be the address of another.
        while suspects.replace(self.state.indirect.suspects) != Some(self.state.indirect.suspects) {
            for exposure in self.candidates() {
                let is_due = (is_first || exposure.is_suspect()) && !tried.contains(&exposure.span);
                let is_affordable = match is_first {
                    true => is_due && self.afford_at_wait(exposure, &mut free),
                    false => is_due && self.afford_pass(exposure.span.len, false),
                };
                if is_affordable {
                    tried.insert(exposure.span);
                    self.look_at(exposure, stream, is_first);
                }
            }
        }
        // Otherwise launches skip all this until the next wait.
        let least = self.candidates().first().filter(|it| it.is_suspect()).map(|it| cost_of(it.span.len));
        self.state.indirect.is_eager = least.is_some_and(|cost| self.credit(false) >= cost);
    }

    fn look_at(&mut self, exposure: Exposure, stream: StreamId, is_first: bool) {
        let span = exposure.span;
        let mut region = self.state.watched.take(span);
        let mut now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
        let is_in_use =
            !region.users.is_empty() || self.state.downloads.streams_copying_to(span).next().is_some();
        let mut is_current = region.news(&now).next().is_none();
        if !(is_current || is_in_use || region.state.is_shared) {
            // A kernel that is still running may be changing it. Other streams are not waited for, since that would
            // hide the program's races; a change right after a wait is taken for the host's.
            let is_hosts = is_first && region.state.seen != now;
            is_current =
                self.await_kernels(exposure, stream, is_first) && (is_hosts || !self.gpu.is_seen_busy());
            if is_current && exposure.is_known_to_gpu() {
                now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
            }
        }
        if is_current && !is_in_use {
            // The host has stored them, unless work has run since the last look.
            if region.state.seen_in + 1 != self.state.indirect.turn {
                self.note_results(exposure, &region, &now);
            }
            let pages = region.update(now.iter().copied());
            self.state.indirect.debt += pages.iter().map(|page| cost_of(page.len)).sum::<f64>();
            self.log.is_catching_up = !exposure.is_known_to_gpu();
            self.log_host_stores(pages);
            self.log.is_catching_up = false;
            (region.state.seen, region.state.seen_in) = (now, self.state.indirect.turn - 1);
        }
        self.state.indirect.looked_at.extend((is_current && !region.state.is_shared).then_some(span.start));
        self.state.watched.all.insert(span.start, region);
    }

    fn await_kernels(&mut self, exposure: Exposure, stream: StreamId, is_first: bool) -> bool {
        let credit =
            if exposure.is_known_to_gpu() { self.credit(is_first && exposure.is_suspect()) } else { 0.0 };
        let began = Instant::now();
        let is_idle =
            self.gpu.falls_idle(stream, Duration::from_secs_f64(credit.clamp(0.0, PATIENCE.as_secs_f64())));
        self.state.indirect.debt += began.elapsed().as_secs_f64();
        is_idle
    }

    /// Gives a rerun what kernels may have left since the last look. In a buffer for copies, another thread's store is
    /// the likelier.
    fn note_results(&mut self, exposure: Exposure, region: &Region<Watch>, now: &[u64]) {
        if exposure.is_suspect() || exposure.is_known_to_gpu() && !self.log.has_threads {
            let pages = region.span.pieces(rewarp_trace::page::SIZE).zip(region.state.seen.iter().zip(now));
            self.answers.changed(pages.filter(|(_, (then, now))| then != now).map(|(page, _)| page));
        }
    }

    /// `turn` if all work has ended, and else an earlier one, so that the next wait looks again.
    pub fn finished_turn(&self, turn: u64) -> u64 {
        if self.gpu.all_idle() == Ok(true) { turn } else { turn.saturating_sub(1) }
    }

    /// After a wait. Replay computes what kernels changed, and the host may then change it back.
    pub fn look_after_wait(&mut self) {
        let (turn, mut free, mut finished) = (self.state.indirect.turn, FREE_BYTES, None);
        for exposure in self.candidates() {
            let is_stale =
                |it: &Region<Watch>| it.users.is_empty() && !it.state.is_shared && it.state.seen_in != turn;
            let start = exposure.span.start;
            let Some(mut region) =
                self.state.watched.all.extract_if(start..=start, |_, it| is_stale(it)).next().map(|it| it.1)
            else {
                continue;
            };
            if self.afford_at_wait(exposure, &mut free) {
                let finished = *finished.get_or_insert_with(|| self.finished_turn(turn));
                let now = region.hash_on_host(self.memory, XxHash3_64::oneshot);
                self.note_results(exposure, &region, &now);
                region.forget_changed(&now);
                (region.state.seen, region.state.seen_in) = (now, finished);
            } else {
                region.hashes.fill(None);
            }
            self.state.watched.all.insert(start, region);
        }
        self.state.indirect.is_first = true;
    }
}
