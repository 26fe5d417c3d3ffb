//! Lines of commands as people write them.

use std::io::{self, BufRead};

use super::commands;

/// Without a byte order mark, which also tells UTF-16.
pub(super) fn text_of(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// They may end in LF, CR LF or CR.
pub(super) fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

/// The next lines of a standard input that is no terminal. None at its end.
pub(super) fn next_lines() -> io::Result<Vec<String>> {
    let mut bytes = Vec::new();
    io::stdin().lock().read_until(b'\n', &mut bytes)?;
    Ok(lines(&text_of(&bytes)).map(String::from).collect())
}

/// A comment begins with a `#` that starts a word outside quotes. `echo` takes all of its line as text, as in gdb.
/// Where `#` can start an argument, a comment needs a space after it too.
pub(super) fn without_comment(line: &str) -> &str {
    let (name, arguments) = commands::find(line).map_or(("", line), |(command, rest)| (command.name, rest));
    let (takes_text, mut quote, mut previous) = (["printed", "save", "source"].contains(&name), None, ' ');
    let start = arguments.char_indices().find(|&(at, c)| {
        let before = std::mem::replace(&mut previous, c);
        match (quote, c) {
            (None, '"' | '\'') if !before.is_alphanumeric() => quote = Some(c),
            (Some(open), _) if c == open && before != '\\' => quote = None,
            _ => {}
        }
        let stands_alone = arguments[at..].chars().nth(1).is_none_or(char::is_whitespace);
        c == '#' && quote.is_none() && before.is_whitespace() && (stands_alone || !takes_text)
    });
    let len = start.filter(|_| name != "echo").map_or(0, |(at, _)| arguments.len() - at);
    line[..line.len() - len].trim_end()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_a_comment_only_where_it_can_mean_nothing_else() {
        for command in [
            "",
            "end",
            "next",
            "launch scale#3",
            "print ' #'",
            "printed #2 step #7",
            "save \"a # b\"",
            "save bob's",
        ] {
            assert_eq!(without_comment(command), command);
            assert_eq!(without_comment(format!("{command}\t# it's why").trim()), command);
        }
        assert_eq!(["next #why", "echo a # b"].map(without_comment), ["next", "echo a # b"]);
    }
}
