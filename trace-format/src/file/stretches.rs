//! The parts of a trace that can be replayed. Between them lie *holes*, whose events are all there but whose inputs were
//! withheld, or dropped to stay under the size cap.

use std::ops::Range;

use crate::{Position, Trace};

/// It ends at a checkpoint or with the trace, and has no hash points.
pub type Hole = Range<Position>;

/// Those of a file, in order and within `all`. Any that contradicts the ones before it is joined to them.
pub(crate) fn tidied(mut holes: Vec<Hole>, all: Range<Position>) -> Vec<Hole> {
    let clamp = |at: Position, least: Position| Position {
        event: at.event.min(all.end.event).max(least.event),
        launch: at.launch.min(all.end.launch).max(least.launch),
    };
    holes.sort_by_key(|hole| hole.start);
    let mut tidy: Vec<Hole> = Vec::new();
    for hole in holes {
        let start = clamp(hole.start, tidy.last().map_or(all.start, |last| last.end));
        let end = clamp(hole.end, start);
        match tidy.last_mut().filter(|last| last.end.event == start.event) {
            Some(last) => last.end = end,
            None => tidy.extend((start.event < end.event).then_some(start..end)),
        }
    }
    tidy
}

pub(crate) fn hole_at(holes: &[Hole], event: u64) -> Option<&Hole> {
    holes.get(holes.partition_point(|hole| hole.end.event <= event)).filter(|hole| hole.start.event <= event)
}

impl Trace {
    /// In order.
    pub fn holes(&self) -> &[Hole] {
        &self.index().holes
    }

    pub fn hole_at(&self, event: u64) -> Option<&Hole> {
        hole_at(self.holes(), event)
    }

    /// In order.
    pub fn stretches(&self) -> impl DoubleEndedIterator<Item = Range<Position>> {
        let holes = self.holes();
        let first = usize::from(holes.first().is_some_and(|hole| hole.start == self.start()));
        let ends_in_hole = holes.last().is_some_and(|hole| hole.end == self.catalog().end);
        (first..holes.len() + usize::from(!ends_in_hole)).map(|index| {
            let start = index.checked_sub(1).map_or(self.start(), |before| holes[before].end);
            start..holes.get(index).map_or(self.catalog().end, |hole| hole.start)
        })
    }

    /// The one that has this launch, or else the next, or else the last.
    pub fn stretch_of(&self, launch: u64) -> Range<Position> {
        self.stretches().find(|it| launch < it.end.launch).unwrap_or_else(|| self.last_stretch())
    }

    /// The last that has launches, if any has.
    pub fn last_stretch(&self) -> Range<Position> {
        let (with_launches, end) =
            (self.stretches().rfind(|it| it.start.launch < it.end.launch), self.catalog().end);
        with_launches.or_else(|| self.stretches().next_back()).unwrap_or(end..end)
    }
}
