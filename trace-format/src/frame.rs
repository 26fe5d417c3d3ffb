//! The file's header, and the checksummed frames that follow it.

use twox_hash::XxHash3_64;

use crate::{Error, codec};

/// The format that this release writes.
pub const VERSION: u32 = 2;

/// The line ending gives away a transfer that treated the file as text.
pub(crate) const MAGIC: [u8; 8] = *b"REWARP\r\n";
pub(crate) const FILE_HEADER_LEN: usize = MAGIC.len() + 4;
pub(crate) const HEADER_LEN: usize = 40;

/// Open, so that a reader can pass over kinds that later releases add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(u32);

impl Kind {
    pub const EVENTS: Kind = Kind(1);
    pub const CHUNK: Kind = Kind(2);
    pub const CAPTURE: Kind = Kind(3);
    pub const FAULT: Kind = Kind(4);
}

pub(crate) type Key = [u8; 16];

pub(crate) fn key(first: u64, second: u64) -> Key {
    (u128::from(first) | u128::from(second) << 64).to_le_bytes()
}

/// Builds a whole frame. The payload is stored as it is when compression does not shrink it.
pub(crate) fn encode(
    kind: Kind,
    key: Key,
    payload: &[u8],
    compressor: &mut zstd::bulk::Compressor<'_>,
) -> Result<Vec<u8>, Error> {
    if payload.len() > codec::LIMIT {
        return Err(Error::TooLarge(payload.len()));
    }
    let compressed = compressor.compress(payload).ok().filter(|bytes| bytes.len() < payload.len());
    let stored = compressed.as_deref().unwrap_or(payload);
    let mut frame = Vec::with_capacity(HEADER_LEN + stored.len());
    for word in [kind.0, stored.len() as u32, payload.len() as u32] {
        frame.extend(word.to_le_bytes());
    }
    frame.extend(key);
    frame.extend(XxHash3_64::oneshot(stored).to_le_bytes());
    frame.extend((XxHash3_64::oneshot(&frame) as u32).to_le_bytes());
    frame.extend(stored);
    Ok(frame)
}

pub(crate) struct Frame<'a> {
    pub kind: Kind,
    pub key: Key,
    offset: usize,
    stored: &'a [u8],
    payload_len: usize,
    checksum: u64,
}

impl<'a> Frame<'a> {
    /// The frame at `offset`, with only its header checked. `None` if the file ends inside it.
    pub fn at(file: &'a [u8], offset: usize) -> Result<Option<Self>, Error> {
        let Some((header, rest)) = file[offset..].split_first_chunk::<HEADER_LEN>() else { return Ok(None) };
        let word = |at: usize| u32::from_le_bytes(field(header, at));
        if XxHash3_64::oneshot(&header[..36]) as u32 != word(36) || word(8) as usize > codec::LIMIT {
            return Err(damaged(offset, "a frame's header fails its checksum"));
        }
        Ok(rest.get(..word(4) as usize).map(|stored| Frame {
            kind: Kind(word(0)),
            key: field(header, 12),
            offset,
            stored,
            payload_len: word(8) as usize,
            checksum: u64::from_le_bytes(field(header, 28)),
        }))
    }

    pub fn end(&self) -> usize {
        self.offset + HEADER_LEN + self.stored.len()
    }

    pub fn payload(&self) -> Result<Vec<u8>, Error> {
        if XxHash3_64::oneshot(self.stored) != self.checksum {
            return Err(damaged(self.offset, "a frame fails its checksum"));
        }
        if self.stored.len() == self.payload_len {
            return Ok(self.stored.to_vec());
        }
        zstd::bulk::decompress(self.stored, self.payload_len).map_err(|error| damaged(self.offset, error))
    }
}

fn field<const N: usize>(header: &[u8; HEADER_LEN], at: usize) -> [u8; N] {
    std::array::from_fn(|i| header[at + i])
}

pub(crate) fn damaged(offset: usize, cause: impl ToString) -> Error {
    Error::Damaged { offset: offset as u64, cause: cause.to_string() }
}
