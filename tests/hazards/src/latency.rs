//! How many cycles must pass between two instructions that use one register, where the first has a fixed latency.
//!
//! The figures are for Turing (sm_75), and for Ampere and Ada (sm_80 to sm_89). None are published for Hopper; Ampere's
//! serve, but for those that ptxas's own code for sm_90 undercuts.

use rewarp_isa::sass::Register;

use crate::units::{Queue, Unit};

/// How an instruction reads a register, where that changes the latency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Operand,
    Guard,
    /// What `IMAD.WIDE` or a matrix product adds to.
    Addend,
    AddendHigh,
}

/// From a write of `register` to a read of it.
pub fn read_after_write(sm: u32, register: Register, writer: Unit, reader: Unit, role: Role) -> u8 {
    match register {
        Register::General(number) => general(sm, number % 2 == 1, writer, reader, role),
        Register::Predicate(_) => predicate(sm, writer, reader, role),
        Register::Uniform(_) => match (writer, reader) {
            (Unit::UniformMove, _) => 2,
            (_, Unit::Uniform) => 4,
            // The table has 7, but cuBLAS's integer GEMMs leave 6.
            (_, Unit::UniformMove) => 6,
            (_, Unit::Queued(_) | Unit::Double | Unit::Control) => 9,
            _ => 6,
        },
        Register::UniformPredicate(_) => match (writer, reader, role) {
            (Unit::UniformMove, Unit::Control, _) => 2,
            (Unit::UniformMove, _, Role::Guard) => 5,
            (Unit::UniformMove, ..) => 1,
            (_, Unit::Control, _) => 9,
            (_, _, Role::Guard) => 11,
            (_, Unit::Uniform, _) => 4,
            _ => 6,
        },
    }
}

fn general(sm: u32, is_high: bool, writer: Unit, reader: Unit, role: Role) -> u8 {
    let column = match (reader, role) {
        (Unit::Fma, _) | (Unit::Wide, Role::Addend) => 1,
        (Unit::Wide, Role::AddendHigh) => 3,
        (Unit::Wide, _) => 2,
        (Unit::Half, _) => 4,
        (Unit::Double | Unit::TensorHalf, _) => 5,
        // A chain of products hands its sum on inside the unit.
        (Unit::Product(_), Role::Addend) if matches!(writer, Unit::Product(_)) => return 4,
        (Unit::Product(_), _) => 6,
        (Unit::Queued(Queue::Shared | Queue::Memory), _) => 8,
        (Unit::Queued(_) | Unit::Control | Unit::Uniform, _) => 7,
        _ => 0,
    };
    // The reader: ALU; FMA; a wide product's factor, and the high word of its addend; half; double; matrix product;
    // a queue; a memory queue.
    let row = match (sm < 80, writer) {
        (true, Unit::Fma) => [5, 4, 4, 2, 6, 6, 6, 6, 6],
        (true, Unit::Wide) if is_high => [5, 4, 6, 2, 6, 6, 6, 6, 6],
        (true, Unit::Wide) => [3, 2, 4, 2, 6, 6, 6, 6, 6],
        (true, Unit::Special) => [6, 6, 6, 4, 6, 6, 6, 6, 6],
        (true, Unit::Half) => [8, 8, 8, 6, 6, 8, 8, 8, 8],
        (true, Unit::Double) => [9, 9, 9, 7, 9, 8, 9, 9, 9],
        (true, Unit::Product(n)) => [n, n, n, n - 2, n, n, n, n, n],
        (true, _) => [4, 5, 5, 3, 6, 6, 6, 6, 6],
        (_, Unit::Fma) => [5, 4, 4, 2, 5, 6, 7, 4, 5],
        (_, Unit::Wide) if is_high => [5, 4, 6, 2, 5, 6, 7, 4, 5],
        (_, Unit::Wide) => [3, 2, 4, 2, 3, 6, 7, 4, 5],
        (_, Unit::Special) => [6, 6, 6, 4, 6, 6, 7, 4, 5],
        (_, Unit::Half) => [5, 5, 5, 3, 4, 6, 7, 4, 5],
        (_, Unit::Double | Unit::TensorHalf) => [10, 10, 10, 8, 10, 6, 11, 6, 7],
        (_, Unit::Product(n)) => [n, n, n, n - 2, n, n, n, n - 2, n - 1],
        _ => [4, 5, 5, 3, 5, 6, 7, 4, 5],
    };
    row[column]
}

fn predicate(sm: u32, writer: Unit, reader: Unit, role: Role) -> u8 {
    let column = match reader {
        _ if role == Role::Guard => 2,
        Unit::Double if writer == Unit::Double => return 6,
        Unit::Wide if writer == Unit::Wide && sm < 80 => return 2,
        Unit::Alu | Unit::Half => 0,
        Unit::Fma | Unit::Wide => 1,
        _ => 2,
    };
    // The reader: ALU; FMA; a guard, or any other unit.
    let row = match (sm < 80, writer) {
        (true, Unit::Fma | Unit::Wide) => [5, 4, 12],
        (true, Unit::Half) => [8, 8, 14],
        (true, Unit::Double) => [9, 9, 15],
        (true, _) => [4, 5, 12],
        (_, Unit::Fma | Unit::Wide) => [5, 4, 13],
        (_, Unit::Half) => [5, 5, 13],
        (_, Unit::Double | Unit::TensorHalf) => [6, 6, 14],
        _ => [4, 5, 13],
    };
    row[column]
}

/// From a write to a second one, which could otherwise land first.
pub fn write_after_write(sm: u32, register: Register, first: Unit, second: Unit) -> u8 {
    match (register, first, second) {
        (_, _, Unit::Product(_)) => 1,
        (_, Unit::Product(n), _) => n - 6,
        (Register::General(_), Unit::Double | Unit::TensorHalf, Unit::Alu | Unit::Fma | Unit::Half)
            if sm < 90 =>
        {
            3
        }
        (Register::Uniform(_) | Register::UniformPredicate(_), Unit::Uniform, Unit::UniformMove) => 7,
        _ => 1,
    }
}

/// No figure is above this.
pub const LONGEST: u8 = 26;
