//! Walks another process's stacks, with the `.eh_frame` that is in its memory.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EvaluationResult, LittleEndian, Location, RegisterRule,
    UnwindSection, Value,
};
use object::elf::{FileHeader64, PT_GNU_EH_FRAME, PT_LOAD};
use object::read::elf::{FileHeader, ProgramHeader};
use rewarp_ring::host::register::*;
use rewarp_trace::host::Thread;
use rewarp_trace::{Frame, Span};
use rustc_hash::FxHashMap;

use super::maps::{EXECUTE, Map, Memory, SMALL_PAGE};

type Registers = [u64; 27];

/// By DWARF's numbers.
const NUMBERED: [usize; 17] =
    [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15, RIP];
const CALLER_SAVED: [usize; 9] = [RAX, RDX, RCX, RSI, RDI, R8, R9, R10, R11];
const MAX_FRAMES: usize = 256;
const MAX_TABLE_BYTES: u64 = 64 << 20;
const MAX_EXPRESSION_STEPS: u32 = 1000;
/// What a call into CUDA runs, besides rewarp's libraries.
const BELOW_CALLS: [&str; 10] = [
    "libcuda.so",
    "libnvidia-",
    "libc.so",
    "libc-",
    "libpthread",
    "libdl",
    "libm.so",
    "ld-",
    "libgcc_s",
    "[vdso]",
];

struct Object {
    /// What is added to the file's addresses.
    bias: u64,
    index: (u64, Vec<u8>),
    table: (u64, Vec<u8>),
}

pub struct Unwinder<'a> {
    memory: &'a Memory,
    maps: &'a [Map],
    /// By start.
    objects: FxHashMap<u64, Option<Rc<Object>>>,
}

impl<'a> Unwinder<'a> {
    pub fn new(memory: &'a Memory, maps: &'a [Map]) -> Self {
        Unwinder { memory, maps, objects: FxHashMap::default() }
    }

    /// The first mapping of the file whose code is at `address`.
    fn file_at(&self, address: u64) -> Option<&'a Map> {
        let below = &self.maps[..self.maps.partition_point(|map| map.span.start <= address)];
        let code = below.last().filter(|map| map.span.contains(address) && map.permissions & EXECUTE != 0)?;
        below.iter().rfind(|map| map.offset == 0 && map.name == code.name)
    }

    fn object_at(&mut self, address: u64) -> Option<Rc<Object>> {
        let (start, memory) = (self.file_at(address)?.span.start, self.memory);
        self.objects.entry(start).or_insert_with(|| Object::read(memory, start).map(Rc::new)).clone()
    }

    /// In what it gives, the program counter is inside the call.
    fn caller(&mut self, frame: &Registers, is_innermost: bool) -> Option<Registers> {
        if is_innermost && self.file_at(frame[RIP]).is_none() {
            // It has called through a bad pointer.
            let mut caller = *frame;
            (caller[RIP], caller[RSP]) = (self.memory.word(frame[RSP])?.checked_sub(1)?, frame[RSP] + 8);
            return Some(caller);
        }
        self.object_at(frame[RIP])?.caller(frame, self.memory).filter(|caller| caller != frame)
    }

    pub fn stack(&mut self, innermost: Registers) -> Vec<Frame> {
        let (mut stack, mut next) = (Vec::new(), Some(innermost));
        while let Some(frame) = next.filter(|_| stack.len() < MAX_FRAMES) {
            next = self.caller(&frame, stack.is_empty());
            let object = self.file_at(frame[RIP]).map(|map| map.name.to_string_lossy().into_owned());
            let address = frame[RIP].wrapping_sub(self.object_at(frame[RIP]).map_or(0, |object| object.bias));
            stack.push(Frame::Native { object: object.unwrap_or_default(), address });
        }
        stack
    }

    /// Rewarp's libraries, which are in `staging`, are gone when a debugger wants to unwind through them. So a thread
    /// that has called into them is put back at that call.
    pub fn leave_rewarp(&mut self, thread: &mut Thread, staging: &Path) {
        let (mut frame, mut outside) = (thread.registers, None);
        for _ in 0..MAX_FRAMES {
            let Some(file) = self.file_at(frame[RIP]) else { break };
            let name = file.name.file_name().unwrap_or_default().as_bytes();
            let is_rewarps = file.is_rewarps(staging);
            if !is_rewarps && !BELOW_CALLS.iter().any(|start| name.starts_with(start.as_bytes())) {
                break;
            }
            let Some(caller) = self.caller(&frame, false) else { break };
            frame = caller;
            outside = if is_rewarps { Some(caller) } else { outside };
        }
        if let Some(mut frame) = outside {
            CALLER_SAVED.into_iter().for_each(|index| frame[index] = 0);
            (thread.registers, thread.float_registers) = (frame, Vec::new());
        }
    }
}

impl Object {
    fn read(memory: &Memory, start: u64) -> Option<Self> {
        let (front, little) = (memory.read(Span::new(start, SMALL_PAGE))?, object::LittleEndian);
        let headers = FileHeader64::<object::LittleEndian>::parse(&*front)
            .ok()?
            .program_headers(little, &*front)
            .ok()?;
        let of_type = |kind| headers.iter().filter(move |header| header.p_type(little) == kind);
        let bias = start.wrapping_sub(of_type(PT_LOAD).next()?.p_vaddr(little) & !(SMALL_PAGE - 1));
        let spans = |kind| {
            of_type(kind).map(|it| Span::new(bias.wrapping_add(it.p_vaddr(little)), it.p_memsz(little)))
        };
        let read = |span: Span| {
            Some((span.start, memory.read(Span::new(span.start, span.len.min(MAX_TABLE_BYTES)))?))
        };
        let index = read(spans(PT_GNU_EH_FRAME).next()?)?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.0);
        let table =
            EhFrameHdr::new(&index.1, LittleEndian).parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        let table =
            read(Span::between(table, spans(PT_LOAD).find(|segment| segment.contains(table))?.end()))?;
        Some(Object { bias, index, table })
    }

    fn caller(&self, frame: &Registers, memory: &Memory) -> Option<Registers> {
        let bases = BaseAddresses::default().set_eh_frame_hdr(self.index.0).set_eh_frame(self.table.0);
        let index = EhFrameHdr::new(&self.index.1, LittleEndian).parse(&bases, 8).ok()?;
        let (table, mut context) = (EhFrame::new(&self.table.1, LittleEndian), gimli::UnwindContext::new());
        let entry =
            index.table()?.fde_for_address(&table, &bases, frame[RIP], EhFrame::cie_from_offset).ok()?;
        let row = entry.unwind_info_for_address(&table, &bases, &mut context, frame[RIP]).ok()?;
        let value =
            |register: gimli::Register| NUMBERED.get(usize::from(register.0)).map(|&index| frame[index]);
        let evaluate = |expression: &gimli::UnwindExpression<usize>, first: Option<u64>| {
            let mut evaluation = expression.get(&table).ok()?.evaluation(entry.cie().encoding());
            evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
            first.into_iter().for_each(|first| evaluation.set_initial_value(first));
            let mut state = evaluation.evaluate();
            loop {
                state = match state.ok()? {
                    EvaluationResult::RequiresRegister { register, .. } => {
                        evaluation.resume_with_register(Value::Generic(value(register)?))
                    }
                    EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                        evaluation.resume_with_memory(Value::Generic(memory.word(address)?))
                    }
                    EvaluationResult::Complete => break,
                    _ => return None,
                };
            }
            let Location::Address { address } = evaluation.result().first()?.location else { return None };
            Some(address)
        };
        let above = match row.cfa() {
            &CfaRule::RegisterAndOffset { register, offset } => value(register)?.wrapping_add_signed(offset),
            CfaRule::Expression(expression) => evaluate(expression, None)?,
        };
        let mut caller = *frame;
        (caller[RSP], caller[RIP]) = (above, 0);
        for (register, rule) in row.registers() {
            let Some(&index) = NUMBERED.get(usize::from(register.0)) else { continue };
            caller[index] = match rule {
                &RegisterRule::Offset(offset) => memory.word(above.wrapping_add_signed(offset))?,
                &RegisterRule::Register(other) => value(other)?,
                RegisterRule::Expression(expression) => memory.word(evaluate(expression, Some(above))?)?,
                _ => continue,
            };
        }
        // A signal returns to the very instruction that it came at.
        caller[RIP] = caller[RIP].checked_sub(1)? + u64::from(entry.is_signal_trampoline());
        Some(caller)
    }
}
