//! What is mapped and allocated at some point of a trace. All that reads a trace goes by these rules.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::file::summary::Summary;
use crate::{Error, Event, MemoryKind, Position, Span, SpanMap, SpanSet, Trace};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct AddressSpace {
    pub mapped: SpanSet,
    /// The parts of `mapped` that are [`MemoryKind::Device`], and those that are [`MemoryKind::Pinned`].
    pub device: SpanSet,
    pub pinned: SpanSet,
    /// A module's variable counts as one.
    pub allocations: SpanMap<MemoryKind>,
}

impl AddressSpace {
    /// Gives the allocations that the event ends: by freeing them, or by unmapping their start.
    pub fn apply(&mut self, event: &Event) -> Vec<(Span, MemoryKind)> {
        let mut allocate = |span, kind| self.allocations.insert(span, kind);
        match *event {
            Event::Allocate { span, kind } => drop(allocate(span, kind)),
            Event::Map { span, kind } => {
                match kind {
                    MemoryKind::Variable => drop(allocate(span, kind)),
                    MemoryKind::Device => self.device.insert(span),
                    MemoryKind::Pinned => self.pinned.insert(span),
                    _ => {}
                }
                self.mapped.insert(span);
            }
            Event::Free { address } => return self.allocations.remove(address).into_iter().collect(),
            Event::Unmap { span } => {
                for set in [&mut self.mapped, &mut self.device, &mut self.pinned] {
                    set.remove(span);
                }
                return self.allocations.remove_starting_in(span);
            }
            _ => {}
        }
        Vec::new()
    }
}

impl Trace {
    /// Before the event at `at`, from the nearest summary.
    pub fn address_space(&self, at: Position) -> Result<AddressSpace, Error> {
        let mut space = AddressSpace::default();
        self.live_events(at)?.iter().for_each(|event| drop(space.apply(event)));
        Ok(space)
    }

    /// Ranges of events, in order, outside which none before `end` allocates or frees. The last goes up to `end`. A long
    /// run mostly does neither, which its summaries show.
    pub fn allocating_events(&self, end: u64) -> Result<Vec<Range<u64>>, Error> {
        let summaries = self.index().summaries.iter().map(|&(at, _)| at).filter(|at| at.event <= end);
        let places: Vec<_> = [self.start()].into_iter().chain(summaries).collect();
        let key = |index: usize| {
            let Summary { catalog, live } = self.summary_at(places[index])?;
            let mut live = live.events();
            live.retain(|event| matches!(event, Event::Map { .. } | Event::Allocate { .. }));
            Ok::<_, Error>((catalog.allocations.count, catalog.modules.len(), live))
        };
        let (mut ranges, mut first) = (Vec::<Range<u64>>::new(), (0, key(0)?));
        // The ends of the intervals that are still open, the nearest last.
        let mut ends = vec![(places.len() - 1, key(places.len() - 1)?)];
        while let Some(last) = ends.pop() {
            if first.1 != last.1 && first.0 + 1 < last.0 {
                let middle = first.0.midpoint(last.0);
                ends.extend([last, (middle, key(middle)?)]);
                continue;
            }
            ranges.extend((first.1 != last.1).then(|| places[first.0].event..places[last.0].event));
            first = last;
        }
        ranges.push(places[first.0].event..end);
        Ok(ranges)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unmapping_ends_allocations_and_variables() {
        let (block, variable) = (Span::new(0x1000, 0x1000), Span::new(0x8000, 8));
        let mut space = AddressSpace::default();
        space.apply(&Event::Map { span: block, kind: MemoryKind::Device });
        space.apply(&Event::Allocate { span: Span::new(0x1200, 16), kind: MemoryKind::Device });
        space.apply(&Event::Map { span: variable, kind: MemoryKind::Variable });
        assert_eq!(
            [0x120f, 0x1210, 0x8004].map(|it| space.allocations.span_at(it).map(|it| it.len)),
            [Some(16), None, Some(8)]
        );

        let ended = space.apply(&Event::Unmap { span: block });
        assert_eq!(ended, [(Span::new(0x1200, 16), MemoryKind::Device)]);
        assert!(space.allocations.spans().eq([variable]) && space.mapped.iter().eq([variable]));
    }
}
