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
use rewarp_trace::{Event, Progress, Span, StreamId};

use super::Recording;
use super::contexts::Context;
use batches::{Batch, Batches};
use budget::DiskBudget;
use footprints::{Footprints, Guess};

/// If a kernel that sums and stores writes a span as small as this, that is taken to hold its sums.
const LIKELY_SUMS: u64 = 64 << 10;

#[derive(Default)]
pub struct Results {
    /// How many launches the trace has, with those that are held back.
    pub launches: u64,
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
    variation: Variation,
    first: u64,
    guess: Guess,
}

impl Results {
    pub fn progress(&self) -> Progress {
        self.batches.as_ref().map(Batches::progress).unwrap_or_default()
    }

    /// Work has begun that does not wait for all earlier work.
    pub fn work_overlaps(&mut self) {
        if let Some(batches) = &self.batches {
            self.tail.void_unended_checkpoints(batches);
            self.footprints.distrust_surveys();
        }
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
            self.results.launching = Some(Box::new(Launching { handle, stream, variation, first, guess }));
        }
    }

    fn context_of_results(&self) -> Handle {
        self.results.batches.as_ref().map_or(Handle::NULL, |batches| batches.context)
    }

    /// Just after the driver has got a launch or refused it, and before its stream gets a mark.
    #[inline]
    pub fn keep_results(&mut self, is_queued: bool) {
        if let Some(launching) = self.results.launching.take() {
            Context::run(self.context_of_results(), || self.copy_results(*launching, is_queued));
        }
    }

    fn copy_results(&mut self, launching: Launching, is_queued: bool) {
        let Launching { handle, stream, variation, first, guess } = launching;
        let Guess { mut spans, is_learned, survey } = guess;
        let is_surveyed = survey.map(|survey| self.finish_survey(survey, handle)).is_some();
        let is_logged = is_queued && self.results.launches > first && self.held.is_empty();
        spans.retain(|&span| is_logged && self.may_copy(span));
        spans.sort_by_key(|span| span.len);
        let (now, rate) = (self.schedule.age(), self.schedule.budget.bytes_per_second);
        let Results { batches: Some(batches), budget, tail, launches, .. } = &mut self.results else {
            return;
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
        batch.touches = (!is_surveyed).then(|| spans.clone());
        let mut memory = tail::memory();
        if let Some(launch) = launch.filter(|_| !rest.is_empty()) {
            let wanted = tail::Wanted { first, launch, spans: rest, is_learned, is_doubtful };
            tail.add_results(&mut memory, batches, wanted, stream, now, &mut moves);
        }
        batches.queue(batch, &moves, handle);
        drop(memory);
        if is_logged {
            self.roll_tail(handle, stream, now);
        }
    }

    /// Takes a rolling checkpoint behind the launch, if one is due and no other work is in flight beside it.
    fn roll_tail(&mut self, handle: Handle, stream: StreamId, now: f64) {
        let closing = self.trigger_that_closes_tail();
        if !self.results.tail.wants_checkpoint(now, closing.is_some())
            || self.streams.turns.is_crowded()
            || self.unlogged_calls > 0
            || self.cut_needs_idle_gpu()
        {
            return;
        }
        self.release_retired_blocks();
        let (spans, moment) = (self.memory.lasting_spans(), self.cuts.moments);
        let on_host = self.memory.host_regions().map(|span| span.len).sum();
        let Some(context) = self.contexts.active() else { return };
        let Results { batches: Some(batches), tail, .. } = &mut self.results else { return };
        let state = tail::State { spans, on_host, moment };
        if tail.add_checkpoint(batches, context, self.schedule.budget, state, (handle, stream), now) {
            self.log.event(Event::Moment);
            self.cuts.moments += 1;
            self.checkpoint_taken();
            closing.into_iter().for_each(|cause| self.write_tail(cause));
        }
    }

    /// Sends the results that have arrived. It does not wait, for the GPU or the collector.
    pub(super) fn collect_results(&mut self) {
        let (Some(batches), Some(lane)) = (&mut self.results.batches, self.log.cut_lane()) else { return };
        while lane.has_room_for(batches::MAX_SENT_BYTES)
            && let Some(results) = batches.take_ended()
        {
            lane.note(&Note::Results(results));
        }
        self.results.tail.tidy(batches, self.schedule.age());
    }

    /// Sends all that have arrived, even behind some that never will.
    pub(super) fn flush_results(&mut self, is_last: bool) {
        let (Some(batches), Some(lane)) = (&mut self.results.batches, self.log.cut_lane()) else { return };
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
