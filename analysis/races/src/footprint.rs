//! The global memory that a launch reads and writes, to the byte.

use rewarp_origin::{Spot, Tracer};
use rewarp_replayer::journal::{AccessSemantics, Coverage, Journal, Location, MemoryEvent};
use rewarp_replayer::{Finish, Search, Session, Watched};
use rewarp_trace::history::AccessKind;
use rewarp_trace::{Span, SpanSet};

use crate::{Result, Side};

/// Of the journal of one launch that is examined alone: 128 MiB.
pub const LAUNCH_SLOTS: u32 = 1 << 23;

#[derive(Clone, Debug, Default)]
pub struct Footprint {
    pub launch: u64,
    /// Plain accesses.
    pub loads: SpanSet,
    pub stores: SpanSet,
    /// Atomics, and volatile or releasing stores.
    pub atomics: SpanSet,
    /// Volatile or acquiring loads.
    pub polls: SpanSet,
    /// The launch ended, all its accesses are decoded, and all fitted the journal.
    pub is_complete: bool,
}

/// It costs one run of the launch.
pub fn footprint(session: &mut Session, launch: u64) -> Result<Footprint> {
    let (journal, finish) =
        session.journal(launch, Coverage { shared: false, ..Coverage::whole(LAUNCH_SLOTS) })?;
    let [loads, stores, polls, atomics] = touched(&journal).map(SpanSet::from_iter);
    let is_complete = finish == Finish::Completed && !journal.is_cut_short && journal.omissions.is_empty();
    Ok(Footprint { launch, loads, stores, atomics, polls, is_complete })
}

/// The global memory of plain loads, plain stores, other loads and other stores, each in order of address.
pub(crate) fn touched(journal: &Journal) -> [Vec<Span>; 4] {
    let mut lists: [Vec<Span>; 4] = Default::default();
    for record in journal.records() {
        let MemoryEvent::Access { kind, space, semantics } = record.event else { continue };
        let list = &mut lists
            [2 * usize::from(semantics != AccessSemantics::Plain) + usize::from(kind != AccessKind::Load)];
        for (_, entry) in record.entries() {
            if let Location::Global(address) = journal.location(space, entry.address) {
                let mut span = Span::new(address, u64::from(entry.len).min(u64::MAX - address));
                if !list.last_mut().is_some_and(|last| absorb(&mut span, last)) {
                    list.push(span);
                }
            }
        }
    }
    lists.map(|mut list| {
        list.sort_unstable_by_key(|span| span.start);
        list.dedup_by(absorb);
        list
    })
}

/// Extends `last` over `next`, if that starts in it or at its end.
fn absorb(next: &mut Span, last: &mut Span) -> bool {
    let joins = (last.start..=last.end()).contains(&next.start);
    if joins {
        *last = Span::between(last.start, last.end().max(next.end()));
    }
    joins
}

impl Footprint {
    /// A thread that writes, or else reads, some of `span`. It costs another run.
    pub fn side(&self, session: &mut Session, span: Span, writes: bool) -> Result<Option<Side>> {
        let search = Search { limit: 1 << 10, ..Watched { span, reads: !writes, writes }.into() };
        let hits = session.search(self.launch, &search)?.hits;
        let decoded =
            hits.iter().find_map(|hit| hit.access.and_then(|(kind, span)| Some((hit, kind, span?))));
        let Some((hit, kind, span)) = decoded else { return Ok(None) };
        let place = Tracer::new(session).place_of_access(
            self.launch,
            (hit.block, hit.thread),
            hit.instruction,
            span,
        )?;
        Ok(Some(Side { kind, spot: Spot::Thread(Box::new(place)) }))
    }
}
