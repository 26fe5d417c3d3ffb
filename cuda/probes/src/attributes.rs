//! Keeps a function's attributes true when its instructions move.
//!
//! Some attributes list instructions by offset: exits, warp-wide instructions, indirect branches, and others that
//! the driver may have to patch. After probing, those offsets would be slots of the table.

use rewarp_image::cubin::attributes;
use rewarp_isa::sass::encode::LEN;

use crate::elf::words_of;

/// One copy of a function. Places count instructions.
pub struct Layout {
    pub table: usize,
    /// Where each original instruction is.
    pub places: Vec<usize>,
}

/// A word for each entry of the list of cooperative instructions.
const COOPERATIVE_MASKS: u8 = 0x29;
/// An entry is a branch, a word of flags, a count, and that many targets.
const INDIRECT_BRANCHES: u8 = 0x34;
/// The format and kind of an attribute, and the length of its value.
const HEADER_LEN: usize = 4;

/// In words, of the entry that `rest` begins with, for the kinds whose entries start with an instruction's offset.
/// The numbers and forms are those that nvdisasm prints.
fn entry_len(kind: u8, rest: &[u32]) -> Option<usize> {
    match kind {
        // Exits; reads of the block's index; loads with a cache mode; system-wide atomics; cooperative instructions;
        // emulated half-precision atomics; warp-wide instructions; calls of the driver; system-wide fences; traps of
        // stack canaries; asynchronous stores; bulk copies that ignore bounds.
        0x1c | 0x1d | 0x25 | 0x27 | 0x28 | 0x2d | 0x31 | 0x46 | 0x47 | 0x57 | 0x59 | 0x65 => Some(1),
        // Emulated 16-bit atomics; loads with unused bytes.
        0x2e | 0x44 => Some(2),
        // Operations on mbarriers.
        0x39 => Some(4),
        INDIRECT_BRANCHES => Some(3 + *rest.get(2)? as usize),
        _ => None,
    }
}

/// A function's `.nv.info` section, with each listed instruction where it is in each of the copies.
pub fn relisted(info: &[u8], copies: &[Layout]) -> Vec<u8> {
    let (mut changed, mut done) = (Vec::new(), 0);
    for (kind, at) in attributes(info) {
        let Some(entries) = entries(kind, &words_of(&info[at.clone()]), copies) else { continue };
        let start = at.start - HEADER_LEN;
        changed.extend(&info[done..start]);
        // A list that outgrows the length field keeps its first entries, which are those of the probed copy.
        let mut value = Vec::new();
        for entry in entries {
            if value.len() + 4 * entry.len() > u16::MAX.into() {
                break;
            }
            value.extend(entry.into_iter().flat_map(u32::to_le_bytes));
        }
        changed
            .extend([info[start], kind].into_iter().chain((value.len() as u16).to_le_bytes()).chain(value));
        done = at.end;
    }
    changed.extend(&info[done..]);
    changed
}

/// `None` if the attribute lists no instructions, or is not as expected.
fn entries(kind: u8, words: &[u32], copies: &[Layout]) -> Option<Vec<Vec<u32>>> {
    if kind == COOPERATIVE_MASKS {
        return Some(words.repeat(copies.len()).into_iter().map(|mask| vec![mask]).collect());
    }
    let mut entries = Vec::new();
    entry_len(kind, words)?;
    for copy in copies {
        let mut rest = words;
        while !rest.is_empty() {
            let mut entry = rest.split_off(..entry_len(kind, rest)?)?.to_vec();
            entry[0] = (copy.places.get(entry[0] as usize / LEN)? * LEN) as u32;
            if kind == INDIRECT_BRANCHES {
                entry[3..]
                    .iter_mut()
                    .for_each(|target| *target = target.wrapping_add((copy.table * LEN) as u32));
            }
            entries.push(entry);
        }
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attribute(kind: u8, words: &[u32]) -> Vec<u8> {
        [4, kind, 4 * words.len() as u8, 0]
            .into_iter()
            .chain(words.iter().flat_map(|it| it.to_le_bytes()))
            .collect()
    }

    #[test]
    fn lists_name_both_copies_and_other_attributes_stay() {
        let copies =
            [Layout { table: 0, places: vec![10, 20, 30] }, Layout { table: 3, places: vec![3, 4, 5] }];
        let others = [vec![3, 0x1b, 0xff, 0], attribute(0x17, &[0, 0x10, 0x20])].concat();
        let info = |exits, masks, branches| {
            let lists = [(0x1c, exits), (COOPERATIVE_MASKS, masks), (INDIRECT_BRANCHES, branches)];
            [others.clone(), lists.map(|(kind, words)| attribute(kind, words)).concat(), others.clone()]
                .concat()
        };
        assert_eq!(
            relisted(&info(&[0x20], &[7], &[0, 0, 2, 0x10, 0x20]), &copies),
            info(&[0x1e0, 0x50], &[7, 7], &[0xa0, 0, 2, 0x10, 0x20, 0x30, 0, 2, 0x40, 0x50])
        );
        let damaged = info(&[0x900], &[], &[0, 0, 9]);
        assert_eq!(relisted(&damaged, &copies), damaged);
    }
}
