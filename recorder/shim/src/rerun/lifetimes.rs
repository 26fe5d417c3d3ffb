//! Which recorded allocation of pinned or managed memory held an address, at the place to which the trace has been read.

use rewarp_trace::{Event, MemoryKind, Span, SpanMap};

#[derive(Clone, Copy)]
pub struct Allocation {
    pub span: Span,
    pub event: u64,
}

#[derive(Default)]
pub struct LiveAllocations(SpanMap<Allocation>);

impl LiveAllocations {
    /// Takes the next event, and gives the allocation that it ends.
    pub fn follow(&mut self, number: u64, event: &Event) -> Option<Allocation> {
        let ended = match *event {
            Event::Allocate { span, kind: MemoryKind::Pinned | MemoryKind::Managed } => {
                self.0.insert(span, Allocation { span, event: number })
            }
            Event::Free { address } => self.0.remove(address),
            _ => None,
        };
        ended.map(|(_, made)| made)
    }

    pub fn holder(&self, address: u64) -> Option<Allocation> {
        self.0.at(address).map(|&(_, made)| made)
    }
}

/// The allocations that were there when some thread began, each with the event that ended it. A thread reads the trace
/// from its own first call on, and so does not see them made.
#[derive(Default)]
pub struct Inherited {
    live: LiveAllocations,
    ended: Vec<(Allocation, u64)>,
}

impl Inherited {
    /// Takes each event of the trace. The latest thread began at `latest_start`.
    pub fn follow(&mut self, number: u64, event: &Event, latest_start: u64) {
        let ended = self.live.follow(number, event).filter(|made| made.event < latest_start);
        self.ended.extend(ended.map(|made| (made, number)));
    }

    pub fn at(&self, start: u64) -> LiveAllocations {
        let ended = self.ended.iter().filter(|&&(_, end)| end >= start).map(|(made, _)| made);
        let all = ended.chain(self.live.0.iter().map(|(_, made)| made)).filter(|made| made.event < start);
        LiveAllocations(all.map(|&made| (made.span, made)).collect())
    }
}
