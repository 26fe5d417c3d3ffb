//! The other threads of the block at the present moment.

use rewarp_history::WARP_SIZE;
use rewarp_trace::Dim3;
use rewarp_trace::history::{Access, End};

use crate::error::{Error, Result};
use crate::expression::Evaluator;
use crate::values::value::Content;
use crate::{Caveat, Debugger, Format, Frame};

pub struct ThreadState<'a> {
    pub index: Dim3,
    pub warp: usize,
    pub lane: usize,
    pub state: State,
    /// Its innermost frame outside the toolkit's headers, unless it has exited or is not in the history.
    pub frame: Option<Frame<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// It executes its warp's next instruction.
    Active,
    /// Other lanes of its warp are running without it.
    Divergent,
    AtBarrier,
    Faulted,
    Exited,
    NotInHistory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThreadGroup {
    Warp,
    Block,
}

/// One expression in many threads.
pub struct Survey {
    /// Each thread that is running, with the text of its value or of why it has none.
    pub values: Vec<(Dim3, String)>,
    pub caveats: Vec<Caveat>,
}

impl Debugger {
    /// For each thread of the block, where [`Self::go_to_thread`] would find it.
    pub fn threads(&self) -> Vec<ThreadState<'_>> {
        let (block, own) = (&self.focus.block, self.focus.timeline());
        let mut leaders = vec![None; block.warps.len()];
        leaders[own.rank / WARP_SIZE] = Some((own, self.focus.top.step));
        let states = block.threads().map(|other| {
            let (rank, end) = (other.rank, &other.thread.end);
            let place = |state, frame| ThreadState {
                index: other.thread_index(),
                warp: rank / WARP_SIZE,
                lane: rank % WARP_SIZE,
                state,
                frame,
            };
            if other.is_empty() {
                return place(State::NotInHistory, None);
            }
            let mut there = self.focus.clone();
            if rank != own.rank {
                there.switch(rank);
            }
            let step = there.top.step;
            let is_at_end =
                step == other.last() && !own.runs_with(*other, self.focus.top.step) && rank != own.rank;
            if *end == End::Exited
                && is_at_end
                && own.undecided(self.focus.top.step, *other).start == other.len()
            {
                return place(State::Exited, None);
            }
            let (leader, leaders_step) = *leaders[rank / WARP_SIZE].get_or_insert((other, step));
            let is_active = leader.rank == rank
                || leader.runs_with(*other, leaders_step) && leader.index(leaders_step) == other.index(step);
            let state = match end {
                End::Faulted(_) if step == other.last() => State::Faulted,
                _ if other.instruction(step).barrier => State::AtBarrier,
                _ if is_active => State::Active,
                _ => State::Divergent,
            };
            let shown =
                other.stack(there.top).enumerate().find(|&(_, frame)| block.is_own(other.place(frame).line));
            let (number, point) = shown.unwrap_or((0, there.top));
            place(state, Some(self.describe(other, number, point)))
        });
        states.collect()
    }

    /// An expression in each thread, in its innermost frame of the function that is selected here.
    pub fn survey(&mut self, text: &str, format: Format, among: ThreadGroup) -> Result<Survey> {
        let (here, block) = (self.focus.clone(), self.focus.block.clone());
        let expression = self.parse(text)?;
        let uses_frame = |evaluator: &mut Evaluator| {
            evaluator
                .evaluate(&expression)
                .map(|_| (evaluator.has_used_frame, std::mem::take(&mut evaluator.used)))
        };
        let (needs_frame, mut globals) = self.with_evaluator(here.frame(), uses_frame).0?;
        globals.retain(|(name, value)| !name.starts_with('$') && matches!(value.content, Content::At(..)));
        let is_among =
            |thread: &ThreadState| among == ThreadGroup::Block || thread.warp == here.rank / WARP_SIZE;
        let running = self.threads().into_iter().filter(|thread| is_among(thread) && thread.frame.is_some());
        let running: Vec<_> = running.map(|thread| thread.index).collect();
        let symbol = block.symbol(here.timeline().index(here.frame().step), here.frame().level);

        let mut survey = Survey { values: Vec::new(), caveats: Vec::new() };
        for thread in running {
            self.recording.check_interrupt()?;
            let (shown, caveats) = self.glance_at(thread, None, |debugger| {
                let (focus, timeline) = (debugger.focus.clone(), block.thread(debugger.focus.rank));
                let mut frames = [focus.frame()].into_iter().chain(timeline.stack(focus.top));
                let frame =
                    frames.find(|frame| block.symbol(timeline.index(frame.step), frame.level) == symbol);
                debugger.with_evaluator(frame.unwrap_or(focus.frame()), |evaluator| {
                    // Another function's variable of that name is not the one that was meant.
                    if needs_frame && frame.is_none() {
                        return Err(Error::NoVariables);
                    } else if frame.is_none() {
                        evaluator.used.clone_from(&globals);
                    }
                    evaluator.evaluate(&expression).map(|value| evaluator.show(value, format).1)
                })
            })?;
            let text = shown.unwrap_or_else(|error| match error {
                Error::NoSuchVariable(_) | Error::NoVariables => "<not in scope>".to_owned(),
                error => format!("<{error}>"),
            });
            survey.values.push((thread, text));
            let new: Vec<_> = caveats.into_iter().filter(|caveat| !survey.caveats.contains(caveat)).collect();
            survey.caveats.extend(new.into_iter().filter(|caveat| !matches!(caveat, Caveat::Unreadable(_))));
        }
        Ok(survey)
    }

    /// The last of the loads that the thread was repeating when its time was up.
    pub fn spin(&self) -> Option<Access> {
        self.focus.timeline().spin().cloned()
    }
}
