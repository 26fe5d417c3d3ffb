//! One warp: divergence, calls, and the meetings of its lanes.

use std::mem;

use rewarp_trace::history::{Cause, End};

use super::context::{
    Context, LANES, STAGED_MEMBERS, Stop, WarpMemory, activity, ballot, blend, lanes, lanes_where,
};
use super::group::{Group, State};
use super::log::Log;
use super::observe::Phase;
use super::program::{Barrier, Callee, Collective, Control, Op};
use super::spin::SpinDetector;

/// Instructions for which some lanes may keep the warp's others from running.
const MAX_UNFAIR_STEPS: u64 = 1 << 17;

#[derive(Default)]
pub struct Warp {
    pub memory: WarpMemory,
    /// They hold every lane that has not exited.
    groups: Vec<Group>,
    live: u32,
    /// Instructions run since the warp last had a single group ready.
    unfair: u64,
    spin: SpinDetector,
    /// The lanes whose predicate was true when they came to the barrier.
    votes: u32,
    arrival: Option<Arrival>,
}

pub struct Arrival {
    pub barrier: usize,
    pub threads: Option<u32>,
    pub waits: bool,
}

/// How a warp's turn ended.
pub enum Turn {
    /// It has more to do.
    Busy,
    /// All its lanes that can run only poll, or it sleeps.
    Spun,
    /// All its lanes are at a barrier, with these many true and false predicates.
    Arrived(Arrival, [u32; 2]),
    Exited,
}

impl Warp {
    pub fn new(index: u32, live: u32, stack: u32) -> Warp {
        let memory = WarpMemory { index, ..WarpMemory::default() };
        Warp { memory, groups: vec![Group::new(live, stack)], live, ..Warp::default() }
    }

    /// Lends the warp's memory to the context for the time of `work`.
    fn within<T>(&mut self, context: &mut Context, work: impl FnOnce(&mut Self, &mut Context) -> T) -> T {
        mem::swap(&mut self.memory, &mut context.warp);
        let result = work(self, context);
        mem::swap(&mut self.memory, &mut context.warp);
        result
    }

    /// Runs at most `quantum` instructions. `seen` gathers the activity.
    pub fn turn(&mut self, context: &mut Context, quantum: u64, seen: &mut u8) -> Result<Turn, Stop> {
        if self.memory.registers.is_empty() {
            (self.memory.registers, self.memory.local) = context.spare.pop().unwrap_or_default();
        }
        let deadline = context.tally.steps + quantum;
        let turn = self.within(context, |warp, context| warp.run(context, deadline, seen));
        self.spin.pause(context.activity, mem::take(&mut context.polled));
        *seen |= mem::take(&mut context.activity);
        if matches!(turn, Ok(Turn::Exited) | Err(_)) {
            // Every warp starts from zeros, so that an unset register does not depend on who ran before.
            self.memory.registers.clear();
            self.memory.local.clear();
            context.spare.push((mem::take(&mut self.memory.registers), mem::take(&mut self.memory.local)));
        }
        turn
    }

    fn run(&mut self, context: &mut Context, deadline: u64, seen: &mut u8) -> Result<Turn, Stop> {
        let ops = &context.job.program.ops[..];
        while context.tally.steps < deadline {
            if context.warp.wakes > context.elapsed() {
                context.activity |= activity::LOOKED_OUT | activity::TIMED;
                return Ok(Turn::Spun);
            }
            let Some(index) = self.pick(ops) else {
                match self.when_none_ready(context)? {
                    Some(turn) => return Ok(turn),
                    None => continue,
                }
            };
            let alone = self.groups.len() == 1;
            let (group, began) = (&mut self.groups[index], context.tally.steps);
            group.focus(context);
            let control = group.run(context, deadline, alone);
            self.unfair = if alone { 0 } else { self.unfair + (context.tally.steps - began) };
            if self.unfair > MAX_UNFAIR_STEPS {
                (self.unfair, group.state) = (0, State::Parked);
            }
            if let Some(op) = control? {
                self.run_control(context, index, op, seen)?;
            }
        }
        Ok(Turn::Busy)
    }

    /// The ready group that is furthest behind, joined by any other at the same place.
    #[inline]
    fn pick(&mut self, ops: &[Op]) -> Option<usize> {
        if let [only] = &self.groups[..] {
            return (only.state == State::Ready).then_some(0);
        }
        let ready = self.groups.iter().enumerate().filter(|(_, group)| group.state == State::Ready);
        let (index, _) = ready.min_by(|(_, a), (_, b)| a.compare(b, ops))?;
        Some(self.absorb(index, |state| matches!(state, State::Ready | State::Parked)))
    }

    /// Merges into a group those at the same place whose state fits, and returns its new index.
    fn absorb(&mut self, mut index: usize, fits: impl Fn(State) -> bool) -> usize {
        for other in (0..self.groups.len()).rev() {
            if other != index
                && fits(self.groups[other].state)
                && self.groups[other].is_with(&self.groups[index])
            {
                self.groups[index].mask |= self.groups[other].mask;
                self.groups.remove(other);
                index -= usize::from(other < index);
            }
        }
        index
    }

    /// Carries out a control instruction for the lanes in `context.mask`.
    #[inline]
    fn run_control(
        &mut self,
        context: &mut Context,
        index: usize,
        op: &Op,
        seen: &mut u8,
    ) -> Result<(), Stop> {
        let (program, taken) = (context.job.program, context.mask);
        match &op.control {
            Control::Next | Control::Pause => {
                self.groups[index].log(context, self.groups[index].mask);
                self.groups[index].pc += 1;
            }
            Control::Branch(target) => {
                self.finish_jump(context, index, taken);
                self.groups[index].pc = *target;
                if program.ops[*target as usize].rank <= op.rank {
                    self.loop_back(context, index, seen);
                }
            }
            Control::Table(selector, targets) => {
                let choices = context.values(*selector);
                let bad = |lane: usize| (choices[lane] >= targets.len() as u64).then_some(choices[lane]);
                context.fault_lanes(|_, lane| bad(lane).map(|target| Cause::BadCall { target }))?;
                self.finish_jump(context, index, taken);
                self.fan_out(index, &choices, |group, choice| {
                    group.pc = targets[choice as usize];
                    Ok(())
                })?;
            }
            Control::Call(call) => {
                self.groups[index].check_depth(context)?;
                match call.callee {
                    Callee::Direct(function) => {
                        self.finish_jump(context, index, taken);
                        self.groups[index].enter(context, function)?;
                    }
                    Callee::Indirect(pointer) => {
                        let callees = resolve(context, context.values(pointer))?;
                        self.finish_jump(context, index, taken);
                        self.fan_out(index, &callees, |group, callee| group.enter(context, callee as usize))?;
                    }
                }
            }
            Control::Return if !self.groups[index].callers.is_empty() => {
                self.finish_jump(context, index, taken);
                let group = &mut self.groups[index];
                if let Some(caller) = group.callers.pop() {
                    group.leave(context, caller)?;
                }
            }
            Control::Return | Control::Exit => {
                if let Some(log) = &mut context.block.log {
                    log.close(context.warp.index, &self.groups[index], taken, &End::Exited);
                }
                self.pass_over_logging(context, index, taken);
                self.groups.remove(index);
                self.live &= !taken;
                context.activity |= activity::PROGRESSED;
                self.conclude_meetings(context, false)?;
            }
            Control::Collective(collective) => {
                self.pass_over_logging(context, index, taken);
                self.meet(context, index, collective)?;
            }
            Control::Barrier(barrier) => {
                self.note_arrival(context, barrier)?;
                self.pass_over_logging(context, index, taken);
                self.groups[index].state = State::AtBarrier;
            }
            Control::Unsupported => {
                context.unsupported = self.groups[index].pc;
                return Err(Stop::Unsupported);
            }
        }
        Ok(())
    }

    /// Sends the lanes whose guard was false on to the next instruction.
    #[inline]
    fn pass_over(&mut self, index: usize, taken: u32) {
        let group = &mut self.groups[index];
        if group.mask != taken {
            let mut rest = group.split(group.mask & !taken);
            (rest.pc, rest.state) = (rest.pc + 1, State::Ready);
            self.groups.push(rest);
        }
    }

    /// Logs the instruction for the whole group, and leaves only the lanes that jump in it.
    #[inline(always)]
    fn finish_jump(&mut self, context: &mut Context, index: usize, taken: u32) {
        self.groups[index].log(context, self.groups[index].mask);
        self.pass_over(index, taken);
    }

    fn pass_over_logging(&mut self, context: &mut Context, index: usize, taken: u32) {
        self.groups[index].log(context, self.groups[index].mask & !taken);
        self.pass_over(index, taken);
    }

    /// Splits a group by its lanes' choices, and lets `send` move each part.
    fn fan_out(
        &mut self,
        index: usize,
        choices: &[u64; LANES],
        mut send: impl FnMut(&mut Group, u64) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        loop {
            let group = &mut self.groups[index];
            let choice = choices[group.mask.trailing_zeros() as usize];
            let alike = lanes_where(group.mask, |lane| choices[lane] == choice);
            if alike == group.mask {
                return send(group, choice);
            }
            let mut part = group.split(alike);
            let sent = send(&mut part, choice);
            self.groups.push(part);
            sent?;
        }
    }

    fn loop_back(&mut self, context: &mut Context, index: usize, seen: &mut u8) {
        let activity = mem::take(&mut context.activity);
        *seen |= activity;
        if self.spin.loop_back(activity, mem::take(&mut context.polled)) {
            self.groups[index].state = State::Parked;
        }
    }

    fn meet(&mut self, context: &mut Context, index: usize, collective: &Collective) -> Result<(), Stop> {
        let staged = [collective.value.low, collective.value.high, collective.members.low];
        for (slot, row) in staged.into_iter().enumerate() {
            let values = *context.row(row);
            blend(&mut context.warp.registers[slot], &values, context.mask);
        }
        if context.mask == self.live {
            context.met = self.live;
            return finish_meeting(context, &mut self.groups[index]);
        }
        self.groups[index].state = State::Meeting;
        self.absorb(index, |state| state == State::Meeting);
        self.conclude_meetings(context, false)
    }

    /// Lets go the lanes whose members have all come, with the same mask, to some warp-level instruction.
    fn conclude_meetings(&mut self, context: &mut Context, regardless: bool) -> Result<(), Stop> {
        let waiting = self.lanes_in(State::Meeting);
        let (mut undecided, mut complete) = (waiting, if regardless { waiting } else { 0 });
        while let Some(first) = lanes(undecided).next() {
            let members = &context.warp.registers[STAGED_MEMBERS];
            let alike = ballot(&members.map(|mask| (mask == members[first]).into())) & waiting;
            complete |= if members[first] & self.live & !alike == 0 { alike } else { 0 };
            undecided &= !alike;
        }
        context.met = complete;
        for index in 0..self.groups.len() {
            let group = &mut self.groups[index];
            if group.mask & complete != 0 {
                if group.mask & !complete != 0 {
                    let rest = group.split(group.mask & !complete);
                    self.groups.push(rest);
                }
                self.groups[index].focus(context);
                finish_meeting(context, &mut self.groups[index])?;
            }
        }
        Ok(())
    }

    fn lanes_in(&self, state: State) -> u32 {
        self.groups.iter().filter(|group| group.state == state).fold(0, |mask, group| mask | group.mask)
    }

    fn note_arrival(&mut self, context: &mut Context, barrier: &Barrier) -> Result<(), Stop> {
        let first = context.mask.trailing_zeros() as usize;
        let number = context.value(barrier.number, first) as u32 % 16;
        let threads = barrier.threads.map(|threads| context.value(threads, first) as u32).filter(|&n| n != 0);
        if threads.is_some_and(|threads| threads % LANES as u32 != 0) {
            context.fault_lanes(|_, _| {
                Some(Cause::Other("a barrier's thread count is not a multiple of 32".into()))
            })?;
        }
        if context.block.watched.is_some() {
            context.show_with(Phase::Before, context.mask, |observer, sight| {
                observer.see_arrival(sight, number)
            });
        }
        self.arrival = Some(Arrival { barrier: number as usize, threads, waits: barrier.waits });
        self.votes |= ballot(context.row(barrier.vote.low)) & context.mask;
        Ok(())
    }

    /// What to do when no group is ready: `None` if one now is.
    fn when_none_ready(&mut self, context: &mut Context) -> Result<Option<Turn>, Stop> {
        if self.lanes_in(State::Parked) != 0 {
            let parked = self.groups.iter_mut().filter(|group| group.state == State::Parked);
            parked.for_each(|group| group.state = State::Ready);
            return Ok(Some(Turn::Spun));
        }
        if self.lanes_in(State::Meeting) != 0 {
            // The mask names lanes that will never come. PTX leaves the outcome open.
            return self.conclude_meetings(context, true).map(|()| None);
        }
        let Some(arrival) = self.arrival.take() else { return Ok(Some(Turn::Exited)) };
        let yes = mem::take(&mut self.votes).count_ones();
        Ok(Some(Turn::Arrived(arrival, [yes, self.live.count_ones() - yes])))
    }

    /// Lets the lanes go on from their barrier, whose threads had these many true and false predicates.
    pub fn release(&mut self, context: &mut Context, votes: [u32; 2]) {
        self.within(context, |warp, context| {
            for group in &mut warp.groups {
                group.focus(context);
                if let Control::Barrier(barrier) = &context.job.program.ops[group.pc as usize].control
                    && let Some((target, reduce)) = barrier.result
                {
                    context.set_row(target.low, &[reduce(votes); LANES]);
                }
                group.log(context, group.mask);
                (group.pc, group.state) = (group.pc + 1, State::Ready);
            }
        });
    }

    pub fn live_threads(&self) -> u32 {
        self.live.count_ones()
    }

    /// A lane and its instruction: one that can run, if any can.
    pub fn place(&self) -> Option<(usize, u32)> {
        let waits = |group: &&Group| matches!(group.state, State::Meeting | State::AtBarrier);
        self.groups.iter().min_by_key(waits).map(|group| (group.mask.trailing_zeros() as usize, group.pc))
    }

    /// Ends the logs of these lanes where they stand.
    pub fn close_log(&self, log: &mut Log, ending: u32, end: &End) {
        self.groups.iter().for_each(|group| log.close(self.memory.index, group, group.mask & ending, end));
    }
}

fn finish_meeting(context: &mut Context, group: &mut Group) -> Result<(), Stop> {
    if let Control::Collective(collective) = &context.job.program.ops[group.pc as usize].control
        && let Some(finish) = &collective.finish
    {
        finish(context)?;
    }
    group.log(context, group.mask);
    (group.pc, group.state) = (group.pc + 1, State::Ready);
    Ok(())
}

/// From each active lane's function pointer to an index in the program.
fn resolve(context: &mut Context, pointers: [u64; LANES]) -> Result<[u64; LANES], Stop> {
    let (job, mut callees, mut latest) = (context.job, [0; LANES], None);
    context.fault_lanes(|_, lane| {
        let target = pointers[lane];
        if latest.is_none_or(|(known, _)| known != target) {
            let function = job.module.pointers().function(target);
            // Index 0 is the kernel, which nothing can call.
            latest = Some((
                target,
                function.and_then(|f| job.program.indices.get(&f)).filter(|&&index| index > 0),
            ));
        }
        let callee = latest.and_then(|(_, callee)| callee);
        callees[lane] = callee.map_or(0, |&callee| callee as u64);
        callee.is_none().then_some(Cause::BadCall { target })
    })?;
    Ok(callees)
}
