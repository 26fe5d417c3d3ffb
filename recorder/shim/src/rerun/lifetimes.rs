//! Which recorded allocation of pinned or managed memory held an address, at the place to which the trace has been read.

use std::collections::BTreeMap;

use rewarp_trace::{Event, MemoryKind, Span};

#[derive(Clone, Copy)]
pub struct Allocation {
    pub span: Span,
    pub event: u64,
}

/// By start.
#[derive(Default)]
pub struct Living(BTreeMap<u64, Allocation>);

impl Living {
    /// Takes the next event, and gives the allocation that it ends.
    pub fn follow(&mut self, number: u64, event: &Event) -> Option<Allocation> {
        match *event {
            Event::Allocate { span, kind: MemoryKind::Pinned | MemoryKind::Managed } => {
                self.0.insert(span.start, Allocation { span, event: number })
            }
            Event::Free { address } => self.0.remove(&address),
            _ => None,
        }
    }

    pub fn holder(&self, address: u64) -> Option<Allocation> {
        self.0.range(..=address).next_back().map(|(_, &made)| made).filter(|it| it.span.contains(address))
    }
}

/// The allocations that were there when some thread began, each with the event that ended it. A thread reads the trace
/// from its own first call on, and so does not see them made.
#[derive(Default)]
pub struct Inherited {
    living: Living,
    ended: Vec<(Allocation, u64)>,
}

impl Inherited {
    /// Takes each event of the trace. The latest thread began at `latest_start`.
    pub fn follow(&mut self, number: u64, event: &Event, latest_start: u64) {
        let ended = self.living.follow(number, event).filter(|made| made.event < latest_start);
        self.ended.extend(ended.map(|made| (made, number)));
    }

    pub fn at(&self, start: u64) -> Living {
        let ended = self.ended.iter().filter(|&&(_, end)| end >= start).map(|(made, _)| made);
        let all = ended.chain(self.living.0.values()).filter(|made| made.event < start);
        Living(all.map(|&made| (made.span.start, made)).collect())
    }
}
