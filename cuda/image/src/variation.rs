//! Whether two runs of a kernel on one input may leave different bytes.
//!
//! Integer atomics whose results go unused commute, so they do not count. Nor do races, which no instruction shows.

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

/// What one instruction contributes.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Stores,
    Sums,
    Varies,
}

fn variation_of(effects: &[Effect]) -> Variation {
    match [Effect::Varies, Effect::Sums, Effect::Stores].map(|effect| effects.contains(&effect)) {
        [false, false, _] => Variation::None,
        [false, true, true] => Variation::SumsAndStores,
        _ => Variation::Any,
    }
}

/// False if no kernel of the cubin varies. One pass tells, with no need to follow calls.
pub(crate) fn may_vary(cubin: &Cubin<'_>) -> bool {
    let code = cubin.sections.iter().filter(|section| section.name.starts_with(".text"));
    code.flat_map(|section| instructions(section.data)).filter_map(effect).any(|it| it != Effect::Stores)
}

impl Code<'_> {
    /// Of a kernel and all that it may call.
    pub fn variation(&self, kernel: &str) -> Result<Variation, Error> {
        let mut effects = Vec::new();
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                let sections = callees(&cubin, kernel).into_iter().filter_map(|it| cubin.symbols[it].section);
                effects
                    .extend(sections.flat_map(|it| instructions(cubin.sections[it].data)).filter_map(effect));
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

/// The encodings are the same from sm_75 to sm_120, except that floats have opcodes of their own from sm_90 on.
fn effect(instruction: u128) -> Option<Effect> {
    const NO_REGISTER: u128 = 255;
    const EXCHANGE: u128 = 8;
    // F32, F16x2 and F64.
    const FLOAT_TYPES: [u128; 3] = [3, 4, 6];
    // The low and high halves of the clock and of the global timer.
    const CLOCKS: std::ops::RangeInclusive<u128> = 0x50..=0x53;
    let is_used = instruction >> 16 & 0xff != NO_REGISTER;
    let is_exchange = instruction >> 87 & 0xf == EXCHANGE;
    let is_float = FLOAT_TYPES.contains(&(instruction >> 73 & 7));
    match instruction & 0x1ff {
        // CS2R and S2R.
        0x005 | 0x119 => CLOCKS.contains(&(instruction >> 72 & 0xff)).then_some(Effect::Varies),
        // Compare-and-swap: generic, shared and global.
        0x18b | 0x18d | 0x1a9 => Some(Effect::Varies),
        // ATOM, ATOMS and ATOMG.
        0x18a | 0x18c | 0x1a8 if is_used || is_exchange => Some(Effect::Varies),
        0x1a2 | 0x1a3 if is_used => Some(Effect::Varies),
        // Those again, and RED.
        0x18a | 0x1a8 | 0x18e if is_float => Some(Effect::Sums),
        // ATOM, ATOMG and RED of floats; UTMAREDG and UBLKRED.
        0x1a2 | 0x1a3 | 0x1a6 | 0x1b6 | 0x1bb => Some(Effect::Sums),
        // ST, STG, UTMASTG and UBLKCP; and the atomics that commute.
        0x185 | 0x186 | 0x1b5 | 0x1ba | 0x18a | 0x1a8 | 0x18e => Some(Effect::Stores),
        _ => None,
    }
}

fn effect_in_ptx(instruction: &ptx::Instruction<'_>, body: &ptx::Body<'_>) -> Option<Effect> {
    let has = |test: fn(&str) -> bool| instruction.modifiers.iter().any(|it| test(it));
    let is_private = has(|it| it.starts_with("shared") || it == "local" || it == "param");
    let is_float = has(|it| it.starts_with('f') || it.starts_with("bf"));
    let is_clock = |operand: &ptx::Operand| matches!(operand, ptx::Operand::Symbol(name) if name.starts_with("%clock") || name.starts_with("%globaltimer"));
    // Compilers write `atom` whether or not they want its result.
    let is_used = || {
        let mut others = body.instructions.iter().filter(|it| !std::ptr::eq(*it, instruction));
        let result = instruction.operands.first();
        result.is_some_and(|result| others.any(|it| it.operands.iter().any(|it| mentions(it, result))))
    };
    match instruction.opcode {
        "atom" if has(|it| it == "cas" || it == "exch") || is_used() => Some(Effect::Varies),
        "atom" | "red" if is_float => Some(if is_private { Effect::Varies } else { Effect::Sums }),
        "cp" if has(|it| it == "reduce") => Some(Effect::Sums),
        "atom" | "red" | "st" if !is_private => Some(Effect::Stores),
        _ => instruction.operands.iter().any(is_clock).then_some(Effect::Varies),
    }
}

fn mentions(operand: &ptx::Operand, register: &ptx::Operand) -> bool {
    use ptx::Operand::{Address, Coordinates, List, Not, Offset, Part, Vector};
    match operand {
        Part(inner, _) | Not(inner) | Offset(inner, _) | Address(inner, _) => mentions(inner, register),
        Vector(all) | List(all) | Coordinates(all) => all.iter().any(|it| mentions(it, register)),
        other => other == register,
    }
}
