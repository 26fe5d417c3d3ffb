//! Whether a kernel could wait for a store from outside itself.

use crate::cubin::Cubin;
use crate::{Code, Error, ptx};

impl Code<'_> {
    /// Waiting takes a load that is not served from a cache, or an atomic that gives a value. This says
    /// whether the kernel, or any function that it might call, has one.
    pub fn may_wait(&self, kernel: &str) -> Result<bool, Error> {
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                let is_another_kernel =
                    |name| name != kernel && cubin.section_named(&format!(".nv.constant0.{name}")).is_some();
                let code = |name: &str| cubin.section_named(&format!(".text.{name}"));
                let Some(own) = code(kernel) else { return Ok(false) };
                let has_calls = instructions(cubin.sections[own].data).any(is_call);
                Ok(cubin.sections.iter().enumerate().any(|(index, section)| {
                    let is_callee =
                        || section.name.strip_prefix(".text.").is_some_and(|it| !is_another_kernel(it));
                    (index == own || has_calls && is_callee()) && instructions(section.data).any(observes)
                }))
            }
            Code::Ptx(text) => {
                let module = ptx::Module::parse(text.as_str())?;
                let (mut seen, mut pending) = (vec![kernel], vec![kernel]);
                while let Some(name) = pending.pop() {
                    let Some(function) = module.function(name) else { continue };
                    for instruction in module.body(function)?.instructions {
                        if observes_in_ptx(&instruction) {
                            return Ok(true);
                        }
                        for operand in instruction.operands {
                            if let ptx::Operand::Symbol(callee) = operand
                                && !seen.contains(&callee)
                            {
                                seen.push(callee);
                                pending.push(callee);
                            }
                        }
                    }
                }
                Ok(false)
            }
        }
    }
}

fn instructions(code: &[u8]) -> impl Iterator<Item = u128> {
    code.as_chunks().0.iter().map(|bytes| u128::from_le_bytes(*bytes))
}

/// Without the bits that choose between forms of operand.
fn opcode(instruction: u128) -> u128 {
    instruction & 0x1ff
}

fn is_call(instruction: u128) -> bool {
    matches!(opcode(instruction), 0x143 | 0x144)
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
