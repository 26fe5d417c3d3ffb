//! Runs that look for races in one launch: with a journal, or with chaos from a seed.

use std::ops::RangeInclusive;
use std::sync::Arc;

use rewarp_probes::journal::{Coverage, Journal};
use rewarp_trace::history::{Capture, Fidelity, Offender, Outcome};
use rewarp_trace::{Dim3, Writer};

use super::Session;
use super::histories::CHAOS_PREFIX;
use crate::device::{Finish, Focus, Logged, Scope};
use crate::worker::request::{self, ChaosLogging, ChaosRun};
use crate::{Error, Work};

/// How it ends, if one step shows the effect best: a thread's rank follows the first, and its step the second.
const SIGHT: [&str; 2] = ["; see thread ", " at step "];

/// How one run of a launch ended.
#[derive(Clone, Debug)]
pub struct RunOutcome {
    /// `None` for a plain run.
    pub seed: Option<u64>,
    pub finish: Finish,
    /// Each page with its hash, if it completed.
    pub pages: Vec<(u64, u64)>,
    /// Replay from there on meets the recorded outputs and hashes, or it has the recorded fault.
    pub meets_recording: bool,
}

impl Session {
    /// One run of the whole grid.
    pub fn journal(&mut self, launch: u64, coverage: Coverage) -> Result<(Journal, Finish), Error> {
        let (journal, finish) =
            self.ask_logged(launch, false, |faults| request::KeepJournal { launch, coverage, faults })?;
        self.workers.meter.charge(Work::of_log(journal.slots().into()));
        Ok((journal, finish))
    }

    /// With a seed, the GPU delays warps by it and the emulator schedules them by it.
    pub fn trial(&mut self, launch: u64, seed: Option<u64>) -> Result<RunOutcome, Error> {
        Ok(self.run_with_chaos(launch, seed, ChaosLogging::Nothing)?.0)
    }

    /// The threads that fault with this seed, if the launch faults again.
    pub fn chaos_offenders(&mut self, launch: u64, seed: u64) -> Result<Vec<Offender>, Error> {
        Ok(self.run_with_chaos(launch, Some(seed), ChaosLogging::Offenders)?.1.offenders)
    }

    /// A run with chaos, and as much of the history of a block's warps as its log holds. A fault must be `expected`, or it takes the
    /// history with it. The capture is not kept, and its outcome is the caller's to say: see [`Session::keep_chaos_history`].
    pub fn shaken_capture(
        &mut self,
        launch: u64,
        block: Dim3,
        warps: RangeInclusive<u32>,
        seed: u64,
        expected: Finish,
    ) -> Result<(RunOutcome, Option<Capture>), Error> {
        let plain = self.examine(launch)?;
        let last = (*warps.end()).min((self.launch(launch)?.block.volume().max(1) as u32 - 1) / 32);
        let first = last.min(*warps.start());
        let (scope, window_steps) = (Scope::Warps(first, last), self.histories.window_steps);
        let focus = Focus {
            block,
            thread: 32 * first,
            scope,
            window_steps,
            expected,
            has_offenders: false,
            seed: Some(seed),
        };
        let (trial, run) = self.run_with_chaos(launch, Some(seed), ChaosLogging::Block(focus))?;
        let fidelity = match plain.fidelity_before() {
            Fidelity::Diverged(_) if trial.meets_recording && trial.finish == Finish::Completed => {
                Fidelity::Verified
            }
            fidelity => fidelity,
        };
        let outcome = Outcome::Differs(String::new());
        let capture = |history| Capture { launch, block, history, fidelity, outcome, memory: Vec::new() };
        Ok((trial, run.logged.map(|it| capture(it.history))))
    }

    fn run_with_chaos(
        &mut self,
        launch: u64,
        seed: Option<u64>,
        logging: ChaosLogging,
    ) -> Result<(RunOutcome, ChaosRun), Error> {
        let is_good = |run: &ChaosRun| run.logged.iter().all(Logged::has_steady_clock);
        let mut run =
            self.ask_until(launch, &request::RunWithChaos { launch, seed, logging }, is_good, |it| {
                Some(it.finish)
            })?;
        self.note_history(run.logged.as_ref());
        let ChaosRun { finish, meets_recording, .. } = run;
        Ok((RunOutcome { seed, finish, pages: std::mem::take(&mut run.pages), meets_recording }, run))
    }

    /// Makes this the history of its block, and gives it an outcome with the seed and with `effect`. `sight` is the
    /// rank of the thread to open it in, and the step.
    pub fn keep_chaos_history(
        &mut self,
        mut capture: Capture,
        seed: u64,
        effect: &str,
        sight: Option<(u32, u32)>,
    ) -> Result<(), Error> {
        let sight =
            sight.map_or(String::new(), |(rank, step)| format!("{}{rank}{}{step}", SIGHT[0], SIGHT[1]));
        capture.outcome = Outcome::Differs(format!("{CHAOS_PREFIX}{seed}: {effect}{sight}"));
        capture.memory = self.excerpts(&capture)?;
        self.histories.kept.retain(|kept| (kept.launch, kept.block) != (capture.launch, capture.block));
        self.histories.of_chaos = Some(Arc::new(capture));
        Ok(())
    }

    /// Adds the history that [`Session::keep_chaos_history`] was given to the trace's own file.
    pub fn save_chaos_history(&mut self) -> Result<(), Error> {
        let Some(capture) = &self.histories.of_chaos else { return Ok(()) };
        let mut writer = Writer::adding_to(&self.trace)?;
        writer.save_capture(capture)?;
        Ok(writer.flush()?)
    }

    /// Where to open the latest history of a run of this launch with chaos, from this session or an earlier one: its block,
    /// a thread, and perhaps that thread's step.
    pub fn saved_chaos_thread(&mut self, launch: u64) -> Result<Option<(Dim3, Dim3, Option<u32>)>, Error> {
        let Some(kept) = self.histories.of_chaos(&self.trace, launch)? else { return Ok(None) };
        let sight = |how: &str| {
            let (rank, step) = how.rsplit_once(SIGHT[0])?.1.split_once(SIGHT[1])?;
            rank.parse().ok().zip(step.parse().ok())
        };
        let (rank, step) = if let Outcome::Differs(how) = &kept.outcome { sight(how) } else { None }.unzip();
        Ok(Some((kept.block, self.launch(launch)?.block.index_of(rank.unwrap_or(0)), step)))
    }
}
