//! Values that went through the hosts, as MPI's messages do. The sender is the rank that copied the same bytes from its GPU.

use std::cmp::Reverse;
use std::collections::{HashSet, VecDeque};

use rewarp_trace::api_log::ApiLog;
use rewarp_trace::returns::{Return, Returns};
use rewarp_trace::{Event, Position, Span, Trace, page};

use super::arrival::{Arrival, bytes_of};
use super::{Follower, Source, Way, is_special};
use crate::Result;
use crate::diff::page_of;

/// So many bytes on each side of the value are compared.
const CONTEXT: usize = 256;
/// A match with so many different words is no chance, and ends the search. One with fewer than the least is worth
/// nothing, unless the value is a NaN or an infinity.
const TELLING_WORDS: usize = 8;
const LEAST_WORDS: usize = 3;
/// Ranks end together, so a sender is searched this many times as far from its end as the input is from the receiver's.
const DISTANCE_FACTOR: u64 = 8;
const LEAST_EVENTS: u64 = 1 << 16;
/// In each rank.
const MAX_COPIES: usize = 1 << 14;
const MAX_PAGES: u64 = 1 << 13;

struct Match {
    rank: usize,
    copy: Return,
    offset: u64,
    equal_bytes: usize,
    words: usize,
}

/// The last copies to the host before `end`, and the pages that the host took from managed memory.
fn copies(trace: &Trace, distance: u64, end: Position) -> Result<VecDeque<Return>> {
    let (mut copies, mut returns) = (VecDeque::new(), Returns::default());
    let first =
        trace.catalog().end.event.saturating_sub(distance.saturating_mul(DISTANCE_FACTOR).max(LEAST_EVENTS));
    for item in trace.lean_events(first) {
        let (at, event) = item?;
        if at >= end {
            break;
        }
        copies.extend(returns.follow(at, &event).or(match event {
            Event::ApiLog(ApiLog::Left { address, data, .. } | ApiLog::Fetched { address, data, .. }) => {
                Some(Return {
                    at,
                    from: Span::new(address, data.size()).into(),
                    data,
                    call: None,
                    is_found: true,
                })
            }
            _ => None,
        }));
        if copies.len() > MAX_COPIES {
            copies.pop_front();
        }
    }
    Ok(copies)
}

/// The offset at which `sent` has the value with the most equal bytes around it, and those bytes.
fn best_place<'a>(arrival: &'a Arrival, sent: &[u8]) -> Option<(usize, &'a [u8])> {
    let (value, (before, after)) = (bytes_of(arrival.value), arrival.bytes.split_at(arrival.offset));
    let around = |offset: usize| {
        let left = sent[..offset]
            .iter()
            .rev()
            .zip(before.iter().rev())
            .take(CONTEXT)
            .take_while(|(a, b)| a == b)
            .count();
        let right = sent[offset..].iter().zip(after).take(CONTEXT).take_while(|(a, b)| a == b).count();
        let [left, right] = [left, right].map(|it| it - it % value.len());
        (offset, &arrival.bytes[arrival.offset - left..arrival.offset + right])
    };
    let places =
        sent.chunks_exact(value.len()).enumerate().filter(|it| it.1 == value).map(|it| it.0 * value.len());
    // In a run of NaNs, more places tell no more.
    let places = places
        .take(CONTEXT)
        .chain(Some(arrival.offset).filter(|&it| sent.get(it..).is_some_and(|it| it.starts_with(&value))));
    places.map(around).max_by_key(|&(offset, equal)| (equal.len(), offset == arrival.offset))
}

impl Match {
    /// Among equals, a NaN is taken from whoever had it first, and another value from the copy nearest to its arrival.
    fn merit(&self, arrival: &Arrival) -> impl Ord + use<> {
        let launch = self.copy.at.launch;
        let lateness = if is_special(arrival.value) { launch } else { launch.abs_diff(arrival.at.launch) };
        (self.equal_bytes, Reverse(lateness), !self.copy.is_found)
    }
}

fn best_match(
    rank: usize,
    trace: &Trace,
    copies: VecDeque<Return>,
    arrival: &Arrival,
) -> Result<Option<Match>> {
    let (mut best, mut room, mut copies) = (None::<Match>, MAX_PAGES, Vec::from(copies));
    copies.sort_by_key(|it| it.at.launch.abs_diff(arrival.at.launch));
    for copy in copies {
        let (pages, mut found) = (copy.data.size().div_ceil(page::SIZE).min(room), None::<(u64, &[u8])>);
        room -= pages;
        for index in 0..pages {
            let place = best_place(arrival, &page_of(trace, &copy.data, index)?);
            let place = place.map(|(offset, equal)| (index * page::SIZE + offset as u64, equal));
            found = place.filter(|new| found.is_none_or(|old| new.1.len() > old.1.len())).or(found);
        }
        let Some((offset, equal)) = found else { continue };
        let words = HashSet::<_>::from_iter(equal.chunks(arrival.value.size.into())).len();
        let new = Match { rank, copy, offset, equal_bytes: equal.len(), words };
        if (words >= LEAST_WORDS || is_special(arrival.value))
            && best.as_ref().is_none_or(|old| new.merit(arrival) > old.merit(arrival))
        {
            best = Some(new);
        }
    }
    Ok(best)
}

impl Follower<'_> {
    /// It may be the receiver itself, at an earlier time.
    pub(super) fn sender(
        &mut self,
        receiver: usize,
        own: &Trace,
        arrival: &Arrival,
    ) -> Result<Option<Source>> {
        let distance = own.catalog().end.event - arrival.at.event;
        let mut matches =
            Vec::from_iter(best_match(receiver, own, copies(own, distance, arrival.at)?, arrival)?);
        for rank in self.neighbours(receiver) {
            let whole = arrival.bytes.len().min(CONTEXT);
            if matches.last().is_some_and(|it| it.words >= TELLING_WORDS && it.equal_bytes >= whole) {
                break;
            }
            let Some(trace) = self.trace(rank) else { continue };
            matches.extend(best_match(
                rank,
                &trace,
                copies(&trace, distance, trace.catalog().end)?,
                arrival,
            )?);
        }
        matches.sort_by_key(|it| Reverse(it.merit(arrival)));
        let Some((Match { rank, copy, offset, equal_bytes, .. }, others)) = matches.split_first() else {
            return Ok(None);
        };
        let rivals = others
            .iter()
            .filter(|it| it.equal_bytes == *equal_bytes)
            .map(|it| self.ranks[it.rank].number)
            .collect();
        let way = Way::Message {
            before_launch: copy.at.launch,
            call: copy.call,
            equal_bytes: *equal_bytes as u64,
            rivals,
        };
        let session = self.session(*rank)?;
        let place = Some((session.place_of(copy.at)?, copy.from.address_at(*offset), arrival.value));
        Ok(Some(Source { session, rank: *rank, way, place }))
    }
}
