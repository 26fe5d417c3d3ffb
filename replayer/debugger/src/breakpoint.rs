//! Places in the code as the user names them, and breakpoints on them.

use std::fmt;

use rewarp_image::debug::{Line, full_name, short_name};

use crate::block::Block;
use crate::error::{Error, Result};
use crate::expression::integer;
use crate::stepping::Direction;
use crate::timeline::{Point, Timeline};

/// It is kept by name, so that it means the same in another launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Line { path: String, number: u32 },
    Function(String),
    Instruction { container: String, offset: u32 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Breakpoint {
    pub number: u32,
    pub target: Target,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Line { path, number } => {
                write!(f, "{}:{number}", path.rsplit(['/', '\\']).next().unwrap_or(path))
            }
            Target::Function(name) => f.write_str(name),
            Target::Instruction { container, offset } => write!(f, "{}+{offset:#x}", short_name(container)),
        }
    }
}

/// Whether `whole` is `tail`, or ends in it after a separator.
pub(crate) fn ends_with_part(whole: &str, tail: &str, separator: &str) -> bool {
    whole.strip_suffix(tail).is_some_and(|head| head.is_empty() || head.ends_with(separator))
}

fn is_called(symbol: &str, name: &str) -> bool {
    symbol == name || ends_with_part(&short_name(symbol), name, "::") || full_name(symbol) == name
}

impl Block {
    /// The first instruction of a function with this name, and the function's level there.
    pub fn find_function(&self, name: &str) -> Result<(u32, usize)> {
        let mut rejected = std::collections::HashSet::new();
        let instructions = 0..self.code().instructions.len() as u32;
        let mut everywhere =
            instructions.flat_map(|at| (0..self.places(at).len()).map(move |level| (at, level)));
        let found = everywhere.find(|&(at, level)| {
            rejected.insert(self.symbol(at, level)) && is_called(self.symbol(at, level), name)
        });
        found.ok_or_else(|| Error::NoSuchFunction(name.to_owned()))
    }

    /// `LINE` or `FILE:LINE`; `None` if the text is neither.
    pub fn find_line(&self, text: &str, current: Option<Line>) -> Result<Option<Line>> {
        let (file, number) =
            text.rsplit_once(':').map_or((None, text), |(file, number)| (Some(file), number));
        let Ok(number) = number.trim().parse() else { return Ok(None) };
        let file = match file.map(|name| name.trim().trim_matches(['"', '\'']).trim_start_matches("./")) {
            None => current.ok_or(Error::NoLines)?.file,
            Some(_) if self.info.files().is_empty() => return Err(Error::NoLines),
            Some(name) => (self.info.files().iter().position(|file| ends_with_part(&file.path, name, "/")))
                .ok_or_else(|| Error::NoSuchFile(name.to_owned()))?,
        };
        Ok(Some(Line { file, number }))
    }

    /// A bare line is in the file of `line`, and a bare offset in the function of `instruction`.
    pub fn find_target(&self, text: &str, instruction: u32, line: Option<Line>) -> Result<Target> {
        if let Some(address) = text.strip_prefix('*') {
            let (function, offset) = match address.rsplit_once('+') {
                Some((name, offset)) => (self.find_function(name.trim())?.0, integer(offset.trim())),
                None => (instruction, integer(address.trim())),
            };
            let offset = offset.ok_or_else(|| Error::BadLocation(text.to_owned()))?;
            let container = &self.function(function).container;
            let mut candidates = 0..self.code().instructions.len() as u32;
            if !candidates.any(|at| {
                u64::from(self.instruction(at).offset) == offset && self.function(at).container == *container
            }) {
                return Err(Error::NoSuchInstruction { function: short_name(container), offset });
            }
            return Ok(Target::Instruction { container: container.clone(), offset: offset as u32 });
        }
        let Some(wanted) = self.find_line(text, line)? else {
            return self.find_function(text).map(|_| Target::Function(text.to_owned()));
        };
        let file = &self.info.files()[wanted.file];
        match self.info.lines().filter(|line| line.file == wanted.file && line.number >= wanted.number).min()
        {
            Some(Line { number, .. }) => Ok(Target::Line { path: file.path.clone(), number }),
            None => Err(Error::NoSuchLine { file: file.name().to_owned(), line: wanted.number }),
        }
    }
}

#[derive(Default)]
pub(crate) struct Breakpoints {
    pub all: Vec<Breakpoint>,
    last_number: u32,
    /// By instruction of the block in focus, in order of level. Filled in as they are met.
    triggers: Vec<Option<Vec<Trigger>>>,
}

#[derive(Clone, Copy)]
struct Trigger {
    number: u32,
    level: usize,
    on: On,
}

#[derive(Clone, Copy)]
enum On {
    Line,
    Call,
    Instruction,
}

impl Breakpoints {
    pub fn add(&mut self, target: Target) -> &Breakpoint {
        self.forget_code();
        self.last_number += 1;
        self.all.push_mut(Breakpoint { number: self.last_number, target })
    }

    pub fn remove(&mut self, number: u32) -> Result<()> {
        self.forget_code();
        let index = self.all.iter().position(|breakpoint| breakpoint.number == number);
        self.all.remove(index.ok_or(Error::NoSuchBreakpoint(number))?);
        Ok(())
    }

    pub fn forget_code(&mut self) {
        self.triggers.clear();
    }

    /// The first breakpoint at this step that lies past `from`, and the frame that it is in.
    pub fn hit(
        &mut self,
        timeline: Timeline,
        step: u32,
        direction: Direction,
        from: Point,
    ) -> Option<(u32, Point)> {
        if self.all.is_empty() {
            return None;
        }
        let index = timeline.index(step);
        self.triggers.resize(timeline.block.code().instructions.len(), None);
        let triggers =
            self.triggers[index as usize].get_or_insert_with(|| triggers(&self.all, timeline.block, index));
        let hits = triggers.iter().filter(|&&Trigger { level, on, .. }| {
            let begins = match on {
                On::Line => timeline.beginnings(step).line <= level,
                On::Call => timeline.beginnings(step).call <= level,
                On::Instruction => step != from.step,
            };
            begins && direction.is_past((step, level), (from.step, from.level))
        });
        direction.first(hits).map(|trigger| (trigger.number, Point { step, level: trigger.level }))
    }

    /// The nearest hit past `step` of `current` by another thread of the block, with that thread's rank.
    pub fn hit_elsewhere(
        &mut self,
        current: Timeline,
        step: u32,
        direction: Direction,
    ) -> Option<(usize, u32, Point)> {
        if self.all.is_empty() {
            return None;
        }
        // No thread counts as ahead of one that has only just started.
        let just_started = direction == Direction::Forward && step <= current.first_line().step;
        let now = current.moment(if just_started { 0 } else { step });
        let others = current.block.threads().filter(|other| other.rank != current.rank && other.len() > 0);
        let hits = others.filter_map(|other| {
            let outside =
                Point { step: if direction == Direction::Forward { 0 } else { other.len() }, level: 0 };
            direction.steps(other.step_from(now).min(other.len() - 1), other.len()).find_map(|step| {
                let (number, point) = self.hit(other, step, direction, outside)?;
                let moment = other.moment(step);
                let is_new = direction.is_past(moment, now) && !other.runs_with(current, step);
                is_new.then_some((moment, (other.rank, number, point)))
            })
        });
        let nearest = hits.reduce(|best, hit| if direction.is_past(best.0, hit.0) { hit } else { best });
        nearest.map(|(_, hit)| hit)
    }
}

fn triggers(breakpoints: &[Breakpoint], block: &Block, index: u32) -> Vec<Trigger> {
    let (places, instruction) = (block.places(index), block.instruction(index));
    // A function's header line is all prologue, so a breakpoint on it is one on the function.
    let header = index.checked_sub(1).filter(|&before| {
        block.is_before_body(before) && block.instruction(before).function == instruction.function
    });
    let mut triggers = Vec::new();
    for (level, place) in places.iter().enumerate() {
        for Breakpoint { number, target } in breakpoints {
            let on = match target {
                Target::Line { path, number } => {
                    let is_it =
                        |line: Line| line.number == *number && block.info.files()[line.file].path == *path;
                    let on_header =
                        level == 0 && header.and_then(|at| block.places(at)[0].line).is_some_and(is_it);
                    place.line.is_some_and(is_it).then_some(On::Line).or(on_header.then_some(On::Call))
                }
                Target::Function(name) => is_called(block.symbol(index, level), name).then_some(On::Call),
                Target::Instruction { container, offset } => {
                    let here = *offset == instruction.offset && *container == block.function(index).container;
                    (here && level + 1 == places.len()).then_some(On::Instruction)
                }
            };
            triggers.extend(on.map(|on| Trigger { number: *number, level, on }));
        }
    }
    triggers
}
