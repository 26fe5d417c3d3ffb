//! Lines of results. Only a terminal gets colour, and only from here: the text itself is always made plain.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use super::Outcome;
use crate::output::text::{Results, plain};

static HAS_COLOUR: LazyLock<bool> = LazyLock::new(|| {
    let setting = |name| std::env::var_os(name).unwrap_or_default();
    io::stdout().is_terminal() && setting("NO_COLOR").is_empty() && setting("TERM") != "dumb"
});

/// Each is its code in the terminal's "select graphic rendition".
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    Plain = 0,
    Event = 1,
    Faint = 2,
    Place = 32,
    Function = 33,
    Note = 35,
    Name = 36,
}

thread_local! {
    /// While an editor is served, the lines for its debug console.
    static CONSOLE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// From now on lines are kept for [`take_console`], and standard output is left to the editor's protocol.
pub(super) fn keep_for_console() {
    CONSOLE.set(Some(String::new()));
}

/// All lines since the last call.
pub(super) fn take_console() -> String {
    CONSOLE.with_borrow_mut(|lines| lines.as_mut().map(std::mem::take).unwrap_or_default())
}

pub(super) fn say_in_parts(parts: &[(Style, &str)]) -> Outcome {
    let keep =
        |lines: &mut String| lines.extend(parts.iter().map(|(_, text)| plain(text)).chain(["\n".into()]));
    if CONSOLE.with_borrow_mut(|lines| lines.as_mut().map(keep)).is_some() {
        return Ok(());
    }
    let painted = parts.iter().map(|&(style, text)| match style != Style::Plain && *HAS_COLOUR {
        true => format!("\x1b[{}m{}\x1b[0m", style as u8, plain(text)),
        false => plain(text),
    });
    Ok(Results.write_all((painted.collect::<String>() + "\n").as_bytes())?)
}

pub(super) fn say(line: impl Display) -> Outcome {
    say_in_parts(&[(Style::Plain, &line.to_string())])
}

pub(super) fn note(text: impl Display) -> Outcome {
    say_in_parts(&[(Style::Note, "note: "), (Style::Plain, &text.to_string())])
}

/// Columns as wide as their widest cell. Each row says whether the focus is in it.
pub(super) fn table<const N: usize>(heads: [&str; N], rows: Vec<(bool, [String; N])>) -> Outcome {
    let rows: Vec<_> = [(false, heads.map(String::from))].into_iter().chain(rows).collect();
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row.1[column].chars().count()).max().unwrap_or(0));
    rows.iter().enumerate().try_for_each(|(index, (has_focus, cells))| {
        let cells: String =
            cells.iter().zip(widths).map(|(cell, width)| format!(" {cell:<0$} ", width.min(200))).collect();
        let line = format!("{}{}", if *has_focus { '*' } else { ' ' }, cells.trim_end());
        say_in_parts(&[(if index == 0 { Style::Event } else { Style::Plain }, &line)])
    })
}
