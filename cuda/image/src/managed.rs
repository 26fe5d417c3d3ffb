//! `__managed__` variables, and code that has them at chosen addresses instead. The variables stay in the
//! image as ordinary ones that nothing uses, so the driver allocates no managed memory.

use std::collections::HashMap;

use crate::cubin::Cubin;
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
                    let data = cubin.data_of(symbol.section).iter().skip(symbol.value as usize);
                    let initial = data.take(symbol.size as usize).copied().collect();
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
    let table = cubin.data_of(cubin.section_named(".symtab"));
    let entries = table.as_chunks::<SYMBOL_LEN>().0.iter().zip(&cubin.symbols).enumerate();
    entries.filter_map(|(index, (entry, symbol))| {
        let is_global = symbol.section.is_some_and(|it| cubin.sections[it].name.starts_with(".nv.global"));
        (is_global && entry[SYMBOL_OTHER] & OTHER_MANAGED != 0).then_some(index)
    })
}

fn in_cubin(cubin: &Cubin<'_>, addresses: &HashMap<&str, u64>) -> Result<Vec<u8>, Error> {
    let address = |symbol: usize| Some((symbol, *addresses.get(cubin.symbols[symbol].name)?));
    let placed: HashMap<_, _> = managed_symbols(cubin).filter_map(address).collect();
    let mut bytes = cubin.resolve(&placed)?;
    let table = cubin.section_named(".symtab").map_or(0, |table| cubin.offset_of(table));
    placed.keys().for_each(|symbol| bytes[table + symbol * SYMBOL_LEN + SYMBOL_OTHER] &= !OTHER_MANAGED);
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
