//! The device memory that nothing has written since it was allocated. In doubt, memory counts as written.

use rewarp_trace::{Caller, Event, MemoryKind, Origin, Span, SpanSet, TensorChange};

/// A copy with more rows counts for all that lies between them too.
const MAX_ROWS: u64 = 1 << 16;

#[derive(Default)]
pub struct Unwritten(SpanSet);

impl Unwritten {
    /// For all events but launches.
    pub fn follow(&mut self, event: &Event) {
        match *event {
            Event::Allocate { span, kind: MemoryKind::Device } => self.0.insert(span),
            Event::Allocate { span, .. } | Event::Share { span } | Event::Unmap { span } => {
                self.0.remove(span)
            }
            Event::Write { origin: Origin::Leftover, .. } => {}
            Event::Write { to, .. } | Event::Copy { to, .. } | Event::Fill { to, .. } => {
                match to.contiguous().is_some() || to.height > MAX_ROWS {
                    true => self.0.remove(to.bounds()),
                    false => to.rows().for_each(|row| self.0.remove(row)),
                }
            }
            // A block with no layout may be one that a graph has filled, and that the allocator only counts again.
            Event::Caller(Caller::Tensors(ref changes)) => changes.iter().for_each(|change| match change {
                TensorChange::Made(tensor) if tensor.layout.is_some() => self.0.insert(tensor.span()),
                _ => {}
            }),
            Event::Conditional { .. } | Event::Unsupported { .. } | Event::Exchange => self.forget(),
            _ => {}
        }
    }

    /// After work whose stores are not known.
    pub fn forget(&mut self) {
        self.0 = SpanSet::default();
    }

    pub fn store(&mut self, span: Span) {
        if self.0.overlapping(span).next().is_some() {
            self.0.remove(span);
        }
    }

    pub fn within(&self, span: Span) -> impl Iterator<Item = Span> {
        self.0.within(span)
    }
}
