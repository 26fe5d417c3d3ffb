//! Which functions a kernel of a cubin may reach.
//!
//! No one source tells it for every toolkit. Before CUDA 12.4 the call graph is often missing, or leaves out what
//! the driver supplies; from then on optimised code calls the driver with no relocation. So all sources are joined.

use std::collections::{BTreeSet, HashMap};

use rewarp_isa::sass::Op;

use crate::cubin::{Cubin, attributes, instructions, number};

/// Lists the symbols that the driver supplies to a function.
const ATTRIBUTE_EXTERNS: u8 = 0x0f;

/// The symbols of a kernel, of the functions that it may call, and of the kernels that it may launch.
pub(crate) fn callees(cubin: &Cubin<'_>, kernel: &str) -> BTreeSet<usize> {
    let table = cubin.data_of(cubin.section_named(".nv.callgraph")).chunks_exact(8);
    let pairs: Vec<_> =
        table.map(|pair| (number(pair, 0, 4) as usize, number(pair, 4, 4) as usize)).collect();
    // It has parts, each headed by a pair that starts with 0: direct calls, functions whose address is taken,
    // and functions that make indirect calls.
    let part = |index| pairs.split(|pair| pair.0 == 0).nth(index).unwrap_or_default().iter();
    let mut named = named_functions(cubin);
    let mut pointed_to = cubin.address_taken_functions();
    pointed_to.extend(part(2).map(|pair| pair.0));

    let (mut found, mut pending) = (BTreeSet::new(), Vec::from_iter(cubin.function_named(kernel)));
    while let Some(caller) = pending.pop() {
        let Some(symbol) = cubin.symbols.get(caller).filter(|_| found.insert(caller)) else { continue };
        pending.extend(part(1).filter(|pair| pair.0 == caller).map(|pair| pair.1));
        pending.extend(symbol.section.and_then(|section| named.remove(&section)).unwrap_or_default());
        let mut code = instructions(cubin.data_of(symbol.section));
        if !pointed_to.is_empty()
            && (part(3).any(|pair| pair.0 == caller) || code.any(|it| it.absolute_call_register().is_some()))
        {
            pending.extend(std::mem::take(&mut pointed_to));
        }
    }
    found
}

/// The instructions of all [`callees`].
pub(crate) fn reachable_code(cubin: &Cubin<'_>, kernel: &str) -> impl Iterator<Item = Op> {
    callees(cubin, kernel).into_iter().flat_map(|it| instructions(cubin.data_of(cubin.symbols[it].section)))
}

/// By section, the functions that its relocations or its attributes name.
fn named_functions(cubin: &Cubin<'_>) -> HashMap<usize, Vec<usize>> {
    let mut named = HashMap::<_, Vec<_>>::new();
    for (section, relocation) in cubin.relocations().filter(|(_, it)| cubin.symbols[it.symbol].is_function) {
        named.entry(section).or_default().push(relocation.symbol);
    }
    for info in cubin.sections.iter().filter(|section| section.name.starts_with(".nv.info.")) {
        for (_, at) in attributes(info.data).filter(|(kind, _)| *kind == ATTRIBUTE_EXTERNS) {
            let symbols = info.data[at].chunks_exact(4).map(|symbol| number(symbol, 0, 4) as usize);
            named.entry(info.info as usize).or_default().extend(symbols);
        }
    }
    named
}
