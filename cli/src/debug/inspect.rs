//! Commands that look at the present position.

use rewarp_debugger::{Caveat, Format, Register};
use rewarp_trace::history::Instruction;

use super::output::{Style, note, say_in_parts};
use super::{Outcome, Prompt, no_arguments, number_of, numbers_of, say};

const MAX_UNITS: u64 = 1 << 16;
const FORMATS: [(char, Format); 10] = [
    ('x', Format::Hexadecimal),
    ('z', Format::Hexadecimal),
    ('a', Format::Hexadecimal),
    ('d', Format::Decimal),
    ('u', Format::Unsigned),
    ('o', Format::Octal),
    ('t', Format::Binary),
    ('c', Format::Character),
    ('f', Format::Float),
    ('s', Format::String),
];

#[derive(Default)]
pub(super) struct Watching {
    /// Each with its number, as it was typed.
    displays: Vec<(u32, String)>,
    last_number: u32,
    /// What `x` with no address stands for: its letters, and the address.
    examined: Option<(String, String)>,
}

/// What follows a `/`, and the rest.
fn split_letters(arguments: &str) -> (&str, &str) {
    let Some(rest) = arguments.strip_prefix('/') else { return ("", arguments) };
    let (letters, rest) =
        rest.split_at(rest.find(|letter: char| !letter.is_alphanumeric()).unwrap_or(rest.len()));
    (letters, rest.trim())
}

fn format_of(letters: &str) -> Outcome<Format> {
    let known = FORMATS.iter().find(|(letter, _)| letters.chars().eq([*letter])).map(|&(_, format)| format);
    let complaint = || format!("there is no format /{letters}; there are x, d, u, o, t, c, f and s");
    Ok(known.or(letters.is_empty().then_some(Format::Natural)).ok_or_else(complaint)?)
}

pub(super) fn split_format(arguments: &str) -> Outcome<(Format, &str)> {
    let (letters, rest) = split_letters(arguments);
    Ok((format_of(letters)?, rest))
}

/// Whether these letters make a display one of memory.
fn is_examination(letters: &str) -> bool {
    letters.contains(|letter: char| letter.is_ascii_digit() || "isbhwg".contains(letter))
}

pub(super) fn show_instruction(instruction: &Instruction, is_current: bool) -> Outcome {
    let mark = if is_current { "=>" } else { "  " };
    say(format_args!("{mark} {:#06x}  {}", instruction.offset, instruction.text))
}

pub(super) fn show_doubts(caveats: &[Caveat]) -> Outcome {
    caveats.iter().try_for_each(note)
}

pub(super) fn show_value(name: &str, text: &str) -> Outcome {
    say_in_parts(&[(Style::Name, name), (Style::Plain, " = "), (Style::Plain, text)])
}

fn show_register(Register { name, bits, value }: Register) -> Outcome {
    let spare = if bits > 1 { u128::BITS.saturating_sub(bits.into()) } else { 0 };
    match value {
        Ok(value) => say(format_args!("{name:<8} {value:<#18x} {}", (value << spare) as i128 >> spare)),
        Err(why) => say(format_args!("{name:<8} <{why}>")),
    }
}

impl Prompt {
    pub(super) fn print(&mut self, arguments: &str) -> Outcome {
        let (format, expression) = split_format(arguments)?;
        self.require_device_frame()?;
        let value = self.debugger.evaluate(if expression.is_empty() { "$" } else { expression }, format)?;
        show_value(&format!("${}", value.number), &value.text)?;
        show_doubts(&value.caveats)
    }

    pub(super) fn examine(&mut self, arguments: &str) -> Outcome {
        self.require_device_frame()?;
        let (letters, address) = split_letters(arguments);
        let last = self.watching.examined.clone();
        let letters = last.as_ref().filter(|_| arguments.is_empty()).map_or(letters, |last| &last.0);
        let address = Some(address).filter(|it| !it.is_empty()).or(last.as_ref().map(|last| &*last.1));
        let next = self.show_memory(letters, address.ok_or("an address is needed")?)?;
        (self.watching.examined, self.repeat) = (Some((letters.to_owned(), next)), Some("x".to_owned()));
        Ok(())
    }

    /// Returns the address that follows.
    fn show_memory(&mut self, letters: &str, address: &str) -> Outcome<String> {
        let (count, letters) =
            letters.split_at(letters.find(|it: char| !it.is_ascii_digit()).unwrap_or(letters.len()));
        let count = Some(number_of(count, 1)?).filter(|&count| count <= MAX_UNITS);
        let count = count.ok_or_else(|| format!("at most {MAX_UNITS} units are shown at once"))?;
        if letters == "i" {
            let current = self.debugger.selected_frame().instruction.offset;
            let all = self.debugger.instructions_at(address)?;
            all.iter().take(count as usize).try_for_each(|it| show_instruction(it, it.offset == current))?;
            return Ok(all.get(count as usize).map_or(address.to_owned(), |next| next.offset.to_string()));
        }
        let unit = letters.chars().find_map(|letter| "bhwg".find(letter)).map(|power| 1 << power);
        let format = format_of(&letters.replace(['b', 'h', 'w', 'g'], ""))?;
        let examination =
            self.debugger.examine(address, count, unit.or(letters.contains('a').then_some(8)), format)?;
        let width = usize::from(examination.unit);
        for row in examination.units.chunks(if format == Format::String { 1 } else { (16 / width).min(8) }) {
            let cells = row.iter().map(|(_, text)| {
                match text.strip_prefix("0x").map(|it| it.split_at(it.find(' ').unwrap_or(it.len()))) {
                    Some((digits, mark)) => format!("\t0x{digits:0>0$}{mark}", 2 * width),
                    None => format!("\t{text}"),
                }
            });
            say_in_parts(&[
                (Style::Place, &format!("{:#x}:", row[0].0)),
                (Style::Plain, &cells.collect::<String>()),
            ])?;
        }
        show_doubts(&examination.caveats)?;
        Ok(examination.next)
    }

    fn show_display(&mut self, number: u32, arguments: &str) -> Outcome {
        let (letters, expression) = split_letters(arguments);
        if is_examination(letters) {
            say(format_args!("{number}: x{arguments}"))?;
            return self.show_memory(letters, expression).map(drop);
        }
        let (text, caveats) = self.debugger.peek(expression, format_of(letters)?)?;
        show_value(&format!("{number}: {arguments}"), &text)?;
        show_doubts(&caveats)
    }

    /// As in gdb, one whose variables are not in scope is left out.
    pub(super) fn show_displays(&mut self) -> Outcome {
        use rewarp_debugger::Error::{NoSuchVariable, NoVariables};
        for (number, arguments) in self.watching.displays.clone() {
            match self.show_display(number, &arguments) {
                Err(error) if matches!(error.downcast_ref(), Some(NoSuchVariable(_) | NoVariables)) => {}
                Err(error) => show_value(&format!("{number}: {arguments}"), &format!("<{error}>"))?,
                Ok(()) => {}
            }
        }
        Ok(())
    }

    pub(super) fn display(&mut self, arguments: &str) -> Outcome {
        if arguments.is_empty() {
            return self.show_displays();
        }
        self.require_device_frame()?;
        self.show_display(self.watching.last_number + 1, arguments)?;
        self.watching.last_number += 1;
        self.watching.displays.push((self.watching.last_number, arguments.to_owned()));
        Ok(())
    }

    pub(super) fn undisplay(&mut self, arguments: &str) -> Outcome {
        let displays = &mut self.watching.displays;
        for number in numbers_of(arguments, displays.iter().map(|it| it.0).collect())? {
            let index = displays.iter().position(|it| it.0 == number);
            displays.remove(index.ok_or_else(|| format!("there is no display {number}"))?);
        }
        Ok(())
    }

    pub(super) fn info_display(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        match &self.watching.displays[..] {
            [] => say("No displays."),
            all => {
                all.iter().try_for_each(|(number, arguments)| say(format_args!("{number:<4} {arguments}")))
            }
        }
    }

    pub(super) fn type_name(&mut self, arguments: &str) -> Outcome {
        self.require_device_frame()?;
        say(format_args!("type = {}", self.debugger.type_name(arguments)?))
    }

    pub(super) fn type_definition(&mut self, arguments: &str) -> Outcome {
        self.require_device_frame()?;
        let lines = self.debugger.type_definition(arguments)?;
        lines.iter().enumerate().try_for_each(|(index, line)| {
            say(format_args!("{}{line}", if index == 0 { "type = " } else { "" }))
        })
    }

    pub(super) fn line_values(&mut self, arguments: &str) -> Outcome {
        let (format, location) = split_format(arguments)?;
        let line_values = self.debugger.line_values(location, format)?;
        let passes = line_values.earlier + line_values.passes.len() + line_values.later;
        let extent = if line_values.is_window { " in this window of it" } else { "" };
        let times = crate::output::text::count(passes as u64, "time");
        say(format_args!("The thread ran {} {times}{extent}.", line_values.target))?;
        for (number, pass) in (line_values.earlier + 1..).zip(&line_values.passes) {
            let values: Vec<_> = pass.values.iter().map(|(name, text)| format!("{name} = {text}")).collect();
            let values = if values.is_empty() { "no value".to_owned() } else { values.join(", ") };
            let mark = if pass.is_current { '*' } else { ' ' };
            say(format_args!("{mark} {number:<4} step {:<8} {values}", pass.step))?;
        }
        if passes > line_values.passes.len() {
            note(format_args!("only the {} passes around the present are shown", line_values.passes.len()))?;
        }
        Ok(())
    }

    pub(super) fn info_registers(&mut self, arguments: &str) -> Outcome {
        self.require_device_frame()?;
        let offset = self.debugger.selected_frame().instruction.offset;
        let pc = || Register { name: "pc", bits: 64, value: Ok(offset.into()) };
        let named = arguments.split_whitespace().map(|name| match name.trim_start_matches('$') {
            "pc" => Ok(pc()),
            name => self.debugger.register(name),
        });
        let registers = match arguments {
            "" => [pc()].into_iter().chain(self.debugger.registers()).collect(),
            _ => named.collect::<Result<Vec<_>, _>>()?,
        };
        registers.into_iter().try_for_each(show_register)
    }

    pub(super) fn disassemble(&mut self, arguments: &str) -> Outcome {
        let listing = self.debugger.listing(Some(arguments).filter(|name| !name.is_empty()))?;
        say(format_args!("Code of {}:", listing.function))?;
        let mut instructions = listing.instructions.iter().enumerate();
        instructions.try_for_each(|(index, instruction)| {
            show_instruction(instruction, listing.current == Some(index))
        })
    }
}
