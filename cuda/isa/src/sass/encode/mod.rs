//! The instructions that probes are made of. They are the same from sm_75 to sm_121, except where a
//! function takes `sm`.
//!
//! The hardware does not track dependencies: each instruction states how long to stall and which
//! scoreboards to wait for. Everything made here waits for the one scoreboard that probes use and stalls
//! until its own result is ready, so any sequence of these is correct.

pub const LEN: usize = 16;
pub const RZ: u8 = 255;
pub const PT: u8 = 7;
const SCOREBOARD: u128 = 5;
const NO_SCOREBOARD: u128 = 7;

pub const SR_LANE: u8 = 0;
/// A mask.
pub const SR_LOWER_LANES: u8 = 0x39;
pub const SR_THREAD: [u8; 3] = [0x21, 0x22, 0x23];
pub const SR_BLOCK: [u8; 3] = [0x25, 0x26, 0x27];
/// The lowest address of the thread's stack.
pub const SR_STACK_FLOOR: u8 = 0x37;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Op(pub u128);

/// A field's first bit and width.
type Field = (u32, u32);
const OPCODE: Field = (0, 12);
const GUARD: Field = (12, 4);
const FIRST_SOURCE: Field = (24, 8);
const IMMEDIATE: Field = (32, 32);
/// With the yield flag.
const STALL: Field = (105, 5);
const WRITE_SCOREBOARD: Field = (110, 3);
const READ_SCOREBOARD: Field = (113, 3);
const WAIT: Field = (116, 6);
const REUSE: Field = (122, 4);

/// Of a warpgroup's product; 7 if it leaves its group open.
const GROUP_SCOREBOARD: Field = (84, 3);
/// How many groups a wait for products leaves under way.
const PENDING_GROUPS: Field = (72, 6);

const BSSY: u128 = 0x945;
const CALL_ABSOLUTE_REGISTER: u128 = 0x343;

impl Op {
    fn get(self, (first, width): Field) -> u128 {
        self.0 >> first & ((1 << width) - 1)
    }

    fn with(self, (first, width): Field, value: u128) -> Op {
        let mask = ((1 << width) - 1) << first;
        Op(self.0 & !mask | value << first & mask)
    }

    pub fn stall(self, cycles: u8) -> Op {
        self.with(STALL, cycles.into())
    }

    /// The longest stall. A field of zero is longer still, and is kept: it waits for all that the warp has under way,
    /// and `-G` code of ptxas 13.5 has that in place of scoreboards.
    pub fn stalling_long(self) -> Op {
        if self.get(STALL) == 0 { self } else { self.stall(15) }
    }

    /// Runs only where the predicate has this value.
    pub fn when(self, predicate: u8, value: bool) -> Op {
        self.with(GUARD, u128::from(predicate) | u128::from(!value) << 3)
    }

    pub fn guard(self) -> (u8, bool) {
        (self.get(GUARD) as u8 & 7, self.get(GUARD) & 8 == 0)
    }

    pub fn with_immediate(self, value: u32) -> Op {
        self.with(IMMEDIATE, value.into())
    }

    /// The operand cache does not survive a probe.
    pub fn without_reuse(self) -> Op {
        self.with(REUSE, 0)
    }

    pub fn signals_write(self) -> bool {
        self.get(WRITE_SCOREBOARD) != NO_SCOREBOARD
    }

    /// Lets a later instruction wait until this one's result has arrived.
    pub fn signalling_write(self) -> Op {
        if self.signals_write() { self } else { self.with(WRITE_SCOREBOARD, SCOREBOARD) }
    }

    /// Lets a later instruction wait until this one has read its operands.
    pub fn signalling_read(self) -> Op {
        if self.get(READ_SCOREBOARD) == NO_SCOREBOARD { self.with(READ_SCOREBOARD, SCOREBOARD) } else { self }
    }

    /// Of a warpgroup's product.
    pub fn closes_group(self) -> bool {
        self.get(GROUP_SCOREBOARD) != NO_SCOREBOARD
    }

    pub fn closing_group(self) -> Op {
        self.with(GROUP_SCOREBOARD, 0)
    }

    /// Of a wait for products.
    pub fn waiting_for_all(self) -> Op {
        self.with(PENDING_GROUPS, 0)
    }

    /// For `CALL.ABS Rn`, that register.
    pub fn absolute_call_register(self) -> Option<u8> {
        (self.get(OPCODE) == CALL_ABSOLUTE_REGISTER).then_some(self.get(FIRST_SOURCE) as u8)
    }

    /// The fields of a relative target, low bits first. It counts words from the next instruction.
    fn target_fields(self, sm: u32) -> [Field; 2] {
        match self.get(OPCODE) {
            BSSY => [(16, 0), (34, 30)],
            _ if sm < 90 => [(16, 0), (34, 48)],
            _ => [(16, 8), (34, 48)],
        }
    }

    /// Where this branch leads if it lies at byte `at`.
    pub fn target(self, sm: u32, at: usize) -> i64 {
        let [low, high] = self.target_fields(sm);
        let unused = 64 - low.1 - high.1;
        let words = ((self.get(low) | self.get(high) << low.1) as i64) << unused >> unused;
        (at + LEN) as i64 + 4 * words
    }

    pub fn with_target(self, sm: u32, at: usize, target: i64) -> Op {
        let [low, high] = self.target_fields(sm);
        let words = i128::from((target - (at + LEN) as i64) / 4).cast_unsigned();
        self.with(low, words).with(high, words >> low.1)
    }
}

fn op(opcode: u64, high: u64) -> Op {
    let bare = Op(u128::from(opcode) | u128::from(high) << 64).when(PT, true).stall(6);
    bare.with(WRITE_SCOREBOARD, NO_SCOREBOARD)
        .with(READ_SCOREBOARD, NO_SCOREBOARD)
        .with(WAIT, 1 << SCOREBOARD)
}

/// The usual form: a destination, a register, and a register or an immediate.
fn alu(opcode: u64, high: u64, to: u8, a: u8, b: u32) -> Op {
    op(opcode | u64::from(to) << 16 | u64::from(a) << 24 | u64::from(b) << 32, high)
}

/// A predicate takes longer to be ready than a register.
fn predicate(op: Op) -> Op {
    op.stall(14)
}

pub fn nop() -> Op {
    op(0x918, 0)
}

/// Waits until all earlier instructions, the kernel's included, have finished.
pub fn settle() -> Op {
    nop().with(WAIT, 0x3f).stall(15)
}

/// Lets a warpgroup's next product see what its threads have written to their registers.
pub fn fence_for_products() -> Op {
    op(0x9c5, 0)
}

/// It cannot wait for a scoreboard too.
pub fn wait_for_products() -> Op {
    op(0x8000_0000_09c5, 0x1_0000).with(WAIT, 0)
}

/// Its target is set with [`Op::with_target`].
pub fn branch() -> Op {
    op(0x947, 0x0380_0000)
}

/// Its target is set by a relocation. It stores no return address.
pub fn call_absolute() -> Op {
    op(0x943, 0x03c0_0000)
}

pub fn set(to: u8, value: u32) -> Op {
    alu(0x802, 0xf00, to, 0, value)
}

pub fn set_pair(to: u8, value: u64) -> [Op; 2] {
    [set(to, value as u32), set(to + 1, (value >> 32) as u32)]
}

pub fn copy(to: u8, from: u8) -> Op {
    alu(0x202, 0xf00, to, 0, from.into())
}

pub fn copy_uniform(to: u8, from: u8) -> Op {
    alu(0xc02, 0x0800_0f00, to, 0, from.into())
}

pub fn special(to: u8, register: u8) -> Op {
    alu(0x919, u64::from(register) << 8, to, 0, 0).signalling_write()
}

/// Into `to`, which is even, and the register after it.
pub fn clock(to: u8) -> Op {
    alu(0x805, 0x1_5000, to, 0, 0).stall(15)
}

/// Like [`clock`], but the time of day.
pub fn nanoseconds(to: u8) -> Op {
    alu(0x805, 0x1_5200, to, 0, 0).stall(15)
}

pub fn constant(to: u8, bank: u8, offset: u16) -> Op {
    alu(0xb82, 0x800, to, RZ, u32::from(offset) << 6 | u32::from(bank) << 22).signalling_write()
}

pub fn add(to: u8, a: u8, value: u32) -> Op {
    alu(0x810, 0x07ff_e0ff, to, a, value)
}

/// Adds the pair at `b` to the pair at `a`, through P0.
pub fn add_wide(a: u8, b: u8) -> [Op; 2] {
    [
        predicate(alu(0x210, 0x07f1_e0ff, a, a, b.into())),
        alu(0x210, 0x007f_e4ff, a + 1, a + 1, u32::from(b) + 1),
    ]
}

/// `a * factor + c`
pub fn multiply_add(to: u8, a: u8, factor: u32, c: u8) -> Op {
    alu(0x824, 0x078e_0200 | u64::from(c), to, a, factor)
}

pub fn and(to: u8, a: u8, mask: u32) -> Op {
    alu(0x812, 0x078e_c0ff, to, a, mask)
}

pub fn and_register(to: u8, a: u8, b: u8) -> Op {
    alu(0x212, 0x078e_c0ff, to, a, b.into())
}

pub fn count_ones(to: u8, from: u8) -> Op {
    alu(0x309, 0, to, 0, from.into()).signalling_write()
}

/// The number of the highest bit that is set.
pub fn highest_one(to: u8, from: u8) -> Op {
    alu(0x300, 0x0e_0000, to, 0, from.into()).signalling_write()
}

/// Gets `from` of the active lane whose number is in `lane`.
pub fn shuffle(to: u8, from: u8, lane: u8) -> Op {
    alu(0x589, 0x0e_0000, to, from, 0x1f00 | u32::from(lane)).signalling_write()
}

/// The low word of the pair at `a`, shifted right by less than 32.
pub fn shift_wide(to: u8, a: u8, bits: u32) -> Op {
    alu(0x819, 0x1200 | u64::from(a + 1), to, a, bits)
}

/// Unsigned.
pub fn minimum(sm: u32, to: u8, a: u8, value: u32) -> Op {
    if sm < 90 { alu(0x817, 0x0380_0000, to, a, value) } else { alu(0x848, 0x03fe_0000, to, a, value) }
}

/// Unsigned.
#[derive(Clone, Copy)]
pub enum Is {
    Below = 1,
    Equal = 2,
    Above = 4,
    Unequal = 5,
    AtLeast = 6,
}

fn comparison(opcode: u64, to: u8, a: u8, test: Is, b: u32, also: u8) -> Op {
    predicate(alu(
        opcode,
        0x0070_0070 | (test as u64) << 12 | u64::from(to) << 17 | u64::from(also) << 23,
        0,
        a,
        b,
    ))
}

/// Sets predicate `to` where the test holds and predicate `also` is true.
pub fn test(to: u8, a: u8, test: Is, value: u32, also: u8) -> Op {
    comparison(0x80c, to, a, test, value, also)
}

pub fn compare(to: u8, a: u8, test: Is, b: u8, also: u8) -> Op {
    comparison(0x20c, to, a, test, b.into(), also)
}

pub fn active_lanes(to: u8) -> Op {
    ballot(to, PT)
}

/// The active lanes in which a predicate is true.
pub fn ballot(to: u8, predicate: u8) -> Op {
    alu(0x806, 0x0e_0100 | u64::from(predicate) << 23, to, 0, 0).stall(14)
}

/// Sets predicate `to` in all active lanes if `from` is true in any.
pub fn any(to: u8, from: u8) -> Op {
    predicate(alu(0x806, 0x100 | u64::from(to) << 17 | u64::from(from) << 23, RZ, 0, 0))
}

/// Predicate n becomes bit n.
pub fn save_predicates(to: u8) -> Op {
    alu(0x803, 0, to, RZ, 0x7f).stall(14)
}

pub fn restore_predicates(from: u8) -> Op {
    predicate(alu(0x804, 0, 0, from, 0x7f))
}

/// Into P0.
pub fn copy_uniform_predicate(from: u8) -> Op {
    predicate(op(0x81c, 0x03f0_f008 | u64::from(from) << 4))
}

/// The size field of an access of 1, 2 or 4 registers.
fn width(registers: u8) -> u64 {
    (4 + u64::from(registers.ilog2())) << 9
}

pub fn store_local(address: u32, from: u8, registers: u8) -> Op {
    alu(0x387, 0x10_0000 | width(registers), 0, RZ, address << 8 | u32::from(from)).signalling_read()
}

pub fn load_local(to: u8, registers: u8, address: u32) -> Op {
    alu(0x983, 0x10_0000 | width(registers), to, RZ, address << 8).signalling_write()
}

/// One word, from the address in `base`.
pub fn load_local_at(to: u8, base: u8) -> Op {
    load_local(to, 1, 0).with(FIRST_SOURCE, base.into())
}

/// To the address in the pair at `base`, plus `offset`.
pub fn store_global(sm: u32, base: u8, offset: u32, from: u8, registers: u8) -> Op {
    let order = if sm < 80 { 0xe000 } else { 0 };
    alu(0x386, 0x10_0100 | order | width(registers), 0, base, offset << 8 | u32::from(from)).signalling_read()
}

/// The modifiers of a global access that is ordered with those of other blocks.
fn coherent(sm: u32) -> u64 {
    if sm < 80 { 0x1f_4100 } else { 0x1e_e100 }
}

/// It sees the stores of other blocks.
pub fn load_global_byte(sm: u32, to: u8, base: u8) -> Op {
    alu(0x381, coherent(sm), to, base, 0).signalling_write()
}

/// It sees the host's stores.
pub fn load_host_byte(sm: u32, to: u8, base: u8) -> Op {
    alu(0x381, if sm < 80 { 0x1f_6100 } else { 0x1f_4100 }, to, base, 0).signalling_write()
}

/// Adds `amount` to a global word, and gives its old value.
pub fn fetch_add(sm: u32, to: u8, base: u8, amount: u8) -> Op {
    alu(0x3a8, coherent(sm), to, base, amount.into()).signalling_write()
}

#[cfg(test)]
mod tests;
