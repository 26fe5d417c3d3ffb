//! Line editing at a terminal: history, and completion of commands and of what they take.

use std::cell::RefCell;
use std::path::PathBuf;
use std::rc::Rc;

use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context};

use super::Prompt;
use super::commands::{self, COMMANDS};

const HISTORY_LINES: usize = 1000;

pub(super) struct Editor {
    lines: rustyline::Editor<Completions, FileHistory>,
    history: Option<PathBuf>,
}

struct Completions(Rc<RefCell<Prompt>>);

impl Prompt {
    /// Where the last word of what has been typed begins, and what it could become.
    fn completions(&mut self, typed: &str) -> (usize, Vec<String>) {
        let command = typed.trim_start();
        let command = command.strip_prefix("help ").unwrap_or(command);
        let names = COMMANDS.iter().map(|it| it.name.to_owned()).filter(|name| name.starts_with(command));
        let names: Vec<_> = names.collect();
        let (true, Ok((found, arguments))) = (names.is_empty(), commands::find(command)) else {
            return (typed.len() - command.len(), names);
        };
        let before = typed.trim_end_matches(|letter: char| letter.is_alphanumeric() || "_:".contains(letter));
        let takes = |what| {
            found.arguments.contains(what)
                || found.arguments == "..." && (found.name == "tbreak") == (what == "LOCATION")
        };
        let mut all = if takes("LOCATION") && !arguments.contains(" if")
            || ["launch", "disassemble"].contains(&found.name)
        {
            self.debugger.location_names()
        } else if found.name == "goto-bookmark" {
            self.bookmarks.iter().map(|it| it.0.clone()).chain(["start", "end"].map(String::from)).collect()
        } else if ["EXPRESSION", "CONDITION", "ADDRESS"].into_iter().any(takes) {
            let whole = before.strip_suffix('.').or(before.strip_suffix("->")).unwrap_or_default();
            let start = whole
                .trim_end_matches(|letter: char| letter.is_alphanumeric() || "_:.->[]$".contains(letter));
            self.debugger.names_in(&whole[start.len()..])
        } else {
            Vec::new()
        };
        all.retain(|name| {
            name.starts_with(&typed[before.len()..]) && *name == crate::output::text::plain(name)
        });
        all.sort();
        all.dedup();
        (before.len(), all)
    }
}

impl Completer for Completions {
    type Candidate = String;

    fn complete(&self, line: &str, end: usize, _: &Context<'_>) -> rustyline::Result<(usize, Vec<String>)> {
        Ok(self.0.borrow_mut().completions(&line[..end]))
    }
}

impl rustyline::hint::Hinter for Completions {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for Completions {}
impl rustyline::validate::Validator for Completions {}
impl rustyline::Helper for Completions {}

fn history_file() -> Option<PathBuf> {
    let state = std::env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let folder = state.or_else(|| Some(std::env::home_dir()?.join(".local/state")))?.join("rewarp");
    std::fs::create_dir_all(&folder).ok().map(|()| folder.join("history"))
}

impl Editor {
    /// A history that cannot be read or written lasts for this session only.
    pub fn new(prompt: Rc<RefCell<Prompt>>) -> rustyline::Result<Editor> {
        let config = Config::builder().auto_add_history(true).completion_type(CompletionType::List);
        let mut lines = rustyline::Editor::with_config(config.max_history_size(HISTORY_LINES)?.build())?;
        lines.set_helper(Some(Completions(prompt)));
        let history = history_file();
        let _ = history.as_ref().map(|path| lines.load_history(path));
        Ok(Editor { lines, history })
    }

    /// `None` at the end of the input. Ctrl-C starts the line again.
    pub fn read_line(&mut self, sign: &str) -> rustyline::Result<Option<String>> {
        loop {
            match self.lines.readline(sign) {
                Err(ReadlineError::Interrupted) => {}
                Err(ReadlineError::Eof) => return Ok(None),
                line => {
                    let _ = self.history.as_ref().map(|path| self.lines.append_history(path));
                    return line.map(Some);
                }
            }
        }
    }
}
