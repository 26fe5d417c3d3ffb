//! Runs one launch with chaos until it ends otherwise than a plain run does, and captures that.

use rewarp_origin::{Place, Tracer};
use rewarp_replayer::{Finish, RunOutcome, Session, Work, describe_code};
use rewarp_trace::history::{AccessKind, Capture, End};
use rewarp_trace::{Dim3, Launch};

use crate::conflicts::{Accessor, Conflict};
use crate::launch::{RaceSearch, USUAL_WORK};
use crate::overtaking::{self, Overtaking};
use crate::{Between, Report, Result};

const SLOTS: u32 = 1 << 21;
/// With more accesses than this, a block's history may not reach its race, so only the warps that race are logged.
const LONG_BLOCK_SLOTS: u32 = 1 << 18;
/// Each of the two searches, without a history and with one, ends after so many runs or so much work.
const RUNS: u64 = 200;
const WORK: Work = Work::seconds(30);
/// Once a run shows the race, so many more are made in search of the recorded outcome.
const FURTHER_RUNS: u64 = 8;
const FURTHER_WORK: Work = Work::seconds(3);

pub struct Chaos {
    /// The races inside the launch.
    pub report: Report,
    /// How many runs with chaos were made.
    pub runs: u64,
    /// A plain run meets the recording.
    pub plain_is_recorded: bool,
    pub caught: Option<Caught>,
}

/// A run that ended otherwise than the plain one.
pub struct Caught {
    pub seed: u64,
    pub finish: Finish,
    /// How it differs, in words.
    pub effect: String,
    /// It meets the recording, and the plain run does not.
    pub is_recorded_outcome: bool,
    /// The block whose history the session now has. `None` if no run with a history went wrong.
    pub block: Option<Dim3>,
    /// Where that history shows it best: the fault, or an access that races.
    pub place: Option<Place>,
    /// If that is a load which was overtaken or came too early, with the store's place.
    pub overtaking: Option<(Overtaking, Place)>,
}

struct ChaosSearch<'a> {
    session: &'a mut Session,
    number: u64,
    launch: Launch,
    plain: RunOutcome,
    conflicts: Vec<Conflict>,
    is_long: bool,
    runs: u64,
    /// A run that gives the recorded outcome is worth most: the plain run does not, and there is hope of one.
    seeks_recorded: bool,
}

/// Tries `seed` and the seeds after it. The session keeps the history; [`Session::save_chaos_history`] saves it.
pub fn run_with_chaos(session: &mut Session, number: u64, seed: u64) -> Result<Chaos> {
    let mut report = Report::default();
    let races = RaceSearch::begin(session, number, SLOTS, session.budget(USUAL_WORK))?;
    let (is_long, conflicts) = (races.block_slots > LONG_BLOCK_SLOTS, races.conclude(session, &mut report)?);
    let (launch, plain) = (session.launch(number)?, session.trial(number, None)?);
    let mut search = ChaosSearch {
        session,
        number,
        launch,
        seeks_recorded: !plain.meets_recording,
        plain,
        conflicts,
        is_long,
        runs: 0,
    };
    let found = search
        .search(seed, |search, seed| Ok((search.session.trial(number, Some(seed))?, Some(((), true)))))?;
    let caught = found.map(|(trial, ())| search.capture(&trial)).transpose()?;
    Ok(Chaos { report, runs: search.runs, plain_is_recorded: search.plain.meets_recording, caught })
}

impl ChaosSearch<'_> {
    /// The best run that differs from the plain one. `run` may give what it logged, and whether that shows the race.
    fn search<T>(
        &mut self,
        first: u64,
        mut run: impl FnMut(&mut Self, u64) -> Result<(RunOutcome, Option<(T, bool)>)>,
    ) -> Result<Option<(RunOutcome, T)>> {
        let (mut best, mut end, mut budget) = (None, RUNS, self.session.budget(WORK));
        for nth in 0.. {
            if nth == end || nth > 0 && self.session.has_used_up(&budget) {
                break;
            }
            self.runs += 1;
            let (trial, logged) = run(self, first.wrapping_add(nth))?;
            let differs = (trial.finish, &trial.pages) != (self.plain.finish, &self.plain.pages);
            let Some((logged, shows)) = logged.filter(|_| differs) else { continue };
            if shows && best.as_ref().is_none_or(|((shown, _), _): &((bool, bool), _)| !shown) {
                (end, budget) = (nth + 1 + FURTHER_RUNS, self.session.budget(FURTHER_WORK));
            }
            let worth = (shows, !self.seeks_recorded || trial.meets_recording);
            if best.as_ref().is_none_or(|(known, _)| worth > *known) {
                best = Some((worth, (trial, logged)));
            }
            if worth == (true, true) {
                break;
            }
        }
        Ok(best.map(|(_, found)| found))
    }

    /// A thread that races, in the block that is most likely to show it.
    fn suspect(&self) -> Option<(Conflict, Accessor)> {
        let rank = |it: &&Conflict| {
            [Between::Warps, Between::Blocks].iter().position(|&kind| kind == it.between).unwrap_or(2)
        };
        let conflict = self.conflicts.iter().min_by_key(|it| (rank(it), it.warps().count()))?;
        let load = conflict.parties.into_iter().rfind(|party| party.kind == AccessKind::Load);
        Some((*conflict, load.unwrap_or(conflict.parties[1])))
    }

    /// Logging slows the block down, so the run that is captured has to be found anew.
    fn capture(&mut self, found: &RunOutcome) -> Result<Caught> {
        let (number, seed, suspect) = (self.number, found.seed.unwrap_or_default(), self.suspect());
        self.seeks_recorded &= found.meets_recording;
        let faults = matches!(found.finish, Finish::Faulted(_));
        let offenders = if faults { self.session.chaos_offenders(number, seed)? } else { Vec::new() };
        let suspected = self.launch.grid.index_of(suspect.map_or(0, |(_, party)| party.block.into()));
        let block = offenders.first().map_or(suspected, |offender| offender.block);
        let racing = self.conflicts.iter().flat_map(|it| it.parties).map(|party| party.instruction).collect();

        let warps = match suspect {
            Some((conflict, _)) if self.is_long && !faults && conflict.between == Between::Warps => {
                conflict.warps()
            }
            _ => 0..=u32::MAX,
        };
        // Not every race between warps looks like overtaking.
        let patience = self.runs + FURTHER_RUNS;

        let captured = self.search(seed, |search, seed| {
            let (trial, capture) =
                search.session.shaken_capture(number, block, warps.clone(), seed, found.finish)?;
            let logged = capture.map(|capture| {
                let overtaking = overtaking::first(&capture.history, &racing);
                let shows = match suspect {
                    _ if faults => offender(&capture).is_some(),
                    Some((conflict, party))
                        if conflict.between == Between::Warps && party.kind == AccessKind::Load =>
                    {
                        overtaking.is_some() || search.runs > patience
                    }
                    _ => true,
                };
                ((capture, overtaking), shows)
            });
            Ok((trial, logged))
        })?;
        let Some((trial, (capture, overtaking))) = captured else { return Ok(self.describe(found)) };

        let mut caught = Caught { block: Some(block), ..self.describe(&trial) };
        let overtaking = overtaking.filter(|_| offender(&capture).is_none());
        let sight = offender(&capture).or(overtaking.map(|it| it.load)).or_else(|| {
            let (_, party) = suspect?;
            let steps = &capture.history.threads.get(party.thread as usize)?.steps;
            Some((party.thread, steps.iter().position(|&it| it == party.instruction)? as u32))
        });
        let label = if caught.is_recorded_outcome {
            "this is the recorded outcome"
        } else {
            "this is not the recorded outcome"
        };
        // Just after an access, the debugger knows what is there.
        let opening = sight.map(|(rank, step)| (rank, step + 1));
        self.session.keep_chaos_history(
            capture,
            caught.seed,
            &format!("{}; {label}", caught.effect),
            opening,
        )?;
        let mut tracer = Tracer::new(self.session);
        let mut place = |(rank, step): (u32, u32)| {
            tracer.place_of_step(number, (block, self.launch.block.index_of(rank.into())), step)
        };
        caught.place = sight.map(&mut place).transpose()?;
        caught.overtaking = overtaking.map(|it| place(it.store).map(|store| (it, store))).transpose()?;
        Ok(caught)
    }

    fn describe(&self, trial: &RunOutcome) -> Caught {
        let mut differing =
            trial.pages.iter().zip(&self.plain.pages).filter(|(a, b)| a != b).map(|(page, _)| page.0);
        let effect = match (trial.finish, differing.next()) {
            (Finish::Faulted(code), _) => format!("it fails with {}", describe_code(code)),
            (Finish::TimedOut, _) => "it does not end in time".to_owned(),
            (Finish::Completed, Some(page)) => format!("its output differs, first in the page at {page:#x}"),
            (Finish::Completed, None) => "it completes".to_owned(),
        };
        Caught {
            seed: trial.seed.unwrap_or_default(),
            finish: trial.finish,
            effect,
            // If both runs meet the recording, what differs was overwritten before anything recorded it.
            is_recorded_outcome: trial.meets_recording && !self.plain.meets_recording,
            block: None,
            place: None,
            overtaking: None,
        }
    }
}

/// The rank of the first thread that faults, and its last step.
fn offender(capture: &Capture) -> Option<(u32, u32)> {
    let (rank, thread) =
        (0..).zip(&capture.history.threads).find(|(_, it)| matches!(it.end, End::Faulted(_)))?;
    Some((rank, thread.steps.len().checked_sub(1)? as u32))
}
