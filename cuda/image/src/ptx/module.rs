//! The top level of a PTX text.

use std::collections::{BTreeMap, HashMap};

use super::Result;
use super::body::{self, Body};
use super::cursor::{Cursor, Extent};
use super::data::Data;
use super::declaration::{Space, Variable};
use super::function::{Function, Parameter};

#[derive(Clone, Debug, Default)]
pub struct Module {
    /// Of the PTX language: major and minor.
    pub version: (u32, u32),
    /// As written, such as `sm_90a`.
    pub target: String,
    /// The target as `major * 10 + minor`.
    pub sm: u32,
    /// Built with `-G`, so ptxas does not optimise it.
    pub debug: bool,
    /// Each once, in order of first mention; a definition replaces a declaration.
    pub functions: Vec<Function>,
    /// Those at the top level, likewise.
    pub variables: Vec<Variable>,
    /// Paths by the numbers that `.loc` uses.
    pub files: BTreeMap<u32, String>,
    text: String,
    function_indices: HashMap<String, usize>,
    sections: Vec<(String, Extent)>,
}

impl Module {
    pub fn parse(text: impl Into<String>) -> Result<Module> {
        let text = text.into();
        let mut module = Module::default();
        module.read(&mut Cursor::new(&text))?;
        module.text = text;
        Ok(module)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The index in [`Module::functions`] of the function with this name or alias.
    pub fn function_index(&self, name: &str) -> Option<usize> {
        self.function_indices.get(name).copied()
    }

    pub fn function(&self, name: &str) -> Option<&Function> {
        self.functions.get(self.function_index(name)?)
    }

    /// Parses the code of one of this module's functions. One that is only declared has no instructions.
    pub fn body<'a>(&'a self, function: &'a Function) -> Result<Body<'a>> {
        let cursor =
            function.body.as_ref().map_or(Cursor::new(""), |extent| Cursor::over(&self.text, extent));
        body::parse(cursor, function)
    }

    /// Assembles a section such as `.debug_info`. One that the module lacks is empty.
    pub fn section(&self, name: &str) -> Result<Data> {
        let mut whole = Data::default();
        for (_, extent) in self.sections.iter().filter(|(known, _)| known == name) {
            Cursor::over(&self.text, extent).section(&mut whole)?;
        }
        Ok(whole)
    }

    fn read(&mut self, cursor: &mut Cursor) -> Result<()> {
        if cursor.peek_dotted() != Some("version") {
            return Err(cursor.expected(".version, with which PTX begins"));
        }
        let mut variable_indices = HashMap::new();
        let mut aliases = Vec::new();
        let mut external = false;
        while cursor.peek().is_some() {
            if cursor.eat(";") {
                continue;
            }
            let directive = cursor.dotted().ok_or_else(|| cursor.expected("a directive"))?;
            match directive {
                "extern" | "visible" | "weak" | "common" => {
                    external |= directive == "extern";
                    continue;
                }
                "version" => self.version = version(cursor)?,
                "target" => self.read_target(cursor)?,
                "address_size" => {
                    if cursor.count::<u32>()? != 64 {
                        return Err(cursor.error("only 64-bit addresses are supported"));
                    }
                }
                "file" => {
                    let (number, path) = body::file(cursor)?;
                    self.files.insert(number, path);
                }
                "loc" => drop(body::location(cursor, 0)?),
                "section" => {
                    let name = cursor.dotted().ok_or_else(|| cursor.expected("a section's name"))?;
                    self.sections.push((format!(".{name}"), cursor.enclosed(b'{', b'}')?));
                }
                "entry" | "func" => {
                    let function = function(cursor, directive == "entry", self.sm)?;
                    let (name, defined) = (function.name.clone(), function.is_defined());
                    declare(&mut self.functions, &mut self.function_indices, name, function, defined);
                }
                "alias" => {
                    let alias = cursor.expect_name()?;
                    cursor.expect(",")?;
                    aliases.push((alias, cursor.expect_name()?));
                }
                _ => match Space::from_name(directive) {
                    Some(space) => {
                        let specifiers = cursor.specifiers(space)?;
                        for variable in cursor.list(";", |cursor| cursor.declarator(&specifiers))? {
                            let (name, variable) = (variable.name.clone(), Variable { external, ..variable });
                            declare(&mut self.variables, &mut variable_indices, name, variable, !external);
                        }
                    }
                    None => drop(cursor.statement()?),
                },
            }
            external = false;
        }
        for (alias, name) in aliases {
            if let Some(index) = self.function_index(name) {
                self.function_indices.insert(alias.to_owned(), index);
            }
        }
        Ok(())
    }

    fn read_target(&mut self, cursor: &mut Cursor) -> Result<()> {
        loop {
            let word = cursor.expect_name()?;
            self.debug |= word == "debug";
            if let Some(number) = word.strip_prefix("sm_").or(word.strip_prefix("compute_")) {
                let sm = number.trim_end_matches(char::is_alphabetic).parse();
                self.sm = sm.map_err(|_| cursor.error(format!("{word} is not a target")))?;
                self.target = word.to_owned();
            }
            if !cursor.eat(",") {
                return Ok(());
            }
        }
    }
}

fn declare<T>(
    items: &mut Vec<T>,
    indices: &mut HashMap<String, usize>,
    name: String,
    item: T,
    defined: bool,
) {
    let index = *indices.entry(name).or_insert(items.len());
    if index == items.len() {
        items.push(item);
    } else if defined {
        items[index] = item;
    }
}

fn version(cursor: &mut Cursor) -> Result<(u32, u32)> {
    let len = cursor.rest().bytes().take_while(|byte| matches!(byte, b'0'..=b'9' | b'.')).count();
    let numbers = cursor.advance(len).split_once('.');
    let version = numbers.and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    version.ok_or_else(|| cursor.expected("a version"))
}

fn function(cursor: &mut Cursor, kernel: bool, sm: u32) -> Result<Function> {
    if cursor.eat(".attribute") {
        cursor.enclosed(b'(', b')')?;
    }
    let results = parameters(cursor, 0)?;
    let name = cursor.expect_name()?.to_owned();
    let parameters = parameters(cursor, if kernel { parameter_base(sm) } else { 0 })?;
    let mut directives = Vec::new();
    while let Some(directive) = cursor.dotted() {
        if directive == "pragma" {
            cursor.statement()?;
            continue;
        }
        let mut values = Vec::new();
        while cursor.peek().is_some_and(|byte| byte.is_ascii_digit()) {
            values.push(cursor.count()?);
            cursor.eat(",");
        }
        directives.push((directive.to_owned(), values));
    }
    let body = if cursor.eat(";") { None } else { Some(cursor.enclosed(b'{', b'}')?) };
    Ok(Function { name, kernel, parameters, results, directives, body })
}

/// Where a kernel's parameters begin in their constant bank. ptxas aligns each within the bank, which
/// shows in the offsets once an alignment exceeds 16 bytes.
fn parameter_base(sm: u32) -> u64 {
    match sm {
        ..90 => 0x160,
        90..100 => 0x210,
        _ => 0x380,
    }
}

fn parameters(cursor: &mut Cursor, base: u64) -> Result<Vec<Parameter>> {
    if !cursor.eat("(") {
        return Ok(Vec::new());
    }
    let mut end = base;
    cursor.list(")", |cursor| {
        let space = cursor.dotted().and_then(Space::from_name).ok_or_else(|| cursor.expected(".param"))?;
        let specifiers = cursor.specifiers(space)?;
        let variable = cursor.declarator(&specifiers)?;
        let start = end.next_multiple_of(variable.align);
        end = start + variable.size;
        if end > u32::MAX.into() {
            return Err(cursor.error("the parameters are too large"));
        }
        Ok(Parameter { offset: start - base, variable })
    })
}
