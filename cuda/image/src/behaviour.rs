//! What a kernel may do, in its own code and in all that it may call.

use std::collections::BTreeSet;

use rewarp_isa::sass::Op;

use crate::calls::callees;
use crate::cubin::{Cubin, instructions};
use crate::{Code, Error, ptx};

impl Code<'_> {
    /// Whether it could wait for a store from outside itself. That takes a load that is not served from a
    /// cache, or an atomic that gives a value.
    pub fn may_wait(&self, kernel: &str) -> Result<bool, Error> {
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                let mut sections =
                    callees(&cubin, kernel).into_iter().filter_map(|it| cubin.symbols[it].section);
                let observes = |op: Op| op.observes_others(cubin.sm);
                Ok(sections.any(|section| instructions(cubin.sections[section].data).any(observes)))
            }
            Code::Ptx(text) => any_in_ptx(&ptx::Module::parse(text.as_str())?, kernel, |it| {
                rewarp_isa::ptx::observes_others(it.opcode, &it.modifiers)
            }),
        }
    }

    pub fn may_use_heap(&self, kernel: &str) -> Result<bool, Error> {
        let is_allocator = |name: &str| ["malloc", "free", "__nv_aligned_device_malloc"].contains(&name);
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                Ok(callees(&cubin, kernel).into_iter().any(|symbol| is_allocator(cubin.symbols[symbol].name)))
            }
            Code::Ptx(text) => any_in_ptx(&ptx::Module::parse(text.as_str())?, kernel, |instruction| {
                symbols(instruction).any(is_allocator)
            }),
        }
    }
}

fn symbols<'a>(instruction: &ptx::Instruction<'a>) -> impl Iterator<Item = &'a str> {
    instruction
        .operands
        .iter()
        .filter_map(|it| if let ptx::Operand::Symbol(name) = *it { Some(name) } else { None })
}

fn any_in_ptx(
    module: &ptx::Module,
    kernel: &str,
    holds: impl Fn(&ptx::Instruction<'_>) -> bool,
) -> Result<bool, Error> {
    let mut found = false;
    visit_bodies(module, kernel, |body| found = found || body.instructions.iter().any(&holds))?;
    Ok(found)
}

/// Those of a kernel and of the functions that it may call.
pub(crate) fn visit_bodies(
    module: &ptx::Module,
    kernel: &str,
    mut visit: impl FnMut(&ptx::Body<'_>),
) -> Result<(), Error> {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![kernel]);
    while let Some(name) = pending.pop() {
        let Some(function) = module.function(name).filter(|_| seen.insert(name)) else { continue };
        let body = module.body(function)?;
        visit(&body);
        for instruction in &body.instructions {
            let named: Vec<_> = symbols(instruction).filter_map(|name| module.function(name)).collect();
            let is_indirect = instruction.opcode == "call" && named.is_empty();
            let possible = module.functions.iter().filter(|function| is_indirect && !function.kernel);
            pending.extend(named.into_iter().chain(possible).map(|function| &*function.name));
        }
    }
    Ok(())
}
