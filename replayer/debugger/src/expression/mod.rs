//! C expressions, without side effects.

mod arithmetic;
mod evaluate;
mod syntax;

pub(crate) use evaluate::Evaluator;
pub(crate) use syntax::{integer, parse};
