//! `__managed__` variables, and code that has them at chosen addresses instead. The variables stay in the
//! image as ordinary ones that nothing uses, so the driver allocates no managed memory.

use std::collections::HashMap;

use crate::container::number;
use crate::cubin::{Cubin, RelocationKind, SECTION_HEADER_LEN, SECTION_REL, SECTION_RELA};
use crate::{Code, Error, ptx};

const SYMBOL_LEN: usize = 24;
const SYMBOL_OTHER: usize = 5;
const OTHER_MANAGED: u8 = 4;

#[derive(Debug, PartialEq, Eq)]
pub struct ManagedVariable {
    pub name: String,
    pub size: u64,
    /// Bytes past its end are zero.
    pub initial: Vec<u8>,
}

impl Code<'_> {
    pub fn managed_variables(&self) -> Result<Vec<ManagedVariable>, Error> {
        match self {
            Code::Cubin(bytes) => {
                let cubin = Cubin::parse(bytes)?;
                let variables = managed_symbols(&cubin).map(|index| &cubin.symbols[index]).map(|symbol| {
                    let data =
                        symbol.section.and_then(|it| cubin.sections[it].data.get(symbol.value as usize..));
                    let initial =
                        data.unwrap_or_default().iter().take(symbol.size as usize).copied().collect();
                    ManagedVariable { name: symbol.name.into(), size: symbol.size, initial }
                });
                Ok(variables.collect())
            }
            Code::Ptx(text) if !text.contains(".managed") => Ok(Vec::new()),
            Code::Ptx(text) => {
                let variables = ptx::Module::parse(text.as_str())?.variables.into_iter();
                let variables = variables.filter(|it| it.managed && !it.external).map(|it| ManagedVariable {
                    name: it.name,
                    size: it.size,
                    initial: it.initializer.map(|data| data.bytes).unwrap_or_default(),
                });
                Ok(variables.collect())
            }
        }
    }

    /// `addresses` has each of [`Code::managed_variables`], by name.
    pub fn with_managed_variables_at(&self, addresses: &HashMap<&str, u64>) -> Result<Vec<u8>, Error> {
        match self {
            Code::Cubin(bytes) => in_cubin(&Cubin::parse(bytes)?, addresses),
            Code::Ptx(text) => in_ptx(&ptx::Module::parse(text.as_str())?, addresses).map(String::into_bytes),
        }
    }
}

fn managed_symbols<'a>(cubin: &'a Cubin<'_>) -> impl Iterator<Item = usize> + 'a {
    let table = cubin.section_named(".symtab").map_or(&[][..], |table| cubin.sections[table].data);
    let entries = table.as_chunks::<SYMBOL_LEN>().0.iter().zip(&cubin.symbols).enumerate();
    entries.filter_map(|(index, (entry, symbol))| {
        let is_global = symbol.section.is_some_and(|it| cubin.sections[it].name.starts_with(".nv.global"));
        (is_global && entry[SYMBOL_OTHER] & OTHER_MANAGED != 0).then_some(index)
    })
}

/// Resolves their relocations and drops them. Nothing grows, so it is all done in place.
fn in_cubin(cubin: &Cubin<'_>, addresses: &HashMap<&str, u64>) -> Result<Vec<u8>, Error> {
    let unplaced = || Error::Cubin("a managed variable is used in a way that cannot be redirected".into());
    let header = |section: usize| number(cubin.bytes, 40, 8) as usize + section * SECTION_HEADER_LEN;
    let start = |section: usize| number(cubin.bytes, header(section) + 24, 8) as usize;
    let mut bytes = cubin.bytes.to_vec();
    let mut placed = HashMap::new();
    for symbol in managed_symbols(cubin) {
        let table = cubin.section_named(".symtab").ok_or_else(unplaced)?;
        bytes[start(table) + symbol * SYMBOL_LEN + SYMBOL_OTHER] &= !OTHER_MANAGED;
        placed.insert(symbol, *addresses.get(cubin.symbols[symbol].name).ok_or_else(unplaced)?);
    }
    for (index, table) in cubin.sections.iter().enumerate() {
        let target = cubin.sections.get(table.info as usize).filter(|it| !it.name.contains("debug"));
        let (SECTION_REL | SECTION_RELA, Some(target)) = (table.kind, target) else { continue };
        let mut kept: Vec<u8> = Vec::new();
        for entry in table.data.chunks_exact(if table.kind == SECTION_RELA { 24 } else { 16 }) {
            let Some(address) = placed.get(&(number(entry, 12, 4) as usize)) else {
                kept.extend(entry);
                continue;
            };
            let address = address.wrapping_add(number(entry, 16, entry.len() - 16)).to_le_bytes();
            let (skip, value) = match RelocationKind(number(entry, 8, 4) as u32) {
                RelocationKind::ADDRESS | RelocationKind::GENERIC_ADDRESS => (0, &address[..]),
                RelocationKind::LOW_HALF => (4, &address[..4]),
                RelocationKind::HIGH_HALF => (4, &address[4..]),
                _ => return Err(unplaced()),
            };
            let offset = (number(entry, 0, 8) as usize).saturating_add(skip);
            target.data.get(offset..offset.saturating_add(value.len())).ok_or_else(unplaced)?;
            bytes[start(table.info as usize) + offset..][..value.len()].copy_from_slice(value);
        }
        if kept.len() < table.data.len() {
            bytes[start(index)..][..kept.len()].copy_from_slice(&kept);
            bytes[header(index) + 32..][..8].copy_from_slice(&kept.len().to_le_bytes());
        }
    }
    Ok(bytes)
}

/// PTX has no absolute global addresses in brackets, so each instruction that names a variable gets a register
/// with its address. Lines keep their numbers.
fn in_ptx(module: &ptx::Module, addresses: &HashMap<&str, u64>) -> Result<String, Error> {
    const REGISTER: &str = "%managed_address";
    let (text, mut changed, mut done) = (module.text(), String::new(), 0);
    let mut instructions = Vec::new();
    for function in &module.functions {
        instructions.extend(module.body(function)?.instructions.into_iter().map(|it| it.text));
    }
    instructions.sort_by_key(|instruction| instruction.as_ptr());
    let offset = |part: &str| part.as_ptr() as usize - text.as_ptr() as usize;
    for instruction in instructions {
        let mut words = instruction.split(|c: char| !c.is_ascii_alphanumeric() && !"_$%.".contains(c));
        let Some((name, address)) = words.find_map(|word| Some((word, addresses.get(word)?))) else {
            continue;
        };
        let (start, end) = (offset(instruction), offset(instruction) + instruction.len());
        let (before, after) = (&text[start..offset(name)], &text[offset(name) + name.len()..end]);
        changed += &text[done..start];
        done = end + text[end..].find(';').map_or(0, |at| at + 1);
        changed += &match before.trim_end().ends_with('[') {
            true => format!(
                "{{ .reg .b64 {REGISTER}; mov.u64 {REGISTER}, {address}; {before}{REGISTER}{after}; }}"
            ),
            false => format!("{before}{address}{after};"),
        };
    }
    Ok((changed + &text[done..]).replace(".attribute(.managed)", ""))
}
