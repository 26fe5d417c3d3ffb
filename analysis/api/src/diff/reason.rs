//! Why two launches leave other results, and the first step of a thread that differs.

use std::ops::Range;

use rewarp_image::debug::short_name;
use rewarp_origin::{Action, Contrast, Element, Fork, Link, Outcome, Spot, Tracer, Type, contrast};
use rewarp_replayer::{Error as ReplayError, Finish, Search, Watched, describe_code, recorded_fault};
use rewarp_trace::Span;
use rewarp_trace::history::{Fidelity, Space};

use super::launches::Cut;
use super::memory::{Pair, Runs};
use super::numbers::{Measure, distance};
use super::pairing::Copied;
use super::parameters::Members;
use super::regions::{Layout, Piece};
use super::writers::Blame;
use super::{Both, Parting, Reason, Run, Values};
use crate::divergence::Cause;
use crate::{Error, Result};

/// A value is followed back through so many launches that the search passed.
const MAX_EARLIER_LAUNCHES: usize = 8;
/// Loads are looked for in so many stretches of memory that differs.
const MAX_WATCHED: usize = 4;
const MAX_HITS_TRIED: usize = 16;
/// Of a stretch of launches that only one run has, so many are tried for an effect. A longer one is taken to have one.
const MAX_HARMLESS: usize = 8;
const INFERRED: &str = "the reason is inferred: probes show no load of that value, but it differs, and the launch points near it";

/// What a launch's own run tells.
enum Lead {
    Reason(Reason),
    /// It loads this.
    Input(Values),
}

impl Parting {
    fn new(launch: Both<Option<(u64, String)>>, reason: Reason) -> Self {
        Parting {
            launch,
            reason,
            result: None,
            failure: Both::default(),
            step: Both::default(),
            caution: None,
        }
    }
}

/// What probes cannot do costs only the detail.
fn if_possible<T>(answer: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match answer.map_err(Into::into) {
        Err(
            error @ (Error::Replay(ReplayError::Interrupted)
            | Error::Origin(rewarp_origin::Error::Replay(ReplayError::Interrupted))),
        ) => Err(error),
        answer => Ok(answer.ok()),
    }
}

fn describe(finish: Finish) -> Option<String> {
    match finish {
        Finish::Completed => None,
        Finish::Faulted(code) => Some(format!("fails with {}", describe_code(code))),
        Finish::TimedOut => Some("does not end".into()),
    }
}

impl Runs<'_> {
    fn labelled(&mut self, launches: Both<Option<u64>>) -> Result<Both<Option<(u64, String)>>> {
        self.each(|run, it| launches[run].map(|launch| Ok((launch, it.label(launch)?))).transpose())
    }

    /// `None` if they leave the same results.
    pub fn compare_launches(&mut self, number: u64, tolerance: Option<f64>) -> Result<Option<Parting>> {
        let pair = self.pair(number)?;
        let Some(mut result) = self.result_of(&pair, tolerance)? else { return Ok(None) };
        // Only the recorded hashes that come later tell whether streams have been replayed in the right order.
        let mended = |runs: &Self| runs.sessions.as_ref().map(|it| it.order_searches());
        let earlier = mended(self);
        if_possible(self.each(|run, it| it.replay(Some(pair.numbers[run]))))?;
        if mended(self) != earlier {
            let pair = self.pair(number)?;
            let Some(again) = self.result_of(&pair, tolerance)? else { return Ok(None) };
            result = again;
        }
        self.explain(number, Some(result), tolerance)
    }

    /// `None` if the result is a mere copy of memory that nothing has written, as padding is.
    fn explain(
        &mut self,
        mut number: u64,
        mut result: Option<Values>,
        tolerance: Option<f64>,
    ) -> Result<Option<Parting>> {
        let bits = |it: Values| it.value.map(|it| it.bits);
        let first = result.map(bits);
        for earlier in 0.. {
            let pair = self.pair(number)?;
            let launch = self.labelled(pair.numbers.map(Some))?;
            let mut parting = Parting { result, ..Parting::new(launch, Reason::Growth) };
            let blame = match self.find_lead(&pair, tolerance, &mut parting)? {
                Lead::Reason(reason) => Blame::Other(reason),
                Lead::Input(value) => {
                    let blame = if_possible(self.blame(value, pair.before))?;
                    blame.unwrap_or(Blame::Other(Reason::Input { value, writers: Both::default() }))
                }
            };
            parting.reason = match blame {
                Blame::Other(Reason::Unwritten { value }) if first == Some(bits(value)) => break,
                Blame::Other(reason) => reason,
                Blame::Unpaired(run, launch, value) => {
                    return self.explain_unpaired_writer(run, launch, value);
                }
                Blame::Paired(writer, value) if earlier < MAX_EARLIER_LAUNCHES && writer != number => {
                    (number, result) = (writer, Some(value));
                    continue;
                }
                Blame::Paired(..) => Reason::Unknown {
                    cause: "its inputs differ already, from launches that were not compared".into(),
                },
            };
            parting.caution = self.caution(pair.numbers.map(Some), result)?.or(parting.caution);
            return Ok(Some(parting));
        }
        Ok(None)
    }

    fn caution(&mut self, launches: Both<Option<u64>>, result: Option<Values>) -> Result<Option<String>> {
        let fidelity = if_possible(self.each(|run, it| {
            let Some(launch) = launches[run] else { return Ok(None) };
            let diverged =
                Some(it.replay(Some(launch))?.fidelity).filter(|it| matches!(it, Fidelity::Diverged(_)));
            let own = result.map(|result| it.trust(launch, true, &[result.span(run)])).transpose()?;
            Ok(match own.and_then(|mut it| it.pop()).map(|it| it.fidelity) {
                own @ Some(Fidelity::Recorded | Fidelity::Verified) => own,
                own => diverged.or(own),
            })
        }))?;
        let doubt = |run| match fidelity.as_ref()?[run].as_ref()? {
            Fidelity::Diverged(how) => Some(format!("the replay of {run} differs from its recording: {how}")),
            Fidelity::Replayed(why) => Some(format!("nothing checks the replay of {run} there: {why}")),
            _ => None,
        };
        Ok(Run::BOTH.into_iter().find_map(doubt))
    }

    fn is_same_code(&mut self, pair: &Pair) -> Result<bool> {
        let kernels = Both::of(|run| {
            let catalog = self.sessions[run].trace().catalog();
            let kernel = catalog.kernel(pair.launch[run].kernel);
            (&kernel.name, &catalog.module(kernel.module).image)
        });
        if !kernels.differ() {
            return Ok(true);
        }
        let code = if_possible(self.each(|run, it| it.code(pair.numbers[run])))?;
        Ok(code.is_some_and(|Both { a, b }| {
            a.instructions.iter().map(|it| &it.text).eq(b.instructions.iter().map(|it| &it.text))
        }))
    }

    /// From the result, or else from a thread that faults.
    fn contrast(
        &mut self,
        pair: &Pair,
        result: Option<Values>,
        is_same_code: bool,
    ) -> Result<Option<Contrast>> {
        let mut outcome = result.map(|it| Outcome::Value(Run::BOTH.map(|run| it.span(run))));
        for (index, run) in Run::BOTH.into_iter().enumerate().filter(|_| result.is_none()) {
            let session = &mut *self.sessions[run];
            let fault = if recorded_fault(session.trace().catalog()).is_some() {
                if_possible(session.fault())?
            } else {
                None
            };
            let offender = fault
                .flatten()
                .filter(|it| it.launch == pair.numbers[run])
                .and_then(|it| it.offenders.into_iter().next());
            outcome = outcome.or(offender.map(|it| Outcome::Fault {
                run: index,
                block: it.block,
                thread: it.thread,
            }));
        }
        let Some(outcome) = outcome else { return Ok(None) };
        let shifts = Vec::from_iter(pair.pieces.iter().map(|it| (it.span(Run::A), it.shift())));
        let Both { a, b } = &mut self.sessions;
        let runs = [(Tracer::new(a), pair.numbers.a), (Tracer::new(b), pair.numbers.b)];
        Ok(if_possible(contrast(runs, outcome, &shifts, is_same_code))?.flatten())
    }

    /// It gives `parting` its steps. What a thread's history shows comes first, and then whatever differs for the launch
    /// as a whole.
    fn find_lead(&mut self, pair: &Pair, tolerance: Option<f64>, parting: &mut Parting) -> Result<Lead> {
        let is_same_code = self.is_same_code(pair)?;
        let contrast = self.contrast(pair, parting.result, is_same_code)?;
        let members = contrast.as_ref().map_or(Members::None, |it| Members::Read(&it.parameters_read));
        let mut has_grown = false;
        if let Some(Contrast { links: [a, b], fork, .. }) = &contrast {
            parting.step = Both { a, b }.map(Clone::clone);
            match *fork {
                Fork::Memory([a, b])
                    if pair.layout.corresponds(Both { a: a.start, b: b.start }) != Some(true)
                        && let Some(reason) = self.moved_pointer(pair, a)? =>
                {
                    return Ok(Lead::Reason(reason));
                }
                Fork::Memory([a, b]) => match self.input_at(pair, Both { a, b }, tolerance)? {
                    Measure { first: Some(value), .. } => return Ok(Lead::Input(value)),
                    within => has_grown = within.values > 0,
                },
                Fork::Parameter { number, offset, value } => {
                    let element = value.map_or(Element { ty: Type::Untyped, size: 8 }, |it| Element {
                        ty: it.ty,
                        size: it.size,
                    });
                    let used = Members::Used(number, offset, element);
                    if let Some(reason) =
                        self.other_parameter(&pair.launch, used, Some(&pair.layout), tolerance)
                    {
                        return Ok(Lead::Reason(reason));
                    }
                }
                Fork::Unknown => {}
            }
        }
        let inputs = self.inputs_of(pair, tolerance)?;
        if let Some((value, link)) = self.loaded_input(pair, &inputs, tolerance)? {
            parting.step = link;
            return Ok(Lead::Input(value));
        }
        let (grid, block) = (pair.launch.as_ref().map(|it| it.grid), pair.launch.as_ref().map(|it| it.block));
        let shared_bytes = pair.launch.as_ref().map(|it| it.shared_bytes);
        let may_not_repeat = self.sessions.a.may_not_repeat(pair.launch.a.kernel);
        let is_pointed_to = |page: &Piece| {
            pair.launch.a.words().any(|it| self.pairing.regions.a.all[page.region].span.contains(it))
        };
        let near = inputs.iter().find_map(|(page, it)| it.first.filter(|_| is_pointed_to(page)));
        has_grown |= tolerance.is_some()
            && inputs.iter().any(|(page, it)| it.values > 0 && it.first.is_none() && is_pointed_to(page));
        Ok(Lead::Reason(match () {
            () if let Some(reason) = self.other_parameter(&pair.launch, members, None, tolerance) => reason,
            () if !is_same_code && !has_grown => Reason::Kernel,
            () if grid.differ() || block.differ() || shared_bytes.differ() => {
                Reason::Shape { grid, block, shared_bytes }
            }
            () if has_grown => Reason::Growth,
            () if !may_not_repeat
                && let Some(reason) =
                    self.other_parameter(&pair.launch, members, Some(&pair.layout), tolerance) =>
            {
                reason
            }
            () if may_not_repeat => Reason::DoesNotRepeat { has_race: false },
            () if self.has_race(pair)? => Reason::DoesNotRepeat { has_race: true },
            () if let Some(value) = near.or_else(|| inputs.iter().find_map(|it| it.1.first)) => {
                parting.caution = Some(INFERRED.into());
                return Ok(Lead::Input(value));
            }
            () if tolerance.is_some() => Reason::Growth,
            () => Reason::Unknown {
                cause: "no input, parameter or instruction of it was found to differ".into(),
            },
        }))
    }

    fn has_race(&mut self, pair: &Pair) -> Result<bool> {
        let report = if_possible(rewarp_races::within_launch(self.sessions.a, pair.numbers.a))?;
        Ok(report.is_some_and(|it| !it.races.is_empty()))
    }

    /// B loads from another place than A, and has what A loads in A's place.
    fn moved_pointer(&mut self, pair: &Pair, loaded: Span) -> Result<Option<Reason>> {
        let Some(shift) = pair.layout.pair_at(loaded.start).map(Piece::shift) else { return Ok(None) };
        let bytes = self.read(
            pair.before,
            Both { a: loaded, b: Span::new(loaded.start.wrapping_add(shift), loaded.len) },
        )?;
        Ok(self
            .other_parameter(&pair.launch, Members::Pointers, Some(&pair.layout), None)
            .filter(|_| !bytes.differ()))
    }

    /// The first thread that loads a value which differs, in a run where the launch completes.
    fn loaded_input(
        &mut self,
        pair: &Pair,
        inputs: &[(Piece, Measure)],
        tolerance: Option<f64>,
    ) -> Result<Option<(Values, Both<Option<Link>>)>> {
        let run = if self.finishes(pair)?.a == Finish::Completed { Run::A } else { Run::B };
        let to_run = |span: Span, shift: u64, run| {
            Span::new(span.start.wrapping_add(if run == Run::B { shift } else { 0 }), span.len)
        };
        let places = Vec::from_iter(
            inputs.iter().flat_map(|(page, it)| it.places.iter().map(|&span| (span, page.shift()))),
        );
        let merged = places.chunk_by(|one, next| {
            one.1 == next.1 && next.0.start.wrapping_sub(one.0.end()) < rewarp_trace::page::SIZE
        });
        let watched = merged.map(|it| (Span::between(it[0].0.start, it[it.len() - 1].0.end()), it[0].1));
        let watched = Vec::from_iter(watched.take(MAX_WATCHED));
        let tap = |&(span, shift): &_| {
            Search::from(Watched { span: to_run(span, shift, run), reads: true, writes: false }).taps
        };
        let (search, launch) = (Search::new(watched.iter().flat_map(tap).collect()), pair.numbers[run]);
        let found =
            if watched.is_empty() { None } else { if_possible(self.sessions[run].search(launch, &search))? };
        let loads = found.iter().flat_map(|it| &it.hits).filter_map(|hit| {
            let (shift, loaded) = (watched.get(hit.tap as usize)?.1, hit.access?.1?);
            let in_a = to_run(loaded, shift.wrapping_neg(), run);
            places
                .iter()
                .any(|it| it.0.intersection(in_a).is_some())
                .then(|| (hit, Both::of(|run| to_run(in_a, shift, run))))
        });
        for (hit, spans) in loads.take(MAX_HITS_TRIED) {
            let Some(value) = self.input_at(pair, spans, tolerance)?.first else { continue };
            let place = Tracer::new(self.sessions[run]).place_of_access(
                launch,
                (hit.block, hit.thread),
                hit.instruction,
                spans[run],
            );
            let (place, mut links) = (if_possible(place)?, Both::default());
            links[run] = place.map(|it| {
                Link::new(
                    Spot::Thread(Box::new(it)),
                    Action::Loads(Space::Global, value.span(run)),
                    Some(value.value[run]),
                )
            });
            return Ok(Some((value, links)));
        }
        Ok(None)
    }

    fn finishes(&mut self, pair: &Pair) -> Result<Both<Finish>> {
        self.each(|run, it| {
            let failure = it.replay(Some(pair.numbers[run]))?.failure;
            Ok(failure.filter(|it| it.0 == pair.numbers[run]).map_or(Finish::Completed, |it| it.1))
        })
    }

    /// The first of these launches of one run, which have no partners, that changes paired memory or may do so.
    fn first_change(&mut self, run: Run, launches: Range<u64>) -> Result<Option<u64>> {
        let pairs = &self.pairing.launches;
        if launches.is_empty() || pairs.count == 0 {
            return Ok(launches.clone().next());
        }
        let near = pairs.before(run, launches.start).min(pairs.count - 1);
        let layout = Layout::at(&self.pairing.regions, self.called(near)?);
        let pages = Vec::from_iter(layout.pairs.iter().flat_map(|it| it.pages()).map(|it| it.span(run)));
        for launch in launches.clone().take(MAX_HARMLESS) {
            let session = &mut *self.sessions[run];
            let mut hashes =
                |after| session.hashes_at(session.position(launch, after)?, pages.clone()).map(|it| it.0);
            let (before, after) = (if_possible(hashes(false))?, if_possible(hashes(true))?);
            if before != after || after.is_none() {
                return Ok(Some(launch));
            }
        }
        Ok(launches.clone().nth(MAX_HARMLESS).map(|_| launches.start))
    }

    /// The first launch of a run after so many pairs.
    fn launch_after_pairs(&self, run: Run, pairs: u64) -> u64 {
        let start = self.sessions[run].trace().start().launch;
        pairs.checked_sub(1).map_or(start, |last| self.pairing.launches.of(last)[run] + 1)
    }

    /// Of the launches with no partner that lead up to the writer of a value, the first that changes anything.
    fn explain_unpaired_writer(&mut self, run: Run, writer: u64, value: Values) -> Result<Option<Parting>> {
        let first = self.launch_after_pairs(run, self.pairing.launches.before(run, writer));
        let earlier = self.first_change(run, first..writer)?;
        self.explain_unpaired(run, earlier.unwrap_or(writer), earlier.is_none().then_some(value)).map(Some)
    }

    fn explain_unpaired(&mut self, run: Run, launch: u64, result: Option<Values>) -> Result<Parting> {
        let (mut launches, mut step) = (Both::default(), Both::default());
        launches[run] = Some(launch);
        if let Some(value) = result {
            let (session, span) = (&mut *self.sessions[run], value.span(run));
            let found = if_possible(session.accesses(launch, Watched { span, reads: false, writes: true }))?;
            if let Some(hit) = found.as_ref().and_then(|it| it.hits.first()) {
                let place = if_possible(Tracer::new(session).place_of_access(
                    launch,
                    (hit.block, hit.thread),
                    hit.instruction,
                    span,
                ))?;
                step[run] = place.map(|it| {
                    Link::new(
                        Spot::Thread(Box::new(it)),
                        Action::Stores(Space::Global, span),
                        Some(value.value[run]),
                    )
                });
            }
        }
        let kernel = self.sessions[run].launch(launch)?.kernel;
        let name = short_name(&self.sessions[run].trace().catalog().kernel(kernel).name);
        let reason = Reason::Unpaired {
            run,
            may_have_moved: self.pairing.unpaired_kernels[run.other()].contains(&name),
        };
        let caution = self.caution(launches, result)?;
        Ok(Parting { result, step, caution, ..Parting::new(self.labelled(launches)?, reason) })
    }

    /// `None` if both runs fail there alike.
    pub fn explain_failure(
        &mut self,
        (run, launch, finish): (Run, u64, Finish),
        tolerance: Option<f64>,
    ) -> Result<Option<Parting>> {
        let Some(number) = self.pairing.launches.pair_of(run, launch) else {
            let mut parting = self.explain_unpaired(run, launch, None)?;
            parting.failure[run] = describe(finish);
            return Ok(Some(parting));
        };
        let pair = self.pair(number)?;
        let finishes = self.finishes(&pair)?;
        if finishes.a.is_like(finishes.b) {
            return Ok(None);
        }
        let is_its = |it: &Parting| it.launch[run].as_ref().is_some_and(|it| it.0 == launch);
        let parting = self.explain(number, None, tolerance)?;
        Ok(parting.map(|it| if is_its(&it) { Parting { failure: finishes.map(describe), ..it } } else { it }))
    }

    /// The first launch after the last pair that changes paired memory.
    pub fn explain_longer_run(&mut self) -> Result<Option<Parting>> {
        for run in Run::BOTH {
            let rest = self.launch_after_pairs(run, self.pairing.launches.count)
                ..self.sessions[run].trace().catalog().end.launch;
            if let Some(launch) = self.first_change(run, rest)? {
                return self.explain_unpaired(run, launch, None).map(Some);
            }
        }
        Ok(None)
    }

    /// No launch before it was found to differ. `None` if no launch has a part in it.
    pub fn explain_output(&mut self, output: &Copied, tolerance: Option<f64>) -> Result<Option<Parting>> {
        let Some(value) = output.transfer.value else { return Ok(None) };
        let reports = self.each(|run, it| {
            let last =
                output.at[run].launch.checked_sub(1).filter(|&launch| launch >= it.trace().start().launch);
            last.map(|launch| it.replay(Some(launch))).transpose()
        })?;
        let before = self.each(|run, it| it.place_of(output.at[run]))?;
        let replayed = self.read(before, Both::of(|run| value.span(run)))?;
        for run in Run::BOTH
            .into_iter()
            .filter(|&run| !value.value[run].bits.to_le_bytes().starts_with(&replayed[run]))
        {
            let Some(divergence) = reports[run].as_ref().and_then(|it| it.divergence.as_ref()) else {
                continue;
            };
            let cause = Cause::of(self.sessions[run], divergence)?;
            let pair = cause.launch.and_then(|launch| self.pairing.launches.pair_of(run, launch));
            let launch =
                self.labelled(pair.map_or_else(Both::default, |it| self.pairing.launches.of(it).map(Some)))?;
            let reason = match pair {
                Some(_) => Reason::DoesNotRepeat { has_race: cause.kind == crate::divergence::Kind::Race },
                None => Reason::Unknown { cause: "their outputs differ, but their replays do not".into() },
            };
            let caution = Some(format!("the replay of {run} differs from its recording: {divergence}"));
            return Ok(Some(Parting { caution, ..Parting::new(launch, reason) }));
        }
        match self.blame(value, before)? {
            Blame::Unpaired(run, launch, value) => self.explain_unpaired_writer(run, launch, value),
            Blame::Paired(pair, value) => self.explain(pair, Some(value), tolerance),
            Blame::Other(Reason::Input { .. } | Reason::Unwritten { .. }) => Ok(None),
            Blame::Other(reason) => {
                let writers = if let Reason::Order { writers, .. } = &reason {
                    writers.clone()
                } else {
                    Both::default()
                };
                let pairs = Both::of(|run| {
                    self.pairing
                        .launches
                        .pair_of(run, writers[run].as_ref().filter(|it| it.is_launch)?.launch)
                });
                let launches = pairs
                    .a
                    .max(pairs.b)
                    .map_or_else(Both::default, |it| self.pairing.launches.of(it).map(Some));
                Ok(Some(Parting::new(self.labelled(launches)?, reason)))
            }
        }
    }

    /// Where replay has left launches from this cut on uncompared: what the traces themselves show there.
    pub fn infer_from_traces(
        &mut self,
        from: Cut,
        outputs: &[Copied],
        tolerance: Option<f64>,
    ) -> Result<Option<Parting>> {
        let output = outputs.iter().find(|it| it.cut >= from);
        let cuts = from..=output.map_or(Cut::MAX, |it| it.cut);
        let is_beyond = |it: &Values| {
            distance(it.value, 0.0).zip(tolerance).is_none_or(|(distance, tolerance)| distance > tolerance)
        };
        let mut inputs = self.pairing.inputs.iter().filter(|it| cuts.contains(&it.cut));
        let input = inputs.find_map(|it| Some((it, it.transfer.value.filter(is_beyond)?)));
        let caution = Some(
            "it is inferred from the recorded calls: replay has not shown that results differ by it"
                .to_owned(),
        );
        for &pair in self.pairing.other_parameters.iter().filter(|&it| cuts.contains(&(2 * it + 1))) {
            let numbers = self.pairing.launches.of(pair);
            let launch = self.each(|run, it| it.launch(numbers[run]))?;
            if input.is_none_or(|it| it.0.cut > 2 * pair)
                && let Some(reason) = self.other_parameter(&launch, Members::None, None, tolerance)
            {
                return Ok(Some(Parting {
                    caution,
                    ..Parting::new(self.labelled(numbers.map(Some))?, reason)
                }));
            }
        }
        Ok(match (input, output) {
            (Some((input, value)), _) => {
                let reason = Reason::Input { value, writers: input.transfer.copy.clone().map(Some) };
                Some(Parting { caution, ..Parting::new(Both::default(), reason) })
            }
            (None, Some(_)) => {
                let cause =
                    "an output differs, and the launch that made it was not among those compared".into();
                Some(Parting::new(Both::default(), Reason::Unknown { cause }))
            }
            (None, None) => None,
        })
    }
}
