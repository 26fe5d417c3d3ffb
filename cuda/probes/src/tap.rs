//! The code that answers a [`Search`], or takes a census of the blocks, and the table that it fills.
//!
//! The table is a counter, a slot for each block, and then the hits.

mod marking;

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

use rewarp_isa::sass::encode::{self as op, Is, Op, PT, RZ};
use rewarp_isa::sass::{Access, Condition, Flow, Register};
use rewarp_trace::{Dim3, Span};

use crate::code::code;
use crate::elf::words_of;
use crate::guard::{TARGET, WINDOW_LEN, WORK};
use crate::kernel::Site;
use crate::record::{ADDRESS, BLOCK_SLOT, ENTRY, HELD, PREDICATES, Probes, THREAD_RANK};
use crate::search::{Catch, Hit, Moment, Search, Tap, Test, Word};
use crate::{Error, Kernel};

pub use marking::{Marks, Unmarked};

const FIRST_SLOT: u32 = 16;
/// A count, and for a census the latest sighting.
const SLOT_LEN: u32 = 8;
const MAX_BLOCKS: u64 = 1 << 25;
/// A hit begins with its instruction plus one, block, thread and access, tap, an address of two words, and
/// the length of a bulk copy.
const HEAD_WORDS: usize = 7;
const THREAD_BITS: u32 = 10;
/// In a census, a thread adds this to its block's count when it starts, and 1 when it exits.
const STARTED: u32 = 1 << 16;

/// The register that stays nonzero while every test holds, and the predicate that it then becomes.
pub const IS_HIT: u8 = ENTRY + 1;
pub const HIT: u8 = 1;

/// Where a search or a census runs, and leaves its results.
#[derive(Clone, Debug)]
pub struct Table<'a> {
    grid: Dim3,
    blocks: Range<u32>,
    address: u64,
    stack_top: u32,
    /// With the taps of each instruction. `None` for a census.
    search: Option<(&'a Search, Vec<Vec<u32>>)>,
    form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Form {
    /// A counter, slots and hits.
    Full,
    /// Only the words of [`Flags`]. It serves any grid.
    Flags,
    /// Those words, and then [`Marks`].
    Marks,
}

/// Which kinds of tap have applied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    /// At any moment but [`Moment::After`].
    pub before: bool,
    pub after: bool,
    /// At an access whose place is not decoded.
    pub undecoded: bool,
}

impl Flags {
    const UNDECODED_WORD: u32 = 2;

    /// Reads the table of [`Table::of_flags`], and clears it.
    pub fn take(table: &[AtomicU32]) -> Flags {
        let [before, after, undecoded] =
            std::array::from_fn(|word| table[word].swap(0, Ordering::Relaxed) != 0);
        Flags { before, after, undecoded }
    }
}

/// A block that has begun, in a launch that has not ended.
#[derive(Clone, Copy, Debug)]
pub struct RunningBlock {
    pub block: Dim3,
    /// Those that have not exited.
    pub threads: u32,
    /// The rank of the thread that was last at a loop's end or a wait, and that instruction.
    pub thread: u32,
    pub instruction: u32,
}

impl<'a> Table<'a> {
    /// `address` is a multiple of 4 GiB, with [`Table::size`] zeroed bytes. With no search, it is a census.
    pub fn new(
        kernel: &Kernel<'_>,
        search: Option<&'a Search>,
        grid: Dim3,
        address: u64,
        stack_top: u32,
    ) -> Result<Self, Error> {
        let end = search.map_or(u64::MAX, |it| it.blocks.end).min(grid.volume());
        let start = search.map_or(0, |it| it.blocks.start).min(end);
        if grid.volume() > u32::MAX.into() || end - start > MAX_BLOCKS {
            return Err(Error::Search("it covers more than 33 million blocks"));
        }
        let search =
            search.map(|it| it.taps_by_instruction(&kernel.code).map(|taps| (it, taps))).transpose()?;
        Ok(Table { grid, blocks: start as u32..end as u32, address, stack_top, search, form: Form::Full })
    }

    /// For any launch of the kernel. `address` has three zeroed words.
    pub fn of_flags(
        kernel: &Kernel<'_>,
        search: &'a Search,
        address: u64,
        stack_top: u32,
    ) -> Result<Self, Error> {
        let table = Table::new(kernel, Some(search), Dim3::new(1, 1, 1), address, stack_top)?;
        Ok(Table { form: Form::Flags, ..table })
    }

    fn first_hit(&self) -> u32 {
        (FIRST_SLOT + self.blocks.len() as u32 * SLOT_LEN).next_multiple_of(16)
    }

    fn hit_len(&self) -> u32 {
        let logs = self.search.iter().flat_map(|(search, _)| &search.taps).map(|tap| tap.log.len());
        (4 * (HEAD_WORDS + logs.max().unwrap_or(0)) as u32).next_multiple_of(16)
    }

    fn limit(&self) -> u32 {
        self.search.as_ref().map_or(0, |(search, _)| search.limit)
    }

    /// Under 512 MiB.
    pub fn size(&self) -> u64 {
        self.used(u32::MAX)
    }

    /// How much of it is in use, when its first word is `counter`.
    pub fn used(&self, counter: u32) -> u64 {
        (self.first_hit() + counter.min(self.limit()) * self.hit_len()).into()
    }

    fn slots(&self, bytes: &[u8]) -> impl Iterator<Item = (Dim3, u32, u32)> {
        let slots = bytes[FIRST_SLOT as usize..].as_chunks().0.iter().map(|slot| u64::from_le_bytes(*slot));
        let used = self.blocks.clone().zip(slots).filter(|&(_, slot)| slot != 0);
        used.map(|(rank, slot)| (self.grid.index_of(rank.into()), slot as u32, (slot >> 32) as u32))
    }

    /// `bytes` is the part in use.
    pub fn catch(&self, kernel: &Kernel<'_>, block_size: Dim3, bytes: &[u8]) -> Result<Catch, Error> {
        let taps = self.search.as_ref().map_or(&[][..], |(search, _)| &search.taps);
        let hit = |words: Vec<u32>| {
            let &[instruction, slot, thread, number, low, high, len] = words.first_chunk::<HEAD_WORDS>()?;
            let (site, tap) = (kernel.sites.get(instruction as usize - 1)?, taps.get(number as usize)?);
            let access = site.decoded.accesses.get((thread >> THREAD_BITS) as usize);
            let address = u64::from(low) | u64::from(high) << 32;
            let span = |it: &Access| {
                it.address.map(|_| Span::new(address, it.count.map_or(it.size, |_| len).into()))
            };
            Some(Hit {
                tap: number,
                instruction: instruction - 1,
                block: self.grid.index_of((self.blocks.clone().nth(slot as usize)?).into()),
                thread: block_size.index_of((thread % (1 << THREAD_BITS)).into()),
                arrival: 0,
                words: words[HEAD_WORDS..][..tap.log.len()].to_vec(),
                access: access
                    .filter(|_| matches!(tap.moment, Moment::Access { .. }))
                    .map(|it| (it.kind, span(it))),
            })
        };
        let records = bytes[self.first_hit() as usize..].chunks_exact(self.hit_len() as usize);
        // A fault may have come before the first word, which is stored last.
        let hits = records.map(words_of).filter(|words| words[0] != 0).map(hit).collect::<Option<_>>();
        let blocks = self.slots(bytes).map(|(block, count, _)| (block, count)).collect();
        Ok(Catch { hits: hits.ok_or(Error::Log)?, blocks })
    }

    /// Of a census: each block that has begun.
    pub fn sightings(&self, bytes: &[u8]) -> Vec<RunningBlock> {
        let sighting = |(block, count, latest): (Dim3, u32, u32)| RunningBlock {
            block,
            threads: (count / STARTED).saturating_sub(count % STARTED),
            thread: latest % (1 << THREAD_BITS),
            instruction: latest >> THREAD_BITS,
        };
        self.slots(bytes).map(sighting).collect()
    }
}

pub fn miss() -> Op {
    op::set(IS_HIT, 0).when(0, true)
}

/// Misses unless the pair at [`TARGET`] is in `first..=last`, which may wrap round.
pub fn require_within(first: u64, last: u64) -> Vec<Op> {
    let width = last.wrapping_sub(first);
    code![
        op::set_pair(WORK, first.wrapping_neg()),
        op::add_wide(WORK, TARGET),
        op::test(0, WORK, Is::Above, width as u32, PT),
        op::test(0, WORK + 1, Is::Equal, (width >> 32) as u32, 0),
        miss(),
        op::test(0, WORK + 1, Is::Above, (width >> 32) as u32, PT),
        miss(),
    ]
}

impl Probes<'_> {
    /// Notes each thread's block and rank, and leaves P0 true in the table's blocks.
    pub fn table_prologue(self, table: &Table<'_>) -> Vec<Op> {
        if table.form != Form::Full {
            return vec![op::set(ENTRY, 0), op::test(0, ENTRY, Is::Below, 1, PT)];
        }
        let mut code = code![
            self.rank(op::SR_THREAD, self.plan.block_size, 0),
            op::store_local(self.at(THREAD_RANK), ENTRY, 1),
            self.rank(op::SR_BLOCK, table.grid, table.blocks.start),
            op::store_local(self.at(BLOCK_SLOT), ENTRY, 1),
            op::test(0, ENTRY, Is::Below, table.blocks.len() as u32, PT),
        ];
        if table.search.is_none() {
            code.extend(self.count(table, STARTED, 0));
        }
        code
    }

    fn slot_address(self, table: &Table<'_>, offset: u32) -> [Op; 4] {
        [
            op::load_local(ADDRESS, 1, self.at(BLOCK_SLOT)),
            op::multiply_add(ADDRESS, ADDRESS, SLOT_LEN, RZ),
            op::add(ADDRESS, ADDRESS, FIRST_SLOT + offset),
            op::set(ADDRESS + 1, (table.address >> 32) as u32),
        ]
    }

    /// Adds to the block's count where `predicate` is true.
    fn count(self, table: &Table<'_>, amount: u32, predicate: u8) -> Vec<Op> {
        code![
            self.slot_address(table, 0),
            op::set(ENTRY, amount),
            op::fetch_add(self.sm, ENTRY, ADDRESS, ENTRY).when(predicate, true),
        ]
    }

    /// Code for before an instruction. `loops` says that it may branch backwards.
    pub fn tap_before(self, table: &Table<'_>, index: usize, site: &Site, loops: bool) -> Vec<Op> {
        let Some((search, taps)) = &table.search else { return self.census(table, index, site, loops) };
        let mut code = Vec::new();
        for &number in &taps[index] {
            let tap = &search.taps[number as usize];
            if tap.moment == Moment::Before {
                code.extend(self.tap(table, tap, [index as u32, number, 0], Vec::new()));
            }
            for (nth, access) in (0..).zip(&site.decoded.accesses).filter(|(_, it)| it.may_be_global()) {
                if let Some(span) = tap.moment.watched(access.kind) {
                    let check = self.require_access(site, access, span);
                    code.extend(match access.address {
                        None if table.form != Form::Full => self.raise(table, Flags::UNDECODED_WORD, check),
                        _ => self.tap(table, tap, [index as u32, number, nth], check),
                    });
                }
            }
        }
        code
    }

    pub fn tap_after(self, table: &Table<'_>, index: usize, site: &Site) -> Vec<Op> {
        let Some((search, taps)) = &table.search else { return Vec::new() };
        let taps = taps[index].iter().map(|&number| (number, &search.taps[number as usize]));
        // An instruction that may have overwritten its own guard is taken to have run.
        let guard = site.decoded.guard.filter(|guard| !site.writes.contains(&guard.register));
        taps.filter(|(_, tap)| tap.moment == Moment::After)
            .flat_map(|(number, tap)| self.tap(table, tap, [index as u32, number, 0], self.require(guard)))
            .collect()
    }

    fn census(self, table: &Table<'_>, index: usize, site: &Site, loops: bool) -> Vec<Op> {
        if site.decoded.flow == Flow::Exit {
            let check = self.require(site.decoded.guard.into_iter().chain(site.decoded.second_guard));
            return self.where_hit(check, self.count(table, 1, HIT));
        }
        if !loops && !matches!(site.decoded.flow, Flow::Wait | Flow::Barrier | Flow::Collective) {
            return Vec::new();
        }
        self.borrowing(code![
            self.slot_address(table, 4),
            op::load_local(ENTRY, 1, self.at(THREAD_RANK)),
            op::add(ENTRY, ENTRY, (index as u32) << THREAD_BITS),
            op::store_global(self.sm, ADDRESS, 0, ENTRY, 1),
        ])
    }

    /// Runs `check`, and then `action` if any lane has not missed. In those, predicate [`HIT`] is true.
    pub(crate) fn where_hit(self, check: Vec<Op>, action: Vec<Op>) -> Vec<Op> {
        self.borrowing_predicates(code![
            op::set(IS_HIT, 1),
            check,
            op::test(HIT, IS_HIT, Is::Unequal, 0, PT),
            self.if_any(HIT, action),
        ])
    }

    /// Sets a word of the flags, where `check` does not miss.
    fn raise(self, table: &Table<'_>, word: u32, check: Vec<Op>) -> Vec<Op> {
        let report = code![
            op::set_pair(ADDRESS, table.address),
            op::set(ENTRY, 1),
            op::store_global(self.sm, ADDRESS, 4 * word, ENTRY, 1).when(HIT, true),
        ];
        self.where_hit(check, report)
    }

    fn tap(
        self,
        table: &Table<'_>,
        tap: &Tap,
        [index, number, access]: [u32; 3],
        mut check: Vec<Op>,
    ) -> Vec<Op> {
        check.extend(tap.tests.iter().flat_map(|test| self.require_test(table, test)));
        match table.form {
            Form::Marks => return self.mark(table, number, check),
            Form::Flags => return self.raise(table, (tap.moment == Moment::After).into(), check),
            Form::Full => {}
        }
        let mut report = code![
            self.count(table, 1, HIT),
            op::set_pair(ADDRESS, table.address),
            op::set(ENTRY, 1),
            op::fetch_add(self.sm, ADDRESS, ADDRESS, ENTRY).when(HIT, true),
            op::test(HIT, ADDRESS, Is::Below, table.limit(), HIT),
            op::multiply_add(ADDRESS, ADDRESS, table.hit_len(), RZ),
            op::add(ADDRESS, ADDRESS, table.first_hit()),
        ];
        let fetch = |nth: usize, to: u8| match nth {
            0 => vec![op::set(to, index + 1)],
            1 => vec![op::load_local(to, 1, self.at(BLOCK_SLOT))],
            2 => vec![op::load_local(to, 1, self.at(THREAD_RANK)), op::add(to, to, access << THREAD_BITS)],
            3 => vec![op::set(to, number)],
            4..HEAD_WORDS => vec![op::load_local(to, 1, self.at(HELD + 4 * (nth as u32 - 4)))],
            _ => tap.log.get(nth - HEAD_WORDS).map_or(Vec::new(), |&word| self.fetch_word(table, to, word)),
        };
        for first in (0..HEAD_WORDS + tap.log.len()).step_by(4).rev() {
            report.extend((first..).zip(ENTRY..ENTRY + 4).flat_map(|(nth, to)| fetch(nth, to)));
            report.push(op::store_global(self.sm, ADDRESS, 4 * first as u32, ENTRY, 4).when(HIT, true));
        }
        self.where_hit(check, report)
    }

    pub(crate) fn require(self, conditions: impl IntoIterator<Item = Condition>) -> Vec<Op> {
        let one = |Condition { register, negated }| {
            let miss_if_false = [op::test(0, WORK, Is::Equal, u32::from(negated), PT), miss()];
            self.fetch_any(WORK, register).into_iter().chain(miss_if_false)
        };
        conditions.into_iter().flat_map(one).collect()
    }

    fn require_access(self, site: &Site, access: &Access, span: Span) -> Vec<Op> {
        let mut code = self.require(site.decoded.guard.into_iter().chain(access.condition));
        if let Some(address) = access.address {
            code.extend(code![self.fetch_address(address), op::store_local(self.at(HELD), TARGET, 2)]);
            if let Some(count) = access.count {
                // It starts before the span ends, and its last byte is not before the span starts.
                code.extend(code![
                    require_within(0, span.end() - 1),
                    self.fetch_bulk_len(WORK, count, access.size),
                    op::store_local(self.at(HELD + 8), WORK, 1),
                    op::set(WORK + 1, 0),
                    op::add_wide(TARGET, WORK),
                    require_within(span.start + 1, u64::MAX),
                ]);
            } else {
                let earliest = span.start.saturating_sub(u64::from(access.size) - 1);
                code.extend(require_within(earliest, span.end() - 1));
            }
        }
        code
    }

    /// In bytes, of a copy of as many units as the low half of `count` says.
    pub(crate) fn fetch_bulk_len(self, to: u8, count: Register, unit: u32) -> [Op; 3] {
        [self.fetch(to, count), op::and(to, to, u16::MAX.into()), op::multiply_add(to, to, unit, RZ)]
    }

    fn require_test(self, table: &Table<'_>, test: &Test) -> Vec<Op> {
        let high =
            test.high.map_or(vec![op::set(TARGET + 1, 0)], |it| self.fetch_word(table, TARGET + 1, it));
        code![
            self.fetch_word(table, TARGET, test.low),
            high,
            op::and(TARGET, TARGET, test.mask as u32),
            op::and(TARGET + 1, TARGET + 1, (test.mask >> 32) as u32),
            require_within(test.first, test.last),
        ]
    }

    /// [`Probes::fetch`] for predicates too, once they have been borrowed. It changes P0.
    fn fetch_any(self, to: u8, register: Register) -> Vec<Op> {
        match register {
            _ if register.constant_value().is_some() => vec![self.fetch(to, register)],
            Register::Predicate(number) => vec![
                op::load_local(to, 1, self.at(PREDICATES)),
                op::and(to, to, 1 << number),
                op::minimum(self.sm, to, to, 1),
            ],
            Register::UniformPredicate(number) => {
                vec![op::copy_uniform_predicate(number), op::set(to, 0), op::set(to, 1).when(0, true)]
            }
            _ => vec![self.fetch(to, register)],
        }
    }

    /// It changes P0.
    fn fetch_word(self, table: &Table<'_>, to: u8, word: Word) -> Vec<Op> {
        match word {
            Word::Register { index, .. } => self.fetch_any(to, Register::at(index)),
            Word::ThreadIndex(axis) => vec![op::special(to, op::SR_THREAD[usize::from(axis)])],
            Word::BlockIndex(axis) => vec![op::special(to, op::SR_BLOCK[usize::from(axis)])],
            // The register may hold anything, so the address is kept inside the stack.
            Word::Local { base, offset } => {
                code![
                    self.fetch_any(to, Register::at(base)),
                    op::add(to, to, offset.cast_unsigned()),
                    op::and(to, to, WINDOW_LEN as u32 - 4),
                    op::minimum(self.sm, to, to, table.stack_top - 4),
                    op::test(0, to, Is::Below, self.plan.scratch, PT),
                    op::set(to, self.plan.scratch).when(0, true),
                    op::load_local_at(to, to),
                ]
            }
        }
    }
}
