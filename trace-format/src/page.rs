//! The page hash. The GPU computes the same function (`cuda/driver/src/hash.ptx`).

use crate::Span;

/// Pages begin at multiples of this; a span's first and last page may be shorter.
pub const SIZE: u64 = 64 << 10;

/// The hash of a page of zeros, of any length.
pub const ZERO_HASH: u64 = 0;

pub fn pages_of(spans: &[Span]) -> impl Iterator<Item = Span> {
    spans.iter().flat_map(|span| span.pieces(SIZE))
}

/// A sum of mixed words, so that threads can add their shares in any order. It finds accidental
/// changes; it is no defence against an adversary.
pub fn hash(page: &[u8]) -> u64 {
    let (words, tail) = page.as_chunks::<8>();
    let mut last = [0; 8];
    last[..tail.len()].copy_from_slice(tail);
    let terms =
        words.iter().chain([&last]).zip(1..).map(|(word, place)| mix(u64::from_le_bytes(*word), place));
    terms.fold(0, u64::wrapping_add)
}

fn mix(word: u64, place: u64) -> u64 {
    if word == 0 {
        return 0;
    }
    let mut x = word ^ place.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    x = (x ^ (x >> 32)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 32)
}
