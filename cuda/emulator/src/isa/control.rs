//! Branches, calls and the ways in which a thread stops.

use rewarp_image::ptx::Operand;
use rewarp_trace::history::Cause;

use super::alloca;
use super::decoder::Decoder;
use super::frame::{Home, call_lists, slots};
use super::types::Type;
use crate::run::{Call, Callee, Context, Control, Source, activity, lanes};
use crate::runtime;

pub fn jump(d: &mut Decoder) -> Option<()> {
    d.ignore(|modifier| matches!(modifier, "uni" | "idx"));
    let (entry, body) = (d.scope.entry, d.scope.body);
    d.control = match (d.opcode(), d.operands()) {
        ("bra", [Operand::Label(ordinal)]) => Control::Branch(entry + ordinal),
        ("brx", [_, Operand::Labels(ordinals)]) => {
            Control::Table(d.source(0, Type::B32)?, ordinals.iter().map(|ordinal| entry + ordinal).collect())
        }
        ("ret", []) => {
            let (offsets, _) = slots(body, body.parameters.iter().chain(&body.results));
            for (result, &offset) in body.results.iter().zip(&offsets[body.parameters.len()..]) {
                to_slot(d, result, offset, Type::B64)?;
            }
            alloca::leave(d);
            Control::Return
        }
        ("exit", []) => Control::Exit,
        ("trap" | "brkpt", []) => {
            d.emit(|context| context.fault_lanes(|_, _| Some(Cause::Trap)));
            Control::Exit
        }
        _ => return None,
    };
    Some(())
}

/// What a call does before the first instruction. A kernel has none of it.
pub fn prologue(d: &mut Decoder) -> Option<()> {
    let body = d.scope.body;
    alloca::enter(d);
    body.parameters
        .iter()
        .zip(slots(body, &body.parameters).0)
        .try_for_each(|(operand, at)| from_slot(d, operand, at))
}

/// The first row of local memory of a slot, if the thread can reach it.
fn slot_row(context: &mut Context, offset: u64, rows: u64) -> Option<usize> {
    let address = u64::from(context.stack) + offset;
    context.reach_local(address + 4 * rows).then_some(address as usize / 4)
}

fn in_place(d: &Decoder, operand: &Operand, offset: u64) -> bool {
    d.home(operand).is_some_and(|(_, home)| home == Home::Stack(offset))
}

/// Puts a register or a constant in a slot. Compilers use `.param` variables, which are there already.
fn to_slot(d: &mut Decoder, operand: &Operand, offset: u64, ty: Type) -> Option<()> {
    if matches!(operand, Operand::Variable(_)) {
        return in_place(d, operand, offset).then_some(());
    }
    let Source { low, high } = d.source_of(operand, ty)?;
    d.emit(move |context| {
        if let Some(first) = slot_row(context, offset, 2) {
            for lane in lanes(context.mask) {
                context.warp.local[first][lane] = context.row(low)[lane];
                context.warp.local[first + 1][lane] = context.row(high)[lane];
            }
        }
        Ok(())
    });
    Some(())
}

fn from_slot(d: &mut Decoder, operand: &Operand, offset: u64) -> Option<()> {
    if matches!(operand, Operand::Variable(_)) {
        return in_place(d, operand, offset).then_some(());
    }
    let target = d.target_of(operand)?;
    d.emit(move |context| {
        if let Some(first) = slot_row(context, offset, 2) {
            let (low, high) = (context.warp.local[first], context.warp.local[first + 1]);
            context.set_row(target.low, &low);
            context.set_row(target.high, &high);
        }
        Ok(())
    });
    Some(())
}

pub fn call(d: &mut Decoder) -> Option<()> {
    d.flag("uni");
    let (scope, [callee, arguments, results]) = (d.scope, call_lists(d.instruction)?);
    let (mut offsets, _) = slots(scope.body, arguments.iter().chain(results));
    offsets.iter_mut().for_each(|offset| *offset += u64::from(scope.frame.local_bytes));
    let declared = match callee[0] {
        Operand::Symbol(name) => Some(scope.module.ptx.function_index(name)?),
        _ => None,
    };

    results.iter().zip(&offsets[arguments.len()..]).try_for_each(|(result, &at)| from_slot(d, result, at))?;
    let epilogue = d.take_action();
    for (index, (argument, &offset)) in arguments.iter().zip(&offsets).enumerate() {
        let parameter =
            declared.and_then(|declared| scope.module.ptx.functions[declared].parameters.get(index));
        let narrow = parameter.is_some_and(|parameter| parameter.variable.size <= 4);
        to_slot(d, argument, offset, if narrow { Type::B32 } else { Type::B64 })?;
    }
    let callee = match declared.map(|declared| (declared, scope.indices.get(&declared))) {
        None => Callee::Indirect(d.source_of(&callee[0], Type::B64)?),
        Some((_, Some(&index))) => Callee::Direct(Some(index).filter(|&index| index != 0)?),
        Some((declared, None)) => {
            d.push(runtime::builtin(&scope.module.ptx.functions[declared].name, offsets)?);
            epilogue.into_iter().for_each(|epilogue| d.push(epilogue));
            return Some(());
        }
    };
    d.control = Control::Call(Box::new(Call { callee, epilogue, results: std::mem::take(&mut d.writes) }));
    Some(())
}

pub fn sleep(d: &mut Decoder) -> Option<()> {
    /// The manual caps a sleep at a millisecond.
    const LONGEST: u64 = 1_000_000;
    let duration = d.take_integer().and_then(|ty| d.source(0, ty))?;
    d.emit(move |context| {
        context.in_turn()?;
        let longest = lanes(context.mask).map(|lane| context.value(duration, lane)).max().unwrap_or(0);
        context.warp.wakes = context.elapsed() + longest.min(LONGEST);
        context.activity |= activity::POLLED | activity::LOOKED_OUT | activity::TIMED;
        Ok(())
    });
    d.control = Control::Pause;
    Some(())
}
