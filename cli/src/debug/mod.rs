//! The prompt of `rewarp debug`, which follows gdb's and cuda-gdb's.

mod commands;
mod editor;
mod inspect;
mod movement;
mod source;

use std::error::Error;
use std::fmt::Display;
use std::io::{self, BufRead, IsTerminal, Write};
use std::process::ExitCode;

use rewarp_debugger::Debugger;
use rewarp_replayer::{LaunchSpec, recorded_fault};

use crate::is_broken_pipe;
use crate::text::{plain, tell};
use source::Sources;

const MAX_SCRIPT_DEPTH: usize = 16;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    replaying: crate::session::Replaying,
    /// [default: the launch that faulted, or else the last]
    #[arg(long, value_name = "L")]
    launch: Option<LaunchSpec>,
    /// Exit after the commands, or at the first that fails
    #[arg(long)]
    batch: bool,
    /// Run a command first; also spelled -ex, as in gdb
    #[arg(long = "ex", value_name = "COMMAND", allow_hyphen_values = true)]
    commands: Vec<String>,
}

/// Runs `commands`, and then, unless `batch` is set, those of the standard input.
pub fn run(Arguments { replaying, launch, batch, commands }: Arguments) -> Outcome<ExitCode> {
    let session = replaying.open()?;
    let sources = Sources::beside(session.trace().path());
    let has_recorded_fault = recorded_fault(session.trace().catalog()).is_some();
    let debugger = Debugger::open(session, launch.as_ref())?;
    let mut prompt =
        Prompt { debugger, sources, has_recorded_fault, repeat: None, script_depth: 0, done: false };
    prompt.converse(&commands, batch).map(|()| ExitCode::SUCCESS)
}

struct Prompt {
    debugger: Debugger,
    sources: Sources,
    has_recorded_fault: bool,
    /// What an empty line stands for.
    repeat: Option<String>,
    script_depth: usize,
    done: bool,
}

impl Prompt {
    fn converse(&mut self, commands: &[String], batch: bool) -> Outcome {
        self.announce_launch()?;
        for command in commands {
            if batch { self.execute(command)? } else { self.attempt(command)? }
        }
        if batch {
            return Ok(());
        }
        let mut editor = io::stdin().is_terminal().then(editor::new).transpose()?;
        while !self.done {
            let line = match &mut editor {
                Some(editor) => editor::read_line(editor)?,
                None => io::stdin().lock().split(b'\n').next().transpose()?.map(|line| text_of(&line)),
            };
            let Some(line) = line else { break };
            let repeated = self.repeat.clone().filter(|_| line.trim().is_empty());
            self.attempt(&repeated.unwrap_or(line))?;
        }
        Ok(())
    }

    /// A command that fails is reported, and the session goes on.
    fn attempt(&mut self, line: &str) -> Outcome {
        match self.execute(line) {
            Err(error) if is_broken_pipe(&*error) => return Err(error),
            Err(error) => tell(&error.to_string()),
            Ok(()) => {}
        }
        Ok(())
    }

    fn execute(&mut self, line: &str) -> Outcome {
        let line = line.trim();
        if self.done || line.is_empty() || line.starts_with('#') {
            return Ok(());
        }
        self.repeat = None;
        let (command, arguments) = commands::find(line)?;
        command.run(self, arguments)
    }

    /// The first command that fails ends the script.
    fn source(&mut self, arguments: &str) -> Outcome {
        let path = path_of(arguments)?;
        if self.script_depth == MAX_SCRIPT_DEPTH {
            return Err(format!("scripts are nested more than {MAX_SCRIPT_DEPTH} deep").into());
        }
        let script =
            source::read_file(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
        self.script_depth += 1;
        let outcome = (1..).zip(text_of(&script).lines()).try_for_each(|(number, line)| {
            self.execute(line).map_err(|error| match error {
                error if is_broken_pipe(&*error) => error,
                error => format!("{}:{number}: {error}", path.display()).into(),
            })
        });
        (self.script_depth, self.repeat) = (self.script_depth - 1, None);
        outcome
    }

    fn save(&mut self, arguments: &str) -> Outcome {
        let path = path_of(arguments)?;
        self.debugger.save(&path)?;
        say(format_args!("Saved to {}.", path.display()))
    }

    fn quit(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        self.done = true;
        Ok(())
    }
}

/// One line of results.
fn say(line: impl Display) -> Outcome {
    Ok(writeln!(io::stdout(), "{}", plain(&line.to_string()))?)
}

fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_start_matches('\u{feff}').to_owned()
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
