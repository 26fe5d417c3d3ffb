//! The thread and step that the debugger shows, and the ways to get to one directly.

use std::rc::Rc;

use rewarp_replayer::{Hang, LaunchSpec, Part};
use rewarp_trace::Dim3;
use rewarp_trace::history::{Access, AccessKind, End, Fault, Outcome, Space};

use crate::Debugger;
use crate::error::{Error, Result};
use crate::history::block::Block;
use crate::history::timeline::{Point, Timeline};
use crate::motion::Direction;
use crate::session_cache::Recording;

/// A load that is further back than this is not what a spinning thread waits on.
const MAX_SPIN_STEPS: u32 = 10_000;

/// A place to come back to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Position {
    pub launch: u64,
    pub block: Dim3,
    pub thread: Dim3,
    /// How many steps the thread has made.
    pub step: u64,
    instruction: u32,
    level: usize,
    selected: usize,
}

/// A thread, at a step that it has.
#[derive(Clone)]
pub(crate) struct Focus {
    pub label: Rc<str>,
    /// If they are this launch's.
    pub fault: Option<Rc<Fault>>,
    pub hang: Option<Rc<Hang>>,
    pub block: Rc<Block>,
    pub rank: usize,
    /// Frame 0. Calls that are inlined further in have not been stepped into yet.
    pub top: Point,
    pub selected: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Landing {
    /// At the thread's fault or where it spins, or else at its first line.
    Natural,
    FirstLine,
    /// The thread's last step in this direction.
    Edge(Direction),
}

impl Timeline<'_> {
    /// The load that the thread repeats while it waits, if it was still running when time was up.
    pub(crate) fn spin(&self) -> Option<&Access> {
        let is_spinning = self.thread.end == End::TimedOut && !self.instruction(self.last()).barrier;
        let recent = self.accesses(self.last().saturating_sub(MAX_SPIN_STEPS).max(self.first())..self.last());
        let mut loads = recent.iter().rev().filter(|access| {
            is_spinning
                && access.kind != AccessKind::Store
                && matches!(access.space, Space::Global | Space::Shared)
        });
        loads.next().filter(|last| loads.any(|earlier| earlier.span == last.span))
    }
}

impl Focus {
    /// At the launch's fault or where it spins, or else at its first line. A chaos run's history comes first.
    pub fn enter(recording: &mut Recording, launch: u64) -> Result<Focus> {
        if let Some((block, thread, step)) = recording.session.saved_chaos_thread(launch)? {
            let mut focus = Focus::open(recording, launch, (block, thread), Landing::Natural)?;
            step.into_iter().for_each(|step| focus.land(focus.rank, step));
            return Ok(focus);
        }
        let culprit = |recording: &mut Recording| {
            let offender = recording.fault_in(launch)?.and_then(|fault| fault.offenders.into_iter().next());
            let running = recording.hang_in(launch).and_then(|hang| hang.running.first());
            let running = running.map(|it| (it.block, it.thread));
            Result::<_>::Ok(offender.map(|it| (it.block, it.thread)).or(running))
        };
        let expected = culprit(recording)?;
        let focus = Focus::open(recording, launch, expected.unwrap_or_default(), Landing::Natural)?;
        // A fault or a hang that the program never heard of comes to light only when its launch is run.
        match culprit(recording)? {
            Some(found) if Some(found) != expected => Focus::open(recording, launch, found, Landing::Natural),
            _ => Ok(focus),
        }
    }

    /// Of the stretch that has launch `from`.
    pub fn of_edge(recording: &mut Recording, from: u64, direction: Direction) -> Result<Focus> {
        let launch = direction.opposite().first(recording.reach(from)?).ok_or(Error::NoLaunches)?;
        if let Some(hang) = recording.session.hang()?.filter(|hang| hang.launch == launch) {
            recording.hang = Some(Rc::new(hang));
        }
        let has_failed = recording.fault_in(launch)?.is_some() || recording.hang_in(launch).is_some();
        if direction == Direction::Forward && has_failed {
            return Focus::enter(recording, launch);
        }
        let focus = Focus::open(recording, launch, Default::default(), Landing::Edge(direction))?;
        if focus.is_stuck(direction) { Focus::enter(recording, launch) } else { Ok(focus) }
    }

    pub fn open(
        recording: &mut Recording,
        launch: u64,
        (index, thread): (Dim3, Dim3),
        landing: Landing,
    ) -> Result<Focus> {
        let offenders = recording.fault_in(launch)?.map(|fault| fault.offenders).unwrap_or_default();
        let offends = offenders.iter().any(|it| (it.block, it.thread) == (index, thread));
        let running = recording.hang_in(launch).map_or(&[][..], |hang| &hang.running);
        let part = match landing {
            Landing::Natural if offends || running.iter().any(|it| it.block == index) => Part::Last,
            Landing::Edge(Direction::Forward) => Part::Last,
            _ => Part::First,
        };
        let block = recording.history(launch, (index, thread), part)?;
        let rank = block.launch().block.rank_of(thread) as usize;
        let timeline = block.thread(rank);
        if timeline.is_empty() {
            return Err(Error::NoSteps(thread));
        }
        let mut focus = Focus::at(recording, block.clone(), rank, timeline.first_line(), None)?;
        match (landing, &timeline.thread.end) {
            (Landing::Edge(Direction::Reverse), _) => focus.top = timeline.edge(Direction::Reverse),
            (Landing::Natural, End::TimedOut) => focus.land_in_spin(),
            (Landing::Natural, End::Faulted(_)) | (Landing::Edge(Direction::Forward), _) => {
                focus.land(rank, u32::MAX)
            }
            _ => {}
        }
        Ok(focus)
    }

    /// What holds for the whole launch is taken from `previous`, if that is in the same one.
    pub fn at(
        recording: &mut Recording,
        block: Rc<Block>,
        rank: usize,
        top: Point,
        previous: Option<&Focus>,
    ) -> Result<Focus> {
        let launch = block.capture().launch;
        if let Some(previous) = previous.filter(|previous| previous.block.capture().launch == launch) {
            return Ok(Focus { block, rank, top, selected: 0, ..previous.clone() });
        }
        let is_known = recording.hang_in(launch).is_some();
        if !is_known && block.capture().outcome == Outcome::Unfinished && block.capture().memory.is_empty() {
            recording.hang = recording.session.running(launch)?.map(Rc::new);
        }
        Ok(Focus {
            label: recording.session.label(launch)?.into(),
            fault: recording.fault_in(launch)?.map(Rc::new),
            hang: recording.hang_in(launch).cloned(),
            block,
            rank,
            top,
            selected: 0,
        })
    }

    pub fn timeline(&self) -> Timeline<'_> {
        self.block.thread(self.rank)
    }

    pub fn frame(&self) -> Point {
        self.timeline().stack(self.top).nth(self.selected).unwrap_or(self.top)
    }

    /// Goes to a step, or the thread's last, and selects the innermost frame of the program's own there.
    pub fn land(&mut self, rank: usize, step: u32) {
        let timeline = self.block.thread(rank);
        let top = timeline.innermost(step.min(timeline.last()));
        let own = timeline.stack(top).position(|frame| self.block.is_own(timeline.place(frame).line));
        (self.rank, self.top, self.selected) = (rank, top, own.unwrap_or(0));
    }

    /// Just past the load that the thread spins on, or else at its last step.
    fn land_in_spin(&mut self) {
        self.land(self.rank, self.timeline().spin().map_or(u32::MAX, |load| load.step + 1));
    }

    /// Whether the thread has no steps past this one.
    pub fn is_at_edge(&self, direction: Direction) -> bool {
        self.top.step == self.timeline().edge(direction).step && !self.block.goes_on(self.rank, direction)
    }

    /// Whether no launch lies this way because this one faults or hangs.
    pub fn is_stuck(&self, direction: Direction) -> bool {
        direction == Direction::Forward && (self.fault.is_some() || self.hang.is_some())
    }

    /// Where another thread of the block is at present.
    pub fn step_of(&self, other: Timeline) -> u32 {
        let (current, step, start) = (self.timeline(), self.top.step, other.first_line().step);
        let both_stopped = matches!(
            (&current.thread.end, &other.thread.end),
            (End::Faulted(_), End::Faulted(_)) | (End::TimedOut, End::TimedOut)
        );
        match step {
            _ if other.rank == current.rank => step,
            _ if both_stopped && step == current.last() => other.last(),
            _ if current.runs_with(*other, step) => current.corresponding(step, *other),
            _ if step <= current.first_line().step => start,
            _ => current.corresponding(step, *other).max(start),
        }
    }

    /// Goes to the present moment in another thread of the block.
    pub fn switch(&mut self, rank: usize) {
        let (current, other) = (self.timeline(), self.block.thread(rank));
        let frames = |timeline: Timeline, top| timeline.stack(top).count();
        let same = Point { step: self.step_of(other), level: self.top.level };
        if other.index(same.step) == current.index(self.top.step)
            && frames(other, same) == frames(current, self.top)
        {
            (self.rank, self.top) = (rank, same);
        } else {
            self.land(rank, same.step);
        }
    }
}

impl Debugger {
    /// For a change of focus that no movement made.
    pub(crate) fn jump(&mut self, focus: Focus) {
        (self.focus, self.anchor, self.last_hit, self.chosen) = (focus, None, None, None);
    }

    pub fn go_to_launch(&mut self, launch: &LaunchSpec) -> Result<()> {
        let number = self.recording.session.resolve(launch)?;
        let focus = Focus::enter(&mut self.recording, number)?;
        self.jump(focus);
        Ok(())
    }

    /// To the first instruction of the first launch; or forwards to the fault, or to where the recording hangs, or
    /// else to the end of the last launch.
    pub fn go_to_edge(&mut self, direction: Direction) -> Result<()> {
        let focus = Focus::of_edge(&mut self.recording, self.focus.block.capture().launch, direction)?;
        self.jump(focus);
        Ok(())
    }

    fn focus_on(&mut self, block: Dim3, thread: Dim3) -> Result<Focus> {
        let shape = self.focus.block.launch().block;
        let rank = shape.rank_of(thread) as usize;
        if block != self.capture().block
            || !shape.contains(thread)
            || self.focus.block.thread(rank).is_empty()
        {
            let launch = self.capture().launch;
            return Focus::open(&mut self.recording, launch, (block, thread), Landing::Natural);
        }
        let mut focus = self.focus.clone();
        if rank != focus.rank {
            focus.switch(rank);
        }
        Ok(focus)
    }

    /// Within a block, it goes to the corresponding moment. Blocks share no clock, so in another one it goes
    /// to the thread's fault, or to where it spins, or else to its first line. Returns whether that took another
    /// history.
    pub fn go_to_thread(&mut self, block: Dim3, thread: Dim3) -> Result<bool> {
        let focus = self.focus_on(block, thread)?;
        let is_new = !Rc::ptr_eq(&focus.block, &self.focus.block);
        if is_new || focus.rank != self.focus.rank {
            self.jump(focus);
        }
        Ok(is_new)
    }

    /// Looks at a thread of this block as [`Self::go_to_thread`] would find it, in this frame or else in the one
    /// that would be selected there, and stays here. `look` must not move.
    pub fn glance_at<T>(
        &mut self,
        thread: Dim3,
        frame: Option<usize>,
        look: impl FnOnce(&mut Debugger) -> T,
    ) -> Result<T> {
        let there = self.focus_on(self.capture().block, thread)?;
        self.look_from(there, |debugger| {
            frame.map_or(Ok(()), |frame| debugger.select_frame(frame)).map(|()| look(debugger))
        })
    }

    /// Looks at a thread of this launch where it spins or ends, and stays here. `look` must not move.
    pub fn glance_at_end<T>(
        &mut self,
        block: Dim3,
        thread: Dim3,
        look: impl FnOnce(&mut Debugger) -> T,
    ) -> Result<T> {
        let (launch, mut there) = (self.capture().launch, self.focus.clone());
        if (block, thread) != (self.capture().block, self.thread())
            || there.block.goes_on(there.rank, Direction::Forward)
        {
            there =
                Focus::open(&mut self.recording, launch, (block, thread), Landing::Edge(Direction::Forward))?;
        }
        there.land_in_spin();
        Ok(self.look_from(there, look))
    }

    fn look_from<T>(&mut self, there: Focus, look: impl FnOnce(&mut Debugger) -> T) -> T {
        let here = std::mem::replace(&mut self.focus, there);
        let seen = look(self);
        self.focus = here;
        seen
    }

    pub fn position(&self) -> Position {
        let Focus { ref block, top, selected, .. } = self.focus;
        Position {
            launch: block.capture().launch,
            block: block.capture().block,
            thread: self.thread(),
            step: block.history.absolute(top.step),
            instruction: self.focus.timeline().index(top.step),
            level: top.level,
            selected,
        }
    }

    pub fn go_to(&mut self, position: &Position) -> Result<()> {
        let &Position { launch, block: index, thread, step, instruction, level, selected } = position;
        let find = |block: &Block| {
            let rank = Some(block.launch().block.rank_of(thread) as usize);
            let rank = rank.filter(|_| block.id() == (launch, index))?;
            let step =
                block.relative(rank, step).filter(|&step| block.thread(rank).index(step) == instruction)?;
            Some((rank, Point { step, level: level.min(block.thread(rank).innermost(step).level) }))
        };
        let block = match find(&self.focus.block) {
            Some(_) => self.focus.block.clone(),
            None => self.recording.history(launch, (index, thread), Part::Around(step))?,
        };
        let (rank, top) = find(&block).ok_or(Error::PositionLost)?;
        let focus = Focus::at(&mut self.recording, block, rank, top, Some(&self.focus))?;
        let selected = selected.min(focus.timeline().stack(top).count() - 1);
        self.jump(Focus { selected, ..focus });
        Ok(())
    }

    /// To where a thread has made this many steps.
    pub fn go_to_step(&mut self, launch: u64, (block, thread): (Dim3, Dim3), step: u64) -> Result<()> {
        let history = self.recording.history(launch, (block, thread), Part::Around(step))?;
        let rank = history.launch().block.rank_of(thread) as usize;
        let step = history.relative(rank, step).ok_or(Error::PositionLost)?;
        let top = history.thread(rank).innermost(step);
        let mut focus = Focus::at(&mut self.recording, history, rank, top, Some(&self.focus))?;
        focus.land(rank, step);
        self.jump(focus);
        Ok(())
    }
}
