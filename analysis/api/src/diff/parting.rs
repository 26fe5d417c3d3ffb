//! From a difference that the search has met, in a result, an output or an ending, to the launch that is to blame.

use std::ops::Range;

use rewarp_image::debug::short_name;
use rewarp_origin::{Action, Link, Spot, Tracer};
use rewarp_replayer::{Finish, Watched, describe_code};
use rewarp_trace::history::{Fidelity, Space};

use super::launches::Cut;
use super::memory::Runs;
use super::numbers::distance;
use super::pairing::Copied;
use super::parameters::Members;
use super::reason::{Lead, if_possible};
use super::regions::{Layout, pages_of};
use super::writers::Blame;
use super::{Both, Parting, Reason, Run, Values};
use crate::Result;
use crate::divergence::Cause;

/// A value is followed back through so many launches that the search passed.
const MAX_EARLIER_LAUNCHES: usize = 8;
/// Of a stretch of launches that only one run has, so many are tried for an effect. A longer one is taken to have one.
const MAX_HARMLESS: usize = 8;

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

    /// The first of these launches of one run, which have no partners, that changes paired memory or may do so.
    fn first_change(&mut self, run: Run, launches: Range<u64>) -> Result<Option<u64>> {
        let pairs = &self.pairing.launches;
        if launches.is_empty() || pairs.count == 0 {
            return Ok(launches.clone().next());
        }
        let near = pairs.before(run, launches.start).min(pairs.count - 1);
        let layout = Layout::at(&self.pairing.regions, self.called(near)?);
        let pages = Vec::from_iter(pages_of(&layout.pairs).iter().map(|it| it.span(run)));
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
