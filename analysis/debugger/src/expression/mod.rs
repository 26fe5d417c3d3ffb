//! C expressions, without side effects.

mod arithmetic;
mod containers;
mod evaluate;
mod kokkos;
mod lookup;
mod names;
mod show;
mod syntax;
mod types;

pub(crate) use evaluate::{Bindings, Environment, Evaluator, Values};
pub(crate) use lookup::{ends_with_part, integer};
pub(crate) use names::parameter;
pub(crate) use syntax::{Expression, parse, parse_in};
pub(crate) use types::{definition, parse_type};
