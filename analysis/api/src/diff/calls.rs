//! Reads the launches, copies and memsets of one run, some way ahead of their pairing.

use std::collections::VecDeque;
use std::hash::{BuildHasher, Hash};

use rewarp_image::debug::{full_name, short_name};
use rewarp_trace::api_log::{CallSite, CallSites};
use rewarp_trace::returns::{Return, Returns};
use rewarp_trace::{Data, Event, Events, Origin, Position, Rect, Trace};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::alignment::{Key, LOOKAHEAD};
use super::numbers::may_be_address;
use super::regions::Regions;
use crate::Result;

/// A copy's bytes reach the program within so many calls, or else are not compared.
const MAX_CALLS_TO_ARRIVAL: usize = 256;
const MAX_COUNTS: usize = 1 << 16;

pub struct Call {
    pub at: Position,
    pub event: Event,
    pub pointers: Vec<Pointer>,
    pub site: Option<CallSite>,
    /// As in [`super::Operation`].
    pub nth: Option<(u64, u64)>,
    /// Of a launch: a digest of the memsets since the last one, and of the inputs that came with no copy.
    pub stored: u64,
    /// What the program got of a copy to pinned memory.
    returned: Option<Data>,
}

pub struct Pointer {
    /// Which word of the parameters, or which end of a copy.
    pub place: usize,
    pub address: u64,
    pub region: usize,
}

impl Call {
    pub fn upload(&self) -> Option<(Rect, &Data)> {
        if let Event::Write { to, data, .. } = &self.event { Some((*to, data)) } else { None }
    }

    pub fn download(&self) -> Option<(Rect, &Data)> {
        match &self.event {
            Event::Read { from, data, .. } => Some((*from, data)),
            Event::Copy { from, .. } => Some((*from, self.returned.as_ref()?)),
            _ => None,
        }
    }
}

pub struct Calls<'a> {
    trace: &'a Trace,
    events: Events<'a>,
    /// Calls before this launch are passed over.
    first_launch: u64,
    /// By kernel.
    names: Vec<u64>,
    sites: CallSites,
    returns: Returns,
    counts: FxHashMap<u64, u64>,
    stored: u64,
    pub regions: Regions,
    pub queue: VecDeque<Call>,
    pub keys: VecDeque<Key>,
}

fn hash(value: impl Hash) -> u64 {
    FxBuildHasher.hash_one(value)
}

impl<'a> Calls<'a> {
    pub fn new(trace: &'a Trace, other: &Trace, first_launch: u64) -> Result<Self> {
        // Another build may have changed a kernel's parameters, or instantiated it otherwise.
        let launched = other.catalog().kernels.iter().filter(|it| it.launches > 0);
        let shared = FxHashSet::from_iter(launched.map(|it| full_name(&it.name)));
        let name = |symbol: &str| {
            Some(full_name(symbol)).filter(|it| shared.contains(it)).unwrap_or_else(|| short_name(symbol))
        };
        let (start, mut regions) = (trace.start(), Regions::new(trace));
        if start.event > 0 {
            trace.live_events(start)?.iter().for_each(|event| regions.follow(start.event, event));
        }
        Ok(Calls {
            trace,
            events: trace.lean_events(start.event),
            first_launch,
            names: trace.catalog().kernels.iter().map(|it| hash(name(&it.name))).collect(),
            sites: CallSites::default(),
            returns: Returns::default(),
            counts: FxHashMap::default(),
            stored: 0,
            regions,
            queue: VecDeque::new(),
            keys: VecDeque::new(),
        })
    }

    pub fn read_ahead(&mut self) -> Result<()> {
        while self.queue.len() < LOOKAHEAD
            && let Some((at, event)) = self.events.next().transpose()?
        {
            self.regions.follow(at.event + 1, &event);
            let site = self.sites.follow(&event);
            match &event {
                Event::Write { origin: Origin::Copy(_), .. } => {}
                Event::Write { data, .. } => self.stored = hash((self.stored, data.inline(), data.chunks())),
                Event::Fill { value, .. } => self.stored = hash((self.stored, value)),
                _ => {}
            }
            if !matches!(event, Event::Read { stream: Some(_), .. })
                && let Some(returned) = self.returns.follow(at, &event)
            {
                self.note_arrival(returned);
            }
            let Some((key, addresses)) = self.key_of(&event).filter(|_| at.launch >= self.first_launch)
            else {
                continue;
            };
            let pointer = |(place, address)| {
                Some(Pointer { place, address, region: self.regions.pointed_to(address)? })
            };
            let pointers = addresses.into_iter().filter_map(pointer).collect();
            let nth = site.map(|site| self.count(site, key));
            let stored = if matches!(event, Event::Launch(_)) { std::mem::take(&mut self.stored) } else { 0 };
            self.queue.push_back(Call { at, event, pointers, site, nth, stored, returned: None });
            self.keys.push_back(key);
        }
        Ok(())
    }

    pub fn take(&mut self) -> Option<Call> {
        self.keys.pop_front();
        self.queue.pop_front()
    }

    /// With the words that may be its pointers.
    fn key_of(&self, event: &Event) -> Option<(Key, Vec<(usize, u64)>)> {
        let (kind, rect, source, details) = match *event {
            Event::Launch(ref it) => {
                let words = it
                    .parameters
                    .chunks(8)
                    .filter(|it| !it.first_chunk().is_some_and(|it| may_be_address(u64::from_le_bytes(*it))));
                let details =
                    words.fold(hash((it.grid.volume(), it.block.volume())), |all, word| hash((all, word)));
                let addresses = it.words().enumerate().filter(|it| may_be_address(it.1)).collect();
                return Some((Key { kind: 0, name: self.names[it.kernel.0 as usize], details }, addresses));
            }
            Event::Write { to, origin: Origin::Copy(_), .. } => (1, to, None, 0),
            Event::Read { from, stream: Some(_), .. } => (2, from, None, 0),
            Event::Copy { to, from, .. } => (3, to, Some(from.start), 0),
            Event::Fill { to, value, .. } => (4, to, None, value.into()),
            _ => return None,
        };
        Some((
            Key { kind, name: rect.size(), details },
            [rect.start].into_iter().chain(source).enumerate().collect(),
        ))
    }

    fn note_arrival(&mut self, Return { from: place, data, is_found, .. }: Return) {
        let mut recent = self.queue.iter_mut().rev().take(MAX_CALLS_TO_ARRIVAL);
        let is_its_copy = |call: &&mut Call| matches!(call.event, Event::Copy { to, from, .. } if place == if is_found { to } else { from });
        if let Some(copy) = recent.find(is_its_copy) {
            copy.returned.get_or_insert(data);
        }
    }

    fn count(&mut self, call: CallSite, key: Key) -> (u64, u64) {
        // The interpreter's own frames change as it specialises a line.
        let site = self.trace.catalog().sites.site(call.site);
        let line = hash((key.kind, if site.python.is_empty() { &site.native } else { &site.python }));
        let has_room = self.counts.len() < MAX_COUNTS;
        let mut next = |id, is_kept: bool| match self.counts.get_mut(&id) {
            Some(count) => std::mem::replace(count, *count + 1),
            None => {
                self.counts.extend(is_kept.then_some((id, 1)));
                0
            }
        };
        (next(line, true), next(hash((line, key.name)), has_room))
    }
}
