//! What blocks that run ahead of their turn read and wrote. Their stores wait here, unseen by others.

use std::collections::HashMap;

use crate::memory::View;

const PAGE: usize = 4096;
const RECENT: usize = 256;
/// A block that touches more than this gives up running ahead.
const MAX_BYTES: usize = 128 << 20;

/// A bit for each byte of a page.
type Marks = [u64; PAGE / 64];

struct Page {
    number: u64,
    /// Bytes whose value came from memory.
    read: Marks,
    written: Option<Box<(Marks, [u8; PAGE])>>,
}

pub struct Overlay {
    pages: Vec<Page>,
    indices: HashMap<u64, usize>,
    /// A cache of `indices`.
    recent: Box<[(u64, usize); RECENT]>,
    bytes: usize,
}

/// The bytes that the shares committed so far have written.
#[derive(Default)]
pub struct Committed(HashMap<u64, Marks>);

/// Cuts a range at multiples of 64: each piece's address, offset in the range, and marks.
#[inline(always)]
fn pieces(address: u64, len: usize) -> impl Iterator<Item = (u64, usize, u64)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = address.wrapping_add(done as u64);
        let (offset, count) = (done, (len - done).min(64 - at as usize % 64));
        done += count;
        (count > 0).then(|| (at, offset, u64::MAX >> (64 - count) << (at % 64)))
    })
}

impl Overlay {
    pub fn new() -> Overlay {
        let recent = Box::new([(u64::MAX, 0); RECENT]);
        Overlay { pages: Vec::new(), indices: HashMap::new(), recent, bytes: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.bytes > MAX_BYTES
    }

    #[inline(always)]
    fn page(&mut self, address: u64) -> &mut Page {
        let number = address / PAGE as u64;
        // Arrays often lie a power of two apart, so the low bits alone would collide.
        let slot = (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as usize % RECENT;
        if self.recent[slot].0 != number {
            self.recent[slot] = (number, self.look_up(number));
        }
        &mut self.pages[self.recent[slot].1]
    }

    fn look_up(&mut self, number: u64) -> usize {
        *self.indices.entry(number).or_insert_with(|| {
            self.bytes += size_of::<Page>();
            self.pages.push(Page { number, read: [0; _], written: None });
            self.pages.len() - 1
        })
    }

    /// Notes a read. Returns whether memory has the bytes, none of them having been written here.
    #[inline]
    pub fn mark_read(&mut self, address: u64, len: usize) -> bool {
        let mut overwritten = 0;
        for (at, _, marks) in pieces(address, len) {
            let (page, word) = (self.page(at), at as usize % PAGE / 64);
            let own = page.written.as_ref().map_or(0, |written| written.0[word]);
            page.read[word] |= marks & !own;
            overwritten |= marks & own;
        }
        overwritten == 0
    }

    /// Notes a read, and corrects the bytes that came from memory.
    pub fn read(&mut self, address: u64, bytes: &mut [u8]) {
        if self.mark_read(address, bytes.len()) {
            return;
        }
        for (byte, at) in bytes.iter_mut().zip(address..) {
            let offset = at as usize % PAGE;
            if let Some(written) =
                self.page(at).written.as_ref().filter(|w| w.0[offset / 64] >> (at % 64) & 1 != 0)
            {
                *byte = written.1[offset];
            }
        }
    }

    #[inline]
    pub fn write(&mut self, address: u64, bytes: &[u8]) {
        for (at, from, marks) in pieces(address, bytes.len()) {
            if self.page(at).written.is_none() {
                self.bytes += PAGE;
            }
            let written = self.page(at).written.get_or_insert_with(|| Box::new(([0; _], [0; _])));
            let (offset, count) = (at as usize % PAGE, (bytes.len() - from).min(64 - at as usize % 64));
            written.0[offset / 64] |= marks;
            written.1[offset..offset + count].copy_from_slice(&bytes[from..from + count]);
        }
    }

    /// Makes the stores, unless an earlier share has changed something that this one read.
    pub fn commit(self, memory: &View, committed: &mut Committed) -> bool {
        let stale = |page: &Page| {
            let earlier = committed.0.get(&page.number);
            earlier.is_some_and(|written| written.iter().zip(&page.read).any(|(a, b)| a & b != 0))
        };
        if self.pages.iter().any(stale) {
            return false;
        }
        for page in self.pages {
            let Some((marks, bytes)) = page.written.as_deref() else { continue };
            let all = committed.0.entry(page.number).or_insert([0; _]);
            all.iter_mut().zip(marks).for_each(|(all, own)| *all |= own);
            let mut end = 0;
            while end < PAGE {
                let start = run_end(marks, end, 0);
                end = run_end(marks, start, !0);
                memory.write(page.number * PAGE as u64 + start as u64, &bytes[start..end]);
            }
        }
        true
    }
}

/// The first offset from `at` whose mark is unlike those of `like`.
fn run_end(marks: &Marks, mut at: usize, like: u64) -> usize {
    while at < PAGE {
        match (marks[at / 64] ^ like) >> (at % 64) {
            0 => at = at / 64 * 64 + 64,
            unlike => return at + unlike.trailing_zeros() as usize,
        }
    }
    PAGE
}
