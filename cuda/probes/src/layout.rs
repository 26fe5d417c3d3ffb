//! Lays out tables and stubs, and points the code at the recorded addresses.

use std::collections::HashMap;
use std::ops::Range;

use rewarp_image::cubin::{Cubin, Relocation, RelocationKind, instructions};
use rewarp_isa::sass::Flow;
use rewarp_isa::sass::encode::{self as op, Is, LEN, Op, PT};
use rewarp_trace::Module;

use crate::attributes::{Layout, relisted};
use crate::elf::Editor;
use crate::guard::InstructionContext;
use crate::kernel::{Site, is_kernel, relocations_by_section};
use crate::record::{MIN_REGISTERS, Probes};
use crate::{Error, Kernel, Log, Pass, Plan};

/// The instruction cache reads ahead, so code ends with at least this many instructions of padding.
const PADDING: usize = 16;

fn code_sections(cubin: &Cubin<'_>) -> impl Iterator<Item = usize> {
    (0..cubin.sections.len()).filter(|&section| cubin.sections[section].name.starts_with(".text."))
}

/// The cubin as it must be loaded to replay `module`. Its code finds variables at their recorded
/// addresses, and function pointers have their recorded values, which each indirect call translates.
pub fn place(cubin: &[u8], module: &Module) -> Result<Vec<u8>, Error> {
    let cubin = Cubin::parse(cubin)?;
    let placement = Placement::new(&cubin, module, HashMap::new());
    let mut editor = placement.editor_with_constants();
    for section in code_sections(&cubin) {
        let mut function = Function::new(&placement, section, 1);
        function.lay_untouched(0);
        function.store(&mut editor, 0);
    }
    Ok(editor.finish())
}

impl Kernel<'_> {
    /// The cubin with `plan`'s probes in it, placed at `module`'s addresses.
    pub fn probe(&self, module: &Module, plan: &Plan) -> Result<Vec<u8>, Error> {
        self.probe_for(Pass::Log, module, plan)
    }

    pub fn probe_for(&self, pass: Pass<'_>, module: &Module, plan: &Plan) -> Result<Vec<u8>, Error> {
        self.rewrite(&[], module, Probes { sm: self.cubin.sm, plan, pass })
    }

    /// [`Kernel::probe`] for this kernel and others of its cubin at once, so that one run of a tool can check them
    /// all. If there are others, each kernel must be [self-contained](Kernel::is_self_contained).
    pub fn probe_along_with(&self, others: &[Self], module: &Module, plan: &Plan) -> Result<Vec<u8>, Error> {
        assert!(others.iter().all(|other| other.is_self_contained() && self.is_self_contained()));
        self.rewrite(others, module, Probes { sm: self.cubin.sm, plan, pass: Pass::Log })
    }

    fn rewrite(&self, others: &[Self], module: &Module, probes: Probes<'_>) -> Result<Vec<u8>, Error> {
        let mut editor = Placement::new(&self.cubin, module, HashMap::new()).editor_with_constants();
        for kernel in std::iter::once(self).chain(others) {
            lay_kernel(kernel, module, probes, &mut editor)?;
        }
        Ok(editor.finish())
    }
}

fn lay_kernel(kernel: &Kernel, module: &Module, probes: Probes, editor: &mut Editor) -> Result<(), Error> {
    let (cubin, plan) = (&kernel.cubin, probes.plan);
    let second_tables =
        kernel.sections.iter().map(|&(section, _)| (section, cubin.sections[section].data.len()));
    let placement = Placement::new(cubin, module, second_tables.collect());
    let prologue = probes.choosing(kernel.launches_itself);
    for (nth, (section, sites)) in kernel.sections.iter().enumerate() {
        let mut function = Function::new(&placement, *section, 1 + usize::from(prologue.is_some()));
        let second = function.original.len();
        let start = prologue.clone().filter(|_| nth == 0).map(|prologue| {
            let start = function.emit(prologue);
            function.emit_branch(op::branch().when(0, false), second);
            start
        });
        function.lay_probed(0, kernel, sites.clone(), probes, plan.log.as_ref())?;
        if let Some(start) = start {
            function.code[0] = function.branch(op::branch(), 0, start);
        }
        match probes.of_second_copy() {
            _ if prologue.is_none() => {}
            Some(probes) => function.lay_probed(second, kernel, sites.clone(), probes, None)?,
            None => function.lay_untouched(second),
        }
        function.store(editor, MIN_REGISTERS);
    }
    if kernel.launches_kernels {
        // They are not the launch in focus, so in functions that they share with it they run the second copy.
        for section in code_sections(cubin).filter(|section| !placement.second_tables.contains_key(section)) {
            let mut function =
                Function { is_outsider: prologue.is_some(), ..Function::new(&placement, section, 1) };
            function.lay_untouched(0);
            function.store(editor, 0);
        }
    }
    Ok(())
}

/// Where the recorded run had a module's symbols.
struct Placement<'a> {
    cubin: &'a Cubin<'a>,
    relocations: HashMap<usize, Vec<Relocation>>,
    /// By name, each with whether it is `__constant__`.
    variables: HashMap<&'a str, (u64, bool)>,
    /// Symbols with their addresses.
    functions: Vec<(usize, u64)>,
    knows_all_functions: bool,
    /// For each section that has a second table, its offset.
    second_tables: HashMap<usize, usize>,
}

impl<'a> Placement<'a> {
    fn new(cubin: &'a Cubin<'a>, module: &'a Module, second_tables: HashMap<usize, usize>) -> Self {
        let taken = cubin.address_taken_functions();
        let recorded =
            |symbol: usize| module.functions.iter().find(|it| it.name == cubin.symbols[symbol].name);
        let functions: Vec<_> =
            taken.iter().filter_map(|&symbol| Some((symbol, recorded(symbol)?.address))).collect();
        Placement {
            cubin,
            relocations: relocations_by_section(cubin),
            variables: module.variables.iter().map(|it| (&*it.name, (it.span.start, it.constant))).collect(),
            knows_all_functions: functions.len() == taken.len(),
            functions,
            second_tables,
        }
    }

    /// The recorded value of a relocation, unless it is the driver's to fill in.
    fn resolve(&self, relocation: Relocation) -> Option<u64> {
        let symbol = &self.cubin.symbols[relocation.symbol];
        let address = if symbol.is_function {
            // With an addend it is a return address, which never leaves the thread.
            self.functions.iter().find(|(known, _)| *known == relocation.symbol && relocation.addend == 0)?.1
        } else {
            // Other kinds give a constant's offset in its bank.
            let is_address = |&&(_, constant): &&(u64, bool)| {
                !constant || relocation.kind == RelocationKind::GENERIC_ADDRESS
            };
            self.variables.get(symbol.name).filter(is_address)?.0
        };
        relocation.kind.takes_address().then(|| address.wrapping_add_signed(relocation.addend))
    }

    fn editor_with_constants(&self) -> Editor<'a> {
        let mut editor = Editor::new(self.cubin);
        for (index, section) in
            self.cubin.sections.iter().enumerate().filter(|(_, it)| it.name.starts_with(".nv.constant"))
        {
            let Some(relocations) = self.relocations.get(&index) else { continue };
            let (mut data, mut left) = (section.data.to_vec(), Vec::new());
            for &relocation in relocations {
                let word = data.get_mut(relocation.offset as usize..).and_then(<[u8]>::first_chunk_mut);
                match word.zip(self.resolve(relocation)) {
                    Some((word, value)) => {
                        *word = u64::from_le_bytes(*word).wrapping_add(value).to_le_bytes()
                    }
                    None => left.push(relocation),
                }
            }
            editor.replace(index, &data);
            editor.replace_relocations(index, &left);
        }
        editor
    }
}

/// One code section, being rewritten. Places in it count instructions, and a copy is named by the place
/// of its table.
struct Function<'a> {
    placement: &'a Placement<'a>,
    section: usize,
    original: Vec<Op>,
    original_relocations: HashMap<usize, Vec<Relocation>>,
    code: Vec<Op>,
    relocations: Vec<Relocation>,
    copies: Vec<Layout>,
    /// It belongs to a kernel that the probed one launches.
    is_outsider: bool,
}

impl<'a> Function<'a> {
    fn new(placement: &'a Placement<'a>, section: usize, copies: usize) -> Self {
        let original = instructions(placement.cubin.sections[section].data).collect::<Vec<_>>();
        let mut original_relocations = HashMap::<_, Vec<_>>::new();
        for &relocation in placement.relocations.get(&section).into_iter().flatten() {
            original_relocations.entry(relocation.offset as usize / LEN).or_default().push(relocation);
        }
        let code = vec![op::nop(); original.len() * copies];
        Function {
            placement,
            section,
            original,
            original_relocations,
            code,
            relocations: Vec::new(),
            copies: Vec::new(),
            is_outsider: false,
        }
    }

    /// Gives the place of the first one.
    fn emit(&mut self, ops: impl IntoIterator<Item = Op>) -> usize {
        let start = self.code.len();
        self.code.extend(ops);
        start
    }

    fn branch(&self, branch: Op, at: usize, to: usize) -> Op {
        branch.with_target(self.placement.cubin.sm, at * LEN, (to * LEN) as i64)
    }

    fn emit_branch(&mut self, branch: Op, to: usize) {
        self.code.push(self.branch(branch, self.code.len(), to));
    }

    /// Leaves a relocation for the driver. Calls and returns of the second copy stay in second copies.
    fn relocate(&mut self, at: usize, table: usize, mut relocation: Relocation) {
        let symbol = &self.placement.cubin.symbols[relocation.symbol];
        // A kernel is never called: naming it gives the descriptor that launches it.
        let is_call =
            || !relocation.kind.takes_address() && !is_kernel(self.placement.cubin, relocation.symbol);
        let is_control = symbol.is_function && (relocation.addend != 0 || is_call());
        let second_table = symbol.section.and_then(|section| self.placement.second_tables.get(&section));
        if let Some(&offset) = second_table.filter(|_| is_control && (table > 0 || self.is_outsider)) {
            relocation.addend += offset as i64;
        }
        self.relocations
            .push(Relocation { offset: (at * LEN) as u64 + relocation.offset % LEN as u64, ..relocation });
    }

    /// Original instruction `index`, as it must be at place `at`, apart from a relative target.
    fn moved(&mut self, index: usize, at: usize, table: usize) -> Op {
        let mut moved = self.original[index];
        for relocation in self.original_relocations.get(&index).cloned().unwrap_or_default() {
            match (relocation.kind, self.placement.resolve(relocation)) {
                (RelocationKind::LOW_HALF, Some(value)) => moved = moved.with_immediate(value as u32),
                (RelocationKind::HIGH_HALF, Some(value)) => {
                    moved = moved.with_immediate((value >> 32) as u32)
                }
                _ => self.relocate(at, table, relocation),
            }
        }
        moved
    }

    fn may_loop(&self, index: usize, site: &Site) -> bool {
        let (sm, at) = (self.placement.cubin.sm, index * LEN);
        matches!(site.decoded.flow, Flow::TableBranch | Flow::Jump)
            || site.decoded.flow == Flow::Branch && self.original[index].target(sm, at) <= at as i64
    }

    fn translated_call_register(&self, index: usize) -> Option<u8> {
        self.original[index].absolute_call_register().filter(|_| !self.placement.functions.is_empty())
    }

    /// An indirect call that knows functions by their recorded addresses. The caller has set the return
    /// address already, and expects no predicate to survive. Gives the place of the original call.
    fn emit_translated_call(&mut self, index: usize, register: u8, table: usize) -> usize {
        let (call, placement) = (self.original[index], self.placement);
        let (guard, value) = call.guard();
        self.emit([op::settle()]);
        let past_call = self.code.len() + 2 * placement.functions.len() + 2;
        self.emit_branch(op::branch().when(guard, !value), past_call);
        let kind =
            if placement.cubin.sm < 90 { RelocationKind::CALL_SM80 } else { RelocationKind::CALL_SM90 };
        for &(symbol, address) in &placement.functions {
            self.emit([op::test(0, register, Is::Equal, address as u32, PT)]);
            let at = self.emit([op::call_absolute().when(0, true)]);
            self.relocate(at, table, Relocation { offset: 0, kind, symbol, addend: 0 });
        }
        self.emit([call.when(PT, true)])
    }

    /// A copy whose table is the code itself.
    fn lay_untouched(&mut self, table: usize) {
        let mut places: Vec<_> = (table..table + self.original.len()).collect();
        for (index, place) in places.iter_mut().enumerate() {
            let slot = table + index;
            self.code[slot] = match self.translated_call_register(index) {
                None => self.moved(index, slot, table),
                Some(register) => {
                    let stub = self.code.len();
                    *place = self.emit_translated_call(index, register, table);
                    self.emit_branch(op::branch(), slot + 1);
                    self.branch(op::branch(), slot, stub)
                }
            };
        }
        self.copies.push(Layout { table, places });
    }

    /// A copy with a stub for each instruction.
    fn lay_probed(
        &mut self,
        table: usize,
        kernel: &Kernel<'_>,
        sites: Range<usize>,
        probes: Probes<'_>,
        log: Option<&Log>,
    ) -> Result<(), Error> {
        let (sm, placement, first, count) = (probes.sm, self.placement, sites.start, sites.len());
        let sites = &kernel.sites[sites];
        let around = InstructionContext {
            section_len: count * LEN,
            assert_slot: kernel.assert_slot,
            launches_kernels: kernel.launches_kernels,
            functions: placement.knows_all_functions.then_some(&placement.functions),
        };
        let (mut stubs, mut branches, mut resumes) = (Vec::new(), Vec::new(), Vec::new());
        let (mut unlogged, mut places) = (0, Vec::new());
        for (index, site) in sites.iter().enumerate() {
            stubs.push(self.code.len());
            if index == unlogged {
                // Nothing may come between the parts of a collective, so all its taps come first.
                let len = sites[index..].iter().take_while(|it| it.continues_collective()).count();
                for (nth, site) in (index..).zip(&sites[index..]).take(len + 1) {
                    self.emit(probes.pass_before(first + nth, site, self.may_loop(nth, site)));
                }
            }
            if let Some(log) = log.filter(|_| site.is_logged_before()) {
                let repeats = self.may_loop(index, site) || matches!(site.decoded.flow, Flow::Call { .. });
                if repeats && matches!(probes.pass, Pass::Stream { .. }) {
                    self.emit(probes.pace(log));
                }
                self.emit(probes.before(log, first + index, site));
            }
            if let Some(guard) = probes.plan.guard.as_ref().filter(|_| !site.in_collective) {
                self.emit(probes.guard(guard, log, first + index, site, &around));
            }

            let at = self.code.len();
            places.push(if let Some(register) = self.translated_call_register(index) {
                self.emit_translated_call(index, register, table)
            } else if site.decoded.flow == Flow::OwnAddress {
                self.emit_branch(op::branch(), table + index);
                table + index
            } else if site.must_not_overlap {
                let product = finishing_soon(self.original[index], site, sm).closing_group();
                self.emit([op::fence_for_products(), product, op::wait_for_products()]) + 1
            } else {
                let moved = finishing_soon(self.moved(index, at, table), site, sm);
                let target = self.original[index].target(sm, index * LEN);
                self.code.push(match site.decoded.flow {
                    _ if self.original_relocations.contains_key(&index) => moved,
                    Flow::Branch => {
                        branches.push((at, index, target));
                        moved
                    }
                    Flow::TableBranch
                    | Flow::Call { relative: true, .. }
                    | Flow::Return { relative: true } => {
                        moved.with_target(sm, at * LEN, target + (table * LEN) as i64)
                    }
                    _ => moved,
                });
                at
            });
            // Control comes back from these through the next slot, with their results still to be logged.
            if site.calls_driver || site.decoded.flow == Flow::OwnAddress {
                resumes.push((index + 1, self.code.len()));
            }
            if site.continues_collective() {
                continue;
            }

            self.emit([op::settle()]);
            // A matrix product takes a fixed time, but more than two instructions can stall for.
            self.emit(site.decoded.is_matrix_product().then(op::settle));
            if site.checks_stack && site.decoded.flow == Flow::Next {
                // The stack then overflows where it does in a plain run, and not into the probes' memory.
                let (guard, value) = self.original[index].guard();
                let floor = site.writes.first().map_or(op::RZ, |register| register.number());
                self.emit([op::add(floor, floor, probes.plan.extra_stack).when(guard, value)]);
            }
            for (done, site) in (first + unlogged..).zip(&sites[unlogged..=index]) {
                if let Some(log) = log.filter(|_| site.is_logged_after()) {
                    self.emit(probes.after(log, done, site));
                }
                self.emit(probes.pass_after(done, site));
            }
            unlogged = index + 1;
        }

        for (at, index, target) in branches {
            let stub = usize::try_from(target).ok().and_then(|target| stubs.get(target / LEN));
            let stub =
                stub.ok_or_else(|| Error::Instruction(kernel.code.instructions[first + index].text.clone()))?;
            self.code[at] = self.branch(self.code[at], at, *stub);
        }
        for (index, stub) in stubs.into_iter().enumerate().chain(resumes).filter(|&(index, _)| index < count)
        {
            self.code[table + index] = match sites[index].decoded.flow {
                Flow::OwnAddress => finishing_soon(self.original[index], &sites[index], sm),
                _ => self.branch(op::branch(), table + index, stub),
            };
        }
        self.copies.push(Layout { table, places });
        Ok(())
    }

    fn store(mut self, editor: &mut Editor<'_>, registers: usize) {
        if self.code.len() > self.original.len() {
            self.code.resize((self.code.len() + PADDING).next_multiple_of(8), op::nop());
        } else if self.original_relocations.is_empty() {
            return;
        }
        let bytes: Vec<u8> = self.code.iter().flat_map(|op| op.0.to_le_bytes()).collect();
        editor.replace_code(self.section, &bytes, registers);
        editor.replace_relocations(self.section, &self.relocations);
        let cubin = self.placement.cubin;
        let name = cubin.sections[self.section].name.replacen(".text.", ".nv.info.", 1);
        if let Some(info) = cubin.section_named(&name) {
            editor.replace(info, &relisted(cubin.sections[info].data, &self.copies));
        }
    }
}

/// The instruction, changed so that an [`op::settle`] after it waits until it has read and written its
/// registers.
fn finishing_soon(instruction: Op, site: &Site, sm: u32) -> Op {
    let instruction = instruction.without_reuse();
    match site.decoded.flow {
        Flow::Next if site.decoded.waits_for_products() => instruction.waiting_for_all().stalling_long(),
        Flow::Next | Flow::Barrier if site.writes.is_empty() && site.decoded.reads_late(sm) => {
            instruction.signalling_read().stalling_long()
        }
        Flow::Next if !site.writes.is_empty() && site.is_slow => {
            instruction.signalling_write().stalling_long()
        }
        Flow::Next | Flow::OwnAddress => instruction.stalling_long(),
        _ => instruction,
    }
}
