//! What launches that may not repeat really wrote.
//!
//! Behind each such launch, on its stream, one kernel copies what it writes. Few bytes go to pinned memory, and from
//! there to the disk. More than the disk's budget allows go to the tail. The program never waits for either.
//!
//! A wrong guess of what a launch writes costs only exactness, since hashes still judge the replay.

mod batches;
mod budget;
mod footprints;
pub mod tail;

use rewarp_driver::abi::Handle;
use rewarp_driver::moves::Move;
use rewarp_image::Variation;
use rewarp_ring::Note;
use rewarp_trace::happens_before::Stamp;
use rewarp_trace::{Event, Progress, Span, StreamId};

use super::Recording;
use super::contexts::Context;
use batches::{Batch, Batches};
use budget::DiskBudget;
use footprints::{Footprints, Guess};

/// If a kernel that sums and stores writes a span as small as this, that is taken to hold its sums.
const LIKELY_SUMS: u64 = 64 << 10;
/// A checkpoint that is due waits for streams to join, unless they have not done so for this many seconds.
const PATIENCE_FOR_JOIN: f64 = 0.1;

#[derive(Default)]
pub struct Results {
    /// How many launches the trace has, with those that are held back.
    pub launches: u64,
    /// The next launch is the first since streams have joined, and a rolling checkpoint could come behind it.
    pub is_at_join: bool,
    last_join: f64,
    launching: Option<Box<Launching>>,
    /// Only the first context to need them gets any.
    pub(super) batches: Option<Batches>,
    has_failed: bool,
    budget: DiskBudget,
    footprints: Footprints,
    pub(super) tail: tail::Tail,
}

/// A kernel or graph that may not repeat.
pub struct Varying<'a> {
    pub launched: Handle,
    pub variation: Variation,
    pub blocks: u64,
    /// Of a graph, those of all its kernels.
    pub parameters: &'a [u8],
    /// How many of a graph's launches come before the first that may not repeat.
    pub lead: u64,
}

struct Launching {
    handle: Handle,
    stream: StreamId,
    /// `None` if it repeats.
    copying: Option<Copying>,
}

struct Copying {
    variation: Variation,
    first: u64,
    guess: Guess,
}

impl Results {
    pub fn progress(&self) -> Progress {
        self.batches.as_ref().map(Batches::progress).unwrap_or_default()
    }

    /// The first launches of a kernel are queued before its survey has ended.
    fn review_guesses(&mut self) {
        let Results { batches: Some(batches), footprints, .. } = self else { return };
        if footprints.is_surveying() && !batches.is_dead {
            Context::run(batches.context, || footprints.learn_from_ended());
        }
        batches.review_guesses(|key, spans| footprints.is_within(key, spans));
    }

    /// This work does not wait for all earlier work.
    pub fn work_overlaps(&mut self, work: &Stamp) {
        if let Some(batches) = &self.batches {
            self.tail.void_checkpoints_beside(work, batches);
            self.footprints.distrust_surveys();
        }
    }

    /// The new work waits for all that has overlapped.
    pub fn streams_join(&mut self) {
        self.is_at_join = self.tail.prefers_joins;
    }
}

impl Recording {
    #[inline]
    pub(super) fn count_launch(&mut self) {
        self.results.launches += 1;
        if self.results.launches == 1 {
            self.arm_triggers();
        }
    }

    /// Just before the driver gets it.
    #[cold]
    pub(super) fn expect_results(&mut self, varying: Varying<'_>, handle: Handle, stream: StreamId) {
        let budget = self.schedule.budget;
        if !budget.results || budget.exact || !self.held.is_empty() || self.is_exchanging() {
            return;
        }
        let Some(context) = self.contexts.active().filter(|context| context.pages.is_some()) else { return };
        if self.results.batches.is_none() && !self.results.has_failed {
            self.results.batches = Context::run(context.handle, || Batches::new(context));
            self.results.has_failed = self.results.batches.is_none();
        }
        if self.results.batches.as_ref().is_none_or(|batches| batches.context != context.handle) {
            return;
        }
        if self.results.batches.as_ref().is_some_and(Batches::is_filling) {
            self.collect_results();
        }
        if self.results.batches.as_ref().is_some_and(Batches::has_room) {
            let guess = Context::run(self.context_of_results(), || self.guess_footprint(&varying, handle));
            let (variation, first) = (varying.variation, self.results.launches + varying.lead);
            let copying = Some(Copying { variation, first, guess });
            self.results.launching = Some(Box::new(Launching { handle, stream, copying }));
        }
    }

    /// Just before the driver gets a launch that repeats, if [`Results::is_at_join`].
    #[cold]
    pub(super) fn expect_join(&mut self, handle: Handle, stream: StreamId) {
        let (context, results) = (self.contexts.active().map(|it| it.handle), &mut self.results);
        let has_room = results.batches.iter().any(|it| Some(it.context) == context && it.has_room());
        results.launching = has_room.then(|| Box::new(Launching { handle, stream, copying: None }));
        results.is_at_join = has_room;
    }

    fn context_of_results(&self) -> Handle {
        self.results.batches.as_ref().map_or(Handle::NULL, |batches| batches.context)
    }

    /// Just after the driver has got a launch or refused it, and before its stream gets a mark.
    #[inline]
    pub fn keep_results(&mut self, is_queued: bool) {
        if let Some(launching) = self.results.launching.take() {
            let Launching { handle, stream, copying } = *launching;
            Context::run(self.context_of_results(), || {
                let is_logged = match copying {
                    Some(copying) => self.copy_results(copying, handle, stream, is_queued),
                    None => is_queued && self.held.is_empty() && !self.is_exchanging(),
                };
                if is_logged {
                    self.roll_tail(handle, stream);
                }
            });
        }
    }

    /// False if the launch is not in the trace.
    fn copy_results(&mut self, copying: Copying, handle: Handle, stream: StreamId, is_queued: bool) -> bool {
        let Copying { variation, first, guess } = copying;
        let Guess { mut spans, is_learned, key, survey } = guess;
        let is_surveyed = survey.map(|survey| self.finish_survey(survey, handle)).is_some();
        let is_logged = is_queued && self.results.launches > first && self.held.is_empty();
        spans.retain(|&span| is_logged && self.may_copy(span));
        spans.sort_by_key(|span| span.len);
        let (now, rate) = (self.schedule.age(), self.schedule.budget.bytes_per_second);
        let share = self.schedule.budget.tail_share;
        let Results { batches: Some(batches), budget, tail, launches, .. } = &mut self.results else {
            return false;
        };

        let launch = is_logged.then(|| *launches - 1);
        let mut batch = Batch::new(stream, launch.map(|launch| (first, launch)));
        let mut moves = Vec::new();
        for &span in &spans {
            let to =
                budget.admits(span.len, is_learned, now, rate).then(|| batches.reserve(&mut batch, span));
            let Some(to) = to.flatten() else { break };
            moves.push(Move { from: span.start, to, len: span.len });
        }
        let rest = &spans[moves.len()..];
        let is_doubtful =
            variation == Variation::SumsAndStores && spans.first().is_some_and(|it| it.len <= LIKELY_SUMS);
        batch.is_whole = rest.is_empty() || is_doubtful && !moves.is_empty();
        batch.guessed = (!is_learned).then_some(key);
        batch.touches = (!is_surveyed).then(|| spans.clone());
        let mut memory = tail::memory();
        if let Some(launch) = launch.filter(|_| !rest.is_empty()) {
            let wanted = tail::Wanted { first, launch, spans: rest, is_learned, is_doubtful, share };
            tail.add_results(&mut memory, batches, wanted, stream, now, &mut moves);
        }
        batches.queue(batch, &moves, handle);
        is_logged
    }

    /// Takes a rolling checkpoint behind the launch, if one is due and no other work is in flight beside it.
    fn roll_tail(&mut self, handle: Handle, stream: StreamId) {
        let (now, closing) = (self.schedule.age(), self.trigger_that_closes_tail());
        let is_at_join = std::mem::take(&mut self.results.is_at_join);
        if is_at_join {
            self.results.last_join = now;
        }
        if !self.results.tail.wants_checkpoint(now, closing.is_some())
            || !is_at_join
                && now < self.results.last_join + PATIENCE_FOR_JOIN
                && self.results.tail.prefers_joins
            || self.streams.turns.is_crowded()
            || self.unlogged_calls > 0
            || self.hash_point_needs_idle_gpu()
        {
            return;
        }
        self.release_retired_blocks();
        let (spans, moment) = (self.memory.lasting_spans(), self.hash_points.moments);
        let on_host = self.memory.host_regions().map(|span| span.len).sum();
        let Some(context) = self.contexts.active() else { return };
        let Results { batches: Some(batches), tail, .. } = &mut self.results else { return };
        let state = tail::State { spans, on_host, moment, stamp: self.streams.turns.latest_stamp() };
        if tail.add_checkpoint(batches, context, self.schedule.budget, state, (handle, stream), now) {
            self.log.event(Event::Moment);
            self.hash_points.moments += 1;
            self.checkpoint_taken();
            closing.into_iter().for_each(|cause| self.write_tail(cause));
        }
    }

    /// Sends the results that have arrived. It does not wait, for the GPU or the collector.
    pub(super) fn collect_results(&mut self) {
        self.results.review_guesses();
        let (Some(batches), Some(lane)) = (&mut self.results.batches, self.log.hash_point_lane()) else {
            return;
        };
        while lane.has_room_for(batches::MAX_SENT_BYTES)
            && let Some(results) = batches.take_ended()
        {
            lane.note(&Note::Results(results));
        }
        self.results.tail.tidy(batches, self.schedule.age());
    }

    /// Sends all that have arrived, even behind some that never will.
    pub(super) fn flush_results(&mut self, is_last: bool) {
        self.results.review_guesses();
        let (Some(batches), Some(lane)) = (&mut self.results.batches, self.log.hash_point_lane()) else {
            return;
        };
        while let Some(results) =
            batches.take_ended().or_else(|| is_last.then(|| batches.take_rest()).flatten())
        {
            lane.note(&Note::Results(results));
        }
    }

    /// Before the driver lets go of `span`. Work that is queued on `ordered` comes before that anyway.
    pub(super) fn shield_from_copies(&mut self, span: Span, ordered: Option<StreamId>) {
        let Results { batches: Some(batches), tail, footprints, .. } = &mut self.results else { return };
        if let Some(first) = batches.await_users_of(span, ordered) {
            tail.void_from(first);
            Context::run(batches.context, || footprints.withdraw_surveys());
        }
    }

    /// Before a context goes.
    pub(super) fn forget_results_of(&mut self, context: Handle) {
        if self.context_of_results() == context {
            self.await_tail_writer();
            self.flush_results(true);
            tail::release();
            self.results = Results { launches: self.results.launches, ..Results::default() };
        }
    }
}
