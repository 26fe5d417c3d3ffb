//! The code that holds some warps up before their accesses, so that others overtake them.

use rewarp_isa::sass::encode::{self as op, Is, Op, PT, RZ};
use rewarp_trace::Dim3;
use rewarp_trace::history::Space;

use crate::code::code;
use crate::kernel::Site;
use crate::record::{ADDRESS, BLOCK_SLOT, ENTRY, Probes, THREAD_RANK};

/// Offsets into the scratch memory, of words that only searches and journals use otherwise.
const RANDOM: u32 = BLOCK_SLOT;
const PAUSES_LEFT: u32 = THREAD_RANK;
/// All pauses of one thread add up to about this many cycles, in a grid of up to so many threads; in a larger grid,
/// whose blocks take turns, to fewer.
const TOTAL_CYCLES: u64 = 1 << 25;
const RESIDENT_THREADS: u64 = 1 << 17;
const MIN_PAUSES: u64 = 4;

/// A seed decides which warps pause, at which instructions, how often and for how long.
#[derive(Clone, Copy, Debug)]
pub struct Delays {
    pub seed: u64,
    pub grid: Dim3,
}

impl Delays {
    /// SplitMix64's `nth` number.
    fn number(self, nth: u64) -> u64 {
        let state = self.seed.wrapping_add((nth + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let mixed = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn choose<T: Copy>(self, nth: u64, among: &[T]) -> T {
        among[self.number(nth) as usize % among.len()]
    }

    /// The length of a pause in cycles, and how many a slow thread makes.
    fn pauses(self, block_size: Dim3) -> (u32, u32) {
        let turns = self.grid.volume().saturating_mul(block_size.volume()).div_ceil(RESIDENT_THREADS);
        let total = TOTAL_CYCLES / turns.max(1);
        let cycles =
            self.choose(0, &[1 << 12, 1 << 15, 1 << 18, 1 << 21]).min(total / MIN_PAUSES).max(1 << 10);
        (cycles as u32, (total / cycles).max(MIN_PAUSES) as u32)
    }
}

impl Probes<'_> {
    /// Makes about half of the warps slow: the same ones of each block, whole blocks, or any.
    pub fn delay_prologue(self, delays: Delays) -> Vec<Op> {
        let [key, high, block] = [ENTRY, ENTRY + 1, ENTRY + 2];
        let [by_warp, by_block] = delays.choose(1, &[[1, 0], [1, 0], [0, 32], [1, 32]]);
        let mut code = code![
            self.rank(op::SR_BLOCK, delays.grid, 0),
            op::multiply_add(block, key, by_block, RZ),
            self.rank(op::SR_THREAD, self.plan.block_size, 0),
            op::set(high, 0),
            op::shift_wide(key, key, 5),
            op::multiply_add(key, key, by_warp, block),
        ];
        for round in 2..5 {
            code.extend([
                op::add(key, key, delays.number(round) as u32),
                op::multiply_add(key, key, 0x9e37_79b1, RZ),
                op::shift_wide(block, key, 15),
                op::multiply_add(key, block, 0x85eb_ca6b, key),
            ]);
        }
        code.extend([
            op::store_local(self.at(RANDOM), key, 1),
            op::test(0, key, Is::Below, 1 << 31, PT),
            op::set(high, delays.pauses(self.plan.block_size).1).when(0, true),
            op::store_local(self.at(PAUSES_LEFT), high, 1),
        ]);
        code
    }

    /// Code for before an instruction. It spins, since sleeping would let the warp's other lanes pass these.
    pub fn delay(self, delays: Delays, index: usize, site: &Site) -> Vec<Op> {
        let is_chosen = delays.number(8 + index as u64).is_multiple_of(delays.choose(5, &[1, 2, 2, 4]));
        let is_seen = site.decoded.accesses.iter().any(|access| access.space != Some(Space::Local));
        if !is_chosen || !is_seen || site.in_collective {
            return Vec::new();
        }
        let [random, left, began] = [ENTRY, ENTRY + 1, ENTRY + 2];
        let spin = vec![
            op::clock(ADDRESS),
            op::multiply_add(ADDRESS, began, u32::MAX, ADDRESS),
            op::test(0, ADDRESS, Is::Below, delays.pauses(self.plan.block_size).0, PT),
            op::any(2, 0),
        ];
        let pause = code![
            op::add(left, left, u32::MAX).when(1, true),
            op::store_local(self.at(PAUSES_LEFT), left, 1),
            op::clock(began),
            self.repeat_while(2, spin),
        ];

        self.borrowing_predicates(code![
            op::load_local(random, 1, self.at(RANDOM)),
            op::multiply_add(random, random, 1_664_525, RZ),
            op::add(random, random, 1_013_904_223),
            op::store_local(self.at(RANDOM), random, 1),
            op::load_local(left, 1, self.at(PAUSES_LEFT)),
            op::test(1, left, Is::Unequal, 0, PT),
            // Rare pauses last into the later rounds of a long loop.
            op::test(1, random, Is::Below, u32::MAX >> delays.choose(6, &[0, 0, 1, 3, 6, 9]), 1),
            self.if_any(1, pause),
        ])
    }
}
