//! Memory and code by address, types, and the names that an expression could go on with.

use std::collections::BTreeSet;

use rewarp_image::debug::{Encoding, Type};
use rewarp_trace::history::Instruction;

use crate::error::{Error, Result};
use crate::expression::{Evaluator, definition, parse_type};
use crate::modules::launched_kernels;
use crate::values::format::{MAX_ELEMENTS, quoted};
use crate::values::value::{Area, Content, Value, integer_type};
use crate::{Caveat, Debugger, Format};

/// Of a record and its bases.
const MAX_MEMBER_NAMES: usize = 1000;

pub struct Examination {
    /// The address of each unit or text, in the space of the pointer that was given, and what is there.
    pub units: Vec<(u64, String)>,
    /// The size of a unit.
    pub unit: u8,
    /// An expression for the address that follows them.
    pub next: String,
    pub caveats: Vec<Caveat>,
}

/// The first byte that a pointer, an array or a number names.
fn first_byte(evaluator: &mut Evaluator, value: Value) -> Result<(Value, u64)> {
    let pointer = match &value.ty {
        Type::Pointer(_) => value,
        Type::Array { .. } | Type::Record { .. }
            if matches!(value.content, Content::At(Area::Parameters, _)) =>
        {
            return Err(Error::NoAddress);
        }
        Type::Array { .. } => evaluator.decayed(value)?,
        Type::Scalar(scalar) if matches!(scalar.encoding, Encoding::Signed | Encoding::Unsigned) => {
            Value::from_bits(Type::pointer_to(Type::Void), evaluator.bits(&value))
        }
        ty => return Err(Error::WrongType { action: "take an address from", ty: ty.to_string() }),
    };
    let address = evaluator.bits(&pointer).map_err(Error::NotKnown)?;
    Ok((evaluator.target(&pointer, Ok(0)).ok_or(Error::NoAddress)?, address as u64))
}

impl Debugger {
    /// `count` units from an address on, or texts for [`Format::String`]. With no size for the unit, it is that of
    /// the scalar pointed at, or else 4.
    pub fn examine(
        &mut self,
        text: &str,
        count: u64,
        unit: Option<u8>,
        format: Format,
    ) -> Result<Examination> {
        let ((units, unit, next), caveats) = self.with_value(text, |evaluator, value| {
            let (first, address) = first_byte(evaluator, value)?;
            let own = match &first.ty {
                Type::Scalar(scalar) if unit.is_none_or(|unit| unit == scalar.size) => Some(scalar.clone()),
                _ => None,
            };
            let unit = own.as_ref().map(|scalar| scalar.size).or(unit).unwrap_or(4).clamp(1, 16);
            let unit = if matches!(format, Format::Character | Format::String) { 1 } else { unit };
            let ty = Type::Scalar(own.filter(|own| own.size == unit).unwrap_or(integer_type(unit, true)));
            let (mut units, mut offset) = (Vec::new(), 0);
            for _ in 0..count {
                evaluator.source.outside().check_interrupt()?;
                let value = first.part(ty.clone(), offset);
                let text = (format == Format::String).then(|| evaluator.text_at(&value));
                let len = text
                    .as_ref()
                    .map(|text| text.iter().position(|it| *it == Ok(0)).map_or(MAX_ELEMENTS, |end| end + 1));
                let unknown = text.iter().flatten().find_map(|byte| byte.err()).map(|why| format!("<{why}>"));
                let shown = text.and_then(|text| quoted(&text)).or(unknown);
                let shown = shown.unwrap_or_else(|| evaluator.show(value, format).1);
                units.push((address.wrapping_add(offset), shown));
                offset += len.map_or(unit.into(), |len| len.min(MAX_ELEMENTS) as u64);
            }
            let space = match first.content {
                Content::At(Area::Shared, at) if at == address => "@shared ",
                Content::At(Area::Local { .. }, at) if at == address => "@local ",
                _ => "",
            };
            Ok((units, unit, format!("({space}{ty} *) {:#x}", address.wrapping_add(offset))))
        })?;
        Ok(Examination { units, unit, next, caveats })
    }

    /// The selected frame's function, from the instruction at the offset that an expression gives.
    pub fn instructions_at(&mut self, text: &str) -> Result<&[Instruction]> {
        let ((_, offset), _) = self.with_value(text, first_byte)?;
        let listing = self.listing(None)?;
        let start =
            listing.instructions.iter().position(|instruction| u64::from(instruction.offset) == offset);
        Ok(&listing.instructions
            [start.ok_or(Error::NoSuchInstruction { function: listing.function, offset })?..])
    }

    fn find_type(&mut self, text: &str) -> Result<Type> {
        let of_value = self.with_value(text, |_, value| Ok(value.ty));
        let named =
            parse_type(text, &self.focus.block.info, self.scopes()).filter(|(_, rest)| rest.is_empty());
        of_value.map(|(ty, _)| ty).or_else(|error| named.map_or(Err(error), |(ty, _)| ty))
    }

    /// Of an expression, or of a type.
    pub fn type_name(&mut self, text: &str) -> Result<String> {
        Ok(self.find_type(text)?.to_string())
    }

    /// [`Self::type_name`] with the members, in lines.
    pub fn type_definition(&mut self, text: &str) -> Result<Vec<String>> {
        Ok(definition(&self.find_type(text)?, &self.focus.block.info))
    }

    /// The members of what an expression is or points at; for an empty one, the variables that can be named.
    pub fn names_in(&mut self, text: &str) -> Vec<String> {
        let block = self.focus.block.clone();
        let mut names = Vec::new();
        if text.is_empty() {
            let locals = self.scopes().iter().flat_map(|&scope| block.info.variables(scope));
            names.extend(locals.chain(block.info.module_variables()).map(|variable| variable.name.clone()));
            names.extend(["threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize"].map(String::from));
        }
        let mut types: Vec<_> =
            self.find_type(if text.is_empty() { "this" } else { text }).into_iter().collect();
        for _ in 0..MAX_MEMBER_NAMES {
            match types.pop() {
                Some(Type::Pointer(pointer)) => types.push(pointer.target.clone()),
                Some(Type::Record { id, .. }) => {
                    for member in &block.info.record(id).members {
                        match &member.name {
                            Some(name) => names.push(name.clone()),
                            None => types.push(member.ty.clone()),
                        }
                    }
                }
                _ => break,
            }
        }
        names
    }

    /// The functions and files of this launch's code, and all kernels.
    pub fn location_names(&self) -> Vec<String> {
        let block = &self.focus.block;
        let symbols = block.levels().map(|(at, level)| block.symbol(at, level));
        let symbols: BTreeSet<_> =
            symbols.chain(launched_kernels(self.trace()).map(|it| &*it.name)).collect();
        let files = block.info.files().iter().map(|file| format!("{}:", file.name()));
        symbols.into_iter().map(|symbol| block.short_name(symbol)).chain(files).collect()
    }
}
