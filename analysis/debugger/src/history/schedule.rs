//! One order of all the steps of a block, in which `continue` meets them. It agrees with the barriers of the whole
//! block, and lanes that ran an instruction together have the same [`Moment`] for it.

use rewarp_history::WARP_SIZE;

use super::timeline::Timeline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Schedule {
    /// Between barriers, warps go by the clock of their accesses. Otherwise each runs there in turn.
    pub is_timed: bool,
    pub first_warp: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment {
    barriers: usize,
    clock: u64,
    turn: usize,
    issue: u64,
}

/// Numbers the instructions that a warp issued, each for one group of its lanes.
pub(crate) struct WarpOrder {
    /// By lane, a step and its issue. The steps after it follow on, up to the next pair.
    lanes: Vec<Vec<(u32, u64)>>,
    /// From each issue on, when the latest access ended that the warp has made or waited for.
    clocks: Vec<(u64, u64)>,
}

impl WarpOrder {
    pub fn of(lanes: &[Timeline]) -> Self {
        let mut order = WarpOrder { lanes: vec![Vec::new(); lanes.len()], clocks: Vec::new() };
        let (mut next, mut issue, mut clock) = (vec![0; lanes.len()], 0, 0);
        let mut waits: Vec<_> =
            lanes.iter().map(|lane| lane.ticks_after_waits().into_iter().peekable()).collect();
        while let Some((group, len)) = next_group(lanes, &next) {
            let mut accesses = Vec::new();
            for lane in members(group, lanes.len()) {
                order.lanes[lane].push((next[lane], issue));
                let made = lanes[lane].accesses(next[lane]..next[lane] + len).iter();
                let waited = std::iter::from_fn(|| waits[lane].next_if(|&(step, _)| step < next[lane] + len));
                let ticks = made.map(|access| (access.step, access.ended)).chain(waited);
                accesses.extend(ticks.map(|(step, tick)| (issue + u64::from(step - next[lane]), tick)));
                next[lane] += len;
            }
            accesses.sort_unstable();
            for (issue, ended) in accesses {
                if ended > clock {
                    clock = ended;
                    order.clocks.push((issue, clock));
                }
            }
            issue += u64::from(len);
        }
        order
    }
}

fn members(group: u32, lanes: usize) -> impl Iterator<Item = usize> {
    (0..lanes).filter(move |lane| group >> lane & 1 != 0)
}

/// The lanes that go next, and how many steps they make together. `next` has each lane's next step.
fn next_group(lanes: &[Timeline], next: &[u32]) -> Option<(u32, u32)> {
    let mask = |lane: usize| (next[lane] < lanes[lane].len()).then(|| lanes[lane].active_lanes(next[lane]));
    let masks: Vec<_> = (0..lanes.len()).map(mask).collect();
    let alive = (0..lanes.len()).filter(|&lane| masks[lane].is_some());
    let all = alive.clone().fold(0, |all, lane| all | 1 << lane);
    let group = |lane: usize| masks[lane].unwrap_or(0) & all | 1 << lane;
    let is_ready = |lane: usize| members(group(lane), lanes.len()).all(|other| masks[other] == masks[lane]);
    let turn = |&lane: &usize| {
        let access = lanes[lane].accesses(next[lane]..u32::MAX).first();
        (lanes[lane].barriers_passed(next[lane]), access.map_or(u64::MAX, |access| access.began))
    };
    let leaders =
        alive.clone().filter(|&lane| group(lane).trailing_zeros() as usize == lane && is_ready(lane));
    // No group is ready only in a history that is cut short or damaged.
    let group = leaders.min_by_key(turn).map(group).or(alive.min().map(|lane| 1 << lane))?;
    let run = |lane: usize| {
        let changes = &lanes[lane].thread.active_lanes;
        let change = changes.get(changes.partition_point(|change| change.step <= next[lane]));
        change.map_or(u32::MAX, |change| change.step).min(lanes[lane].len()) - next[lane]
    };
    Some((group, members(group, lanes.len()).map(run).min()?))
}

impl Schedule {
    pub fn moment(self, thread: Timeline, step: u32) -> Moment {
        let (warp, warps) = (thread.rank / WARP_SIZE, thread.block.warps.len());
        let order = thread.block.warp_order(warp);
        let runs = &order.lanes[thread.rank % WARP_SIZE];
        let (start, first_issue) = runs[runs.partition_point(|&(start, _)| start <= step) - 1];
        let issue = first_issue + u64::from(step - start);
        let passed = &order.clocks[..order.clocks.partition_point(|&(from, _)| from <= issue)];
        Moment {
            barriers: thread.barriers_passed(step),
            clock: passed.last().filter(|_| self.is_timed).map_or(0, |&(_, clock)| clock),
            turn: (warp + warps - self.first_warp % warps) % warps,
            issue,
        }
    }

    /// The moment of the step before this one; or, if that waited at a barrier, the moment at which that opened.
    pub fn moment_before(self, thread: Timeline, step: u32) -> Moment {
        let wait = thread.ticks_after_waits().into_iter().find(|it| it.0 == step && self.is_timed);
        let clock = wait.map_or(0, |(_, tick)| tick);
        let opened = Moment { barriers: thread.barriers_passed(step), clock, turn: 0, issue: 0 };
        self.moment(thread, step.saturating_sub(1)).max(opened)
    }

    /// How many of the thread's steps come before this moment.
    pub fn steps_before(self, thread: Timeline, moment: Moment) -> u32 {
        let (mut low, mut high) = (0, thread.len());
        while low < high {
            let middle = low.midpoint(high);
            if self.moment(thread, middle) < moment { low = middle + 1 } else { high = middle }
        }
        low
    }
}
