//! The command reference against the binary's own help.

use std::process::Command;

use rewarp_toolkit::workspace;

use crate::Run;

/// The reference gives these once for all commands, or by their short names.
const COMMON: [&str; 7] = ["--help", "--json", "--device", "--timeout", "--output", "--ex", "--command"];

fn help(arguments: &[&str]) -> String {
    Run::of(Command::new(env!("CARGO_BIN_EXE_rewarp")).args(arguments).arg("--help")).out
}

#[test]
fn the_reference_has_every_command_with_its_options() {
    let page = std::fs::read_to_string(workspace().join("docs/commands.md")).unwrap();
    let overview = help(&[]);
    let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = listed.map_while(|line| line.split_whitespace().next()).collect();
    assert!(commands.contains(&"record"), "{overview}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        let rows = page.split("\n| `").find(|rows| rows.split([' ', '`']).next() == Some(command));
        let (rows, help) = (rows.unwrap_or_else(|| panic!("{command} is missing")), help(&[command]));
        let options = help.lines().filter(|line| line.trim_start().starts_with('-'));
        let options = options.filter_map(|line| line.split(' ').find(|word| word.starts_with("--")));
        for option in options.filter(|option| !COMMON.contains(option)) {
            assert!(rows.contains(option), "{command} {option} is missing");
        }
    }
}
