//! `continue`: the next hit in this block, or else in another block of the launch, or else in another launch.
//!
//! The blocks of a launch, and the warps of a block, ran at the same time. So in the launch where the user begins,
//! they are gone through in a ring that starts at the focus, and none is left out for having a lower number.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use rewarp_history::WARP_SIZE;
use rewarp_replayer::Part;
use rewarp_trace::history::End;
use rewarp_trace::{KernelId, Launch};

use super::focus::{Focus, Landing};
use crate::Debugger;
use crate::breakpoints::between_launches::Nearest;
use crate::breakpoints::matcher::{EXECUTION, Hit, Origin};
use crate::breakpoints::prefilter::GridPrefilter;
use crate::error::Result;
use crate::history::block::Block;
use crate::history::timeline::Timeline;
use crate::motion::{Direction, Stop};

/// Where the user began to continue from, and which way.
#[derive(Clone, Copy)]
pub(crate) struct Anchor {
    launch: u64,
    block: u64,
    thread: u64,
    direction: Direction,
}

impl Anchor {
    /// The ring begins at `own` forwards, and ends there in reverse.
    fn first(self, own: u64) -> u64 {
        own + u64::from(self.direction == Direction::Reverse)
    }
}

type Found = Option<(Rc<Block>, Hit)>;

/// Those of `ranks` that lie past `current`, in the order of a ring of `count` that begins at `first`.
fn ring(
    mut ranks: Vec<u64>,
    (first, count): (u64, u64),
    current: Option<u64>,
    direction: Direction,
) -> Vec<u64> {
    let place = |rank: u64| (rank + count - first % count) % count;
    ranks.retain(|&rank| {
        rank < count && current.is_none_or(|current| direction.is_past(place(rank), place(current)))
    });
    ranks.sort_by_key(|&rank| place(rank));
    ranks.dedup();
    direction.along(ranks.into_iter()).collect()
}

fn is_partial(block: &Block) -> bool {
    block.threads().any(|thread| thread.is_empty() && thread.thread.end == End::LogFull)
}

impl Debugger {
    /// Goes to the first hit in the whole recording, or else to its end.
    pub fn restart(&mut self) -> Result<Stop> {
        (self.anchor, self.report.change, self.returned) = (None, None, None);
        self.events = Default::default();
        let launches = self.reach_of_search()?;
        let stop = match self.search_launches(launches, Direction::Forward)? {
            Some((block, hit)) => self.stop_at(block, hit, Direction::Forward)?,
            None => match self.events.found.take() {
                Some(hit) => self.stop_at_event(hit)?,
                None => return self.go_to_edge(Direction::Forward).map(|()| Stop::End),
            },
        };
        self.anchor = Some(Anchor { launch: u64::MAX, block: 0, thread: 0, direction: Direction::Forward });
        stop.map_or_else(|| self.continue_to_hit(Direction::Forward), Ok)
    }

    pub(crate) fn continue_to_hit(&mut self, direction: Direction) -> Result<Stop> {
        while self.breakpoints.enabled().next().is_some() {
            self.recording.check_interrupt()?;
            self.events.found = self.event_on_the_way(direction)?;
            let found = if self.events.found.is_none() { self.search(direction)? } else { None };
            let stop = match (found, self.events.found.take()) {
                (Some((block, hit)), _) => self.stop_at(block, hit, direction)?,
                (_, Some(hit)) => self.stop_at_event(hit)?,
                _ => break,
            };
            if let Some(stop) = stop {
                return Ok(stop);
            }
        }
        let (launch, thread) = (self.capture().launch, (self.capture().block, self.thread()));
        if self.focus.block.goes_on(self.focus.rank, direction) {
            let focus = Focus::open(&mut self.recording, launch, thread, Landing::Edge(direction));
            self.focus = self.unless_out_of_reach(focus)?.unwrap_or_else(|| self.focus.clone());
        }
        (self.focus.top, self.focus.selected, self.last_hit) =
            (self.focus.timeline().edge(direction), 0, None);
        if direction == Direction::Forward {
            self.focus.land(self.focus.rank, u32::MAX);
        }
        Ok(direction.running_out())
    }

    /// Goes there. `None` if the hit is to be ignored.
    fn stop_at(&mut self, block: Rc<Block>, hit: Hit, direction: Direction) -> Result<Option<Stop>> {
        let origin = Origin { rank: hit.rank, step: hit.step, level: hit.level, is_hit: true };
        let first = block.thread(hit.rank).first_line();
        let focus = Focus::at(&mut self.recording, block, hit.rank, first, Some(&self.focus))?;
        let (top, stop) = self.report.settle(hit, focus.timeline(), direction, &mut self.breakpoints);
        (self.focus, self.last_hit, self.chosen) = (Focus { top, ..focus }, Some((origin, direction)), None);
        if origin.level == EXECUTION {
            self.focus.land(origin.rank, top.step);
        }
        Ok(stop)
    }

    fn search(&mut self, direction: Direction) -> Result<Found> {
        let Focus { block, rank, top, .. } = self.focus.clone();
        // Nothing of a launch lies before a thread that has only just started.
        let ring = if block.thread(rank).has_started(top.step) { direction } else { Direction::Forward };
        let (launch, thread) = (block.capture().launch, rank as u64);
        self.anchor.get_or_insert(Anchor { launch, block: block.rank(), thread, direction: ring });
        // An instruction that a watchpoint stopped for is met again on the way back.
        let origin = match self.last_hit {
            Some((origin, met)) if origin.level != EXECUTION || met == direction => origin,
            _ => Origin { rank, step: top.step, level: top.level, is_hit: false },
        };
        if let Some(found) =
            self.search_history(block.clone(), (rank, Some(origin)), Some(rank), direction)?
        {
            return Ok(Some(found));
        }
        let found = self.search_beyond(&block, rank, direction);
        Ok(self.unless_out_of_reach(found)?.flatten())
    }

    fn search_beyond(&mut self, block: &Block, rank: usize, direction: Direction) -> Result<Found> {
        let (number, own) = (block.capture().launch, block.rank());
        if is_partial(block)
            && let Some(found) =
                self.search_threads((number, block.launch()), own, Some((block, rank)), direction)?
        {
            return Ok(Some(found));
        }
        if let Some(found) = self.search_launch((number, block.launch()), Some(own), direction)? {
            return Ok(Some(found));
        }
        let reach = self.reach_of_search()?;
        if self.focus.is_stuck(direction) {
            return Ok(None);
        }
        self.search_launches(direction.pick(number + 1..reach.end, reach.start..number), direction)
    }

    fn reach_of_search(&mut self) -> Result<Range<u64>> {
        self.note_holes();
        self.recording.reach(self.capture().launch)
    }

    pub(crate) fn note_holes(&mut self) {
        let holes = rewarp_replayer::describe_holes(self.trace());
        holes.into_iter().for_each(|holes| self.report.note(crate::Notice::OnTheWay(holes)));
    }

    fn anchor_in(&self, launch: u64, block: Option<u64>) -> Option<Anchor> {
        self.anchor
            .filter(|anchor| anchor.launch == launch && block.is_none_or(|block| block == anchor.block))
    }

    /// Through a history, and on through the windows of its thread of this rank.
    fn search_history(
        &mut self,
        mut block: Rc<Block>,
        (rank, mut origin): (usize, Option<Origin>),
        first_thread: Option<usize>,
        direction: Direction,
    ) -> Result<Found> {
        let anchor = self.anchor_in(block.capture().launch, Some(block.rank()));
        let first_warp = anchor.map_or(0, |anchor| anchor.first(anchor.thread / WARP_SIZE as u64)) as usize;
        loop {
            let (is_idle, hit) = self.with_matcher(&block, first_thread, |matcher| {
                (matcher.is_idle(), matcher.next_hit(&block, origin, direction, first_warp))
            });
            if let Some(hit) = hit? {
                return Ok(Some((block, hit)));
            }
            let may_go_on = !is_idle && !block.thread(rank).is_empty();
            let next = if may_go_on { self.next_window(&block, rank, direction)? } else { None };
            let Some((next, step)) = next else { return Ok(None) };
            let level = direction.pick(EXECUTION - 1, 0);
            (block, origin) = (next, Some(Origin { rank, step, level, is_hit: true }));
        }
    }

    /// The threads of a block that may have a hit, as few histories as cover them. `left` is a history of it that
    /// has been searched from one of its threads.
    fn search_threads(
        &mut self,
        (number, launch): (u64, &Launch),
        block: u64,
        left: Option<(&Block, usize)>,
        direction: Direction,
    ) -> Result<Found> {
        // With no anchor, the search is from before the first launch.
        let is_start = left.is_none() && (self.capture().launch != number || self.anchor.is_none());
        let mut threads = self.with_prefilter((number, launch), |prefilter, debugger| {
            prefilter.threads(block, direction, debugger)
        })?;
        let meets_start = is_start && block == 0 && self.has_kernel_breakpoint(launch.kernel);
        threads.extend(meets_start.then_some(0));
        let first = self.anchor_in(number, Some(block)).map_or(0, |anchor| anchor.first(anchor.thread));
        let threads =
            ring(threads, (first, launch.block.volume()), left.map(|(_, rank)| rank as u64), direction);
        let whole = |block: &Block| {
            let is_whole = |it: &Timeline| it.thread.end != End::LogFull && block.history.lead == 0;
            block.threads().filter(is_whole).map(|thread| thread.rank as u64).collect::<Vec<_>>()
        };
        let mut done: HashSet<_> = left.map(|(block, _)| whole(block)).into_iter().flatten().collect();
        for rank in threads {
            if done.contains(&rank) {
                continue;
            }
            let thread = (launch.grid.index_of(block), launch.block.index_of(rank));
            let history = self.recording.history(number, thread, direction.pick(Part::First, Part::Last))?;
            done.extend(whole(&history));
            let found =
                self.search_history(history, (rank as usize, None), meets_start.then_some(0), direction)?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    fn has_kernel_breakpoint(&mut self, kernel: KernelId) -> bool {
        self.breakpoints
            .enabled()
            .any(|it| it.is_once_a_launch() && self.recording.may_have(kernel, &it.target))
    }

    /// The blocks past `current`, or all.
    fn search_launch(
        &mut self,
        (number, launch): (u64, &Launch),
        current: Option<u64>,
        direction: Direction,
    ) -> Result<Found> {
        let first = self.anchor_in(number, None).map_or(0, |anchor| anchor.first(anchor.block));
        let count = launch.grid.volume().max(1);
        let last = (first + direction.pick(count - 1, 0)) % count;
        if current == Some(last) {
            return Ok(None);
        }
        let mut blocks = self.with_prefilter((number, launch), |prefilter, _| Ok(prefilter.blocks()))?;
        blocks.extend((current.is_none() && self.has_kernel_breakpoint(launch.kernel)).then_some(0));
        for block in ring(blocks, (first, count), current, direction) {
            self.recording.check_interrupt()?;
            if let Some(found) = self.search_threads((number, launch), block, None, direction)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// Asks the launch's prefilter, which is kept while the breakpoints stay as they are.
    fn with_prefilter<T>(
        &mut self,
        launch: (u64, &Launch),
        ask: impl FnOnce(&mut GridPrefilter, &mut Debugger) -> Result<T>,
    ) -> Result<T> {
        let mut prefilter =
            match self.prefilter.take().filter(|prefilter| prefilter.is_for(launch.0, &self.breakpoints)) {
                Some(prefilter) => prefilter,
                None => GridPrefilter::new(launch, self)?,
            };
        let answer = ask(&mut prefilter, self);
        self.prefilter = Some(prefilter);
        answer
    }

    /// Whether a breakpoint on code lies in a launch's kernel.
    fn has_breakpoint(&mut self, launch: u64, known: &mut HashMap<KernelId, bool>) -> Result<bool> {
        let (kernel, _) = self.recording.origin(launch)?;
        if let Some(&has) = known.get(&kernel) {
            return Ok(has);
        }
        self.recording.check_interrupt()?;
        let has = self.has_kernel_breakpoint(kernel) || self.armed_for(launch, kernel)?.is_some();
        Ok(*known.entry(kernel).or_insert(has))
    }

    fn search_launches(&mut self, mut launches: Range<u64>, direction: Direction) -> Result<Found> {
        let mut known = HashMap::new();
        loop {
            let mut next = None;
            for launch in direction.along(launches.clone()) {
                if self.has_breakpoint(launch, &mut known)? {
                    next = Some(launch);
                    break;
                }
            }
            let nearer = next.map_or(launches.clone(), |next| {
                direction.pick(launches.start..next, next + 1..launches.end)
            });
            match self.nearest_touch(self.events_around(nearer, direction)?, direction)? {
                Some(Nearest::Launch(launch)) => next = Some(launch),
                Some(Nearest::Event(hit)) => (self.events.found, next) = (Some(hit), None),
                None => {}
            }
            let Some(next) = next else { break };
            if let Some(found) = self.search_launch((next, &self.recording.launch(next)?), None, direction)? {
                return Ok(Some(found));
            }
            launches = direction.pick(next + 1..launches.end, launches.start..next);
        }
        Ok(None)
    }
}
