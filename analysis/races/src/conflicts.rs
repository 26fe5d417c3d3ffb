//! Goes through one journal, and lists the pairs of instructions that race in it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use rewarp_replayer::Budget;
use rewarp_replayer::journal::{AccessSemantics, Journal, Location, MemoryEvent, Record};
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{Dim3, Launch, Span};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Between;
use crate::contested::Contested;
use crate::ordering::{Channel, Ordering, Warp};
use crate::shadow::{Shadow, Touch, words_of};

const MAX_CONFLICTS: usize = 4096;
const MAX_WARPS: usize = 1 << 19;
const RECORDS_BETWEEN_CLOCKS: u32 = 256;

/// A thread at an instruction.
#[derive(Clone, Copy, Debug)]
pub struct Accessor {
    /// By rank.
    pub block: u32,
    pub thread: u32,
    pub instruction: u32,
    pub kind: AccessKind,
}

#[derive(Clone, Copy, Debug)]
pub struct Conflict {
    pub between: Between,
    pub space: Space,
    pub span: Span,
    pub parties: [Accessor; 2],
    /// One is an atomic that holds only within its block.
    pub is_narrow: bool,
}

impl Conflict {
    /// From one party's warp to the other's.
    pub fn warps(&self) -> RangeInclusive<u32> {
        let [a, b] = self.parties.map(|party| party.thread / 32);
        a.min(b)..=a.max(b)
    }
}

pub struct Verdict {
    /// One for each pair of instructions and each kind of race, in order of time: the first of the nearest warps.
    pub conflicts: Vec<Conflict>,
    /// Time or room ran out.
    pub is_partial: bool,
    /// Some warp may have waited for another block.
    pub communicates: bool,
}

struct Examiner<'a> {
    journal: &'a Journal,
    grid: Dim3,
    cluster: Dim3,
    contested: Contested,
    guesses: FxHashSet<u32>,
    ordering: Ordering,
    shadow: Shadow,
    /// Those with a flag or an mbarrier in shared memory.
    flagged_blocks: FxHashSet<u32>,
    /// By block and global word: when an atomic there last gave a result. It has then come after all earlier ones, so
    /// the block that draws the last ticket may reset the counter.
    answers: FxHashMap<(u32, u64), u32>,
    /// By pair of acts, each with its time.
    conflicts: BTreeMap<([u32; 2], Between), (u32, Conflict)>,
    communicates: bool,
}

pub fn examine(journal: &Journal, launch: &Launch, budget: Budget) -> Verdict {
    let cluster =
        launch.cluster.or(journal.cluster).filter(|it| it.volume() > 0).unwrap_or(Dim3::new(1, 1, 1));
    let mut examiner = Examiner {
        journal,
        grid: launch.grid,
        cluster,
        contested: Contested::of(journal),
        guesses: crate::guesses::of(journal),
        ordering: Ordering::default(),
        shadow: Shadow::default(),
        flagged_blocks: FxHashSet::default(),
        answers: FxHashMap::default(),
        conflicts: BTreeMap::new(),
        communicates: false,
    };
    let ends: FxHashMap<_, _> = journal.records().map(|record| record.block).zip(1_u32..).collect();
    let mut is_partial = false;
    for (now, record) in (1..).zip(journal.records()) {
        let is_late = now % RECORDS_BETWEEN_CLOCKS == 0 && budget.is_overdue();
        if is_late || examiner.ordering.warps.len() == MAX_WARPS {
            is_partial = true;
            break;
        }
        examiner.follow(&record, now);
        if ends[&record.block] == now {
            examiner.shadow.forget(record.block);
        }
    }
    let mut conflicts: Vec<_> = examiner.conflicts.into_values().collect();
    conflicts.sort_by_key(|&(time, _)| time);
    Verdict {
        conflicts: conflicts.into_iter().map(|(_, conflict)| conflict).collect(),
        is_partial: is_partial || examiner.contested.is_partial || examiner.shadow.is_partial,
        communicates: examiner.communicates,
    }
}

impl Examiner<'_> {
    /// The block of this rank in `block`'s cluster.
    fn neighbour(&self, block: u32, rank: u32) -> u32 {
        if self.cluster.volume() == 1 {
            return block;
        }
        let (own, size, within) =
            (self.grid.index_of(block.into()), self.cluster, self.cluster.index_of(rank.into()));
        let (x, y, z) = (own.x - own.x % size.x, own.y - own.y % size.y, own.z - own.z % size.z);
        self.grid.rank_of(Dim3::new(x + within.x, y + within.y, z + within.z)) as u32
    }

    /// The block that owns it, if it is shared memory, and the address there.
    fn locate(&self, block: u32, location: Location) -> (Option<u32>, u64) {
        match location {
            Location::Global(address) => (None, address),
            Location::Shared { offset, owner } => {
                (Some(owner.map_or(block, |rank| self.neighbour(block, rank))), offset.into())
            }
        }
    }

    fn follow(&mut self, record: &Record<'_>, now: u32) {
        let (warp, block) = (self.ordering.warp_of(record), record.block);
        match record.event {
            MemoryEvent::Access { kind, space, semantics } => {
                self.access(warp, record, now, (kind, space, semantics))
            }
            MemoryEvent::Answer { space } => {
                for (_, entry) in record.entries() {
                    let place @ (owner, address) =
                        self.locate(block, self.journal.location(space, entry.address));
                    self.acquire(warp, place, entry.len);
                    let words = words_of(address, entry.len)
                        .filter(|&(word, _)| owner.is_none() && self.contested.has(word));
                    self.answers.extend(words.map(|(word, _)| ((block, word), now)));
                }
            }
            MemoryEvent::Signal { is_own } => {
                let mut places: Vec<_> = record.entries().map(|(_, entry)| entry.address as u32).collect();
                places.dedup();
                for address in places {
                    let (owner, offset) = self.locate(block, Location::shared(address, is_own));
                    self.flagged_blocks.extend(owner);
                    self.ordering.release(warp, channel(owner, offset / 4), now);
                }
            }
            MemoryEvent::Await => {
                for (_, entry) in record.entries() {
                    self.acquire(
                        warp,
                        self.locate(block, Location::shared(entry.address as u32, true)),
                        entry.len,
                    );
                }
            }
            MemoryEvent::ClusterArrive => {
                self.ordering.release(warp, Channel::Cluster(self.neighbour(block, 0)), now)
            }
            MemoryEvent::ClusterDepart => {
                self.ordering.acquire(warp, Channel::Cluster(self.neighbour(block, 0)))
            }
            _ => self.ordering.follow(warp, record, now),
        }
    }

    fn acquire(&mut self, warp: u32, (owner, address): (Option<u32>, u64), len: u32) {
        let block = self.ordering.warps[warp as usize].block;
        for (word, _) in words_of(address, len) {
            self.ordering.acquire(warp, channel(owner, word));
            if owner.is_none() {
                self.communicates = true;
                self.ordering.acquire(warp, Channel::GlobalIn(block, word));
            }
        }
    }

    fn access(
        &mut self,
        warp: u32,
        record: &Record<'_>,
        now: u32,
        how: (AccessKind, Option<Space>, AccessSemantics),
    ) {
        let ((kind, space, semantics), journal) = (how, self.journal);
        let is_guess = self.guesses.contains(&record.site);
        // The first store after a fence is taken for a flag, though often only its readers say volatile. Machine code
        // does not mark even them in shared memory, so there any load may poll it.
        let follows_fence = kind != AccessKind::Load
            && std::mem::take(&mut self.ordering.warps[warp as usize].has_just_fenced);
        let semantics = if follows_fence && semantics == AccessSemantics::Plain {
            AccessSemantics::Strong
        } else {
            semantics
        };
        let is_strong = matches!(
            semantics,
            AccessSemantics::Volatile
                | AccessSemantics::Strong
                | AccessSemantics::Narrow
                | AccessSemantics::Swap
        );
        let may_poll = journal.is_machine_code && self.flagged_blocks.contains(&record.block);
        if space == Some(Space::Global) && !is_strong && self.contested.is_empty() {
            return;
        }
        let mut touch = Touch {
            time: now,
            warp,
            lanes: 0,
            site: record.site,
            value: 0,
            bytes: 0,
            kind,
            semantics,
            is_flag: false,
            is_agreed: false,
        };
        for (lane, entry) in record.entries() {
            let place @ (owner, address) = match semantics {
                AccessSemantics::Bulk => {
                    self.locate(record.block, Location::shared(entry.address as u32, false))
                }
                _ => self.locate(record.block, journal.location(space, entry.address)),
            };
            touch.is_flag = follows_fence && journal.is_machine_code && owner.is_some() && !touch.is_copy();
            // In shared memory, volatile marks data as often as flags. A flag comes after a fence.
            let is_data = kind == AccessKind::Store
                && owner.is_some()
                && !self.ordering.warps[warp as usize].has_fenced();
            touch.semantics = match semantics {
                AccessSemantics::Volatile if is_data => AccessSemantics::Plain,
                _ if is_guess || semantics == AccessSemantics::Volatile => AccessSemantics::Strong,
                _ => semantics,
            };
            (touch.lanes, touch.value) = (1 << lane, entry.value);
            for (word, bytes) in words_of(address, entry.len) {
                if owner.is_some() || self.contested.has(word) {
                    self.touch(owner, word, Touch { bytes, ..touch });
                }
                let releases = kind != AccessKind::Load && is_strong;
                if releases && self.ordering.publish(warp, channel(owner, word)) {
                    self.flagged_blocks.extend(owner);
                }
            }
            if kind == AccessKind::Load && (is_strong || may_poll && owner.is_some()) {
                self.acquire(warp, place, entry.len);
            } else if let (AccessSemantics::Bulk, Some(owner)) = (semantics, owner) {
                let (_, mbarrier) = self.locate(record.block, Location::shared(entry.value, true));
                self.ordering.release_copy(warp, owner, mbarrier as u32, now);
            }
        }
    }

    fn touch(&mut self, owner: Option<u32>, word: u64, new: Touch) {
        let Some(cell) = self.shadow.cell(owner, word) else { return };
        let warps = &self.ordering.warps;
        cell.touch(new, warps, |old, lane| {
            let [earlier, later] = [old, &new].map(|it| &warps[it.warp as usize]);
            let between = match earlier.block == later.block {
                false => Between::Blocks,
                true if old.is_copy() && !is_waited_for(old, earlier) => Between::Copy,
                true if old.warp == new.warp => Between::Lanes,
                true => Between::Warps,
            };
            let has_seen = between == Between::Blocks
                && (old.kind, old.semantics) == (AccessKind::Atomic, AccessSemantics::Strong)
                && self.answers.get(&(later.block, word)).is_some_and(|&time| time > old.time);
            if has_seen && new.semantics != AccessSemantics::Narrow || self.conflicts.len() == MAX_CONFLICTS {
                return;
            }
            let party = |touch: &Touch, warp: &Warp, lane: u32| Accessor {
                block: warp.block,
                thread: 32 * warp.index + lane,
                instruction: self.journal.sites[touch.site as usize].instruction,
                kind: touch.kind,
            };
            let (bytes, pair) = (old.bytes & new.bytes, [old.site.min(new.site), old.site.max(new.site)]);
            let known = self.conflicts.get(&(pair, between));
            let is_nearer = |known: &Conflict| {
                between == Between::Warps
                    && earlier.index.abs_diff(later.index) < known.warps().count() as u32 - 1
            };
            if known.is_none_or(|(_, known)| is_nearer(known)) {
                let conflict = Conflict {
                    between,
                    space: if owner.is_some() { Space::Shared } else { Space::Global },
                    span: Span::new(4 * word + u64::from(bytes.trailing_zeros()), bytes.count_ones().into()),
                    parties: [party(old, earlier, lane), party(&new, later, new.lanes.trailing_zeros())],
                    is_narrow: [old.semantics, new.semantics].contains(&AccessSemantics::Narrow),
                };
                self.conflicts.insert((pair, between), (known.map_or(new.time, |it| it.0), conflict));
            }
        });
    }
}

fn is_waited_for(copy: &Touch, warp: &Warp) -> bool {
    copy.semantics == AccessSemantics::Copy && warp.end_of_copy(copy.time).is_some()
}

fn channel(owner: Option<u32>, word: u64) -> Channel {
    owner.map_or(Channel::Global(word), |block| Channel::Shared(block, word as u32 / 2))
}
