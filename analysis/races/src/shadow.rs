//! The latest accesses to each word of memory, and which of them a new access races with.

use rewarp_replayer::journal::AccessSemantics;
use rewarp_trace::history::AccessKind::{self, Load, Store};
use rustc_hash::FxHashMap;

use crate::ordering::{Warp, copier};

pub const PAGE_WORDS: usize = 16;
/// Forgetting an access can hide a race, but the accesses that stay nearly always show the same one.
const KEPT: usize = 4;
/// About 250 MiB.
const MAX_PAGES: usize = 1 << 17;
/// No copy is longer than shared memory.
const MAX_LEN: u32 = 1 << 18;

/// Some lanes' access to one word.
#[derive(Clone, Copy)]
pub struct Touch {
    pub time: u32,
    pub warp: u32,
    pub lanes: u32,
    pub site: u32,
    pub value: u32,
    /// A mask.
    pub bytes: u8,
    pub kind: AccessKind,
    pub semantics: AccessSemantics,
    /// A store that any load may poll.
    pub is_flag: bool,
    /// Another thread stored the same, with no ordering between the two.
    pub is_agreed: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Cell {
    touches: [Option<Touch>; KEPT],
    /// The warps that have stored the agreed value, by the low bits of their numbers. Their loads get it in any order.
    agreeing: u32,
}

type Pages = FxHashMap<u64, Box<[Cell; PAGE_WORDS]>>;

#[derive(Default)]
pub struct Shadow {
    /// By block; `None` for global memory.
    spaces: FxHashMap<Option<u32>, Pages>,
    pages: usize,
    /// Some words found no room.
    pub is_partial: bool,
}

/// Each word that an access touches, with the mask of its bytes there.
pub fn words_of(address: u64, len: u32) -> impl Iterator<Item = (u64, u8)> {
    let end = address.saturating_add(len.min(MAX_LEN).into());
    (address / 4..end.div_ceil(4)).map(move |word| {
        let (first, last) = (address.saturating_sub(4 * word), (end - 4 * word).min(4));
        (word, (1 << last) - (1 << first))
    })
}

impl Shadow {
    pub fn cell(&mut self, block: Option<u32>, word: u64) -> Option<&mut Cell> {
        let (pages, number) = (self.spaces.entry(block).or_default(), word / PAGE_WORDS as u64);
        if self.pages == MAX_PAGES && !pages.contains_key(&number) {
            self.is_partial = true;
            return None;
        }
        let page = pages.entry(number).or_insert_with(|| {
            self.pages += 1;
            Box::default()
        });
        Some(&mut page[word as usize % PAGE_WORDS])
    }

    pub fn forget(&mut self, block: u32) {
        self.pages -= self.spaces.remove(&Some(block)).map_or(0, |pages| pages.len());
    }
}

impl Touch {
    pub fn is_copy(&self) -> bool {
        matches!(self.semantics, AccessSemantics::Copy | AccessSemantics::Bulk)
    }

    /// Whether the two need an ordering.
    fn conflicts_with(&self, other: &Touch, warps: &[Warp]) -> bool {
        let is_coherent = |it: &Touch| match it.semantics {
            AccessSemantics::Narrow => warps[self.warp as usize].block == warps[other.warp as usize].block,
            semantics => it.is_flag || matches!(semantics, AccessSemantics::Strong | AccessSemantics::Swap),
        };
        let allows = |load: &Touch, it: &Touch| load.kind == Load && (it.kind == Load || it.is_flag);
        !(allows(self, other) || allows(other, self) || is_coherent(self) && is_coherent(other))
    }

    /// Those of its lanes whose access is not ordered before `new`, which is one lane's.
    fn unordered_lanes(&self, new: &Touch, warps: &[Warp]) -> u32 {
        let (own, theirs) = (&warps[self.warp as usize], &warps[new.warp as usize]);
        let (agent, time) = match self.semantics {
            AccessSemantics::Bulk => (copier(self.value), Some(self.time)),
            AccessSemantics::Copy => (own.index as usize, own.end_of_copy(self.time)),
            _ => (own.index as usize, Some(self.time)),
        };
        match time {
            Some(time) if theirs.has_seen(own.block, agent, time) => 0,
            Some(time) if self.warp == new.warp && self.semantics != AccessSemantics::Bulk => {
                self.lanes & !theirs.lanes_met_since(time, new.lanes.trailing_zeros())
            }
            _ => self.lanes,
        }
    }

    fn stores_as(&self, other: &Touch) -> bool {
        [self.kind, other.kind] == [Store; 2] && (self.value, self.bytes) == (other.value, other.bytes)
    }

    /// Whether all that races with an access that is ordered before this one races with this one too.
    fn supersedes(&self, old: &Touch) -> bool {
        let is_plain =
            matches!(self.semantics, AccessSemantics::Plain | AccessSemantics::Copy | AccessSemantics::Bulk)
                && !self.is_flag;
        old.bytes & !self.bytes == 0
            && (self.kind != Load || old.kind == Load)
            && (is_plain || self.semantics == old.semantics)
    }

    fn warp_bit(&self) -> u32 {
        1 << (self.warp % 32)
    }
}

impl Cell {
    /// `race` is told each earlier access that `new` races with, and one of its lanes.
    pub fn touch(&mut self, mut new: Touch, warps: &[Warp], mut race: impl FnMut(&Touch, u32)) {
        let mut unordered = [0; KEPT];
        for (kept, lanes) in self.touches.iter_mut().zip(&mut unordered) {
            let Some(old) = kept.as_mut().filter(|old| old.bytes & new.bytes != 0) else { continue };
            *lanes = old.unordered_lanes(&new, warps);
            if *lanes != 0 && old.stores_as(&new) {
                (old.is_agreed, new.is_agreed, *lanes) = (true, true, 0);
                self.agreeing |= old.warp_bit() | new.warp_bit();
            } else if *lanes == 0 && new.supersedes(old) {
                *kept = None;
            }
        }
        if new.kind != Load && !new.is_agreed {
            self.agreeing = 0;
        }
        let is_settled = |load: &Touch, store: &Touch| {
            load.kind == Load && store.is_agreed && self.agreeing & load.warp_bit() != 0
        };
        for (old, lanes) in self.touches.iter().zip(unordered).filter(|&(_, lanes)| lanes != 0) {
            let is_race = |old: &&Touch| {
                old.conflicts_with(&new, warps) && !is_settled(old, &new) && !is_settled(&new, old)
            };
            old.iter().filter(is_race).for_each(|old| race(old, lanes.trailing_zeros()));
        }
        self.keep(new);
    }

    fn keep(&mut self, new: Touch) {
        let is_twin = |old: &&mut Touch| {
            (old.time, old.bytes) == (new.time, new.bytes) && (new.kind != Store || old.value == new.value)
        };
        if let Some(twin) = self.touches.iter_mut().flatten().find(is_twin) {
            twin.lanes |= new.lanes;
            return;
        }
        // Stores are worth most, and then the accesses of other warps.
        let worth = |kept: &&mut Option<Touch>| {
            kept.map(|old| (old.kind != Load && new.kind == Load, old.warp != new.warp, old.time))
        };
        if let Some(least) = self.touches.iter_mut().min_by_key(worth) {
            *least = Some(new);
        }
    }
}
