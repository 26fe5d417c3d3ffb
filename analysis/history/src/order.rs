//! How the steps of a block's threads lie in time against each other. Three things tell: lanes that ran an
//! instruction together, barriers, and the clock around accesses.

use std::ops::Range;

use crate::Timeline;

pub const WARP_SIZE: usize = 32;

impl Timeline<'_> {
    /// The steps of `other` that may or may not have been made when this thread is at `step`. Earlier
    /// ones have been; later ones have not.
    pub fn undecided(self, step: u32, other: Timeline) -> Range<u32> {
        if other.rank == self.rank {
            return step..step;
        }
        if other.is_empty() {
            return 0..0;
        }
        let (mut done, mut undone) = (0, other.len());
        let shared =
            self.joint_steps(other).map(|run| run.end.min(step).saturating_sub(run.start)).sum::<u32>();
        let nth_shared = |n: u32| other.joint_steps(self).flatten().nth(n as usize);
        match nth_shared(shared) {
            Some(same) if self.runs_with(other, step) => return same..same,
            Some(next) => undone = next,
            None => {}
        }
        done = shared.checked_sub(1).and_then(nth_shared).map_or(done, |last| last + 1);

        let between = self.between_barriers(step, other);
        (done, undone) = (done.max(between.start), undone.min(between.end));

        let (accesses, (after, before)) = (&other.thread.accesses, self.clock_bounds(step));
        let finished = &accesses[..accesses.partition_point(|access| Some(access.ended) <= after)];
        let begun = accesses.partition_point(|access| before.is_none_or(|before| access.began < before));
        done = finished.last().map_or(done, |access| done.max(access.step + 1));
        undone = accesses.get(begun).map_or(undone, |access| undone.min(access.step));
        // The bounds cross where the clock is too coarse to tell accesses apart.
        done.min(undone)..done.max(undone)
    }

    /// Where `other` may be when this thread is at `step`. If it can, it is at the same instruction, or else
    /// waits at its next barrier.
    pub fn corresponding(self, step: u32, other: Timeline) -> u32 {
        let (range, last) = (self.undecided(step, other), other.len() - 1);
        let same = (range.start..=range.end.min(last)).find(|&there| other.index(there) == self.index(step));
        let waiting =
            Some(range.end.min(last)).filter(|&it| it >= range.start && other.instruction(it).barrier);
        same.or(waiting).unwrap_or(range.start.min(last))
    }

    /// The step at which `other`, a lane of the same warp, ran this step's instruction with this thread. Lanes that
    /// meet only inside the instruction, as at a shuffle, are paired by how often they have been there.
    pub fn partner(self, step: u32, other: Timeline) -> Option<u32> {
        let (own, theirs) = (self.visits(self.index(step)), other.visits(self.index(step)));
        if self.runs_with(other, step) {
            return Some(self.undecided(step, other).start).filter(|it| theirs.binary_search(it).is_ok());
        }
        theirs.get(own.partition_point(|&visit| visit < step)).copied()
    }

    pub fn runs_with(self, other: Timeline, step: u32) -> bool {
        self.active_lanes(step) & self.lane_bit(other) != 0
    }

    pub fn active_lanes(self, step: u32) -> u32 {
        let lanes = &self.thread.active_lanes;
        lanes[..lanes.partition_point(|change| change.step <= step)].last().map_or(0, |change| change.value)
    }

    fn lane_bit(self, other: Timeline) -> u32 {
        u32::from(self.rank / WARP_SIZE == other.rank / WARP_SIZE) << (other.rank % WARP_SIZE)
    }

    /// The runs of steps that this thread made together with `other`.
    fn joint_steps(self, other: Timeline) -> impl Iterator<Item = Range<u32>> {
        let (bit, len) = (self.lane_bit(other), self.len());
        let lanes = if bit == 0 { &[][..] } else { &self.thread.active_lanes };
        let ends = lanes.iter().skip(1).map(move |change| change.step.min(len)).chain([len]);
        lanes
            .iter()
            .zip(ends)
            .filter(move |(change, _)| change.value & bit != 0)
            .map(|(change, end)| change.step..end)
    }

    /// When the thread's last access before this step ended, and when its next one began.
    pub fn clock_bounds(self, step: u32) -> (Option<u64>, Option<u64>) {
        let accesses = &self.thread.accesses;
        let (earlier, later) = accesses.split_at(accesses.partition_point(|access| access.step < step));
        (earlier.last().map(|access| access.ended), later.first().map(|access| access.began))
    }
}
