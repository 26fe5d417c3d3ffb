//! Finds in a history where one warp overtook another.

use rewarp_trace::History;
use rewarp_trace::history::{Access, AccessKind, Space};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::shadow::words_of;

/// Only so many stores to one word between two barriers are looked at.
const STORES_A_WORD: usize = 8;

/// A load, and another warp's store to the same place between the same barriers, that came in the other order than
/// if all warps had kept step. Each is a thread's rank and its step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Overtaking {
    pub load: (u32, u32),
    pub store: (u32, u32),
    /// The store came first, and the load got its value. Otherwise the load came too early to get it.
    pub is_overwritten: bool,
}

/// An access with its thread's rank, and the number of barriers before it.
type Placed<'a> = (u32, u32, &'a Access);

fn accesses<'a>(
    history: &'a History,
    racing: &'a FxHashSet<u32>,
    kind: AccessKind,
) -> impl Iterator<Item = Placed<'a>> {
    (0..).zip(&history.threads).flat_map(move |(rank, thread)| {
        let is_barrier = |index: u32| history.code.instructions[index as usize].barrier;
        let barriers: Vec<u32> =
            (0..).zip(&thread.steps).filter(|it| is_barrier(*it.1)).map(|it| it.0).collect();
        let chosen = thread.accesses.iter().filter(move |access| {
            access.kind == kind
                && matches!(access.space, Space::Global | Space::Shared)
                && racing.contains(&thread.steps[access.step as usize])
        });
        chosen.map(move |access| (rank, barriers.partition_point(|&step| step < access.step) as u32, access))
    })
}

fn keys((_, barriers, access): Placed<'_>) -> impl Iterator<Item = (u32, Space, u64)> {
    let words = access.span.into_iter().flat_map(|span| words_of(span.start, span.len as u32));
    words.map(move |(word, _)| (barriers, access.space, word))
}

/// The earliest, among accesses of these instructions.
pub fn first(history: &History, racing: &FxHashSet<u32>) -> Option<Overtaking> {
    let mut stores = FxHashMap::<_, Vec<Placed<'_>>>::default();
    for store in accesses(history, racing, AccessKind::Store) {
        for key in keys(store) {
            let known = stores.entry(key).or_default();
            known.extend((known.len() < STORES_A_WORD).then_some(store));
        }
    }
    let pairs = accesses(history, racing, AccessKind::Load).flat_map(|load| {
        keys(load).filter_map(|key| stores.get(&key)).flatten().map(move |&store| (load, store))
    });
    let found = pairs.filter_map(|((loader, _, load), (storer, _, store))| {
        let agrees =
            (load.span == store.span).then(|| load.value.zip(store.value)).flatten().map(|(a, b)| a == b);
        let is_overwritten = store.step > load.step && store.ended < load.began && agrees != Some(false);
        let is_early = store.step < load.step && store.began > load.ended && agrees != Some(true);
        let overtaking =
            Overtaking { load: (loader, load.step), store: (storer, store.step), is_overwritten };
        (loader / 32 != storer / 32 && (is_overwritten || is_early)).then_some((load.began, overtaking))
    });
    found.min_by_key(|&(time, _)| time).map(|(_, overtaking)| overtaking)
}
