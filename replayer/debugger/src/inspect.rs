//! What can be seen from the present position.

use rewarp_image::debug::{Line, SourceFile, short_name};
use rewarp_trace::history::Instruction;

use crate::error::{Error, Result};
use crate::expression::{self, Evaluator};
use crate::memory::Memory;
use crate::timeline::Point;
use crate::{Debugger, Doubt, Format, Unknown};

pub struct Frame<'a> {
    /// From 0, the innermost.
    pub number: usize,
    pub function: String,
    pub inlined: bool,
    pub line: Option<SourceLine<'a>>,
    /// The one about to be executed; for a caller, its call.
    pub instruction: &'a Instruction,
    /// The function that the instruction's offset counts from.
    pub container: String,
}

#[derive(Clone, Copy)]
pub struct SourceLine<'a> {
    pub file: &'a SourceFile,
    pub number: u32,
}

pub struct Evaluation {
    /// Later expressions can refer to the value as `$number`.
    pub number: usize,
    pub text: String,
    pub doubts: Vec<Doubt>,
}

pub struct Variables {
    /// Each name with the text of its value, innermost scope first.
    pub values: Vec<(String, String)>,
    pub doubts: Vec<Doubt>,
}

pub struct Register<'a> {
    pub name: &'a str,
    pub bits: u16,
    pub value: Result<u128, Unknown>,
}

pub struct Listing<'a> {
    pub function: String,
    pub instructions: &'a [Instruction],
    /// Index of the selected frame's, if it is among them.
    pub current: Option<usize>,
}

impl Debugger {
    fn source_line(&self, line: Line) -> SourceLine<'_> {
        SourceLine { file: &self.focus.block.info.files()[line.file], number: line.number }
    }

    fn describe(&self, number: usize, point: Point) -> Frame<'_> {
        let (block, index) = (&self.focus.block, self.focus.timeline().index(point.step));
        Frame {
            number,
            function: short_name(block.symbol(index, point.level)),
            inlined: point.level > 0,
            line: block.places(index)[point.level].line.map(|line| self.source_line(line)),
            instruction: block.instruction(index),
            container: short_name(&block.function(index).container),
        }
    }

    pub fn frame_count(&self) -> usize {
        self.focus.timeline().stack(self.focus.top).count()
    }

    pub(crate) fn point(&self, number: usize) -> Result<Point> {
        let point = self.focus.timeline().stack(self.focus.top).nth(number);
        point.ok_or_else(|| Error::NoSuchFrame { number, outermost: self.frame_count() - 1 })
    }

    pub fn frame(&self, number: usize) -> Result<Frame<'_>> {
        Ok(self.describe(number, self.point(number)?))
    }

    pub fn selected_frame(&self) -> Frame<'_> {
        self.describe(self.focus.selected, self.focus.frame())
    }

    /// `LINE`, `FILE:LINE`, or the first line of `FUNCTION`.
    pub fn find_line(&self, location: &str) -> Result<SourceLine<'_>> {
        let block = &self.focus.block;
        let line = match block.find_line(location, self.focus.timeline().place(self.focus.frame()).line)? {
            Some(line) => Some(line),
            None => block.find_function(location).map(|(index, level)| block.places(index)[level].line)?,
        };
        Ok(self.source_line(line.ok_or(Error::NoLines)?))
    }

    /// The code of a function; by default, of the one that holds the selected frame's instruction.
    pub fn listing(&self, function: Option<&str>) -> Result<Listing<'_>> {
        let (block, current) = (&self.focus.block, self.focus.timeline().index(self.focus.frame().step));
        let member =
            function.map_or(Ok(current), |name| block.find_function(name).map(|(index, _)| index))?;
        let (before, after) = block.code().instructions.split_at(member as usize);
        let inside = |instruction: &&Instruction| instruction.function == after[0].function;
        let start = before.len() - before.iter().rev().take_while(inside).count();
        let range = start..before.len() + after.iter().take_while(inside).count();
        Ok(Listing {
            function: short_name(&block.function(member).name),
            current: range.contains(&(current as usize)).then(|| current as usize - start),
            instructions: &block.code().instructions[range],
        })
    }

    /// As the selected frame sees it: a caller's registers are those that it had at its call.
    pub fn register(&self, name: &str) -> Result<Register<'_>> {
        let register = self.focus.block.find_register(name)?;
        let value = self.focus.timeline().register(&register.name, self.focus.frame().step);
        Ok(Register { name: &register.name, bits: register.bits, value })
    }

    /// Those that have been set, by family and then by number.
    pub fn registers(&self) -> Vec<Register<'_>> {
        let all = self.focus.block.register_numbers.keys().filter_map(|name| self.register(name).ok());
        let mut set: Vec<_> = all.filter(|register| register.value != Err(Unknown::NotYetSet)).collect();
        set.sort_by_key(|Register { name, bits, .. }| {
            let family = name.trim_end_matches(|digit: char| digit.is_ascii_digit());
            (family.starts_with('U'), *bits == 1, family, name.len(), *name)
        });
        set
    }

    /// Runs `work` in a frame, and returns its doubts too.
    fn with_evaluator<T>(&mut self, frame: Point, work: impl FnOnce(&mut Evaluator) -> T) -> (T, Vec<Doubt>) {
        let launch = self.capture().launch;
        let before = &mut |span| self.session.read(launch, span).map_err(|error| error.to_string());
        let memory =
            Memory { timeline: self.focus.timeline(), step: self.focus.top.step, before, doubts: Vec::new() };
        let mut evaluator = Evaluator { memory, frame, earlier: &self.values };
        (work(&mut evaluator), evaluator.memory.doubts)
    }

    /// A C expression, in the selected frame.
    pub fn evaluate(&mut self, text: &str, format: Format) -> Result<Evaluation> {
        let expression = expression::parse(text)?;
        let (shown, doubts) = self.with_evaluator(self.focus.frame(), |evaluator| {
            evaluator.evaluate(&expression).map(|value| evaluator.show(value, format))
        });
        let (value, text) = shown?;
        self.values.push(value);
        Ok(Evaluation { number: self.values.len(), text, doubts })
    }

    pub fn arguments(&mut self, frame: usize) -> Result<Variables> {
        self.variables(frame, true)
    }

    pub fn locals(&mut self, frame: usize) -> Result<Variables> {
        self.variables(frame, false)
    }

    fn variables(&mut self, number: usize, parameters: bool) -> Result<Variables> {
        let frame = self.point(number)?;
        if self.focus.timeline().place(frame).scopes.is_empty() {
            return Err(Error::NoVariables);
        }
        let (values, doubts) = self.with_evaluator(frame, |evaluator| {
            let timeline = evaluator.memory.timeline;
            let scopes = timeline.place(frame).scopes.iter().rev();
            let variables = scopes.flat_map(|&scope| timeline.block.info.variables(scope));
            let shown = variables.filter(|variable| variable.parameter == parameters).map(|variable| {
                let value = evaluator.variable(variable);
                (variable.name.clone(), evaluator.show(value, Format::Natural).1)
            });
            shown.collect()
        });
        Ok(Variables { values, doubts })
    }
}
