//! Marks: timed CUDA events of the shim's own. Their times are collected in batches, without waiting.

use std::collections::VecDeque;

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_trace::{Concurrency, ContextId, Event, StreamId};

use super::Timeline;
use crate::real::driver;
use crate::state::gpu::Context;

/// The driver holds the host back long before this.
const MAX_PENDING: usize = 1 << 14;
const COLLECT_EVERY: u64 = 64;

#[derive(Default)]
pub struct Marks {
    /// Clocks of different contexts cannot be compared, so only the first to need marks gets any.
    context: Option<(ContextId, Handle)>,
    made: u64,
    /// Each mark's number and event, oldest first.
    pending: Vec<(StreamId, VecDeque<(u64, Handle)>)>,
    spare: Vec<Handle>,
    /// The mark that was timed last. Each is timed from the one before, since long spans are imprecise.
    latest: Option<Handle>,
    nanoseconds: i64,
}

impl Marks {
    /// How many marks have come after this one.
    pub fn back(&self, mark: u64) -> u32 {
        u32::try_from(self.made - 1 - mark).unwrap_or(u32::MAX)
    }

    /// True if it had the marks.
    pub fn forget_context(&mut self, id: ContextId) -> bool {
        let had_them = self.context.is_some_and(|(owner, _)| owner == id);
        if had_them {
            *self = Marks { made: self.made, nanoseconds: self.nanoseconds, ..Marks::default() };
        }
        had_them
    }

    fn queue(&mut self, stream: StreamId, handle: Handle) -> Result<u64, CallError> {
        let event = self.spare.pop().map_or_else(|| driver().create_timed_event(), Ok)?;
        driver().record_event(event, handle).inspect_err(|_| self.spare.push(event))?;
        match self.pending.iter_mut().find(|(known, _)| *known == stream) {
            Some((_, marks)) => marks.push_back((self.made, event)),
            None => self.pending.push((stream, [(self.made, event)].into())),
        }
        self.made += 1;
        Ok(self.made - 1)
    }

    /// Those that the GPU has reached, with their times.
    fn take_reached(&mut self) -> Vec<(u64, Option<i64>)> {
        let mut reached = Vec::new();
        for (_, marks) in &mut self.pending {
            while let Some(&(mark, event)) = marks.front()
                && let Ok(Some(later)) = driver().nanoseconds_between(self.latest.unwrap_or(event), event)
            {
                self.nanoseconds += later;
                self.spare.extend(self.latest.replace(event));
                reached.push((mark, Some(self.nanoseconds)));
                marks.pop_front();
            }
        }
        self.pending.retain(|(_, marks)| !marks.is_empty());
        reached
    }
}

impl Timeline<'_> {
    /// The stream's context and its handle there, if it can be given a mark now.
    pub(super) fn markable(&mut self, stream: StreamId) -> Option<(Handle, Handle)> {
        let (context, handle) =
            self.gpu.locate(stream).filter(|_| self.gpu.streams.may_ask() && !self.is_holding)?;
        let context = (context.id, context.handle);
        let marks = &mut self.state.marks;
        let has_room = marks.pending.iter().map(|(_, marks)| marks.len()).sum::<usize>() < MAX_PENDING;
        (has_room && *marks.context.get_or_insert(context) == context).then_some((context.1, handle))
    }

    /// Gives the mark's number.
    pub(super) fn mark(&mut self, stream: StreamId, is_start: bool) -> Option<u64> {
        if self.state.marks.made % COLLECT_EVERY == COLLECT_EVERY - 1 {
            self.collect_marks();
        }
        let (context, handle) = self.markable(stream)?;
        // A failure is the program's fault, which its own next call reports.
        let mark = Context::run(context, || self.state.marks.queue(stream, handle)).ok()?;
        self.log.event(Event::Concurrency(Concurrency::Mark { stream, is_start }));
        Some(mark)
    }

    /// `mark` is the latest of the stream's.
    pub(super) fn is_reached(&self, stream: StreamId, mark: u64) -> bool {
        let Marks { context, pending, .. } = &self.state.marks;
        let latest = pending.iter().find(|(known, _)| *known == stream).and_then(|(_, marks)| marks.back());
        latest.filter(|(latest, _)| *latest >= mark).zip(*context).is_none_or(
            |(&(_, event), (_, context))| {
                self.gpu.streams.may_ask()
                    && Context::run(context, || driver().has_reached(event)) == Ok(true)
            },
        )
    }

    /// Logs the times that the GPU has given so far.
    pub fn collect_marks(&mut self) {
        let marks = &mut self.state.marks;
        if let Some((_, context)) = marks.context.filter(|_| !marks.pending.is_empty()) {
            let reached = Context::run(context, || marks.take_reached());
            self.log_reached(reached);
        }
    }

    /// When the context has faulted, or may be about to end. Marks that have no time by now get none.
    pub fn finish_marks(&mut self) {
        self.collect_marks();
        let lost = std::mem::take(&mut self.state.marks.pending).into_iter().flat_map(|(_, marks)| marks);
        self.log_reached(lost.map(|(mark, _)| (mark, None)).collect());
    }

    fn log_reached(&mut self, mut reached: Vec<(u64, Option<i64>)>) {
        if reached.is_empty() {
            return;
        }
        reached.sort_unstable();
        reached.iter().for_each(|&(mark, time)| self.check_delivery(mark, time.is_some()));
        let mut before = 0;
        let mut since_before = |time| time - std::mem::replace(&mut before, time);
        let list =
            reached.iter().map(|&(mark, time)| (self.state.marks.back(mark), time.map(&mut since_before)));
        self.log.event(Event::Concurrency(Concurrency::Reached(list.collect())));
    }
}
