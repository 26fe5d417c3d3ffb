//! The code that appends to a thread's log.
//!
//! A kernel may use every register, so a probe borrows six and keeps their values, and the thread's
//! place in the log, in local memory. Each entry is a header and three words, in one store; a record with
//! more words repeats its header.

use rewarp_isa::sass::Register;
use rewarp_isa::sass::encode::{self as op, Is, LEN, Op, PT, RZ};
use rewarp_trace::Dim3;

use crate::code::code;
use crate::kernel::{BORROWED, Item, Site};
use crate::{Log, Pass, Plan};

/// The hardware keeps the last two of a thread's registers for itself, and allots them in eights.
pub const MIN_REGISTERS: usize = 16;
/// A pair.
pub const ADDRESS: u8 = 2;
/// Four registers.
pub const ENTRY: u8 = 4;

/// Offsets into the plan's scratch memory. R2 to R7 are saved at four times their number.
const CURSOR: u32 = 0;
pub const PREDICATES: u32 = 32;
pub const BLOCK_SLOT: u32 = 36;
pub const THREAD_RANK: u32 = 40;
/// The stretch of the ring in which the thread last looked for room.
const PACED_AT: u32 = 44;
/// Four words that one probe holds for a moment.
pub const HELD: u32 = 48;

/// The top two bits of a header. The rest is the instruction's index, plus one so that it is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tag {
    /// Active lanes, and the clock if the step accesses memory.
    Before = 0,
    /// [`Site::items`].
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

/// Makes probe code for one plan.
#[derive(Clone, Copy)]
pub struct Probes<'a> {
    pub sm: u32,
    pub plan: &'a Plan,
    pub pass: Pass<'a>,
}

impl Probes<'_> {
    /// Runs `body`, and gives the kernel its values of the [`BORROWED`] registers back.
    pub fn borrowing(self, body: Vec<Op>) -> Vec<Op> {
        let runs = [(ADDRESS, 2), (ENTRY, 4)];
        let save = runs.map(|(first, count)| op::store_local(self.saved(first), first, count));
        let restore = runs.map(|(first, count)| op::load_local(first, count, self.saved(first)));
        code![save, body, restore, op::nop().stall(1)]
    }

    /// [`Probes::borrowing`] for a `body` that changes predicates too.
    pub fn borrowing_predicates(self, body: Vec<Op>) -> Vec<Op> {
        let save = [op::save_predicates(ADDRESS), op::store_local(self.at(PREDICATES), ADDRESS, 1)];
        self.borrowing(code![save, body, self.restore_predicates()])
    }

    pub fn restore_predicates(self) -> [Op; 2] {
        [op::load_local(ADDRESS, 1, self.at(PREDICATES)), op::restore_predicates(ADDRESS)]
    }

    pub fn at(self, offset: u32) -> u32 {
        self.plan.scratch + offset
    }

    fn saved(self, register: u8) -> u32 {
        self.at(4 * u32::from(register))
    }

    fn branch_by(self, instructions: i64) -> Op {
        op::branch().with_target(self.sm, 0, instructions * LEN as i64)
    }

    /// Runs `body` again and again, until it leaves `predicate` false.
    pub fn repeat_while(self, predicate: u8, body: Vec<Op>) -> Vec<Op> {
        let back = self.branch_by(-(body.len() as i64)).when(predicate, true);
        code![body, back]
    }

    /// Runs `body` only where `predicate` is true.
    fn skip_unless(self, predicate: u8, body: Vec<Op>) -> Vec<Op> {
        code![self.branch_by(body.len() as i64 + 1).when(predicate, false), body]
    }

    /// Runs `action` in all active lanes if `predicate` is true in any, so it never splits a warp. It
    /// changes P2.
    pub fn if_any(self, predicate: u8, action: Vec<Op>) -> Vec<Op> {
        code![op::any(2, predicate), self.skip_unless(2, action)]
    }

    /// Sets [`ENTRY`] to the rank of the index in these special registers, less `first`.
    pub fn rank(self, index: [u8; 3], size: Dim3, first: u32) -> Vec<Op> {
        let mut code = vec![op::set(ENTRY, first.wrapping_neg())];
        for (register, stride) in index.into_iter().zip([1, size.x, size.x.wrapping_mul(size.y)]) {
            code.extend([
                op::special(ENTRY + 1, register),
                op::multiply_add(ENTRY, ENTRY + 1, stride, ENTRY),
            ]);
        }
        code
    }

    /// Gets the kernel's value of a general or uniform register, also of a borrowed one.
    pub fn fetch(self, to: u8, from: Register) -> Op {
        if let Some(value) = from.constant_value() {
            return op::set(to, value);
        }
        match from {
            Register::General(number) if BORROWED.contains(&number) => {
                op::load_local(to, 1, self.saved(number))
            }
            Register::Uniform(number) => op::copy_uniform(to, number),
            other => op::copy(to, other.number()),
        }
    }

    /// Sets P0 in a grid that the host launched, and clears it in one that a kernel launched, whose `%gridid` is
    /// negative. It changes `work`.
    pub fn test_host_grid(self, work: u8) -> [Op; 2] {
        let high_half = if self.sm < 100 { 0x34 } else { 0x144 };
        [op::constant(work, 0, high_half), op::test(0, work, Is::Below, 1 << 31, PT)]
    }

    /// `prologue` for a kernel that launches itself. The grids that it launches skip it, with P0 false.
    pub fn only_in_host_grid(self, prologue: Vec<Op>) -> Vec<Op> {
        code![self.test_host_grid(ENTRY), self.skip_unless(0, prologue)]
    }

    /// Starts each thread's log, and leaves P0 true in the logged block. Threads that are not logged
    /// start at the limit, where they stay, or else write to a ring that nobody reads.
    pub fn prologue(self, log: &Log) -> Vec<Op> {
        let [rank, part] = [ENTRY, ENTRY + 1];
        let mut code = Vec::new();
        for (axis, wanted) in [log.block.x, log.block.y, log.block.z].into_iter().enumerate() {
            let so_far = if axis == 0 { PT } else { 0 };
            code.extend([
                op::special(part, op::SR_BLOCK[axis]),
                op::test(0, part, Is::Equal, wanted, so_far),
            ]);
        }
        code.extend(self.rank(op::SR_THREAD, self.plan.block_size, log.threads.start));
        code.push(op::test(1, rank, Is::Below, log.threads.len() as u32, 0));
        if let Pass::Stream { unread } = self.pass {
            code.extend(op::set_pair(ADDRESS, unread));
            code.push(op::set(ADDRESS + 1, (log.address >> 32) as u32).when(1, true));
        } else {
            code.push(op::set(ADDRESS, log.limit()));
            code.push(op::multiply_add(ADDRESS, rank, Log::ENTRY_LEN, RZ).when(1, true));
        }
        code.push(op::store_local(self.at(CURSOR), ADDRESS, 2));
        code
    }

    /// Appends the four [`ENTRY`] registers to the log. It uses the [`ADDRESS`] pair.
    pub fn append(self, log: &Log) -> Vec<Op> {
        let cursor = self.at(CURSOR);
        // It is bounded after it is loaded, since a wild local store of the kernel's can change it.
        let load = match self.pass {
            Pass::Stream { .. } => {
                vec![op::load_local(ADDRESS, 2, cursor), op::and(ADDRESS, ADDRESS, log.len - Log::ENTRY_LEN)]
            }
            _ => vec![
                op::load_local(ADDRESS, 1, cursor),
                op::minimum(self.sm, ADDRESS, ADDRESS, log.limit()),
                op::set(ADDRESS + 1, (log.address >> 32) as u32),
            ],
        };
        code![
            load,
            op::store_global(self.sm, ADDRESS, 0, ENTRY, 4),
            op::add(ADDRESS, ADDRESS, log.row_len()),
            op::store_local(cursor, ADDRESS, 1),
        ]
    }

    /// For before a loop's end or a call. Once in each 256th of the ring, the logged thread waits until the
    /// reader has cleared the entry that is half the ring ahead.
    pub fn pace(self, log: &Log) -> Vec<Op> {
        let [stretch, earlier, ahead] = [ENTRY, ENTRY + 1, ENTRY + 2];
        let poll = vec![
            op::set(ahead, 0),
            op::load_host_byte(self.sm, ahead, ADDRESS).when(1, true),
            op::test(0, ahead, Is::Unequal, 0, PT),
            op::any(2, 0),
        ];
        let wait = code![
            op::store_local(self.at(PACED_AT), stretch, 1),
            op::add(ADDRESS, ADDRESS, log.len / 2),
            op::and(ADDRESS, ADDRESS, log.len - Log::ENTRY_LEN),
            self.repeat_while(2, poll),
        ];

        self.borrowing_predicates(code![
            op::load_local(ADDRESS, 2, self.at(CURSOR)),
            op::load_local(earlier, 1, self.at(PACED_AT)),
            op::and(stretch, ADDRESS, log.len - log.len / 256),
            op::test(0, ADDRESS + 1, Is::Equal, (log.address >> 32) as u32, PT),
            op::compare(1, stretch, Is::Unequal, earlier, 0),
            self.if_any(1, wait),
        ])
    }

    pub fn before(self, log: &Log, index: usize, site: &Site) -> Vec<Op> {
        self.borrowing(code![
            op::set(ENTRY, Tag::Before.header(index)),
            op::active_lanes(ENTRY + 1),
            (!site.decoded.accesses.is_empty()).then(|| op::clock(ENTRY + 2)),
            self.append(log),
        ])
    }

    pub fn after(self, log: &Log, index: usize, site: &Site) -> Vec<Op> {
        let mut code = Vec::new();
        for items in site.items.chunks(3) {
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
            code.extend(code![op::set(ENTRY, Tag::After.header(index)), self.append(log)]);
        }
        self.borrowing(code)
    }
}
