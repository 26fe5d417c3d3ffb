//! Places in the code as the user names them, and the instructions that they stand for.

use std::collections::{HashMap, HashSet};
use std::fmt;

use rewarp_image::debug::{Line, full_name, short_name};
use rewarp_trace::KernelId;
use rewarp_trace::history::Form;

use super::watch::WatchKind;
use crate::error::{Error, Result};
use crate::expression::{ends_with_part, integer};
use crate::history::program::Program;
use crate::history::timeline::Timeline;
use crate::modules::launched_kernels;
use crate::session_cache::Recording;

/// It is kept by name, so that it means the same in another launch.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Line {
        path: String,
        number: u32,
    },
    Function(String),
    Instruction {
        container: String,
        offset: u32,
    },
    /// The start of each launch of a kernel, or of any. Unlike a function's, it is not met again in each warp.
    Kernel(Option<String>),
    Watch {
        expression: String,
        kind: WatchKind,
    },
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Target::Line { path, number } => write!(f, "{}:{number}", file_name(path)),
            Target::Function(name) | Target::Kernel(Some(name)) => f.write_str(name),
            Target::Kernel(None) => f.write_str("every launch"),
            Target::Instruction { container, offset } => write!(f, "{}+{offset:#x}", short_name(container)),
            Target::Watch { expression, .. } => f.write_str(expression),
        }
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The name may have namespaces, template arguments and parameters, or not.
pub(crate) fn is_called(symbol: &str, name: &str) -> bool {
    let has_signature = || {
        let (full, name) = (full_name(symbol), name.replace(' ', ""));
        let starts = full.match_indices([' ', ':']).map(|(at, _)| at + 1).chain([0]);
        let mut tails = starts.filter(|&at| !full[..at].contains('(')).map(|at| full[at..].replace(' ', ""));
        tails.any(|tail| {
            tail.strip_prefix(&name).is_some_and(|rest| matches!(rest, "" | "const") || rest.starts_with('('))
        })
    };
    symbol == name
        || ends_with_part(&short_name(symbol), name, "::")
        || name.contains(['<', '(']) && has_signature()
}

/// The file's name, if it has one, and the number of `LINE`, `+N`, `-N` or `FILE:LINE`.
fn split_line(text: &str, current: Option<Line>) -> Option<(Option<&str>, u32)> {
    let Some((file, number)) = text.rsplit_once(':') else {
        let relative = || current.map_or(0, |line| line.number).checked_add_signed(text.parse().ok()?);
        return Some((None, if text.starts_with(['+', '-']) { relative()? } else { text.parse().ok()? }));
    };
    Some((Some(file.trim().trim_matches(['"', '\'']).trim_start_matches("./")), number.trim().parse().ok()?))
}

/// The two parts of `FUNCTION+OFFSET`.
fn split_offset(address: &str) -> Option<(&str, &str)> {
    address.rsplit_once('+').map(|(name, offset)| (name.trim(), offset.trim()))
}

/// Without the `FILE:` that gdb allows before it.
fn function_name(text: &str) -> &str {
    let file = text.split_once(':').filter(|(file, name)| file.contains('.') && !name.starts_with(':'));
    file.map_or(text, |(_, name)| name).trim().trim_matches(['"', '\''])
}

impl Program {
    /// The first instruction of a function with this name, and the function's level there.
    pub fn find_function(&self, name: &str) -> Result<(u32, usize)> {
        let mut rejected = HashSet::new();
        let found = self.levels().find(|&(at, level)| {
            rejected.insert(self.symbol(at, level)) && is_called(self.symbol(at, level), function_name(name))
        });
        found.ok_or_else(|| Error::NoSuchFunction(name.to_owned()))
    }

    /// `None` if the text names no line.
    pub fn find_line(&self, text: &str, current: Option<Line>) -> Result<Option<Line>> {
        let Some((file, number)) = split_line(text, current) else { return Ok(None) };
        let files = self.info.files();
        let file = match file {
            None => current.ok_or(Error::NoLines)?.file,
            Some(_) if files.is_empty() => return Err(Error::NoLines),
            Some(name) => (current.map(|line| line.file).into_iter().chain(0..files.len()))
                .find(|&file| ends_with_part(&files[file].path, name, "/"))
                .ok_or_else(|| Error::NoSuchFile(name.to_owned()))?,
        };
        Ok(Some(Line { file, number }))
    }

    /// A bare line is in the file of `line`, and a bare offset in the function of `instruction`.
    pub fn find_target(&self, text: &str, instruction: u32, line: Option<Line>) -> Result<Target> {
        if let Some(address) = text.strip_prefix('*') {
            let here = u64::from(self.instruction(instruction).offset);
            let (function, offset) = match split_offset(address) {
                Some(("$pc", offset)) => (instruction, integer(offset).and_then(|it| it.checked_add(here))),
                Some((name, offset)) => (self.find_function(name)?.0, integer(offset)),
                None if address.trim() == "$pc" => (instruction, Some(here)),
                None => (instruction, integer(address.trim())),
            };
            let offset = offset.ok_or_else(|| Error::BadLocation(text.to_owned()))?;
            let container = &self.function(function).container;
            if !self.instructions().any(|at| {
                u64::from(self.instruction(at).offset) == offset && self.function(at).container == *container
            }) {
                return Err(Error::NoSuchInstruction { function: short_name(container), offset });
            }
            return Ok(Target::Instruction { container: container.clone(), offset: offset as u32 });
        }
        let Some(wanted) = self.find_line(text, line)? else {
            return self.find_function(text).map(|_| Target::Function(function_name(text).to_owned()));
        };
        let file = &self.info.files()[wanted.file];
        match self.info.lines().filter(|line| line.file == wanted.file && line.number >= wanted.number).min()
        {
            Some(Line { number, .. }) => Ok(Target::Line { path: file.path.clone(), number }),
            None => Err(Error::NoSuchLine { file: file.name().to_owned(), line: wanted.number }),
        }
    }
}

impl Recording {
    /// [`Program::find_target`], and then in the code of all other launches.
    pub fn find_target(
        &mut self,
        text: &str,
        program: &Program,
        instruction: u32,
        line: Option<Line>,
    ) -> Result<Target> {
        let (trace, here) = (self.session.trace(), program.find_target(text, instruction, line));
        let mut kernels = launched_kernels(trace);
        if let Some(address) = text.strip_prefix('*') {
            let elsewhere = split_offset(address).and_then(|(name, offset)| {
                let container = kernels.find(|kernel| is_called(&kernel.name, name))?.name.clone();
                Some(Target::Instruction { container, offset: integer(offset)?.try_into().ok()? })
            });
            return here.or_else(|error| {
                elsewhere.filter(|_| matches!(error, Error::NoSuchFunction(_))).ok_or(error)
            });
        }
        let Some((file, wanted)) = split_line(text, line) else {
            let name = function_name(text);
            if kernels.any(|kernel| is_called(&kernel.name, name)) {
                return Ok(Target::Kernel(Some(name.to_owned())));
            }
            return here.or_else(|error| {
                let found =
                    self.modules.launched(trace).flat_map(|it| &it.symbols).any(|it| is_called(it, name));
                found.then(|| Target::Function(name.to_owned())).ok_or(error)
            });
        };
        let own_path =
            program.find_line(text, line).ok().flatten().map(|it| &program.info.files()[it.file].path);
        if matches!(here, Ok(Target::Line { number, .. }) if number == wanted)
            || own_path.is_none() && file.is_none()
        {
            return here;
        }
        let is_it = |path: &String| {
            own_path.map_or_else(|| ends_with_part(path, file.unwrap_or_default(), "/"), |own| own == path)
        };
        let files: Vec<_> =
            self.modules.launched(trace).flat_map(|it| &it.lines).filter(|(path, _)| is_it(path)).collect();
        match files.iter().filter_map(|(path, lines)| Some((*lines.range(wanted..).next()?, *path))).min() {
            Some((number, path)) => Ok(Target::Line { path: path.clone(), number }),
            None if let Some((path, _)) = files.first()
                && here.is_err() =>
            {
                Err(Error::NoSuchLine { file: file_name(path).to_owned(), line: wanted })
            }
            None => here,
        }
    }

    /// Whether a kernel's code may have this place, as far as its image tells.
    pub fn may_have(&mut self, kernel: KernelId, target: &Target) -> bool {
        let trace = self.session.trace();
        let kernel = trace.catalog().kernel(kernel);
        let (modules, module) = (&mut self.modules, kernel.module);
        match target {
            Target::Kernel(name) => name.as_ref().is_none_or(|name| is_called(&kernel.name, name)),
            Target::Line { path, number } => {
                modules.contents(trace, module).lines.get(path).is_some_and(|it| it.contains(number))
            }
            Target::Function(name) => {
                modules.contents(trace, module).symbols.iter().any(|it| is_called(it, name))
            }
            Target::Instruction { container, .. } => {
                modules.contents(trace, module).symbols.contains(container)
            }
            Target::Watch { .. } => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum On {
    Line,
    Call,
    Instruction,
}

/// Where a target lies in one program.
pub(crate) struct Spots {
    /// By instruction, in order of level.
    pub all: Vec<Vec<(usize, On)>>,
}

impl Spots {
    pub fn of(target: &Target, program: &Program) -> Spots {
        let mut verdicts = HashMap::new();
        let spots = program.instructions().map(|index| {
            let (places, instruction) = (program.places(index), program.instruction(index));
            let mut on = |level: usize| match target {
                Target::Line { path, number } => {
                    let is_it =
                        |line: Line| line.number == *number && program.info.files()[line.file].path == *path;
                    // A function's header line is all prologue, so a breakpoint on it is one on the function.
                    let header =
                        program.previous(index).filter(|&it| level == 0 && program.is_before_body(it));
                    let on_header = header.and_then(|at| program.places(at)[0].line).is_some_and(is_it);
                    let on_line = places[level].line.is_some_and(is_it);
                    on_line.then_some(On::Line).or(on_header.then_some(On::Call))
                }
                Target::Function(name) | Target::Kernel(Some(name)) => {
                    let symbol = program.symbol(index, level);
                    verdicts.entry(symbol).or_insert_with(|| is_called(symbol, name)).then_some(On::Call)
                }
                Target::Kernel(None) => (level == 0).then_some(On::Call),
                Target::Instruction { container, offset } => {
                    let here =
                        *offset == instruction.offset && *container == program.function(index).container;
                    (here && level + 1 == places.len()).then_some(On::Instruction)
                }
                Target::Watch { .. } => None,
            };
            (0..places.len()).filter_map(|level| Some((level, on(level)?))).collect()
        });
        Spots { all: spots.collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.all.iter().all(Vec::is_empty)
    }

    /// The levels at which a thread comes to the target with this step.
    pub fn levels(&self, timeline: Timeline, step: u32) -> impl DoubleEndedIterator<Item = usize> {
        let spots = &self.all[timeline.index(step) as usize];
        let beginnings = (!spots.is_empty()).then(|| timeline.beginnings(step));
        let begins = move |&&(level, on): &&(usize, On)| {
            beginnings.is_some_and(|beginnings| match on {
                On::Line => beginnings.line <= level,
                On::Call => beginnings.call <= level,
                On::Instruction => true,
            })
        };
        spots.iter().filter(begins).map(|&(level, _)| level)
    }
}

/// The instructions and levels at which a thread can come to these spots from somewhere else.
pub(crate) fn entrances<'a>(
    spots: &'a Spots,
    program: &'a Program,
) -> impl Iterator<Item = (u32, usize)> + 'a {
    let target = |index| program.at_offset(index, program.decoded(index).branch_target()?);
    let targets: HashSet<_> = program.instructions().filter_map(target).collect();
    let all = (0..).zip(&spots.all).flat_map(|(index, own)| own.iter().map(move |&spot| (index, spot)));
    all.filter_map(move |(index, (level, on))| {
        let now = program.places(index);
        let may_begin = program.previous(index).is_none_or(|before| {
            let (earlier, is_line) = (program.places(before), on == On::Line);
            // With -G, every block of PTX ends in a branch. Otherwise its listing does not show where they begin.
            let may_be_target = targets.contains(&index)
                || program.decoded(before).is_branch()
                || program.code().form == Form::Ptx && now[0].scopes.is_empty();
            let differs = |at: usize| {
                earlier.get(at).is_none_or(|it| {
                    it.inlined != now[at].inlined || (is_line || at < level) && it.line != now[at].line
                })
            };
            program.is_glue(before)
                || program.is_before_body(before) && !program.is_before_body(index)
                || may_be_target && (is_line || level > 0)
                || (0..=level).any(differs)
        });
        (on == On::Instruction || may_begin && !program.is_glue(index)).then_some((index, level))
    })
}
