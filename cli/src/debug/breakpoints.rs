//! Commands that set and change breakpoints and watchpoints.

use std::collections::{HashMap, VecDeque};

use rewarp_debugger::{Breakpoint, Error, Stop, StopConditions, Target, WatchKind};

use super::movement::index_of;
use super::{Outcome, Prompt, no_arguments, number_of, numbers_of, say, split_word};
use crate::output::text::count;

/// The lines that `commands` has given to breakpoints.
#[derive(Default)]
pub(super) struct Scripts {
    all: HashMap<u32, Vec<String>>,
    /// The breakpoint whose lines are being typed.
    open: Option<u32>,
    due: VecDeque<String>,
}

impl Scripts {
    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    /// Whether the line belongs to a `commands`.
    pub fn takes(&mut self, line: &str) -> bool {
        let Some(number) = self.open else { return false };
        match line {
            "end" => self.open = None,
            "silent" => {}
            _ => self.all.entry(number).or_default().push(line.to_owned()),
        }
        true
    }

    /// As in gdb, a movement ends the lines that it was among.
    pub fn stopped(&mut self, stop: Stop) {
        self.due = match stop {
            Stop::Breakpoint(number) | Stop::Watchpoint(number) => {
                self.all.get(&number).cloned().unwrap_or_default().into()
            }
            _ => VecDeque::new(),
        };
    }

    pub fn next_due(&mut self) -> Option<String> {
        self.due.pop_front()
    }
}

/// The text before a keyword, and the text after it.
fn split_at_word<'a>(text: &'a str, word: &str) -> Option<(&'a str, &'a str)> {
    let parts = text.match_indices(word).map(|(at, _)| (&text[..at], &text[at + word.len()..]));
    let mut whole = parts.filter(|(before, after)| {
        (before.is_empty() || before.ends_with(char::is_whitespace))
            && (after.is_empty() || after.starts_with([' ', '\t', '(']))
    });
    whole.next().map(|(before, after)| (before.trim(), after.trim()))
}

fn describe(Breakpoint { target, terms, .. }: &Breakpoint) -> String {
    let mut text = target.to_string();
    text.extend(terms.block.map(|block| format!(" block {block}")));
    text.extend(terms.thread.map(|thread| format!(" thread {thread}")));
    text.extend(terms.condition.iter().map(|condition| format!(" if {condition}")));
    text
}

impl Prompt {
    /// Takes `block`, `thread` and `if` off the end. Either of the first two, with no index, means the focus's, and
    /// a thread with no block is in the focus's block.
    fn terms<'a>(&self, arguments: &'a str, may_be_empty: bool) -> Outcome<(&'a str, StopConditions)> {
        let (mut rest, condition) =
            split_at_word(arguments, "if").map_or((arguments, None), |(rest, it)| (rest, Some(it)));
        let mut terms =
            StopConditions { condition: condition.map(String::from), ..StopConditions::default() };
        let (block, thread) = (self.debugger.capture().block, self.debugger.thread());
        for word in ["thread", "block", "thread"] {
            let is_index = |index: &str| {
                index.is_empty() || index.starts_with(|it: char| it.is_ascii_digit() || it == '(')
            };
            let found = split_at_word(rest, word).filter(|(before, index)| {
                is_index(index)
                    && !index.contains(char::is_alphabetic)
                    && (may_be_empty || !before.is_empty())
            });
            let Some((before, index)) = found else { continue };
            let (term, own) =
                if word == "block" { (&mut terms.block, block) } else { (&mut terms.thread, thread) };
            (rest, *term) = (before, Some(if index.is_empty() { own } else { index_of(index)? }));
        }
        terms.block = terms.block.or(terms.thread.map(|_| block));
        Ok((rest, terms))
    }

    pub(super) fn add_breakpoint(&mut self, arguments: &str, temporary: bool) -> Outcome {
        let (location, terms) = self.terms(arguments, true)?;
        let target = self.debugger.find_target(location)?;
        let breakpoint = self.debugger.set_breakpoint(target, StopConditions { temporary, ..terms })?;
        let kind = if temporary { "Temporary breakpoint" } else { "Breakpoint" };
        say(format_args!("{kind} {} at {}", breakpoint.number, describe(breakpoint)))
    }

    pub(super) fn watch(&mut self, arguments: &str, kind: WatchKind) -> Outcome {
        self.require_device_frame()?;
        let (by_location, rest) = match split_word(arguments) {
            ("-l" | "-location", rest) => (true, rest),
            _ => (false, arguments),
        };
        let (expression, terms) = self.terms(rest, false)?;
        let watchpoint = self.debugger.add_watchpoint(expression, kind, by_location, terms)?;
        say(format_args!("Watchpoint {}: {}", watchpoint.number, describe(watchpoint)))
    }

    fn numbers(&self, arguments: &str) -> Outcome<Vec<u32>> {
        let existing: Vec<_> =
            self.debugger.breakpoints().iter().map(|breakpoint| breakpoint.number).collect();
        let numbers = numbers_of(arguments, existing.clone())?;
        match numbers.iter().find(|number| !existing.contains(number)) {
            Some(&missing) => Err(Error::NoSuchBreakpoint(missing).into()),
            None => Ok(numbers),
        }
    }

    /// The number that the arguments begin with, and the rest.
    fn number<'a>(&self, arguments: &'a str) -> Outcome<(u32, &'a str)> {
        let (word, rest) = split_word(arguments);
        let word = Some(word).filter(|word| !word.is_empty()).ok_or("a breakpoint's number is needed")?;
        Ok((number_of(word, 0)?, rest))
    }

    pub(super) fn condition(&mut self, arguments: &str) -> Outcome {
        let (number, text) = self.number(arguments)?;
        let condition = Some(text.to_owned()).filter(|text| !text.is_empty());
        let breakpoint = self.debugger.change_breakpoint(number, |terms| terms.condition = condition)?;
        say(format_args!("Breakpoint {number} at {}", describe(breakpoint)))
    }

    pub(super) fn ignore(&mut self, arguments: &str) -> Outcome {
        let (number, hits) = self.number(arguments)?;
        let hits = number_of(Some(hits).filter(|it| !it.is_empty()).ok_or("a count is needed")?, 0)?;
        self.debugger.change_breakpoint(number, |terms| terms.ignore = hits)?;
        say(format_args!("Breakpoint {number} will be passed over {}.", count(hits, "time")))
    }

    pub(super) fn commands(&mut self, arguments: &str) -> Outcome {
        let number = *self.numbers(arguments)?.last().ok_or("there are no breakpoints")?;
        self.scripts.all.remove(&number);
        self.scripts.open = Some(number);
        Ok(())
    }

    pub(super) fn enable(&mut self, arguments: &str, is_enabled: bool) -> Outcome {
        for number in self.numbers(arguments)? {
            self.debugger.change_breakpoint(number, |terms| terms.disabled = !is_enabled)?;
        }
        Ok(())
    }

    pub(super) fn delete_at(&mut self, target: &Target) -> Outcome<usize> {
        let there = self.debugger.breakpoints().iter().filter(|breakpoint| breakpoint.target == *target);
        let numbers: Vec<_> = there.map(|breakpoint| breakpoint.number).collect();
        numbers.iter().try_for_each(|&number| self.debugger.delete_breakpoint(number))?;
        Ok(numbers.len())
    }

    pub(super) fn clear(&mut self, location: &str) -> Outcome {
        let target = self.debugger.find_target(location)?;
        match self.delete_at(&target)? {
            0 => Err(format!("there is no breakpoint at {target}").into()),
            deleted => say(format_args!("Deleted {}.", count(deleted as u64, "breakpoint"))),
        }
    }

    pub(super) fn delete_breakpoints(&mut self, arguments: &str) -> Outcome {
        let mut numbers = self.numbers(arguments)?.into_iter();
        Ok(numbers.try_for_each(|number| self.debugger.delete_breakpoint(number))?)
    }

    fn list_breakpoints(&self, wanted: fn(&Breakpoint) -> bool, if_none: &str) -> Outcome {
        let all: Vec<_> = self.debugger.breakpoints().iter().filter(|it| wanted(it)).collect();
        for breakpoint @ Breakpoint { number, target, terms, hits } in &all {
            let kind = match target {
                Target::Watch { kind: WatchKind::Change, .. } => "watch ",
                Target::Watch { kind: WatchKind::Read, .. } => "rwatch ",
                Target::Watch { kind: WatchKind::Access, .. } => "awatch ",
                _ => "",
            };
            let remarks = [
                terms.temporary.then(|| "; temporary".to_owned()),
                terms.disabled.then(|| "; disabled".to_owned()),
                (*hits > 0).then(|| format!("; hit {}", count(*hits, "time"))),
                (terms.ignore > 0)
                    .then(|| format!("; to be passed over {}", count(terms.ignore, "more time"))),
            ];
            let remarks: String = remarks.into_iter().flatten().collect();
            say(format_args!("{number:<4} {kind}{}{remarks}", describe(breakpoint)))?;
            for line in self.scripts.all.get(number).into_iter().flatten() {
                say(format_args!("         {line}"))?;
            }
        }
        if all.is_empty() { say(if_none) } else { Ok(()) }
    }

    pub(super) fn info_breakpoints(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments).and_then(|()| self.list_breakpoints(|_| true, "No breakpoints."))
    }

    pub(super) fn info_watchpoints(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)
            .and_then(|()| self.list_breakpoints(Breakpoint::is_watchpoint, "No watchpoints."))
    }
}
