//! Results of asynchronous copies that the host did not wait for.
//!
//! The trace does not have the host's loads. But a result that the program never waits for is of use only to a host that
//! reads it too early. Programs may drop a result for a later one, so it is the last at each place that counts.

use rewarp_origin::Spot;
use rewarp_replayer::{Session, recorded_fault};
use rewarp_trace::api_log::{CallSite, CallSites};
use rewarp_trace::happens_before::{HappensBefore, Stamp};
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::host::Host;
use rewarp_trace::{AddressSpace, Concurrency, Ending, Event, Order, Span, StreamId, Trace};

use super::place_in_run;
use crate::{Between, Race, Report, Result, Side};

/// Older ones count as waited for.
const MAX_PENDING: usize = 256;
const MAX_FINDINGS: usize = 16;

/// A copy to pinned memory that the host has not waited for.
struct Download {
    to: Span,
    stream: StreamId,
    stamp: Stamp,
    call: Option<CallSite>,
    next_launch: u64,
    is_followed_by_output: bool,
    /// A free has waited for it since.
    is_drained: bool,
}

#[derive(Default)]
struct Downloads {
    happens_before: HappensBefore,
    pending: Vec<Download>,
    /// Each with what the program did instead of waiting.
    found: Vec<(Download, &'static str)>,
    /// Results that a later copy replaced before the host had waited for them.
    replaced: u64,
}

impl Downloads {
    fn follow(&mut self, event: &Event, call: Option<CallSite>, space: &AddressSpace, next_launch: u64) {
        // It comes of a free, which is judged below.
        if matches!(event, Event::Concurrency(Concurrency::Drained)) {
            return;
        }
        let stamp = self.happens_before.follow(event);
        match *event {
            Event::Copy { to, from, stream } => {
                let (to, from) = (to.bounds(), from.bounds());
                // A result that is copied on is not for the host.
                self.pending.retain(|it| it.to.intersection(from).is_none());
                self.replaced +=
                    self.pending.extract_if(.., |it| it.to.intersection(to).is_some()).count() as u64;
                if let Some(stamp) = stamp.filter(|_| space.pinned.covers(to) && !space.pinned.covers(from)) {
                    self.pending.drain(..self.pending.len().saturating_sub(MAX_PENDING));
                    self.pending.push(Download {
                        to,
                        stream,
                        stamp,
                        call,
                        next_launch,
                        is_followed_by_output: false,
                        is_drained: false,
                    });
                }
            }
            // The function may read the result, or tell the host that it has come.
            Event::Order(Order::HostFunction(stream)) => {
                self.happens_before.order(Order::StreamFinished(stream))
            }
            Event::Host(Host::Output { .. }) => {
                self.pending.retain(|it| !it.is_drained);
                self.pending.iter_mut().for_each(|it| it.is_followed_by_output = true);
            }
            Event::Launch(ref launch) => {
                self.pending.retain(|it| !it.is_drained && !launch.words().any(|word| it.to.contains(word)));
            }
            Event::Free { address } => {
                let freed = space.allocations.span_at(address);
                self.give_up("freed the buffer", |it| freed.is_some_and(|freed| freed.covers(it.to)));
                // The others may be read from here on. So they stay suspect only if the program has had its say already.
                self.pending.retain(|it| it.is_followed_by_output);
                self.pending.iter_mut().for_each(|it| it.is_drained = true);
            }
            _ => {}
        }
        let happens_before = &self.happens_before;
        self.pending.retain(|it| it.stamp.step > happens_before.finished(it.stamp.lane));
    }

    fn give_up(&mut self, instead: &'static str, is_lost: impl Fn(&Download) -> bool) {
        let room = MAX_FINDINGS.saturating_sub(self.found.len());
        let lost = Vec::from_iter(self.pending.extract_if(.., |it| is_lost(it)));
        self.found.extend(lost.into_iter().take(room).map(|it| (it, instead)));
    }
}

fn find(trace: &Trace) -> Result<Downloads> {
    let (mut downloads, mut calls) = (Downloads::default(), CallSites::default());
    let mut space = trace.address_space(trace.start())?;
    trace.live_events(trace.start())?.iter().for_each(|event| drop(downloads.happens_before.follow(event)));
    for item in trace.lean_events(0) {
        let (at, event) = item?;
        downloads.follow(&event, calls.follow(&event), &space, at.launch);
        space.apply(&event);
    }
    // A program that was cut short may have been about to wait.
    if matches!(trace.catalog().ending, Some(Ending::Exited(_))) && recorded_fault(trace.catalog()).is_none()
    {
        downloads.give_up("exited", |_| true);
    }
    Ok(downloads)
}

pub fn examine(session: &Session, only: Option<u64>, report: &mut Report) -> Result<()> {
    let Downloads { found, replaced, .. } = find(session.trace())?;
    for (Download { to, stream, call, next_launch: launch, .. }, instead) in found {
        if only.is_some_and(|only| only + 1 != launch) {
            continue;
        }
        let place = place_in_run(session, launch)?;
        let copy =
            format!("the asynchronous copy of {} bytes to the host on stream {}, {place}", to.len, stream.0);
        let side = |kind, description, call| Side { kind, spot: Spot::Event { description, launch, call } };
        report.add(Race {
            between: Between::Host,
            space: Space::Global,
            span: to,
            first: side(AccessKind::Store, copy, call),
            second: side(AccessKind::Load, "the host, if it read that result".into(), None),
            note: Some(format!("The program {instead} without having waited for the copy.")),
        });
    }
    if replaced > 0 && only.is_none() {
        report.unexamined.push(format!(
            "Results of asynchronous copies that were replaced before the host had waited for them: {replaced}. The \
             trace does not tell whether the host read those."
        ));
    }
    Ok(())
}
