//! Changes a cubin's sections. One that grows moves to the end of the file, which the driver accepts.

use rewarp_image::cubin::{
    ATTRIBUTE_REGISTER_COUNT, Cubin, Relocation, SECTION_HEADER_LEN, SECTION_REL, SECTION_RELA,
    SECTION_SYMBOLS, attributes, number,
};

/// A field's offset and length.
type Field = (usize, usize);
const FILE_SECTION_TABLE: Field = (0x28, 8);
const FILE_SECTION_COUNT: Field = (0x3c, 2);
const FILE_NAMES_SECTION: Field = (0x3e, 2);
const NAME: Field = (0, 4);
const KIND: Field = (4, 4);
const FLAGS: Field = (8, 8);
const OFFSET: Field = (24, 8);
const SIZE: Field = (32, 8);
const LINK: Field = (40, 4);
const INFO: Field = (44, 4);
/// In a code section of older cubins, the top byte of `INFO`.
const REGISTER_COUNT: Field = (47, 1);
const ALIGNMENT: Field = (48, 8);
const ENTRY_SIZE: Field = (56, 8);
const FLAG_INFO_IS_SECTION: usize = 0x40;
const SYMBOL_LEN: usize = 24;
const EXTENDED_COUNT: usize = 0xff00;

fn get(bytes: &[u8], (at, len): Field) -> usize {
    number(bytes, at, len) as usize
}

fn put(bytes: &mut [u8], (at, len): Field, value: usize) {
    bytes[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
}

/// Little-endian.
pub fn words_of(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect()
}

pub struct Editor<'a> {
    cubin: &'a Cubin<'a>,
    bytes: Vec<u8>,
    headers: Vec<[u8; SECTION_HEADER_LEN]>,
    /// Found by its type, since ptxas 12.0 to 12.2 writes wrong links to it.
    symbols: usize,
}

impl<'a> Editor<'a> {
    pub fn new(cubin: &'a Cubin<'a>) -> Self {
        let table = &cubin.bytes[get(cubin.bytes, FILE_SECTION_TABLE)..];
        let headers = table.as_chunks().0[..cubin.sections.len()].to_vec();
        let symbols = cubin.sections.iter().position(|it| it.kind == SECTION_SYMBOLS).unwrap_or(0);
        Editor { cubin, bytes: cubin.bytes.to_vec(), headers, symbols }
    }

    fn data(&mut self, section: usize) -> &mut [u8] {
        let (offset, size) = (get(&self.headers[section], OFFSET), get(&self.headers[section], SIZE));
        self.bytes.get_mut(offset..offset.saturating_add(size)).unwrap_or_default()
    }

    pub fn replace(&mut self, section: usize, data: &[u8]) {
        if let Some(old) = self.data(section).get_mut(..data.len()) {
            old.copy_from_slice(data);
        } else {
            self.bytes.resize(self.bytes.len().next_multiple_of(1024), 0);
            put(&mut self.headers[section], OFFSET, self.bytes.len());
            self.bytes.extend(data);
        }
        put(&mut self.headers[section], SIZE, data.len());
    }

    /// Replaces a function's code, and lets it use at least `registers` registers.
    pub fn replace_code(&mut self, section: usize, code: &[u8], registers: usize) {
        self.replace(section, code);
        let symbol = get(&self.headers[section], INFO) & 0xff_ffff;
        if let Some(entry) = self.data(self.symbols).get_mut(symbol * SYMBOL_LEN..(symbol + 1) * SYMBOL_LEN) {
            put(entry, (16, 8), code.len());
        }
        if (1..registers).contains(&get(&self.headers[section], REGISTER_COUNT)) {
            put(&mut self.headers[section], REGISTER_COUNT, registers);
        }
        let Some(info) = self.cubin.section_named(".nv.info") else { return };
        let counts = attributes(self.cubin.sections[info].data)
            .filter(|(kind, at)| *kind == ATTRIBUTE_REGISTER_COUNT && at.len() == 8);
        for (_, at) in counts {
            let value = &mut self.data(info)[at];
            if get(value, (0, 4)) == symbol {
                put(value, (4, 4), get(value, (4, 4)).max(registers));
            }
        }
    }

    /// Like ptxas, it uses the form with no addend before sm_90, where it can.
    pub fn replace_relocations(&mut self, section: usize, relocations: &[Relocation]) {
        for (kind, prefix, entry_size) in [(SECTION_REL, ".rel", 16), (SECTION_RELA, ".rela", 24)] {
            let belongs = |it: &&Relocation| (kind == SECTION_REL) == (it.addend == 0 && self.cubin.sm < 90);
            let entries = relocations.iter().filter(belongs).flat_map(|it| {
                let words = [it.offset, u64::from(it.kind.0) | (it.symbol as u64) << 32, it.addend as u64];
                words.into_iter().flat_map(u64::to_le_bytes).take(entry_size)
            });
            let entries: Vec<u8> = entries.collect();
            let mut tables = self.cubin.sections.iter();
            match tables.position(|table| table.kind == kind && table.info as usize == section) {
                Some(table) => self.replace(table, &entries),
                None if entries.is_empty() => {}
                None => {
                    let table = self.add_relocation_table(section, kind, prefix, entry_size);
                    self.replace(table, &entries);
                }
            }
        }
    }

    fn add_relocation_table(&mut self, section: usize, kind: u32, prefix: &str, entry_size: usize) -> usize {
        let names_section = match get(&self.bytes, FILE_NAMES_SECTION) {
            0xffff => get(&self.headers[0], LINK),
            index => index,
        };
        let names = self.data(names_section).to_vec();
        let name = format!("{prefix}{}\0", self.cubin.sections[section].name);
        self.replace(names_section, &[&names, name.as_bytes()].concat());
        let mut header = [0; SECTION_HEADER_LEN];
        for (field, value) in [
            (NAME, names.len()),
            (KIND, kind as usize),
            (FLAGS, FLAG_INFO_IS_SECTION),
            (LINK, self.symbols),
            (INFO, section),
            (ALIGNMENT, 8),
            (ENTRY_SIZE, entry_size),
        ] {
            put(&mut header, field, value);
        }
        self.headers.push(header);
        self.headers.len() - 1
    }

    /// The section table goes last, since the driver takes the file's length from it.
    pub fn finish(mut self) -> Vec<u8> {
        let (table, count) = (self.bytes.len().next_multiple_of(8), self.headers.len());
        self.bytes.resize(table, 0);
        put(&mut self.bytes, FILE_SECTION_TABLE, table);
        put(&mut self.bytes, FILE_SECTION_COUNT, if count < EXTENDED_COUNT { count } else { 0 });
        if count >= EXTENDED_COUNT {
            put(&mut self.headers[0], SIZE, count);
        }
        self.bytes.extend(self.headers.as_flattened());
        self.bytes
    }
}
