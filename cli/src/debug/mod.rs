//! The prompt of `rewarp debug`, which follows gdb's and cuda-gdb's.

mod arguments;
mod breakpoints;
mod commands;
mod cuda;
pub mod dap;
mod editor;
mod frames;
mod inspect;
mod movement;
mod origins;
mod output;
mod printed;
mod script;
mod settings;
mod source;
mod tensors;

use std::cell::RefCell;
use std::error::Error;
use std::io::{self, IsTerminal};
use std::path::Path;
use std::process::ExitCode;
use std::rc::Rc;
use std::sync::atomic::Ordering;

use rewarp_debugger::{Debugger, Direction, Position};
use rewarp_replayer::{LaunchSpec, SavedHistories, Session, recorded_fault};

use crate::output::destination::{TraceDestination, is_same_file};
use crate::output::text::{self, tell};
pub use arguments::Arguments;
use arguments::Opening;
use output::say;
use script::text_of;
use source::Sources;

const MAX_SCRIPT_DEPTH: usize = 16;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

/// Runs the commands and files that were given, and then, unless `batch` is set, the standard input.
pub fn run(
    Arguments { replaying, launch, chaos, plain, image, batch, opening }: Arguments,
) -> Outcome<ExitCode> {
    let (mut session, launch, _trial_folder) = match image {
        Some(image) => {
            let trial = crate::replay::trial::TrialTrace::to_debug(&replaying, launch.as_ref(), &image)?;
            // In the trial, `fault` may name another launch or none.
            let launch = launch.map(|_| rewarp_replayer::LaunchSpec::Number(trial.tried.launches.start));
            (trial.session, launch, Some(trial.folder))
        }
        None if plain => (replaying.open_with(SavedHistories::WithoutChaos)?, launch, None),
        None => (replaying.open()?, launch, None),
    };
    if let Some((launch, seed)) = launch.as_ref().zip(chaos.chaos) {
        crate::replay::chaos::run(&mut session, launch, seed, false)?;
    }
    if !batch {
        crate::output::interruption::divert_ctrl_c(session.interrupt_flag())?;
    }
    let mut prompt = Prompt::open(session, launch.as_ref())?;
    prompt.arrive()?;
    for item in &opening.0 {
        let run = |prompt: &mut Prompt| match item {
            Opening::Command(line) => prompt.execute(line),
            Opening::File(path) => prompt.run_file(path),
        };
        if batch { run(&mut prompt)? } else { prompt.attempt(run) }
    }
    if !batch {
        converse(&Rc::new(RefCell::new(prompt)))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// The editor looks at the prompt for its completions, while no command runs.
fn converse(prompt: &Rc<RefCell<Prompt>>) -> Outcome {
    let mut editor = io::stdin().is_terminal().then(|| editor::Editor::new(prompt.clone())).transpose()?;
    while !prompt.borrow().done && !text::is_output_closed() {
        let sign = if prompt.borrow().scripts.is_open() { "> " } else { "(rewarp) " };
        let lines = match &mut editor {
            Some(editor) => Vec::from_iter(editor.read_line(sign)?),
            None => script::next_lines()?,
        };
        if lines.is_empty() {
            break;
        }
        for line in lines {
            let mut prompt = prompt.borrow_mut();
            let line = prompt.repeat.clone().filter(|_| line.trim().is_empty()).unwrap_or(line);
            prompt.attempt(|prompt| prompt.execute(&line));
        }
    }
    Ok(())
}

struct Prompt {
    debugger: Debugger,
    sources: Sources,
    has_recorded_fault: bool,
    /// Of the movements that do not begin with `reverse-`.
    direction: Direction,
    window_steps: Option<u32>,
    /// The launch, and how far its history in use can be trusted, as last said.
    announced: Option<(u64, String)>,
    /// The selected frame, if it is one of the host's; counted from the innermost of those.
    host_frame: Option<usize>,
    bookmarks: Vec<(String, Position, String)>,
    /// Of the last chain.
    links: Vec<rewarp_origin::Link>,
    watching: inspect::Watching,
    scripts: breakpoints::Scripts,
    /// What an empty line stands for.
    repeat: Option<String>,
    script_depth: usize,
    done: bool,
}

impl Prompt {
    fn open(session: Session, launch: Option<&LaunchSpec>) -> Outcome<Self> {
        Ok(Prompt {
            sources: Sources::beside(session.trace().path()),
            has_recorded_fault: recorded_fault(session.trace().catalog()).is_some(),
            debugger: Debugger::open(session, launch)?,
            direction: Direction::Forward,
            window_steps: None,
            announced: None,
            host_frame: None,
            bookmarks: Vec::new(),
            links: Vec::new(),
            watching: inspect::Watching::default(),
            scripts: breakpoints::Scripts::default(),
            repeat: None,
            script_depth: 0,
            done: false,
        })
    }

    /// A command that fails or is interrupted is reported, and the session goes on.
    fn attempt(&mut self, run: impl FnOnce(&mut Prompt) -> Outcome) {
        self.debugger.session().interrupt_flag().store(false, Ordering::Relaxed);
        run(self).unwrap_or_else(|error| tell(&error.to_string()));
    }

    /// A line, and then the commands of each breakpoint that it leads to.
    fn execute(&mut self, line: &str) -> Outcome {
        let mut outcome = self.execute_alone(line);
        while let Some(line) = self.scripts.next_due() {
            outcome = outcome.and_then(|()| self.execute_alone(&line));
        }
        outcome
    }

    fn execute_alone(&mut self, line: &str) -> Outcome {
        let line = script::without_comment(line.trim());
        if self.done || line.is_empty() || self.scripts.takes(line) {
            return Ok(());
        }
        if self.debugger.session().interrupt_flag().load(Ordering::Relaxed) {
            return Err(rewarp_replayer::Error::Interrupted.into());
        }
        self.repeat = None;
        let (command, arguments) = commands::find(line)?;
        command.run(self, arguments)
    }

    fn source(&mut self, arguments: &str) -> Outcome {
        self.run_file(&path_of(arguments)?)
    }

    /// The first command that fails ends the script.
    fn run_file(&mut self, path: &Path) -> Outcome {
        if self.script_depth == MAX_SCRIPT_DEPTH {
            return Err(format!("scripts are nested more than {MAX_SCRIPT_DEPTH} deep").into());
        }
        let script =
            source::read_file(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        self.script_depth += 1;
        let outcome = (1..).zip(script::lines(&text_of(&script))).try_for_each(|(number, line)| {
            self.execute(line).map_err(|error| format!("{}:{number}: {error}", path.display()).into())
        });
        (self.script_depth, self.repeat) = (self.script_depth - 1, None);
        outcome
    }

    fn save(&mut self, arguments: &str) -> Outcome {
        let (is_asked, name) = match split_word(arguments) {
            ("--with=host-memory", name) => (true, name),
            ("--with", rest) if let ("host-memory", name) = split_word(rest) => (true, name),
            _ if arguments.starts_with("--") => return Err("the only option is --with host-memory".into()),
            _ => (false, arguments),
        };
        let (path, session) = (path_of(name)?, self.debugger.session());
        let destination = TraceDestination::new(&path)?;
        // A copy that takes the trace's own place must lose nothing.
        let host_memory = is_asked || is_same_file(&path, session.trace().path());
        let is_left_out = !host_memory && !session.trace().host_checkpoints().is_empty();
        destination.finish(session.save(&path, host_memory)?)?;
        if is_left_out {
            tell("host memory is left out; `save --with host-memory FILE` keeps it");
        }
        say(format_args!("Saved to {}.", path.display()))
    }

    fn quit(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        self.done = true;
        Ok(())
    }
}

/// All of the arguments, with or without quotes, and with `~` as a shell takes it.
fn path_of(arguments: &str) -> Outcome<std::path::PathBuf> {
    let unquoted = ['"', '\''].iter().find_map(|&quote| arguments.strip_prefix(quote)?.strip_suffix(quote));
    match unquoted.unwrap_or(arguments) {
        "" => Err("a file name is needed".into()),
        name => Ok(name
            .strip_prefix("~/")
            .zip(std::env::home_dir())
            .map_or(name.into(), |(rest, home)| home.join(rest))),
    }
}

fn no_arguments(arguments: &str) -> Outcome {
    if arguments.is_empty() {
        Ok(())
    } else {
        Err(format!("this command does not take \"{arguments}\"").into())
    }
}

/// `default` if there are no arguments.
fn number_of<T: std::str::FromStr>(arguments: &str, default: T) -> Outcome<T> {
    match arguments {
        "" => Ok(default),
        text => text.parse().map_err(|_| format!("expected a number from 0 up, found \"{text}\"").into()),
    }
}

/// The first word, and the rest.
fn split_word(arguments: &str) -> (&str, &str) {
    arguments.split_once(char::is_whitespace).map_or((arguments, ""), |(word, rest)| (word, rest.trim()))
}

/// Each `N` or `FIRST-LAST` among those that exist, or all of those if there are no arguments.
fn numbers_of(arguments: &str, existing: Vec<u32>) -> Outcome<Vec<u32>> {
    let mut numbers = Vec::new();
    for word in arguments.split_whitespace() {
        match word.split_once('-').filter(|(first, last)| !first.is_empty() && !last.is_empty()) {
            Some((first, last)) => {
                let range = number_of(first, 0)?..=number_of(last, 0)?;
                numbers.extend(existing.iter().copied().filter(|number| range.contains(number)));
            }
            None => numbers.push(number_of(word, 0)?),
        }
    }
    Ok(if arguments.is_empty() { existing } else { numbers })
}
