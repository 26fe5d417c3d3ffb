//! The PTX that a `-G` or `-lineinfo` cubin carries.
//!
//! ptxas blanks that text's `.file` and `.loc` lines and its DWARF, but keeps the numbering of the lines,
//! and a table from machine code to them. So what the cubin knows of a piece of machine code can be
//! said again of the PTX that it came from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;

use super::lines::{BLOCK_LABEL, EMBEDDED_TEXT, Lines, PtxLines};
use super::sections::Sections;
use super::{CodeContext, Error, entries};

/// The cubin's PTX, with its lines and variables restored. `None` if it has none, or was linked from
/// several texts.
pub fn embedded_ptx(cubin: &[u8]) -> Option<String> {
    let mut sections = Sections::of_cubin(cubin).ok()?;
    let text = String::from_utf8(sections.bytes.remove(EMBEDDED_TEXT)?).ok()?;
    let text: Vec<_> = text.split(['\0', '\n']).collect();
    if text.iter().filter(|line| line.starts_with(".version")).count() != 1 {
        return None;
    }
    // What is left of the sections is their braces and labels, after all the code.
    let code = text.iter().position(|line| line.starts_with(".section")).unwrap_or(text.len());
    let mut restorer = Restorer::new(&text[..code]);
    if restorer.restore(&mut sections).is_err() {
        (restorer.inserted, restorer.tail) = Default::default();
    }
    let mut restored = String::new();
    for (number, line) in (1..).zip(restorer.text) {
        restored.extend(restorer.inserted.get(&number).into_iter().flatten().map(|line| format!("{line}\n")));
        restored.extend([line, "\n"]);
    }
    Some(restored + &restorer.tail)
}

struct Restorer<'a> {
    text: &'a [&'a str],
    /// Lines count from 1. For each function, the first line after its opening brace, and its closing one.
    bodies: Vec<(u32, u32)>,
    /// For each line, the first line of its *paragraph*, which ends at a blank line. Each `.loc` left a
    /// blank line, so a paragraph has one source line, also where it yielded no machine code.
    paragraphs: Vec<u32>,
    /// The lines after the labels that the DWARF used to point at.
    labelled: Vec<u32>,
    /// What goes before each line.
    inserted: BTreeMap<u32, BTreeSet<String>>,
    tail: String,
}

impl<'a> Restorer<'a> {
    fn new(text: &'a [&'a str]) -> Self {
        let (mut bodies, mut paragraphs, mut labelled) = (Vec::new(), vec![0], Vec::new());
        let (mut paragraph, mut body) = (1, None);
        let mut depth = 0;
        for (number, line) in (1..).zip(text) {
            paragraphs.push(paragraph);
            if line.is_empty() {
                paragraph = number + 1;
            }
            labelled.extend(line.starts_with("$L__tmp").then_some(number + 1));
            depth += line.matches('{').count() as i64 - line.matches('}').count() as i64;
            match (body, depth) {
                (None, 1..) => body = Some(number + 1),
                (Some(_), ..1) => bodies.extend(body.take().map(|first| (first, number))),
                _ => {}
            }
        }
        Restorer { text, bodies, paragraphs, labelled, inserted: BTreeMap::new(), tail: String::new() }
    }

    fn restore(&mut self, sections: &mut Sections) -> Result<(), Error> {
        let ptx_lines = PtxLines::read(sections)?;
        let lines = Lines::read(sections, &ptx_lines)?;
        let scopes = entries::read(sections, &lines)?;
        for (number, file) in (1..).zip(&lines.files) {
            let path = file.path.replace('\\', "\\\\").replace('"', "\\\"");
            let _ = writeln!(self.tail, ".file {number} \"{path}\"");
        }
        let strings = self.restore_lines(&lines, &ptx_lines);
        if scopes.all.is_empty() {
            self.write_section(".debug_str", &strings, &BTreeMap::new());
            return Ok(());
        }
        for field in scopes.parameter_fields.into_iter().map(|field| field as u64) {
            let offset = sections.field(".debug_info", field, 8)?.wrapping_sub(sections.parameter_base);
            sections.patch(".debug_info", field, 8, offset)?;
        }
        for name in [".debug_abbrev", ".debug_info", ".debug_loc", ".debug_ranges"] {
            let mut symbols = BTreeMap::new();
            for field in sections.anchored.remove(name).unwrap_or_default() {
                let address = sections.field(name, field as u64, 8)?;
                let Some((anchor, offset)) = sections.locate(address) else { continue };
                let label = ptx_lines.rows.get(anchor).and_then(|rows| self.label(rows, offset));
                symbols.insert(field, label.unwrap_or_else(|| format!("{anchor}+{offset}")));
            }
            self.write_section(name, sections.reader(name).slice(), &symbols);
        }
        Ok(())
    }

    /// The body of the function that this line is in or declares: a prologue is put down to the header.
    fn body(&self, number: u32) -> Option<(u32, u32)> {
        self.bodies.get(self.bodies.partition_point(|&(_, last)| last < number)).copied()
    }

    /// The first line of this one's paragraph, inside the body.
    fn paragraph(&self, number: u32) -> Option<u32> {
        Some(self.body(number)?.0.max(*self.paragraphs.get(number as usize)?))
    }

    /// Whether a `-G` build had a `.loc` here that matters even if it repeats the line. The first one after a
    /// label ends the prologue, and one after a block's label keeps the block from inheriting its line.
    fn begins_statement(&self, body: u32, paragraph: u32) -> bool {
        let first_label = self.labelled.get(self.labelled.partition_point(|&line| line <= body));
        let line = self.text.get(paragraph as usize - 1);
        first_label.is_some_and(|&label| label <= paragraph)
            && line.is_some_and(|line| !line.starts_with(BLOCK_LABEL))
    }

    /// Returns `.debug_str`.
    fn restore_lines(&mut self, lines: &Lines, ptx_lines: &PtxLines) -> Vec<u8> {
        let mut votes = BTreeMap::<u32, Vec<(Vec<CodeContext>, usize)>>::new();
        for (container, rows) in ptx_lines.rows.iter().collect::<BTreeMap<_, _>>() {
            for (offset, paragraph) in
                rows.iter().filter_map(|&(offset, line)| Some((offset, self.paragraph(line)?)))
            {
                let (places, candidates) =
                    (lines.places(container, offset), votes.entry(paragraph).or_default());
                match candidates.iter_mut().find(|(known, _)| *known == places) {
                    Some((_, count)) => *count += 1,
                    None if places[0].line.is_some() => candidates.push((places, 1)),
                    None => {}
                }
            }
        }
        let (mut strings, mut string_offsets) = (Vec::new(), HashMap::new());
        let (mut previous, mut previous_body) = (Vec::new(), None);
        for (mut number, candidates) in votes {
            let Some((places, _)) = candidates.into_iter().rev().max_by_key(|&(_, count)| count) else {
                continue;
            };
            let body = self.body(number);
            if std::mem::replace(&mut previous_body, body) != body {
                number = body.map_or(number, |(first, _)| first);
            } else if places == previous
                && !body.is_some_and(|(first, _)| self.begins_statement(first, number))
            {
                continue;
            }
            let (mut directives, mut caller) = (Vec::new(), String::new());
            for (place, line) in places.iter().filter_map(|place| Some((place, place.line?))) {
                let here = format!("{} {} 0", line.file + 1, line.number);
                directives.push(match &place.inlined {
                    Some(call) => {
                        let name = string_offsets.entry(call.function.clone()).or_insert_with(|| {
                            strings.extend(call.function.bytes().chain([0]));
                            strings.len() - call.function.len() - 1
                        });
                        format!(".loc {here}, function_name .debug_str+{name}, inlined_at {caller}")
                    }
                    None => format!(".loc {here}"),
                });
                caller = here;
            }
            self.inserted.entry(number).or_default().insert(directives.join("\n"));
            previous = places;
        }
        strings
    }

    /// A label before the PTX of the code at this offset.
    fn label(&mut self, rows: &[(u32, u32)], offset: u32) -> Option<String> {
        let (first, last) = self.body(rows.first()?.1)?;
        let number = match rows.get(rows.partition_point(|&(start, _)| start < offset)) {
            Some(&(_, line)) if offset > 0 => self.labelled_near(line).clamp(first, last),
            Some(_) => first,
            None => last,
        };
        let label = format!("$L__restored{number}");
        self.inserted.entry(number).or_default().insert(format!("{label}:"));
        Some(label)
    }

    /// The label in this line's paragraph that was most likely meant. What lies between the two may have
    /// yielded no machine code.
    fn labelled_near(&self, number: u32) -> u32 {
        let (before, after) = self.labelled.split_at(self.labelled.partition_point(|&line| line <= number));
        let Some(first) = self.paragraph(number) else { return number };
        // A label just before the paragraph is parted from it only by the blank of its `.loc`.
        let earlier = before.last().filter(|&&line| line + 1 >= first);
        let later = after.first().filter(|&&line| self.paragraph(line - 1) == Some(first));
        earlier.or(later).copied().unwrap_or(first)
    }

    fn write_section(&mut self, name: &str, bytes: &[u8], symbols: &BTreeMap<usize, String>) {
        let _ = writeln!(self.tail, ".section {name}\n{{");
        let mut written = 0;
        for (field, symbol) in
            symbols.iter().map(|(&at, symbol)| (at, Some(symbol))).chain([(bytes.len(), None)])
        {
            for row in bytes.get(written..field).unwrap_or_default().chunks(40) {
                let numbers: Vec<_> = row.iter().map(u8::to_string).collect();
                let _ = writeln!(self.tail, ".b8 {}", numbers.join(","));
            }
            self.tail.extend(symbol.map(|symbol| format!(".b64 {symbol}\n")));
            written = field + 8;
        }
        self.tail.push_str("}\n");
    }
}
