//! Pinned memory changes hands between the host and the GPU with no call of its own. This follows it as
//! far as the calls allow: results of asynchronous copies, and inputs of kernels that are given its address.

use std::collections::VecDeque;

use rewarp_trace::{Event, Origin, Rect, Span, StreamId};

use super::Recording;
use super::copies::gather;

/// Older copies are forgotten, and their results go unchecked.
const MAX_ARRIVALS: usize = 1024;
/// A kernel's pinned input is logged whole, so a larger one would slow the program too much.
const MAX_INPUT_LEN: u64 = 64 << 20;

#[derive(Default)]
pub struct Traffic {
    arrivals: VecDeque<Arrival>,
    /// Regions that a kernel may still be using. What they hold is then not the host's doing.
    lent: Vec<(Span, StreamId)>,
}

/// An asynchronous copy to pinned memory that the host has not been seen to wait for.
struct Arrival {
    to: Rect,
    stream: StreamId,
    /// Nothing can have overwritten it: no later copy, and no host code that may know it has arrived.
    untouched: bool,
}

impl Traffic {
    pub fn expect(&mut self, to: Rect, stream: StreamId) {
        let overlapped =
            self.arrivals.iter_mut().filter(|it| it.to.bounds().intersection(to.bounds()).is_some());
        overlapped.for_each(|arrival| arrival.untouched = false);
        if self.arrivals.len() == MAX_ARRIVALS {
            self.arrivals.pop_front();
        }
        self.arrivals.push_back(Arrival { to, stream, untouched: true });
    }

    /// Whether these bytes are still on their way from the device, so that the host does not have them.
    pub fn is_arriving(&self, span: Span) -> bool {
        self.arrivals.iter().any(|arrival| arrival.untouched && arrival.to.bounds().covers(span))
    }

    /// The host has learned that some work is done, and may now reuse any buffer.
    pub fn host_may_know(&mut self) {
        self.arrivals.clear();
    }

    pub fn forget(&mut self, region: Span) {
        self.arrivals.retain(|arrival| arrival.to.bounds().intersection(region).is_none());
        self.lent.retain(|(lent, _)| *lent != region);
    }
}

impl Recording {
    /// The host has waited for `stream`, or for all of them, and has not yet got control back.
    pub(super) fn host_waited(&mut self, stream: Option<StreamId>) {
        let is_done = |other| stream.is_none_or(|stream| stream == other);
        for Arrival { to: from, .. } in
            self.pinned.arrivals.drain(..).filter(|it| it.untouched && is_done(it.stream))
        {
            if self.pinned.lent.iter().all(|(lent, _)| !lent.contains(from.start)) {
                self.log.event_with(&gather(from), |data| Event::Read { from, data, stream: None });
            }
        }
        self.pinned.lent.retain(|&(_, user)| !is_done(user));
        self.streams.finished(stream);
        self.reclaim_managed();
        self.offer_cut();
    }

    /// After a wait that says nothing of whole streams, such as one for an event.
    pub(super) fn reclaim_idle_regions(&mut self) {
        self.pinned.lent.retain(|&(_, user)| !self.streams.is_idle(user));
    }

    /// Logs the pinned regions that a launch's parameters point into, as the host left them.
    pub(super) fn lend_pinned_inputs(&mut self, parameters: &[u8], stream: StreamId) {
        for word in parameters.as_chunks::<8>().0 {
            let Some(region) = self.memory.pinned_at(u64::from_le_bytes(*word)) else { continue };
            let arriving = self.pinned.arrivals.iter().any(|arrival| region.contains(arrival.to.start));
            let in_use = arriving || self.pinned.lent.iter().any(|(lent, _)| *lent == region);
            if region.len > MAX_INPUT_LEN {
                self.unsupported("a kernel that is given a pinned buffer of over 64 MiB");
            } else if !in_use {
                let to = region.into();
                self.log.event_with(&gather(to), |data| Event::Write { to, data, origin: Origin::Host });
            }
            if !self.pinned.lent.contains(&(region, stream)) {
                self.pinned.lent.push((region, stream));
            }
        }
    }
}
