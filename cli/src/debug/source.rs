//! Source files, and `list`.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use rewarp_debugger::SourceLine;
use rewarp_image::debug::SourceFile;
use rewarp_trace::Trace;

use super::output::{Style, say_in_parts};
use super::{Outcome, Prompt, number_of, say, text_of};
use crate::output::text::tell;

const MAX_FILE_BYTES: u64 = 64 << 20;
const LIST_LINES: u32 = 10;

pub(super) struct Sources {
    trace_folder: PathBuf,
    /// By recorded path; `None` for one that was not found.
    files: HashMap<String, Option<Vec<String>>>,
    /// What `list` showed last, unless there has been a stop since.
    listed: Option<(SourceFile, RangeInclusive<u32>)>,
}

/// A trace can name any path, such as a pipe's or that of a device with no end.
pub(super) fn read_file(path: &Path) -> io::Result<Vec<u8>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other(format!(
            "it is not a plain file of at most {} MiB",
            MAX_FILE_BYTES >> 20
        )));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(metadata.len()).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Sources {
    pub fn beside(trace: &Path) -> Self {
        Sources { trace_folder: trace.with_file_name(""), files: HashMap::new(), listed: None }
    }

    fn places(&self, file: &SourceFile) -> [PathBuf; 3] {
        [file.path.as_str().into(), self.trace_folder.join(file.name()), file.name().into()]
    }

    /// One of `others`, or else a file in the usual places, that has the lines which are shown.
    pub fn local_copy(
        &mut self,
        trace: &Trace,
        file: &SourceFile,
        mut others: Vec<PathBuf>,
    ) -> Option<PathBuf> {
        others.extend(self.places(file));
        let lines = self.lines(trace, file);
        let is_copy = |text: String| match lines {
            Some(lines) => text.lines().eq(lines),
            None => file.size.is_none_or(|size| size == text.len() as u64),
        };
        others.into_iter().find(|path| read_file(path).is_ok_and(|bytes| is_copy(text_of(&bytes))))
    }

    /// The text that the trace has kept comes before any file.
    pub fn lines(&mut self, trace: &Trace, file: &SourceFile) -> Option<&[String]> {
        if !self.files.contains_key(&file.path) {
            let places = self.places(file);
            let kept = trace.catalog().sources.get(&file.path).filter(|text| text.size() <= MAX_FILE_BYTES);
            let warn = |error: &_| tell(&format!("warning: cannot read the kept {}: {error}", file.name()));
            let kept = kept.and_then(|text| Some((&places[0], trace.bytes(text).inspect_err(warn).ok()?)));
            let found = kept
                .into_iter()
                .chain(places.iter().filter_map(|path: &PathBuf| Some((path, read_file(path).ok()?))));
            let has_changed = |bytes: &[u8]| file.size.is_some_and(|size| size != bytes.len() as u64);
            let best = found.min_by_key(|(_, bytes)| has_changed(bytes));
            match &best {
                Some((path, bytes)) if has_changed(bytes) => {
                    tell(&format!("warning: {} has changed since it was compiled", path.display()));
                }
                Some(_) => {}
                None => tell(&format!(
                    "warning: cannot find {}; put a copy beside the trace or in the current folder",
                    file.path
                )),
            }
            let lines = best.map(|(_, bytes)| text_of(&bytes).lines().map(str::to_owned).collect());
            self.files.insert(file.path.clone(), lines);
        }
        self.files[&file.path].as_deref()
    }

    /// Shows those of the lines that the file has.
    fn show(&mut self, trace: &Trace, file: &SourceFile, numbers: RangeInclusive<u32>) -> Outcome {
        let lines = self.lines(trace, file).unwrap_or_default();
        let mut wanted = numbers
            .map_while(|number| Some((number, lines.get((number as usize).checked_sub(1)?)?.trim_end())));
        wanted.try_for_each(|(number, text)| {
            let number = if text.is_empty() { number.to_string() } else { format!("{number:<7} ") };
            say_in_parts(&[(Style::Faint, &number), (Style::Plain, text)])
        })
    }

    pub fn show_stop(&mut self, trace: &Trace, line: SourceLine) -> Outcome {
        self.listed = None;
        self.show(trace, line.file, line.number..=line.number)
    }

    /// `list` then goes on around it.
    pub fn show_host_line(&mut self, trace: &Trace, (path, number): (String, u32)) -> Outcome {
        let file = SourceFile { path, size: None };
        self.show(trace, &file, number..=number)?;
        let before = number.saturating_sub(LIST_LINES / 2 + 1);
        self.listed = Some((file, before + 1..=before));
        Ok(())
    }
}

impl Prompt {
    pub(super) fn list(&mut self, arguments: &str) -> Outcome {
        let from = |first: u32| first.max(1)..=first.max(1).saturating_add(LIST_LINES - 1);
        let around = |line: SourceLine| (line.file.clone(), from(line.number.saturating_sub(LIST_LINES / 2)));
        let here = || self.debugger.selected_frame().line.ok_or(rewarp_debugger::Error::NoLines).map(around);
        let (file, numbers) = match (arguments, self.sources.listed.clone()) {
            ("", Some((file, shown))) => (file, from(shown.end().saturating_add(1))),
            ("", None) => here()?,
            ("-", shown) => {
                let (file, shown) = shown.map_or_else(here, Ok)?;
                (file, shown.start().saturating_sub(LIST_LINES).max(1)..=shown.start() - 1)
            }
            (range, _)
                if let Some((first, last)) = range.split_once(',').filter(|_| !range.contains('(')) =>
            {
                let first = self.debugger.find_line(first.trim())?;
                (first.file.clone(), first.number.max(1)..=number_of(last.trim(), *from(first.number).end())?)
            }
            (location, _) => around(self.debugger.find_line(location)?),
        };
        // A missing source has been warned of, and is no failure.
        let Some(count) = self.sources.lines(self.debugger.trace(), &file).map(<[String]>::len) else {
            return say(format_args!("{:<7} in {}", numbers.start(), file.path));
        };
        if numbers.is_empty() || *numbers.start() as usize > count {
            return Err(
                format!("there is nothing there to list: {} has lines 1 to {count}", file.name()).into()
            );
        }
        self.sources.show(self.debugger.trace(), &file, numbers.clone())?;
        self.sources.listed = Some((file, numbers));
        self.repeat = Some(if arguments == "-" { "list -" } else { "list" }.to_owned());
        Ok(())
    }
}
