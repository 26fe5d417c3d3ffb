//! Commands that look at the present position.

use rewarp_debugger::{Doubt, Error, Format, Register, Variables};
use rewarp_trace::history::Instruction;

use super::movement::place;
use super::{Outcome, Prompt, no_arguments, number_of, say};

pub(super) fn show_instruction(instruction: &Instruction, is_current: bool) -> Outcome {
    say(format_args!(
        "{} {:#06x}  {}",
        if is_current { "=>" } else { "  " },
        instruction.offset,
        instruction.text
    ))
}

fn show_doubts(doubts: &[Doubt]) -> Outcome {
    doubts.iter().try_for_each(|doubt| say(format_args!("note: {doubt}")))
}

fn show_variables(variables: Variables, if_none: &str) -> Outcome {
    if variables.values.is_empty() {
        return say(if_none);
    }
    variables.values.iter().try_for_each(|(name, text)| say(format_args!("{name} = {text}")))?;
    show_doubts(&variables.doubts)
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
        let (letter, expression) = match arguments.strip_prefix('/') {
            Some(rest) => {
                rest.split_at(rest.find(|letter: char| !letter.is_alphanumeric()).unwrap_or(rest.len()))
            }
            None => ("", arguments),
        };
        let format = match letter {
            "" => Format::Natural,
            "x" => Format::Hexadecimal,
            "d" => Format::Decimal,
            "u" => Format::Unsigned,
            "o" => Format::Octal,
            "t" => Format::Binary,
            "c" => Format::Character,
            "f" => Format::Float,
            _ => return Err(format!("there is no format /{letter}; there are x, d, u, o, t, c and f").into()),
        };
        let value = self.debugger.evaluate(if expression.is_empty() { "$" } else { expression }, format)?;
        say(format_args!("${} = {}", value.number, value.text))?;
        show_doubts(&value.doubts)
    }

    pub(super) fn info_arguments(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        show_variables(self.debugger.arguments(self.debugger.selected_frame().number)?, "No arguments.")
    }

    pub(super) fn info_locals(&mut self, arguments: &str) -> Outcome {
        no_arguments(arguments)?;
        show_variables(self.debugger.locals(self.debugger.selected_frame().number)?, "No locals.")
    }

    pub(super) fn info_registers(&mut self, arguments: &str) -> Outcome {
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

    pub(super) fn backtrace(&mut self, arguments: &str) -> Outcome {
        let count = self.debugger.frame_count().min(number_of(arguments, usize::MAX)?);
        (0..count).try_for_each(|number| self.show_frame(number))
    }

    /// As in gdb, an argument that is not a scalar is left out.
    fn show_frame(&mut self, number: usize) -> Outcome {
        let arguments = match self.debugger.arguments(number) {
            Err(Error::NoVariables) => Vec::new(),
            arguments => arguments?.values,
        };
        let brief = arguments.iter().map(|(name, text)| match text.chars().next() {
            Some('{') => format!("{name}=..."),
            Some('(') => format!("{name}={}", text.rsplit(' ').next().unwrap_or(text)),
            _ => format!("{name}={text}"),
        });
        let frame = self.debugger.frame(number)?;
        let (arguments, inlined) =
            (brief.collect::<Vec<_>>().join(", "), if frame.inlined { " [inlined]" } else { "" });
        say(format_args!("#{number:<2} {} ({arguments}){inlined} at {}", frame.function, place(&frame)))
    }

    fn select(&mut self, number: usize) -> Outcome {
        self.debugger.select_frame(number)?;
        self.show_frame(number)?;
        self.show_code(false)
    }

    pub(super) fn frame(&mut self, arguments: &str) -> Outcome {
        self.select(number_of(arguments, self.debugger.selected_frame().number)?)
    }

    pub(super) fn up(&mut self, arguments: &str) -> Outcome {
        let (selected, outermost) = (self.debugger.selected_frame().number, self.debugger.frame_count() - 1);
        if selected == outermost {
            return Err("the outermost frame is selected; there is none above it".into());
        }
        self.select(selected.saturating_add(number_of(arguments, 1)?).min(outermost))
    }

    pub(super) fn down(&mut self, arguments: &str) -> Outcome {
        match self.debugger.selected_frame().number {
            0 => Err("the innermost frame is selected; there is none below it".into()),
            selected => self.select(selected.saturating_sub(number_of(arguments, 1)?)),
        }
    }
}
