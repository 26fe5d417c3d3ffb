//! Lists of pages, as the kernels that hash and copy them take them.

pub(crate) const ENTRY_LEN: usize = 24;
pub(crate) const PAGE_LEN: usize = 64 << 10;

/// A page's address and length, which is at most 64 KiB.
pub type Page = (u64, u64);

/// Fills a list for the kernels. `other` is given each page's index.
pub(crate) fn write_entries(list: &mut [u8], pages: &[Page], other: impl Fn(usize) -> u64) {
    let entries = list.as_chunks_mut::<8>().0.as_chunks_mut::<3>().0;
    for (index, &(address, len)) in pages.iter().enumerate() {
        entries[index] = [address.to_le_bytes(), len.to_le_bytes(), other(index).to_le_bytes()];
    }
}

/// What `hash_pages` has left in a list: each page's hash, and its slot or 0.
pub(crate) fn read_entries(list: &[u8], count: usize) -> impl Iterator<Item = (u64, u32)> {
    let entries = &list.as_chunks::<8>().0.as_chunks::<3>().0[..count];
    entries.iter().map(|entry| (u64::from_le_bytes(entry[2]), (u64::from_le_bytes(entry[1]) >> 32) as u32))
}
