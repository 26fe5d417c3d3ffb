//! The spelling of names and integers, and C++'s rule for which meaning a name has.

use rewarp_image::debug::{DebugInfo, ScopeId};

use crate::error::{Error, Result};

const MEANINGS_SHOWN: usize = 8;

/// As C writes one, without a suffix.
pub(crate) fn integer(text: &str) -> Option<u64> {
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&text[2..], 16),
        [b'0', b'b' | b'B', ..] => (&text[2..], 2),
        [b'0', ..] => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

pub(super) fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

/// Of the name that the text begins with, namespaces included.
pub(super) fn name_len(text: &str) -> usize {
    let mut rest = text.trim_start_matches(is_in_name);
    while let Some(inner) = rest.strip_prefix("::") {
        rest = inner.trim_start_matches(is_in_name);
    }
    text.len() - rest.len()
}

/// Whether `whole` is `tail`, or ends in it after a separator.
pub(crate) fn ends_with_part(whole: &str, tail: &str, separator: &str) -> bool {
    whole.strip_suffix(tail).is_some_and(|head| head.is_empty() || head.ends_with(separator))
}

/// The name, with its namespaces, of the function that these scopes are in.
pub(super) fn enclosing_function(info: &DebugInfo, scopes: &[ScopeId]) -> String {
    without_anonymous(&scopes.first().and_then(|&scope| info.function_name(scope)).unwrap_or_default())
}

pub(super) fn without_anonymous(path: &str) -> String {
    path.replace("(anonymous namespace)::", "")
}

/// What `name` means in some scopes: as in C++, the one in the innermost namespace around their function. Failing that,
/// the only one in any namespace, since `using` leaves no trace.
pub(super) fn nearest<T: Copy>(
    name: &str,
    (info, scopes): (&DebugInfo, &[ScopeId]),
    known: impl Iterator<Item = (String, T)>,
    is_defined: impl Fn(T) -> bool,
    is_like: impl Fn(T, T) -> bool,
) -> Result<Option<T>> {
    let around = enclosing_function(info, if name.starts_with("::") { &[] } else { scopes }) + "::";
    let name = name.trim_start_matches("::");
    let rank = |(known, meaning): &(String, T)| {
        let namespaces = without_anonymous(&known[..known.len() - name.len()]);
        (around.starts_with(&namespaces).then_some(namespaces.len()), is_defined(*meaning))
    };
    let mut found: Vec<_> = known.filter(|(known, _)| ends_with_part(known, name, "::")).collect();
    let best = found.iter().map(rank).max();
    found.retain(|it| Some(rank(it)) == best);
    match found.first() {
        Some(&(_, first)) if !found.iter().all(|&(_, other)| is_like(first, other)) => {
            let mut meanings: Vec<_> =
                found.into_iter().map(|(known, _)| known).take(MEANINGS_SHOWN).collect();
            meanings.dedup();
            Err(Error::Ambiguous { name: name.to_owned(), meanings })
        }
        first => Ok(first.map(|&(_, meaning)| meaning)),
    }
}
