//! What the program had allocated at some moment, and what it had freed.

use std::collections::BTreeMap;
use std::fmt;

use rewarp_replayer::{RunPosition, Session};
use rewarp_trace::{AddressSpace, Allocated, MemoryKind, Span, SpanMap};
use serde::Serialize;

use crate::Result;

const KEPT_FREED: usize = 1 << 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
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
    live: SpanMap<Allocation>,
    /// The latest to be freed at each start.
    freed: BTreeMap<u64, Allocation>,
}

impl Allocations {
    pub fn before(session: &Session, at: RunPosition) -> Result<Allocations> {
        let trace = session.trace();
        let (start, mut freed) = (trace.start(), BTreeMap::new());
        let mut space = if start.event > 0 { trace.address_space(start)? } else { AddressSpace::default() };
        session.visit_allocating_before(at, |at, event| {
            for (span, allocated) in space.apply(event, Some(at.launch)) {
                if freed.len() >= KEPT_FREED {
                    freed.pop_first();
                }
                let allocation = Allocation::new(span, allocated);
                freed.insert(span.start, Allocation { freed_before: Some(at.launch), ..allocation });
            }
        })?;
        let variables = trace.catalog().modules.iter().flat_map(|module| &module.variables);
        let names: BTreeMap<_, _> = variables.map(|variable| (variable.span, &variable.name)).collect();
        let live = space.allocations.iter().map(|&(span, allocated)| {
            let name = names.get(&span).map(|&name| name.clone());
            (span, Allocation { name, ..Allocation::new(span, allocated) })
        });
        Ok(Allocations { live: live.collect(), freed })
    }

    /// In order of address.
    pub fn live(&self) -> impl Iterator<Item = &Allocation> {
        self.live.iter().map(|(_, allocation)| allocation)
    }

    pub fn live_at(&self, address: u64) -> Option<&Allocation> {
        self.live.at(address).map(|(_, allocation)| allocation)
    }

    /// Live or freed. Of those that hold the address, the latest.
    pub fn nearest(&self, address: u64) -> Option<&Allocation> {
        let distance = |span: Span| {
            span.start.saturating_sub(address).max(address.saturating_add(1).saturating_sub(span.end()))
        };
        let all = self.live().chain(self.freed.values());
        all.min_by_key(|it| (distance(it.span), std::cmp::Reverse(it.freed_before.unwrap_or(u64::MAX))))
    }
}

impl Allocation {
    fn new(span: Span, Allocated { kind, before_launch }: Allocated) -> Allocation {
        Allocation { span, kind, name: None, made_before: before_launch, freed_before: None }
    }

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
