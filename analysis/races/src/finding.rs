//! What is found, and what was not looked at.

use std::collections::{BTreeMap, BTreeSet};

use rewarp_origin::Spot;
use rewarp_trace::Span;
use rewarp_trace::history::{AccessKind, Space};
use serde::Serialize;

const MAX_RACES: usize = 1000;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// One for each pair of places in the code.
    pub races: Vec<Race>,
    /// The launches that were examined for races inside them.
    pub examined: BTreeSet<u64>,
    /// What was left out of that, in words, each with the launches of which it is true.
    pub limits: BTreeMap<String, BTreeSet<u64>>,
    /// Whatever else was not examined, in sentences.
    pub unexamined: Vec<String>,
}

/// Two accesses to the same bytes, at least one of which changes them, with no ordering between them.
#[derive(Clone, Debug, Serialize)]
pub struct Race {
    pub between: Between,
    pub space: Space,
    pub span: Span,
    /// In the order of the run that was examined.
    pub first: Side,
    pub second: Side,
    /// What is missing, in a sentence.
    pub note: Option<String>,
}

/// Narrowest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub enum Between {
    Lanes,
    Warps,
    /// An asynchronous copy that a thread began, and an access that did not wait for it.
    Copy,
    Blocks,
    Streams,
    /// A free in one stream's turn, and work of another that uses the memory.
    Free,
    /// The host changed a pinned buffer under a copy, or did not wait for a copy's result.
    Host,
    /// The host used managed memory that a launch uses, and had not waited for it.
    Managed,
}

#[derive(Clone, Debug, Serialize)]
pub struct Side {
    pub kind: AccessKind,
    /// A thread's `step` is 0 unless its history was needed to find its line.
    pub spot: Spot,
}

impl Side {
    pub(crate) fn is_at(&self, other: &Side) -> bool {
        self.kind == other.kind
            && match (&self.spot, &other.spot) {
                (Spot::Thread(a), Spot::Thread(b)) if a.line.is_some() => a.line == b.line,
                (Spot::Thread(a), Spot::Thread(b)) => (a.offset, &a.function) == (b.offset, &b.function),
                (Spot::Event { call: Some(a), .. }, Spot::Event { call: Some(b), .. }) => a.site == b.site,
                (Spot::Event { description: a, .. }, Spot::Event { description: b, .. }) => a == b,
                _ => false,
            }
    }
}

impl Race {
    fn repeats(&self, other: &Race) -> bool {
        let is_alike = |first: &Side, second: &Side| self.first.is_at(first) && self.second.is_at(second);
        (self.between < Between::Streams) == (other.between < Between::Streams)
            && (is_alike(&other.first, &other.second) || is_alike(&other.second, &other.first))
    }
}

impl Report {
    /// Of races at one pair of places, the first of the widest kind stays.
    pub fn add(&mut self, race: Race) {
        match self.races.iter().position(|known| known.repeats(&race)) {
            Some(known) if self.races[known].between < race.between => self.races[known] = race,
            Some(_) => {}
            None if self.races.len() < MAX_RACES => self.races.push(race),
            None => {
                let full = format!("Only the first {MAX_RACES} races are listed.");
                self.unexamined.extend((!self.unexamined.contains(&full)).then_some(full));
            }
        }
    }

    pub fn limit(&mut self, launch: u64, what: impl Into<String>) {
        self.limits.entry(what.into()).or_default().insert(launch);
    }
}
