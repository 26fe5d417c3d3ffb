//! Watchpoints between launches: on copies, memsets and the host's stores.
//!
//! No thread makes those, so the debugger stops at the start of the next launch, or at the end of the last, and
//! remembers which event it is there for.

use std::ops::Range;

use rewarp_replayer::{RunPosition, Touch, Watched};
use rewarp_trace::{Event, Rect};

use crate::error::Result;
use crate::motion::{Direction, Stop};
use crate::movement::focus::{Focus, Landing, Position};
use crate::values::format::render;
use crate::{Change, Debugger, Format, Notice};

/// What a search across launches comes to first.
pub(crate) enum Nearest {
    Launch(u64),
    Event(EventHit),
}

pub(crate) struct EventHit {
    touch: Box<Touch>,
    number: u32,
    /// Which of the touch's spans.
    index: usize,
}

#[derive(Default)]
pub(crate) struct Events {
    /// A search has found it, and the debugger has not gone there yet.
    pub found: Option<EventHit>,
    /// The event that was last stopped at, which counts for as long as the debugger stays where that put it.
    stop: Option<(RunPosition, Position)>,
}

fn after(place: RunPosition) -> RunPosition {
    RunPosition { rank: place.rank + 1, ..place }
}

impl Debugger {
    fn event_here(&self) -> Option<RunPosition> {
        let (place, position) = self.events.stop.as_ref()?;
        (*position == self.position()).then_some(*place)
    }

    /// These launches and the events on both sides of them, up to the event that the debugger is at.
    pub(crate) fn events_around(
        &self,
        launches: Range<u64>,
        direction: Direction,
    ) -> Result<Range<RunPosition>> {
        let session = &self.recording.session;
        let stretch = session.trace().stretch_of(self.capture().launch);
        let all = RunPosition::at_rest(stretch.start)..RunPosition::at_rest(stretch.end);
        let start = if launches.start > all.start.launch {
            session.position(launches.start - 1, true)?
        } else {
            all.start
        };
        let end =
            if launches.end < all.end.launch { session.position(launches.end, false)? } else { all.end };
        Ok(match (self.event_here(), direction) {
            (Some(here), Direction::Forward) => start.max(after(here))..end,
            (Some(here), Direction::Reverse) => start..end.min(here),
            (None, _) => start..end,
        })
    }

    /// From an event's stop, other events may come before the launch that the debugger shows.
    pub(crate) fn event_on_the_way(&mut self, direction: Direction) -> Result<Option<EventHit>> {
        let is_before = |here: RunPosition| here.launch <= self.capture().launch;
        let Some(here) = self.event_here().filter(|&it| is_before(it) == (direction == Direction::Forward))
        else {
            return Ok(None);
        };
        let events = self.events_around(here.launch..here.launch, direction)?;
        let Some(Nearest::Event(hit)) = self.nearest_touch(events, direction)? else { return Ok(None) };
        Ok(Some(hit))
    }

    pub(crate) fn nearest_touch(
        &mut self,
        mut events: Range<RunPosition>,
        direction: Direction,
    ) -> Result<Option<Nearest>> {
        let watches =
            self.breakpoints.enabled().filter_map(|it| Some((it, self.breakpoints.watches.get(&it.number)?)));
        let spans = watches
            .flat_map(|(it, watch)| watch.global().map(|span| ((it.number, it.terms.is_selective()), span)));
        let (owners, watched): (Vec<_>, Vec<Watched>) = spans.unzip();
        while !events.is_empty() && !watched.is_empty() {
            let touches =
                self.recording.session.touches(events, &watched, direction == Direction::Reverse)?;
            touches.caveats.into_iter().for_each(|caveat| self.report.note(Notice::OnTheWay(caveat)));
            for touch in touches.found {
                let (written, read) = match touch.event {
                    Event::Launch(_) => return Ok(Some(Nearest::Launch(touch.at.launch))),
                    Event::Map { .. } | Event::Unmap { .. } | Event::Allocate { .. } => {
                        self.report.note(Notice::OnTheWay(format!("watched memory is part of {touch}")));
                        continue;
                    }
                    Event::Write { to, .. } | Event::Fill { to, .. } => (Some(to), None),
                    Event::Copy { to, from, .. } => (Some(to), Some(from)),
                    Event::Read { from, .. } => (None, Some(from)),
                    _ => (None, None),
                };
                let counts = |&index: &usize| {
                    let Watched { span, reads, writes } = watched[index];
                    let meets =
                        |rect: Option<Rect>| rect.is_some_and(|it| it.bounds().intersection(span).is_some());
                    let has_changed = touch.before[index] != touch.after[index];
                    // A condition, a block and a thread are about threads.
                    !owners[index].1
                        && (writes && (has_changed || reads && meets(written)) || reads && meets(read))
                };
                if let Some(index) = (0..watched.len()).rfind(counts) {
                    let hit = EventHit { touch: Box::new(touch), number: owners[index].0, index };
                    return Ok(Some(Nearest::Event(hit)));
                }
            }
            events = touches.rest;
        }
        Ok(None)
    }

    /// Goes there. `None` if the hit is to be ignored.
    pub(crate) fn stop_at_event(&mut self, hit: EventHit) -> Result<Option<Stop>> {
        let EventHit { touch, number, index } = hit;
        let last = self.recording.reach(self.capture().launch)?.end.saturating_sub(1);
        let edge =
            Landing::Edge(if touch.at.launch > last { Direction::Forward } else { Direction::Reverse });
        let focus = Focus::open(&mut self.recording, touch.at.launch.min(last), Default::default(), edge)?;
        self.jump(focus);
        self.events.stop = Some((touch.at, self.position()));

        let shape = self.breakpoints.watches.get(&number).map(|watch| watch.shape());
        let shown = |bytes: &Option<Vec<u8>>| match (bytes, shape) {
            (Some(bytes), Some((info, ty))) if ty.size() == bytes.len() as u64 => {
                let bytes: Vec<_> = bytes.iter().copied().map(Ok).collect();
                render(info, ty, (&bytes, &[]), Format::Natural, None)
            }
            (Some(bytes), _) => format!("<bytes {:02x?} that it depends on>", &bytes[..bytes.len().min(16)]),
            (None, _) => "<not mapped>".into(),
        };
        let change = Change { old: shown(&touch.before[index]), new: shown(&touch.after[index]) };
        let stop = self.breakpoints.count_hit(&[number]).map(Stop::Watchpoint);
        if stop.is_some() {
            self.report.change = Some(change);
            self.report.note(Notice::Between(touch.to_string()));
        }
        Ok(stop)
    }
}
