//! What a kernel may do, in its own code and in all that it may call.

use std::collections::BTreeSet;

use crate::container::number;
use crate::cubin::Cubin;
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
                Ok(sections.any(|section| instructions(cubin.sections[section].data).any(observes)))
            }
            Code::Ptx(text) => any_in_ptx(&ptx::Module::parse(text.as_str())?, kernel, observes_in_ptx),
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

/// The symbols of a kernel and of the functions that it may call.
fn callees(cubin: &Cubin<'_>, kernel: &str) -> BTreeSet<usize> {
    let table = cubin.section_named(".nv.callgraph").map_or(&[][..], |it| cubin.sections[it].data);
    let pairs: Vec<_> = table
        .chunks_exact(8)
        .map(|pair| (number(pair, 0, 4) as usize, number(pair, 4, 4) as usize))
        .collect();
    // It has parts, each headed by a pair that starts with 0: direct calls, functions whose address is taken,
    // and functions that make indirect calls.
    let part = |index| pairs.split(|pair| pair.0 == 0).nth(index).unwrap_or_default().iter();
    let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(cubin.function_named(kernel)));
    while let Some(caller) = pending.pop() {
        if caller < cubin.symbols.len() && found.insert(caller) {
            pending.extend(part(1).filter(|pair| pair.0 == caller).map(|pair| pair.1));
            if part(3).any(|pair| pair.0 == caller) {
                pending.extend(part(2).map(|pair| pair.0));
            }
        }
    }
    found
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
    let (mut seen, mut pending) = (BTreeSet::new(), vec![kernel]);
    while let Some(name) = pending.pop() {
        let Some(function) = module.function(name).filter(|_| seen.insert(name)) else { continue };
        for instruction in module.body(function)?.instructions.iter() {
            if holds(instruction) {
                return Ok(true);
            }
            let named: Vec<_> = symbols(instruction).filter_map(|name| module.function(name)).collect();
            let is_indirect = instruction.opcode == "call" && named.is_empty();
            let possible = module.functions.iter().filter(|function| is_indirect && !function.kernel);
            pending.extend(named.into_iter().chain(possible).map(|function| &*function.name));
        }
    }
    Ok(false)
}

fn instructions(code: &[u8]) -> impl Iterator<Item = u128> {
    code.as_chunks().0.iter().map(|bytes| u128::from_le_bytes(*bytes))
}

/// Without the bits that choose between forms of operand.
fn opcode(instruction: u128) -> u128 {
    instruction & 0x1ff
}

fn observes(instruction: u128) -> bool {
    const WEAK: u128 = 0;
    const CONSTANT: u128 = 4;
    match opcode(instruction) {
        // LD and LDG, by their order and scope.
        0x180 | 0x181 => !matches!(instruction >> 77 & 0xf, WEAK | CONSTANT),
        // ATOM and ATOMG, with their compare-and-swap forms.
        0x18a | 0x18b | 0x1a8 | 0x1a9 => true,
        _ => false,
    }
}

fn observes_in_ptx(instruction: &ptx::Instruction<'_>) -> bool {
    let has = |modifiers: &[&str]| instruction.modifiers.iter().any(|it| modifiers.contains(it));
    let is_private = instruction.modifiers.iter().any(|it| it.starts_with("shared") || *it == "local");
    !is_private
        && match instruction.opcode {
            "ld" => has(&["volatile", "relaxed", "acquire", "cv", "cg"]),
            opcode => opcode == "atom",
        }
}
