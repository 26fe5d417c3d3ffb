//! Debug sections with their references resolved.
//!
//! Every function and variable of an image is at address 0 of a section of its own. To tell them apart,
//! each gets a number, its *anchor*, which goes in the upper half of the addresses that point into it.

use std::collections::{HashMap, HashSet};

use gimli::{EndianSlice, LittleEndian};

use super::Error;
use crate::cubin::{Cubin, SECTION_REL, Symbol, attributes, number};

pub(super) type Reader<'a> = EndianSlice<'a, LittleEndian>;

#[derive(Default)]
pub(super) struct Sections {
    pub bytes: HashMap<String, Vec<u8>>,
    /// By section, the offsets of the 8-byte fields that hold an anchored address.
    pub anchored: HashMap<String, Vec<usize>>,
    /// The entries of the functions that lie inside another's section, as addresses.
    pub inner_functions: Vec<u64>,
    /// The address of a kernel's first parameter.
    pub parameter_base: u64,
    anchors: Vec<String>,
    anchor_numbers: HashMap<String, u64>,
}

impl Sections {
    pub fn of_cubin(bytes: &[u8]) -> Result<Self, Error> {
        let cubin = Cubin::parse(bytes)?;
        let (mut sections, mut kept) = (Sections::default(), HashSet::new());
        for (index, section) in cubin.sections.iter().enumerate() {
            let name = section.name;
            if name.starts_with(".nv.info.") && sections.parameter_base == 0 {
                sections.parameter_base = parameter_base(section.data).unwrap_or(0);
            }
            let wanted = name.starts_with(".debug_") || name.starts_with(".nv_debug_");
            if !wanted || name == ".debug_frame" || sections.bytes.contains_key(name) {
                continue;
            }
            if sections.bytes.values().map(Vec::len).sum::<usize>() > bytes.len() {
                return Err(Error::Malformed("its sections overlap"));
            }
            sections.bytes.insert(name.to_owned(), section.data.to_vec());
            kept.insert(index);
        }
        for table in cubin.relocation_tables().filter(|table| kept.contains(&(table.info as usize))) {
            let name = cubin.sections[table.info as usize].name;
            for relocation in cubin.entries_of(table) {
                // R_CUDA_32 and R_CUDA_64, then their forms for generic addresses.
                let size = match relocation.kind.0 {
                    1 | 3 => 4,
                    2 | 4 => 8,
                    _ => continue,
                };
                let address = sections.address_of(&cubin, &cubin.symbols[relocation.symbol]);
                let addend = match table.kind {
                    SECTION_REL => sections.field(name, relocation.offset, size)?,
                    _ => relocation.addend as u64,
                };
                sections.patch(name, relocation.offset, size, address.wrapping_add(addend))?;
            }
        }
        for symbol in cubin.symbols.iter().filter(|symbol| symbol.is_function && symbol.value > 0) {
            let entry = sections.address_of(&cubin, symbol);
            sections.inner_functions.push(entry);
        }
        Ok(sections)
    }

    fn address_of(&mut self, cubin: &Cubin<'_>, symbol: &Symbol<'_>) -> u64 {
        match symbol.section.map_or("", |index| cubin.sections[index].name) {
            name if let Some(container) = name.strip_prefix(".text.") => {
                self.anchor(container).wrapping_add(symbol.value)
            }
            name if name.contains("debug") || name.starts_with(".nv.shared") => symbol.value,
            _ => self.anchor(symbol.name),
        }
    }

    /// The address that stands for the start of this function or variable.
    pub fn anchor(&mut self, name: &str) -> u64 {
        let number = self.anchor_numbers.entry(name.to_owned()).or_insert_with(|| {
            self.anchors.push(name.to_owned());
            self.anchors.len() as u64
        });
        *number << 32
    }

    /// What an anchored address points into, and how far.
    pub fn locate(&self, address: u64) -> Option<(&str, u32)> {
        Some((self.anchors.get(((address >> 32) as usize).checked_sub(1)?)?, address as u32))
    }

    pub fn field(&mut self, section: &str, offset: u64, size: usize) -> Result<u64, Error> {
        Ok(number(self.field_bytes(section, offset, size)?, 0, size))
    }

    pub fn patch(&mut self, section: &str, offset: u64, size: usize, value: u64) -> Result<(), Error> {
        self.field_bytes(section, offset, size)?.copy_from_slice(&value.to_le_bytes()[..size]);
        if size == 8 && self.locate(value).is_some() {
            self.anchored.entry(section.to_owned()).or_default().push(offset as usize);
        }
        Ok(())
    }

    fn field_bytes(&mut self, section: &str, offset: u64, size: usize) -> Result<&mut [u8], Error> {
        let rest = self.bytes.get_mut(section).and_then(|bytes| bytes.get_mut(offset as usize..));
        let field = rest.and_then(|rest| rest.get_mut(..size)).filter(|_| size <= 8);
        field.ok_or(Error::Malformed("a reference lies outside its section"))
    }

    /// A section that the image lacks is empty.
    pub fn reader(&self, name: &str) -> Reader<'_> {
        EndianSlice::new(self.bytes.get(name).map_or(&[], Vec::as_slice), LittleEndian)
    }

    /// The string at this offset of `.debug_str`.
    pub fn string(&self, offset: u64) -> Option<String> {
        let strings = gimli::DebugStr::from(self.reader(".debug_str"));
        Some(strings.get_str(gimli::DebugStrOffset(offset as usize)).ok()?.to_string_lossy().into_owned())
    }
}

/// From a kernel's `EIATTR_PARAM_CBANK`: a symbol, then the parameters' offset and size in the bank.
fn parameter_base(info: &[u8]) -> Option<u64> {
    const PARAM_CBANK: u8 = 0x0a;
    let (_, at) = attributes(info).find(|(kind, at)| *kind == PARAM_CBANK && at.len() >= 6)?;
    Some(number(info, at.start + 4, 2))
}
