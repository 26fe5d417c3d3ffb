//! A run of work between two moments with nothing in flight: the order that its marks suggest, and the others that
//! they allow.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};

use rewarp_trace::happens_before::{Lane, Stamp};
use rewarp_trace::{Event, KernelId, Span, Trace};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Choices;

/// Work is tried before other work that lies at most this many places earlier.
const MAX_DISTANCE: usize = 512;
const MAX_PAIRS: usize = 1 << 16;

#[derive(Default)]
pub struct Episode {
    /// In the order of the calls.
    pub(super) work: Vec<Work>,
}

pub(super) struct Work {
    pub event: u64,
    pub stamp: Stamp,
    /// The nearest marks on its stream, before and after it, and their times.
    pub marks: (Option<u64>, Option<u64>),
    pub times: (Option<i64>, Option<i64>),
    /// No other work lies before the second mark.
    pub has_own_end: bool,
    kernel: Option<KernelId>,
    pointers: Vec<u64>,
}

/// The addresses that a launch, a copy or a memset is given. Any parameter that looks like one counts.
pub fn addresses_given(trace: &Trace, event: &Event) -> Vec<u64> {
    match event {
        Event::Launch(launch) => {
            let words = launch.words();
            words
                .filter(|&word| word < u64::MAX && trace.catalog().addresses.covers(Span::new(word, 1)))
                .collect()
        }
        Event::Copy { to, from, .. } => vec![to.start, from.start],
        Event::Write { to: rect, .. } | Event::Fill { to: rect, .. } | Event::Read { from: rect, .. } => {
            vec![rect.start]
        }
        _ => Vec::new(),
    }
}

impl Work {
    pub fn new(number: u64, event: &Event, stamp: Stamp, mark: Option<u64>, pointers: Vec<u64>) -> Self {
        let kernel = if let Event::Launch(launch) = event { Some(launch.kernel) } else { None };
        Work {
            event: number,
            stamp,
            marks: (mark, None),
            times: (None, None),
            has_own_end: false,
            kernel,
            pointers,
        }
    }

    fn must_precede(&self, other: &Work) -> bool {
        self.stamp.is_before(&other.stamp)
            || self.times.1.zip(other.times.0).is_some_and(|(end, start)| end < start)
    }
}

impl Episode {
    pub fn first_event(&self) -> u64 {
        self.work.first().map_or(0, |work| work.event)
    }

    pub fn order(&self, choices: &Choices) -> Vec<u32> {
        let chosen = choices.get(&self.first_event()).filter(|order| order.len() == self.work.len());
        chosen.cloned().unwrap_or_else(|| self.sorted_by(|work| work.times.1.filter(|_| work.has_own_end)))
    }

    pub fn call_order(&self) -> Vec<u32> {
        (0..self.work.len() as u32).collect()
    }

    /// By these times, as far as the program's own order allows. Work that has none stays behind all earlier calls,
    /// unless a later mark shows that it had ended.
    fn sorted_by(&self, time: impl Fn(&Work) -> Option<i64>) -> Vec<u32> {
        // Each lane's steps with their keys, which only grow; and the lanes by their last keys.
        let (mut lanes, mut by_key) = (FxHashMap::<Lane, Vec<(u64, i64)>>::default(), BTreeSet::new());
        let (mut keys, mut latest) = (Vec::with_capacity(self.work.len()), i64::MIN);
        for work in &self.work {
            let Stamp { lane, step, ref rivals } = work.stamp;
            let partly_awaited = rivals.iter().filter_map(|(rival, awaited)| {
                let steps = lanes.get(rival)?;
                Some(steps[..steps.partition_point(|it| it.0 <= *awaited)].last()?.1)
            });
            let rivals: FxHashSet<_> = rivals.iter().map(|&(rival, _)| rival).collect();
            let wholly_awaited =
                by_key.iter().rfind(|(_, other)| !rivals.contains(other)).map(|&(key, _)| key);
            let own = time(work).unwrap_or(latest.min(work.times.1.unwrap_or(i64::MAX)));
            let key = partly_awaited.chain(wholly_awaited).fold(own, i64::max);
            let steps = lanes.entry(lane).or_default();
            steps.last().inspect(|&&(_, last)| _ = by_key.remove(&(last, lane)));
            steps.push((step, key));
            by_key.insert((key, lane));
            latest = latest.max(key);
            keys.push(key);
        }
        let mut order = self.call_order();
        order.sort_by_key(|&index| keys[index as usize]);
        order
    }

    /// The stretches of events that this order changes, each with its first number. An event that is no work comes
    /// before all work that was called after it.
    pub fn windows(&self, order: &[u32]) -> Vec<(u64, Vec<u64>)> {
        let (mut windows, mut window, mut called) = (Vec::new(), Vec::new(), 0);
        for (done, &index) in (1..).zip(order) {
            for passed in called..=index as usize {
                let others_start = passed.checked_sub(1).map(|before| self.work[before].event + 1);
                let is_inside = done <= passed;
                window.extend(
                    others_start.filter(|_| is_inside).map_or(0..0, |it| it..self.work[passed].event),
                );
            }
            called = called.max(index as usize + 1);
            window.push(self.work[index as usize].event);
            if called == done {
                let first = self.work[done - 1].event + 1 - window.len() as u64;
                windows.extend(Some((first, std::mem::take(&mut window))).filter(|(_, it)| it.len() > 1));
            }
        }
        windows
    }

    /// Moves `later`, with what must precede it, in front of `earlier`, if the recording allows that.
    fn overtake(&self, order: &mut [u32], earlier: u32, later: u32) -> Option<()> {
        let end = order.iter().position(|&it| it == later)?;
        let start = order[..end].iter().rposition(|&it| it == earlier)?;
        let (mut moved, mut left) = (vec![later], Vec::new());
        for &index in order[start..end].iter().rev() {
            let work = &self.work[index as usize];
            let is_needed = moved.iter().rev().any(|&it| work.must_precede(&self.work[it as usize]));
            if is_needed { &mut moved } else { &mut left }.push(index);
        }
        (left.last() == Some(&earlier)).then_some(())?;
        let changed = moved.into_iter().rev().chain(left.into_iter().rev());
        order[start..=end].iter_mut().zip(changed).for_each(|(place, index)| *place = index);
        Some(())
    }
}

/// Two pieces of work of an episode that may have overlapped, as an order has them.
#[derive(Clone, Copy)]
struct Pair {
    episode: usize,
    earlier: u32,
    later: u32,
    distance: usize,
    kernels: (Option<KernelId>, Option<KernelId>),
    shares_pointer: bool,
}

/// The latest, if there are too many.
fn overlapping(episodes: &[Episode], choices: &Choices) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for (number, episode) in episodes.iter().enumerate().rev() {
        let order = episode.order(choices);
        for (place, &later) in order.iter().enumerate().rev() {
            for (distance, &earlier) in order[..place].iter().rev().take(MAX_DISTANCE).enumerate() {
                let [first, second] = [earlier, later].map(|index| &episode.work[index as usize]);
                if !first.must_precede(second) {
                    let shares_pointer = first.pointers.iter().any(|it| second.pointers.contains(it));
                    let kernels = (first.kernel, second.kernel);
                    pairs.push(Pair { episode: number, earlier, later, distance, kernels, shares_pointer });
                }
            }
            if pairs.len() >= MAX_PAIRS {
                return pairs;
            }
        }
    }
    pairs
}

/// Other orders than `choices`, the likelier ones first; some may repeat. There are none if no work overlapped.
pub fn alternatives<'a>(episodes: &'a [Episode], choices: &'a Choices) -> impl Iterator<Item = Choices> + 'a {
    let with = move |orders: Vec<(&Episode, Vec<u32>)>| {
        let changed = orders.into_iter().filter(|(episode, order)| *order != episode.order(choices));
        choices.clone().into_iter().chain(changed.map(|(it, order)| (it.first_event(), order))).collect()
    };
    let mut pairs = overlapping(episodes, choices);
    // The latest episode is the nearest to the divergence.
    pairs.sort_by_key(|pair| (Reverse(pair.shares_pointer), pair.distance + episodes.len() - pair.episode));
    // A loop repeats its race, so all pairs of two kernels are first turned round together.
    let mut groups: Vec<Vec<Pair>> = Vec::new();
    for alike in pairs.chunk_by(|a, b| a.shares_pointer == b.shares_pointer) {
        let mut places = HashMap::new();
        for &pair in alike {
            let place = *places.entry(pair.kernels).or_insert(groups.len());
            groups.resize(groups.len().max(place + 1), Vec::new());
            groups[place].push(pair);
        }
        groups.extend(alike.iter().map(|&pair| vec![pair]));
    }
    let turned = groups.into_iter().map(move |pairs| {
        let mut orders = HashMap::new();
        for Pair { episode, earlier, later, .. } in pairs.into_iter().take(MAX_DISTANCE) {
            let order = orders.entry(episode).or_insert_with(|| episodes[episode].order(choices));
            episodes[episode].overtake(order, earlier, later);
        }
        with(orders.into_iter().map(|(episode, order)| (&episodes[episode], order)).collect())
    });
    let by_start = |work: &Work| work.times.0;
    let by_call = |_: &Work| Some(0);
    let rules = [by_start, by_call].into_iter().take(if pairs.is_empty() { 0 } else { 2 });
    rules.map(move |time| with(episodes.iter().map(|it| (it, it.sorted_by(time))).collect())).chain(turned)
}
