//! One block's history, with the indices that following values through it takes.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;

use rewarp_image::cubin::Cubin;
use rewarp_image::debug::{DebugInfo, Line};
use rewarp_isa::dataflow::{Condition, DecodedInstruction, Special, decoded_instructions};
use rewarp_replayer::Window;
use rewarp_trace::history::{Access, AccessKind, Change, Code, End, Form, Instruction, Space, Thread};
use rewarp_trace::{Launch, Module, Span, Trace};

use crate::Error;
use crate::value::Value;

/// Stores are indexed by the units of this size that they touch.
const UNIT: u64 = 16;
/// A longer store is kept with those whose place is not known.
const MAX_INDEXED: u64 = 1 << 20;
/// One for each thread of a block.
const MAX_RIVALS: usize = 1024;

/// What all launches of a kernel share.
pub struct Program {
    pub form: Form,
    pub decoded_instructions: Vec<DecodedInstruction>,
    pub info: DebugInfo,
    /// For machine code: each `__constant__` variable's offset in its bank, and its recorded place.
    pub constants: Vec<(u64, Span)>,
}

impl Program {
    /// Debug information that cannot be read only costs the lines.
    pub fn new(code: &Code, trace: &Trace, module: &Module) -> Program {
        let info = match code.form {
            _ if code.image.is_empty() => None,
            Form::Sass { .. } => DebugInfo::of_cubin(&code.image).ok(),
            Form::Ptx => DebugInfo::of_ptx(&String::from_utf8_lossy(&code.image)).ok(),
        };
        Program {
            form: code.form,
            decoded_instructions: decoded_instructions(code),
            info: info.unwrap_or_default(),
            constants: constants(code, trace, module).unwrap_or_default(),
        }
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
    pub window: Window,
    pub launch: Launch,
    pub label: String,
    pub program: Rc<Program>,
    indices: Vec<OnceCell<Index>>,
    stores: OnceCell<Stores>,
}

/// A step of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct At {
    pub step: u32,
    pub rank: u32,
}

/// By space and unit, in order of time: each store's thread, and its index among that thread's accesses.
type Stores = HashMap<(Space, Option<u64>), Vec<(u32, u32)>>;

#[derive(Default)]
struct Index {
    /// By register, in order of step.
    writes: HashMap<u32, Vec<Write>>,
    /// By instruction, the steps at it.
    visits: HashMap<u32, Vec<u32>>,
}

#[derive(Clone, Copy)]
pub struct Write {
    pub step: u32,
    /// Which of the instruction's `writes` it is, and where its value is. `None` for one of its `clobbers`.
    pub logged: Option<(u16, u32)>,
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

fn value_at(changes: &[Change], step: u32) -> u32 {
    changes[..changes.partition_point(|change| change.step <= step)].last().map_or(0, |change| change.value)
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
    pub fn new(window: Window, launch: Launch, label: String, program: Rc<Program>) -> Result<Block, Error> {
        let (code, threads) = (&window.capture.history.code, &window.capture.history.threads);
        let is_known = |it: &Instruction| {
            (it.function as usize) < code.functions.len()
                && it.writes.iter().chain(&it.clobbers).all(|&index| (index as usize) < code.registers.len())
        };
        let is_sound = |thread: &Thread| {
            thread.steps.iter().all(|&index| (index as usize) < code.instructions.len())
                && thread.accesses.iter().all(|access| (access.step as usize) < thread.steps.len())
        };
        let fits = program.decoded_instructions.len() == code.instructions.len()
            && threads.len() as u64 == launch.block.volume();
        if !fits || !code.instructions.iter().all(is_known) || !threads.iter().all(is_sound) {
            return Err(Error::DamagedHistory);
        }
        let indices = threads.iter().map(|_| OnceCell::new()).collect();
        Ok(Block { window, launch, label, program, indices, stores: OnceCell::new() })
    }

    pub fn code(&self) -> &Code {
        &self.window.capture.history.code
    }

    pub fn threads(&self) -> &[Thread] {
        &self.window.capture.history.threads
    }

    pub fn thread(&self, rank: u32) -> &Thread {
        &self.threads()[rank as usize]
    }

    pub fn last_step(&self, rank: u32) -> Option<At> {
        Some(At { rank, step: (self.threads().get(rank as usize)?.steps.len() as u32).checked_sub(1)? })
    }

    /// Whether some of the block's steps are not in the history.
    pub fn is_partial(&self) -> bool {
        self.threads().iter().any(|thread| thread.end == End::LogFull)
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

    pub fn function(&self, at: At) -> &rewarp_trace::history::Function {
        &self.code().functions[self.instruction(at).function as usize]
    }

    pub fn accesses(&self, at: At) -> &[Access] {
        let all = &self.thread(at.rank).accesses;
        let rest = &all[all.partition_point(|access| access.step < at.step)..];
        &rest[..rest.partition_point(|access| access.step == at.step)]
    }

    /// The call that this step is inside.
    pub fn caller(&self, at: At) -> Option<At> {
        let changes = &self.thread(at.rank).call_depth;
        let earlier = &changes[..changes.partition_point(|change| change.step <= at.step)];
        let depth = earlier.last().map(|change| change.value).filter(|&depth| depth > 0)?;
        let entry = earlier.iter().rev().take_while(|change| change.value >= depth).last()?;
        Some(At { step: entry.step.checked_sub(1)?, ..at }).filter(|call| call.step < at.step)
    }

    pub fn depth(&self, at: At) -> u32 {
        value_at(&self.thread(at.rank).call_depth, at.step)
    }

    /// This step, or else the innermost call around it that is in the program's own source.
    pub fn own_frame(&self, at: At) -> At {
        let info = &self.program.info;
        let is_own = |at: &At| {
            let places = info.places(&self.function(*at).container, self.instruction(*at).offset);
            places.iter().filter_map(|place| place.line).any(|line| !info.files()[line.file].is_toolkit())
        };
        std::iter::successors(Some(at), |&at| self.caller(at)).find(is_own).unwrap_or(at)
    }

    /// That of the innermost frame outside the toolkit's headers, or else the innermost.
    pub fn line(&self, at: At) -> Option<Line> {
        let info = &self.program.info;
        let lines = || {
            let calls = std::iter::successors(Some(at), |&at| self.caller(at));
            let places = calls.flat_map(|at| {
                info.places(&self.function(at).container, self.instruction(at).offset).into_iter().rev()
            });
            places.filter_map(|place| place.line)
        };
        lines().find(|line| !info.files()[line.file].is_toolkit()).or_else(|| lines().next())
    }

    fn indexed(&self, rank: u32) -> &Index {
        self.indices[rank as usize].get_or_init(|| {
            let (mut index, mut next_word) = (Index::default(), 0_u32);
            for (step, &number) in (0..).zip(&self.thread(rank).steps) {
                let instruction = &self.code().instructions[number as usize];
                index.visits.entry(number).or_default().push(step);
                for &register in &instruction.clobbers {
                    index.writes.entry(register).or_default().push(Write { step, logged: None });
                }
                for (slot, &register) in (0..).zip(&instruction.writes) {
                    index
                        .writes
                        .entry(register)
                        .or_default()
                        .push(Write { step, logged: Some((slot, next_word)) });
                    next_word =
                        next_word.saturating_add(self.code().registers[register as usize].words() as u32);
                }
            }
            index
        })
    }

    /// Latest first. They include those of steps whose guard was false, which log the old value.
    fn writes_before(&self, at: At, register: u32) -> impl Iterator<Item = Write> {
        let all = self.indexed(at.rank).writes.get(&register).map_or(&[][..], Vec::as_slice);
        let depths = &self.thread(at.rank).call_depth;
        let depth = (self.code().form == Form::Ptx).then(|| value_at(depths, at.step));
        let earlier = all[..all.partition_point(|write| write.step < at.step)].iter().rev().copied();
        earlier.filter(move |write| depth.is_none_or(|depth| value_at(depths, write.step) == depth))
    }

    /// The write that gave a register the value that it has at this step.
    pub fn definition(&self, at: At, register: u32) -> Option<Write> {
        self.writes_before(at, register).find(|write| self.ran(At { step: write.step, ..at }))
    }

    /// Its low 64 bits.
    pub fn register(&self, at: At, register: u32) -> Option<u64> {
        self.written(at.rank, self.writes_before(at, register).next()?, register)
    }

    /// What a step left in one of its instruction's `writes`.
    pub fn result(&self, at: At, slot: u16) -> Option<u64> {
        let register = *self.instruction(at).writes.get(usize::from(slot))?;
        let all = self.indexed(at.rank).writes.get(&register)?;
        self.written(at.rank, *all[..all.partition_point(|write| write.step <= at.step)].last()?, register)
    }

    fn written(&self, rank: u32, write: Write, register: u32) -> Option<u64> {
        let words = self.code().registers[register as usize].words().min(2);
        let words = self.thread(rank).values.get(write.logged?.1 as usize..)?.get(..words)?;
        Some(words.iter().rfold(0, |high, &word| high << 32 | u64::from(word)))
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
        let other = Some(at.rank / 32 * 32 + lane % 32).filter(|&it| (it as usize) < self.threads().len())?;
        let visits = |rank| self.indexed(rank).visits.get(&self.index(at)).map_or(&[][..], Vec::as_slice);
        let (own, theirs) = (visits(at.rank), visits(other));
        let earlier = &own[..own.partition_point(|&step| step < at.step)];
        let is_with =
            |rank, step, peer: u32| value_at(&self.thread(rank).active_lanes, step) >> (peer % 32) & 1 == 1;
        let step = if own.len() == theirs.len() || !is_with(at.rank, at.step, other) {
            theirs.get(earlier.len())
        } else {
            let joint = earlier.iter().filter(|&&step| is_with(at.rank, step, other)).count();
            theirs.iter().filter(|&&step| is_with(other, step, at.rank)).nth(joint)
        };
        Some(At { rank: other, step: *step? })
    }

    fn stores(&self) -> &Stores {
        self.stores.get_or_init(|| {
            let mut stores = Stores::new();
            for (rank, thread) in (0..).zip(self.threads()) {
                for (nth, access) in (0..).zip(&thread.accesses).filter(|(_, it)| it.kind != AccessKind::Load)
                {
                    let space = storage(access.space);
                    let mut note = |unit| stores.entry((space, unit)).or_default().push((rank, nth));
                    match access.span.filter(|span| span.len <= MAX_INDEXED) {
                        _ if space == Space::Local || self.fails_to_swap(At { rank, step: access.step }) => {}
                        Some(span) => span.pieces(UNIT).for_each(|piece| note(Some(piece.start / UNIT))),
                        None => note(None),
                    }
                }
            }
            for all in stores.values_mut() {
                all.sort_by_key(|&(rank, nth)| {
                    let access = &self.thread(rank).accesses[nth as usize];
                    (access.began, access.step, rank)
                });
            }
            stores
        })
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

    /// The last store to any byte of `span` before a step, or else in the whole history. `found` is what the bytes
    /// were then, which decides between stores that overlap in time.
    pub fn writer(&self, before: Option<At>, space: Space, span: Span, found: Option<&[u8]>) -> Writer<'_> {
        let overlaps = |access: &Access| access.span.is_none_or(|it| it.intersection(span).is_some());
        if storage(space) == Space::Local {
            let Some(At { rank, step }) = before else { return Writer::None };
            let all = &self.thread(rank).accesses;
            let mut earlier = all[..all.partition_point(|access| access.step < step)].iter().rev();
            let store = earlier
                .find(|it| it.kind != AccessKind::Load && storage(it.space) == Space::Local && overlaps(it));
            return store.map_or(Writer::None, |access| Writer::Store { rank, access, has_rival: false });
        }
        let (began, ended) = before.map_or((u64::MAX, u64::MAX), |at| self.time_of(at));
        let units = span.pieces(UNIT).map(|piece| Some(piece.start / UNIT)).chain([None]);
        let is_earlier = |rank, access: &Access| match before {
            Some(at) if at.rank == rank => access.step < at.step,
            // The lanes of an atomic take turns in an order that no clock shows.
            Some(at)
                if access.began == began && self.index(At { rank, step: access.step }) == self.index(at) =>
            {
                rank < at.rank
            }
            _ => access.began <= ended,
        };
        let access = |&(rank, nth): &(u32, u32)| (rank, &self.thread(rank).accesses[nth as usize]);
        let latest = units.filter_map(|unit| self.stores().get(&(space, unit))).flat_map(|all| {
            let begun = all[..all.partition_point(|it| access(it).1.began <= ended)].iter().rev().map(access);
            let earlier = begun.filter(|&(rank, it)| overlaps(it) && is_earlier(rank, it));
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

    /// The ticks between which a step lies.
    fn time_of(&self, at: At) -> (u64, u64) {
        let all = &self.thread(at.rank).accesses;
        let (earlier, later) = all.split_at(all.partition_point(|access| access.step < at.step));
        match later.first().filter(|access| access.step == at.step) {
            Some(own) => (own.began, own.ended),
            None => (earlier.last().map_or(0, |it| it.ended), later.first().map_or(u64::MAX, |it| it.began)),
        }
    }
}
