//! The first instruction of the run that made a wanted value.
//!
//! Correct code makes NaNs and infinities too, and throws them away: a division does so before it takes its slow
//! path. So a value counts only if it is stored. A sweep finds launches that store its bits, and their histories
//! tell whether floating-point arithmetic made those.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use rewarp_isa::dataflow::{Kind, Special, decoded_instructions};
use rewarp_replayer::{Found, RunPosition, Search, Tap, Work};
use rewarp_trace::history::{Fidelity, Space};
use rewarp_trace::returns::Returns;
use rewarp_trace::{Data, Dim3, Event, KernelId, Position, Span, Trace, TriggerCause, has_nan};
use serde::Serialize;

use crate::block::{At, Block};
use crate::chain::Cursor;
use crate::flow::{From, Node, Part};
use crate::path::Step;
use crate::taps::{Taps, outcomes, stored_as};
use crate::value::{Float, Type, Value, Wanted};
use crate::{Chain, Result, Tracer};

const EXAMINED_BLOCKS: usize = 4;
const TRAILS_FOR_EACH_STORE: usize = 64;
/// After this many launches of a kernel have been examined in vain, the instructions that led to that are no
/// longer watched.
const FALSE_ALARMS: u32 = 6;
/// Once a NaN from outside has been computed with, this many more launches are examined for one that is made.
const ALARMS_AFTER_INHERITED: u32 = 8;
const EVENTS_BEFORE_SYMPTOM: u64 = 1 << 21;
const READS_AFTER_SYMPTOM: usize = 1024;
const MAX_HOPS: usize = 10;
const CHAIN_WORK: Work = Work::seconds(3);

#[derive(Clone, Debug, Default, Serialize)]
pub struct Finding {
    pub first: Option<First>,
    /// Why there may be an earlier one.
    pub notes: Vec<String>,
    /// Replay differs from the recording in a way that can hide one.
    pub is_unsure: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct First {
    /// Its first link is the instruction.
    pub chain: Chain,
    /// Otherwise no instruction made the value, and this one is the first to compute with it, or to store an integer.
    pub is_made: bool,
    /// How many threads did the same there, and in how many blocks, if that is known.
    pub threads: Option<(u64, u64)>,
    /// Where the launch stored it: how many values, between which addresses, and the size of each.
    pub stored: Option<(u64, Span, u8)>,
    /// The nearest pointer under those addresses among the launch's parameters.
    pub argument: Option<u64>,
}

struct Suspect {
    block: Rc<Block>,
    step: Step,
    is_made: bool,
    /// Of the stored values.
    size: u8,
    stores: Found,
    /// Where the launch left a NaN, if only an experiment can tell what went into it.
    result: Option<(Span, Value)>,
}

struct Watch {
    taps: Taps,
    /// Launches that were examined in vain. From the first on, a launch must also have a wanted result.
    alarms: u32,
}

impl Watch {
    fn sweeping(&self) -> Vec<Tap> {
        match (self.alarms, &self.taps) {
            (_, Taps { results, has_hidden_results: false, .. }) if results.is_empty() => Vec::new(),
            (0, taps) | (..=FALSE_ALARMS, taps @ Taps { has_hidden_results: true, .. }) => {
                taps.stores.clone()
            }
            (_, taps) if taps.stores.is_empty() || taps.results.is_empty() => Vec::new(),
            (_, taps) => [&taps.stores[..], &taps.results].concat(),
        }
    }
}

impl Tracer<'_> {
    /// Costs a replay of the run up to the answer.
    pub fn find(&mut self, wanted: Wanted) -> Result<Finding> {
        let mut found = Finding::default();
        found.notes.extend(rewarp_replayer::describe_holes(self.session.trace()));
        for stretch in Vec::from_iter(self.session.trace().stretches()) {
            let events = RunPosition::at_rest(stretch.start)..RunPosition::at_rest(stretch.end);
            let Finding { first, notes, is_unsure } =
                self.find_among(events, wanted, ALARMS_AFTER_INHERITED)?;
            found.notes.extend(Vec::from_iter(notes.into_iter().filter(|it| !found.notes.contains(it))));
            found.is_unsure |= is_unsure;
            if first.is_some() {
                return Ok(Finding { first, ..found });
            }
        }
        Ok(found)
    }

    /// The NaN that the program met. The search begins where it last read a clean value, and then with the tail, which
    /// is the only part of a drifting run that replays exactly.
    pub(crate) fn find_nan(&mut self) -> Result<Finding> {
        let triggers = self.session.trace().triggers()?;
        let symptom = triggers.iter().find(|it| it.cause == TriggerCause::Nan).or(triggers.last());
        let nan = symptom.filter(|it| it.cause == TriggerCause::Nan);
        let end = nan.map_or(self.session.trace().catalog().end, |it| it.at);
        let since_clean_read = self.find_since_clean_read(end)?;
        if let Some((finding, true)) = since_clean_read {
            return Ok(finding);
        }
        let trace = self.session.trace();
        if let Some(tail) = symptom.and_then(|it| it.tail).filter(|it| it.start > trace.start()) {
            let end = self.session.position(tail.end - 1, true)?;
            let mut finding =
                self.find_among(RunPosition::at_rest(tail.start)..end, Wanted::Nan, ALARMS_AFTER_INHERITED)?;
            let is_sure =
                |it: &First| it.is_made && it.chain.diverged.iter().all(|it| it.0 < tail.start.launch);
            if finding.first.as_ref().is_some_and(is_sure) {
                let note = format!("the search began at launch {}, where the tail does", tail.start.launch);
                finding.notes.push(note);
                return Ok(finding);
            }
        }
        since_clean_read.map_or_else(|| self.find(Wanted::Nan), |(finding, _)| Ok(finding))
    }

    /// NaNs from before a clean value have died out, unless the first one after it is inherited. Then the search goes
    /// back ever further, so its cost depends on the distance to the cause. It also gives whether replay is exact there.
    fn find_since_clean_read(&mut self, before: Position) -> Result<Option<(Finding, bool)>> {
        let Some((symptom, clean)) = reads_before(self.session.trace(), before)? else { return Ok(None) };
        let end = self.session.place_of(symptom)?;
        let earliest = self.session.stretch_around(end).start;
        for read in std::iter::successors(Some(1), |back| Some(4 * back))
            .map_while(|back| clean.iter().nth_back(back - 1))
        {
            let start = self.session.place_of(*read)?;
            if start < earliest {
                break;
            }
            let mut finding = self.find_among(start..end, Wanted::Nan, 0)?;
            if let Some(first) = finding.first.as_ref().filter(|it| it.is_made) {
                let is_exact = first.chain.diverged.iter().all(|it| it.0 < start.launch);
                finding.notes.push(format!(
                    "the search began at launch {}, where the program had read no NaN yet",
                    start.launch
                ));
                return Ok(Some((finding, is_exact)));
            }
        }
        Ok(None)
    }

    /// Whether the recording shows that it had no such NaN, although replay has.
    fn is_invented(&mut self, suspect: &Suspect) -> Result<bool> {
        let capture = &suspect.block.capture;
        if !matches!(capture.fidelity, Fidelity::Diverged(_)) {
            return Ok(false);
        }
        Ok(self.session.trust_of_all(capture.launch, true)?.iter().any(|(_, trust)| trust.has_odd_nan))
    }

    /// `patience` is how many more launches are examined after one that inherits a NaN.
    fn find_among(
        &mut self,
        mut events: Range<RunPosition>,
        wanted: Wanted,
        mut patience: u32,
    ) -> Result<Finding> {
        let (mut notes, mut watches) = (Chain::default(), BTreeMap::new());
        let mut refusal = None;
        let kernels: Vec<_> = self.session.kernels_among(&events)?;
        for (&kernel, listing) in kernels.iter().zip(self.session.listings(&kernels)?) {
            match listing {
                Ok(code) => drop(watches.insert(
                    kernel,
                    Watch { taps: Taps::new(&code, &decoded_instructions(&code), wanted), alarms: 0 },
                )),
                Err(_) if self.session.trace().catalog().kernel(kernel).launches == 0 => {}
                Err(error @ (rewarp_replayer::Error::Probes(_) | rewarp_replayer::Error::NeedsGpu(_))) => {
                    notes.note(format!("{} is not searched: {error}", self.name(kernel)));
                    refusal = Some(error);
                }
                Err(error) => return Err(error.into()),
            }
        }
        let (mut best, mut is_unsure) = (None::<Suspect>, false);
        while !events.is_empty()
            && !best.as_ref().is_some_and(|it| it.is_made || wanted != Wanted::Nan || patience == 0)
        {
            let taps: BTreeMap<_, _> =
                watches.iter().map(|(&kernel, watch)| (kernel, watch.sweeping())).collect();
            if taps.values().all(Vec::is_empty) {
                break;
            }
            let touches = self.session.first_tapped(events, taps)?;
            touches.caveats.into_iter().for_each(|caveat| notes.note(caveat));
            (events, is_unsure) = (touches.rest, is_unsure || touches.has_diverged);
            let Some(touch) = touches.found.first() else { break };
            let Event::Launch(launch) = &touch.event else {
                // The kernels of a conditional node have no numbers, so they have no histories.
                let mut is_new = false;
                for watch in watches.values_mut().filter(|watch| watch.alarms == 0) {
                    (watch.alarms, is_new) = (1, true);
                }
                if is_new {
                    events.start = touch.at;
                    continue;
                }
                notes.note(format!(
                    "the search stopped at {touch}, which may make one and cannot be examined"
                ));
                break;
            };
            let Some(watch) = watches.get_mut(&launch.kernel) else { continue };
            let (suspect, fired) = self.examine(touch.at.launch, &watch.taps, wanted)?;
            if wanted == Wanted::Nan
                && suspect.as_ref().map(|it| self.is_invented(it)).transpose()? == Some(true)
            {
                let checkpoints =
                    self.session.trace().catalog().hash_points.iter().filter(|it| it.checkpoint);
                let next =
                    checkpoints.map(|it| RunPosition::at_rest(it.at)).find(|at| at.rank > touch.at.rank);
                (events.start, is_unsure) = (next.map_or(events.end, |at| at.min(events.end)), true);
                notes.note("where replay has NaNs that the recording contradicts, the search went on at the next checkpoint".into());
                continue;
            }
            patience -= u32::from(best.is_some());
            watch.alarms += 1;
            if watch.alarms > FALSE_ALARMS
                && !watch.taps.results.is_empty()
                && suspect.as_ref().is_none_or(|it| !it.is_made)
            {
                watch.taps.results.retain(|tap| !fired.is_empty() && !fired.contains(&tap.instruction));
                let name = self.name(launch.kernel);
                notes.note(format!("some instructions of {name} kept having such results to no effect, and were not watched after launch {}", touch.at.launch));
            }
            best = better(best, suspect);
        }
        if let Some(error) = refusal.filter(|it| {
            best.is_none() && (watches.is_empty() || matches!(it, rewarp_replayer::Error::NeedsGpu(_)))
        }) {
            return Err(error.into());
        }
        let first = best.map(|suspect| self.describe(suspect, wanted)).transpose()?;
        Ok(Finding { first, notes: notes.notes, is_unsure })
    }

    fn name(&self, kernel: KernelId) -> String {
        rewarp_image::debug::short_name(&self.session.trace().catalog().kernel(kernel).name)
    }

    /// Also gives the instructions that had a wanted result.
    fn examine(
        &mut self,
        launch: u64,
        taps: &Taps,
        wanted: Wanted,
    ) -> Result<(Option<Suspect>, BTreeSet<u32>)> {
        let results = self.session.search(launch, &Search::new(taps.results.clone()))?;
        let fired = results.hits.iter().map(|hit| hit.instruction).collect();
        if results.total == 0 && !taps.has_hidden_results && wanted != Wanted::Nan {
            return Ok((None, fired));
        }
        let stores = self.session.search(launch, &Search::new(taps.stores.clone()))?;
        let computing: HashSet<_> = results.blocks.iter().map(|&(block, _)| block).collect();
        let mut blocks: Vec<Dim3> = stores.blocks.iter().map(|&(block, _)| block).collect();
        blocks.sort_by_key(|block| !computing.contains(block));
        // With no result of its own, a launch can only hand on a NaN, and one block shows that.
        let count = if computing.is_empty() && !taps.has_hidden_results { 1 } else { EXAMINED_BLOCKS };
        let mut best = None;
        for index in blocks.into_iter().take(count) {
            let thread =
                stores.hits.iter().find(|hit| hit.block == index).map(|hit| hit.thread).unwrap_or_default();
            let block = self.block(launch, index, thread)?;
            let found = block.stored_result(taps, wanted);
            let found = found.map(|(step, size)| Suspect {
                block,
                step,
                is_made: step.made.is_some(),
                size,
                stores: stores.clone(),
                result: None,
            });
            let found = found.map(|it| self.settle_hidden_operands(it, wanted)).transpose()?;
            best = better(best, found);
            if best.as_ref().is_some_and(|it: &Suspect| it.is_made || wanted != Wanted::Nan) {
                break;
            }
        }
        Ok((best, fired))
    }

    /// A product whose factors are not in the history has made its NaN only if they have none.
    fn settle_hidden_operands(&mut self, mut suspect: Suspect, wanted: Wanted) -> Result<Suspect> {
        let is_hidden = matches!(suspect.block.decoded(suspect.step.node.at).kind, Kind::Opaque(_));
        if suspect.is_made && is_hidden && wanted == Wanted::Nan {
            let launch = suspect.block.capture.launch;
            suspect.result = self.new_nan(launch)?;
            let factors =
                suspect.result.map(|(span, value)| self.factors(launch, span, value)).transpose()?;
            suspect.is_made = factors.iter().flatten().next().is_some_and(|it| !it.value.is(Wanted::Nan));
        }
        Ok(suspect)
    }

    fn describe(
        &mut self,
        Suspect { block, step, is_made, size, stores, result }: Suspect,
        wanted: Wanted,
    ) -> Result<First> {
        let launch = block.capture.launch;
        let index = block.index(step.node.at);
        let mut taps = Taps::new(block.code(), &block.program.decoded_instructions, wanted).results;
        taps.retain(|tap| tap.instruction == index && block.routine(step.node).is_none());
        let makers =
            if taps.is_empty() { None } else { Some(self.session.search(launch, &Search::new(taps))?) };
        let threads = makers.filter(|it| it.total == it.hits.len() as u64 && it.total > 0).map(|found| {
            let threads: HashSet<_> = found.hits.iter().map(|hit| (hit.block, hit.thread)).collect();
            (threads.len() as u64, found.blocks.len() as u64)
        });

        let spans = stores.hits.iter().filter_map(|hit| hit.access?.1);
        let bounds = spans.clone().map(|it| it.start).min().zip(spans.map(Span::end).max());
        let bounds = bounds
            .map(|(start, end)| Span::between(start, end))
            .filter(|_| stores.total == stores.hits.len() as u64 && wanted != Wanted::Infinity);
        let mut walk = self.walk_at(self.session.position(launch, false)?, MAX_HOPS, CHAIN_WORK)?;
        let argument = bounds.and_then(|bounds| {
            let within = walk.allocations.live_at(bounds.start).filter(|it| it.span.covers(bounds))?.span;
            let words = block.launch.words();
            words.filter(|word| (within.start..=bounds.start).contains(word)).max()
        });

        walk.result = result.map(|(span, value)| (launch, span, value));
        self.follow(Some(Cursor::Step(block, step)), &mut walk)?;
        if result.is_some() && !is_made {
            walk.chain.links.iter_mut().take(1).for_each(|link| link.made = None);
        }
        self.complete_defects(&mut walk)?;
        // An atomic can make the value in memory, where no tap sees it.
        let maker = walk.chain.links.iter().position(|link| link.made == Some(wanted)).filter(|_| !is_made);
        if let Some(index) = maker {
            walk.chain.links.drain(..index);
            return Ok(First {
                chain: walk.chain,
                is_made: true,
                threads: None,
                stored: None,
                argument: None,
            });
        }
        let stored = bounds.map(|bounds| (stores.total.min(bounds.len / u64::from(size)), bounds, size));
        Ok(First { chain: walk.chain, is_made, threads, stored, argument })
    }
}

/// Takes the last copy to the host that has a NaN, up to `end`. Of the copies of that size from that line, it gives the one
/// with which the NaNs began, and those before it. Any thread may make them, as those of a pool do.
fn reads_before(trace: &Trace, end: Position) -> Result<Option<(Position, Vec<Position>)>> {
    let (mut reads, mut returns) = (Vec::new(), Returns::default());
    for item in trace.lean_events(end.event.saturating_sub(EVENTS_BEFORE_SYMPTOM)) {
        let (at, event) = item?;
        if at.event > end.event {
            break;
        }
        reads.extend(
            returns
                .follow(at, &event)
                .map(|it| (it.at, (it.call.map(|call| call.site), it.data.size()), it.data)),
        );
    }
    let is_dirty =
        |data: &Data| trace.pieces(data).next().is_some_and(|head| head.is_ok_and(|it| has_nan(&it)));
    let Some(&(last, kind, _)) = reads.iter().rev().take(READS_AFTER_SYMPTOM).find(|it| is_dirty(&it.2))
    else {
        return Ok(None);
    };
    reads.retain(|it| it.1 == kind && it.0 <= last);
    let first = reads[..reads.len() - 1].partition_point(|it| !is_dirty(&it.2));
    let earlier = reads[..first].iter().map(|it| it.0).filter(|at| at.launch < reads[first].0.launch);
    Ok(Some((reads[first].0, earlier.collect())))
}

/// The earlier, unless only the later one made the value.
fn better(earlier: Option<Suspect>, later: Option<Suspect>) -> Option<Suspect> {
    if later.as_ref().is_some_and(|it| it.is_made) { later } else { earlier.or(later) }
}

impl Block {
    /// The earliest step that made a wanted value which is then stored, or else the one that computed with such a
    /// NaN. It also gives the size of what was stored.
    fn stored_result(&self, taps: &Taps, wanted: Wanted) -> Option<(Step, u8)> {
        let watched: BTreeSet<_> = taps.stores.iter().map(|tap| tap.instruction).collect();
        let (mut trails, mut found) = (HashMap::<_, usize>::new(), Vec::new());
        for (rank, thread) in (0..).zip(self.threads()) {
            for step in (0..).zip(&thread.steps).filter(|(_, index)| watched.contains(index)).map(|it| it.0) {
                let at = At { rank, step };
                let is_shared = self.decoded(at).inner_space == Some(Space::Shared);
                let leaves = |it: &rewarp_trace::history::Access| it.space == Space::Global || is_shared;
                let stores_matrix = is_shared && self.decoded(at).is(Special::MatrixStore);
                if !stores_matrix && !self.accesses(at).iter().any(leaves) {
                    continue;
                }
                let kinds = taps.types.iter().flat_map(|&ty| outcomes(wanted).map(move |it| (ty, it)));
                for (start, size) in kinds.flat_map(|(ty, outcome)| self.stored_values(at, ty, outcome)) {
                    let count = trails.entry((self.index(at), size)).or_default();
                    *count += 1;
                    if *count <= TRAILS_FOR_EACH_STORE {
                        found.extend(self.source_of(start, wanted).map(|step| (step, size)));
                    }
                }
            }
        }
        found.into_iter().min_by_key(|(step, _)| (step.made.is_none(), step.node.at))
    }

    /// The steps that gave a store's wanted values, each with its size.
    fn stored_values(&self, at: At, ty: Type, wanted: Wanted) -> Vec<(Step, u8)> {
        let decoded = self.decoded(at);
        let float = if let Type::Float(float) = ty { Some(float) } else { None };
        let mut offset = 0;
        let values = stored_as(decoded, float.unwrap_or(Float::Single)).into_iter().filter_map(|source| {
            let place = Span::new(self.accesses(at).first()?.span?.start + offset, source.size.into());
            offset += place.len;
            let value = self.operand(at, &source).map(|it| it.typed(ty)).filter(|it| it.is(wanted));
            let node = match self.read(at, &source, 0).pop()?.from {
                _ if float.is_none() && decoded.kind == Kind::Store => {
                    Node { at, part: Part::Stored(Space::Global, place) }
                }
                From::Node(node) => node,
                _ => return None,
            };
            Some((self.step(node, Some(value?)), float.map_or(source.size, Float::size)))
        });
        values.collect()
    }

    fn source_of(&self, start: Step, wanted: Wanted) -> Option<Step> {
        if let Wanted::Integer(_) = wanted {
            return Some(start);
        }
        let is_itself = start.value.is_none_or(|it| it.is(wanted));
        let trail = self.trail(start, if is_itself { wanted } else { Wanted::Nan }, !is_itself);
        let maker = trail.path.iter().find(|step| step.made == Some(wanted) && step.value.is_some());
        maker.copied().or(trail.computed.filter(|it| wanted == Wanted::Nan && it.value.is_some()))
    }
}
