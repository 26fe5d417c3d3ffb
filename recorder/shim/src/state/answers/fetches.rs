//! What the host has fetched from managed memory, as far as the budget allows.

use std::collections::BTreeMap;

use rewarp_trace::api_log::ApiLog;
use rewarp_trace::{Data, Event, Span};

use super::{Answers, SMALL_REGION};

const MAX_KEPT_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Fetches {
    /// By an allocation's start: the work whose results there the budget has granted. They come a page at a time.
    granted: BTreeMap<u64, u64>,
    /// Likewise, those that it has refused. If no more work reaches the allocation they are final, and are logged late.
    kept: BTreeMap<u64, Vec<(u64, Vec<u8>, u64)>>,
    kept_bytes: usize,
}

impl Fetches {
    pub fn has_kept(&self) -> bool {
        !self.kept.is_empty()
    }

    pub fn take_kept(&mut self, start: u64) -> Vec<(u64, Vec<u8>, u64)> {
        let kept = self.kept.remove(&start).unwrap_or_default();
        self.kept_bytes -= kept.iter().map(|it| it.1.len()).sum::<usize>();
        kept
    }
}

impl Answers<'_> {
    /// With no `bytes`, a rerun is only told that it lacks them.
    pub fn log_fetched(&mut self, span: Span, bytes: Option<Vec<u8>>, after: u64) {
        let Some((region, _)) = self.memory.region_at(span.start) else { return };
        let is_small = region.len <= SMALL_REGION;
        self.state.with_results.extend(self.state.has_owner(region).then_some(region.start));
        if is_small && self.state.is_shared(region) {
            return;
        }
        let event = |data| Event::ApiLog(ApiLog::Fetched { address: span.start, data, after });
        let was_granted = self.state.fetches.granted.get(&region.start) == Some(&after);
        let was_refused = self.state.fetches.kept.contains_key(&region.start);
        match bytes {
            Some(bytes) if is_small => return self.log.event_with(&bytes, event),
            Some(bytes) if was_granted || !was_refused && self.afford(0) => {
                self.spend(span.len);
                self.state.fetches.granted.insert(region.start, after);
                return self.log.event_with(&bytes, event);
            }
            Some(bytes) if self.state.fetches.kept_bytes < MAX_KEPT_BYTES => {
                self.state.fetches.kept_bytes += bytes.len();
                self.state.fetches.kept.entry(region.start).or_default().push((span.start, bytes, after));
            }
            _ => {}
        }
        self.log.event(event(Data::Withheld { len: span.len, head: Vec::new() }));
    }

    /// Before the allocation at `freed` goes, or else all.
    pub fn log_final_fetches(&mut self, freed: Option<u64>) {
        let all = || Vec::from_iter(self.state.fetches.kept.keys().copied());
        for start in freed.map_or_else(all, |start| vec![start]) {
            self.state.fetches.granted.remove(&start);
            for (address, bytes, after) in self.state.fetches.take_kept(start) {
                self.log.event_with(&bytes, |data| Event::ApiLog(ApiLog::Fetched { address, data, after }));
            }
        }
    }
}
