//! A function's signature.

use super::cursor::Extent;
use super::declaration::Variable;

#[derive(Clone, Debug)]
pub struct Function {
    /// The symbol, mangled.
    pub name: String,
    /// An `.entry`.
    pub kernel: bool,
    pub parameters: Vec<Parameter>,
    pub results: Vec<Parameter>,
    /// Such as `("maxntid", [128, 1, 1])`.
    pub directives: Vec<(String, Vec<u32>)>,
    pub(super) body: Option<Extent>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Parameter {
    /// For a kernel, into the parameter bytes of a launch.
    pub offset: u64,
    pub variable: Variable,
}

impl Function {
    /// Whether the module has its code.
    pub fn is_defined(&self) -> bool {
        self.body.is_some()
    }

    /// The size of a launch's parameter bytes.
    pub fn parameter_bytes(&self) -> u64 {
        self.parameters.last().map_or(0, |last| last.offset + last.variable.size)
    }

    pub fn directive(&self, name: &str) -> Option<&[u32]> {
        self.directives.iter().find(|(known, _)| known == name).map(|(_, values)| values.as_slice())
    }
}
