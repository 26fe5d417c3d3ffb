//! Breakpoints and watchpoints, and what the user has said about each.

use std::collections::HashMap;
use std::rc::Rc;

use rewarp_trace::Dim3;

use super::device_condition::{Plan, Site};
use super::target::{Spots, Target, entrances};
use super::watch::{Watch, WatchKind};
use crate::Debugger;
use crate::error::{Error, Result};
use crate::expression::{Expression, parse};
use crate::history::program::Program;

const KEPT_PROGRAMS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breakpoint {
    pub number: u32,
    pub target: Target,
    pub terms: StopConditions,
    /// How often a movement has met it, in either direction. Lanes that meet it together count once.
    pub hits: u64,
}

/// When a breakpoint stops a movement. The default is always, for every thread of every launch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StopConditions {
    pub condition: Option<String>,
    pub block: Option<Dim3>,
    pub thread: Option<Dim3>,
    /// So many more hits are passed over.
    pub ignore: u64,
    /// It is deleted when it stops.
    pub temporary: bool,
    pub disabled: bool,
}

impl StopConditions {
    /// Whether threads that come to the breakpoint may differ in whether they stop.
    pub(crate) fn is_selective(&self) -> bool {
        self.condition.is_some() || self.block.is_some() || self.thread.is_some()
    }
}

impl Breakpoint {
    pub fn is_watchpoint(&self) -> bool {
        matches!(self.target, Target::Watch { .. })
    }

    pub(crate) fn is_once_a_launch(&self) -> bool {
        matches!(self.target, Target::Kernel(_)) && !self.terms.is_selective()
    }
}

/// A breakpoint on code, for one program.
pub(crate) struct Armed {
    pub breakpoint: Breakpoint,
    pub spots: Spots,
    pub condition: Option<Result<Expression, String>>,
}

pub(crate) type ArmedProgram = (Rc<Program>, Rc<[Armed]>);

#[derive(Default)]
pub(crate) struct Breakpoints {
    pub all: Vec<Breakpoint>,
    pub watches: HashMap<u32, Watch>,
    last_number: u32,
    armed: Vec<ArmedProgram>,
    /// It grows whenever the places that may stop a movement change.
    pub edition: u64,
}

impl Breakpoints {
    pub fn add(&mut self, target: Target, terms: StopConditions) -> &Breakpoint {
        self.changed();
        self.last_number += 1;
        self.all.push_mut(Breakpoint { number: self.last_number, target, terms, hits: 0 })
    }

    fn index(&self, number: u32) -> Result<usize> {
        self.all.iter().position(|it| it.number == number).ok_or(Error::NoSuchBreakpoint(number))
    }

    pub fn remove(&mut self, number: u32) -> Result<()> {
        self.all.remove(self.index(number)?);
        self.watches.remove(&number);
        self.changed();
        Ok(())
    }

    fn changed(&mut self) {
        self.armed.clear();
        self.edition += 1;
    }

    pub fn enabled(&self) -> impl Iterator<Item = &Breakpoint> {
        self.all.iter().filter(|breakpoint| !breakpoint.terms.disabled)
    }

    pub fn enabled_watches(&self) -> impl Iterator<Item = &Watch> {
        self.enabled().filter_map(|breakpoint| self.watches.get(&breakpoint.number))
    }

    /// Those that are enabled and lie in this program.
    pub fn armed(&mut self, program: &Rc<Program>) -> Rc<[Armed]> {
        if let Some((_, armed)) = self.armed.iter().find(|(known, _)| Rc::ptr_eq(known, program)) {
            return armed.clone();
        }
        let armed = self.enabled().filter(|it| !it.is_watchpoint()).map(|breakpoint| Armed {
            spots: Spots::of(&breakpoint.target, program),
            condition: (breakpoint.terms.condition.as_ref())
                .map(|text| parse(text, &program.info).map_err(|error| error.to_string())),
            breakpoint: breakpoint.clone(),
        });
        let armed: Rc<[_]> = armed.filter(|armed| !armed.spots.is_empty()).collect();
        self.armed.truncate(KEPT_PROGRAMS - 1);
        self.armed.insert(0, (program.clone(), armed.clone()));
        armed
    }

    /// Counts a hit of each of these, and returns the first that stops.
    pub fn count_hit(&mut self, numbers: &[u32]) -> Option<u32> {
        let mut stopping = Vec::new();
        for breakpoint in self.all.iter_mut().filter(|it| numbers.contains(&it.number)) {
            breakpoint.hits += 1;
            match &mut breakpoint.terms.ignore {
                0 => stopping.push((breakpoint.number, breakpoint.terms.temporary)),
                left => *left -= 1,
            }
        }
        for &(number, _) in stopping.iter().filter(|(_, temporary)| *temporary) {
            self.remove(number).expect("it has just been seen");
        }
        stopping.first().map(|&(number, _)| number)
    }
}

impl Debugger {
    pub fn breakpoints(&self) -> &[Breakpoint] {
        &self.breakpoints.all
    }

    /// `LINE`, `+N`, `FILE:LINE`, `FUNCTION`, `KERNEL`, `*OFFSET` or `*FUNCTION+OFFSET`, in the code of any launch;
    /// if the text is empty, where the selected frame is. A line without code stands for the next that has some.
    pub fn find_target(&mut self, location: &str) -> Result<Target> {
        let (timeline, frame) = (self.focus.timeline(), self.focus.frame());
        let line = timeline.place(frame).line;
        let location = match line {
            _ if !location.is_empty() => location.to_owned(),
            Some(line) => line.number.to_string(),
            None => "*$pc".to_owned(),
        };
        self.recording.find_target(&location, &self.focus.block, timeline.index(frame.step), line)
    }

    /// At a location as [`Self::find_target`] takes it, with the default terms.
    pub fn add_breakpoint(&mut self, location: &str) -> Result<&Breakpoint> {
        let target = self.find_target(location)?;
        self.set_breakpoint(target, StopConditions::default())
    }

    pub fn set_breakpoint(&mut self, target: Target, terms: StopConditions) -> Result<&Breakpoint> {
        if let Target::Watch { expression, kind } = &target {
            return self.add_watchpoint(expression, *kind, false, terms);
        }
        self.check_terms(&target, &terms)?;
        self.anchor = None;
        Ok(self.breakpoints.add(target, terms))
    }

    /// Watches an expression of the selected frame. With `by_location`, it watches the memory that the expression
    /// names now, whatever becomes of the variables in it.
    pub fn add_watchpoint(
        &mut self,
        expression: &str,
        kind: WatchKind,
        by_location: bool,
        terms: StopConditions,
    ) -> Result<&Breakpoint> {
        let watch = self.make_watch(expression, kind, by_location)?;
        let target = Target::Watch { expression: expression.to_owned(), kind };
        self.check_terms(&target, &terms)?;
        self.anchor = None;
        let number = self.breakpoints.add(target, terms).number;
        self.breakpoints.watches.insert(number, watch);
        Ok(self.breakpoints.all.last().expect("it has just been added"))
    }

    pub fn change_breakpoint(
        &mut self,
        number: u32,
        change: impl FnOnce(&mut StopConditions),
    ) -> Result<&Breakpoint> {
        let index = self.breakpoints.index(number)?;
        let Breakpoint { target, terms: old, .. } = self.breakpoints.all[index].clone();
        let mut terms = old.clone();
        change(&mut terms);
        if (&terms.condition, terms.block, terms.thread) != (&old.condition, old.block, old.thread) {
            self.check_terms(&target, &terms)?;
        }
        self.anchor = None;
        self.breakpoints.changed();
        self.breakpoints.all[index].terms = terms;
        Ok(&self.breakpoints.all[index])
    }

    pub fn delete_breakpoint(&mut self, number: u32) -> Result<()> {
        self.breakpoints.remove(number)
    }

    /// As far as the code in focus can tell, if the target is in it.
    fn check_terms(&mut self, target: &Target, terms: &StopConditions) -> Result<()> {
        let block = self.focus.block.clone();
        let spots = Spots::of(target, &block);
        let is_here = !spots.is_empty();
        match (terms.block, terms.thread) {
            (Some(index), _) if is_here && !block.launch().grid.contains(index) => {
                return Err(Error::NoSuchBlock { index, size: block.launch().grid });
            }
            (_, Some(index)) if is_here && !block.launch().block.contains(index) => {
                return Err(Error::NoSuchThread { index, size: block.launch().block });
            }
            _ => {}
        }
        let Some(text) = &terms.condition else { return Ok(()) };
        match parse(text, &block.info) {
            Ok(condition) if is_here => {
                // It is enough that the condition makes sense at one of the places.
                let (mut outside, mut failure) = (self.recording.around(&block), None);
                for entrance in entrances(&spots, &block) {
                    let site = Site::new(&block, &self.values, block.launch(), entrance);
                    let Err(error) = Plan::all(&condition, site, &mut outside) else { return Ok(()) };
                    failure.get_or_insert(error);
                }
                failure.map_or(Ok(()), Err)
            }
            Ok(condition) if matches!(target, Target::Watch { .. }) => {
                self.with_evaluator(self.focus.frame(), |evaluator| evaluator.holds(&condition).map(drop)).0
            }
            // It may cast to a type that only the other code has.
            Err(error) if is_here || !text.contains(')') => Err(error),
            _ => Ok(()),
        }
    }
}
