//! The order in which the GPU ran the events. It is that of the calls, apart from *windows* in which one stream
//! overtook another.

mod episode;
mod scan;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rewarp_trace::{Data, Event, Events, Position, Trace};

use crate::recording::checkpoint_before;
use crate::{Error, RunPosition};
pub use episode::{Episode, addresses_given, alternatives};
use scan::Scan;

/// Orders that take the place of those that the marks suggest: by an episode's first event, the indices of its work.
pub type Choices = BTreeMap<u64, Vec<u32>>;

/// The order of a part of a trace. It is worked out as far as it is asked for.
#[derive(Default)]
pub struct Plan {
    pub choices: Choices,
    /// From a checkpoint on.
    scan: Option<(u64, Scan)>,
    /// By first rank: the number of the event that has each rank.
    windows: BTreeMap<u64, Vec<u64>>,
}

/// The episodes from the hash point at `from` on that begin before event `end`.
pub fn episodes(trace: &Trace, from: RunPosition, end: u64) -> Result<Vec<Episode>, Error> {
    let (mut scan, mut all) = (Scan::new(trace, from, true)?, Vec::new());
    scan.go_past(trace, end, |episode| all.extend((episode.first_event() < end).then_some(episode)));
    Ok(all)
}

impl Plan {
    pub fn new(choices: Choices) -> Self {
        Plan { choices, ..Plan::default() }
    }

    /// Afterwards the order is known from the checkpoint before `event` up to the event that it gives.
    fn reach(&mut self, trace: &Trace, event: u64) -> Result<u64, Error> {
        let from = checkpoint_before(trace, event);
        let kept = self.scan.take().filter(|(first, scan)| (*first..=scan.settled()).contains(&from.rank));
        self.windows = if kept.is_some() { self.windows.split_off(&from.rank) } else { BTreeMap::new() };
        let scan = kept.map_or_else(|| Scan::new(trace, from, false), |(_, scan)| Ok(scan))?;
        let (_, scan) = self.scan.insert((from.rank, scan));
        scan.delivered = scan.delivered.split_off(&from.rank);
        scan.go_past(trace, event, |episode| {
            self.windows.extend(episode.windows(&episode.order(&self.choices)))
        });
        Ok(scan.settled())
    }

    fn window_at(&self, event: u64) -> Option<(u64, &[u64])> {
        let (&first, numbers) = self.windows.range(..=event).next_back()?;
        (event - first < numbers.len() as u64).then_some((first, numbers))
    }

    /// The events of the window that the place before `event` lies inside.
    pub fn window_around(&mut self, trace: &Trace, event: u64) -> Result<Option<Range<u64>>, Error> {
        self.reach(trace, event)?;
        let window = self.window_at(event).filter(|&(first, _)| first < event);
        Ok(window.map(|(first, numbers)| first..first + numbers.len() as u64))
    }

    /// Where an event ran.
    pub fn place_of(&mut self, trace: &Trace, called: Position) -> Result<RunPosition, Error> {
        self.reach(trace, called.event)?;
        let rank = self.window_at(called.event).and_then(|(first, numbers)| {
            Some(first + numbers.iter().position(|&number| number == called.event)? as u64)
        });
        Ok(RunPosition { rank: rank.unwrap_or(called.event), launch: called.launch })
    }

    /// The number of the event that ran at `rank`.
    pub fn event_at(&mut self, trace: &Trace, rank: u64) -> Result<u64, Error> {
        self.reach(trace, rank)?;
        Ok(self.window_at(rank).map_or(rank, |(first, numbers)| numbers[(rank - first) as usize]))
    }

    /// The bytes of a copy that has been reached, if they are not those of its call.
    pub fn delivered(&self, at: Position) -> Option<&Data> {
        self.scan.as_ref()?.1.delivered.get(&at.event)
    }
}

/// Events in the order in which they ran, each copy with the bytes that it delivered.
pub struct Ran<'a> {
    trace: &'a Trace,
    events: Events<'a>,
    /// The rest of a window.
    ready: VecDeque<(RunPosition, Event)>,
    /// The plan holds up to here.
    settled: u64,
}

impl<'a> Ran<'a> {
    /// From rank `first` on. Nothing else may use the plan until this is dropped.
    pub fn new(trace: &'a Trace, plan: &mut Plan, first: u64) -> Result<Self, Error> {
        let settled = plan.reach(trace, first)?;
        let start = plan.window_at(first).map_or(first, |(start, _)| start);
        let mut ran = Ran { trace, events: trace.lean_events(start), ready: VecDeque::new(), settled };
        for _ in start..first {
            ran.next(plan)?;
        }
        Ok(ran)
    }

    pub fn next(&mut self, plan: &mut Plan) -> Result<Option<(RunPosition, Event)>, Error> {
        if let Some(ready) = self.ready.pop_front() {
            return Ok(Some(ready));
        }
        let Some((at, event)) = self.read(plan)? else { return Ok(None) };
        let Some(numbers) = plan.windows.get(&at.event).cloned() else {
            return Ok(Some((RunPosition::at_rest(at), event)));
        };
        let mut called = vec![Some((at, event))];
        for _ in 1..numbers.len() {
            called.push(self.read(plan)?);
        }
        let mut reached = at.launch;
        for (rank, number) in (at.event..).zip(numbers) {
            let Some((own, event)) = called[(number - at.event) as usize].take() else { continue };
            let is_launch = matches!(event, Event::Launch(_));
            // That event belongs to the launch that was called next, wherever it runs.
            let launch = if is_launch || matches!(event, Event::Current(_)) { own.launch } else { reached };
            reached = reached.max(launch + u64::from(is_launch));
            self.ready.push_back((RunPosition { rank, launch }, event));
        }
        Ok(self.ready.pop_front())
    }

    fn read(&mut self, plan: &mut Plan) -> Result<Option<(Position, Event)>, Error> {
        let Some((at, mut event)) = self.events.next().transpose()? else { return Ok(None) };
        if at.event >= self.settled {
            self.settled = plan.reach(self.trace, at.event)?;
        }
        if let Event::Write { data, .. } = &mut event
            && let Some(delivered) = plan.delivered(at)
        {
            data.clone_from(delivered);
        }
        Ok(Some((at, event)))
    }
}
