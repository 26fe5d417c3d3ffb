//! The code that appends to a thread's log.
//!
//! A kernel may use every register, so a probe borrows six and keeps their values, and the thread's
//! place in the log, in local memory. Each entry is a header and three words, in one store; a record with
//! more words repeats its header.

use crate::encode::{self as op, Is, Op, PT, RZ};
use crate::kernel::Site;
use crate::register::Register;
use crate::{Log, Plan};

pub const BORROWED: [u8; 6] = [2, 3, 4, 5, 6, 7];
/// The hardware keeps the last two of a thread's registers for itself, and allots them in eights.
pub const MIN_REGISTERS: usize = 16;
/// A pair.
pub const ADDRESS: u8 = 2;
/// Four registers.
pub const ENTRY: u8 = 4;

/// Offsets into the plan's scratch memory. R2 to R7 are saved at four times their number.
const CURSOR: u32 = 0;
pub const SPARE: u32 = 32;

/// The top two bits of a header. The rest is the instruction's index, plus one so that it is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Active lanes, and the clock if the step accesses memory.
    Before = 0,
    /// [`Site::items_after`].
    After = 1,
    /// An address and a cause.
    Offence = 2,
}

impl Tag {
    pub fn header(self, index: usize) -> u32 {
        (self as u32) << 30 | (index as u32 + 1)
    }

    pub fn of_header(header: u32) -> Option<(Tag, usize)> {
        let tag = *[Tag::Before, Tag::After, Tag::Offence].get(header as usize >> 30)?;
        Some((tag, (header as usize & ((1 << 30) - 1)).checked_sub(1)?))
    }
}

/// One word of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    ActiveLanes,
    /// Its low word.
    Clock,
    /// All seven, as bits.
    Predicates,
    Value(Register),
}

impl Site {
    pub fn items_after(&self) -> Vec<Item> {
        let (predicates, others): (Vec<_>, Vec<_>) =
            self.writes.iter().partition(|it| matches!(it, Register::Predicate(_)));
        let opening = match self.is_logged_before() {
            true if !self.effect.accesses.is_empty() => Some(Item::Clock),
            true => None,
            false => Some(Item::ActiveLanes),
        };
        let predicates = (!predicates.is_empty()).then_some(Item::Predicates);
        opening.into_iter().chain(predicates).chain(others.into_iter().copied().map(Item::Value)).collect()
    }
}

/// Makes probe code for one plan.
#[derive(Clone, Copy)]
pub struct Probes<'a> {
    pub sm: u32,
    pub plan: &'a Plan,
}

impl Probes<'_> {
    pub fn borrow(self) -> [Op; 2] {
        [(ADDRESS, 2), (ENTRY, 4)].map(|(first, count)| op::store_local(self.saved(first), first, count))
    }

    pub fn give_back(self) -> [Op; 3] {
        let [pair, four] =
            [(ADDRESS, 2), (ENTRY, 4)].map(|(first, count)| op::load_local(first, count, self.saved(first)));
        [pair, four, op::nop().stall(1)]
    }

    fn saved(self, register: u8) -> u32 {
        self.plan.scratch + 4 * u32::from(register)
    }

    /// Gets the kernel's value of a general or uniform register, also of a borrowed one.
    pub fn fetch(self, to: u8, from: Register) -> Op {
        match from {
            Register::General(number) if BORROWED.contains(&number) => {
                op::load_local(to, 1, self.saved(number))
            }
            Register::Uniform(number) => op::copy_uniform(to, number),
            other => op::copy(to, other.number()),
        }
    }

    /// Starts each thread's log, and leaves P0 true in the logged block. Threads that are not logged
    /// start at the limit, where they stay.
    pub fn prologue(self, log: &Log) -> Vec<Op> {
        let (size, [rank, part]) = (self.plan.block_size, [ENTRY, ENTRY + 1]);
        let mut code = Vec::new();
        for (axis, wanted) in [log.block.x, log.block.y, log.block.z].into_iter().enumerate() {
            let so_far = if axis == 0 { PT } else { 0 };
            code.extend([
                op::special(part, op::SR_BLOCK[axis]),
                op::test(0, part, Is::Equal, wanted, so_far),
            ]);
        }
        code.push(op::set(rank, log.threads.start.wrapping_neg()));
        for (register, stride) in op::SR_THREAD.into_iter().zip([1, size.x, size.x.wrapping_mul(size.y)]) {
            code.extend([op::special(part, register), op::multiply_add(rank, part, stride, rank)]);
        }
        code.extend([
            op::test(1, rank, Is::Below, log.threads.len() as u32, 0),
            op::set(ADDRESS, log.limit()),
            op::multiply_add(ADDRESS, rank, Log::ENTRY_LEN, RZ).when(1, true),
            op::store_local(self.plan.scratch + CURSOR, ADDRESS, 1),
        ]);
        code
    }

    /// Appends the four [`ENTRY`] registers to the log. It uses the [`ADDRESS`] pair.
    pub fn append(self, log: &Log) -> [Op; 6] {
        let cursor = self.plan.scratch + CURSOR;
        [
            op::load_local(ADDRESS, 1, cursor),
            // Bounded after it is loaded, since a wild local store of the kernel's can change it.
            op::minimum(self.sm, ADDRESS, ADDRESS, log.limit()),
            op::set(ADDRESS + 1, (log.address >> 32) as u32),
            op::store_global(ADDRESS, 0, ENTRY),
            op::add(ADDRESS, ADDRESS, log.row_len()),
            op::store_local(cursor, ADDRESS, 1),
        ]
    }

    pub fn before(self, log: &Log, index: usize, site: &Site) -> Vec<Op> {
        let mut code = self.borrow().to_vec();
        code.extend([op::set(ENTRY, Tag::Before.header(index)), op::active_lanes(ENTRY + 1)]);
        code.extend((!site.effect.accesses.is_empty()).then(|| op::clock(ENTRY + 2)));
        code.extend(self.append(log));
        code.extend(self.give_back());
        code
    }

    pub fn after(self, log: &Log, index: usize, site: &Site) -> Vec<Op> {
        let mut code = self.borrow().to_vec();
        for items in site.items_after().chunks(3) {
            for (to, &item) in (ENTRY + 1..).zip(items) {
                match item {
                    Item::ActiveLanes => code.push(op::active_lanes(to)),
                    Item::Clock => code.extend([op::clock(ADDRESS), op::copy(to, ADDRESS)]),
                    Item::Predicates => code.push(op::save_predicates(to)),
                    Item::Value(Register::UniformPredicate(number)) => code.extend([
                        op::save_predicates(ADDRESS),
                        op::copy_uniform_predicate(number),
                        op::save_predicates(to),
                        op::restore_predicates(ADDRESS),
                    ]),
                    Item::Value(register) => code.push(self.fetch(to, register)),
                }
            }
            code.push(op::set(ENTRY, Tag::After.header(index)));
            code.extend(self.append(log));
        }
        code.extend(self.give_back());
        code
    }
}
