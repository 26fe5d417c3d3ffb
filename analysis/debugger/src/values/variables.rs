//! Where a variable's value is, for one frame.
//!
//! Debug information describes code by address, but a history knows the path that was taken. So a variable
//! has the value that this call last wrote to it, even after the compiler has reused its register, and is
//! "not yet set" until that first write.

use std::ops::Range;

use rewarp_image::debug::{CodeContext, Encoding, Home, Location, Storage, Type, Variable};
use rewarp_trace::history::{AccessKind, Form, Space};

use super::value::{Area, Content, Value};
use crate::history::program::Program;
use crate::history::timeline::Timeline;
use crate::unknown::Unknown;

/// The bits that a step wrote.
type Definition = (u32, Result<u128, Unknown>);

/// More machine instructions than one `selp` becomes.
const MAX_SELECT_STEPS: usize = 8;
/// How far back the start of an inlined call is looked for.
const MAX_STEPS_TO_CALL: usize = 10_000;

fn is_bool(ty: &Type) -> bool {
    matches!(ty, Type::Scalar(scalar) if scalar.encoding == Encoding::Boolean)
}

impl Program {
    /// Where machine code keeps a PTX register, in the function of this instruction.
    pub fn homes(&self, instruction: u32, register: &str) -> &[Home] {
        self.info.homes(&self.function(instruction).container, register)
    }

    /// For a location that is the same for all threads.
    pub fn fixed_content(&self, location: &Location, ty: &Type) -> Result<Content, Unknown> {
        Ok(match location {
            Location::Constant(constant) => Value::from_bits(ty.clone(), Ok(*constant as u128)).content,
            Location::Parameter(offset) => Content::At(Area::Parameters, *offset),
            Location::Shared { address, .. } => Content::At(Area::Shared, *address),
            Location::Module { symbol, offset, constant } => {
                let recorded = self.module_variables.iter().find(|variable| variable.name == *symbol);
                let start = recorded.ok_or(Unknown::OptimizedOut)?.span.start;
                let area = if *constant { Area::Constant } else { Area::Global };
                Content::At(area, start.wrapping_add(*offset))
            }
            _ => return Err(Unknown::Unsupported),
        })
    }
}

impl Timeline<'_> {
    /// `step` is where the variable's frame is.
    pub fn variable(self, variable: &Variable, step: u32) -> Value {
        let content = self.location(variable, step).and_then(|(location, step)| {
            match self.is_of_earlier_call(variable, location, step) {
                true => Err(Unknown::NotYetSet),
                false => self.content(location, &variable.ty, step),
            }
        });
        // A digest has each register's last write only, which may be another variable's.
        let began_in_digest = self.activation(step).start < self.block.history.lead;
        let content = match content.unwrap_or_else(Content::Unknown) {
            Content::Unknown(Unknown::NotYetSet) if began_in_digest => Content::Unknown(Unknown::NotLogged),
            content => content,
        };
        Value { ty: variable.ty.clone(), content }
    }

    /// An inlined function in a loop begins each time with what it left in its registers the time before.
    fn is_of_earlier_call(self, variable: &Variable, location: &Location, step: u32) -> bool {
        let owns = |place: &&CodeContext| {
            let mut variables = place.scopes.iter().flat_map(|&scope| self.block.info.variables(scope));
            variables.any(|it| std::ptr::eq(it, variable))
        };
        let call = self.places(step).iter().find(owns).map(|place| &place.inlined);
        let (Location::Register(name), Some(call @ Some(_)), false) = (location, call, variable.parameter)
        else {
            return false;
        };
        let passed =
            variable.locations.iter().filter_map(|(offsets, _)| self.last_visit(offsets.start, step));
        let Some(set) = passed.chain(self.assigned_at(name, step)).max() else {
            return false;
        };
        let assignment = self.instruction(set).offset;
        let earlier = self.own_steps_back(step).take(MAX_STEPS_TO_CALL);
        let mut since = earlier.take_while(|&it| it > set.max(self.block.history.lead));
        // Its code may be scattered among its callers', but it is entered before its assignments.
        since.any(|it| {
            self.instruction(it).offset < assignment && self.places(it).iter().all(|it| it.inlined != *call)
        })
    }

    /// nvcc gives no entry to a condition that is assigned to a `bool` and first used past a branch. All that
    /// shows of it is an instruction that makes a number of a predicate, after the variable's last known write.
    pub fn may_be_outdated(self, variable: &Variable, step: u32) -> bool {
        if !is_bool(&variable.ty) {
            return false;
        }
        let written = match self.location(variable, step) {
            Ok((Location::Register(name), step)) => self.assigned_at(name, step),
            Ok((Location::Constant(_), _)) | Err(Unknown::NotYetSet) => None,
            _ => return false,
        };
        let mut since = self.own_steps_back(step).skip(1).take_while(|&step| Some(step) > written);
        since.any(|step| self.block.decoded(self.index(step)).makes_bool())
    }

    /// Where a condition is assigned, nvcc may begin the entry before the instruction that fills its register,
    /// and end it just after. For such an entry, passed at `since`, this is the step at which it is filled.
    fn filled_late(self, offsets: &Range<u32>, name: &str, since: u32) -> Option<u32> {
        let is_filled_inside = match self.block.code().form {
            Form::Ptx => offsets.len() == 1,
            Form::Sass { .. } => {
                let homes = self.block.homes(self.index(since), name);
                homes.iter().all(|home| home.offsets.start >= offsets.start)
            }
        };
        let mut soon = (since..self.len()).take(MAX_SELECT_STEPS + 1).filter(|_| is_filled_inside);
        let after = soon.find(|&step| !offsets.contains(&self.instruction(step).offset))?;
        (self.assigned_at(name, after)? >= since).then_some(after)
    }

    /// nvcc begins an entry at each assignment and ends it at the next one in order of address, whatever
    /// the branches between them. The entry whose start was passed last is the one that holds. It comes with
    /// the step at which to read it.
    fn location(self, variable: &Variable, step: u32) -> Result<(&Location, u32), Unknown> {
        let entries = &variable.locations;
        match &entries[..] {
            [] => return Err(Unknown::OptimizedOut),
            [(offsets, location)] if *offsets == (0..u32::MAX) => return Ok((location, step)),
            _ => {}
        }
        let offset = |step| self.instruction(step).offset;
        let listed =
            entries.iter().find(|(offsets, _)| offsets.contains(&offset(step))).map(|entry| &entry.1);
        let starts = entries.iter().filter_map(|entry| Some((self.last_visit(entry.0.start, step)?, entry)));
        let passed =
            starts.filter(|&(since, _)| since >= self.block.history.lead).max_by_key(|&(since, _)| since);
        if let Some((since, (offsets, location @ Location::Register(name)))) = passed
            && is_bool(&variable.ty)
            && let Some(filled) = self.filled_late(offsets, name, since)
        {
            return Ok((location, filled));
        }
        match (listed, passed) {
            (None, None) => Err(Unknown::NotYetSet),
            (None, Some(_)) => Err(Unknown::OptimizedOut),
            (Some(listed), None) => Ok((listed, step)),
            // Neighbouring entries for one register are merged, so an assignment may begin none.
            (Some(listed @ Location::Register(name)), Some((since, _)))
                if self.assigned_at(name, step) >= Some(since) =>
            {
                Ok((listed, step))
            }
            (Some(_), Some((_, (_, location)))) => Ok((location, step)),
        }
    }

    fn content(self, location: &Location, ty: &Type, step: u32) -> Result<Content, Unknown> {
        let is_ptx = self.block.code().form == Form::Ptx;
        Ok(match location {
            Location::Register(name) => {
                Value::from_bits(ty.clone(), self.ptx_register(name, ty.size(), step)).content
            }
            Location::Indirect { register, offset } => {
                self.generic((self.ptx_register(register, 8, step)? as u64).wrapping_add_signed(*offset))
            }
            Location::Stack { depot, offset } => {
                let since = self.activation(step).start;
                let start = self.stack_variables(*depot, step).ok_or(Unknown::NotYetSet)?;
                Content::At(Area::Local { since }, start.wrapping_add(*offset))
            }
            Location::Shared { symbol, .. } if is_ptx => {
                let mut known = self.block.shared_addresses.borrow_mut();
                // One that the block never names, it never sets.
                let find = || self.block.history.shared_address(symbol).ok_or(Unknown::NotYetSet);
                let address = *known.entry(symbol.clone()).or_insert_with(find);
                Content::At(Area::Shared, address?)
            }
            _ => self.block.fixed_content(location, ty)?,
        })
    }

    pub fn generic(self, address: u64) -> Content {
        Content::at_generic(self.block.capture().history.windows, address)
    }

    fn ptx_register(self, name: &str, size: u64, step: u32) -> Result<u128, Unknown> {
        let (homes, writes) = (self.block.homes(self.index(step), name), self.writes(name));
        if homes.is_empty() && writes.is_empty() && self.block.code().form != Form::Ptx {
            return Err(Unknown::OptimizedOut);
        }
        (0..size.div_ceil(4).min(4) as u32).try_rfold(0, |high, word| {
            let (_, bits) = self.definition(name, word, step).ok_or(Unknown::NotYetSet)?;
            Ok(high << 32 | bits? & u128::from(u32::MAX))
        })
    }

    /// The step at which this call last wrote a PTX register.
    fn assigned_at(self, name: &str, step: u32) -> Option<u32> {
        self.definition(name, 0, step).map(|(written, _)| written)
    }

    /// This call's last write of a word of a PTX register.
    fn definition(self, name: &str, word: u32, step: u32) -> Option<Definition> {
        if self.block.code().form == Form::Ptx {
            let write = self.last_write(name, step)?;
            return Some((write.step, self.written(write).map(|bits| bits >> (32 * word))));
        }
        let homes = self.block.homes(self.index(step), name);
        let homes = || homes.iter().filter(|home| home.word == word);
        let latest = homes().filter_map(|home| self.write_at(home, step)).max_by_key(|&(step, _)| step);
        let lead = self.block.history.lead;
        if self.activation(step).start >= lead || latest.is_some_and(|(written, _)| written >= lead) {
            return latest;
        }
        // A digest may lack the write, as when a callee has restored the register since. While the register is
        // the value's home, it holds the value all the same.
        let offset = self.instruction(step).offset;
        let current = homes().find(|home| home.offsets.start < offset && offset <= home.offsets.end);
        match current.map(|home| &home.storage) {
            Some(Storage::Register { name, shift }) => {
                Some((0, self.register(name, step).map(|bits| bits >> shift)))
            }
            Some(Storage::Spilled { .. }) => latest,
            None => latest.filter(|_| homes().count() == 1),
        }
    }

    fn write_at(self, home: &Home, step: u32) -> Option<Definition> {
        let is_at_home = |step| home.offsets.contains(&self.instruction(step).offset);
        match &home.storage {
            Storage::Register { name, shift } => {
                let write = self.own_writes(name, step).find(|write| is_at_home(write.step))?;
                Some((write.step, self.written(write).map(|bits| bits >> shift)))
            }
            Storage::Spilled { base, offset } => {
                let activation = self.activation(step);
                let mut stores = self.accesses(activation.start..step).iter().rev().filter(|access| {
                    (access.kind, access.space) == (AccessKind::Store, Space::Local)
                        && is_at_home(access.step)
                        && self.activation(access.step) == activation
                });
                stores.find_map(|store| {
                    let base = base.as_ref().map_or(Ok(0), |name| self.register(name, store.step)).ok()?;
                    let address = (base as u64).wrapping_add((*offset).into());
                    let skipped = address - store.span.filter(|span| span.contains(address))?.start;
                    let bits = store
                        .value
                        .map(|value| u128::from_le_bytes(value).unbounded_shr(skipped.min(16) as u32 * 8));
                    Some((store.step, bits.ok_or(Unknown::NotLogged)))
                })
            }
        }
    }
}
