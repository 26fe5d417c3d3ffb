//! Finds the first pair of launches whose results differ.
//!
//! A difference that matters is in memory at all times from the launch that makes it to the output that shows it, so the
//! search gallops on and then bisects. What it finds may be no launch's work: an upload, a leftover, the scratch of an
//! added launch. Such bytes are *excused* for as long as both runs leave them alone.

use std::ops::RangeInclusive;

use rewarp_origin::Value;
use rewarp_replayer::{
    Budget, Error as ReplayError, Finish, RunPosition, Work, describe_holes, recorded_fault,
};
use rewarp_trace::{Position, SpanMap};
use rustc_hash::{FxHashMap, FxHashSet};

use super::launches::{Cut, after_pairs};
use super::memory::Runs;
use super::numbers::Measure;
use super::pairing::{Copied, Pairing};
use super::regions::{Layout, Piece, pages_of};
use super::{Both, Diff, Options, Parting, Reason, Run, Sample};
use crate::{Error, Result};

const GALLOP: Cut = 4;
/// Further than this, replay may as well begin at a checkpoint. It leaves restore points this far before its goal.
const NEAR: Cut = 8192;
/// After so many excuses, or so much work among them, the search leaps to the next recorded difference.
const MAX_EXCUSES: u32 = 1024;
const EXCUSING_WORK: Work = Work::seconds(3);
const LEAST_EXCUSES: u32 = 2;
const MAX_BASELINES: usize = 512;
const MAX_CLEARED: usize = 1 << 20;
const SAMPLES: u64 = 24;
const TRIED_HASH_POINTS: usize = 4;

struct Search<'a> {
    runs: Runs<'a>,
    pairing: &'a Pairing,
    budgets: Both<Budget>,
    /// No launch before it has been found to differ.
    frontier: Cut,
    /// The first place from which some launches were not compared.
    unchecked: Option<Cut>,
    /// The hashes of pages that differ only in what is excused, and the excused bytes of some pages.
    cleared: FxHashSet<Both<u64>>,
    baselines: FxHashMap<Piece, Both<Vec<u8>>>,
    /// A launch that does not complete, past which its run cannot be replayed.
    failing: Option<(Run, u64, Finish)>,
    gaps: Vec<String>,
}

pub fn run<'a>(
    sessions: Both<&'a mut rewarp_replayer::Session>,
    pairing: &'a Pairing,
    options: Options,
    mut found: Diff,
) -> Result<Diff> {
    let budgets = Both::of(|run| {
        options.time.map_or(sessions[run].budget(rewarp_races::USUAL_WORK).first_of(2), Budget::of_time)
    });
    let (frontier, unchecked, cleared, baselines, failing, gaps) = Default::default();
    let runs = Runs::new(sessions, pairing);
    let mut search =
        Search { runs, pairing, budgets, frontier, unchecked, cleared, baselines, failing, gaps };
    search.frontier = search.last_equal_hashes()?;
    search
        .try_first_input()
        .or_else(|error| search.excuse_error("the state before the first input that differs", error))?;
    found.parting = search.find(None, &[])?;
    if found.parting.is_some() && (options.growth || options.tolerance.is_some()) {
        let mut beyond = Vec::new();
        let measured = search.measure_growth(options.tolerance, &mut found.growth, &mut beyond);
        measured.or_else(|error| search.excuse_error("the growth of the difference", error))?;
        if options.tolerance.is_some() {
            let later = search.find(options.tolerance, &beyond)?;
            found.noise = std::mem::replace(&mut found.parting, later);
            found.noise.take_if(|noise| found.parting.as_ref().is_some_and(|it| it.launch == noise.launch));
        }
    }
    found.gaps.append(&mut search.gaps);
    found.gaps.extend(
        search.runs.has_sampled.then(|| "some pages, where so many differ that a sample was read".into()),
    );
    Ok(found)
}

impl Search<'_> {
    fn note_gap(&mut self, gap: String) {
        self.gaps.extend((!self.gaps.contains(&gap)).then_some(gap));
    }

    /// What a trace or this machine cannot replay is a gap.
    fn excuse_error(&mut self, what: &str, error: Error) -> Result<()> {
        let (Error::Replay(cause) | Error::Origin(rewarp_origin::Error::Replay(cause))) = &error else {
            return Err(error);
        };
        if matches!(
            cause,
            ReplayError::Interrupted
                | ReplayError::NoGpu(_)
                | ReplayError::Trace(_)
                | ReplayError::Inconsistent { .. }
        ) {
            return Err(error);
        }
        let run = self.runs.failed.take().map_or(String::new(), |run| format!("in {run}, "));
        self.note_gap(format!("{what}: {run}{cause}"));
        Ok(())
    }

    /// The number in A of the first paired launch after a cut.
    fn launch_after(&self, cut: Cut) -> u64 {
        let (launches, pair) = (&self.pairing.launches, cut.div_ceil(2));
        if launches.count == 0 { 0 } else { launches.of(pair).a }
    }

    fn rest_of_runs(&self) -> String {
        format!("the results of A's launches from {} on", self.launch_after(self.frontier))
    }

    /// The latest cut at which both traces have hashes, and those of all paired memory are equal.
    fn last_equal_hashes(&mut self) -> Result<Cut> {
        // A difference may have died away by then, so the hashes count only up to the first sign of one.
        let Pairing { launches, inputs, outputs, .. } = self.pairing;
        let signs = inputs.iter().map(|it| it.cut + 1).chain(outputs.iter().map(|it| it.cut));
        let limit = signs.chain(self.pairing.suspects()).min().unwrap_or(Cut::MAX);
        let cut_of = |run, at: Position| Some(2 * launches.pair_of(run, at.launch.checked_sub(1)?)? + 1);
        let points = Both::of(|run| {
            let all = self.runs.sessions[run].trace().catalog().hash_points.iter().rev();
            std::collections::BTreeMap::from_iter(all.filter_map(|it| Some((cut_of(run, it.at)?, it.at))))
        });
        let common = points
            .a
            .range(..limit)
            .rev()
            .filter_map(|(&cut, &a)| Some((cut, Both { a, b: *points.b.get(&cut)? })));
        for (cut, at) in common.take(TRIED_HASH_POINTS) {
            let pages = self.runs.each(|run, it| {
                let pages = it
                    .trace()
                    .hash_point(at[run])?
                    .map(|point| it.trace().page_hashes(&point))
                    .transpose()?;
                Ok(SpanMap::from_iter(pages.into_iter().flatten()))
            })?;
            let is_equal = |piece: Piece| {
                let around = |offset| {
                    Both::of(|run| {
                        let address = piece.start[run] + offset;
                        pages[run].at(address).map(|&(page, hash)| (address - page.start, page.len, hash))
                    })
                };
                [0, piece.len - 1].map(around).iter().all(|it| it.a.is_some() && !it.differ())
            };
            let layout = Layout::at(&self.pairing.regions, self.place(cut)?);
            if pages_of(&layout.pairs).into_iter().all(is_equal) {
                return Ok(cut);
            }
        }
        Ok(0)
    }

    /// If a long run's outputs agree until an input differs, its start need not be replayed.
    fn try_first_input(&mut self) -> Result<()> {
        let Pairing { inputs, outputs, other_results, .. } = self.pairing;
        let Some(input) = inputs.first().filter(|it| it.cut > self.frontier + NEAR) else { return Ok(()) };
        let is_agreed = input.agreed > self.frontier && input.agreed + NEAR >= input.cut;
        // Recorded results can hold a kernel's scratch too, so an output that is equal long after them outweighs them.
        let has_earlier = outputs.iter().any(|it| it.cut < input.cut)
            || other_results
                .iter()
                .any(|pair| 2 * pair < input.cut && !(is_agreed && 2 * pair + NEAR < input.agreed));
        let has_succeeded = |run: Run| {
            recorded_fault(self.runs.sessions[run].trace().catalog()).is_none_or(|it| it.1 > input.at[run])
        };
        let cut = if is_agreed { input.agreed } else { input.cut };
        if has_earlier
            || !Run::BOTH.into_iter().all(has_succeeded)
            || !self.replayable().iter().any(|it| it.contains(&cut))
        {
            return Ok(());
        }
        if !self.may_differ(cut, None)? {
            self.frontier = cut;
        } else if is_agreed {
            self.skip_to(cut, "some memory differs after them, but their outputs are equal")?;
        }
        Ok(())
    }

    fn skip_to(&mut self, cut: Cut, cause: &str) -> Result<()> {
        let (first, end) = (self.launch_after(self.frontier), self.launch_after(cut));
        self.note_gap(format!(
            "the results of A's launches {first} to {}, but for their copies: {cause}",
            end.max(first + 1) - 1
        ));
        self.excuse(cut)
    }

    /// The first cut from `least` on at which the traces show a difference to be near.
    fn next_recorded_difference(&mut self, least: Cut, end: Cut, outputs: &[Copied]) -> Result<Cut> {
        let recorded =
            self.pairing.inputs.iter().map(|it| it.cut).chain(outputs.first().map(|it| it.agreed.max(least)));
        self.at_rest(recorded.filter(|&it| it >= least).fold(end, Cut::min), end)
    }

    fn place(&mut self, cut: Cut) -> Result<Both<Position>> {
        Ok(self
            .runs
            .called(cut / 2)?
            .map(|it| Position { event: it.event + cut % 2, launch: it.launch + cut % 2 }))
    }

    /// The nearest cut in one direction that no work overtakes. Only there have both runs done the same work. It may be
    /// `limit`, whatever that is like.
    fn at_rest(&mut self, mut cut: Cut, limit: Cut) -> Result<Cut> {
        let is_forwards = limit > cut;
        while cut != limit {
            let at = self.place(cut)?;
            let around = self.runs.each(|run, it| it.overtaking_around(at[run]))?;
            let Some((run, window)) = Run::BOTH.into_iter().find_map(|run| Some((run, around[run].clone()?)))
            else {
                break;
            };
            let pairs_before = |at: Position| self.pairing.launches.before(run, at.launch);
            cut = match is_forwards {
                true => after_pairs(pairs_before(window.end)).clamp(cut + 1, limit),
                false => (2 * pairs_before(window.start)).clamp(limit, cut - 1),
            };
        }
        Ok(cut)
    }

    fn is_at_rest(&mut self, at: Both<Position>) -> Result<bool> {
        Ok(self.runs.each(|run, it| Ok(it.overtaking_around(at[run])?.is_none()))? == Both::of(|_| true))
    }

    /// The pages whose hashes differ in a way that has not been cleared.
    fn suspects(&mut self, at: Both<Position>, layout: &Layout) -> Result<Vec<(Piece, Both<u64>)>> {
        let pages = pages_of(&layout.pairs);
        let hashes = self.runs.hashes(at.map(RunPosition::at_rest), &pages)?;
        if self.cleared.len() > MAX_CLEARED {
            self.cleared.clear();
        }
        Ok(pages
            .into_iter()
            .zip(hashes)
            .filter(|(_, it)| it.differ() && !self.cleared.contains(it))
            .collect())
    }

    fn measure(
        &mut self,
        at: Both<Position>,
        layout: &Layout,
        page: Piece,
        tolerance: Option<f64>,
    ) -> Result<Measure> {
        let bytes = self.runs.read_page(at.map(RunPosition::at_rest), page)?;
        let rule = self.runs.rule(page, at.a.launch.saturating_sub(1), layout, tolerance)?;
        Ok(rule.measure_since(page.start, &bytes, self.baselines.get(&page)))
    }

    /// It may say so wrongly, since the launches are then compared themselves.
    fn may_differ(&mut self, cut: Cut, tolerance: Option<f64>) -> Result<bool> {
        let at = self.place(cut)?;
        if !self.is_at_rest(at)? {
            return Ok(true);
        }
        let layout = Layout::at(&self.pairing.regions, at);
        let suspects = self.suspects(at, &layout)?;
        for (page, hashes) in self.runs.sample(suspects, tolerance) {
            if self.measure(at, &layout, page, tolerance)?.first.is_some() {
                return Ok(true);
            }
            self.cleared.insert(hashes);
        }
        Ok(false)
    }

    /// Moves the frontier, and excuses all that differs there.
    fn excuse(&mut self, cut: Cut) -> Result<()> {
        let at = self.place(cut)?;
        if self.is_at_rest(at)? {
            let suspects = self.suspects(at, &Layout::at(&self.pairing.regions, at))?;
            self.cleared.extend(suspects.iter().map(|it| it.1));
            for &(page, _) in suspects.iter().filter(|_| suspects.len() <= MAX_BASELINES / 2) {
                if self.baselines.len() == MAX_BASELINES {
                    self.baselines.clear();
                }
                self.baselines.insert(page, self.runs.read_page(at.map(RunPosition::at_rest), page)?);
            }
        }
        self.frontier = cut;
        Ok(())
    }

    /// The cuts that both traces can replay, in order.
    fn replayable(&self) -> Vec<RangeInclusive<Cut>> {
        let cuts = Both::of(|run| {
            let pairs_before = |at: Position| self.pairing.launches.before(run, at.launch);
            let stretches = self.runs.sessions[run].trace().stretches();
            Vec::from_iter(
                stretches.map(|it| (2 * pairs_before(it.start), after_pairs(pairs_before(it.end)))),
            )
        });
        let common = cuts.a.iter().flat_map(|a| cuts.b.iter().map(|b| a.0.max(b.0)..=a.1.min(b.1)));
        common.filter(|it| it.start() < it.end()).collect()
    }

    fn is_spent(&mut self) -> bool {
        Run::BOTH.into_iter().any(|run| self.runs.sessions[run].has_used_up(&self.budgets[run]))
    }

    /// From the frontier on, which it leaves before the launch that it finds. It looks at each of `stops`.
    fn find(&mut self, tolerance: Option<f64>, stops: &[Cut]) -> Result<Option<Parting>> {
        let outputs = if tolerance.is_some() { &self.pairing.outputs_beyond } else { &self.pairing.outputs };
        match self.find_by_replay(tolerance, stops, outputs) {
            Ok(Some(parting)) => return Ok(Some(parting)),
            Ok(None) => {}
            Err(error) => {
                self.unchecked.get_or_insert(self.frontier);
                self.excuse_error(&self.rest_of_runs(), error)?;
            }
        }
        self.unchecked.map_or(Ok(None), |from| self.runs.infer_from_traces(from, outputs, tolerance))
    }

    fn find_by_replay(
        &mut self,
        tolerance: Option<f64>,
        stops: &[Cut],
        outputs: &[Copied],
    ) -> Result<Option<Parting>> {
        let (pairing, mut stops, mut outputs) = (self.pairing, stops.to_vec(), outputs);
        stops.extend(pairing.inputs.iter().map(|it| it.cut).chain(outputs.iter().map(|it| it.cut)));
        stops.extend(pairing.suspects());
        let mut ranges = self.replayable();
        ranges.retain(|it| *it.end() > self.frontier);
        let end = pairing.launches.end();
        for range in ranges.iter().cloned().chain([end..=end]) {
            if *range.start() > self.frontier {
                self.unchecked.get_or_insert(self.frontier);
                for run in Run::BOTH {
                    let holes = describe_holes(self.runs.sessions[run].trace());
                    holes
                        .into_iter()
                        .for_each(|holes| self.note_gap(format!("some results: in {run}, {holes}")));
                }
                if range.start() == range.end() {
                    return Ok(None);
                }
                self.excuse(*range.start())?;
            }
            if let Some(parting) = self.gallop(*range.end(), tolerance, &stops, &mut outputs)? {
                return Ok(Some(parting));
            }
            if self.frontier < *range.end() {
                break;
            }
        }
        match self.failing {
            Some(failing) if self.frontier >= self.reach(end) => {
                let parting = self.runs.explain_failure(failing, tolerance)?;
                if parting.is_none() {
                    self.note_gap(format!("{}, since that one fails in both runs", self.rest_of_runs()));
                }
                Ok(parting)
            }
            _ if self.frontier == end && pairing.is_whole => self.runs.explain_longer_run(),
            _ => Ok(None),
        }
    }

    /// The last cut up to `end` that comes before the launch which fails.
    fn reach(&self, end: Cut) -> Cut {
        self.failing.map_or(end, |(run, launch, _)| end.min(self.cut_before(run, launch)))
    }

    fn cut_before(&self, run: Run, launch: u64) -> Cut {
        let launches = &self.pairing.launches;
        launches.pair_of(run, launch).map_or(after_pairs(launches.before(run, launch)), |pair| 2 * pair)
    }

    fn gallop(
        &mut self,
        end: Cut,
        tolerance: Option<f64>,
        stops: &[Cut],
        outputs: &mut &[Copied],
    ) -> Result<Option<Parting>> {
        let (mut stride, mut excuses, mut allowance) = (1, 0, self.runs.sessions.a.budget(EXCUSING_WORK));
        loop {
            while let Some(output) = outputs.first().filter(|it| it.cut <= self.frontier) {
                if let Some(parting) = self.runs.explain_output(output, tolerance)? {
                    return Ok(Some(parting));
                }
                *outputs = &outputs[1..];
            }
            let end = self.reach(end);
            if self.frontier >= end {
                return Ok(None);
            }
            if self.is_spent() {
                self.unchecked.get_or_insert(self.frontier);
                self.note_gap(format!(
                    "{}: the search ran out of time, which --time sets",
                    self.rest_of_runs()
                ));
                return Ok(None);
            }
            let stop = stops.iter().copied().filter(|&it| it > self.frontier).fold(end, Cut::min);
            let goal =
                self.at_rest(if stride > NEAR { stop } else { stop.min(self.frontier + stride) }, end)?;
            let differs = match self.may_differ(goal, tolerance) {
                Err(Error::Replay(ReplayError::Unreachable { failed: (launch, finish), .. }))
                    if let Some(run) =
                        self.runs.failed.filter(|&run| self.cut_before(run, launch) < goal) =>
                {
                    self.failing = Some((run, launch, finish));
                    continue;
                }
                differs => differs?,
            };
            if !differs {
                (self.frontier, stride) =
                    (goal, if goal == stop { 1 } else { stride.saturating_mul(GALLOP) });
                continue;
            }
            let after = self.bisect(goal, tolerance)?;
            let mut doubt = None;
            for pair in self.frontier.div_ceil(2)..after.div_ceil(2) {
                if doubt.is_none()
                    && !self.is_spent()
                    && let Some(parting) = self.runs.compare_launches(pair, tolerance)?
                {
                    doubt = self.doubt(&parting, pair, outputs)?;
                    if doubt.is_none() {
                        return Ok(Some(parting));
                    }
                }
            }
            (stride, excuses) = (1, excuses + 1);
            let is_noisy = excuses > MAX_EXCUSES
                || excuses > LEAST_EXCUSES && self.runs.sessions.a.has_used_up(&allowance);
            let next = self.next_recorded_difference(after, end, outputs)?;
            match doubt.or((is_noisy && next > after)
                .then_some("memory that no result depends on keeps differing there"))
            {
                _ if self.is_spent() => {}
                Some(cause) => {
                    self.skip_to(next, cause)?;
                    (excuses, allowance) = (0, self.runs.sessions.a.budget(EXCUSING_WORK));
                }
                None => self.excuse(after)?,
            }
        }
    }

    /// Moves the frontier to the last cut that does not differ, and gives the next one.
    fn bisect(&mut self, mut bad: Cut, tolerance: Option<f64>) -> Result<Cut> {
        // An output that differs is usually soon after its cause.
        let mut middle =
            if bad - self.frontier > 2 * NEAR { bad - NEAR } else { self.frontier.midpoint(bad) };
        while middle > self.frontier && !self.is_spent() {
            let mut cut = self.at_rest(middle, bad)?;
            if cut == bad {
                cut = self.at_rest(middle, self.frontier)?;
            }
            match () {
                () if cut == self.frontier => break,
                () if self.may_differ(cut, tolerance)? => bad = cut,
                () => self.frontier = cut,
            }
            middle = self.frontier.midpoint(bad);
        }
        Ok(bad)
    }

    /// Why a difference may not be the runs' own. It then stands only if the next recorded output differs.
    fn doubt(&mut self, parting: &Parting, pair: u64, outputs: &[Copied]) -> Result<Option<&'static str>> {
        let agreed = outputs.first().map(|it| it.agreed);
        let launches = self.pairing.launches.of(pair);
        let has_results = self.runs.each(|run, it| {
            Ok(it.trace().results(launches[run]..launches[run] + 1)?.values().any(|it| it.is_whole))
        })?;
        let is_elsewhere = self.pairing.is_rearranged && agreed.unwrap_or(self.pairing.agreed) > 2 * pair;
        let is_pointer = |value: Value| self.pairing.pointers.is_mapped(Run::A, value.bits);
        Ok(match parting.reason {
            Reason::DoesNotRepeat { .. }
                if parting.caution.is_some() && !(has_results.a && has_results.b) =>
            {
                agreed
                    .is_none_or(|it| it > 2 * pair)
                    .then_some("a launch does not repeat, and the traces lack its results")
            }
            Reason::Parameter { values, .. } if !is_pointer(values.a) => None,
            Reason::Parameter { .. } | Reason::Unknown { .. } => {
                is_elsewhere.then_some("the runs keep their arrays in other places")
            }
            _ => None,
        })
    }

    /// From the frontier on. It notes the cuts at which the difference is beyond the tolerance.
    fn measure_growth(
        &mut self,
        tolerance: Option<f64>,
        samples: &mut Vec<Sample>,
        beyond: &mut Vec<Cut>,
    ) -> Result<()> {
        let (first, end, replayable) =
            (self.frontier | 1, self.reach(self.pairing.launches.end()), self.replayable());
        let (tolerance, budget) =
            (tolerance.or(Some(0.0)), self.runs.sessions.a.budget(rewarp_races::USUAL_WORK).first_of(6));
        let mut previous = None;
        for nth in (0..=SAMPLES).filter(|_| first <= end) {
            let cut = self.at_rest(end.min((first + (end - first) * nth / SAMPLES) | 1), end)?;
            let at = self.place(cut)?;
            if previous.replace(cut) == Some(cut)
                || !replayable.iter().any(|it| it.contains(&cut))
                || !self.is_at_rest(at)?
            {
                continue;
            }
            if self.runs.sessions.a.has_used_up(&budget) {
                self.note_gap(format!("the growth of the difference from launch {} of A on", at.a.launch));
                break;
            }
            let layout = Layout::at(&self.pairing.regions, at);
            let (suspects, mut all) = match self.suspects(at, &layout) {
                Err(Error::Replay(ReplayError::Unreachable { .. })) => break,
                suspects => (suspects?, Measure::default()),
            };
            let (count, sample) = (suspects.len(), self.runs.sample(suspects, tolerance));
            for &(page, _) in &sample {
                all.add(Measure { places: Vec::new(), ..self.measure(at, &layout, page, tolerance)? });
            }
            beyond.extend(all.first.map(|_| cut));
            let share_read = if count == 0 { 1.0 } else { sample.len() as f64 / count as f64 };
            let launch = at.map(|it| it.launch.saturating_sub(1));
            samples.push(Sample { launch, largest: all.largest, values: all.values, share_read });
        }
        Ok(())
    }
}
