//! The forms in which the driver takes code, and which of a fatbin's entries it runs.

pub mod parts;

use std::borrow::Cow;

use crate::Error;
use crate::cubin::{self, Cubin, number};

const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const FATBIN_HEADER_LEN: usize = 16;
const ENTRY_HEADER_LEN: usize = 64;
const MAX_ENTRY_LEN: usize = 1 << 30;

const KIND_PTX: u64 = 1;
const KIND_CUBIN: u64 = 2;
const FLAG_LZ4: u64 = 0x2000;
const FLAG_ZSTD: u64 = 0x8000;
const FLAG_THIS_ARCHITECTURE_ONLY: u64 = 0x10_0000;

/// The code that a device runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Code<'a> {
    Cubin(Cow<'a, [u8]>),
    Ptx(String),
}

/// The length of an image that is known only by its address. `read(offset, len)` gives its bytes, and
/// is asked for none past the end. `None` for PTX, which ends at a NUL.
pub fn image_len<'a>(read: impl Fn(usize, usize) -> &'a [u8]) -> Option<usize> {
    let starts_with = |magic: &[u8; 4]| (0..4).all(|at| read(at, 1)[0] == magic[at]);
    if starts_with(&FATBIN_MAGIC) {
        let header = read(0, FATBIN_HEADER_LEN);
        return Some((number(header, 6, 2) + number(header, 8, 8)) as usize);
    }
    starts_with(&object::elf::ELFMAG).then(|| cubin::file_len(read))
}

/// What the driver runs on a device of compute capability `sm`: the nearest machine code of the same
/// major version, or else the newest PTX that is not too new.
pub fn code_for(image: &[u8], sm: u32) -> Result<Code<'_>, Error> {
    if image.starts_with(&object::elf::ELFMAG) {
        return match Cubin::parse(image)?.sm {
            built if built / 10 == sm / 10 && built <= sm => Ok(Code::Cubin(image.into())),
            built => Err(Error::NoCode { sm, offered: format!("sm_{built}") }),
        };
    }
    if !image.starts_with(&FATBIN_MAGIC) {
        return Ok(Code::Ptx(text(image)));
    }
    let entries = entries(image)?;
    let best = entries.iter().filter(|entry| entry.runs_on(sm)).rev().max_by_key(|entry| entry.preference());
    let offered = || entries.iter().map(Entry::target).collect::<Vec<_>>().join(", ");
    best.ok_or_else(|| Error::NoCode { sm, offered: offered() })?.code()
}

/// Everything that the image holds, oldest architecture first, with each one's compute capability.
/// PTX that stands alone gets 0.
pub fn all_code(image: &[u8]) -> Result<Vec<(u32, Code<'_>)>, Error> {
    if image.starts_with(&object::elf::ELFMAG) {
        return Ok(vec![(Cubin::parse(image)?.sm, Code::Cubin(image.into()))]);
    }
    if !image.starts_with(&FATBIN_MAGIC) {
        return Ok(vec![(0, Code::Ptx(text(image)))]);
    }
    let mut entries = entries(image)?;
    let packed = entries.iter().filter(|entry| entry.flags & (FLAG_LZ4 | FLAG_ZSTD) != 0);
    if packed.map(|entry| entry.unpacked_len).sum::<usize>() > MAX_ENTRY_LEN {
        return Err(Error::Fatbin("its entries are larger than 1 GiB together"));
    }
    entries.sort_by_key(|entry| entry.sm);
    entries.iter().map(|entry| Ok((entry.sm, entry.code()?))).collect()
}

struct Entry<'a> {
    is_cubin: bool,
    sm: u32,
    flags: u64,
    /// With its header.
    whole: &'a [u8],
    stored: &'a [u8],
    unpacked_len: usize,
}

impl<'a> Entry<'a> {
    fn runs_on(&self, sm: u32) -> bool {
        match self.flags & FLAG_THIS_ARCHITECTURE_ONLY {
            0 => self.sm <= sm && (!self.is_cubin || self.sm / 10 == sm / 10),
            _ => self.sm == sm,
        }
    }

    fn preference(&self) -> (bool, u32, u64) {
        (self.is_cubin, self.sm, self.flags & FLAG_THIS_ARCHITECTURE_ONLY)
    }

    fn target(&self) -> String {
        format!("{}_{}", if self.is_cubin { "sm" } else { "compute" }, self.sm)
    }

    fn code(&self) -> Result<Code<'a>, Error> {
        let unpacked = if self.flags & FLAG_ZSTD != 0 {
            zstd::bulk::decompress(self.stored, self.unpacked_len).ok().map(Cow::Owned)
        } else if self.flags & FLAG_LZ4 != 0 {
            lz4_flex::block::decompress(self.stored, self.unpacked_len).ok().map(Cow::Owned)
        } else {
            Some(Cow::Borrowed(self.stored))
        };
        let bytes = unpacked.ok_or(Error::Fatbin("an entry does not decompress"))?;
        Ok(if self.is_cubin { Code::Cubin(bytes) } else { Code::Ptx(text(&bytes)) })
    }
}

fn entries(fatbin: &[u8]) -> Result<Vec<Entry<'_>>, Error> {
    let cut_short = || Error::Fatbin("it is shorter than its headers say");
    let header = fatbin.get(..FATBIN_HEADER_LEN).ok_or_else(cut_short)?;
    let body = fatbin.get(number(header, 6, 2) as usize..).ok_or_else(cut_short)?;
    let mut rest = body.get(..number(header, 8, 8) as usize).ok_or_else(cut_short)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let header = rest.get(..ENTRY_HEADER_LEN).ok_or_else(cut_short)?;
        let header_len = (number(header, 4, 4) as usize).max(ENTRY_HEADER_LEN);
        let payload =
            rest.get(header_len..).and_then(|after| after.split_at_checked(number(header, 8, 8) as usize));
        let (mut stored, after) = payload.ok_or_else(cut_short)?;
        let (kind, flags, unpacked_len) =
            (number(header, 0, 2), number(header, 40, 8), number(header, 56, 8));
        if flags & (FLAG_LZ4 | FLAG_ZSTD) != 0 {
            stored = stored.get(..number(header, 16, 4) as usize).ok_or_else(cut_short)?;
            if unpacked_len > MAX_ENTRY_LEN as u64 {
                return Err(Error::Fatbin("an entry is larger than 1 GiB"));
            }
        }
        if matches!(kind, KIND_PTX | KIND_CUBIN) {
            let (sm, unpacked_len) = (number(header, 28, 4) as u32, unpacked_len as usize);
            let whole = &rest[..rest.len() - after.len()];
            entries.push(Entry { is_cubin: kind == KIND_CUBIN, sm, flags, whole, stored, unpacked_len });
        }
        rest = after;
    }
    Ok(entries)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').to_owned()
}
