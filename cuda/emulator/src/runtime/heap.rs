//! Device `malloc`. All its state is in the heap's own memory, and zeros are an empty heap.
//!
//! The heap is a row of 16-byte units. The first hold where to search next, and a bit for each unit
//! that is in use. The unit before a block holds the block's length and a check word.

use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_trace::Span;
use rewarp_trace::history::Cause;

use crate::layout::{PRIVATE_HEAP, PRIVATE_HEAP_BYTES};
use crate::memory::View;
use crate::run::Context;

const UNIT: u64 = 16;

pub struct Heap<'c> {
    memory: &'c View<'c>,
    start: u64,
    units: u64,
    /// Launches on other threads may use the same heap.
    _lock: MutexGuard<'static, ()>,
}

impl<'c> Heap<'c> {
    pub fn of(context: &'c mut Context) -> Heap<'c> {
        static LOCK: Mutex<()> = Mutex::new(());
        let span = context.job.options.heap.unwrap_or(Span::new(PRIVATE_HEAP, PRIVATE_HEAP_BYTES));
        let usable = span.start.is_multiple_of(UNIT) && context.global.is_mapped(span.start, span.len);
        let (units, _lock) =
            (if usable { span.len / UNIT } else { 0 }, LOCK.lock().unwrap_or_else(PoisonError::into_inner));
        Heap { memory: &context.global, start: span.start, units, _lock }
    }

    fn word(&self, offset: u64) -> u64 {
        let mut bytes = [0; 8];
        self.memory.read(self.start + offset, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn set_word(&self, offset: u64, value: u64) {
        self.memory.write(self.start + offset, &value.to_le_bytes());
    }

    fn first_unit(&self) -> u64 {
        2 + self.units / (8 * UNIT)
    }

    /// The first unit in the range whose bit is `used`, or the range's end.
    fn find(&self, mut unit: u64, end: u64, used: bool) -> u64 {
        while unit < end {
            let bits = self.word(UNIT + unit / 64 * 8);
            match (if used { bits } else { !bits }) >> (unit % 64) {
                0 => unit = unit / 64 * 64 + 64,
                found => return end.min(unit + u64::from(found.trailing_zeros())),
            }
        }
        end
    }

    fn mark(&self, mut unit: u64, end: u64, used: bool) {
        while unit < end {
            let (offset, count) = (UNIT + unit / 64 * 8, (end - unit).min(64 - unit % 64));
            let (old, bits) = (self.word(offset), u64::MAX >> (64 - count) << (unit % 64));
            self.set_word(offset, if used { old | bits } else { old & !bits });
            unit += count;
        }
    }

    pub fn allocate(&self, size: u64, align: u64) -> Option<u64> {
        let (needed, align) = (size.div_ceil(UNIT).max(1) + 1, align.max(UNIT));
        (self.units > self.first_unit() && align.is_power_of_two()).then_some(())?;
        let search = |mut unit: u64| loop {
            let address = (self.start + (self.find(unit, self.units, false) + 1) * UNIT)
                .checked_next_multiple_of(align)?;
            let header = (address - self.start) / UNIT - 1;
            let end = Some(header + needed).filter(|&end| end <= self.units)?;
            unit = self.find(header, end, true);
            if unit == end {
                return Some(header);
            }
        };
        let header = search(self.word(0).clamp(self.first_unit(), self.units))
            .or_else(|| search(self.first_unit()))?;
        self.mark(header, header + needed, true);
        self.set_word(0, header + needed);
        self.set_word(header * UNIT, needed);
        self.set_word(header * UNIT + 8, !header ^ needed);
        Some(self.start + (header + 1) * UNIT)
    }

    pub fn free(&self, address: u64) -> Result<(), Cause> {
        if address == 0 {
            return Ok(());
        }
        let header = (address.wrapping_sub(self.start) / UNIT).wrapping_sub(1);
        let inside = address.is_multiple_of(UNIT) && (self.first_unit()..self.units).contains(&header);
        let units = inside.then(|| self.word(header * UNIT));
        let units = units
            .filter(|&units| units <= self.units - header && self.word(header * UNIT + 8) == !header ^ units);
        let units =
            units.ok_or_else(|| Cause::Other(format!("free({address:#x}): malloc has no such block")))?;
        self.set_word(header * UNIT + 8, 0);
        self.mark(header, header + units, false);
        Ok(())
    }
}
