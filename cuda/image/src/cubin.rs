//! A cubin's sections, symbols, relocations and attributes.

use std::collections::BTreeSet;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::{FileHeader, SectionHeader, Sym};
use rewarp_isa::sass::Op;

use crate::Error;

pub const SECTION_HEADER_LEN: usize = 64;
pub const SECTION_SYMBOLS: u32 = 2;
pub const SECTION_RELA: u32 = 4;
pub const SECTION_REL: u32 = 9;
const SECTION_NOBITS: u32 = 8;
const SYMBOL_FUNCTION: u8 = 2;
const SYMBOL_SECTION: u8 = 3;
const ATTRIBUTE_PARAMETER: u8 = 0x17;
const ATTRIBUTE_LARGE_PARAMETER: u8 = 0x45;
pub const ATTRIBUTE_REGISTER_COUNT: u8 = 0x2f;

pub struct Cubin<'a> {
    pub bytes: &'a [u8],
    /// Compute capability as `major * 10 + minor`.
    pub sm: u32,
    pub sections: Vec<Section<'a>>,
    pub symbols: Vec<Symbol<'a>>,
}

pub struct Section<'a> {
    pub name: &'a str,
    pub kind: u32,
    /// For relocations, the section that they apply to. For code, its function's symbol in the low 24 bits.
    pub info: u32,
    pub data: &'a [u8],
}

pub struct Symbol<'a> {
    pub name: &'a str,
    pub is_function: bool,
    /// `None` for what the driver supplies, such as `vprintf`.
    pub section: Option<usize>,
    pub value: u64,
    pub size: u64,
}

/// An `R_CUDA_*` number. Open, so that kinds without a name here are carried along unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RelocationKind(pub u32);

impl RelocationKind {
    pub const ADDRESS: Self = Self(2);
    pub const GENERIC_ADDRESS: Self = Self(4);
    /// Half of an address, in bits 32 to 63 of an instruction.
    pub const LOW_HALF: Self = Self(0x38);
    pub const HIGH_HALF: Self = Self(0x39);
    pub const CALL_SM80: Self = Self(0x3a);
    pub const CALL_SM90: Self = Self(0x4b);

    /// Whether it makes the symbol's address a value that the program holds.
    pub fn takes_address(self) -> bool {
        [Self::ADDRESS, Self::GENERIC_ADDRESS, Self::LOW_HALF, Self::HIGH_HALF].contains(&self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation {
    pub offset: u64,
    pub kind: RelocationKind,
    /// A valid index into [`Cubin::symbols`].
    pub symbol: usize,
    pub addend: i64,
}

impl Section<'_> {
    /// Of a table of relocations: each with its bytes. Their symbols are not checked.
    pub(crate) fn relocation_entries(&self) -> impl Iterator<Item = (&[u8], Relocation)> {
        let entries = self.data.chunks_exact(if self.kind == SECTION_RELA { 24 } else { 16 });
        entries.map(|entry| {
            let (offset, kind) = (number(entry, 0, 8), RelocationKind(number(entry, 8, 4) as u32));
            let (symbol, addend) =
                (number(entry, 12, 4) as usize, number(entry, 16, entry.len() - 16) as i64);
            (entry, Relocation { offset, kind, symbol, addend })
        })
    }
}

impl<'a> Cubin<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Error> {
        let header = FileHeader64::<LE>::parse(bytes)?;
        let table = header.sections(LE, bytes)?;
        let name = |raw| str::from_utf8(raw).map_err(|_| Error::Cubin("a name is not UTF-8".into()));
        let mut sections = Vec::new();
        for (index, section) in table.iter().enumerate() {
            let raw = object::bytes_of(section);
            sections.push(Section {
                name: if index == 0 { "" } else { name(table.section_name(LE, section)?)? },
                kind: number(raw, 4, 4) as u32,
                info: number(raw, 44, 4) as u32,
                // NVIDIA's own section types include some that take no room in the file.
                data: section.data(LE, bytes).unwrap_or_default(),
            });
        }
        let symbol_table = table.symbols(LE, bytes, object::elf::SHT_SYMTAB)?;
        let mut symbols = Vec::new();
        for (index, symbol) in symbol_table.enumerate() {
            let kind = object::bytes_of(symbol)[4] & 0xf;
            let section = symbol_table.symbol_section(LE, symbol, index)?.map(|section| section.0);
            symbols.push(Symbol {
                name: if kind == SYMBOL_SECTION { "" } else { name(symbol_table.symbol_name(LE, symbol)?)? },
                is_function: kind == SYMBOL_FUNCTION,
                section: section.filter(|&section| section < sections.len()),
                value: symbol.st_value(LE),
                size: symbol.st_size(LE),
            });
        }
        // From ABI version 8 the architecture is in the second byte of the flags.
        let sm = number(bytes, if bytes[8] >= 8 { 49 } else { 48 }, 1) as u32;
        Ok(Cubin { bytes, sm, sections, symbols })
    }

    pub fn section_named(&self, name: &str) -> Option<usize> {
        self.sections.iter().position(|section| section.name == name)
    }

    /// Empty for no section.
    pub fn data_of(&self, section: Option<usize>) -> &'a [u8] {
        section.map_or(&[], |index| self.sections[index].data)
    }

    /// The symbol of a function that the cubin defines.
    pub fn function_named(&self, name: &str) -> Option<usize> {
        self.symbols
            .iter()
            .position(|symbol| symbol.is_function && symbol.section.is_some() && symbol.name == name)
    }

    /// Their names. Only a kernel has a bank of parameters.
    pub fn kernels(&self) -> impl Iterator<Item = &'a str> {
        self.sections.iter().filter_map(|section| section.name.strip_prefix(".nv.constant0."))
    }

    /// The `__device__` and `__constant__` variables and string literals, and whether each is constant.
    pub fn variables(&self) -> impl Iterator<Item = (&Symbol<'a>, bool)> {
        self.symbols.iter().filter(|symbol| symbol.size > 0 && !symbol.name.is_empty()).filter_map(|symbol| {
            match self.sections[symbol.section?].name {
                ".nv.global" | ".nv.global.init" => Some((symbol, false)),
                ".nv.constant3" => Some((symbol, true)),
                _ => None,
            }
        })
    }

    /// Each relocation, with the section that it applies to.
    pub fn relocations(&self) -> impl Iterator<Item = (usize, Relocation)> {
        self.relocation_tables()
            .flat_map(|table| self.entries_of(table).map(|relocation| (table.info as usize, relocation)))
    }

    /// Their links to the symbol table are never read, since ptxas 12.0 to 12.2 writes wrong ones.
    pub(crate) fn relocation_tables(&self) -> impl Iterator<Item = &Section<'a>> {
        let tables = self.sections.iter().filter(|table| matches!(table.kind, SECTION_REL | SECTION_RELA));
        tables.filter(|table| (table.info as usize) < self.sections.len())
    }

    pub(crate) fn entries_of(&self, table: &Section<'a>) -> impl Iterator<Item = Relocation> {
        table
            .relocation_entries()
            .map(|(_, it)| it)
            .filter(|relocation| relocation.symbol < self.symbols.len())
    }

    /// The symbols of functions whose absolute address is held in code or data. Code that was
    /// optimised as a whole program has none: its function pointers are offsets.
    pub fn address_taken_functions(&self) -> BTreeSet<usize> {
        let loaded = |section: &Section<'_>| {
            [".text.", ".nv.global", ".nv.constant"].iter().any(|p| section.name.starts_with(p))
        };
        let taken = self.relocations().filter(|(section, relocation)| {
            let symbol = &self.symbols[relocation.symbol];
            let is_entry = symbol.is_function && symbol.section.is_some() && relocation.addend == 0;
            is_entry && relocation.kind.takes_address() && loaded(&self.sections[*section])
        });
        taken.map(|(_, relocation)| relocation.symbol).collect()
    }

    /// Where each of a kernel's parameters lies in the parameter bytes.
    pub fn parameters(&self, kernel: &str) -> Option<Vec<Range<usize>>> {
        let info = self.sections[self.section_named(&format!(".nv.info.{kernel}"))?].data;
        let mut parameters = Vec::new();
        for (attribute, at) in attributes(info).filter(|(_, at)| at.len() == 12) {
            let value = &info[at];
            let size = match attribute {
                ATTRIBUTE_PARAMETER => number(value, 8, 4) >> 18,
                ATTRIBUTE_LARGE_PARAMETER => number(value, 8, 2),
                _ => continue,
            };
            let offset = number(value, 6, 2) as usize;
            parameters.push(offset..offset + size as usize);
        }
        parameters.sort_by_key(|parameter| parameter.start);
        Some(parameters)
    }
}

/// Those of a code section.
pub fn instructions(code: &[u8]) -> impl Iterator<Item = Op> {
    code.as_chunks().0.iter().map(|bytes| Op(u128::from_le_bytes(*bytes)))
}

/// The attributes of an `.nv.info` section that have a value of some length, and where that value is.
pub fn attributes(info: &[u8]) -> impl Iterator<Item = (u8, Range<usize>)> {
    const SIZED: u8 = 4;
    let mut at = 0;
    std::iter::from_fn(move || {
        loop {
            let header = info.get(at..at + 4)?;
            at += 4;
            if header[0] == SIZED {
                let value = at..at + number(header, 2, 2) as usize;
                at = value.end;
                return (value.end <= info.len()).then_some((header[1], value));
            }
        }
    })
}

/// An ELF file does not state its length: it ends with whichever table or section lies last.
pub(crate) fn file_len<'a>(read: impl Fn(usize, usize) -> &'a [u8]) -> usize {
    let header = read(0, 64);
    let field = |at, len| number(header, at, len) as usize;
    let section = |index: usize| read(field(40, 8) + index * SECTION_HEADER_LEN, SECTION_HEADER_LEN);
    let count = match field(60, 2) {
        0 => number(section(0), 32, 8) as usize,
        count => count,
    };
    // Sections of shared or zeroed memory state a size that is not in the file; they are all writable.
    let stored = (1..count).map(section).filter(|section| {
        let (kind, writable) = (number(section, 4, 4) as u32, number(section, 8, 1) & 1 == 1);
        kind != SECTION_NOBITS && (kind == 1 || !writable)
    });
    let ends = stored.map(|section| (number(section, 24, 8) + number(section, 32, 8)) as usize);
    let tables = [field(40, 8) + count * SECTION_HEADER_LEN, field(32, 8) + field(54, 2) * field(56, 2)];
    ends.chain(tables).max().unwrap_or_default()
}

/// The little-endian number of `len` bytes at `at`, which the caller has checked is inside `bytes`.
pub fn number(bytes: &[u8], at: usize, len: usize) -> u64 {
    bytes[at..at + len].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
}
