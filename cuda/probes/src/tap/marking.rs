//! The code that marks each piece of global memory that a launch accesses.
//!
//! The table begins with the words of [`super::Flags`]. Then each tap of the search has a word for each piece of its span.

use rewarp_isa::sass::Engine;
use rewarp_isa::sass::encode::{self as op, Op};
use rewarp_trace::{Span, SpanSet};

use super::{Form, HIT, Table};
use crate::code::code;
use crate::guard::{TARGET, WORK};
use crate::record::{ENTRY, HELD, Probes};
use crate::search::{Moment, Search, Tap};
use crate::{Error, Kernel};

const PIECE_BITS: u32 = 12;
const FIRST_MARK: u64 = 16;
/// Each region costs code at every access, so near ones are joined.
const MAX_REGIONS: usize = 6;
const NEAR: u64 = 1 << 30;
/// A bulk copy that reaches into a region may begin this far before it.
const MARGIN: u64 = 1 << 20;
const MAX_TABLE_LEN: u64 = 256 << 20;

/// Where a launch's accesses are looked for.
pub struct Marks {
    search: Search,
}

/// The ways in which a kernel reaches memory that leave no marks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Unmarked {
    /// Only the start of each is marked.
    pub bulk_copies: bool,
    pub tensor_maps: bool,
    pub textures: bool,
    /// It launches other kernels, or has an address that is not decoded.
    pub anything: bool,
}

/// For each tap: the addresses that have marks, and the offset of the first mark.
fn layout(search: &Search) -> impl Iterator<Item = (Span, u64)> {
    let spans = search.taps.iter().filter_map(|tap| match tap.moment {
        Moment::Access { span, .. } => Some(Span::between(span.start.saturating_sub(MARGIN), span.end())),
        _ => None,
    });
    spans.scan(FIRST_MARK, |next, span| Some((span, std::mem::replace(next, *next + marks_len(span)))))
}

fn marks_len(span: Span) -> u64 {
    4 * (span.len >> PIECE_BITS)
}

impl Marks {
    pub const PIECE: u64 = 1 << PIECE_BITS;

    /// An atomic both reads and writes.
    pub fn over(memory: &SpanSet, reads: bool, writes: bool) -> Result<Marks, Error> {
        let mut regions: SpanSet = memory.iter().map(|span| span.rounded_out(Self::PIECE)).collect();
        let neighbours = regions.iter().zip(regions.iter().skip(1));
        let mut gaps: Vec<_> = neighbours.map(|(a, b)| Span::between(a.end(), b.start)).collect();
        gaps.sort_by_key(|gap| std::cmp::Reverse(gap.len));
        let wide = gaps.iter().take(MAX_REGIONS - 1).take_while(|gap| gap.len > NEAR).count();
        gaps[wide..].iter().for_each(|&gap| regions.insert(gap));
        let tap =
            |span| Tap { moment: Moment::Access { span, reads, writes }, ..Tap::before(Tap::EVERYWHERE) };
        let marks = Marks { search: Search::new(regions.iter().map(tap).collect()) };
        if marks.size() > MAX_TABLE_LEN {
            return Err(Error::Search("the memory is spread over more than 256 GiB of addresses"));
        }
        Ok(marks)
    }

    pub fn size(&self) -> u64 {
        layout(&self.search).last().map_or(FIRST_MARK, |(span, first)| first + marks_len(span))
    }

    /// `address` is a multiple of 4 GiB, with [`Marks::size`] zeroed bytes.
    pub fn table(&self, kernel: &Kernel<'_>, address: u64, stack_top: u32) -> Result<Table<'_>, Error> {
        Ok(Table { form: Form::Marks, ..Table::of_flags(kernel, &self.search, address, stack_top)? })
    }

    pub fn read(&self, table: &[u8]) -> SpanSet {
        const BLANK: [u8; 1024] = [0; 1024];
        let mut marked = SpanSet::default();
        for (span, first) in layout(&self.search) {
            let marks = &table[first as usize..][..marks_len(span) as usize];
            let stretches = (0..).step_by(BLANK.len() / 4).zip(marks.chunks(BLANK.len()));
            for (index, stretch) in stretches.filter(|(_, it)| **it != BLANK[..it.len()]) {
                for (index, _) in (index..).zip(stretch.as_chunks::<4>().0).filter(|(_, it)| **it != [0; 4]) {
                    marked.insert(Span::new(span.start + index * Self::PIECE, Self::PIECE));
                }
            }
        }
        marked
    }
}

impl Kernel<'_> {
    pub fn unmarked(&self) -> Unmarked {
        let mut unmarked = Unmarked { anything: self.launches_kernels, ..Unmarked::default() };
        for decoded in self.sites.iter().map(|site| &site.decoded) {
            match decoded.engine() {
                Some(Engine::BulkCopy) => unmarked.bulk_copies = true,
                Some(Engine::TensorCopy) => unmarked.tensor_maps = true,
                Some(Engine::Texture) => unmarked.textures = true,
                None => {
                    unmarked.anything |=
                        decoded.accesses.iter().any(|it| it.may_be_global() && it.address.is_none())
                }
            }
        }
        unmarked
    }
}

impl Probes<'_> {
    /// Marks the held address, where `check` does not miss.
    pub(super) fn mark(self, table: &Table<'_>, tap: u32, check: Vec<Op>) -> Vec<Op> {
        let region = table.search.as_ref().and_then(|(search, _)| layout(search).nth(tap as usize));
        let Some((span, first)) = region else { return Vec::new() };
        let report = code![
            op::load_local(TARGET, 2, self.at(HELD)),
            op::set_pair(WORK, span.start.wrapping_neg()),
            op::add_wide(TARGET, WORK),
            op::shift_wide(WORK, TARGET, PIECE_BITS),
            op::multiply_add(WORK, WORK, 4, op::RZ),
            op::add(WORK, WORK, first as u32),
            op::set(WORK + 1, (table.address >> 32) as u32),
            op::set(ENTRY, 1),
            op::store_global(self.sm, WORK, 0, ENTRY, 1).when(HIT, true),
        ];
        self.where_hit(check, report)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_name_their_pieces_in_regions_that_are_far_apart() {
        let (low, high) = (0x3_0200_0000, 0x7f00_0000_0000);
        let memory = [Span::new(low, 100), Span::new(high, 1 << 21), Span::new(high + (1 << 25), 1 << 21)];
        let marks = Marks::over(&memory.into_iter().collect(), true, true).unwrap();
        let regions: Vec<_> = layout(&marks.search).collect();
        assert_eq!(regions.len(), 2);

        let (mut table, wanted) =
            (vec![0; marks.size() as usize], [low, high + (1 << 25) + 3 * Marks::PIECE]);
        for ((span, first), address) in regions.into_iter().zip(wanted) {
            table[(first + 4 * ((address - span.start) >> PIECE_BITS)) as usize] = 1;
        }
        assert_eq!(Vec::from(marks.read(&table)), wanted.map(|it| Span::new(it, Marks::PIECE)));
    }
}
