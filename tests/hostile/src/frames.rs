//! A trace with no lengths, checksums or compression, so that a change to it reaches what lies behind them.
//!
//! Frames are parted by [`MARK`]. Each is its kind as a byte, its key, its payload's length if it is compressed or
//! else 0, and its stored bytes. Chunks stay compressed, since a directory lists their lengths.

use twox_hash::XxHash3_64;

const MARK: &[u8] = b"\nFRAME";
const FILE_HEADER_LEN: usize = 12;
const HEADER_LEN: usize = 40;
const CHUNK: u8 = 2;

fn plain_frame(kind: u8, key: &[u8], packed_from: u32, stored: &[u8]) -> Vec<u8> {
    [&[kind], key, &packed_from.to_le_bytes(), stored, MARK].concat()
}

/// `file` is an intact trace.
pub fn unseal(file: &[u8]) -> Vec<u8> {
    let (mut rest, mut plain) = (&file[FILE_HEADER_LEN..], Vec::new());
    while let Some((header, after)) = rest.split_first_chunk::<HEADER_LEN>() {
        let word = |at: usize| u32::from_le_bytes(header[at..at + 4].try_into().unwrap());
        let (kind, key, len) = (header[0], &header[12..28], word(8));
        let (stored, after) = after.split_at(word(4) as usize);
        plain.extend(match kind {
            _ if word(4) == len => plain_frame(kind, key, 0, stored),
            CHUNK => plain_frame(kind, key, len, stored),
            _ => plain_frame(kind, key, 0, &zstd::bulk::decompress(stored, len as usize).unwrap()),
        });
        rest = after;
    }
    plain
}

pub fn seal(mut plain: &[u8]) -> Vec<u8> {
    let mut file = [b"REWARP\r\n", &rewarp_trace::VERSION.to_le_bytes()[..]].concat();
    while let Some((&[kind, ref key @ .., a, b, c, d], rest)) = plain.split_first_chunk::<21>() {
        let end = (0..rest.len()).find(|&at| rest[at] == MARK[0] && rest[at..].starts_with(MARK));
        let stored = &rest[..end.unwrap_or(rest.len())];
        let len = Some(u32::from_le_bytes([a, b, c, d])).filter(|&len| len > 0);
        let words =
            [kind.into(), stored.len() as u32, len.unwrap_or(stored.len() as u32)].map(u32::to_le_bytes);
        let header = [words.as_flattened(), key, &XxHash3_64::oneshot(stored).to_le_bytes()].concat();
        file.extend([&header[..], &(XxHash3_64::oneshot(&header) as u32).to_le_bytes(), stored].concat());
        plain = rest.get(stored.len() + MARK.len()..).unwrap_or_default();
    }
    file
}
