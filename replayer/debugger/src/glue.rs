//! Code that belongs to no statement.
//!
//! The compilers add instructions where branches meet: a wait for the warp, and for a branch with no code
//! of its own, such as a missing `else`, a block of copies. These get the line of whatever lies above them,
//! which is just the code that was jumped over. Line stepping and breakpoints must not take them for it.

use rewarp_trace::history::Instruction;

use crate::block::Block;

const MAX_COPIES: usize = 256;

fn opcode(instruction: &Instruction) -> &str {
    instruction.text.split([' ', '.']).next().unwrap_or_default()
}

/// One with a guard begins with that instead.
fn is_jump(instruction: &Instruction) -> bool {
    matches!(opcode(instruction), "BRA" | "bra")
}

fn is_copy(instruction: &Instruction) -> bool {
    match opcode(instruction) {
        "MOV" | "mov" => {
            instruction.text.rsplit(' ').next().is_some_and(|source| source.starts_with(['R', '%']))
        }
        opcode => matches!(opcode, "PLOP3" | "BSYNC"),
    }
}

pub(crate) fn is_glue(block: &Block, index: u32) -> bool {
    let instruction = |index| block.instruction(index);
    let past_copies = |indices: &mut dyn Iterator<Item = u32>| {
        indices.take(MAX_COPIES).find(|&index| !is_copy(instruction(index)))
    };
    let has_same_line = |other| {
        instruction(other).function == instruction(index).function
            && block.places(other).last().map(|place| place.line)
                == block.places(index).last().map(|place| place.line)
    };
    let above = past_copies(&mut (0..index).rev());
    let below = past_copies(&mut (index..block.code().instructions.len() as u32));
    opcode(instruction(index)) == "BSYNC"
        || above.is_some_and(|above| is_jump(instruction(above)) && has_same_line(above))
            && below.is_some_and(|below| is_jump(instruction(below)) || !has_same_line(below))
}
