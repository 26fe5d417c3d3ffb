//! Gives a cubin's symbols addresses of the caller's choice, in the driver's place.

use std::collections::HashMap;

use crate::Error;
use crate::cubin::{
    Cubin, Relocation, RelocationKind, SECTION_HEADER_LEN, SECTION_REL, SECTION_RELA, number,
};

impl Cubin<'_> {
    fn header_of(&self, section: usize) -> usize {
        number(self.bytes, 40, 8) as usize + section * SECTION_HEADER_LEN
    }

    pub(crate) fn offset_of(&self, section: usize) -> usize {
        number(self.bytes, self.header_of(section) + 24, 8) as usize
    }

    /// A copy with the relocations of these symbols applied and dropped, but for those in debug information.
    /// Nothing grows or moves.
    pub fn resolve(&self, addresses: &HashMap<usize, u64>) -> Result<Vec<u8>, Error> {
        let unfit = || Error::Cubin("a symbol is used in a way that cannot be redirected".into());
        let mut bytes = self.bytes.to_vec();
        for (index, table) in self.sections.iter().enumerate() {
            let target = self.sections.get(table.info as usize).filter(|it| !it.name.contains("debug"));
            let (SECTION_REL | SECTION_RELA, Some(target)) = (table.kind, target) else { continue };
            let mut kept: Vec<u8> = Vec::new();
            for (entry, Relocation { offset, kind, symbol, addend }) in table.relocation_entries() {
                let Some(address) = addresses.get(&symbol) else {
                    kept.extend(entry);
                    continue;
                };
                let (bits, len) = field(kind, address.wrapping_add_signed(addend)).ok_or_else(unfit)?;
                let offset = offset as usize;
                target.data.get(offset..offset.saturating_add(len)).ok_or_else(unfit)?;
                let place = &mut bytes[self.offset_of(table.info as usize) + offset..][..len];
                place.iter_mut().zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
            }
            if kept.len() < table.data.len() {
                bytes[self.offset_of(index)..][..kept.len()].copy_from_slice(&kept);
                bytes[self.header_of(index) + 32..][..8].copy_from_slice(&kept.len().to_le_bytes());
            }
        }
        Ok(bytes)
    }
}

/// The bits that a relocation sets, in a field that holds zeros, and the length of what has that field.
fn field(kind: RelocationKind, address: u64) -> Option<(u128, usize)> {
    let address = u128::from(address);
    Some(match kind {
        RelocationKind::ADDRESS | RelocationKind::GENERIC_ADDRESS => (address, 8),
        RelocationKind::LOW_HALF => ((address & 0xffff_ffff) << 32, 16),
        RelocationKind::HIGH_HALF => (address >> 32 << 32, 16),
        RelocationKind::CALL_SM80 => (address >> 2 << 34, 16),
        RelocationKind::CALL_SM90 => ((address >> 2 & 0xff) << 16 | address >> 10 << 34, 16),
        _ => return None,
    })
}
