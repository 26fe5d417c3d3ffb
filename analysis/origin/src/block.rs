//! One block's history, as steps that read and write values.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;

use rewarp_history::{AccessIndex, Timeline, WARP_SIZE, Write};
use rewarp_image::cubin::Cubin;
use rewarp_image::debug::Line;
use rewarp_isa::dataflow::{Condition, DecodedInstruction, Special, decoded_instructions};
use rewarp_replayer::Window;
use rewarp_trace::history::{Access, AccessKind, Code, Form, Function, Instruction, Space, Thread};
use rewarp_trace::{KernelId, Launch, Module, Span, Trace};

use crate::arrays::Array;
use crate::local_arrays::{self, Frame};
use crate::shared_arrays;
use crate::value::Value;
use crate::{Result, SourceLine};

/// Stores are indexed by units of memory of this size.
const UNIT: u64 = 16;
/// One for each thread of a block.
const MAX_RIVALS: usize = 1024;

/// What all launches of a kernel share.
pub struct Program {
    checked: Rc<rewarp_history::Program>,
    pub decoded_instructions: Vec<DecodedInstruction>,
    /// For machine code: each `__constant__` variable's offset in its bank, and its recorded place.
    pub constants: Vec<(u64, Span)>,
    shared_arrays: OnceCell<Vec<Array>>,
    frames: OnceCell<BTreeMap<u32, Frame>>,
}

impl Deref for Program {
    type Target = rewarp_history::Program;

    fn deref(&self) -> &Self::Target {
        &self.checked
    }
}

impl Program {
    pub fn new(code: &Code, trace: &Trace, kernel: KernelId) -> Result<Program> {
        let module = trace.catalog().module(trace.catalog().kernel(kernel).module);
        Ok(Program {
            checked: Rc::new(rewarp_history::Program::new(code.clone())?),
            decoded_instructions: decoded_instructions(code),
            constants: constants(code, trace, module).unwrap_or_default(),
            shared_arrays: OnceCell::new(),
            frames: OnceCell::new(),
        })
    }

    pub fn frames(&self) -> &BTreeMap<u32, Frame> {
        self.frames.get_or_init(|| local_arrays::frames(self))
    }

    pub fn shared_arrays(&self) -> &[Array] {
        self.shared_arrays.get_or_init(|| shared_arrays::declared(self.code()).unwrap_or_default())
    }

    /// Of these lines, the first outside the toolkit's headers, or else the first.
    pub fn first_own(&self, mut lines: impl Iterator<Item = Line> + Clone) -> Option<Line> {
        lines.clone().find(|&line| self.is_own(Some(line))).or_else(|| lines.next())
    }

    pub fn source_line(&self, line: Line) -> SourceLine {
        SourceLine { path: self.info.files()[line.file].path.clone(), number: line.number }
    }
}

fn constants(code: &Code, trace: &Trace, module: &Module) -> Option<Vec<(u64, Span)>> {
    let Form::Sass { sm } = code.form else { return None };
    module.variables.iter().find(|it| it.constant)?;
    let image = trace.bytes(&module.image).ok()?;
    let rewarp_image::Code::Cubin(bytes) = rewarp_image::code_for(&image, sm).ok()? else { return None };
    let cubin = Cubin::parse(&bytes).ok()?;
    let placed = cubin.variables().filter_map(|(symbol, _)| {
        Some((symbol.value, module.variables.iter().find(|it| it.constant && it.name == symbol.name)?.span))
    });
    Some(placed.collect())
}

pub struct Block {
    history: rewarp_history::Block,
    pub label: String,
    pub program: Rc<Program>,
    stores: OnceCell<AccessIndex>,
    shared_arrays: OnceCell<Vec<Array>>,
}

impl Deref for Block {
    type Target = rewarp_history::Block;

    fn deref(&self) -> &Self::Target {
        &self.history
    }
}

/// A step of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct At {
    pub step: u32,
    pub rank: u32,
}

/// When memory is looked at.
#[derive(Clone, Copy)]
pub enum When {
    /// The thread is about to make this step.
    Before(At),
    /// By this step's own load or atomic.
    During(At),
    End,
}

/// What a history says of the store that some bytes came from.
pub enum Writer<'a> {
    Store {
        rank: u32,
        access: &'a Access,
        has_rival: bool,
    },
    /// The block did not store there, or what it stored has been overwritten from outside.
    None,
}

/// The bytes of an access that lie in `span`, if they are known.
pub fn bytes_of(access: &Access, span: Span) -> Option<&[u8]> {
    let start = span.start.checked_sub(access.span.filter(|whole| whole.covers(span))?.start)?;
    access.value.as_ref()?.get(start as usize..(start + span.len) as usize)
}

/// The slots of calls lie in local memory.
fn storage(space: Space) -> Space {
    if space == Space::Parameter { Space::Local } else { space }
}

impl Block {
    pub fn new(window: Window, launch: Launch, label: String, program: Rc<Program>) -> Result<Block> {
        let placement = (window.lead, window.first_step);
        let history = rewarp_history::Block::new(program.checked.clone(), window.capture, launch, placement)?;
        Ok(Block { history, label, program, stores: OnceCell::new(), shared_arrays: OnceCell::new() })
    }

    pub fn shared_arrays(&self) -> &[Array] {
        self.shared_arrays.get_or_init(|| self.place_shared_arrays())
    }

    pub fn code(&self) -> &Code {
        self.program.code()
    }

    pub fn threads(&self) -> &[Thread] {
        &self.capture.history.threads
    }

    fn of(&self, at: At) -> Timeline<'_> {
        self.timeline(at.rank as usize)
    }

    pub fn thread(&self, rank: u32) -> &Thread {
        &self.threads()[rank as usize]
    }

    pub fn last_step(&self, rank: u32) -> Option<At> {
        Some(At { rank, step: (self.threads().get(rank as usize)?.steps.len() as u32).checked_sub(1)? })
    }

    pub fn index(&self, at: At) -> u32 {
        self.thread(at.rank).steps[at.step as usize]
    }

    pub fn instruction(&self, at: At) -> &Instruction {
        &self.code().instructions[self.index(at) as usize]
    }

    pub fn decoded(&self, at: At) -> &DecodedInstruction {
        &self.program.decoded_instructions[self.index(at) as usize]
    }

    pub fn function(&self, at: At) -> &Function {
        self.program.function(self.index(at))
    }

    pub fn accesses(&self, at: At) -> &[Access] {
        self.of(at).accesses(at.step..at.step + 1)
    }

    /// The call that this step is inside.
    pub fn caller(&self, at: At) -> Option<At> {
        Some(At { step: self.of(at).activation(at.step).call()?, ..at })
    }

    pub fn depth(&self, at: At) -> u32 {
        self.of(at).activation(at.step).depth
    }

    /// This step, and the calls around it.
    pub fn frames(&self, at: At) -> impl Iterator<Item = At> + Clone {
        std::iter::successors(Some(at), |&at| self.caller(at))
    }

    /// The innermost of those that is in the program's own source.
    pub fn own_frame(&self, at: At) -> At {
        let is_own = |&at: &At| self.program.lines(self.index(at)).any(|it| self.program.is_own(Some(it)));
        self.frames(at).find(is_own).unwrap_or(at)
    }

    pub fn line(&self, at: At) -> Option<Line> {
        self.program.first_own(self.frames(at).flat_map(|at| self.program.lines(self.index(at))))
    }

    /// The write that gave a register the value that it has at this step.
    pub fn definition(&self, at: At, register: u32) -> Option<Write> {
        self.of(at).visible_writes(register, at.step).find(|write| self.ran(At { step: write.step, ..at }))
    }

    /// Its low 64 bits.
    pub fn register(&self, at: At, register: u32) -> Option<u64> {
        Some(self.of(at).value(register, at.step)? as u64)
    }

    /// What a step left in one of its instruction's `writes`.
    pub fn result(&self, at: At, slot: u16) -> Option<u64> {
        Some(self.of(at).result(*self.instruction(at).writes.get(usize::from(slot))?, at.step)? as u64)
    }

    pub fn holds(&self, at: At, condition: Condition) -> Option<bool> {
        Some((self.register(at, condition.register)? != 0) != condition.negated)
    }

    /// Unless its guard was false.
    pub fn ran(&self, at: At) -> bool {
        self.decoded(at).guard.is_none_or(|guard| self.holds(at, guard) != Some(false))
    }

    /// The step at which another lane of the warp ran this instruction together with this thread.
    pub fn partner(&self, at: At, lane: u32) -> Option<At> {
        let lanes = WARP_SIZE as u32;
        let rank = Some(at.rank / lanes * lanes + lane % lanes)
            .filter(|&it| (it as usize) < self.threads().len())?;
        Some(At { rank, step: self.of(at).partner(at.step, self.timeline(rank as usize))? })
    }

    fn stores(&self) -> &AccessIndex {
        let stores = |rank, it: &Access| {
            it.kind != AccessKind::Load && !self.fails_to_swap(At { rank, step: it.step })
        };
        self.stores.get_or_init(|| AccessIndex::new(self, UNIT, stores).by_time(self))
    }

    /// A compare-and-swap that finds another value stores nothing.
    fn fails_to_swap(&self, at: At) -> bool {
        let decoded = self.decoded(at);
        let expected = decoded.sources.first().filter(|_| decoded.is(Special::CompareAndSwap));
        let expected = expected.and_then(|it| self.operand(at, it));
        let found = expected.and_then(|_| self.result(at, self.first_data(at)?));
        expected.zip(found).is_some_and(|(expected, found)| {
            let size = if self.code().form == Form::Ptx { expected.size } else { expected.size.min(4) };
            Value::new(expected.bits ^ found, size, expected.ty).bits != 0
        })
    }

    /// Of an instruction's `writes`, the first that is no predicate.
    pub fn first_data(&self, at: At) -> Option<u16> {
        let mut writes = self.instruction(at).writes.iter();
        writes.position(|&it| self.code().registers[it as usize].bits > 1).map(|slot| slot as u16)
    }

    /// The last store to any byte of `span`. `found` is what the bytes were then, which decides between stores that
    /// overlap in time.
    pub fn writer(&self, when: When, space: Space, span: Span, found: Option<&[u8]>) -> Writer<'_> {
        let overlaps = |access: &Access| access.span.is_none_or(|it| it.intersection(span).is_some());
        if storage(space) == Space::Local {
            let (When::Before(at) | When::During(at)) = when else { return Writer::None };
            let mut earlier = self.of(at).accesses(0..at.step).iter().rev();
            let store = earlier
                .find(|it| it.kind != AccessKind::Load && storage(it.space) == Space::Local && overlaps(it));
            return store.map_or(Writer::None, |access| Writer::Store {
                rank: at.rank,
                access,
                has_rival: false,
            });
        }
        let (began, ended) = self.ticks(when);
        let latest = self.stores().near(space, span).flat_map(|all| {
            let begun = all[..all.partition_point(|&id| self.access(id).began <= ended)].iter().rev();
            let earlier = begun.map(|&id| (id.0, self.access(id))).filter(|&(rank, it)| {
                overlaps(it) && self.may_precede(At { rank, step: it.step }, it, when, began)
            });
            earlier.take(if found.is_some() { MAX_RIVALS } else { 2 })
        });
        let mut stores: Vec<_> = latest.collect();
        stores.sort_by_key(|&(rank, access)| std::cmp::Reverse((access.began, access.step, rank)));

        let agrees = |access: &Access| {
            let common = access.span.and_then(|it| it.intersection(span));
            let both = common.and_then(|it| {
                Some((
                    bytes_of(access, it)?,
                    found?.get((it.start - span.start) as usize..)?.get(..it.len as usize)?,
                ))
            });
            both.is_none_or(|(stored, found)| stored == found)
        };
        // A store that had ended before the load began hides those that had ended before it began.
        let mut hidden_before = 0;
        for (nth, &(rank, access)) in stores.iter().enumerate() {
            if access.ended < hidden_before {
                break;
            }
            if agrees(access) {
                let is_rival =
                    |&(other, it): &(u32, &Access)| other != rank && it.ended >= access.began && agrees(it);
                return Writer::Store { rank, access, has_rival: stores[nth + 1..].iter().any(is_rival) };
            }
            if access.ended < began {
                hidden_before = hidden_before.max(access.began);
            }
        }
        Writer::None
    }

    /// Whether a store can have been made by then. `began` is the first of [`Self::ticks`].
    fn may_precede(&self, store: At, access: &Access, when: When, began: u64) -> bool {
        let (at, next_step) = match when {
            When::End => return true,
            When::Before(at) => (at, at.step),
            When::During(at) => (at, at.step + 1),
        };
        if store.rank == at.rank {
            store.step < at.step
        } else if next_step > at.step && access.began == began && self.index(store) == self.index(at) {
            // The lanes of an atomic take turns in an order that no clock shows.
            store.rank < at.rank
        } else {
            access.ended < began || store.step < self.of(at).undecided(next_step, self.of(store)).end
        }
    }

    /// The ticks of the block's clock between which that moment lies.
    fn ticks(&self, when: When) -> (u64, u64) {
        let (When::Before(at) | When::During(at)) = when else { return (u64::MAX, u64::MAX) };
        if let (When::During(_), Some(own)) = (when, self.accesses(at).first()) {
            return (own.began, own.ended);
        }
        let (after, before) = self.of(at).clock_bounds(at.step);
        (after.unwrap_or(0), before.unwrap_or(u64::MAX))
    }
}
