//! The names in an image whose addresses a recording must note, whichever form its code has.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use crate::cubin::Cubin;
use crate::ptx::{self, Operand, Space};
use crate::{Code, Error};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Inventory {
    /// Each with whether it is `__constant__`. The compiler may have dropped some that PTX lists.
    pub variables: Vec<(String, bool)>,
    pub address_taken_functions: BTreeSet<String>,
    /// Some of its code calls `malloc`.
    pub uses_heap: bool,
    /// False if no kernel has a [`crate::Variation`].
    pub may_vary: bool,
}

impl Code<'_> {
    pub fn inventory(&self) -> Result<Inventory, Error> {
        match self {
            Code::Cubin(bytes) => Ok(cubin_inventory(&Cubin::parse(bytes)?)),
            Code::Ptx(text) => ptx_inventory(&ptx::Module::parse(text.as_str())?),
        }
    }

    /// Where each of a kernel's parameters lies in the parameter bytes; `None` if there is no such kernel.
    pub fn parameters(&self, kernel: &str) -> Result<Option<Vec<Range<usize>>>, Error> {
        let range = |p: &ptx::Parameter| p.offset as usize..(p.offset + p.variable.size) as usize;
        Ok(match self {
            Code::Cubin(bytes) => Cubin::parse(bytes)?.parameters(kernel),
            Code::Ptx(text) => {
                let module = ptx::Module::parse(text.as_str())?;
                module.function(kernel).map(|kernel| kernel.parameters.iter().map(range).collect())
            }
        })
    }
}

fn cubin_inventory(cubin: &Cubin<'_>) -> Inventory {
    // Linking gives string literals of different files one name, and the driver finds only one of them. So all of
    // those are left to it.
    let mut uses = HashMap::<_, u32>::new();
    cubin.variables().for_each(|(symbol, _)| *uses.entry(symbol.name).or_default() += 1);
    let variables = cubin.variables().filter(|(symbol, _)| uses[symbol.name] == 1);
    let functions = cubin.address_taken_functions().into_iter();
    Inventory {
        may_vary: crate::variation::may_vary(cubin),
        uses_heap: cubin.symbols.iter().any(|it| it.name.ends_with("malloc") && it.section.is_none()),
        variables: variables.map(|(symbol, constant)| (symbol.name.into(), constant)).collect(),
        address_taken_functions: functions.map(|symbol| cubin.symbols[symbol].name.into()).collect(),
    }
}

fn ptx_inventory(module: &ptx::Module) -> Result<Inventory, Error> {
    let variables = module.variables.iter().filter(|it| it.is_in_global_memory() && !it.external);
    let is_callee = |function: &ptx::Function| !function.kernel && function.is_defined();

    let initializers = module.variables.iter().filter_map(|variable| variable.initializer.as_ref());
    let mut named: BTreeSet<&str> =
        initializers.flat_map(|data| &data.references).map(|to| &*to.symbol).collect();
    // Most library PTX has kernels alone, and then no body needs parsing.
    if module.functions.iter().any(is_callee) {
        for function in &module.functions {
            let moves = module.body(function)?.instructions.into_iter().filter(|it| it.opcode == "mov");
            named.extend(moves.filter_map(|it| match it.operands[..] {
                [_, Operand::Symbol(name)] => Some(name),
                _ => None,
            }));
        }
    }
    named.retain(|name| module.function(name).is_some_and(is_callee));
    Ok(Inventory {
        may_vary: true,
        uses_heap: module.function("malloc").is_some(),
        variables: variables.map(|it| (it.name.clone(), it.space == Space::Const)).collect(),
        address_taken_functions: named.into_iter().map(String::from).collect(),
    })
}
