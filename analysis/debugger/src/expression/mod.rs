//! C expressions, without side effects.

mod arithmetic;
mod constants;
mod evaluate;
mod names;
mod show;
mod syntax;
mod types;

pub(crate) use constants::Constant;
pub(crate) use evaluate::Evaluator;
pub(crate) use names::{Bindings, Environment, Values, parameter};
pub(crate) use syntax::{Expression, integer, parse, parse_in};
pub(crate) use types::{definition, parse_type};
