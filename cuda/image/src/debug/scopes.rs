//! The tree of functions, blocks and inlined calls of a `-G` build, and their variables.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::lines::Lines;
use super::{CodeContext, Enumeration, InlinedCall, Line, Location, Record, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScopeId(pub(super) usize);

#[derive(Clone, Debug)]
pub struct Variable {
    /// With its namespaces, if it is outside all functions.
    pub name: String,
    pub ty: Type,
    pub parameter: bool,
    /// Each with the offsets at which it holds. Empty if the compiler kept no trace of the variable.
    pub locations: Vec<(Range<u32>, Location)>,
}

#[derive(Debug, Default)]
pub(super) struct Scopes {
    /// A scope comes after its parent.
    pub all: Vec<Scope>,
    /// By container.
    pub functions: HashMap<String, ScopeId>,
    pub module_variables: Vec<Variable>,
    pub named_types: Vec<(String, Type)>,
    pub records: Vec<Record>,
    pub enumerations: Vec<Arc<Enumeration>>,
    /// The offsets in `.debug_info` of the addresses of kernel parameters.
    pub parameter_fields: Vec<usize>,
}

#[derive(Debug)]
pub(super) struct Scope {
    pub container: String,
    /// The symbol of the function, real or inlined, whose outermost scope this is.
    pub function: Option<String>,
    /// Never empty.
    pub ranges: Vec<Range<u32>>,
    pub inlined: Option<InlinedCall>,
    pub variables: Vec<Variable>,
    pub returns: Type,
    pub parent: Option<ScopeId>,
    pub children: Vec<ScopeId>,
}

impl Scope {
    fn contains(&self, offset: u32) -> bool {
        self.ranges.iter().any(|range| range.contains(&offset))
    }

    fn call_line(&self) -> Option<Line> {
        self.inlined.as_ref()?.at
    }
}

impl Scopes {
    pub fn function(&self, container: &str) -> Option<ScopeId> {
        self.functions.get(container).copied()
    }

    pub fn variables(&self, scope: ScopeId) -> &[Variable] {
        &self.all[scope.0].variables
    }

    pub fn call_lines(&self) -> impl Iterator<Item = Line> {
        self.all.iter().filter_map(Scope::call_line)
    }

    pub fn first_block(&self, container: &str) -> Option<u32> {
        let children = &self.all[self.function(container)?.0].children;
        children.iter().map(|child| self.all[child.0].ranges[0].start).min()
    }

    /// The innermost place is left without its line. Empty if no function here has this offset.
    pub fn places(&self, container: &str, offset: u32) -> Vec<CodeContext> {
        let holds = |id: &ScopeId| self.all[id.0].contains(offset);
        let path = std::iter::successors(self.function(container).filter(holds), |id| {
            // Scopes have one range each, so one whose code is scattered can span its siblings.
            let children = self.all[id.0].children.iter().copied().filter(holds);
            children.min_by_key(|child| self.all[child.0].ranges[0].len())
        });
        let mut places: Vec<CodeContext> = Vec::new();
        for id in path {
            let scope = &self.all[id.0];
            match places.last_mut() {
                Some(place) if scope.inlined.is_none() => {
                    place.scopes.push(id);
                    continue;
                }
                Some(caller) => caller.line = scope.call_line(),
                None => {}
            }
            places.push(CodeContext { inlined: scope.inlined.clone(), line: None, scopes: vec![id] });
        }
        places
    }

    /// nvcc puts a jump with the call's line before each inlined call. Where that call is the first thing
    /// in another inlined function, the jump lies outside that one's range, and would give the outer
    /// caller a line of its callee.
    pub fn adopt_leading_calls(&mut self, lines: &Lines) {
        for index in (0..self.all.len()).rev() {
            let scope = &self.all[index];
            let Some(parent) = scope.parent else { continue };
            let mut start = scope.ranges[0].start;
            if start > self.all[parent.0].ranges[0].start {
                continue;
            }
            if let Some((jump, line)) = lines.row_before(&scope.container, start)
                && scope.call_line() == Some(line)
                && self.all[parent.0].call_line() != Some(line)
            {
                start = jump;
            }
            self.all[parent.0].ranges[0].start = start;
        }
    }
}
