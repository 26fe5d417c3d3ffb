//! Races between the host's accesses to managed memory and launches that it had not waited for. The trace has the host's
//! first load and first store on each page after each piece of work, and so has no more than those to compare.

use std::collections::VecDeque;
use std::rc::Rc;

use rewarp_origin::Spot;
use rewarp_replayer::Budget;
use rewarp_trace::api_log::{ApiLog, CallSite, HostAccessKind};
use rewarp_trace::happens_before::HappensBefore;
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{Event, Order, Position, Span, SpanSet, Trace};
use rustc_hash::FxHashMap;

use super::pairs::Work;
use super::{EXTRA_LAUNCHES, PairSearch, first_common, place_in_run};
use crate::{Between, Race, Result, Side};

/// An access is paired with this many launches, the latest. Repeats of one launch count once.
const MAX_RIVALS: usize = 64;
const MAX_KINDS: usize = 1 << 12;
/// Of the pairs with one line of the host's and one kernel, these many are kept, and then ever fewer.
const FIRST_SAMPLES: u64 = 64;
const HOST_PAGE: u64 = 4096;

#[derive(Clone, Copy)]
struct Access {
    at: Position,
    address: u64,
    is_store: bool,
    call: Option<CallSite>,
}

#[derive(Default)]
struct Unordered {
    pairs: Vec<(Rc<Work>, Access)>,
    count: u64,
    /// Memory that the host may have used for signals while a launch ran.
    shared: SpanSet,
}

fn find(trace: &Trace, only: Option<u64>) -> Result<Unordered> {
    let (mut happens_before, mut found) = (HappensBefore::default(), Unordered::default());
    let (mut unfinished, mut kinds) = (VecDeque::<Rc<Work>>::new(), FxHashMap::default());
    let (mut has_managed, live) = (false, trace.live_events(trace.start())?);
    let before = live.into_iter().map(|event| Ok((trace.start(), event)));
    for item in before.chain(trace.lean_events(0)) {
        let (at, event) = item?;
        match (happens_before.follow(&event), event) {
            (Some(stamp), event @ Event::Launch(_))
                if has_managed
                    && only.is_none_or(|it| it == at.launch)
                    && trace.hole_at(at.event).is_none() =>
            {
                let work = Work::new(trace, at, event, stamp);
                unfinished.retain(|it| it.identity != work.identity || it.stamp.lane != work.stamp.lane);
                unfinished.truncate(MAX_RIVALS - 1);
                unfinished.push_front(Rc::new(work));
            }
            // The function may tell the host that the stream has got there.
            (_, Event::Order(Order::HostFunction(stream))) => {
                happens_before.order(Order::StreamFinished(stream))
            }
            (_, Event::Map { span, kind: rewarp_trace::MemoryKind::Pinned }) => found.shared.insert(span),
            (_, Event::ApiLog(ApiLog::HandedOver(_))) => has_managed = true,
            (_, Event::ApiLog(ApiLog::HostAccess { address, kind, call })) => {
                unfinished.retain(|it| it.stamp.step > happens_before.finished(it.stamp.lane));
                if !unfinished.is_empty() {
                    found.shared.insert(Span::new(address, 1).rounded_out(HOST_PAGE));
                }
                let access = Access { at, address, is_store: kind == HostAccessKind::Store, call };
                for work in unfinished.iter().filter(|_| kind != HostAccessKind::Atomic) {
                    let (key, is_full) =
                        ((call.map(|it| it.site), kind, work.family), kinds.len() == MAX_KINDS);
                    found.count += 1;
                    if !is_full || kinds.contains_key(&key) {
                        let count: &mut u64 = kinds.entry(key).or_default();
                        *count += 1;
                        let is_kept = *count <= FIRST_SAMPLES || count.is_power_of_two();
                        found.pairs.extend(is_kept.then(|| (work.clone(), access)));
                    }
                }
            }
            _ => {}
        }
    }
    found.pairs.sort_by_cached_key(|(work, access)| work.remoteness_from(&[access.address]));
    Ok(found)
}

pub fn examine(search: &mut PairSearch, only: Option<u64>, budget: &Budget) -> Result<()> {
    let Unordered { pairs, mut count, shared } = find(search.session.trace(), only)?;
    let most_launches = search.footprints.len() + EXTRA_LAUNCHES;
    for (work, access) in pairs {
        let is_affordable = search.footprints.len() < most_launches && !search.session.has_used_up(budget);
        if is_affordable || search.footprints.contains_key(&work.identity) {
            examine_pair(search, &work, access, &shared)?;
            count -= 1;
        }
    }
    search.report.unexamined.extend((count > 0).then(|| {
        format!("{count} unordered pairs of a launch and an access of the host's to managed memory were not compared.")
    }));
    Ok(())
}

fn examine_pair(search: &mut PairSearch, work: &Work, access: Access, shared: &SpanSet) -> Result<()> {
    let Some(footprint) = search.footprint(work)? else { return Ok(()) };
    let span = Span::new(access.address, 1);
    let writes = footprint.stores.covers(span) || footprint.atomics.covers(span);
    if !(writes || access.is_store && footprint.loads.covers(span)) {
        return Ok(());
    }
    if [&footprint.atomics, &footprint.polls].into_iter().any(|it| first_common(shared, it).is_some()) {
        let what =
            "managed memory that it shares with the host, which it may signal to through atomics or flags";
        search.report.limit(work.at.launch, what);
        return Ok(());
    }
    let kind = if access.is_store { AccessKind::Store } else { AccessKind::Load };
    let description = format!("the host, {}", place_in_run(search.session, access.at.launch)?);
    let second =
        Side { kind, spot: Spot::Event { description, launch: access.at.launch, call: access.call } };
    // A loop over the pages of one array makes the same race on each.
    let is_known = |race: &Race| {
        let is_same_launch = matches!(&race.first.spot, Spot::Thread(it) if it.launch == work.at.launch);
        is_same_launch && race.second.is_at(&second)
    };
    if !search.report.races.iter().any(is_known)
        && let Some(first) = search.side(work, span, writes)?
    {
        let note = Some("The host had not waited for the launch.".into());
        search.report.add(Race {
            between: Between::Managed,
            space: Space::Global,
            span,
            first,
            second,
            note,
        });
    }
    Ok(())
}
