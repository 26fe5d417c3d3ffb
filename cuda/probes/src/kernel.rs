//! A kernel and the functions that it may call, with what is to be logged at each instruction.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use rewarp_image::cubin::{Cubin, Relocation, instructions};
use rewarp_isa::sass::encode::{LEN, Op};
use rewarp_isa::sass::{self, Access, Flow, Register};
use rewarp_trace::history::{Code, Form, Function, Instruction, Space};

use crate::listing::Listed;
use crate::{Disassembler, Error, wgmma};

const ASSERT: &str = "__assertfail";
/// The registers that probes use.
pub const BORROWED: [u8; 6] = [2, 3, 4, 5, 6, 7];

pub struct Kernel<'a> {
    pub(crate) cubin: Arc<Cubin<'a>>,
    /// The kernel's own section comes first. Each has the range of its `sites`.
    pub(crate) sections: Vec<(usize, std::ops::Range<usize>)>,
    /// One for each of `code.instructions`.
    pub(crate) sites: Vec<Site>,
    pub(crate) code: Code,
    /// Where constant bank 4 holds the address of the driver's assert handler.
    pub(crate) assert_slot: Option<u16>,
    pub(crate) launches_kernels: bool,
    pub(crate) launches_itself: bool,
}

pub(crate) struct Site {
    pub decoded: sass::Instruction,
    pub writes: Vec<Register>,
    /// [`Site::items_after`].
    pub items: Vec<Item>,
    pub starts_function: bool,
    /// It takes a varying time to give its result.
    pub is_slow: bool,
    /// It calls code of the driver's, which has no probes.
    pub calls_driver: bool,
    pub calls_assert: bool,
    /// It reads the floor of the stack, or is the trap that a `-G` function takes when it is under it.
    pub checks_stack: bool,
    /// It lies between the two ends of a [`Flow::Collective`], or is one of them.
    pub in_collective: bool,
    /// A warpgroup's product that may go on reading or writing the registers that probes borrow.
    pub must_not_overlap: bool,
}

/// One word of a record in the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Item {
    ActiveLanes,
    /// Its low word.
    Clock,
    /// All seven, as bits.
    Predicates,
    Value(Register),
}

impl Site {
    fn items_after(&self) -> Vec<Item> {
        let (predicates, others): (Vec<_>, Vec<_>) =
            self.writes.iter().partition(|it| matches!(it, Register::Predicate(_)));
        let opening = match self.is_logged_before() {
            true if !self.decoded.accesses.is_empty() => Some(Item::Clock),
            true => None,
            false => Some(Item::ActiveLanes),
        };
        let predicates = (!predicates.is_empty()).then_some(Item::Predicates);
        opening.into_iter().chain(predicates).chain(others.into_iter().copied().map(Item::Value)).collect()
    }

    /// A step that may not come back is logged before it is taken.
    pub fn is_logged_before(&self) -> bool {
        let is_plain =
            matches!(self.decoded.flow, Flow::Next | Flow::OwnAddress) && self.decoded.accesses.is_empty();
        !is_plain && !self.in_collective
    }

    pub fn continues_collective(&self) -> bool {
        self.in_collective && !self.decoded.ends_collective()
    }

    pub fn is_logged_after(&self) -> bool {
        !self.is_logged_before() || !self.writes.is_empty() || !self.decoded.accesses.is_empty()
    }
}

impl<'a> Kernel<'a> {
    pub fn read(cubin: &'a [u8], name: &str, disassembler: &Disassembler) -> Result<Self, Error> {
        Self::read_all(cubin, &[name], disassembler)?.remove(0)
    }

    /// Several kernels of one cubin, for one run of nvdisasm.
    pub fn read_all(
        cubin: &'a [u8],
        names: &[&str],
        disassembler: &Disassembler,
    ) -> Result<Vec<Result<Self, Error>>, Error> {
        let cubin = Arc::new(Cubin::parse(cubin)?);
        if !(75..=121).contains(&cubin.sm) {
            return Err(Error::Architecture(cubin.sm));
        }
        let relocations = relocations_by_section(&cubin);
        let functions_of = |name: &&str| {
            let entry = cubin.function_named(name).ok_or_else(|| Error::NoSuchKernel((*name).into()))?;
            Ok::<_, Error>(reachable(&cubin, &relocations, entry))
        };
        let kernels: Vec<_> = names.iter().map(functions_of).collect();
        let all: BTreeSet<_> = kernels.iter().flatten().flatten().copied().collect();
        let listings = match all.is_empty() {
            true => HashMap::new(),
            false => disassembler.list(&cubin, &Vec::from_iter(all))?,
        };
        Ok(kernels.into_iter().map(|it| Self::of(cubin.clone(), &relocations, it?, &listings)).collect())
    }

    /// `functions` has the kernel first.
    fn of(
        cubin: Arc<Cubin<'a>>,
        relocations: &HashMap<usize, Vec<Relocation>>,
        functions: Vec<usize>,
        listings: &HashMap<String, Vec<Listed>>,
    ) -> Result<Self, Error> {
        let launched = launched_kernels(&cubin, relocations, &functions);
        let bank = cubin.section_named(".nv.constant4").and_then(|section| relocations.get(&section));
        let assert_slot = bank.into_iter().flatten().find(|entry| cubin.symbols[entry.symbol].name == ASSERT);
        let has_lines = cubin.section_named(".debug_line").is_some();
        let code = Code {
            form: Form::Sass { sm: cubin.sm },
            image: if has_lines { cubin.bytes.to_vec() } else { Vec::new() },
            registers: Register::table(),
            functions: Vec::new(),
            instructions: Vec::new(),
        };
        let assert_slot = assert_slot.map(|entry| entry.offset as u16);
        let has_function_pointers = !cubin.address_taken_functions().is_empty();
        let mut kernel = Kernel {
            cubin,
            sections: Vec::new(),
            sites: Vec::new(),
            code,
            assert_slot,
            launches_kernels: !launched.is_empty(),
            launches_itself: launched.contains(&functions[0]),
        };
        for function in functions {
            let symbol = &kernel.cubin.symbols[function];
            let Some(section) = symbol.section else { continue };
            let listing = listings.get(kernel.cubin.sections[section].name).cloned().unwrap_or_default();
            let offsets = (0..kernel.cubin.sections[section].data.len()).step_by(LEN);
            let is_whole = listing.iter().map(|listed| listed.offset).eq(offsets);
            if !is_whole || listing.is_empty() {
                return Err(Error::Disassembly(format!("it left out part of {}", symbol.name)));
            }
            let relocations = relocations.get(&section).map_or(&[][..], Vec::as_slice);
            kernel.add_section(function, section, listing, relocations, has_function_pointers)?;
        }
        kernel.allow_for_neighbours();
        Ok(kernel)
    }

    /// Other blocks of a cluster are not logged. Where they may have written to this one's shared memory, the
    /// wait for them counts as a store to an unknown place.
    fn allow_for_neighbours(&mut self) {
        let sends = self.sites.iter().any(|site| site.decoded.sends_to_cluster());
        let stores = sends || self.sites.iter().any(|site| site.decoded.stores_to_generic_address());
        for site in &mut self.sites {
            if stores && site.decoded.waits_for_cluster() || sends && site.decoded.waits_for_mbarrier() {
                site.decoded.accesses.push(Access::unknown(Space::Shared));
            }
            site.items = site.items_after();
        }
    }

    /// Whether probing it changes no code but that of its own section.
    pub fn is_self_contained(&self) -> bool {
        self.sections.len() == 1 && !self.launches_kernels
    }

    pub fn code(&self) -> &Code {
        &self.code
    }

    /// Whether it calls nothing but the routines that ptxas adds for divisions and roots, which use no stack.
    pub fn has_fixed_stack(&self) -> bool {
        self.code.functions.iter().skip(1).all(|it| it.name.contains("__cuda_sm")) && !self.calls_driver()
    }

    /// Whether it calls the driver's own code, such as `printf`, whose frames the cubin does not state.
    pub fn calls_driver(&self) -> bool {
        self.sites.iter().any(|site| site.calls_driver)
    }

    fn add_section(
        &mut self,
        function: usize,
        section: usize,
        listing: Vec<Listed>,
        relocations: &[Relocation],
        has_function_pointers: bool,
    ) -> Result<(), Error> {
        let symbols = &self.cubin.symbols;
        let container = symbols[function].name;
        let inside = symbols.iter().filter(|symbol| symbol.is_function && symbol.section == Some(section));
        let starts: HashMap<_, _> = inside.map(|symbol| (symbol.value as usize, symbol.name)).collect();
        let callees: HashMap<_, _> =
            relocations.iter().map(|it| (it.offset as usize, &symbols[it.symbol])).collect();
        let all_decoded: Vec<_> =
            listing.iter().map(|listed| sass::Instruction::parse(&listed.text)).collect();
        let ops: Vec<_> = instructions(self.cubin.sections[section].data).collect();
        let signalling = all_decoded.iter().zip(&ops).filter(|(_, op): &(_, &Op)| op.signals_write());
        let slow: HashSet<_> = signalling.map(|(decoded, _)| decoded.mnemonic().to_owned()).collect();

        let first = self.sites.len();
        let (mut in_collective, arrivals) = (false, wgmma::arrivals(&all_decoded, &ops, self.cubin.sm));
        for (Listed { offset, text }, mut decoded) in listing.into_iter().zip(all_decoded) {
            let mut writes = std::mem::take(&mut decoded.writes);
            let must_not_overlap = decoded.is_asynchronous_product()
                && (decoded.multiplies_registers()
                    || writes.iter().any(|it| BORROWED.map(Register::General).contains(it)));
            let start = starts.get(&offset).copied().or((offset == 0).then_some(container));
            if let Some(symbol) = start {
                // A private copy of a callee is named `$kernel$callee`, or `callee$1`.
                let is_number = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
                let name = symbol.rsplit('$').find(|part| !is_number(part)).unwrap_or(symbol);
                self.code.functions.push(Function { name: name.into(), container: container.into() });
            }
            let outside = callees.get(&offset).filter(|callee| callee.section.is_none());
            let calls_driver = match decoded.flow {
                // Code that has absolute function pointers calls the driver directly.
                Flow::Call { relative: false, through: Some(_) } => !has_function_pointers,
                Flow::Call { .. } => outside.is_some(),
                _ => false,
            };
            let mut clobbers = Vec::new();
            if calls_driver {
                writes = vec![Register::General(4), Register::General(5)];
                clobbers = caller_saved().filter(|register| !writes.contains(register)).collect();
            } else if decoded.is_asynchronous_product() {
                clobbers = std::mem::take(&mut writes);
            }
            writes.extend(&arrivals[offset / LEN]);
            let checks_stack = match decoded.flow {
                Flow::Trap => self.sites.iter().rev().take(3).any(|site| site.checks_stack),
                _ => decoded.reads_stack_floor(),
            };
            in_collective |= decoded.flow == Flow::Collective;
            let indices =
                |registers: &[Register]| registers.iter().map(|register| register.index()).collect();
            self.code.instructions.push(Instruction {
                function: self.code.functions.len() as u32 - 1,
                offset: offset as u32,
                text,
                writes: indices(&writes),
                clobbers: indices(&clobbers),
                barrier: decoded.flow == Flow::Barrier,
            });
            let ends_collective = decoded.ends_collective();
            self.sites.push(Site {
                items: Vec::new(),
                is_slow: decoded.has_variable_latency(self.cubin.sm) || slow.contains(decoded.mnemonic()),
                starts_function: start.is_some(),
                calls_assert: calls_driver && outside.is_some_and(|callee| callee.name == ASSERT),
                decoded,
                writes,
                must_not_overlap,
                calls_driver,
                checks_stack,
                in_collective,
            });
            in_collective &= !ends_collective;
        }
        self.sections.push((section, first..self.sites.len()));
        Ok(())
    }
}

/// What a function may change without restoring it.
fn caller_saved() -> impl Iterator<Item = Register> {
    let general = [0, 3, 20, 21].into_iter().chain(4..16).map(Register::General);
    let predicates =
        (0..7).flat_map(|number| [Register::Predicate(number), Register::UniformPredicate(number)]);
    general.chain(predicates).chain((0..36).map(Register::Uniform))
}

pub(crate) fn is_kernel(cubin: &Cubin<'_>, symbol: usize) -> bool {
    let symbol = &cubin.symbols[symbol];
    symbol.is_function && cubin.kernels().any(|name| name == symbol.name)
}

/// The kernels whose descriptors these functions take, in order to launch them.
fn launched_kernels(
    cubin: &Cubin<'_>,
    relocations: &HashMap<usize, Vec<Relocation>>,
    functions: &[usize],
) -> Vec<usize> {
    let sections =
        functions.iter().filter_map(|&function| relocations.get(&cubin.symbols[function].section?));
    // With an addend, it is a return address.
    let named = sections.flatten().filter(|it| it.addend == 0).map(|it| it.symbol);
    named.collect::<HashSet<_>>().into_iter().filter(|&symbol| is_kernel(cubin, symbol)).collect()
}

/// `entry`, and a symbol for each other section whose code it may run.
fn reachable(cubin: &Cubin<'_>, relocations: &HashMap<usize, Vec<Relocation>>, entry: usize) -> Vec<usize> {
    let (mut found, mut seen) = (vec![entry], HashSet::from([cubin.symbols[entry].section]));
    let mut pointed_to = cubin.address_taken_functions();
    let mut next = 0;
    while let Some(section) = found.get(next).and_then(|&function| cubin.symbols[function].section) {
        let mut callees: Vec<_> =
            relocations.get(&section).into_iter().flatten().map(|it| it.symbol).collect();
        if instructions(cubin.sections[section].data).any(|op| op.absolute_call_register().is_some()) {
            callees.extend(std::mem::take(&mut pointed_to));
        }
        found.extend(callees.into_iter().filter(|&callee| {
            let symbol = &cubin.symbols[callee];
            symbol.is_function
                && symbol.section.is_some()
                && seen.insert(symbol.section)
                && !is_kernel(cubin, callee)
        }));
        next += 1;
    }
    found
}

pub fn relocations_by_section(cubin: &Cubin<'_>) -> HashMap<usize, Vec<Relocation>> {
    let mut sections = HashMap::<_, Vec<_>>::new();
    cubin
        .relocations()
        .for_each(|(section, relocation)| sections.entry(section).or_default().push(relocation));
    sections
}
