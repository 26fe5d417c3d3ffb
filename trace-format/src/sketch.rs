//! The sketch function: 2 KiB of sums from which a few wrong words in a MiB can be found and put right. The GPU computes
//! the same sums (`cuda/driver/src/sketch.ptx`).
//!
//! It is an invertible Bloom table. Each 32-bit word is added to one cell in each of four tables, so subtracting one
//! run's sums from another's leaves only the words that differ. A cell with one such word names it, and taking that word
//! out of its other cells frees more. This works for up to about 180 words a group.

use std::collections::BTreeMap;

use crate::Span;

/// The most bytes that one set of sums stands for.
pub const GROUP_LEN: u64 = 1 << 20;
/// The bytes of one group's sums.
pub const SUMS_LEN: usize = 8 * CELLS;

const TABLES: usize = 4;
const CELLS_PER_TABLE: u32 = 64;
const CELLS: usize = TABLES * CELLS_PER_TABLE as usize;
const SCRAMBLER: u32 = 0x7feb_352d;
/// A difference with more trailing zeros than this fits too many places. One in two million has.
const MAX_TRAILING_ZEROS: u32 = 20;

/// Groups are counted from the span's start, so the last may be shorter.
pub fn groups_of(span: Span) -> impl Iterator<Item = Span> {
    let group =
        move |offset: u64| Span::new(span.start.saturating_add(offset), GROUP_LEN.min(span.len - offset));
    (0..span.len).step_by(GROUP_LEN as usize).map(group)
}

/// The bytes of the sums of all of a span's groups.
pub fn sums_len(span: Span) -> u64 {
    span.len.div_ceil(GROUP_LEN) * SUMS_LEN as u64
}

/// The sums of one group, whose length is a multiple of 4.
pub fn sums_of(group: &[u8]) -> Vec<u8> {
    let mut cells = Cells::default();
    for (word, index) in group.as_chunks().0.iter().zip(0..) {
        cells.add(index, scramble(u32::from_le_bytes(*word)));
    }
    let (plain, weighted) = (cells.0.iter().map(|cell| cell.plain), cells.0.iter().map(|cell| cell.weighted));
    plain.chain(weighted).flat_map(u32::to_le_bytes).collect()
}

/// One word that is not as it was recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Correction {
    pub address: u64,
    difference: u32,
}

impl Correction {
    /// The recorded word, given replay's.
    pub fn apply(self, replayed: [u8; 4]) -> [u8; 4] {
        unscramble(scramble(u32::from_le_bytes(replayed)).wrapping_add(self.difference)).to_le_bytes()
    }
}

/// What gives `group` the `recorded` sums, where it has the `replayed` ones. `None` if too many words differ.
pub fn corrections(group: Span, recorded: &[u8], replayed: &[u8]) -> Option<Vec<Correction>> {
    let (mut cells, words) = (Cells::between(recorded, replayed), (group.len.min(GROUP_LEN) / 4) as u32);
    let (mut found, mut unexamined) = (BTreeMap::<u32, u32>::new(), Vec::from_iter(0..CELLS));
    // Each right step empties a cell for good. A wrong one is rare, and a later step undoes it.
    let mut steps_left = 2 * CELLS;
    while let Some(cell) = unexamined.pop() {
        let Some(index) = cells.only_word_in(cell, words) else { continue };
        steps_left = steps_left.checked_sub(1)?;
        let difference = cells.0[cell].plain;
        cells.add(index, difference.wrapping_neg());
        let total = found.entry(index).or_default();
        *total = total.wrapping_add(difference);
        unexamined.extend(cells_of(index));
    }
    let correction =
        |(index, difference)| Correction { address: group.start + 4 * u64::from(index), difference };
    cells
        .0
        .iter()
        .all(Cell::is_empty)
        .then(|| found.into_iter().filter(|it| it.1 != 0).map(correction).collect())
}

#[derive(Clone, Copy, Default)]
struct Cell {
    plain: u32,
    /// Each word times its [`weight`].
    weighted: u32,
}

impl Cell {
    fn is_empty(&self) -> bool {
        self.plain == 0 && self.weighted == 0
    }
}

struct Cells([Cell; CELLS]);

impl Default for Cells {
    fn default() -> Self {
        Cells([Cell::default(); CELLS])
    }
}

impl Cells {
    fn between(recorded: &[u8], replayed: &[u8]) -> Self {
        let sum = |sums: &[u8], at: usize| sums.as_chunks().0.get(at).map_or(0, |it| u32::from_le_bytes(*it));
        let difference = |at| sum(recorded, at).wrapping_sub(sum(replayed, at));
        Cells(std::array::from_fn(|cell| Cell {
            plain: difference(cell),
            weighted: difference(CELLS + cell),
        }))
    }

    fn add(&mut self, index: u32, value: u32) {
        for cell in cells_of(index) {
            let Cell { plain, weighted } = &mut self.0[cell];
            *plain = plain.wrapping_add(value);
            *weighted = weighted.wrapping_add(value.wrapping_mul(weight(index)));
        }
    }

    /// The index of the word that a cell holds, if it seems to hold just one. Its weight is the quotient of the sums.
    fn only_word_in(&self, cell: usize, words: u32) -> Option<u32> {
        let Cell { plain, weighted } = self.0[cell];
        let zeros = plain.trailing_zeros();
        if zeros > MAX_TRAILING_ZEROS || weighted.trailing_zeros() != zeros {
            return None;
        }
        // Dividing modulo 2³² leaves as many high bits open as the divisor has trailing zeros.
        let period = 1u64 << (32 - zeros);
        let lowest = u64::from((weighted >> zeros).wrapping_mul(inverse(plain >> zeros))) % period;
        let indices =
            (lowest..2 * u64::from(words)).step_by(period as usize).map(|weight| (weight / 2) as u32);
        let mut fitting = indices.filter(|&index| {
            let cells = cells_of(index);
            cells.contains(&cell) && !cells.iter().any(|&it| self.0[it].is_empty())
        });
        fitting.next().filter(|_| fitting.next().is_none())
    }
}

/// It is odd, so that multiplying by it loses no bits.
fn weight(index: u32) -> u32 {
    2 * index + 1
}

/// Each row of 64 words is rotated by another amount in each table. So a warp's words never meet in a cell, or in a
/// bank of shared memory.
fn cells_of(index: u32) -> [usize; TABLES] {
    let mut rotations = (index / CELLS_PER_TABLE).wrapping_mul(0x9e37_79b1);
    rotations = (rotations ^ (rotations >> 15)).wrapping_mul(0x85eb_ca6b);
    std::array::from_fn(|table| {
        table * CELLS_PER_TABLE as usize
            + ((index + (rotations >> (8 + 6 * table))) % CELLS_PER_TABLE) as usize
    })
}

/// Makes any change of a word look random, so that changes of one unit in the last place do not cancel.
fn scramble(word: u32) -> u32 {
    fold(fold(word).wrapping_mul(SCRAMBLER))
}

fn unscramble(word: u32) -> u32 {
    fold(fold(word).wrapping_mul(inverse(SCRAMBLER)))
}

/// It is its own inverse.
fn fold(word: u32) -> u32 {
    word ^ (word >> 16)
}

/// Modulo 2³². An odd number is its own inverse modulo 8, and each of Newton's steps doubles the bits that are right.
fn inverse(odd: u32) -> u32 {
    (0..4).fold(odd, |guess, _| guess.wrapping_mul(2u32.wrapping_sub(odd.wrapping_mul(guess))))
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: u64 = 0x7f00_0000_0040;

    struct Random(u64);

    impl Random {
        fn below(&mut self, end: u64) -> u64 {
            self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (self.0 >> 32) % end
        }

        fn bytes(&mut self, len: u64) -> Vec<u8> {
            (0..len).map(|_| self.below(256) as u8).collect()
        }
    }

    fn repaired(recorded: &[u8], mut replayed: Vec<u8>) -> Option<Vec<u8>> {
        let group = Span::new(START, recorded.len() as u64);
        for correction in corrections(group, &sums_of(recorded), &sums_of(&replayed))? {
            let word = &mut replayed.as_chunks_mut().0[(correction.address - START) as usize / 4];
            *word = correction.apply(*word);
        }
        Some(replayed)
    }

    #[test]
    fn flipped_bits_are_put_right_in_groups_of_any_length() {
        let mut random = Random(1);
        for (len, flips) in
            [(4, 1), (260, 30), (100_000, 0), (GROUP_LEN, 1), (GROUP_LEN, 48), (GROUP_LEN, 150)]
        {
            let recorded = random.bytes(len);
            for bit in [0, 1, 7] {
                let mut replayed = recorded.clone();
                (0..flips).for_each(|_| replayed[random.below(len) as usize] ^= 1 << bit);
                assert!(repaired(&recorded, replayed) == Some(recorded.clone()), "{flips} in {len}");
            }
        }
    }

    #[test]
    fn a_whole_row_or_column_may_differ() {
        let recorded = Random(2).bytes(GROUP_LEN);
        for stride in [2, 256, 4096] {
            let mut replayed = recorded.clone();
            replayed.iter_mut().step_by(stride).take(128).for_each(|byte| *byte = byte.wrapping_add(1));
            assert!(repaired(&recorded, replayed) == Some(recorded.clone()), "{stride}");
        }
    }

    #[test]
    fn too_many_differences_are_refused_and_never_repaired_wrongly() {
        let mut random = Random(3);
        let recorded = random.bytes(1 << 16);
        for flips in (100..500).step_by(2) {
            let mut replayed = recorded.clone();
            (0..flips).for_each(|_| replayed[2 * random.below(1 << 15) as usize] ^= 1);
            match repaired(&recorded, replayed) {
                Some(bytes) => assert!(bytes == recorded && flips < 256, "{flips}"),
                None => assert!(flips > 150, "{flips}"),
            }
        }
    }

    /// A failure here means that existing traces would be misread.
    #[test]
    fn the_sums_stay_as_they_are() {
        assert_eq!(crate::page::hash(&sums_of(&Random(4).bytes(1000))), 11_245_246_323_187_166_352);
    }
}
