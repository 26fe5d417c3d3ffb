//! Where an expression's value lies in the history.

use rewarp_image::debug::{Encoding, Type};
use rewarp_replayer::Window;
use rewarp_trace::Span;
use rewarp_trace::history::Space;

use crate::Debugger;
use crate::error::{Error, Result};
use crate::expression::{Environment, Evaluator};
use crate::history::timeline::Timeline;
use crate::values::source::View;
use crate::values::value::{Area, Content, scalar_of};

/// Larger values are not read to be located.
const MAX_READ: u64 = 16;

pub struct Located {
    pub location: ValueLocation,
    /// Its own, or that of its elements; with the size of one.
    pub encoding: Option<(Encoding, u8)>,
    /// If it is small, and all of them are known.
    pub bytes: Option<Vec<u8>>,
    /// For a pointer, the encoding and size of what it points to.
    pub pointee: Option<(Encoding, u8)>,
}

pub enum ValueLocation {
    Memory(Space, Span),
    /// At this offset.
    Parameters(u64),
    /// Low word first, each with a step before which it held the value.
    Registers(Vec<(u32, u32)>),
    /// The expression computes it, or the compiler has.
    Nowhere,
}

fn encoding_of(ty: &Type) -> Option<(Encoding, u8)> {
    match ty {
        Type::Array { element, .. } => encoding_of(element),
        _ => scalar_of(ty).map(|scalar| (scalar.encoding, scalar.size)),
    }
}

impl Timeline<'_> {
    /// Of the registers that went into a variable, the latest to have been given each word of its value.
    fn holders(self, step: u32, homes: &[(u32, std::ops::Range<u32>)], bytes: &[u8]) -> Vec<(u32, u32)> {
        let registers = &self.block.code().registers;
        let writes = homes.iter().filter_map(|(number, home)| {
            let name = &registers[*number as usize].name;
            let at_home =
                self.own_writes(name, step).find(|it| home.contains(&self.instruction(it.step).offset));
            let write = at_home.or_else(|| self.last_write(name, step))?;
            let written = &self.instruction(write.step).writes;
            let index = *written.iter().find(|&&it| registers[it as usize].name == *name)?;
            Some((index, write.step + 1, self.written(write).ok()?.to_le_bytes()))
        });
        let writes: Vec<_> = writes.collect();
        let holder = |part: &[u8]| writes.iter().filter(|it| it.2.starts_with(part)).max_by_key(|it| it.1);
        let holders =
            holder(bytes).map_or_else(|| bytes.chunks(4).filter_map(holder).collect(), |whole| vec![whole]);
        holders.into_iter().map(|&(index, step, _)| (index, step)).collect()
    }
}

impl Debugger {
    /// A C expression, in the selected frame.
    pub fn locate(&mut self, text: &str) -> Result<Located> {
        let (block, frame) = (&self.focus.block, self.focus.frame());
        let (timeline, expression) = (self.focus.timeline(), self.parse(text)?);
        let is_after_launch = self.is_after_run();
        let mut outside = self.recording.around(block);
        outside.is_after_launch = is_after_launch;
        let mut view = View::new(timeline, (self.focus.top.step, frame.step), &mut outside);
        let names = Environment::new(block, &timeline.place(frame).scopes, &self.values);
        let mut evaluator = Evaluator::new(&mut view, names);
        let value = evaluator.evaluate(&expression)?;
        let value = evaluator.referent(value);
        let size = value.ty.size();
        let bytes = (size <= MAX_READ).then(|| evaluator.bytes(&value)).filter(|it| it.len() as u64 == size);
        let bytes = bytes.and_then(|bytes| bytes.into_iter().collect::<Result<Vec<_>, _>>().ok());
        let is_name = text.trim().chars().all(|it| it.is_alphanumeric() || "_$%:.".contains(it));
        let location = match (&value.content, &bytes) {
            (&Content::Unknown(why), _) => return Err(Error::NotKnown(why)),
            (&Content::At(Area::Parameters, offset), _) => ValueLocation::Parameters(offset),
            (&Content::At(area, address), _) => {
                ValueLocation::Memory(area.space().unwrap_or(Space::Global), Span::new(address, size))
            }
            (_, Some(bytes)) if is_name => {
                let holders = timeline.holders(frame.step, &view.inputs.registers, bytes);
                if holders.is_empty() { ValueLocation::Nowhere } else { ValueLocation::Registers(holders) }
            }
            _ => ValueLocation::Nowhere,
        };
        let pointee =
            if let Type::Pointer(pointer) = &value.ty { encoding_of(&pointer.target) } else { None };
        Ok(Located { location, encoding: encoding_of(&value.ty), bytes, pointee })
    }

    /// The history in use, with the thread's rank and its step in that.
    pub fn window(&self) -> Option<(Window, (u32, u32))> {
        Some((self.focus.block.window.clone()?, (self.focus.rank as u32, self.focus.top.step)))
    }
}
