//! The one table behind commands, their abbreviations, help and completion.

use rewarp_debugger::Direction::{self, Forward, Reverse};
use rewarp_debugger::{Motion, ThreadGroup, WatchKind};

use super::{Outcome, Prompt, say};

pub(super) struct Command {
    /// Where one name begins another, a line is taken for the longer.
    pub name: &'static str,
    /// Beyond these, any start of a name that no other name shares will do.
    abbreviations: &'static [&'static str],
    pub arguments: &'static str,
    help: &'static str,
    action: Action,
}

enum Action {
    Move(Motion, Direction),
    /// A movement that is not one of those.
    Go(fn(&mut Prompt, Direction, &str) -> Outcome, Direction),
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

use Action::{Call, Go, Move};

/// A start that one of these shares only with commands outside this list stands for it.
const FAVOURED: [&str; 20] = [
    "backtrace",
    "break",
    "continue",
    "cuda",
    "delete",
    "disassemble",
    "down",
    "finish",
    "frame",
    "info args",
    "info breakpoints",
    "info locals",
    "info registers",
    "launch",
    "list",
    "print",
    "reverse-continue",
    "save",
    "source",
    "up",
];

pub(super) const COMMANDS: &[Command] = table! {
    "step" "s", "[N]", Move(Motion::Step, Forward), "Go to the next line, entering calls";
    "next" "n", "[N]", Move(Motion::Next, Forward), "Go to the next line, passing over calls";
    "stepi" "si", "[N]", Move(Motion::StepInstruction, Forward), "Go to the next instruction";
    "nexti" "ni", "[N]", Move(Motion::NextInstruction, Forward), "Go to the next instruction, passing over calls";
    "finish", "[N]", Move(Motion::Finish, Forward), "Go to where the selected frame has returned";
    "until", "[LOCATION]", Go(Prompt::until, Forward), "Go to the next line without going round a loop, or to a place in this frame";
    "advance", "LOCATION", Go(Prompt::advance, Forward), "Go to a place in this frame or in what it calls";
    "continue" "c", "[N]", Move(Motion::Continue, Forward), "Go to the next hit in any thread or launch, or else to the thread's end";
    "reverse-step" "rs", "[N]", Move(Motion::Step, Reverse), "Go back to the start of a line, entering calls";
    "reverse-next" "rn", "[N]", Move(Motion::Next, Reverse), "Go back to the start of a line, passing over calls";
    "reverse-stepi" "rsi", "[N]", Move(Motion::StepInstruction, Reverse), "Go back one instruction";
    "reverse-nexti" "rni", "[N]", Move(Motion::NextInstruction, Reverse), "Go back one instruction, passing over calls";
    "reverse-finish", "[N]", Move(Motion::Finish, Reverse), "Go back to the call of the selected frame";
    "reverse-until", "[LOCATION]", Go(Prompt::until, Reverse), "Go back a line without going round a loop, or to a place in this frame";
    "reverse-advance", "LOCATION", Go(Prompt::advance, Reverse), "Go back to a place in this frame or in what it called";
    "reverse-continue" "rc", "[N]", Move(Motion::Continue, Reverse), "Go back to a hit in any thread or launch, or else to the thread's start";
    "run" "r", "", Call(Prompt::restart), "Go to the first hit in the whole recording, or else to its end";
    "launch", "[L]", Call(Prompt::launch), "Go to a launch: N, KERNEL#N, NAME@STEP, last or fault";
    "printed", "[#N] TEXT", Call(Prompt::printed), "Go to the last launch before the program first printed a text, or did so for the Nth time";
    "cuda", "[kernel L] [block B] [thread T] [warp W] [lane N]", Call(Prompt::cuda), "Change or show the focus; B and T are X or (X,Y,Z)";
    "bookmark", "[NAME]", Call(Prompt::bookmark), "Remember this position";
    "goto-bookmark", "NAME|start|end", Call(Prompt::go_to_bookmark), "Go to a bookmark, or to an end of the recording";
    "break" "b", "[LOCATION] [block B] [thread T] [if CONDITION]", Call(|it, text| it.add_breakpoint(text, false)), "Stop at LINE, FILE:LINE, FUNCTION, KERNEL or *[FUNCTION+]OFFSET";
    "tbreak", "...", Call(|it, text| it.add_breakpoint(text, true)), "As break, for one stop";
    "watch", "[-l] EXPRESSION [block B] [thread T] [if CONDITION]", Call(|it, text| it.watch(text, WatchKind::Change)), "Stop where a value changes; with -l, the memory that it names now";
    "rwatch", "...", Call(|it, text| it.watch(text, WatchKind::Read)), "As watch, where it is read";
    "awatch", "...", Call(|it, text| it.watch(text, WatchKind::Access)), "As watch, where it is read or written";
    "condition", "N [CONDITION]", Call(Prompt::condition), "Set or remove a breakpoint's condition";
    "ignore", "N COUNT", Call(Prompt::ignore), "Pass over so many hits of a breakpoint";
    "commands", "[N]", Call(Prompt::commands), "Run the lines that follow, up to `end`, at each stop at a breakpoint";
    "enable", "[N...]", Call(|it, text| it.enable(text, true)), "Enable these breakpoints, or all";
    "disable", "[N...]", Call(|it, text| it.enable(text, false)), "Disable these breakpoints, or all";
    "clear", "[LOCATION]", Call(Prompt::clear), "Delete the breakpoints at a place";
    "delete" "d", "[N...]", Call(Prompt::delete_breakpoints), "Delete these breakpoints, or all";
    "delete bookmark", "[NAME]", Call(Prompt::delete_bookmark), "Delete this bookmark, or all";
    "print" "p", "[/FORMAT] EXPRESSION", Call(Prompt::print), "Show a C expression; formats are x, d, u, o, t, c, f and s";
    "x", "[/NFU] ADDRESS", Call(Prompt::examine), "Show N units of memory, of size b, h, w or g; format i shows instructions";
    "display", "[/FORMAT] [EXPRESSION]", Call(Prompt::display), "Show an expression at every stop";
    "undisplay", "[N...]", Call(Prompt::undisplay), "Stop showing these expressions, or all";
    "ptype", "EXPRESSION|TYPE", Call(Prompt::type_definition), "Show a type with its members";
    "whatis", "EXPRESSION|TYPE", Call(Prompt::type_name), "Show a type's name";
    "lanes", "[/FORMAT] EXPRESSION", Call(|it, text| it.survey(text, ThreadGroup::Warp)), "Show an expression in every lane of the warp";
    "threads", "[/FORMAT] EXPRESSION", Call(|it, text| it.survey(text, ThreadGroup::Block)), "Show an expression in every thread of the block";
    "values", "[/FORMAT] [LOCATION]", Call(Prompt::line_values), "Show every value that a line produced for this thread";
    "origin", "[-N] EXPRESSION", Call(Prompt::origin), "Show the chain that leads to a value, across launches and copies; or up to its Nth writer";
    "link", "[N]", Call(Prompt::link), "Go to a link of the last chain";
    "find", "nan|inf|EXPRESSION", Call(Prompt::find), "Go to the first instruction of the run that made such a value";
    "stats", "[/TYPE] EXPRESSION", Call(Prompt::statistics), "Show the minimum, maximum and NaN count of an array, or from a pointer on";
    "list" "l", "[LOCATION|FIRST,LAST|-]", Call(Prompt::list), "Show source lines";
    "disassemble", "[FUNCTION]", Call(Prompt::disassemble), "Show a function's instructions";
    "backtrace" "bt" "where", "[full] [[-]N]", Call(Prompt::backtrace), "Show the stack, then the host's at the launch; or the innermost N frames, or the device's outermost";
    "frame" "f", "[N]", Call(Prompt::frame), "Select a frame, or show the selected one";
    "up", "[N]", Call(Prompt::up), "Select a caller";
    "down", "[N]", Call(Prompt::down), "Select a callee";
    "info args", "", Call(Prompt::info_arguments), "Show the selected frame's parameters, or else the launch's";
    "info locals", "", Call(Prompt::info_locals), "Show the selected frame's variables";
    "info frame", "", Call(Prompt::info_frame), "Show the selected frame's whole signature, file and offset";
    "info registers", "[NAME...]", Call(Prompt::info_registers), "Show these registers, or all that have been set";
    "info breakpoints", "", Call(Prompt::info_breakpoints), "Show the breakpoints and watchpoints";
    "info watchpoints", "", Call(Prompt::info_watchpoints), "Show the watchpoints";
    "info display", "", Call(Prompt::info_display), "Show the expressions that are shown at every stop";
    "info allocations", "[ADDRESS]", Call(Prompt::info_allocations), "Show the live allocations, or the one nearest an address";
    "info tensors", "[all|NAME|ADDRESS]", Call(Prompt::info_tensors), "Show the launch's tensors, all live ones, those with a name, or the element at an address";
    "info changes", "", Call(Prompt::info_changes), "Show the memory that this launch changes";
    "info accesses", "[launch]", Call(Prompt::info_accesses), "Show the global memory that this thread, or the whole launch, loads and stores";
    "info bookmarks", "", Call(Prompt::info_bookmarks), "Show the bookmarks";
    "info cuda kernels", "", Call(Prompt::info_kernels), "Show the launches around this one";
    "info cuda blocks", "", Call(Prompt::info_blocks), "Show which blocks faulted or were still running, and on what";
    "info cuda warps", "", Call(Prompt::info_warps), "Show where each warp is, and its divergent and waiting lanes";
    "info cuda lanes", "", Call(Prompt::info_lanes), "Show where each lane of the warp is";
    "info cuda threads", "", Call(Prompt::info_threads), "Show where the block's threads are";
    "info cuda barriers", "", Call(Prompt::info_barriers), "Show who waits at which barrier, and for whom";
    "set", "SETTING VALUE | $NAME = EXPRESSION", Call(Prompt::set), "Change a setting, or name a value";
    "show", "[SETTING]", Call(Prompt::show_settings), "Show the settings";
    "echo", "TEXT", Call(|_, text| text.trim_end_matches("\\n").split("\\n").try_for_each(say)), "Show some text";
    "save", "[--with host-memory] FILE", Call(Prompt::save), "Copy the trace, with the latest histories; they then open with no GPU";
    "source", "FILE", Call(Prompt::source), "Run the commands in a file";
    "help" "h", "[COMMAND]", Call(|_, arguments| help(arguments)), "Show this list, or one command";
    "quit" "q" "exit", "", Call(Prompt::quit), "Leave";
};

impl Command {
    pub fn run(&self, prompt: &mut Prompt, arguments: &str) -> Outcome {
        let turned =
            |direction: Direction| if prompt.direction == Forward { direction } else { direction.opposite() };
        match self.action {
            Call(handler) => return handler(prompt, arguments),
            Move(motion, direction) => prompt.travel(motion, turned(direction), arguments)?,
            Go(handler, direction) => handler(prompt, turned(direction), arguments)?,
        }
        prompt.repeat = Some(format!("{} {arguments}", self.name));
        Ok(())
    }

    fn describe(&self) -> Outcome {
        let names = [&[self.name], self.abbreviations].concat().join(", ");
        match format!("{names} {}", self.arguments) {
            usage if usage.len() > 34 => {
                say(usage).and_then(|()| say(format_args!("{:<34} {}", "", self.help)))
            }
            usage => say(format_args!("{usage:<34} {}", self.help)),
        }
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
    let is_inside =
        |letter: char| letter.is_ascii_alphabetic() || letter == '-' && line.starts_with(['r', 'g']);
    let (word, rest) = line.split_at(line.find(|letter| !is_inside(letter)).unwrap_or(line.len()));
    (word, rest.trim())
}

/// The command that a line names, and its arguments.
pub(super) fn find(line: &str) -> Outcome<(&'static Command, &str)> {
    let matching = |exact| {
        COMMANDS.iter().filter_map(move |command| Some((command, command.arguments_in(line, exact)?)))
    };
    let longest = |exact| {
        let mut found: Vec<_> = matching(exact).collect();
        let shortest_rest = found.iter().map(|(_, rest)| rest.len()).min();
        found.retain(|(_, rest)| Some(rest.len()) == shortest_rest);
        found
    };
    let candidates = Some(longest(true)).filter(|exact| !exact.is_empty()).unwrap_or_else(|| longest(false));
    let favoured: Vec<_> =
        candidates.iter().filter(|(command, _)| FAVOURED.contains(&command.name)).collect();
    let names = |commands: &mut dyn Iterator<Item = &Command>| {
        commands.map(|command| command.name).collect::<Vec<_>>().join(", ")
    };
    match (&candidates[..], first_word(line).0) {
        ([only], _) => Ok(*only),
        (_, word)
            if let [only] = favoured[..]
                && !"reverse-".starts_with(word) =>
        {
            Ok(*only)
        }
        ([], "i" | "inf" | "info") => {
            let subjects = names(&mut COMMANDS.iter().filter(|command| command.name.starts_with("info ")));
            Err(format!("\"{line}\" is none of {subjects}").into())
        }
        ([], word) => {
            let typed = if word.is_empty() { line } else { word };
            Err(format!("there is no command \"{typed}\"; try \"help\"").into())
        }
        (_, word) => {
            Err(format!("\"{word}\" could be any of {}", names(&mut candidates.iter().map(|found| found.0)))
                .into())
        }
    }
}

fn help(topic: &str) -> Outcome {
    let under_topic = |command: &&Command| {
        topic.is_empty() || format!("{} ", command.name).starts_with(&format!("{topic} "))
    };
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
            ("cont", "continue", ""),
            ("i b", "info breakpoints", ""),
            ("i cuda w", "info cuda warps", ""),
            ("delete bookmark 2", "delete bookmark", "2"),
            ("x/4x p", "x", "/4x p"),
            ("reverse-cont", "reverse-continue", ""),
            ("p/x -x", "print", "/x -x"),
            ("p-1", "print", "-1"),
        ] {
            assert_eq!(find(line).map(|(command, rest)| (command.name, rest)).unwrap(), (name, arguments));
        }
        assert!(find("ste").is_err_and(|error| error.to_string().contains("step, stepi")));
    }
}
