//! The plain loads that begin loops of compare-and-swap, as `atomicAdd` of a float in shared memory is one. What they
//! get is only a guess, so they may run beside atomics.

use rewarp_replayer::journal::{AccessSemantics, Journal, MemoryEvent};
use rewarp_trace::history::AccessKind;
use rustc_hash::{FxHashMap, FxHashSet};

/// The compiler may move a few other loads in between.
const RECENT_LOADS: usize = 4;

/// The sites that are at some time a warp's last load of a word before it swaps that.
pub fn of(journal: &Journal) -> FxHashSet<u32> {
    let (mut guesses, mut recent) = (FxHashSet::default(), FxHashMap::<_, Vec<_>>::default());
    if !journal
        .sites
        .iter()
        .any(|site| matches!(site.event, MemoryEvent::Access { semantics: AccessSemantics::Swap, .. }))
    {
        return guesses;
    }
    for record in journal.records() {
        let MemoryEvent::Access { kind, space, semantics } = record.event else { continue };
        let loads = recent.entry((record.block, record.warp)).or_default();
        if kind == AccessKind::Load {
            loads.truncate(RECENT_LOADS - 1);
            loads.insert(0, (record, space));
        } else if let Some((lane, swap)) =
            record.entries().next().filter(|_| semantics == AccessSemantics::Swap)
        {
            let word = |space, address: u64| journal.location(space, address & !3).address();
            let last = loads.iter().find(|(load, of_load)| {
                load.entries().any(|(own, entry)| {
                    own == lane && word(*of_load, entry.address) == word(space, swap.address)
                })
            });
            guesses.extend(last.map(|(load, _)| load.site));
        }
    }
    guesses
}
