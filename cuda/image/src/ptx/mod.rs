//! PTX text.
//!
//! The parser knows PTX's grammar but none of its instructions: each is an opcode, modifiers and
//! operands. [`Module::parse`] reads only the top level and skips what is between braces, so it is cheap
//! on large texts; [`Module::body`] and [`Module::section`] read the rest on demand.
//!
//! ```
//! use rewarp_image::ptx::Module;
//! let module = Module::parse(".version 8.0 .target sm_80 .entry k(.param .u8 a, .param .u64 b) { ret; }")?;
//! let kernel = module.function("k").unwrap();
//! assert_eq!(kernel.parameters[1].offset, 8);
//! assert_eq!(module.body(kernel)?.instructions[0].opcode, "ret");
//! # Ok::<(), rewarp_image::ptx::Error>(())
//! ```

mod body;
mod cursor;
mod data;
mod declaration;
mod expression;
mod function;
mod module;
mod operand;
#[cfg(test)]
mod tests;
mod types;

pub use body::{Body, Instruction, Label, Location, Register, SourcePosition};
pub(crate) use cursor::escape;
pub use data::{Data, Reference};
pub use declaration::{Space, Variable};
pub use function::{Function, Parameter};
pub use module::Module;
pub use operand::Operand;
pub use types::{Kind, Type};

/// The text is not PTX.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("PTX line {line}: {message}")]
pub struct Error {
    /// From 1.
    pub line: u32,
    pub message: String,
}

type Result<T, E = Error> = std::result::Result<T, E>;
