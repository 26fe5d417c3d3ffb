//! Where an expression gets a thread's values from: a history, or what a search has logged.

use rewarp_image::debug::{Location, Storage, Type, Variable};
use rewarp_trace::history::{AccessKind, Form, Space, Windows};
use rewarp_trace::{Launch, Span};

use super::value::{Area, Value};
use crate::history::memory::{Memory, Outside};
use crate::history::timeline::Timeline;
use crate::unknown::{Byte, Caveat, Unknown};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Index {
    Thread,
    Block,
}

pub(crate) trait ValueSource {
    fn launch(&self) -> &Launch;
    fn outside(&mut self) -> &mut dyn Outside;
    fn windows(&self) -> Option<Windows>;
    fn instruction(&self) -> u32;
    fn index(&mut self, index: Index) -> Value;
    fn variable(&mut self, variable: &Variable) -> Value;
    fn register(&mut self, name: &str, ty: Type) -> Value;
    fn read(&mut self, area: Area, span: Span) -> Vec<Byte>;

    /// [`ValueSource::read`], where it does not matter if what follows a zero cannot be read.
    fn read_text(&mut self, area: Area, span: Span) -> Vec<Byte> {
        self.read(area, span)
    }

    /// Whether these global bytes, which have been read, may have been changed by another block.
    fn is_marked(&self, _span: Span) -> bool {
        false
    }
}

/// One frame of a thread in a history.
pub(crate) struct View<'a> {
    pub memory: Memory<'a>,
    /// Where that frame is.
    pub step: u32,
    pub inputs: Inputs,
}

/// What went into a value. A step that touches none of it cannot change the value.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    /// Each with the offsets at which it holds the value.
    pub registers: Vec<(u32, std::ops::Range<u32>)>,
    /// The offsets at which a variable gets another location, or is spilled.
    moves: Vec<u32>,
    pub memory: Vec<(Space, Span)>,
    /// Whether it has a meaning in one call only.
    pub is_of_frame: bool,
}

impl Inputs {
    /// Whether this step of the value's own frame may have given a register of it a value.
    pub fn is_assigned(&self, timeline: Timeline, step: u32) -> bool {
        let instruction = timeline.instruction(step);
        let written = instruction.writes.iter().chain(&instruction.clobbers);
        let mut written = written.map(|&number| timeline.block.register_aliases[number as usize]);
        written.any(|number| {
            self.registers.iter().any(|(it, home)| *it == number && home.contains(&instruction.offset))
        }) || step < timeline.last() && self.moves.contains(&timeline.instruction(step + 1).offset)
    }

    pub fn is_accessed(&self, timeline: Timeline, step: u32, wanted: impl Fn(AccessKind) -> bool) -> bool {
        let overlaps = |space, span: Option<Span>| {
            self.memory
                .iter()
                .any(|it| it.0 == space && span.is_none_or(|span| span.intersection(it.1).is_some()))
        };
        !self.memory.is_empty()
            && timeline.accesses(step..step + 1).iter().any(|access| {
                let has_place = access.span.is_some() || access.kind != AccessKind::Load;
                wanted(access.kind) && has_place && overlaps(access.space, access.span)
            })
    }

    pub fn add_registers_of(&mut self, other: &Inputs) {
        let new: Vec<_> = other.registers.iter().filter(|it| !self.registers.contains(it)).cloned().collect();
        self.registers.extend(new);
        let new: Vec<_> = other.moves.iter().filter(|it| !self.moves.contains(it)).collect();
        self.moves.extend(new);
    }
}

impl<'a> View<'a> {
    /// Of the frame that is at `frame`, while the thread is at `top`.
    pub fn new(timeline: Timeline<'a>, (top, frame): (u32, u32), outside: &'a mut dyn Outside) -> Self {
        View { memory: Memory::new(timeline, top, outside), step: frame, inputs: Inputs::default() }
    }

    fn note_register(&mut self, name: &str, offsets: std::ops::Range<u32>) {
        let number = self.memory.timeline.block.register_numbers.get(name);
        self.inputs.registers.extend(number.map(|&number| (number, offsets)));
    }

    fn note_location(&mut self, location: &Location) {
        let block = self.memory.timeline.block;
        let (Location::Register(name) | Location::Indirect { register: name, .. }) = location else {
            self.inputs.is_of_frame |= matches!(location, Location::Stack { .. });
            return;
        };
        self.inputs.is_of_frame = true;
        if block.code().form == Form::Ptx {
            return self.note_register(name, 0..u32::MAX);
        }
        for home in block.homes(self.instruction(), name) {
            match &home.storage {
                Storage::Register { name, .. } => self.note_register(name, home.offsets.clone()),
                Storage::Spilled { .. } => self.inputs.moves.push(home.offsets.start.saturating_add(16)),
            }
        }
    }
}

impl ValueSource for View<'_> {
    fn launch(&self) -> &Launch {
        self.memory.timeline.block.launch()
    }

    fn outside(&mut self) -> &mut dyn Outside {
        self.memory.outside
    }

    fn windows(&self) -> Option<Windows> {
        Some(self.memory.timeline.block.capture().history.windows)
    }

    fn instruction(&self) -> u32 {
        self.memory.timeline.index(self.step)
    }

    fn index(&mut self, index: Index) -> Value {
        let timeline = self.memory.timeline;
        Value::of_index(match index {
            Index::Block => timeline.block.capture().block,
            Index::Thread => timeline.thread_index(),
        })
    }

    fn variable(&mut self, variable: &Variable) -> Value {
        if self.memory.timeline.may_be_outdated(variable, self.step) {
            self.memory.caveat(Caveat::UnlistedAssignment);
        }
        for (offsets, location) in &variable.locations {
            self.note_location(location);
            if *offsets != (0..u32::MAX) {
                self.inputs.moves.push(offsets.start);
                self.inputs.is_of_frame = true;
            }
        }
        self.memory.timeline.variable(variable, self.step)
    }

    fn register(&mut self, name: &str, ty: Type) -> Value {
        self.note_register(name, 0..u32::MAX);
        self.inputs.is_of_frame = true;
        Value::from_bits(ty, self.memory.timeline.register(name, self.step))
    }

    fn read(&mut self, area: Area, span: Span) -> Vec<Byte> {
        // Copies change constant memory between launches, at its global address.
        let space = area.space().or((area == Area::Constant).then_some(Space::Global));
        self.inputs.memory.extend(space.map(|space| (space, span)));
        match area {
            Area::Global => self.memory.common(Space::Global, span),
            Area::Shared => self.memory.common(Space::Shared, span),
            Area::Constant => self.memory.constant(span),
            Area::Local { since } => self.memory.local(span, since),
            Area::Parameters | Area::Sampled => vec![Err(Unknown::Unreadable); span.len as usize],
        }
    }

    fn read_text(&mut self, area: Area, span: Span) -> Vec<Byte> {
        let (earlier, bytes) = (self.memory.caveats.len(), self.read(area, span));
        if bytes.iter().map_while(|byte| byte.ok()).any(|byte| byte == 0) {
            let unreadable = |it: &mut Caveat| matches!(it, Caveat::Unreadable(_));
            self.memory.caveats.extract_if(earlier.., unreadable).for_each(drop);
        }
        bytes
    }

    fn is_marked(&self, span: Span) -> bool {
        self.memory.marked.covers(span)
    }
}
