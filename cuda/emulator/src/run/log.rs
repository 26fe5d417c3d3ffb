//! Builds the history of one block.

use rewarp_trace::Span;
use rewarp_trace::history::{Access, AccessKind, Change, End, Thread};

use super::access::SpaceAddress;
use super::context::{Job, LANES, Row, lanes};
use super::group::Group;
use super::observe::Follower;
use crate::Probe;

pub struct Log {
    pub threads: Vec<Thread>,
    /// The bytes that each warp may still log. One that had none from the start has `None`.
    room: Vec<Option<usize>>,
    /// For each warp, the lanes whose logs have not been closed.
    open: Vec<u32>,
}

impl Log {
    pub fn new(probe: &Probe, follower: Option<Follower<'_>>, threads: usize) -> Log {
        let warps = threads.div_ceil(LANES);
        let room = |warp| match (follower, probe.warp) {
            (Some(follower), _) => (follower.thread as usize / LANES == warp).then_some(usize::MAX),
            (None, Some(only)) => (only as usize == warp).then_some(probe.budget),
            (None, None) => Some(probe.budget / warps),
        };
        let room: Vec<_> = (0..warps).map(room).collect();
        let logged = follower.map_or(!0, |follower| 1 << (follower.thread as usize % LANES));
        let open = room.iter().map(|room| if room.is_some() { logged } else { 0 }).collect();
        Log { threads: vec![Thread { end: End::LogFull, ..Thread::default() }; threads], room, open }
    }

    /// An access of the step that is under way.
    pub fn access(
        &mut self,
        warp: u32,
        lane: usize,
        kind: AccessKind,
        place: SpaceAddress,
        bytes: &[u8],
        tick: u64,
    ) {
        let warp = warp as usize;
        let Some(room) = self.room[warp].as_mut().filter(|_| self.open[warp] >> lane & 1 != 0) else {
            return;
        };
        let thread = &mut self.threads[warp * LANES + lane];
        let (step, space) = (thread.steps.len() as u32, place.space);
        for (piece, offset) in bytes.chunks(16).zip((0..).step_by(16)) {
            let mut value = [0; 16];
            value[..piece.len()].copy_from_slice(piece);
            let span = Some(Span::new(place.address + offset, piece.len() as u64));
            thread.accesses.push(Access {
                step,
                kind,
                space,
                span,
                value: Some(value),
                began: tick,
                ended: tick,
            });
            *room = room.saturating_sub(size_of::<Access>());
        }
    }

    /// These lanes of the group have finished the instruction at its `pc`. `frame` holds their registers.
    pub fn step(&mut self, job: &Job, warp: u32, group: &Group, finished: u32, frame: &[Row]) {
        let program = job.program;
        let (index, op) = (warp as usize, &program.ops[group.pc as usize]);
        let Some(room) = self.room[index].filter(|&room| room > 0) else {
            return self.close(warp, group, finished, &End::LogFull);
        };
        let (registers, mut used) = (&program.functions[op.function as usize].registers, 0);
        for lane in lanes(finished & self.open[index]) {
            let thread = &mut self.threads[index * LANES + lane];
            used += begin(thread, group);
            for &(row, bits) in op.writes.iter().map(|&register| &registers[register as usize]) {
                let rows = &frame[row as usize..][..bits.div_ceil(32).into()];
                thread
                    .values
                    .extend(rows.iter().map(|row| row[lane] & u32::MAX >> 32u16.saturating_sub(bits)));
                used += 4 * rows.len();
            }
            if job.options.follower.is_some_and(|follower| !(follower.trim)(thread)) {
                used = room;
            }
        }
        self.room[index] = Some(room.saturating_sub(used));
    }

    /// Ends the logs of these lanes, with the instruction at the group's `pc` as their last step.
    pub fn close(&mut self, warp: u32, group: &Group, ending: u32, end: &End) {
        let warp = warp as usize;
        for lane in lanes(ending & self.open[warp]) {
            let thread = &mut self.threads[warp * LANES + lane];
            let finished = thread.steps.len() as u32;
            thread.accesses.truncate(thread.accesses.partition_point(|access| access.step < finished));
            begin(thread, group);
            thread.end = end.clone();
        }
        self.open[warp] &= !ending;
    }
}

/// Adds a step, and returns the bytes that it took.
fn begin(thread: &mut Thread, group: &Group) -> usize {
    let (step, mut used) = (thread.steps.len() as u32, 4);
    thread.steps.push(group.pc);
    let depth = group.callers.len() as u32;
    for (changes, value) in [(&mut thread.active_lanes, group.mask), (&mut thread.call_depth, depth)] {
        if changes.last().map_or(0, |change| change.value) != value {
            changes.push(Change { step, value });
            used += size_of::<Change>();
        }
    }
    used
}
