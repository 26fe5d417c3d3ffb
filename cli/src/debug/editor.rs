//! Line editing at a terminal.

use rustyline::completion::Completer;
use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{CompletionType, Config, Context};

use super::commands::COMMANDS;

pub(super) type Editor = rustyline::Editor<CommandNames, MemHistory>;

pub(super) struct CommandNames;

impl Completer for CommandNames {
    type Candidate = &'static str;

    fn complete(
        &self,
        line: &str,
        end: usize,
        _: &Context<'_>,
    ) -> rustyline::Result<(usize, Vec<&'static str>)> {
        let typed = line[..end].trim_start();
        let typed = typed.strip_prefix("help ").unwrap_or(typed);
        let names = COMMANDS.iter().map(|command| command.name).filter(|name| name.starts_with(typed));
        Ok((end - typed.len(), names.collect()))
    }
}

impl rustyline::hint::Hinter for CommandNames {
    type Hint = String;
}
impl rustyline::highlight::Highlighter for CommandNames {}
impl rustyline::validate::Validator for CommandNames {}
impl rustyline::Helper for CommandNames {}

pub(super) fn new() -> rustyline::Result<Editor> {
    let config = Config::builder().auto_add_history(true).completion_type(CompletionType::List).build();
    let mut editor = Editor::with_history(config, MemHistory::new())?;
    editor.set_helper(Some(CommandNames));
    Ok(editor)
}

/// `None` at the end of the input. Ctrl-C starts the line again.
pub(super) fn read_line(editor: &mut Editor) -> rustyline::Result<Option<String>> {
    loop {
        match editor.readline("(rewarp) ") {
            Err(ReadlineError::Interrupted) => {}
            Err(ReadlineError::Eof) => return Ok(None),
            line => return line.map(Some),
        }
    }
}
