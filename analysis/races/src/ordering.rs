//! What each warp is ordered after, as a journal goes by. A time is the number of a record.
//!
//! Wherever the journal leaves doubt, this assumes the ordering, so a doubt can hide a race but cannot make one up.
//! Thus what one lane learns of other warps counts for its whole warp, and a flag passes on all that was ever
//! released through it.

use std::collections::VecDeque;

use rewarp_replayer::journal::{MemoryEvent, Record};
use rustc_hash::FxHashMap;

use crate::clock::Clock;

const WARPS: usize = 32;
const KEPT_MEETINGS: usize = 32;

#[derive(Clone, Default)]
struct OrderedAfter {
    /// The events that came before.
    seen: Clock,
    /// Those of them that a fence has made visible to the whole device.
    flushed: Clock,
}

impl OrderedAfter {
    fn join(&mut self, other: &OrderedAfter) {
        self.seen.join(&other.seen);
        self.flushed.join(&other.flushed);
    }
}

/// Something that warps release to and acquire from.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    /// A global word, for all blocks.
    Global(u64),
    /// The same for one block, after a fence for that block alone.
    GlobalIn(u32, u64),
    /// A block's 8 bytes of shared memory: a flag, or an mbarrier.
    Shared(u32, u32),
    /// A cluster's barrier, by its first block.
    Cluster(u32),
}

#[derive(Default)]
pub struct Warp {
    pub block: u32,
    pub index: u32,
    knowledge: OrderedAfter,
    /// The time of its latest fence, and whether that was for the device.
    fence: Option<(u32, bool)>,
    /// It has not stored or waited since.
    pub has_just_fenced: bool,
    /// The barrier that it waits at.
    barrier: Option<u32>,
    /// Lanes that have met, and when. Oldest first.
    meetings: Vec<(u32, u32)>,
    /// The lanes that have come to the meeting under way, and those of them that have not left.
    gathered: u32,
    staying: u32,
    /// When each group of copies that is under way was closed.
    commits: VecDeque<u32>,
    /// The copies that began before the first time had ended by the second.
    drains: Vec<(u32, u32)>,
}

#[derive(Default)]
struct Barrier {
    knowledge: OrderedAfter,
    /// Each warp that has arrived since it last opened, with the time.
    arrivals: Vec<(usize, u32)>,
    is_whole: bool,
}

#[derive(Default)]
pub struct Ordering {
    pub warps: Vec<Warp>,
    /// By block, the numbers of its warps.
    blocks: FxHashMap<u32, Vec<u32>>,
    barriers: FxHashMap<(u32, u32), Barrier>,
    channels: FxHashMap<Channel, OrderedAfter>,
}

impl Warp {
    fn meet(&mut self, lanes: u32, now: u32) {
        while self.meetings.pop_if(|(earlier, _)| *earlier & !lanes == 0).is_some() {}
        if self.meetings.len() == KEPT_MEETINGS {
            self.meetings[0].0 |= self.meetings[1].0;
            self.meetings[0].1 = self.meetings.remove(1).1;
        }
        self.meetings.push((lanes, now));
    }

    /// The lanes whose events at `time` are ordered before what `lane` does now, by meetings alone.
    pub fn lanes_met_since(&self, time: u32, lane: u32) -> u32 {
        let later = self.meetings.iter().rev().take_while(|&&(_, at)| at > time);
        later.fold(1 << lane, |known, &(lanes, _)| if known & lanes != 0 { known | lanes } else { known })
    }

    /// When a copy that began at `time` was waited for.
    pub fn end_of_copy(&self, time: u32) -> Option<u32> {
        self.drains.get(self.drains.partition_point(|&(closed, _)| closed < time)).map(|&(_, at)| at)
    }

    pub fn has_fenced(&self) -> bool {
        self.fence.is_some()
    }

    pub fn has_seen(&self, block: u32, agent: usize, time: u32) -> bool {
        self.knowledge.seen.time(block, agent) >= time
    }

    /// With its own events up to `time`.
    fn knowledge_at(&self, time: u32) -> OrderedAfter {
        let mut knowledge = self.knowledge.clone();
        knowledge.seen.advance(self.block, [(self.index as usize, time)]);
        knowledge
    }
}

/// The agent of the bulk copies that signal this mbarrier.
pub fn copier(mbarrier: u32) -> usize {
    WARPS + (mbarrier / 8) as usize % WARPS
}

impl Ordering {
    /// The number of a record's warp.
    pub fn warp_of(&mut self, record: &Record<'_>) -> u32 {
        let own = self.blocks.entry(record.block).or_default();
        own.iter().copied().find(|&it| self.warps[it as usize].index == record.warp).unwrap_or_else(|| {
            own.push(self.warps.len() as u32);
            self.warps.push(Warp { block: record.block, index: record.warp, ..Warp::default() });
            self.warps.len() as u32 - 1
        })
    }

    /// Follows an event that has no addresses.
    pub fn follow(&mut self, number: u32, record: &Record<'_>, now: u32) {
        let warp = &mut self.warps[number as usize];
        match record.event {
            MemoryEvent::Fence { is_wide } => {
                if is_wide {
                    warp.knowledge.flushed = warp.knowledge_at(now).seen;
                }
                (warp.fence, warp.has_just_fenced) = (Some((now, is_wide)), true);
            }
            MemoryEvent::Arrive { waits, is_whole } => {
                let barrier = self.barriers.entry((warp.block, record.barrier)).or_default();
                barrier.knowledge.join(&warp.knowledge);
                barrier.arrivals.push((warp.index as usize, now));
                barrier.is_whole |= is_whole;
                warp.barrier = waits.then_some(record.barrier).or(warp.barrier);
                warp.has_just_fenced = false;
            }
            MemoryEvent::Depart => {
                warp.barrier.into_iter().for_each(|barrier| self.open(record.block, barrier, now))
            }
            MemoryEvent::Gather => {
                (warp.gathered, warp.staying) = (warp.gathered | record.lanes, warp.staying | record.lanes)
            }
            MemoryEvent::Part => {
                warp.meet(warp.gathered | record.lanes, now);
                warp.staying &= !record.lanes;
                if warp.staying == 0 {
                    warp.gathered = 0;
                }
            }
            MemoryEvent::Meet => warp.meet(record.lanes, now),
            MemoryEvent::Commit => warp.commits.push_back(now),
            MemoryEvent::Drain(left) => {
                let done = warp.commits.len().saturating_sub(left as usize);
                warp.drains.extend(warp.commits.drain(..done).next_back().map(|closed| (closed, now)));
            }
            _ => {}
        }
    }

    /// The first warp to leave a barrier shows that all have come. If it is for the whole block, the others have exited.
    fn open(&mut self, block: u32, number: u32, now: u32) {
        let (barrier, own) = (self.barriers.entry((block, number)).or_default(), &self.blocks[&block]);
        if std::mem::take(&mut barrier.is_whole) {
            own.iter().for_each(|&it| barrier.knowledge.join(&self.warps[it as usize].knowledge));
            barrier.arrivals.extend((0..WARPS).map(|agent| (agent, now)));
        }
        barrier.knowledge.seen.advance(block, barrier.arrivals.drain(..));
        for &it in own {
            let warp = &mut self.warps[it as usize];
            if warp.barrier.take_if(|awaited| *awaited == number).is_some() {
                warp.knowledge.join(&barrier.knowledge);
            }
        }
    }

    pub fn acquire(&mut self, warp: u32, channel: Channel) {
        if let Some(released) = self.channels.get(&channel) {
            self.warps[warp as usize].knowledge.join(released);
        }
    }

    /// An arrival, which needs no fence.
    pub fn release(&mut self, warp: u32, channel: Channel, now: u32) {
        self.channels.entry(channel).or_default().join(&self.warps[warp as usize].knowledge_at(now));
    }

    /// A bulk copy into `block`'s shared memory ends before its mbarrier's phase does.
    pub fn release_copy(&mut self, warp: u32, block: u32, mbarrier: u32, now: u32) {
        let released = self.channels.entry(Channel::Shared(block, mbarrier / 8)).or_default();
        released.join(&self.warps[warp as usize].knowledge);
        released.seen.advance(self.warps[warp as usize].block, [(copier(mbarrier), now)]);
    }

    /// A store to a flag passes on what a fence has made visible to its readers. Gives whether there was any.
    pub fn publish(&mut self, warp: u32, channel: Channel) -> bool {
        let own = &self.warps[warp as usize];
        let (block, fence, flushed) = (own.block, own.fence, own.knowledge.flushed.clone());
        match (channel, fence) {
            (Channel::Global(word), Some((time, false))) => {
                self.release(warp, Channel::GlobalIn(block, word), time)
            }
            (Channel::Global(_), _) | (_, None) => {}
            (_, Some((time, _))) => self.release(warp, channel, time),
        }
        if !flushed.is_empty() {
            self.channels.entry(channel).or_default().join(&OrderedAfter { seen: flushed.clone(), flushed });
            return true;
        }
        fence.is_some()
    }
}
