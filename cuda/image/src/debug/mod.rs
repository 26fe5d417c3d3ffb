//! Source lines and variables, of a cubin or of PTX text.
//!
//! Code is named by a *container*, the function whose section holds it, and an *offset*: bytes for
//! machine code, an instruction's ordinal for PTX. `-G` gives lines, inlined calls and variables;
//! `-lineinfo` gives the first two.

mod embedded;
mod entries;
mod homes;
mod lines;
mod location;
mod names;
mod scopes;
mod sections;
mod signature;
mod text;
mod types;

use std::collections::HashMap;
use std::sync::Arc;

use object::{Object, ObjectSection};

pub use embedded::embedded_ptx;
pub use homes::{Home, Storage};
pub use lines::{Line, SourceFile, is_kokkos};
pub use location::Location;
pub use names::{full_name, short_name};
pub use scopes::{ScopeId, Variable};
pub use signature::parameter_types;
pub use types::{Encoding, Enumeration, Member, Pointer, Record, RecordId, Scalar, Type, Window};

use lines::{Lines, PtxLines};
use scopes::Scopes;
use sections::Sections;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the cubin is damaged: {0}")]
    Elf(#[from] object::Error),
    #[error(transparent)]
    Image(#[from] crate::Error),
    #[error("the debug information is damaged: {0}")]
    Dwarf(#[from] gimli::Error),
    #[error("the debug information is damaged: {0}")]
    Malformed(&'static str),
    #[error(transparent)]
    Ptx(#[from] crate::ptx::Error),
}

/// The default is that of an image with no debug information.
#[derive(Debug, Default)]
pub struct DebugInfo {
    lines: Lines,
    scopes: Scopes,
    /// By container, then by PTX register.
    homes: HashMap<String, HashMap<String, Vec<Home>>>,
}

/// Where an instruction is, in one of the functions that it is part of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CodeContext {
    /// `None` for the function that was really called.
    pub inlined: Option<InlinedCall>,
    /// For all but the innermost place, the line of the next one's call.
    pub line: Option<Line>,
    /// Outermost first. Empty without `-G`.
    pub scopes: Vec<ScopeId>,
}

/// Equal for all instructions of one inlined call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InlinedCall {
    /// The symbol, mangled.
    pub function: Arc<str>,
    at: Option<Line>,
    scope: Option<ScopeId>,
}

/// The files that the code's line tables name. It costs much less than a [`DebugInfo`].
pub fn source_files(code: &crate::Code) -> Result<Vec<SourceFile>, Error> {
    match code {
        crate::Code::Cubin(cubin) => {
            let elf = object::read::elf::ElfFile64::<object::LittleEndian>::parse(cubin)?;
            let section = elf.section_by_name(".debug_line").map(|section| section.data()).transpose()?;
            lines::files(sections::Reader::new(section.unwrap_or_default(), gimli::LittleEndian))
        }
        crate::Code::Ptx(text) if !text.contains(".file") => Ok(Vec::new()),
        crate::Code::Ptx(text) => {
            let paths = crate::ptx::Module::parse(text)?.files.into_values();
            Ok(paths.map(|path| SourceFile { path, size: None }).collect())
        }
    }
}

impl DebugInfo {
    pub fn of_cubin(cubin: &[u8]) -> Result<Self, Error> {
        let sections = Sections::of_cubin(cubin)?;
        let ptx_lines = PtxLines::read(&sections)?;
        let lines = Lines::read(&sections, &ptx_lines)?;
        let scopes = entries::read(&sections, &lines)?;
        Ok(DebugInfo { lines, scopes, homes: homes::read(&sections, &ptx_lines)? })
    }

    pub fn of_ptx(text: &str) -> Result<Self, Error> {
        let (sections, lines) = text::read(&crate::ptx::Module::parse(text)?)?;
        let scopes = entries::read(&sections, &lines)?;
        Ok(DebugInfo { lines, scopes, homes: HashMap::new() })
    }

    /// [`Line::file`] is an index into these.
    pub fn files(&self) -> &[SourceFile] {
        &self.lines.files
    }

    /// Every line that has code or an inlined call, in no order and with repeats.
    pub fn lines(&self) -> impl Iterator<Item = Line> {
        self.lines.all().chain(self.scopes.call_lines())
    }

    /// Each container and offset at which another line may begin, in no order.
    pub fn line_starts(&self) -> impl Iterator<Item = (&str, u32)> {
        self.lines.starts()
    }

    /// The real function first, then each call inlined in the one before. Never empty.
    pub fn places(&self, container: &str, offset: u32) -> Vec<CodeContext> {
        let from_lines = self.lines.places(container, offset);
        let mut places = self.scopes.places(container, offset);
        match places.last_mut() {
            Some(innermost) => innermost.line = from_lines.last().and_then(|place| place.line),
            None => return from_lines,
        }
        places
    }

    /// Whether the compiler gave this code no line, so that it has that of whatever lies above it. Such code
    /// is common where branches meet: there, the line above is one that may have been jumped over.
    pub fn is_line_inherited(&self, container: &str, offset: u32) -> bool {
        let change =
            self.lines.inherited.get(container).and_then(|changes| changes.range(..=offset).next_back());
        change.is_some_and(|(_, &inherited)| inherited)
    }

    /// Where the prologue of the container's own function ends, so that its parameters can be read.
    pub fn body_start(&self, container: &str) -> u32 {
        let second_line = self.lines.rows(container).get(1).filter(|row| row.site.is_some());
        let starts = second_line.map(|row| row.offset).into_iter().chain(self.scopes.first_block(container));
        starts.min().unwrap_or_else(|| self.arguments_set(container))
    }

    /// For a function written on one line, whose line table does not show where its body begins.
    fn arguments_set(&self, container: &str) -> u32 {
        let parameters = self.scopes.function(container).map_or(&[][..], |scope| self.variables(scope));
        let homes = parameters.iter().flat_map(|parameter| &parameter.locations).map(|(_, location)| {
            if let Location::Register(name) = location { self.homes(container, name) } else { &[] }
        });
        let first_writes = homes.flat_map(|homes| {
            let of_word = move |word| homes.iter().filter(move |home| home.word == word);
            (0..2).filter_map(move |word| of_word(word).map(|home| home.offsets.start).min())
        });
        first_writes.max().map_or(0, |last| last.saturating_add(1))
    }

    /// In order of declaration.
    pub fn variables(&self, scope: ScopeId) -> &[Variable] {
        self.scopes.variables(scope)
    }

    /// The `__device__`, `__constant__` and `__shared__` variables that are outside all functions.
    pub fn module_variables(&self) -> &[Variable] {
        &self.scopes.module_variables
    }

    /// Of the function, real or inlined, whose outermost scope this is.
    pub fn return_type(&self, scope: ScopeId) -> &Type {
        &self.scopes.all[scope.0].returns
    }

    /// The [`short_name`] of the function, real or inlined, whose outermost scope this is.
    pub fn function_name(&self, scope: ScopeId) -> Option<String> {
        self.scopes.all[scope.0].function.as_deref().map(short_name)
    }

    /// Every type that has a name, typedefs included, with its namespaces.
    pub fn named_types(&self) -> &[(String, Type)] {
        &self.scopes.named_types
    }

    pub fn enumerations(&self) -> &[Arc<Enumeration>] {
        &self.scopes.enumerations
    }

    pub fn record(&self, id: RecordId) -> &Record {
        self.scopes.records.get(id.0).unwrap_or(&types::UINT3)
    }

    /// Where machine code keeps the PTX register of a [`Location::Register`].
    pub fn homes(&self, container: &str, register: &str) -> &[Home] {
        self.homes.get(container).and_then(|homes| homes.get(register)).map_or(&[], Vec::as_slice)
    }
}
