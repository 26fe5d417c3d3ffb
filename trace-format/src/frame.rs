//! The file's header, and the checksummed frames that follow it.

use twox_hash::XxHash3_64;

use crate::{Error, Position, codec, page};

/// The format that this release writes.
pub const VERSION: u32 = 3;

/// The line ending gives away a transfer that treated the file as text.
pub(crate) const MAGIC: [u8; 8] = *b"REWARP\r\n";
pub(crate) const FILE_HEADER_LEN: usize = MAGIC.len() + 4;
pub(crate) const HEADER_LEN: usize = 40;
const COMPRESSION_LEVEL: i32 = 1;

/// Open, so that a reader can pass over kinds that later releases add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(u32);

impl Kind {
    pub const EVENTS: Kind = Kind(1);
    pub const CHUNK: Kind = Kind(2);
    pub const CAPTURE: Kind = Kind(3);
    pub const FAULT: Kind = Kind(4);
    pub const DIRECTORY: Kind = Kind(5);
    pub const CUT: Kind = Kind(6);
    pub const CHECKPOINT: Kind = Kind(7);
    pub const SUMMARY: Kind = Kind(8);
    pub const HOST: Kind = Kind(9);

    /// Of a payload.
    pub fn limit(self) -> usize {
        match self {
            Kind::CHUNK => page::SIZE as usize,
            Kind::EVENTS | Kind::DIRECTORY | Kind::FAULT => 64 << 20,
            Kind::CUT | Kind::CHECKPOINT | Kind::SUMMARY => 256 << 20,
            _ => codec::LIMIT,
        }
    }
}

pub(crate) type Key = [u8; 16];

pub(crate) fn key(first: u64, second: u64) -> Key {
    (u128::from(first) | u128::from(second) << 64).to_le_bytes()
}

pub(crate) fn position_key(at: Position) -> Key {
    key(at.event, at.launch)
}

pub(crate) fn halves(key: Key) -> (u64, u64) {
    let both = u128::from_le_bytes(key);
    (both as u64, (both >> 64) as u64)
}

pub(crate) struct Encoder {
    compressor: zstd::bulk::Compressor<'static>,
    compressed: Vec<u8>,
}

impl Encoder {
    pub fn new() -> std::io::Result<Self> {
        Ok(Encoder { compressor: zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?, compressed: Vec::new() })
    }

    /// Appends a whole frame to `out`. The payload is stored as it is when compression does not shrink it.
    pub fn encode(&mut self, kind: Kind, key: Key, payload: &[u8], out: &mut Vec<u8>) {
        self.compressed.clear();
        self.compressed.reserve(zstd::compress_bound(payload.len()));
        let len = self.compressor.compress_to_buffer(payload, &mut self.compressed);
        let stored = if len.is_ok_and(|len| len < payload.len()) { &self.compressed } else { payload };
        let start = out.len();
        for word in [kind.0, stored.len() as u32, payload.len() as u32] {
            out.extend(word.to_le_bytes());
        }
        out.extend(key);
        out.extend(XxHash3_64::oneshot(stored).to_le_bytes());
        out.extend((XxHash3_64::oneshot(&out[start..]) as u32).to_le_bytes());
        out.extend_from_slice(stored);
    }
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
    fn at(file: &'a [u8], offset: usize) -> Result<Option<Self>, Error> {
        let Some((header, rest)) = file.get(offset..).and_then(<[u8]>::split_first_chunk) else {
            return Ok(None);
        };
        let word = |at: usize| u32::from_le_bytes(field(header, at));
        if XxHash3_64::oneshot(&header[..36]) as u32 != word(36) {
            return Err(damaged(offset, "a frame's header fails its checksum"));
        }
        let (len, limit) = (word(8) as usize, Kind(word(0)).limit());
        if len > limit {
            return Err(damaged(
                offset,
                format!("a frame has {len} bytes, and one of its kind at most {limit}"),
            ));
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

    pub fn whole_at(file: &'a [u8], offset: usize) -> Result<Self, Error> {
        Frame::at(file, offset)?.ok_or_else(|| damaged(offset, "the file ends inside a frame"))
    }

    pub fn end(&self) -> usize {
        self.offset + HEADER_LEN + self.stored.len()
    }

    pub fn position(&self) -> Position {
        let (event, launch) = halves(self.key);
        Position { event, launch }
    }

    pub fn check(&self) -> Result<(), Error> {
        match XxHash3_64::oneshot(self.stored) == self.checksum {
            true => Ok(()),
            false => Err(damaged(self.offset, "a frame fails its checksum")),
        }
    }

    /// The value at the front of the payload.
    pub fn value<T: serde::de::DeserializeOwned>(&self) -> Result<T, Error> {
        codec::decode(&mut &self.payload()?[..]).map_err(|error| damaged(self.offset, error))
    }

    pub fn payload(&self) -> Result<Vec<u8>, Error> {
        self.check()?;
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
