//! `alloca`. Frames have fixed sizes, so a program that uses it gets an arena below its stack.
//!
//! The first word of the arena says how much of the rest is taken. A function that allocates notes that
//! on entry and puts it back when it returns.

use rewarp_image::ptx::Operand;
use rewarp_trace::history::Cause;

use super::decoder::Decoder;
use super::frame::ARENA_MARK;
use super::types::Type;
use crate::run::{LANES, STACK_OVERFLOW, Source, Target, lanes};

/// Sixteen times a GPU's default stack.
pub const ARENA_BYTES: u32 = 16 << 10;
const TAKEN_BYTES: u64 = 4;

fn save(d: &mut Decoder, target: Target) {
    d.emit(move |context| {
        context.reach_local(TAKEN_BYTES);
        context.set_values(target, &context.warp.local[0].map(u64::from));
        Ok(())
    });
}

fn restore(d: &mut Decoder, source: Source) {
    d.emit(move |context| {
        context.reach_local(TAKEN_BYTES);
        lanes(context.mask).for_each(|lane| context.warp.local[0][lane] = context.row(source.low)[lane]);
        Ok(())
    });
}

pub fn enter(d: &mut Decoder) {
    if d.scope.frame.uses_arena {
        save(d, Target::row(ARENA_MARK));
    }
}

pub fn leave(d: &mut Decoder) {
    if d.scope.frame.uses_arena {
        restore(d, Source::row(ARENA_MARK));
    }
}

pub fn operation(d: &mut Decoder) -> Option<()> {
    let ty = d.take_integer()?;
    if d.opcode() == "stackrestore" {
        return d.source(0, ty).map(|source| restore(d, source));
    }
    let (target, taken) = (d.target()?, d.scratch());
    if d.opcode() == "stacksave" {
        save(d, target);
        return Some(());
    }
    let align = if let Some(&Operand::Integer(align @ 16..)) = d.operand(2) { align as u64 } else { 16 };
    let size = d.source(1, Type::B64)?;
    save(d, taken);
    d.emit(move |context| {
        let starts =
            context.row(taken.low).map(|taken| (u64::from(taken) + TAKEN_BYTES).next_multiple_of(align));
        let ends: [u64; LANES] =
            std::array::from_fn(|lane| starts[lane].saturating_add(context.value(size, lane)));
        context.fault_lanes(|_, lane| {
            (ends[lane] > ARENA_BYTES.into()).then(|| Cause::Other(STACK_OVERFLOW.to_owned()))
        })?;
        context.set_values(target, &starts);
        context.set_values(taken, &ends);
        Ok(())
    });
    restore(d, taken.into());
    Some(())
}
