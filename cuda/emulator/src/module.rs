//! A loaded module: where its variables and functions are.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use rewarp_image::ptx::{self};
use rewarp_trace::{FunctionAddress, Span, Variable};

use crate::kernel::{Cache, Kernel};
use crate::layout::{FUNCTIONS, PRIVATE_HEAP, PRIVATE_HEAP_BYTES, PRIVATE_VARIABLES};
use crate::memory::Region;
use crate::{Error, Memory};

/// Where a module's symbols go.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placement<'a> {
    /// The `.global` and `.const` variables, by name; the caller maps their memory. Any that is left
    /// out is initialised in memory of the module's own, which only its kernels can reach.
    pub variables: &'a [Variable],
    /// Any function that is left out gets an address that depends only on the PTX.
    pub functions: &'a [FunctionAddress],
    /// Write the first values of `variables` now. Otherwise the caller provides them before the first
    /// launch, and the function pointers among them show what values the recorded run used.
    pub initialize: bool,
}

/// A handle: its clones are the same module.
#[derive(Clone)]
pub struct Module(pub(crate) Arc<Loaded>);

pub(crate) struct Loaded {
    pub ptx: Arc<ptx::Module>,
    pub memory: Memory,
    /// By name: the index in `ptx.variables`, and the address unless it is in shared memory or undefined.
    pub variables: HashMap<String, (usize, Option<u64>)>,
    /// By index in `ptx.functions`.
    pub kernels: Vec<Cache>,
    /// The unplaced variables.
    private: Region,
    given: Pointers,
    learned: OnceLock<Pointers>,
    heap: OnceLock<Region>,
    initialized: bool,
}

/// The values of function pointers. A function may be reached through several.
#[derive(Clone, Default)]
pub(crate) struct Pointers {
    values: HashMap<usize, u64>,
    functions: HashMap<u64, usize>,
}

impl Pointers {
    pub fn value(&self, function: usize) -> u64 {
        self.values.get(&function).copied().unwrap_or(FUNCTIONS + 16 * function as u64)
    }

    pub fn function(&self, value: u64) -> Option<usize> {
        let own = value.checked_sub(FUNCTIONS).filter(|offset| offset.is_multiple_of(16));
        self.functions.get(&value).copied().or(own.map(|offset| (offset / 16) as usize))
    }

    /// The first claim on a value stands.
    fn claim(&mut self, function: usize, value: u64) {
        if value != 0 && self.function(value).is_none() {
            self.functions.insert(value, function);
            self.values.entry(function).or_insert(value);
        }
    }
}

impl Module {
    /// Reads no function's code: a kernel and its callees are decoded when it is first used.
    pub fn load(ptx: impl Into<Arc<ptx::Module>>, memory: &Memory, at: Placement) -> Result<Module, Error> {
        let ptx: Arc<ptx::Module> = ptx.into();
        let placed: HashMap<_, _> = at.variables.iter().map(|v| (v.name.as_str(), v.span.start)).collect();
        let (mut variables, mut end) = (HashMap::new(), PRIVATE_VARIABLES);
        for (index, variable) in ptx.variables.iter().enumerate() {
            let in_memory = variable.is_in_global_memory();
            let mut address = placed.get(variable.name.as_str()).copied().filter(|_| in_memory);
            if address.is_none() && in_memory && !variable.external {
                let start = end.next_multiple_of(variable.align.max(16));
                // The bound keeps the sum from wrapping; mapping that much fails below.
                (address, end) = (Some(start), (start + variable.size).min(1 << 62));
            }
            variables.insert(variable.name.clone(), (index, address));
        }
        let mut given = Pointers::default();
        for FunctionAddress { name, address } in at.functions {
            ptx.function_index(name).into_iter().for_each(|function| given.claim(function, *address));
        }
        let loaded = Loaded {
            private: Region::zeroed(Span::between(PRIVATE_VARIABLES, end))?,
            kernels: ptx.functions.iter().map(|_| Cache::default()).collect(),
            memory: memory.clone(),
            learned: OnceLock::new(),
            heap: OnceLock::new(),
            initialized: at.initialize,
            ptx,
            variables,
            given,
        };
        for (variable, address) in loaded.variables_in_memory() {
            let bytes = loaded.first_value(variable);
            if let Some(private) = loaded.private.bytes(address, variable.size) {
                private.write(0, &bytes);
            } else if at.initialize {
                memory.fill(Span::new(address, variable.size), &[0])?;
                memory.write(address, &bytes)?;
            }
        }
        Ok(Module(Arc::new(loaded)))
    }

    pub fn ptx(&self) -> &ptx::Module {
        &self.0.ptx
    }

    /// Cheap enough to call for each launch.
    pub fn kernel(&self, name: &str) -> Result<Kernel, Error> {
        let functions = &self.0.ptx.functions;
        let index =
            self.0.ptx.function_index(name).filter(|&i| functions[i].kernel && functions[i].is_defined());
        Ok(Kernel { module: self.clone(), index: index.ok_or_else(|| Error::NoSuchKernel(name.to_owned()))? })
    }
}

impl Loaded {
    pub fn variables_in_memory(&self) -> impl Iterator<Item = (&ptx::Variable, u64)> {
        self.ptx.variables.iter().filter_map(|variable| Some((variable, self.variables[&variable.name].1?)))
    }

    fn first_value(&self, variable: &ptx::Variable) -> Vec<u8> {
        let Some(data) = &variable.initializer else { return Vec::new() };
        let mut bytes = data.bytes.clone();
        for reference in &data.references {
            let function = self.ptx.function_index(&reference.symbol).map(|index| self.given.value(index));
            let address = function.or_else(|| self.variables.get(&reference.symbol)?.1).unwrap_or(0);
            let value = u128::from(address.wrapping_add_signed(reference.addend) >> reference.shift);
            let size = usize::from(reference.size);
            bytes[reference.offset as usize..][..size].copy_from_slice(&value.to_le_bytes()[..size]);
        }
        bytes
    }

    /// Settled at the module's first launch. Optimised machine code points to a function by an offset
    /// into a table, not by its address, and only recorded memory shows those offsets.
    pub fn pointers(&self) -> &Pointers {
        if self.initialized {
            return &self.given;
        }
        self.learned.get_or_init(|| {
            let mut variables: Vec<_> = self.variables_in_memory().collect();
            // A vtable never changes, while the program may have pointed another variable elsewhere.
            variables.sort_by_key(|(variable, _)| !variable.name.starts_with("_ZTV"));
            let mut pointers = Pointers::default();
            for (variable, address) in variables {
                for reference in variable.initializer.iter().flat_map(|data| &data.references) {
                    let mut held = [0; 8];
                    if let Some(function) = self.ptx.function_index(&reference.symbol)
                        && reference.shift == 0
                        && self.memory.read(address.wrapping_add(reference.offset), &mut held).is_ok()
                        && !pointers.values.contains_key(&function)
                        && !self.given.functions.contains_key(&u64::from_le_bytes(held))
                    {
                        pointers.claim(function, u64::from_le_bytes(held));
                    }
                }
            }
            self.given.values.iter().for_each(|(&function, &value)| pointers.claim(function, value));
            pointers
        })
    }

    /// The regions at reserved addresses that this module's launches see.
    pub fn private_regions(&self, with_heap: bool) -> Vec<Region> {
        let heap =
            || self.heap.get_or_init(|| Region::small(PRIVATE_HEAP, PRIVATE_HEAP_BYTES as usize)).clone();
        [Some(self.private.clone()), with_heap.then(heap)].into_iter().flatten().collect()
    }
}
