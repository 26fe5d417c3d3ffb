//! Gives registers their rows.
//!
//! Compilers use a new register for each value, and a row is 128 bytes a warp. So that frames stay in the
//! cache, a register that lives within one stretch of code, which no branch enters, gives its rows back.

use rewarp_image::ptx::{Body, Operand};

#[derive(Clone, Copy, Default)]
struct Life {
    /// The ordinals of its first and last mention.
    span: Option<(usize, usize)>,
    /// Its value may be needed outside that span.
    lasting: bool,
}

/// The indices of the registers in an operand.
fn registers_in(operand: &Operand) -> impl Iterator<Item = usize> {
    let index =
        |leaf: &Operand| if let Operand::Register(index) = leaf { Some(*index as usize) } else { None };
    operand.leaves().into_iter().filter_map(index)
}

fn lives(body: &Body) -> Vec<Life> {
    let mut entered = vec![false; body.instructions.len() + 1];
    for operand in body.instructions.iter().flat_map(|instruction| &instruction.operands) {
        match operand {
            Operand::Label(ordinal) => entered[*ordinal as usize] = true,
            Operand::Labels(ordinals) => {
                ordinals.iter().for_each(|&ordinal| entered[ordinal as usize] = true)
            }
            _ => {}
        }
    }
    let (mut lives, mut stretch) = (vec![Life::default(); body.registers.len()], 0);
    for (at, instruction) in body.instructions.iter().enumerate() {
        stretch = if entered[at] { at } else { stretch };
        let only_reads =
            matches!(instruction.opcode, "bar" | "barrier" | "brx" | "call" | "nanosleep" | "stackrestore");
        // Sources come first, so that a register that the instruction also reads is not taken for a new one.
        let guard = instruction.guard.iter().map(|guard| (1, guard));
        for (position, operand) in guard.chain(instruction.operands.iter().enumerate().rev()) {
            let whole = matches!(operand, Operand::Register(_) | Operand::Vector(_) | Operand::Pair(_));
            let sets = position == 0 && whole && !only_reads && instruction.guard.is_none();
            for register in registers_in(operand) {
                let life = &mut lives[register];
                life.lasting |= life.span.map_or(!sets, |(first, _)| first < stretch);
                life.span = Some((life.span.map_or(at, |(first, _)| first), at));
            }
        }
    }
    for register in body.parameters.iter().chain(&body.results).flat_map(registers_in) {
        lives[register].lasting = true;
    }
    lives
}

/// The first row and the width of each register, and the first row that none of them has.
pub fn assign(body: &Body, mut next: u32) -> (Vec<(u32, u16)>, u32) {
    let mut registers: Vec<_> = body.registers.iter().map(|register| (0, register.element.bits)).collect();
    // A register's rows are taken at an even time, and are free again at an odd one.
    let mut events = Vec::new();
    for (register, life) in lives(body).into_iter().enumerate() {
        match life.span.filter(|_| !life.lasting) {
            Some((first, last)) => events.extend([(2 * first, register), (2 * last + 1, register)]),
            None => events.push((0, register)),
        }
    }
    events.sort_unstable();
    // By the number of rows.
    let mut free: [Vec<u32>; 5] = Default::default();
    for (time, register) in events {
        let (row, bits) = &mut registers[register];
        let rows = u32::from(bits.div_ceil(32));
        if time % 2 == 1 {
            free[rows as usize].push(*row);
        } else {
            *row = free[rows as usize].pop().unwrap_or(next);
            next = next.max(*row + rows);
        }
    }
    (registers, next)
}
