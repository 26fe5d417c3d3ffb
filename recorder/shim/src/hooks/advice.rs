//! What the program has advised for its managed memory, and where it has prefetched it to. Served memory is in one place,
//! so all this changes is the answers to range queries.

use std::collections::BTreeMap;

use rewarp_driver::abi::LOCATION_DEVICE;
use rewarp_trace::{Span, SpanSet};

const DEVICE_CPU: i32 = -1;
const DEVICE_INVALID: i32 = -2;
const LOCATION_HOST: i32 = 2;
const LOCATION_CURRENT_NODE: i32 = 4;

/// A `CUmemLocation`.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    kind: i32,
    id: i32,
}

impl Location {
    pub fn of_device(device: i32) -> Self {
        let kind = if device == DEVICE_CPU { LOCATION_HOST } else { LOCATION_DEVICE };
        Location { kind, id: device }
    }

    /// From the register that the structure is passed in.
    pub fn unpacked(word: u64) -> Self {
        match (word as i32, (word >> 32) as i32) {
            (LOCATION_HOST | LOCATION_CURRENT_NODE, _) => Location::of_device(DEVICE_CPU),
            (kind, id) => Location { kind, id },
        }
    }

    fn device(self) -> i32 {
        if self.kind == LOCATION_DEVICE { self.id } else { DEVICE_CPU }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Property {
    ReadMostly,
    Preferred,
    AccessedBy,
    Prefetched,
}

/// Of one allocation: the bytes that have each property, with each location.
#[derive(Default)]
pub struct Advice(BTreeMap<(Property, Location), SpanSet>);

impl Advice {
    fn clear(&mut self, property: Property, span: Span) {
        self.0.iter_mut().filter(|((it, _), _)| *it == property).for_each(|(_, spans)| spans.remove(span));
    }

    fn replace(&mut self, property: Property, location: Location, span: Span) {
        self.clear(property, span);
        self.0.entry((property, location)).or_default().insert(span);
    }

    /// `advice` is a `CUmem_advise`. `None` if it is no such thing.
    pub fn advise(&mut self, span: Span, advice: i32, location: Location) -> Option<()> {
        match advice {
            1 => self.replace(Property::ReadMostly, Location::default(), span),
            2 => self.clear(Property::ReadMostly, span),
            3 => self.replace(Property::Preferred, location, span),
            4 => self.clear(Property::Preferred, span),
            5 => self.0.entry((Property::AccessedBy, location)).or_default().insert(span),
            6 => self.0.entry((Property::AccessedBy, location)).or_default().remove(span),
            _ => return None,
        }
        Some(())
    }

    pub fn prefetch(&mut self, span: Span, location: Location) {
        self.replace(Property::Prefetched, location, span);
    }

    /// The `words` of a `CUmem_range_attribute` that holds for all of `span`. `None` if it has no such form.
    pub fn attribute(&self, span: Span, attribute: i32, words: usize) -> Option<Vec<i32>> {
        let all = |property| {
            let holding = self.0.iter().filter(move |((it, _), spans)| *it == property && spans.covers(span));
            holding.map(|(&(_, location), _)| location)
        };
        let device = |property| all(property).next().map_or(DEVICE_INVALID, Location::device);
        let location = |property| all(property).next().unwrap_or(Location { kind: 0, id: DEVICE_INVALID });
        let word = match attribute {
            1 => all(Property::ReadMostly).next().is_some().into(),
            2 => device(Property::Preferred),
            3 => {
                let devices = all(Property::AccessedBy).map(Location::device);
                return (words > 0)
                    .then(|| devices.chain(std::iter::repeat(DEVICE_INVALID)).take(words).collect());
            }
            4 => device(Property::Prefetched),
            5 => location(Property::Preferred).kind,
            6 => location(Property::Preferred).id,
            7 => location(Property::Prefetched).kind,
            8 => location(Property::Prefetched).id,
            _ => return None,
        };
        (words == 1).then(|| vec![word])
    }
}
