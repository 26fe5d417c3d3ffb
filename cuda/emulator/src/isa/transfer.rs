//! Loads, stores, asynchronous copies and fences.

use std::sync::atomic::{self, Ordering};

use rewarp_image::ptx::Operand;

use super::decoder::Decoder;
use super::lanes::accelerated;
use super::mbarrier;
use super::moves::elements;
use super::types::Type;
use crate::run::{Source, Window, activity, lanes};

/// The type of an element, and the size of the whole access.
pub fn take_shape(d: &mut Decoder, values: &[Operand]) -> Option<(Type, u32)> {
    let count = d.take(|modifier| modifier.strip_prefix('v')?.parse::<u8>().ok()).unwrap_or(1);
    let ty = d.take_type().filter(|ty| ty.width() >= 8 && values.len() == count.into())?;
    Some((ty, ty.width() / 8 * u32::from(count)))
}

/// Picks the instance of `Context::load` or `Context::store` for a size.
macro_rules! sized {
    ($method:ident $arguments:tt) => {
        sized!($method $arguments; 1, 2, 4, 8, 16, 32)
    };
    ($method:ident($size:expr, $address:expr, $rows:expr, $strong:expr); $($bytes:literal),*) => {
        match $size {
            $($bytes => {
                let rows: [u32; usize::div_ceil($bytes, 4)] = $rows.try_into().ok()?;
                Some(accelerated(
                    #[inline(always)]
                    move |context| context.$method::<$bytes, _>(&$address, &rows, $strong),
                ))
            })*
            _ => None,
        }
    };
}

pub fn load(d: &mut Decoder) -> Option<()> {
    let (strong, window, registers) = (d.take_ordering(), d.take_window(), elements(d.operand(0)?));
    let ((ty, size), address) = (take_shape(d, registers)?, d.address(1, window)?);
    d.unpack(registers, ty, |d, rows| sized!(load(size, address, rows, strong)).map(|it| d.push(it)))?;
    if strong {
        order(d, Ordering::Acquire);
    }
    Some(())
}

pub fn store(d: &mut Decoder) -> Option<()> {
    let (strong, window, values) = (d.take_ordering(), d.take_window(), elements(d.operand(1)?));
    let ((ty, size), address) = (take_shape(d, values)?, d.address(0, window)?);
    let rows = d.pack(values, ty)?;
    if strong {
        order(d, Ordering::Release);
    }
    d.push(sized!(store(size, address, rows, strong))?);
    Some(())
}

/// For the host and for other launches.
fn order(d: &mut Decoder, ordering: Ordering) {
    d.emit(move |_| {
        atomic::fence(ordering);
        Ok(())
    });
}

/// The copy is made at once, which is the earliest that PTX allows; so there is never one to wait for.
pub fn copy_async(d: &mut Decoder) -> Option<()> {
    d.flag("async").then_some(())?;
    if d.one_of(&["commit_group", "wait_group", "wait_all", "prefetch"]).is_some() {
        d.ignore(|_| true);
        return Some(());
    }
    if d.flag("bulk") {
        return copy_bulk(d);
    }
    if d.flag("mbarrier") {
        return mbarrier::arrive_after_copies(d);
    }
    let has_policy = d.flag("L2::cache_hint");
    d.take_ordering();
    let windows = (d.take_window(), d.take_window());
    let (to, from) = (d.address(0, Window::Shared)?, d.address(1, Window::Global)?);
    let operands = &d.operands()[..d.operands().len() - usize::from(has_policy)];
    let (&[_, _, Operand::Integer(size @ (4 | 8 | 16)), ref rest @ ..], (Window::Shared, Window::Global)) =
        (operands, windows)
    else {
        return None;
    };
    let size = size as u64;
    let available = match rest {
        [] => d.constant(size),
        [Operand::Register(index)] if d.scope.frame.registers[*index as usize].1 == 1 => {
            let (ignore, available) = (d.source(3, Type::PRED)?, d.scratch());
            d.scalar(available, [ignore], move |[ignore]| if ignore == 0 { size } else { 0 });
            available.into()
        }
        _ => d.source(3, Type::B32)?,
    };
    d.emit(move |context| {
        let available = context.values(available).map(|available| available.min(size));
        context.fault_lanes(|context, lane| {
            let (source, target) = (context.place(&from, lane), context.place(&to, lane));
            let unreadable =
                if available[lane] > 0 { context.fault_at(source, available[lane], size) } else { None };
            unreadable.or_else(|| context.fault_at(target, size, size))
        })?;
        for lane in lanes(context.mask) {
            let mut bytes = [0; 16];
            context.read(lane, context.place(&from, lane), &mut bytes[..available[lane] as usize]);
            context.write(lane, context.place(&to, lane), &bytes[..size as usize]);
        }
        Ok(())
    });
    Some(())
}

/// The plain form of `cp.async.bulk`, with no tensor map, which Thrust uses on sm_90.
fn copy_bulk(d: &mut Decoder) -> Option<()> {
    d.take_ordering();
    let (to_window, from_window) = (d.take_window(), d.take_window());
    let (to, from, size) = (d.address(0, to_window)?, d.address(1, from_window)?, d.source(2, Type::B32)?);
    let signals = d.one_of(&["mbarrier::complete_tx::bytes", "bulk_group"])? != "bulk_group";
    let barrier = if signals { Some(d.address(3, Window::Shared)?) } else { None };
    d.emit(move |context| {
        context.fault_lanes(|context, lane| {
            let len = context.value(size, lane);
            let mut ranges = [(from, len, 16), (to, len, 16)].into_iter().chain(barrier.map(|at| (at, 8, 8)));
            ranges.find_map(|(at, len, align)| context.fault_at(context.place(&at, lane), len, align))
        })?;
        for lane in lanes(context.mask) {
            // One side is in shared memory, which bounds the length.
            let mut bytes = vec![0; context.value(size, lane) as usize];
            context.read(lane, context.place(&from, lane), &mut bytes);
            context.write(lane, context.place(&to, lane), &bytes);
        }
        Ok(())
    });
    barrier.into_iter().for_each(|barrier| mbarrier::deliver(d, barrier, size));
    [to_window, from_window].contains(&Window::Shared).then_some(())
}

pub fn fence(d: &mut Decoder) -> Option<()> {
    let within_block = d.flag("cta") || d.flag("proxy");
    d.ignore(|_| true);
    // A loop of plain loads and a fence is a wait too.
    let activity = if within_block { activity::POLLED } else { activity::POLLED | activity::LOOKED_OUT };
    d.emit(move |context| {
        context.activity |= activity;
        atomic::fence(Ordering::SeqCst);
        Ok(())
    });
    Some(())
}

/// Instructions that only tune a GPU's caches or scheduling.
pub fn hint(d: &mut Decoder) -> Option<()> {
    d.ignore(|_| true);
    if d.opcode() == "createpolicy" {
        let target = d.target()?;
        d.copy(target, Source::ZERO);
    }
    Some(())
}
