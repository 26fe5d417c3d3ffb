//! Questions about whole buffers.

use rewarp_replayer::{RunPosition, Session};
use rewarp_trace::{Span, page};
use serde::Serialize;

use crate::value::{Float, Type, Value};
use crate::{Allocation, Allocations, Result};

/// Memory is read this much at a time.
const PIECE: u64 = 16 << 20;

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Element {
    pub ty: Type,
    /// In bytes, from 1 to 8.
    pub size: u8,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Statistics {
    pub count: u64,
    pub zeros: u64,
    pub nans: u64,
    pub infinities: u64,
    /// By index.
    pub first_nan: Option<u64>,
    /// Of the finite elements, each with its first index.
    pub least: Option<(Value, u64)>,
    pub greatest: Option<(Value, u64)>,
    sum: f64,
}

/// The bytes of one allocation, or of memory outside all of them, that differ after a launch.
#[derive(Clone, Debug, Serialize)]
pub struct Change {
    pub allocation: Option<Allocation>,
    /// From the first to the last.
    pub bounds: Span,
    pub bytes: u64,
}

impl Element {
    pub fn float(float: Float) -> Element {
        Element { ty: Type::Float(float), size: float.size() }
    }
}

/// Exact for integers too, which a double would round.
fn order(value: Value) -> (f64, i128) {
    let integer = if value.ty == Type::Signed { value.signed().into() } else { i128::from(value.bits) };
    value.lanes().next().map_or((integer as f64, integer), |number| (number, 0))
}

impl Statistics {
    /// Adds the next elements.
    pub fn add(&mut self, bytes: &[u8], element: Element) {
        for value in bytes.chunks_exact(element.size.max(1).into()).map(|it| Value::of_bytes(it, element.ty))
        {
            let (index, key) = (self.count, order(value));
            self.count += 1;
            self.zeros += u64::from(key.0 == 0.0);
            if key.0.is_nan() {
                self.nans += 1;
                self.first_nan.get_or_insert(index);
            } else if key.0.is_infinite() {
                self.infinities += 1;
            } else {
                self.sum += key.0;
                self.least = self.least.filter(|(it, _)| order(*it) <= key).or(Some((value, index)));
                self.greatest = self.greatest.filter(|(it, _)| order(*it) >= key).or(Some((value, index)));
            }
        }
    }

    pub fn of(session: &mut Session, at: RunPosition, span: Span, element: Element) -> Result<Statistics> {
        let mut statistics = Statistics::default();
        for piece in Span::new(0, span.len).pieces(PIECE) {
            let piece = Span::new(span.start.saturating_add(piece.start), piece.len);
            statistics.add(&session.read_at(at, piece)?, element);
        }
        Ok(statistics)
    }

    /// Of the finite elements.
    pub fn mean(&self) -> Option<f64> {
        self.least.map(|_| self.sum / (self.count - self.nans - self.infinities) as f64)
    }
}

/// In order of address. A store of an unchanged value is no change.
pub fn changes(session: &mut Session, launch: u64) -> Result<Vec<Change>> {
    let (before, after) = (session.position(launch, false)?, session.position(launch, true)?);
    let allocations = Allocations::before(session, before)?;
    let pages = session.changed_pages(launch)?;
    let mut changes: Vec<Change> = Vec::new();
    // Going back and forth costs a replay of the launch, so many pages are read on each side.
    for batch in pages.chunks((16 * PIECE / page::SIZE) as usize) {
        let old = batch.iter().map(|&page| session.read_at(before, page)).collect::<Result<Vec<_>, _>>()?;
        for (&page, old) in batch.iter().zip(old) {
            let new = session.read_at(after, page)?;
            for (address, _) in (page.start..).zip(old.iter().zip(&new)).filter(|(_, (old, new))| old != new)
            {
                let goes_on = |it: &&mut Change| match &it.allocation {
                    Some(allocation) => allocation.span.contains(address),
                    None => address - it.bounds.end() < 16 && allocations.live_at(address).is_none(),
                };
                match changes.last_mut().filter(goes_on) {
                    Some(last) => {
                        (last.bounds.len, last.bytes) = (address + 1 - last.bounds.start, last.bytes + 1)
                    }
                    None => {
                        let allocation = allocations.live_at(address).cloned();
                        changes.push(Change { allocation, bounds: Span::new(address, 1), bytes: 1 });
                    }
                }
            }
        }
    }
    Ok(changes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extremes_leave_out_what_is_not_finite() {
        let bytes: Vec<_> =
            [0.0, f32::NAN, -3.0, f32::INFINITY, 9.0].iter().flat_map(|it| it.to_le_bytes()).collect();
        let mut found = Statistics::default();
        found.add(&bytes, Element::float(Float::Single));
        let shown =
            [found.least, found.greatest].map(|it| it.map(|(value, index)| (value.to_string(), index)));
        assert_eq!(shown, [Some(("-3".into(), 2)), Some(("9".into(), 4))]);
        assert_eq!(
            (found.zeros, found.nans, found.infinities, found.first_nan, found.mean()),
            (1, 1, 1, Some(1), Some(2.0))
        );
    }
}
