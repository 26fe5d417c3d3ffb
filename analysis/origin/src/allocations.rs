//! What the program had allocated at some moment, and what it had freed.

use std::collections::BTreeMap;
use std::fmt;

use rewarp_trace::{Event, MemoryKind, Position, Span, Trace};

use crate::Result;

const KEPT_FREED: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub span: Span,
    pub kind: MemoryKind,
    /// Of a module's variable, mangled.
    pub name: Option<String>,
    /// The launch that came next; `None` if it is older than the trace's first event.
    pub made_before: Option<u64>,
    pub freed_before: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Allocations {
    /// By start.
    live: BTreeMap<u64, Allocation>,
    /// The latest to be freed at each start.
    freed: BTreeMap<u64, Allocation>,
}

impl Allocations {
    /// It costs a pass over the earlier events.
    pub fn before(trace: &Trace, at: Position) -> Result<Allocations> {
        let (mut all, start) = (Allocations::default(), trace.start());
        if start.event > 0 {
            trace.live_events(start)?.iter().for_each(|event| all.note(event, None));
        }
        for item in trace.lean_events(start.event).take(at.event.saturating_sub(start.event) as usize) {
            let (at, event) = item?;
            all.note(&event, Some(at.launch));
        }
        for variable in trace.catalog().modules.iter().flat_map(|module| &module.variables) {
            if let Some(allocation) =
                all.live.get_mut(&variable.span.start).filter(|it| it.span == variable.span)
            {
                allocation.name = Some(variable.name.clone());
            }
        }
        Ok(all)
    }

    fn note(&mut self, event: &Event, launch: Option<u64>) {
        let gone = match *event {
            Event::Allocate { span, kind } | Event::Map { span, kind: kind @ MemoryKind::Variable } => {
                let made = Allocation { span, kind, name: None, made_before: launch, freed_before: None };
                self.live.insert(span.start, made);
                return;
            }
            Event::Free { address } => Span::new(address, 1),
            Event::Unmap { span } => span,
            _ => return,
        };
        for (start, allocation) in self.live.extract_if(gone.start..gone.end(), |_, _| true) {
            if self.freed.len() >= KEPT_FREED {
                self.freed.pop_first();
            }
            self.freed.insert(start, Allocation { freed_before: launch, ..allocation });
        }
    }

    /// In order of address.
    pub fn live(&self) -> impl Iterator<Item = &Allocation> {
        self.live.values()
    }

    pub fn live_at(&self, address: u64) -> Option<&Allocation> {
        self.live.range(..=address).next_back().map(|(_, it)| it).filter(|it| it.span.contains(address))
    }

    /// Live or freed. Of those that hold the address, the latest.
    pub fn nearest(&self, address: u64) -> Option<&Allocation> {
        let distance = |span: Span| {
            span.start.saturating_sub(address).max(address.saturating_add(1).saturating_sub(span.end()))
        };
        let all = self.live.values().chain(self.freed.values());
        all.min_by_key(|it| (distance(it.span), std::cmp::Reverse(it.freed_before.unwrap_or(u64::MAX))))
    }
}

impl Allocation {
    pub fn kind_name(&self) -> &'static str {
        match self.kind {
            MemoryKind::Device => "device",
            MemoryKind::Pinned => "pinned",
            MemoryKind::Variable => "variable",
            MemoryKind::Managed => "managed",
            MemoryKind::Array => "array",
            MemoryKind::Heap => "heap",
        }
    }
}

impl fmt::Display for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Span { start, len } = self.span;
        match &self.name {
            Some(name) => write!(f, "the variable {}", rewarp_image::debug::short_name(name))?,
            None => write!(f, "the {} allocation", self.kind_name())?,
        }
        write!(f, " of {len} bytes at {start:#x}")?;
        self.made_before.map_or(Ok(()), |launch| write!(f, ", made before launch {launch}"))?;
        self.freed_before.map_or(Ok(()), |launch| write!(f, " and freed before launch {launch}"))
    }
}
