//! The code of a function, with its names resolved by scope.

use std::collections::HashMap;

use super::Result;
use super::cursor::Cursor;
use super::declaration::{Space, Variable};
use super::expression::MAX_NESTING;
use super::function::{Function, Parameter};
use super::operand::{self, Operand, Resolver};
use super::types::Type;

#[derive(Clone, Debug, Default)]
pub struct Body<'a> {
    /// An instruction's index here is its *ordinal*.
    pub instructions: Vec<Instruction<'a>>,
    /// Those that are used. Registers of different scopes may share a name.
    pub registers: Vec<Register>,
    /// The function's `.param` parameters and results, then the variables of all its scopes.
    pub variables: Vec<Variable>,
    /// The [`Operand::Variable`] or [`Operand::Register`] of each parameter.
    pub parameters: Vec<Operand<'a>>,
    pub results: Vec<Operand<'a>>,
    pub labels: Vec<Label<'a>>,
    /// Every `.loc` in order, also those that no instruction follows: `inlined_at` refers to them.
    pub locations: Vec<Location<'a>>,
}

#[derive(Clone, Debug)]
pub struct Instruction<'a> {
    /// From the guard to just before the semicolon, as written: it may have line breaks.
    pub text: &'a str,
    /// In the PTX text, from 1.
    pub line: u32,
    /// The `.loc` in force, as an index into [`Body::locations`].
    pub location: Option<u32>,
    /// A register, or [`Operand::Not`] of one.
    pub guard: Option<Operand<'a>>,
    pub opcode: &'a str,
    /// Without their dots.
    pub modifiers: Vec<&'a str>,
    pub operands: Vec<Operand<'a>>,
}

impl<'a> Instruction<'a> {
    /// The names from outside its function that it uses.
    pub fn symbols(&self) -> impl Iterator<Item = &'a str> {
        self.operands.iter().flat_map(Operand::leaves).filter_map(Operand::symbol)
    }

    /// The text with single spaces, for a listing.
    pub fn listing(&self) -> String {
        let lines = self.text.split(['\n', '\0']).map(|line| line.split("//").next().unwrap_or_default());
        lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Register {
    /// Such as `%rd3`; an element of a vector register is `%v.x`.
    pub name: String,
    pub element: Type,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label<'a> {
    pub name: &'a str,
    /// Of the next instruction; the number of instructions for a label at the end.
    pub ordinal: u32,
}

/// A `.loc` directive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Location<'a> {
    /// Of the next instruction.
    pub ordinal: u32,
    pub place: SourcePosition,
    /// The inlined function's name, as a label in `.debug_str` (or that section) plus an offset.
    pub function_name: Option<(&'a str, i64)>,
    /// The place of the call. The latest earlier location with that place says what *it* was inlined in.
    pub inlined_at: Option<SourcePosition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SourcePosition {
    /// A key of [`super::Module::files`].
    pub file: u32,
    pub line: u32,
    pub column: u32,
}

#[derive(Default)]
struct Scope<'a> {
    parent: Option<usize>,
    depth: u32,
    names: HashMap<&'a str, Operand<'a>>,
    /// `%r<5>` by its prefix. Its members become registers when they are first used.
    families: HashMap<&'a str, Family>,
    /// `.branchtargets` lists, whose labels may come later.
    target_lists: HashMap<&'a str, Vec<&'a str>>,
}

#[derive(Clone, Copy)]
struct Family {
    count: u32,
    element: Type,
    vector: u64,
}

struct Names<'a> {
    body: Body<'a>,
    scopes: Vec<Scope<'a>>,
    current: usize,
}

impl<'a> Resolver<'a> for Names<'a> {
    fn resolve(&mut self, name: &'a str) -> Operand<'a> {
        if name == "_" {
            return Operand::Sink;
        }
        let mut next = Some(self.current);
        while let Some(index) = next {
            let scope = &self.scopes[index];
            match scope.names.get(name) {
                // An inner scope may yet define the label again.
                Some(Operand::Label(_)) => break,
                Some(known) => return known.clone(),
                None => next = scope.parent,
            }
            // A prefix may itself end in a digit.
            let digits = name.trim_end_matches(|c: char| c.is_ascii_digit()).len();
            let family = (digits.max(name.len().saturating_sub(10))..name.len()).find_map(|split| {
                let family = scope.families.get(&name[..split])?;
                (name[split..].parse::<u32>().ok()? < family.count).then_some(*family)
            });
            if let Some(family) = family {
                return self.add_register(index, name, family.element, family.vector);
            }
        }
        Operand::Symbol(name)
    }

    fn element_size(&self, array: &Operand) -> Option<u64> {
        let Operand::Variable(index) = array else { return None };
        Some(self.body.variables[*index as usize].element.bytes())
    }
}

impl<'a> Names<'a> {
    fn add_register(&mut self, scope: usize, name: &'a str, element: Type, vector: u64) -> Operand<'a> {
        let mut add = |name| {
            self.body.registers.push(Register { name, element });
            Operand::Register(self.body.registers.len() as u32 - 1)
        };
        let operand = match vector {
            1 => add(name.to_owned()),
            _ => {
                let parts = "xyzw4567".chars().take(vector as usize);
                Operand::Vector(parts.map(|part| add(format!("{name}.{part}"))).collect())
            }
        };
        self.scopes[scope].names.insert(name, operand.clone());
        operand
    }

    fn add_variable(&mut self, name: &'a str, variable: Variable) -> Operand<'a> {
        if variable.space == Space::Register {
            let vector = (variable.size / variable.element.bytes()).max(1);
            return self.add_register(self.current, name, variable.element, vector);
        }
        let operand = Operand::Variable(self.body.variables.len() as u32);
        self.body.variables.push(variable);
        self.scopes[self.current].names.insert(name, operand.clone());
        operand
    }

    fn add_parameters(&mut self, parameters: &'a [Parameter]) -> Vec<Operand<'a>> {
        let variables = parameters.iter().map(|parameter| &parameter.variable);
        variables.map(|variable| self.add_variable(&variable.name, variable.clone())).collect()
    }

    fn directive(&mut self, directive: &str, cursor: &mut Cursor<'a>) -> Result<()> {
        match (directive, Space::from_name(directive)) {
            ("loc", _) => self.body.locations.push(location(cursor, self.body.instructions.len() as u32)?),
            ("file", _) => drop(file(cursor)?),
            ("extern", _) => {}
            (_, Some(space)) => {
                let specifiers = cursor.specifiers(space)?;
                cursor.list(";", |cursor| {
                    let mut ahead = cursor.clone();
                    let name = ahead.expect_name()?;
                    if space == Space::Register && ahead.eat("<") {
                        let (element, vector) = (specifiers.element, specifiers.vector);
                        let family = Family { count: ahead.count()?, element, vector };
                        self.scopes[self.current].families.insert(name, family);
                        *cursor = ahead;
                        return cursor.expect(">");
                    }
                    self.add_variable(name, cursor.declarator(&specifiers)?);
                    Ok(())
                })?;
            }
            _ => drop(cursor.statement()?),
        }
        Ok(())
    }

    fn label(&mut self, name: &'a str, cursor: &mut Cursor<'a>) -> Result<()> {
        let scope = &mut self.scopes[self.current];
        match cursor.peek_dotted() {
            Some("callprototype" | "calltargets") => drop(cursor.statement()?),
            Some("branchtargets") => {
                cursor.dotted();
                scope.target_lists.insert(name, cursor.list(";", Cursor::expect_name)?);
            }
            _ => {
                let ordinal = self.body.instructions.len() as u32;
                scope.names.insert(name, Operand::Label(ordinal));
                self.body.labels.push(Label { name, ordinal });
            }
        }
        Ok(())
    }

    fn instruction(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let (line, text) = (cursor.line(), cursor.clone().statement()?);
        let mut guard = None;
        if cursor.eat("@") {
            let inverted = cursor.eat("!");
            let predicate = self.resolve(cursor.expect_name()?);
            guard = Some(if inverted { Operand::Not(Box::new(predicate)) } else { predicate });
        }
        let opcode = cursor.name().ok_or_else(|| cursor.expected("an instruction"))?;
        let modifiers = std::iter::from_fn(|| cursor.dotted()).collect();
        let operands = operand::parse(cursor.statement()?, opcode == "call", self);
        let location = (self.body.locations.len() as u32).checked_sub(1);
        self.body.instructions.push(Instruction { text, line, location, guard, opcode, modifiers, operands });
        Ok(())
    }
}

fn outwards<'s, 'a>(scopes: &'s [Scope<'a>], from: usize) -> impl Iterator<Item = &'s Scope<'a>> {
    std::iter::successors(Some(&scopes[from]), |scope| Some(&scopes[scope.parent?]))
}

fn find_label(scopes: &[Scope], from: usize, name: &str) -> Option<u32> {
    outwards(scopes, from).find_map(|scope| match scope.names.get(name) {
        Some(Operand::Label(ordinal)) => Some(*ordinal),
        _ => None,
    })
}

pub(super) fn parse<'a>(mut cursor: Cursor<'a>, function: &'a Function) -> Result<Body<'a>> {
    let mut names = Names { body: Body::default(), scopes: vec![Scope::default()], current: 0 };
    names.body.parameters = names.add_parameters(&function.parameters);
    names.body.results = names.add_parameters(&function.results);
    let mut instruction_scopes = Vec::new();
    while cursor.peek().is_some() {
        let mut ahead = cursor.clone();
        if cursor.eat("{") {
            let depth = names.scopes[names.current].depth + 1;
            if depth > MAX_NESTING {
                return Err(cursor.error("scopes are nested too deeply"));
            }
            names.scopes.push(Scope { parent: Some(names.current), depth, ..Scope::default() });
            names.current = names.scopes.len() - 1;
        } else if cursor.eat("}") {
            names.current = names.scopes[names.current].parent.unwrap_or(0);
        } else if let Some(directive) = cursor.dotted() {
            names.directive(directive, &mut cursor)?;
        } else if let Some(label) = ahead.name().filter(|_| ahead.eat(":")) {
            cursor = ahead;
            names.label(label, &mut cursor)?;
        } else if !cursor.eat(";") {
            names.instruction(&mut cursor)?;
            instruction_scopes.push(names.current);
        }
    }
    let Names { mut body, scopes, .. } = names;
    for (instruction, scope) in body.instructions.iter_mut().zip(instruction_scopes) {
        for operand in &mut instruction.operands {
            let Some(name) = operand.symbol() else { continue };
            let targets = || {
                let list = outwards(&scopes, scope).find_map(|scope| scope.target_lists.get(name))?;
                list.iter().map(|label| find_label(&scopes, scope, label)).collect::<Option<_>>()
            };
            let label = find_label(&scopes, scope, name).map(Operand::Label);
            *operand = label.or_else(|| targets().map(Operand::Labels)).unwrap_or(Operand::Symbol(name));
        }
    }
    Ok(body)
}

/// What follows `.loc`.
pub(super) fn location<'a>(cursor: &mut Cursor<'a>, ordinal: u32) -> Result<Location<'a>> {
    let place = |cursor: &mut Cursor| -> Result<SourcePosition> {
        Ok(SourcePosition { file: cursor.count()?, line: cursor.count()?, column: cursor.count()? })
    };
    let mut location = Location { ordinal, place: place(cursor)?, function_name: None, inlined_at: None };
    while cursor.eat(",") {
        match cursor.expect_name()? {
            "inlined_at" => location.inlined_at = Some(place(cursor)?),
            "function_name" => {
                let start = cursor.rest();
                let label = match cursor.dotted() {
                    Some(section) => &start[..section.len() + 1],
                    None => cursor.expect_name()?,
                };
                location.function_name = Some((label, cursor.offset()?));
            }
            other => return Err(cursor.error(format!(".loc has no attribute {other}"))),
        }
    }
    Ok(location)
}

/// `.file 1 "path"`, perhaps with a folder before the path, or a time and a size after it.
pub(super) fn file(cursor: &mut Cursor) -> Result<(u32, String)> {
    let (number, mut path) = (cursor.count()?, cursor.string()?);
    if cursor.peek() == Some(b'"') {
        let name = cursor.string()?;
        path = if name.starts_with('/') { name } else { format!("{path}/{name}") };
    }
    while cursor.eat(",") {
        cursor.literal()?;
    }
    Ok((number, path))
}
