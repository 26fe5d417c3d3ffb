//! Finds the steps of one history at which breakpoints and watchpoints apply.

use std::rc::Rc;

use super::breakpoint::{Armed, Breakpoint, Breakpoints, StopConditions};
use super::watch::{Change, WatchedAccess};
use crate::Notice;
use crate::error::Result;
use crate::expression::{Environment, Evaluator, Values};
use crate::history::block::Block;
use crate::history::memory::Outside;
use crate::history::schedule::{Moment, Schedule};
use crate::history::timeline::{Point, Timeline};
use crate::motion::{Direction, Stop};
use crate::unknown::Unknown;
use crate::values::source::View;

/// Within a step, a thread meets the breakpoints level by level, and then executes the instruction.
pub(crate) const EXECUTION: usize = usize::MAX;
const STEPS_BETWEEN_POLLS: u32 = 1 << 10;

/// A place in a [`Schedule`]: a step's moment, and a level or [`EXECUTION`].
pub(crate) type Turn = (Moment, usize);

pub(crate) struct Hit {
    pub rank: usize,
    pub step: u32,
    /// Or [`EXECUTION`], for watchpoints.
    pub level: usize,
    pub numbers: Vec<u32>,
    accesses: Vec<WatchedAccess>,
}

/// Where a search of a block begins; what lies there does not count.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub rank: usize,
    pub step: u32,
    pub level: usize,
    /// It is a hit, so all that comes before it in the schedule has been met.
    pub is_hit: bool,
}

/// What movements have to tell beyond their [`Stop`].
#[derive(Default)]
pub(crate) struct Report {
    pub notices: Vec<Notice>,
    pub change: Option<Change>,
}

impl Report {
    pub fn note(&mut self, notice: Notice) {
        if !self.notices.contains(&notice) {
            self.notices.push(notice);
        }
    }

    /// Counts the hit. Unless it is to be ignored, this is where and why the thread stops.
    pub fn settle(
        &mut self,
        hit: Hit,
        timeline: Timeline,
        direction: Direction,
        all: &mut Breakpoints,
    ) -> (Point, Option<Stop>) {
        let number = all.count_hit(&hit.numbers);
        if hit.level != EXECUTION {
            return (Point { step: hit.step, level: hit.level }, number.map(Stop::Breakpoint));
        }
        let access = hit.numbers.into_iter().zip(hit.accesses).find(|&(it, _)| Some(it) == number);
        let stop = access.map(|(number, access)| match access {
            WatchedAccess::Left => Stop::LeftScope(number),
            WatchedAccess::Touched(change) => {
                self.change = Some(change);
                Stop::Watchpoint(number)
            }
        });
        (timeline.innermost(hit.step + direction.pick(1, 0)), stop)
    }
}

pub(crate) struct BreakpointMatcher<'a> {
    breakpoints: &'a mut Breakpoints,
    armed: Rc<[Armed]>,
    watching: Vec<Breakpoint>,
    outside: &'a mut dyn Outside,
    values: &'a Values,
    report: &'a mut Report,
    /// The thread that meets the breakpoints on kernels.
    pub first_thread: Option<usize>,
    steps: u32,
}

fn admits(terms: &StopConditions, timeline: Timeline) -> bool {
    terms.block.is_none_or(|block| block == timeline.block.capture().block)
        && terms.thread.is_none_or(|thread| thread == timeline.thread_index())
}

impl<'a> BreakpointMatcher<'a> {
    pub fn new(
        block: &Block,
        breakpoints: &'a mut Breakpoints,
        (outside, values): (&'a mut dyn Outside, &'a Values),
        report: &'a mut Report,
    ) -> Self {
        let armed = breakpoints.armed(&block.program);
        let watching = breakpoints.enabled().filter(|it| it.is_watchpoint()).cloned().collect();
        BreakpointMatcher {
            breakpoints,
            armed,
            watching,
            outside,
            values,
            report,
            first_thread: None,
            steps: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.armed.is_empty() && self.watching.is_empty()
    }

    /// To be called for each step that is looked at.
    pub fn poll(&mut self) -> Result<()> {
        self.steps = self.steps.wrapping_add(1);
        if self.steps.is_multiple_of(STEPS_BETWEEN_POLLS) { self.outside.check_interrupt() } else { Ok(()) }
    }

    pub fn refresh_watches(&mut self, timeline: Timeline, step: u32) {
        for watch in self.breakpoints.watches.values_mut() {
            watch.refresh(timeline, step, self.outside, self.values);
        }
    }

    /// As in gdb, a condition that cannot be evaluated stops.
    fn stops_on(&mut self, number: u32, holds: Result<Result<bool, Unknown>, String>) -> bool {
        match holds {
            Ok(Ok(holds)) => return holds,
            Ok(Err(Unknown::NotYetSet)) => {}
            Ok(Err(why)) => self.report.note(Notice::ConditionUnknown { number, why }),
            Err(ref cause) => self.report.note(Notice::ConditionFailed { number, cause: cause.clone() }),
        }
        holds.is_err()
    }

    fn applies(&mut self, armed: &Armed, timeline: Timeline, point: Point) -> bool {
        let Armed { breakpoint, condition, .. } = armed;
        let is_start = matches!(breakpoint.target, crate::Target::Kernel(_));
        if !admits(&breakpoint.terms, timeline)
            || is_start && timeline.activation(point.step).depth > 0
            || breakpoint.is_once_a_launch() && self.first_thread != Some(timeline.rank)
        {
            return false;
        }
        let Some(condition) = condition else { return true };
        let holds = condition.as_ref().map_err(String::clone).and_then(|condition| {
            let (program, scopes) = (&timeline.block.program, &timeline.place(point).scopes);
            let mut view = View::new(timeline, (point.step, point.step), self.outside);
            let mut evaluator = Evaluator::new(&mut view, Environment::new(program, scopes, self.values));
            evaluator.holds(condition).map_err(|error| error.to_string())
        });
        self.stops_on(breakpoint.number, holds)
    }

    /// The first at this step among the levels and numbers that are wanted.
    fn breakpoint_at(
        &mut self,
        timeline: Timeline,
        step: u32,
        direction: Direction,
        wanted: impl Fn(usize, u32) -> bool,
    ) -> Option<Hit> {
        let index = timeline.index(step) as usize;
        if self.armed.iter().all(|armed| armed.spots.all[index].is_empty()) {
            return None;
        }
        let mut found = Vec::new();
        for armed in self.armed.clone().iter() {
            for level in
                armed.spots.levels(timeline, step).filter(|&level| wanted(level, armed.breakpoint.number))
            {
                if self.applies(armed, timeline, Point { step, level }) {
                    found.push((level, armed.breakpoint.number));
                }
            }
        }
        found.sort_unstable();
        let &(level, _) = direction.first(found.iter())?;
        let numbers = found.iter().filter(|it| it.0 == level).map(|it| it.1).collect();
        Some(Hit { rank: timeline.rank, step, level, numbers, accesses: Vec::new() })
    }

    fn watch_at(&mut self, timeline: Timeline, step: u32, direction: Direction) -> Option<Hit> {
        if self.watching.is_empty() || step >= timeline.last() {
            return None;
        }
        let mut hit =
            Hit { rank: timeline.rank, step, level: EXECUTION, numbers: Vec::new(), accesses: Vec::new() };
        for index in 0..self.watching.len() {
            let Breakpoint { number, ref terms, .. } = self.watching[index];
            let Some(watch) = self.breakpoints.watches.get_mut(&number).filter(|_| admits(terms, timeline))
            else {
                continue;
            };
            let Some(access) = watch.check_step((timeline, step), direction, (self.outside, self.values))
            else {
                continue;
            };
            let condition = terms.condition.as_ref().filter(|_| matches!(access, WatchedAccess::Touched(_)));
            let holds =
                condition.map(|text| watch.holds(text, (timeline, step), (self.outside, self.values)));
            if holds.is_none_or(|holds| self.stops_on(number, holds.map_err(|error| error.to_string()))) {
                hit.numbers.push(number);
                hit.accesses.push(access);
            }
        }
        Some(hit).filter(|hit| !hit.numbers.is_empty())
    }

    pub fn stop_for_watch(&mut self, timeline: Timeline, step: u32, direction: Direction) -> Option<Stop> {
        let hit = self.watch_at(timeline, step, direction)?;
        self.report.settle(hit, timeline, direction, self.breakpoints).1
    }

    pub fn stop_for_breakpoint(
        &mut self,
        timeline: Timeline,
        step: u32,
        direction: Direction,
        wanted: impl Fn(usize) -> bool,
    ) -> Option<(Point, Stop)> {
        let hit = self.breakpoint_at(timeline, step, direction, |level, _| wanted(level))?;
        let (point, stop) = self.report.settle(hit, timeline, direction, self.breakpoints);
        Some((point, stop?))
    }

    /// The first hit among these steps of one thread, apart from those that are not wanted.
    fn scan(
        &mut self,
        timeline: Timeline,
        steps: std::ops::Range<u32>,
        direction: Direction,
        wanted: impl Fn(u32, usize, u32) -> bool,
    ) -> Result<Option<Hit>> {
        for step in direction.along(steps.start.max(timeline.first())..steps.end.min(timeline.len())) {
            self.poll()?;
            for is_execution in direction.along([false, true].into_iter()) {
                let hit = match is_execution {
                    true if self.watching.is_empty() || !wanted(step, EXECUTION, 0) => None,
                    true => self.watch_at(timeline, step, direction),
                    false => self.breakpoint_at(timeline, step, direction, |level, number| {
                        wanted(step, level, number)
                    }),
                };
                if hit.is_some() {
                    return Ok(hit);
                }
            }
        }
        Ok(None)
    }

    /// From where on other threads count, for a search that begins at `origin`.
    fn bound(
        &mut self,
        own: Timeline,
        origin: Origin,
        direction: Direction,
        schedule: Schedule,
    ) -> Option<Turn> {
        let Origin { step, level, .. } = origin;
        if direction == Direction::Reverse
            || origin.is_hit
            || self.breakpoint_at(own, step, direction, |it, _| it <= level).is_some()
        {
            return Some((schedule.moment(own, step), level));
        }
        // No thread counts as ahead of one that has only just started.
        own.has_started(step).then(|| (schedule.moment_before(own, step), EXECUTION))
    }

    /// The next hit by any thread of the block; with no origin, its first or last. The focus stays with its own
    /// thread where that will come to the same plain breakpoint.
    pub fn next_hit(
        &mut self,
        block: &Block,
        origin: Option<Origin>,
        direction: Direction,
        first_warp: usize,
    ) -> Result<Option<Hit>> {
        if self.is_idle() {
            return Ok(None);
        }
        let mut best = None;
        if let Some(Origin { rank, step, level, .. }) = origin {
            let own = block.thread(rank);
            let steps = direction.pick(step..own.len(), 0..step + 1);
            let now =
                (step + u32::from(level == EXECUTION && direction == Direction::Forward)).min(own.last());
            self.refresh_watches(own, now);
            best =
                self.scan(own, steps, direction, |at, it, _| direction.is_past((at, it), (step, level)))?;
            self.refresh_watches(own, now);
        }
        let is_timed = self.breakpoints.enabled_watches().any(|watch| watch.is_common());
        let is_own_too = |armed: &Armed| {
            let Breakpoint { number, terms, .. } = &armed.breakpoint;
            !terms.is_selective()
                && terms.ignore == 0
                && best.as_ref().is_some_and(|hit: &Hit| hit.numbers.contains(number))
        };
        let wanted =
            self.armed.iter().filter(|armed| !is_own_too(armed)).map(|armed| armed.breakpoint.number);
        let wanted: Vec<_> = wanted.collect();
        let may_hit =
            |thread: &Timeline| !thread.is_empty() && origin.is_none_or(|origin| origin.rank != thread.rank);
        if wanted.is_empty() && self.watching.is_empty() || !block.threads().any(|thread| may_hit(&thread)) {
            return Ok(best);
        }

        let schedule = Schedule { is_timed, first_warp };
        let bound =
            origin.and_then(|origin| self.bound(block.thread(origin.rank), origin, direction, schedule));
        for other in block.threads().filter(may_hit) {
            let limit =
                best.as_ref().map(|hit| (schedule.moment(block.thread(hit.rank), hit.step), hit.level));
            let (low, high) = direction.pick((bound, limit), (limit, bound));
            let before = |(moment, _): Turn| schedule.steps_before(other, moment);
            let steps = low.map_or(0, before)..high.map_or(u32::MAX, |turn| before(turn) + 1);
            let is_between = |step: u32, level: usize| {
                let turn = (schedule.moment(other, step), level);
                low.is_none_or(|low| turn > low) && high.is_none_or(|high| turn < high)
            };
            let is_inside = |step: u32| step > steps.start && step + 1 < steps.end;
            let counts = |step, level, number| {
                (level == EXECUTION || wanted.contains(&number))
                    && (is_inside(step) || is_between(step, level))
            };
            best = self.scan(other, steps.clone(), direction, counts)?.or(best);
        }
        Ok(best)
    }
}
