//! Keeps track of float sums that the trace has only a sketch in place of. Replay's own differ from the recorded ones in
//! their last bits, and stay in memory until the program overwrites them. Hashes must not hold them against the replay,
//! and nothing may call them verified.
//!
//! Replay does not see a launch's stores, so it knows that sums are gone only from a copy or memset over them, or from
//! hashes that match again. Before a launch that is examined, it also compares memory with the sums themselves.

use std::sync::Arc;

use rewarp_trace::history::Fidelity;
use rewarp_trace::{Event, History, Span, SpanSet};
use serde::{Deserialize, Serialize};

use super::ReplayEngine;
use super::unwatched::first_load_from;
use crate::Error;

/// Reading sums back is slow, so large ones are kept only within this many launches of the one that is sought.
const NEAR_LAUNCHES: u64 = 4096;
const SMALL_BYTES: u64 = 1 << 20;
const MAX_KEPT_BYTES: u64 = 512 << 20;
/// Memory is compared with the sums in lines of this many bytes.
const LINE: usize = 64;

const REASON: &str = "holds float sums of replay's own, since only their rounded values were recorded";

/// The standing of an allocation or a pack that has such sums, in a replay that is otherwise verified.
pub fn fidelity_of_sums() -> Fidelity {
    Fidelity::Replayed(format!("it {REASON}"))
}

/// Memory that a verified replay does not vouch for.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unverified {
    /// Each with the first launch before which that is so.
    spans: Vec<(Span, u64)>,
}

impl Unverified {
    pub fn before(&self, launch: u64) -> SpanSet {
        self.spans.iter().filter(|&&(_, since)| since <= launch).map(|&(span, _)| span).collect()
    }

    pub fn all(&self) -> SpanSet {
        self.before(u64::MAX)
    }

    /// Why the values in a history of `launch` may not be the recorded ones.
    pub fn doubt_of_history(&self, history: &History, launch: u64) -> Option<String> {
        first_load_from(history, &self.before(launch))
            .map(|at| format!("launch {launch} reads memory at {at:#x} that {REASON}"))
    }

    /// With those parts of `later` that were unverified already, just after `launch`.
    pub(super) fn joined(mut self, later: Unverified, launch: u64) -> Unverified {
        self.spans.extend(later.spans.into_iter().filter(|&(_, since)| since <= launch + 1));
        self
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Accumulators {
    /// They share no byte.
    all: Vec<Accumulator>,
    /// The rest of the pages whose hashes were last excused, which nothing has checked either.
    neighbours: SpanSet,
}

#[derive(Clone, Serialize, Deserialize)]
struct Accumulator {
    span: Span,
    /// The launch that left the sums.
    source: u64,
    /// The parts that may still hold them.
    left: SpanSet,
    /// Replay's bytes, once they had been rounded.
    #[serde(skip)]
    sums: Option<Arc<Vec<u8>>>,
}

impl Accumulators {
    pub fn add(&mut self, span: Span, source: u64) {
        self.overwrite(span);
        self.all.push(Accumulator { span, source, left: SpanSet::from_iter([span]), sums: None });
    }

    pub fn overwrite(&mut self, span: Span) {
        self.all.retain_mut(|accumulator| {
            accumulator.left.remove(span);
            accumulator.left.iter().next().is_some()
        });
    }

    pub fn note(&mut self, event: &Event) {
        let overwritten = match *event {
            _ if self.all.is_empty() => None,
            Event::Copy { from, .. } if self.meet(from.bounds()) => None,
            Event::Write { to, .. } | Event::Fill { to, .. } | Event::Copy { to, .. } => to.contiguous(),
            Event::Unmap { span } => Some(span),
            _ => None,
        };
        overwritten.into_iter().for_each(|span| self.overwrite(span));
    }

    pub fn meet(&self, span: Span) -> bool {
        self.all.iter().any(|it| it.left.overlapping(span).next().is_some())
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.all.iter().flat_map(|it| it.left.iter())
    }

    /// At a hash point. Pages that have sums and differ get their recorded hash, and those that match have sums no more.
    pub fn excuse(&mut self, pages: &[Span], recorded: &[u64], replayed: &mut [u64]) {
        let (sums, mut excused): (SpanSet, _) = (self.spans().collect(), SpanSet::default());
        for ((&page, recorded), replayed) in pages.iter().zip(recorded).zip(replayed) {
            match sums.overlapping(page).next() {
                None => {}
                Some(_) if std::mem::replace(replayed, *recorded) == *recorded => self.overwrite(page),
                Some(_) => excused.insert(page),
            }
        }
        sums.iter().for_each(|span| excused.remove(span));
        self.neighbours = excused;
    }

    /// Just after a launch: its own sums.
    pub fn left_by(&self, source: u64) -> Unverified {
        let mut unverified = self.unverified();
        unverified.spans.retain(|&(_, since)| since == source + 1);
        unverified
    }

    /// All that may hold sums, and what the last hashes left unchecked beside them.
    pub fn unverified(&self) -> Unverified {
        let own = self.all.iter().flat_map(|it| it.left.iter().map(|span| (span, it.source + 1)));
        Unverified { spans: own.chain(self.neighbours.iter().map(|span| (span, 0))).collect() }
    }
}

/// The lines of `span` in which a word is still its sum. A sum of 0 had nothing to round, so it does not count.
fn unchanged_lines(span: Span, sums: &[u8], now: &[u8]) -> SpanSet {
    let is_kept = |(sum, word): (&[u8], &[u8])| sum == word && sum.iter().any(|&byte| byte != 0);
    let lines = sums.chunks(LINE).zip(now.chunks(LINE)).zip((span.start..).step_by(LINE));
    let kept = lines.filter(|((sums, now), _)| sums.chunks(4).zip(now.chunks(4)).any(is_kept));
    let mut runs: Vec<Span> = Vec::new();
    for ((sums, _), start) in kept {
        match runs.last_mut().filter(|run| run.end() == start) {
            Some(run) => run.len += sums.len() as u64,
            None => runs.push(Span::new(start, sums.len() as u64)),
        }
    }
    runs.into()
}

impl ReplayEngine<'_> {
    /// Just after `launch` has rounded the sums of `source`.
    pub(super) fn keep_sums(&mut self, source: u64, launch: u64) -> Result<(), Error> {
        let is_near = self.sought.is_some_and(|sought| sought.saturating_sub(launch) <= NEAR_LAUNCHES);
        let all = &mut self.state.accumulators.all;
        let mut kept: u64 = all.iter().filter(|it| it.sums.is_some()).map(|it| it.span.len).sum();
        for it in all.iter_mut().filter(|it| it.source == source && self.state.space.mapped.covers(it.span)) {
            if (is_near || it.span.len <= SMALL_BYTES) && kept + it.span.len <= MAX_KEPT_BYTES {
                kept += it.span.len;
                self.meter.charge(self.costs.of_host_bytes(it.span.len));
                it.sums = Some(self.device.read(it.span)?.into());
            }
        }
        Ok(())
    }

    /// What holds sums now, as exactly as can be told.
    pub(super) fn find_sums(&mut self) -> Result<Unverified, Error> {
        let mut spans = Vec::new();
        for Accumulator { span, source, left, sums } in self.state.accumulators.all.clone() {
            for part in left.iter() {
                let unchanged = match &sums {
                    Some(sums) => {
                        unchanged_lines(part, &sums[(part.start - span.start) as usize..], &self.read(part)?)
                    }
                    None => SpanSet::from_iter([part]),
                };
                spans.extend(unchanged.iter().filter_map(|it| Some((it.intersection(part)?, source + 1))));
            }
        }
        Ok(Unverified { spans })
    }
}
