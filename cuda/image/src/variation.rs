//! Whether two runs of a kernel on one input may leave different bytes.
//!
//! Integer atomics whose results go unused commute, so they do not count. Nor do races, which no instruction shows.

use rewarp_isa::Repeatability;
use rewarp_isa::ptx::{is_clock, repeatability};
use rewarp_isa::sass::Op;

use crate::calls::callees;
use crate::cubin::{Cubin, instructions};
use crate::{Code, Error, ptx};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Variation {
    #[default]
    None,
    /// It adds floats atomically, in any order, and makes plain stores too. Those do repeat.
    SumsAndStores,
    /// Anything that it writes may differ: it only adds floats atomically, uses an atomic's result, or reads a clock.
    Any,
}

fn variation_of(effects: &[Repeatability]) -> Variation {
    match [Repeatability::Varies, Repeatability::Sums, Repeatability::Stores]
        .map(|effect| effects.contains(&effect))
    {
        [false, false, _] => Variation::None,
        [false, true, true] => Variation::SumsAndStores,
        _ => Variation::Any,
    }
}

/// False if no kernel of the cubin varies. One pass tells, with no need to follow calls.
pub(crate) fn may_vary(cubin: &Cubin<'_>) -> bool {
    let code = cubin.sections.iter().filter(|section| section.name.starts_with(".text"));
    code.flat_map(|section| instructions(section.data))
        .filter_map(Op::repeatability)
        .any(|it| it != Repeatability::Stores)
}

impl Code<'_> {
    /// Of a kernel and all that it may call.
    pub fn variation(&self, kernel: &str) -> Result<Variation, Error> {
        let mut effects = Vec::new();
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                let sections = callees(&cubin, kernel).into_iter().filter_map(|it| cubin.symbols[it].section);
                effects.extend(
                    sections
                        .flat_map(|it| instructions(cubin.sections[it].data))
                        .filter_map(Op::repeatability),
                );
            }
            Code::Ptx(text) => {
                let module = ptx::Module::parse(text.as_str())?;
                crate::behaviour::visit_bodies(&module, kernel, |body| {
                    effects.extend(body.instructions.iter().filter_map(|it| effect_in_ptx(it, body)));
                })?;
            }
        }
        Ok(variation_of(&effects))
    }
}

fn effect_in_ptx(instruction: &ptx::Instruction<'_>, body: &ptx::Body<'_>) -> Option<Repeatability> {
    let is_clock = |operand: &ptx::Operand| matches!(operand, ptx::Operand::Symbol(name) if is_clock(name));
    let is_used = || {
        let mut others = body.instructions.iter().filter(|it| !std::ptr::eq(*it, instruction));
        let result = instruction.operands.first();
        result.is_some_and(|result| others.any(|it| it.operands.iter().any(|it| mentions(it, result))))
    };
    repeatability(instruction.opcode, &instruction.modifiers, is_used)
        .or_else(|| instruction.operands.iter().any(is_clock).then_some(Repeatability::Varies))
}

fn mentions(operand: &ptx::Operand, register: &ptx::Operand) -> bool {
    use ptx::Operand::{Address, Coordinates, List, Not, Offset, Part, Vector};
    match operand {
        Part(inner, _) | Not(inner) | Offset(inner, _) | Address(inner, _) => mentions(inner, register),
        Vector(all) | List(all) | Coordinates(all) => all.iter().any(|it| mentions(it, register)),
        other => other == register,
    }
}
