//! A block's accesses to global and shared memory, by address.

use rewarp_trace::Span;
use rewarp_trace::history::{Access, Space};
use rustc_hash::FxHashMap;

use crate::Block;

/// An access that touches more units than this is kept with those whose address is not known.
const MAX_UNITS: u64 = 1 << 16;

/// A thread's rank, and an index into its accesses.
pub type AccessId = (u32, u32);

pub struct AccessIndex {
    /// Memory is divided into units of so many bytes.
    unit: u64,
    /// By space and by the unit's number; `None` for accesses that may be anywhere.
    lists: FxHashMap<(Space, Option<u64>), Vec<AccessId>>,
}

impl AccessIndex {
    /// Of the accesses that `is_wanted` accepts, with their thread's rank. Small units make look-ups faster, and
    /// the index slower to build.
    pub fn new(block: &Block, unit: u64, is_wanted: impl Fn(u32, &Access) -> bool) -> Self {
        let mut lists = FxHashMap::<_, Vec<_>>::default();
        for (rank, thread) in (0..).zip(&block.capture.history.threads) {
            for (nth, access) in (0..).zip(&thread.accesses) {
                let mut add = |number| lists.entry((access.space, number)).or_default().push((rank, nth));
                match access.span.filter(|span| span.len / unit <= MAX_UNITS) {
                    _ if !matches!(access.space, Space::Global | Space::Shared)
                        || !is_wanted(rank, access) => {}
                    Some(span) => span.pieces(unit).for_each(|piece| add(Some(piece.start / unit))),
                    None => add(None),
                }
            }
        }
        AccessIndex { unit, lists }
    }

    /// Puts each list in the order in which its accesses began. Until then they are by thread, and then by step.
    pub fn by_time(mut self, block: &Block) -> Self {
        for list in self.lists.values_mut() {
            list.sort_by_key(|&id| (block.access(id).began, block.access(id).step, id.0));
        }
        self
    }

    /// Lists that have every access to these bytes, and some to their neighbours. One may be in several lists.
    pub fn near(&self, space: Space, span: Span) -> impl Iterator<Item = &[AccessId]> {
        let numbers = span.pieces(self.unit).map(|piece| Some(piece.start / self.unit)).chain([None]);
        numbers.filter_map(move |number| self.lists.get(&(space, number)).map(Vec::as_slice))
    }
}

impl Block {
    pub fn access(&self, (rank, nth): AccessId) -> &Access {
        &self.capture.history.threads[rank as usize].accesses[nth as usize]
    }
}
