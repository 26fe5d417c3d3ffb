//! Shapes of grids and of memory.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The size of a grid or block, or an index into one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Dim3 {
    pub x: u32,
    pub y: u32,
    pub z: u32,
}

impl Dim3 {
    pub const fn new(x: u32, y: u32, z: u32) -> Self {
        Self { x, y, z }
    }

    pub fn volume(self) -> u64 {
        (u64::from(self.x) * u64::from(self.y)).saturating_mul(u64::from(self.z))
    }

    pub fn contains(self, index: Dim3) -> bool {
        index.x < self.x && index.y < self.y && index.z < self.z
    }

    /// The rank of `index` in this shape, with x varying fastest, as threads are put in warps.
    pub fn rank_of(self, index: Dim3) -> u64 {
        let row = u64::from(index.z) * u64::from(self.y) + u64::from(index.y);
        row.wrapping_mul(u64::from(self.x)).wrapping_add(u64::from(index.x))
    }

    /// The inverse of [`Dim3::rank_of`].
    pub fn index_of(self, rank: u64) -> Dim3 {
        let (width, height) = (u64::from(self.x.max(1)), u64::from(self.y.max(1)));
        Dim3::new((rank % width) as u32, (rank / width % height) as u32, (rank / width / height) as u32)
    }
}

impl fmt::Display for Dim3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "({},{},{})", self.x, self.y, self.z)
    }
}

/// Consecutive bytes of the GPU's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub start: u64,
    pub len: u64,
}

impl Span {
    pub const fn new(start: u64, len: u64) -> Self {
        Self { start, len }
    }

    pub fn between(start: u64, end: u64) -> Self {
        Self { start, len: end.saturating_sub(start) }
    }

    pub fn end(self) -> u64 {
        self.start.saturating_add(self.len)
    }

    pub fn contains(self, address: u64) -> bool {
        (self.start..self.end()).contains(&address)
    }

    pub fn covers(self, other: Span) -> bool {
        self.start <= other.start && other.end() <= self.end()
    }

    pub fn intersection(self, other: Span) -> Option<Span> {
        Some(Span::between(self.start.max(other.start), self.end().min(other.end()))).filter(|s| s.len > 0)
    }

    /// The smallest span around this one whose ends are multiples of `unit`.
    pub fn rounded_out(self, unit: u64) -> Span {
        Span::between(self.start - self.start % unit, self.end().div_ceil(unit).saturating_mul(unit))
    }

    /// This span, cut at every multiple of `unit`.
    pub fn pieces(self, unit: u64) -> impl Iterator<Item = Span> {
        let whole = self.rounded_out(unit);
        (whole.start / unit..whole.end() / unit)
            .filter_map(move |n| self.intersection(Span::new(n * unit, unit)))
    }
}

/// `height` rows of `width` bytes, `pitch` bytes apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rect {
    pub start: u64,
    pub width: u64,
    pub height: u64,
    pub pitch: u64,
}

impl Rect {
    /// The number of bytes in the rows.
    pub fn size(self) -> u64 {
        self.width.saturating_mul(self.height)
    }

    /// From the first byte to the last, with what lies between the rows.
    pub fn bounds(self) -> Span {
        let before_last = self.pitch.saturating_mul(self.height.saturating_sub(1));
        Span::new(self.start, before_last.saturating_add(self.width.min(self.size())))
    }

    pub fn rows(self) -> impl Iterator<Item = Span> {
        let start = move |row: u64| self.start.saturating_add(row.saturating_mul(self.pitch));
        (0..self.height).map(move |row| Span::new(start(row), self.width))
    }

    /// Where it has the byte with this offset into its rows.
    pub fn address_at(self, offset: u64) -> u64 {
        let row = offset.checked_div(self.width).unwrap_or(0);
        self.start.wrapping_add(row.wrapping_mul(self.pitch)).wrapping_add(offset - row * self.width)
    }

    /// The inverse of [`Rect::address_at`], if a row has that address.
    pub fn offset_of(self, address: u64) -> Option<u64> {
        let within = address.checked_sub(self.start)?;
        let row = within.checked_div(self.pitch).filter(|_| self.height > 1).unwrap_or(0);
        let column = within - row * self.pitch;
        (row < self.height && column < self.width).then(|| row.wrapping_mul(self.width).wrapping_add(column))
    }

    /// The same bytes as one span, if the rows have nothing between them.
    pub fn contiguous(self) -> Option<Span> {
        (self.height <= 1 || self.pitch == self.width).then(|| Span::new(self.start, self.size()))
    }
}

impl From<Span> for Rect {
    fn from(span: Span) -> Self {
        Rect { start: span.start, width: span.len, height: 1, pitch: 0 }
    }
}

/// A set of addresses, kept as spans that neither touch nor overlap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<Span>", into = "Vec<Span>")]
pub struct SpanSet {
    ends: BTreeMap<u64, u64>,
}

impl SpanSet {
    pub fn insert(&mut self, span: Span) {
        if span.len == 0 {
            return;
        }
        let (mut start, mut end) = (span.start, span.end());
        while let Some((&s, &e)) = self.ends.range(..=end).next_back().filter(|&(_, &e)| e >= start) {
            self.ends.remove(&s);
            (start, end) = (start.min(s), end.max(e));
        }
        self.ends.insert(start, end);
    }

    pub fn remove(&mut self, span: Span) {
        for hit in self.overlapping(span).collect::<Vec<_>>() {
            self.ends.remove(&hit.start);
            self.insert(Span::between(hit.start, span.start));
            self.insert(Span::between(span.end(), hit.end()));
        }
    }

    pub fn covers(&self, span: Span) -> bool {
        span.len == 0 || self.overlapping(span).next().is_some_and(|hit| hit.covers(span))
    }

    /// The members that share a byte with `span`, highest first.
    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = Span> {
        let below = self.ends.range(..span.end()).rev().map(|(&start, &end)| Span::between(start, end));
        below.take_while(move |member| member.intersection(span).is_some())
    }

    /// The parts of `span` that are in the set, highest first.
    pub fn within(&self, span: Span) -> impl Iterator<Item = Span> {
        self.overlapping(span).filter_map(move |member| member.intersection(span))
    }

    /// The parts of `span` that are not in the set.
    pub fn missing(&self, span: Span) -> Vec<Span> {
        let mut rest = SpanSet::from_iter([span]);
        self.overlapping(span).for_each(|hit| rest.remove(hit));
        rest.iter().collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = Span> {
        self.ends.iter().map(|(&start, &end)| Span::between(start, end))
    }
}

impl FromIterator<Span> for SpanSet {
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut set = SpanSet::default();
        spans.into_iter().for_each(|span| set.insert(span));
        set
    }
}

impl From<Vec<Span>> for SpanSet {
    fn from(spans: Vec<Span>) -> Self {
        spans.into_iter().collect()
    }
}

impl From<SpanSet> for Vec<Span> {
    fn from(set: SpanSet) -> Self {
        set.iter().collect()
    }
}
