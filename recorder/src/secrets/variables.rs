//! Which variables of an environment look secret. docs/reference/security.md gives these rules to users.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// A word of the name ends in one of these, as in `PGPASSWORD`.
const ENDINGS: [&str; 10] = [
    "TOKEN",
    "SECRET",
    "SECRETS",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "CREDENTIAL",
    "CREDENTIALS",
    "APIKEY",
    "ACCESSKEY",
];
/// A word of the name is one of these.
const WORDS: [&str; 13] = [
    "KEY",
    "KEYS",
    "PASS",
    "PWD",
    "AUTH",
    "AUTHORIZATION",
    "CREDS",
    "PAT",
    "JWT",
    "BEARER",
    "COOKIE",
    "DSN",
    "WEBHOOK",
];
/// A name that ends in one of these says where a secret is.
const PLACES: [&str; 5] = ["FILE", "PATH", "DIR", "SOCK", "NAME"];
/// How the tokens of well-known services start. They count under any name, if they are long.
const TOKEN_STARTS: [&str; 9] =
    ["hf_", "ghp_", "gho_", "ghs_", "github_pat_", "glpat-", "sk-", "xoxb-", "xoxp-"];
const LEAST_TOKEN_LEN: usize = 24;
const SWITCHES: [&str; 10] = ["", "0", "1", "true", "false", "yes", "no", "on", "off", "none"];

/// The secret parts of a variable's value.
pub fn secret_parts<'a>(name: &str, value: &'a [u8]) -> Vec<&'a [u8]> {
    let value = value.trim_ascii();
    let is_token =
        value.len() >= LEAST_TOKEN_LEN && TOKEN_STARTS.iter().any(|it| value.starts_with(it.as_bytes()));
    let is_switch = SWITCHES.iter().any(|it| value.eq_ignore_ascii_case(it.as_bytes()));
    let is_path = || value.starts_with(b"/") && Path::new(OsStr::from_bytes(value)).exists();
    let is_whole = is_token || has_secret_name(name) && !is_switch && !is_path();
    is_whole.then_some(value).into_iter().chain(passwords_in_urls(value)).collect()
}

fn has_secret_name(name: &str) -> bool {
    let upper = name.to_ascii_uppercase();
    let words: Vec<_> = upper.split(|c: char| !c.is_ascii_alphabetic()).filter(|it| !it.is_empty()).collect();
    let is_secret = |word: &&str| WORDS.contains(word) || ENDINGS.iter().any(|it| word.ends_with(it));
    name != "PWD" && words.iter().any(is_secret) && words.last().is_some_and(|last| !PLACES.contains(last))
}

/// Of each `scheme://user:password@host`.
fn passwords_in_urls(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    memchr::memmem::find_iter(value, "://").filter_map(|at| {
        let authority = value[at + 3..].split(|byte| b"/ ".contains(byte)).next()?;
        let user = &authority[..memchr::memrchr(b'@', authority)?];
        Some(&user[memchr::memchr(b':', user)? + 1..]).filter(|password| !password.is_empty())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_settings() {
        let parts = |entry: &'static str| {
            let (name, value) = entry.split_once('=').unwrap();
            secret_parts(name, value.as_bytes()).concat()
        };
        for entry in
            ["HF_TOKEN=abc", "PGPASSWORD=abc\n", "aws_secret_access_key=abc", "MYSQL_PWD=abc", "API_KEY2=abc"]
        {
            assert_eq!(parts(entry), b"abc", "{entry}");
        }
        assert_eq!(parts("https_proxy=http://me:p@ss@proxy:80/a@b"), b"p@ss");
        assert_eq!(parts("HUB=hf_0123456789012345678901"), b"hf_0123456789012345678901");
        for entry in [
            "TOKENIZERS_PARALLELISM=auto",
            "MAX_TOKENS=100000",
            "PWD=gone",
            "SSH_AUTH_SOCK=/gone/agent",
            "APPLICATION_CREDENTIALS=/",
            "USE_AUTH=True",
            "KEYBOARD=dvorak",
            "REMOTE=ssh://git@host:22/a",
        ] {
            assert_eq!(parts(entry), b"", "{entry}");
        }
    }
}
