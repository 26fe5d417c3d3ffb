//! The PTX that a `-G` or `-lineinfo` cubin carries.
//!
//! ptxas blanks that text's `.file` and `.loc` lines and its DWARF, but keeps the numbering of the lines,
//! and a table from machine code to them. So what the cubin knows of a piece of machine code can be
//! said again of the PTX that it came from.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Write;

use super::lines::{Lines, PtxLines};
use super::sections::Sections;
use super::{Error, Place, entries};

/// The cubin's PTX, with its lines and variables restored. `None` if it has none, or was linked from
/// several texts.
pub fn embedded_ptx(cubin: &[u8]) -> Option<String> {
    let mut sections = Sections::of_cubin(cubin).ok()?;
    let text = String::from_utf8(sections.bytes.remove(".nv_debug_ptx_txt")?).ok()?;
    let text: Vec<_> = text.split(['\0', '\n']).collect();
    if text.iter().filter(|line| line.starts_with(".version")).count() != 1 {
        return None;
    }
    // What is left of the sections is their braces and labels, after all the code.
    let code = text.iter().position(|line| line.starts_with(".section")).unwrap_or(text.len());
    let mut restorer = Restorer { text: &text[..code], inserted: BTreeMap::new(), tail: String::new() };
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
    /// What goes before each line. Lines count from 1.
    inserted: BTreeMap<u32, BTreeSet<String>>,
    tail: String,
}

impl Restorer<'_> {
    fn restore(&mut self, sections: &mut Sections) -> Result<(), Error> {
        let (lines, ptx_lines) = (Lines::read(sections)?, PtxLines::read(sections)?);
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
                let label = ptx_lines.0.get(anchor).and_then(|rows| self.label(rows, offset));
                symbols.insert(field, label.unwrap_or_else(|| format!("{anchor}+{offset}")));
            }
            self.write_section(name, sections.reader(name).slice(), &symbols);
        }
        Ok(())
    }

    fn line(&self, number: u32) -> Option<&str> {
        self.text.get((number as usize).checked_sub(1)?).copied()
    }

    /// The first of the lines up to this one that have no blank line between them. Each `.loc` left a
    /// blank line, so they all have the same source line, also those that yielded no machine code.
    fn paragraph(&self, number: u32) -> u32 {
        let inside = |number: &u32| self.line(*number).is_some_and(|line| !line.is_empty());
        (1..=number).rev().take_while(inside).last().unwrap_or(number)
    }

    /// The lines of the braces around the function that this line is in or declares.
    fn braces(&self, number: u32) -> Option<(u32, u32)> {
        let is_header = |line: &str| line.split_whitespace().any(|word| word == ".entry" || word == ".func");
        let header =
            (1..=number.min(self.text.len() as u32)).rfind(|&at| self.line(at).is_some_and(is_header))?;
        let open = (header..=self.text.len() as u32)
            .find(|&at| self.line(at).is_some_and(|line| line.contains('{')))?;
        let mut depth = 0;
        let close = (open..=self.text.len() as u32).find(|&at| {
            let line = self.line(at).unwrap_or_default();
            depth += line.matches('{').count() as i64 - line.matches('}').count() as i64;
            depth <= 0
        })?;
        Some((open, close))
    }

    /// Returns `.debug_str`.
    fn restore_lines(&mut self, lines: &Lines, ptx_lines: &PtxLines) -> Vec<u8> {
        let mut votes = BTreeMap::<u32, Vec<(Vec<Place>, usize)>>::new();
        for (container, rows) in ptx_lines.0.iter().collect::<BTreeMap<_, _>>() {
            let Some((open, _)) = rows.first().and_then(|&(_, line)| self.braces(line)) else { continue };
            for &(offset, line) in rows {
                let places = lines.places(container, offset);
                // The prologue is put down to the function's header, which is outside its braces.
                let candidates = votes.entry(self.paragraph(line).max(open + 1)).or_default();
                match candidates.iter_mut().find(|(known, _)| *known == places) {
                    Some((_, count)) => *count += 1,
                    None if places[0].line.is_some() => candidates.push((places, 1)),
                    None => {}
                }
            }
        }
        let (mut strings, mut string_offsets) = (Vec::new(), HashMap::new());
        let mut previous = Vec::new();
        for (number, candidates) in votes {
            let Some((places, _)) = candidates.into_iter().rev().max_by_key(|&(_, count)| count) else {
                continue;
            };
            if places == previous && self.line(number - 1).is_some_and(str::is_empty) {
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
        let (open, close) = self.braces(rows.first()?.1)?;
        let number = match rows.iter().find(|&&(start, _)| start >= offset) {
            Some(&(_, line)) if offset > 0 => self.after_label(line).clamp(open + 1, close.max(open + 1)),
            Some(_) => open + 1,
            None => close,
        };
        let label = format!("$L__restored{number}");
        self.inserted.entry(number).or_default().insert(format!("{label}:"));
        Some(label)
    }

    /// The DWARF pointed at a label. This finds the line after it, as what lies between may have yielded
    /// no machine code.
    fn after_label(&self, number: u32) -> u32 {
        let is_label = |at: u32| self.line(at).is_some_and(|line| line.starts_with("$L__tmp"));
        let first = self.paragraph(number);
        (first..number).rfind(|&at| is_label(at)).map_or(first, |label| label + 1)
    }

    fn write_section(&mut self, name: &str, bytes: &[u8], symbols: &BTreeMap<usize, String>) {
        let _ = writeln!(self.tail, ".section {name}\n{{");
        let mut written = 0;
        for (field, symbol) in
            symbols.iter().map(|(&at, symbol)| (at, Some(symbol))).chain([(bytes.len(), None)])
        {
            for row in bytes.get(written..field).unwrap_or_default().chunks(40) {
                let _ = writeln!(
                    self.tail,
                    ".b8 {}",
                    row.iter().map(u8::to_string).collect::<Vec<_>>().join(",")
                );
            }
            self.tail.extend(symbol.map(|symbol| format!(".b64 {symbol}\n")));
            written = field + 8;
        }
        self.tail.push_str("}\n");
    }
}
