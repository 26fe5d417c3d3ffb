//! The file's header, and the checksummed frames that follow it.

use twox_hash::XxHash3_64;

use super::source::Source;
use crate::{Error, Position, codec, page};

/// The format that this release writes.
pub const VERSION: u32 = 4;

/// The line ending gives away a transfer that treated the file as text.
pub const MAGIC: [u8; 8] = *b"REWARP\r\n";
pub(crate) const FILE_HEADER_LEN: usize = MAGIC.len() + 4;
pub(crate) const HEADER_LEN: usize = 40;
const COMPRESSION_LEVEL: i32 = 1;
/// A frame expands to at most this many bytes, and this many more for each stored one.
const EXPANSION: (usize, usize) = (2 << 20, 1024);

/// Open, so that a reader can pass over kinds that later releases add.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Kind(u32);

impl Kind {
    pub const EVENTS: Kind = Kind(1);
    pub const CHUNK: Kind = Kind(2);
    pub const CAPTURE: Kind = Kind(3);
    pub const FAULT: Kind = Kind(4);
    pub const DIRECTORY: Kind = Kind(5);
    pub const HASH_POINT: Kind = Kind(6);
    pub const CHECKPOINT: Kind = Kind(7);
    pub const SUMMARY: Kind = Kind(8);
    pub const HOST: Kind = Kind(9);
    pub const INVOCATION: Kind = Kind(10);
    pub const RESULTS: Kind = Kind(11);
    pub const TAIL_RESULTS: Kind = Kind(12);
    pub const TRIGGER: Kind = Kind(13);
    pub const HOLE: Kind = Kind(14);
    pub const WITHHELD: Kind = Kind(15);
    pub const INPUT: Kind = Kind(16);

    /// Of a payload.
    pub fn limit(self) -> usize {
        match self {
            Kind::CHUNK | Kind::HOLE | Kind::WITHHELD => page::SIZE as usize,
            Kind::RESULTS | Kind::TAIL_RESULTS | Kind::TRIGGER | Kind::INPUT => 64 << 20,
            Kind::EVENTS | Kind::DIRECTORY | Kind::FAULT | Kind::INVOCATION => 64 << 20,
            Kind::HASH_POINT | Kind::CHECKPOINT | Kind::SUMMARY => 256 << 20,
            _ => codec::LIMIT,
        }
    }

    /// Of a payload that is stored in this many bytes, so that a small file cannot cost much time or memory. The history
    /// of a loop may compress without bound, but is decoded only on request.
    fn limit_for(self, stored_len: usize) -> usize {
        let (least, ratio) = EXPANSION;
        if self == Kind::CAPTURE { self.limit() } else { self.limit().min(least + ratio * stored_len) }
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

    /// Appends a whole frame to `out`. The payload is stored as it is when compression does not shrink it,
    /// or shrinks it more than a reader accepts.
    pub fn encode(&mut self, kind: Kind, key: Key, payload: &[u8], out: &mut Vec<u8>) {
        self.compressed.clear();
        self.compressed.reserve(zstd::compress_bound(payload.len()));
        let len = self.compressor.compress_to_buffer(payload, &mut self.compressed);
        let is_usable = len.is_ok_and(|len| len < payload.len() && payload.len() <= kind.limit_for(len));
        let stored = if is_usable { &self.compressed } else { payload };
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
    file: &'a Source,
    stored_len: usize,
    payload_len: usize,
    checksum: u64,
}

impl<'a> Frame<'a> {
    /// The frame at `offset`, with only its header checked. `None` if the file ends inside it.
    fn at(file: &'a Source, offset: usize) -> Result<Option<Self>, Error> {
        let Some(rest) = file.len.checked_sub(offset.saturating_add(HEADER_LEN)) else { return Ok(None) };
        let mut header = [0; HEADER_LEN];
        file.fill(offset, &mut header)?;
        let word = |at: usize| u32::from_le_bytes(field(&header, at));
        if XxHash3_64::oneshot(&header[..36]) as u32 != word(36) {
            return Err(damaged(offset, "a frame's header fails its checksum"));
        }
        let (kind, stored_len, payload_len) = (Kind(word(0)), word(4) as usize, word(8) as usize);
        let limit = kind.limit_for(stored_len);
        if payload_len > limit {
            let cause = format!(
                "a frame has {payload_len} bytes, and one of its kind and stored size at most {limit}"
            );
            return Err(damaged(offset, cause));
        }
        let (key, checksum) = (field(&header, 12), u64::from_le_bytes(field(&header, 28)));
        Ok((stored_len <= rest).then_some(Frame {
            kind,
            key,
            offset,
            file,
            stored_len,
            payload_len,
            checksum,
        }))
    }

    pub fn whole_at(file: &'a Source, offset: usize) -> Result<Self, Error> {
        Frame::at(file, offset)?.ok_or_else(|| damaged(offset, "the file ends inside a frame"))
    }

    pub fn end(&self) -> usize {
        self.offset + HEADER_LEN + self.stored_len
    }

    pub fn position(&self) -> Position {
        let (event, launch) = halves(self.key);
        Position { event, launch }
    }

    /// Its bytes as the file has them, if they pass their checksum.
    pub fn stored(&self) -> Result<Vec<u8>, Error> {
        let stored = self.file.read(self.offset + HEADER_LEN, self.stored_len)?;
        match XxHash3_64::oneshot(&stored) == self.checksum {
            true => Ok(stored),
            false => Err(damaged(self.offset, "a frame fails its checksum")),
        }
    }

    /// The value at the front of the payload.
    pub fn value<T: serde::de::DeserializeOwned>(&self) -> Result<T, Error> {
        codec::decode(&mut &self.payload()?[..]).map_err(|error| damaged(self.offset, error))
    }

    pub fn payload(&self) -> Result<Vec<u8>, Error> {
        let stored = self.stored()?;
        if stored.len() == self.payload_len {
            return Ok(stored);
        }
        zstd::bulk::decompress(&stored, self.payload_len).map_err(|error| damaged(self.offset, error))
    }
}

fn field<const N: usize>(header: &[u8; HEADER_LEN], at: usize) -> [u8; N] {
    std::array::from_fn(|i| header[at + i])
}

pub(crate) fn damaged(offset: usize, cause: impl ToString) -> Error {
    Error::Damaged { offset: offset as u64, cause: cause.to_string() }
}

pub(crate) fn capture_key(launch: u64, block: crate::Dim3) -> Key {
    key(launch, u64::from(block.x) | u64::from(block.y) << 32 | u64::from(block.z) << 48)
}
