//! The manual: its links, and the command reference against the binary's own help.

use std::fs::read_to_string;

use rewarp_toolkit::workspace;

use crate::support::*;

/// The reference gives these once for all commands, or by their short names.
const COMMON: [&str; 7] = ["--help", "--json", "--device", "--timeout", "--output", "--ex", "--command"];

fn help(arguments: &[&str]) -> String {
    Run::of(rewarp().args(arguments).arg("--help")).out
}

#[test]
fn the_reference_has_every_command_with_its_options() {
    let page = read_to_string(workspace().join("docs/reference/commands.md")).unwrap();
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

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let anchor = |heading: &str| -> String {
        let title = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        title.chars().filter(|&it| it.is_alphanumeric() || it == '-').collect()
    };
    let folders = ["", "docs", "docs/reference", "docs/internals"].map(|it| workspace().join(it));
    let files =
        folders.iter().flat_map(|folder| folder.read_dir().unwrap()).map(|entry| entry.unwrap().path());
    let mut links = 0;
    for page in files.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = read_to_string(&page).unwrap();
        let targets = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|it| !it.starts_with("https:")) {
            let (file, heading) = target.split_once('#').unwrap_or((target, ""));
            let path = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == heading);
            let is_there =
                path.exists() && (heading.is_empty() || read_to_string(&path).is_ok_and(has_heading));
            assert!(is_there, "{} links to {target}", page.display());
            links += 1;
        }
    }
    assert!(links > 100);
}
