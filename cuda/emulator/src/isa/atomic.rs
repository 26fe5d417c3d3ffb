//! `atom` and `red`. Lanes act in order.

use rewarp_trace::history::Space;

use super::decoder::Decoder;
use super::float::{choose, propagate};
use super::format::{F32, F64, Rounding, sum_to_odd};
use super::moves::elements;
use super::transfer::take_shape;
use super::types::Type;
use crate::Caveat;
use crate::run::{Address, Context, LANES, SpaceAddress, Stop, Target, lanes};

/// From an element's old value, the operand, and whether the place is global, to the new value.
type Change = Box<dyn Fn(u64, u64, bool) -> u64 + Send + Sync>;

fn change(operation: &str, ty: Type) -> Option<Change> {
    let largest = operation == "max";
    Some(match (operation, ty.format()) {
        ("add", Some(F64)) => Box::new(|old, b, global| {
            // The adder in the L2 cache passes a NaN on as it is.
            let nan = [b, old].into_iter().find(|&bits| global && f64::from_bits(bits).is_nan());
            nan.unwrap_or_else(|| propagate(f64::from_bits(old) + f64::from_bits(b), [old, b]))
        }),
        ("add", Some(format)) => Box::new(move |old, b, global| {
            let flush = |bits| if global && format == F32 { format.flush(bits) } else { bits };
            let sum = sum_to_odd(format.value(flush(old)), format.value(flush(b)), Rounding::Nearest);
            flush(format.round(sum, Rounding::Nearest))
        }),
        ("min" | "max", Some(format)) => Box::new(move |old, b, _| choose(format, largest, [old, b])),
        ("min" | "max", None) => {
            Box::new(move |old, b, _| if (ty.integer(old) > ty.integer(b)) == largest { old } else { b })
        }
        ("add", None) => Box::new(|old, b, _| old.wrapping_add(b)),
        ("and", None) => Box::new(|old, b, _| old & b),
        ("or", None) => Box::new(|old, b, _| old | b),
        ("xor", None) => Box::new(|old, b, _| old ^ b),
        ("inc", None) => Box::new(|old, limit, _| if old >= limit { 0 } else { old + 1 }),
        ("dec", None) => Box::new(|old, limit, _| if old == 0 || old > limit { limit } else { old - 1 }),
        _ => return None,
    })
}

impl Context<'_> {
    /// Each lane's place, provided that all active lanes may make an atomic change there.
    pub fn locate_atomic(&mut self, address: &Address, size: u64) -> Result<[SpaceAddress; LANES], Stop> {
        let places = self.locate(address, size)?;
        let global = lanes(self.mask).find(|&lane| places[lane].space == Space::Global);
        global.map_or(Ok(()), |lane| self.communicate(places[lane])).map(|()| places)
    }
}

fn change_words(
    context: &mut Context,
    address: &Address,
    [result, operand]: [u32; 2],
    change: &Change,
) -> Result<(), Stop> {
    let (places, mut values) = (context.locate_atomic(address, 4)?, *context.row(operand));
    for lane in lanes(context.mask) {
        let (operand, global) = (values[lane].into(), places[lane].space == Space::Global);
        values[lane] =
            context.update(lane, places[lane], 4, |old| change(old as u64, operand, global).into()) as u32;
    }
    context.set_row(result, &values);
    Ok(())
}

pub fn atomic(d: &mut Decoder) -> Option<()> {
    d.take_ordering();
    d.flag("noftz");
    let operation = d.one_of(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"])?;
    let (window, at) = (d.take_window(), usize::from(d.opcode() == "atom"));
    let values = elements(d.operand(at + 1)?);
    let (ty, size) = take_shape(d, values).filter(|&(_, size)| size <= 16 && size.is_power_of_two())?;
    let address = d.address(at, window)?;
    let (compares, first) = (operation == "cas", d.pack(values, ty)?);
    let second = if compares { d.pack(elements(d.operand(at + 2)?), ty)? } else { Vec::new() };
    let change = if compares || operation == "exch" {
        None
    } else {
        Some(change(operation, ty).filter(|_| ty.bits <= 64)?)
    };
    if ty.format().is_some() && operation == "add" {
        d.caveat(Caveat::FloatAtomics);
    }
    let act = move |d: &mut Decoder, results: &[u32]| {
        let change = match change {
            // The common case, without the cost of 128-bit values.
            Some(change) if size == 4 && ty.bits == 32 => {
                let result = results.first().copied().unwrap_or(Target::DISCARD);
                d.emit(move |context| change_words(context, &address, [result, first[0]], &change));
                return Some(());
            }
            other => other,
        };
        let results = results.to_vec();
        d.emit(move |context| {
            let (places, mut old) = (context.locate_atomic(&address, size.into())?, [0; LANES]);
            for lane in lanes(context.mask) {
                let gather = |rows: &[u32]| {
                    rows.iter().rev().fold(0, |value, &row| value << 32 | u128::from(context.row(row)[lane]))
                };
                let (first, second) = (gather(&first) & u128::MAX >> (128 - 8 * size), gather(&second));
                let global = places[lane].space == Space::Global;
                old[lane] = context.update(lane, places[lane], size as usize, |old| match &change {
                    Some(change) => (0..size * 8).step_by(ty.bits as usize).fold(0, |new, shift| {
                        let element = |packed: u128| (packed >> shift) as u64 & ty.mask();
                        new | u128::from(change(element(old), element(first), global) & ty.mask()) << shift
                    }),
                    None if !compares => first,
                    None if old == first => second,
                    None => old,
                });
            }
            for (&row, shift) in results.iter().zip((0..128).step_by(32)) {
                context.set_row(row, &old.map(|value| (value >> shift) as u32));
            }
            Ok(())
        });
        Some(())
    };
    if at == 0 { act(d, &[]) } else { d.unpack(elements(d.operand(0)?), ty, act) }
}
