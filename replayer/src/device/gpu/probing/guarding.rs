//! What a guard needs to know, in order to tell an access that will fault.

use rewarp_driver::abi::{DEVICE_RESERVED_SHARED_BYTES, FUNCTION_SHARED_BYTES, LIMIT_HEAP_SIZE};
use rewarp_driver::heap::DRIVER_ADDRESSES;
use rewarp_probes::{GRANULE, GRANULES, Guard, OFFENDER_LIST_LEN, Plan};
use rewarp_trace::{Span, procfs};

use super::HOLD_MS;
use super::output::PinnedLog;
use crate::Error;
use crate::device::Call;
use crate::device::gpu::Gpu;
use crate::device::gpu::memory::{GUARD_TABLE, OFFENDER_LIST};

/// Shared memory is allotted in these units, and an access faults only past the last one.
const SHARED_UNIT: u32 = 128;
/// What the driver may put beside its heap.
const HEAP_MARGIN: u64 = 256 << 20;

impl Gpu {
    /// Gives the list that the guard will fill.
    pub(super) fn add_guard(
        &mut self,
        call: &Call<'_>,
        plan: &mut Plan,
        hold_ms: u32,
    ) -> Result<PinnedLog, Error> {
        let driver = self.driver;
        let function = self.modules.plain(call)?.prepare(call)?;
        let used = driver
            .function_attribute(function, FUNCTION_SHARED_BYTES)?
            .saturating_add(call.launch.shared_bytes);
        let shared_limit = used.next_multiple_of(SHARED_UNIT)
            + driver.device_attribute(self.ordinal, DEVICE_RESERVED_SHARED_BYTES)?;
        plan.guard = Some(Guard {
            table: GUARD_TABLE.start,
            list: OFFENDER_LIST,
            shared_limit,
            focus_hold_ms: HOLD_MS,
            hold_ms,
        });
        self.pin(Span::new(OFFENDER_LIST, OFFENDER_LIST_LEN as u64))
    }

    /// Marks every address that may be valid. The driver keeps the host's side of all its own GPU addresses
    /// (heap, constant banks, windows) inaccessible or shared, so the process's map shows them. It also shows
    /// reservations with nothing behind them. Most move from one process to the next, so another run gets past
    /// them; in the one that does not, only a heap is of use to a kernel.
    pub(super) fn fill_guard_table(&mut self) -> Result<(), Error> {
        let maps = procfs::own_maps().map_err(|error| Error::Probes(error.to_string()))?;
        let heap_len = self.driver.limit(LIMIT_HEAP_SIZE)?;
        let drivers = maps.lines().filter_map(|line| {
            let (range, permissions) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let span =
                Span::between(u64::from_str_radix(start, 16).ok()?, u64::from_str_radix(end, 16).ok()?);
            match permissions.get(..4)? {
                "---p" if DRIVER_ADDRESSES.contains(&span.start) => (span.len >= heap_len)
                    .then(|| Span::new(span.start, span.len.min(heap_len.saturating_add(HEAP_MARGIN)))),
                other => (other == "---p" || other.ends_with('s')).then_some(span),
            }
        });
        let (reserved, backed) = self.memory.reserved_and_backed();
        let valid: Vec<_> = drivers.flat_map(|span| reserved.missing(span)).chain(backed).collect();
        self.memory.map(GUARD_TABLE)?;
        for span in valid
            .into_iter()
            .map(|span| span.rounded_out(GRANULE))
            .filter(|span| span.end() <= u64::from(GRANULES) * GRANULE)
        {
            self.driver.fill(GUARD_TABLE.start + span.start / GRANULE, span.len / GRANULE, 1, 1)?;
        }
        Ok(())
    }
}
