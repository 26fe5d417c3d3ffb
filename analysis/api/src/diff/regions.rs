//! The allocations of each run, and which of the other run's each one stands for.

use std::ops::Range;

use rewarp_trace::{Event, MemoryKind, Position, Span, SpanMap, Trace};
use rustc_hash::FxHashMap;

use super::{Both, Run};

/// An allocation, a variable, or mapped memory that has neither.
pub struct Region {
    pub span: Span,
    kind: MemoryKind,
    name: Option<String>,
    /// It is there before each of these events.
    events: Range<u64>,
    is_allocation: bool,
    pub partner: Option<usize>,
    /// Calls have pointed into its middle, so it may hold arrays of several types.
    pub is_divided: bool,
}

#[derive(Default)]
pub struct Regions {
    pub all: Vec<Region>,
    /// Where the trace has been read up to.
    live: SpanMap<usize>,
    names: FxHashMap<Span, String>,
}

impl Regions {
    pub fn new(trace: &Trace) -> Self {
        let variables = trace.catalog().modules.iter().flat_map(|module| &module.variables);
        Regions { names: variables.map(|it| (it.span, it.name.clone())).collect(), ..Regions::default() }
    }

    /// `next` is the number of the event after this one.
    pub fn follow(&mut self, next: u64, event: &Event) {
        let (ended, made) = match *event {
            Event::Map { span, kind } => (Vec::new(), Some((span, kind, false))),
            Event::Allocate { span, kind } => {
                // A block that allocations are cut from is no region itself.
                let blocks = Vec::from_iter(self.live.overlapping(span));
                (
                    blocks.iter().filter_map(|it| self.live.remove(it.start)).collect(),
                    Some((span, kind, true)),
                )
            }
            Event::Free { address } => (self.live.remove(address).into_iter().collect(), None),
            Event::Unmap { span } => (self.live.remove_starting_in(span), None),
            _ => return,
        };
        for (_, index) in ended {
            let Region { events, is_allocation, .. } = &mut self.all[index];
            events.end = if made.is_some() && !*is_allocation { events.start } else { next };
            if Range::is_empty(events) && index + 1 == self.all.len() {
                self.all.pop();
            }
        }
        if let Some((span, kind, is_allocation)) =
            made.filter(|it| self.live.overlapping(it.0).next().is_none())
        {
            let (name, events) = (self.names.get(&span).cloned(), next..u64::MAX);
            self.live.insert(span, self.all.len());
            self.all.push(Region {
                span,
                kind,
                name,
                events,
                is_allocation,
                partner: None,
                is_divided: false,
            });
        }
    }

    /// The live region that an address points into, or just past.
    pub fn pointed_to(&mut self, address: u64) -> Option<usize> {
        let &(span, index) = at_or_past(&self.live, address)?;
        self.all[index].is_divided |= address != span.start && address != span.end();
        Some(index)
    }

    pub fn before(&self, at: Position) -> SpanMap<usize> {
        let live = self.all.iter().enumerate().filter(|(_, it)| it.events.contains(&at.event));
        live.map(|(index, it)| (it.span, index)).collect()
    }
}

pub fn at_or_past(regions: &SpanMap<usize>, address: u64) -> Option<&(Span, usize)> {
    regions.at(address).or_else(|| regions.at(address.checked_sub(1)?))
}

/// Paired calls have pointers to these in the same place. A region's first use decides. False if the pointers then are
/// not to the same place.
pub fn pair_by_use(mut regions: Both<&mut Regions>, indices: Both<usize>, addresses: Both<u64>) -> bool {
    let both = Both::of(|run| &regions[run].all[indices[run]]);
    let is_same_offset = !Both::of(|run| addresses[run] - both[run].span.start).differ();
    let is_alike = both.a.kind == both.b.kind && (is_same_offset || both.a.span.len == both.b.span.len);
    if is_alike && both.a.partner.is_none() && both.b.partner.is_none() {
        link(&mut regions, indices);
    }
    is_same_offset && regions.a.all[indices.a].partner == Some(indices.b)
}

fn link(regions: &mut Both<&mut Regions>, indices: Both<usize>) {
    for run in Run::BOTH {
        if let Some(region) = regions[run].all.get_mut(indices[run]) {
            region.partner = Some(indices[run.other()]);
        }
    }
}

/// Those that no call pointed to go by name, or else by size, in the order in which they were made.
pub fn pair_the_rest(mut regions: Both<&mut Regions>) {
    for goes_by_name in [true, false] {
        let key = |it: &Region| {
            let is_open =
                it.partner.is_none() && !it.events.is_empty() && (it.name.is_some() || !goes_by_name);
            is_open.then(|| (it.name.clone().filter(|_| goes_by_name), it.kind as u8, it.span.len))
        };
        let mut waiting = FxHashMap::<_, Vec<usize>>::default();
        for (index, key) in regions.b.all.iter().enumerate().rev().filter_map(|it| Some((it.0, key(it.1)?))) {
            waiting.entry(key).or_default().push(index);
        }
        for a in 0..regions.a.all.len() {
            if let Some(b) = key(&regions.a.all[a]).and_then(|key| waiting.get_mut(&key)?.pop()) {
                link(&mut regions, Both { a, b });
            }
        }
    }
}

/// The same bytes in each run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Piece {
    pub start: Both<u64>,
    pub len: u64,
    /// A's.
    pub region: usize,
}

impl Piece {
    pub fn span(&self, run: Run) -> Span {
        Span::new(self.start[run], self.len)
    }

    pub fn shift(&self) -> u64 {
        self.start.b.wrapping_sub(self.start.a)
    }

    /// It is cut by offset, so the hashes of each part can be compared.
    pub fn pages(self) -> impl Iterator<Item = Piece> {
        let parts = Span::new(0, self.len).pieces(rewarp_trace::page::SIZE);
        parts.map(move |part| Piece {
            start: self.start.map(|it| it.wrapping_add(part.start)),
            len: part.len,
            ..self
        })
    }
}

/// No GPU replays more, but a damaged trace may claim to.
pub fn pages_of(pieces: &[Piece]) -> Vec<Piece> {
    const MAX_PAGES: usize = 1 << 23;
    pieces.iter().flat_map(|it| it.pages()).take(MAX_PAGES).collect()
}

/// The regions that are live at one place of each run.
pub struct Layout {
    pub live: Both<SpanMap<usize>>,
    /// One for each that is paired, in the order in which A made them.
    pub pairs: Vec<Piece>,
}

impl Layout {
    pub fn at(regions: &Both<Regions>, at: Both<Position>) -> Layout {
        let live = Both::of(|run| regions[run].before(at[run]));
        let pair = |&(a, region): &(Span, usize)| {
            let partner = regions.b.all.get(regions.a.all[region].partner?)?;
            let (start, len) = (Both { a: a.start, b: partner.span.start }, a.len.min(partner.span.len));
            partner.events.contains(&at.b.event).then_some(Piece { start, len, region })
        };
        let mut pairs = Vec::from_iter(live.a.iter().filter_map(pair));
        pairs.sort_by_key(|it| it.region);
        Layout { live, pairs }
    }

    /// The pair whose region an address of A's points into, or just past.
    pub fn pair_at(&self, address: u64) -> Option<&Piece> {
        let &(_, region) = at_or_past(&self.live.a, address)?;
        self.pairs.get(self.pairs.binary_search_by_key(&region, |it| it.region).ok()?)
    }

    /// Whether B's address is to the same place as A's, if A's is in a paired region.
    pub fn corresponds(&self, Both { a, b }: Both<u64>) -> Option<bool> {
        let is_same = |address| Some(a.wrapping_add(self.pair_at(address)?.shift()) == b);
        // The end of one allocation may be the start of the next.
        is_same(a).map(|it| it || is_same(a.wrapping_sub(1)) == Some(true))
    }
}
