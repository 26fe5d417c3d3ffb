//! A copy or memset on a stream that nothing waits for is unordered with all later work, as cuDNN's first one is in
//! PyTorch. One sweep for its bytes then settles thousands of pairs, each of which would take a probed run.

use std::collections::{BTreeMap, BTreeSet};

use rewarp_replayer::{Budget, Error as Replay, Session, Watched};
use rewarp_trace::{Event, KernelId};

use super::pairs::{Kind, Work};
use crate::{Report, Result};

/// With fewer kinds of pair, probing each is quicker.
const MANY_KINDS: usize = 16;

fn launched(work: &Work) -> Option<KernelId> {
    if let Event::Launch(launch) = &work.event { Some(launch.kernel) } else { None }
}

/// The accesses that would conflict with it.
fn conflicting(event: &Event) -> Option<Vec<Watched>> {
    let (read, written) = match *event {
        Event::Copy { to, from, .. } => (Some(from), to),
        Event::Write { to, .. } | Event::Fill { to, .. } => (None, to),
        _ => return None,
    };
    let read = read.map(|it| Watched { span: it.bounds(), reads: false, writes: true });
    Some(read.into_iter().chain([Watched { span: written.bounds(), reads: true, writes: true }]).collect())
}

/// Takes out the kinds whose kernel never touches such bytes, and gives how many pairs they had.
pub fn dismiss(
    session: &mut Session,
    kinds: &mut Vec<Kind>,
    budget: Budget,
    report: &mut Report,
) -> Result<u64> {
    let mut by_first = BTreeMap::<_, Vec<&Kind>>::new();
    for kind in kinds.iter() {
        let (first, second) = &kind.samples[0];
        if launched(second).is_some() && kind.has_one_first() {
            by_first.entry(first.at).or_default().push(kind);
        }
    }
    let mut users = BTreeMap::new();
    for (at, kinds) in by_first.into_iter().filter(|(_, kinds)| kinds.len() >= MANY_KINDS) {
        let last = kinds.iter().map(|kind| kind.last_launch).max().unwrap_or(at.launch);
        users
            .extend(kernels_using(session, &kinds[0].samples[0].0, last, budget, report)?.map(|it| (at, it)));
    }
    let is_apart = |kind: &mut Kind| {
        let (first, second) = &kind.samples[0];
        kind.has_one_first()
            && users.get(&first.at).zip(launched(second)).is_some_and(|(users, it)| !users.contains(&it))
    };
    Ok(kinds.extract_if(.., is_apart).map(|kind| kind.count).sum())
}

/// Among the launches after `work`, up to `last`. `None` if the sweep cannot tell.
fn kernels_using(
    session: &mut Session,
    work: &Work,
    last: u64,
    budget: Budget,
    report: &mut Report,
) -> Result<Option<BTreeSet<KernelId>>> {
    let Some(watched) = conflicting(&work.event) else { return Ok(None) };
    let (mut events, mut kernels) =
        (session.position(work.at.launch, false)?..session.position(last, true)?, BTreeSet::new());
    while !events.is_empty() {
        if session.has_used_up(&budget) {
            return Ok(None);
        }
        let touches = match session.last_touches(events, &watched) {
            Err(
                Replay::Unreachable { .. } | Replay::NotKept(_) | Replay::NeedsGpu(_) | Replay::Probes(_),
            ) => return Ok(None),
            touches => touches?,
        };
        touches.caveats.into_iter().for_each(|caveat| {
            report.limit(work.at.launch, format!("its streams were compared by a sweep, and {caveat}"))
        });
        for touch in touches.found {
            if let Event::Launch(launch) = touch.event {
                kernels.insert(launch.kernel);
            }
        }
        events = touches.rest;
    }
    Ok(Some(kernels))
}
