//! The one table behind commands, their abbreviations, help and completion.

use rewarp_debugger::Direction::{self, Forward, Reverse};
use rewarp_debugger::Motion;

use super::{Outcome, Prompt, say};

pub(super) struct Command {
    /// One word, or `info` and another.
    pub name: &'static str,
    /// Beyond these, any start of a name that no other name shares will do.
    abbreviations: &'static [&'static str],
    arguments: &'static str,
    help: &'static str,
    action: Action,
}

enum Action {
    Move(Motion, Direction),
    Call(fn(&mut Prompt, &str) -> Outcome),
}

macro_rules! table {
    ($($name:literal $($abbreviation:literal)*, $arguments:literal, $action:expr, $help:literal;)*) => {
        &[$(Command {
            name: $name,
            abbreviations: &[$($abbreviation),*],
            arguments: $arguments,
            help: $help,
            action: $action,
        }),*]
    };
}

use Action::{Call, Move};

pub(super) const COMMANDS: &[Command] = table! {
    "step" "s", "[N]", Move(Motion::Step, Forward), "Go to the next line, entering calls";
    "next" "n", "[N]", Move(Motion::Next, Forward), "Go to the next line, passing over calls";
    "stepi" "si", "[N]", Move(Motion::StepInstruction, Forward), "Go to the next instruction";
    "nexti" "ni", "[N]", Move(Motion::NextInstruction, Forward), "Go to the next instruction, passing over calls";
    "finish", "", Move(Motion::Finish, Forward), "Go to where the selected frame has returned";
    "continue" "c", "[N]", Move(Motion::Continue, Forward), "Go to the next breakpoint, or the thread's end";
    "reverse-step" "rs", "[N]", Move(Motion::Step, Reverse), "Go back to the start of a line, entering calls";
    "reverse-next" "rn", "[N]", Move(Motion::Next, Reverse), "Go back to the start of a line, passing over calls";
    "reverse-stepi" "rsi", "[N]", Move(Motion::StepInstruction, Reverse), "Go back one instruction";
    "reverse-nexti" "rni", "[N]", Move(Motion::NextInstruction, Reverse), "Go back one instruction, passing over calls";
    "reverse-finish", "", Move(Motion::Finish, Reverse), "Go back to the call of the selected frame";
    "reverse-continue" "rc", "[N]", Move(Motion::Continue, Reverse), "Go back to a breakpoint, or the launch's start";
    "break" "b", "[LOCATION]", Call(Prompt::add_breakpoint), "Stop at LINE, FILE:LINE, FUNCTION or *[FUNCTION+]OFFSET";
    "delete" "d", "[N...]", Call(Prompt::delete_breakpoints), "Delete these breakpoints, or all";
    "launch", "[L]", Call(Prompt::launch), "Go to a launch: N, KERNEL#N, last or fault";
    "cuda", "[block B] [thread T]", Call(Prompt::cuda), "Go to a block and thread, each X or (X,Y,Z); or show them";
    "print" "p", "[/FORMAT] EXPRESSION", Call(Prompt::print), "Show a C expression; formats are x, d, u, o, t, c and f";
    "list" "l", "[LOCATION|FIRST,LAST|-]", Call(Prompt::list), "Show source lines";
    "disassemble", "[FUNCTION]", Call(Prompt::disassemble), "Show a function's instructions";
    "backtrace" "bt" "where", "[N]", Call(Prompt::backtrace), "Show the stack, or its innermost N frames";
    "frame" "f", "[N]", Call(Prompt::frame), "Select a frame, or show the selected one";
    "up", "[N]", Call(Prompt::up), "Select a caller";
    "down", "[N]", Call(Prompt::down), "Select a callee";
    "info args", "", Call(Prompt::info_arguments), "Show the selected frame's parameters";
    "info locals", "", Call(Prompt::info_locals), "Show the selected frame's variables";
    "info registers", "[NAME...]", Call(Prompt::info_registers), "Show these registers, or all that have been set";
    "info breakpoints", "", Call(Prompt::info_breakpoints), "Show the breakpoints";
    "save", "FILE", Call(Prompt::save), "Copy the trace, with the latest histories; they then open with no GPU";
    "source", "FILE", Call(Prompt::source), "Run the commands in a file";
    "help" "h", "[COMMAND]", Call(|_, arguments| help(arguments)), "Show this list, or one command";
    "quit" "q" "exit", "", Call(Prompt::quit), "Leave";
};

impl Command {
    pub fn run(&self, prompt: &mut Prompt, arguments: &str) -> Outcome {
        match self.action {
            Call(handler) => handler(prompt, arguments),
            Move(motion, direction) => {
                prompt.travel(motion, direction, arguments)?;
                prompt.repeat = Some(format!("{} {arguments}", self.name));
                Ok(())
            }
        }
    }

    fn describe(&self) -> Outcome {
        let names = [&[self.name], self.abbreviations].concat().join(", ");
        say(format_args!("{:<34} {}", format!("{names} {}", self.arguments), self.help))
    }

    /// The arguments, if the line starts with this command's words; whole ones, if `exact`.
    fn arguments_in<'a>(&self, line: &'a str, exact: bool) -> Option<&'a str> {
        self.name.split(' ').try_fold(line, |rest, wanted| {
            let (word, rest) = first_word(rest);
            let fits = if exact {
                word == wanted || self.abbreviations.contains(&word)
            } else {
                wanted.starts_with(word)
            };
            (fits && !word.is_empty()).then_some(rest)
        })
    }
}

/// A word ends at any sign, so that `p/x` and `b*0x10` need no space.
fn first_word(line: &str) -> (&str, &str) {
    let is_inside = |letter: char| letter.is_ascii_alphabetic() || letter == '-' && line.starts_with('r');
    let (word, rest) = line.split_at(line.find(|letter| !is_inside(letter)).unwrap_or(line.len()));
    (word, rest.trim())
}

/// The command that a line names, and its arguments.
pub(super) fn find(line: &str) -> Outcome<(&'static Command, &str)> {
    let matching = |exact| {
        COMMANDS.iter().filter_map(move |command| Some((command, command.arguments_in(line, exact)?)))
    };
    let candidates: Vec<_> =
        matching(true).next().map_or_else(|| matching(false).collect(), |exact| vec![exact]);
    let names = |commands: &mut dyn Iterator<Item = &Command>| {
        commands.map(|command| command.name).collect::<Vec<_>>().join(", ")
    };
    match (&candidates[..], first_word(line).0) {
        ([only], _) => Ok(*only),
        ([], "i" | "inf" | "info") => {
            let subjects = names(&mut COMMANDS.iter().filter(|command| command.name.starts_with("info ")));
            Err(format!("\"{line}\" is none of {subjects}").into())
        }
        ([], word) => Err(format!("there is no command \"{word}\"; try \"help\"").into()),
        (_, word) => {
            Err(format!("\"{word}\" could be any of {}", names(&mut candidates.iter().map(|found| found.0)))
                .into())
        }
    }
}

fn help(topic: &str) -> Outcome {
    let under_topic = |command: &&Command| topic.is_empty() || command.name.starts_with(&format!("{topic} "));
    let mut commands: Vec<_> = COMMANDS.iter().filter(under_topic).collect();
    if commands.is_empty() {
        commands.push(find(topic)?.0);
    }
    commands.into_iter().try_for_each(Command::describe)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_name_and_abbreviation_finds_its_command() {
        for command in COMMANDS {
            for word in command.abbreviations.iter().chain([&command.name]) {
                assert_eq!(
                    find(&format!("{word} 3")).map(|(found, rest)| (found.name, rest == "3")).unwrap(),
                    (command.name, true)
                );
            }
        }
    }

    #[test]
    fn a_start_that_no_other_name_shares_will_do() {
        for (line, name, arguments) in [
            ("i r R4", "info registers", "R4"),
            ("info  break", "info breakpoints", ""),
            ("disas", "disassemble", ""),
            ("fin", "finish", ""),
            ("reverse-cont", "reverse-continue", ""),
            ("p/x -x", "print", "/x -x"),
            ("p-1", "print", "-1"),
        ] {
            assert_eq!(find(line).map(|(command, rest)| (command.name, rest)).unwrap(), (name, arguments));
        }
        assert!(find("ste").is_err_and(|error| error.to_string().contains("step, stepi")));
    }
}
