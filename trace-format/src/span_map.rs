//! Spans of memory with a value for each, found by any address in them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Span;

/// The spans must not overlap. Unlike those of a [`crate::SpanSet`], neighbours stay apart.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpanMap<T> {
    by_start: BTreeMap<u64, (Span, T)>,
}

impl<T> Default for SpanMap<T> {
    fn default() -> Self {
        SpanMap::new()
    }
}

impl<T> SpanMap<T> {
    pub const fn new() -> Self {
        SpanMap { by_start: BTreeMap::new() }
    }

    /// Gives what had the same start.
    pub fn insert(&mut self, span: Span, value: T) -> Option<(Span, T)> {
        self.by_start.insert(span.start, (span, value))
    }

    /// The value of the span with this start, which is added if there is none.
    pub fn get_or_default(&mut self, span: Span) -> &mut T
    where
        T: Default,
    {
        &mut self.by_start.entry(span.start).or_insert_with(|| (span, T::default())).1
    }

    pub fn remove(&mut self, start: u64) -> Option<(Span, T)> {
        self.by_start.remove(&start)
    }

    pub fn remove_starting_in(&mut self, span: Span) -> Vec<(Span, T)> {
        self.by_start.extract_if(span.start..span.end(), |_, _| true).map(|(_, entry)| entry).collect()
    }

    pub fn starts_in(&self, span: Span) -> impl Iterator<Item = u64> {
        self.by_start.range(span.start..span.end()).map(|(&start, _)| start)
    }

    pub fn has_start(&self, start: u64) -> bool {
        self.by_start.contains_key(&start)
    }

    #[inline]
    pub fn at(&self, address: u64) -> Option<&(Span, T)> {
        let (_, entry) = self.by_start.range(..=address).next_back()?;
        entry.0.contains(address).then_some(entry)
    }

    pub fn at_mut(&mut self, address: u64) -> Option<(Span, &mut T)> {
        let (_, (span, value)) = self.by_start.range_mut(..=address).next_back()?;
        span.contains(address).then_some((*span, value))
    }

    #[inline]
    pub fn span_at(&self, address: u64) -> Option<Span> {
        self.at(address).map(|entry| entry.0)
    }

    /// Those that share a byte with `span`, highest first.
    pub fn overlapping(&self, span: Span) -> impl Iterator<Item = Span> {
        let below = self.by_start.range(..span.end()).rev().map(|(_, entry)| entry.0);
        below.take_while(move |it| it.intersection(span).is_some())
    }

    /// In order of address.
    pub fn iter(&self) -> impl Iterator<Item = &(Span, T)> {
        self.by_start.values()
    }

    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.iter().map(|entry| entry.0)
    }
}

impl<T> FromIterator<(Span, T)> for SpanMap<T> {
    fn from_iter<I: IntoIterator<Item = (Span, T)>>(entries: I) -> Self {
        SpanMap { by_start: entries.into_iter().map(|entry| (entry.0.start, entry)).collect() }
    }
}
