//! Finds the pairs of work that nothing orders. A loop makes the same pairs again and again, so they are sorted into
//! kinds, and a few of each are kept.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem::discriminant;
use std::rc::Rc;

use rewarp_replayer::addresses_given;
use rewarp_trace::api_log::ApiLog;
use rewarp_trace::happens_before::{HappensBefore, Lane, Stamp};
use rewarp_trace::{Concurrency, Event, Order, Position, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Result;

/// Work is paired with this much of each other stream's, the latest. Repeats of one piece count once.
const MAX_RIVALS: usize = 256;
const MAX_KINDS: usize = 1 << 18;
/// Of each kind, these many are kept, and then ever fewer.
const FIRST_SAMPLES: u64 = 16;

pub struct Work {
    pub at: Position,
    pub event: Event,
    pub stamp: Stamp,
    /// A hash of the kernel, its shape and its parameters, or of a copy's ends.
    pub identity: u64,
    /// The same without the parameters that are no pointers.
    pub family: u64,
    pointers: Vec<u64>,
}

/// In the order of the calls.
pub type Pair = (Rc<Work>, Rc<Work>);

#[derive(Default)]
pub struct Kind {
    /// The first is the latest that really overlapped, if any did.
    pub samples: VecDeque<Pair>,
    pub count: u64,
    /// Of the later work in its last pair, or else the launch after that.
    pub last_launch: u64,
    has_overlapped: bool,
    /// The earlier work of its first pair, and whether another pair has another.
    first: Option<(Position, bool)>,
}

pub struct Unordered {
    /// Those whose pointers lie closest together come first. Most others are harmless, and there can be thousands:
    /// cuDNN clears a buffer on a stream that nothing ever waits for.
    pub kinds: Vec<Kind>,
    pub count: u64,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A free conflicts with all uses of its memory, as a memset would.
fn as_work(event: &Event) -> Option<Event> {
    let &Event::ApiLog(ApiLog::QueuedFree { span, stream }) = event else { return None };
    Some(Event::Fill { to: span.into(), value: 0, element_size: 1, stream })
}

impl Work {
    pub fn new(trace: &Trace, at: Position, event: Event, stamp: Stamp) -> Self {
        let work = as_work(&event);
        let work = work.as_ref().unwrap_or(&event);
        let pointers = addresses_given(trace, work);
        let (shape, parameters) = match *work {
            Event::Launch(ref launch) => {
                (hash((launch.kernel, launch.grid, launch.block)), &launch.parameters[..])
            }
            Event::Copy { to: rect, .. }
            | Event::Write { to: rect, .. }
            | Event::Fill { to: rect, .. }
            | Event::Read { from: rect, .. } => {
                (hash((discriminant(&event), rect.width, rect.height, rect.pitch)), &[][..])
            }
            _ => (0, &[][..]),
        };
        let family = hash((shape, &pointers));
        Work { at, identity: hash((family, parameters)), event, stamp, family, pointers }
    }

    /// The number of bits in the least distance between its pointers and these.
    pub fn remoteness_from(&self, addresses: &[u64]) -> u32 {
        let distances = self.pointers.iter().flat_map(|own| addresses.iter().map(|it| own.abs_diff(*it)));
        u64::BITS - distances.min().unwrap_or(u64::MAX).leading_zeros()
    }

    fn is_launch(&self, number: u64) -> bool {
        matches!(self.event, Event::Launch(_)) && self.at.launch == number
    }
}

impl Kind {
    /// Whether one piece of work is the earlier in all its pairs.
    pub fn has_one_first(&self) -> bool {
        self.first.is_some_and(|(_, has_others)| !has_others)
    }

    fn add(&mut self, first: &Rc<Work>, second: &Rc<Work>, has_overlapped: bool) {
        let (pair, (known, has_others)) =
            (|| (first.clone(), second.clone()), self.first.get_or_insert((first.at, false)));
        *has_others |= *known != first.at;
        (self.count, self.last_launch) = (self.count + 1, second.at.launch);
        if has_overlapped {
            if std::mem::replace(&mut self.has_overlapped, true) && self.count > FIRST_SAMPLES {
                self.samples.pop_front();
            }
            self.samples.push_front(pair());
        } else if self.count <= FIRST_SAMPLES || self.count.is_power_of_two() {
            self.samples.push_back(pair());
        }
    }
}

pub fn find(trace: &Trace, only: Option<u64>) -> Result<Unordered> {
    let mut happens_before = HappensBefore::default();
    trace.live_events(trace.start())?.iter().for_each(|event| drop(happens_before.follow(event)));
    let (mut kinds, mut count) = (FxHashMap::<(u64, u64), Kind>::default(), 0);
    let (mut lanes, mut beside) = (FxHashMap::<Lane, VecDeque<Rc<Work>>>::default(), None);
    for item in trace.lean_events(0) {
        let (at, event) = item?;
        let stamp = happens_before.follow(as_work(&event).as_ref().unwrap_or(&event));
        match event {
            // The function may tell the host that the stream has got there.
            Event::Order(Order::HostFunction(stream)) => happens_before.order(Order::StreamFinished(stream)),
            Event::Concurrency(Concurrency::Mark { stream, is_start: true }) => beside = Some(stream),
            _ => {}
        }
        let Some(stamp) = stamp else { continue };
        let has_overlapped = beside.take() == Some(stamp.lane.0);
        // It cannot be examined, and would take the place of a sample that can.
        if trace.hole_at(at.event).is_some() {
            continue;
        }
        let work = Rc::new(Work::new(trace, at, event, stamp));
        for (lane, awaited) in &work.stamp.rivals {
            let unordered =
                lanes.get(lane).into_iter().flatten().rev().take_while(|it| it.stamp.step > *awaited);
            for rival in
                unordered.filter(|it| only.is_none_or(|only| it.is_launch(only) || work.is_launch(only)))
            {
                let key = (rival.family, work.family);
                count += 1;
                if kinds.len() < MAX_KINDS || kinds.contains_key(&key) {
                    kinds.entry(key).or_default().add(rival, &work, has_overlapped);
                }
            }
        }
        if !lanes.contains_key(&work.stamp.lane) {
            let busy: FxHashSet<_> = happens_before.busy_lanes().collect();
            lanes.retain(|lane, _| busy.contains(lane));
        }
        let (finished, own) =
            (happens_before.finished(work.stamp.lane), lanes.entry(work.stamp.lane).or_default());
        let is_wanted = |it: &Work| only.is_some_and(|only| it.is_launch(only));
        own.retain(|it| it.stamp.step > finished && (it.identity != work.identity || is_wanted(it)));
        if own.len() == MAX_RIVALS {
            own.remove(usize::from(is_wanted(&own[0])));
        }
        own.push_back(work);
    }
    let mut kinds: Vec<_> = kinds.into_values().collect();
    kinds.sort_by_cached_key(|kind| {
        let (first, second) = &kind.samples[0];
        (first.remoteness_from(&second.pointers), second.at, first.at)
    });
    Ok(Unordered { kinds, count })
}
