//! The memory that probes write to. It is the device's, or pinned memory for a launch that is expected to fault.

use std::borrow::Cow;
use std::mem::ManuallyDrop;

use rewarp_driver::HostBuffer;
use rewarp_probes::{Kernel, Log, Pass, Plan, Table};
use rewarp_trace::Span;

use super::{DEVICE_LOG, Gpu, HOLD_MS, HOST_LOG};
use crate::Error;
use crate::device::{Call, Finish};

pub(super) const PAGE: u64 = 64 << 10;

/// Pinned memory, which outlives a fault. After a launch that does not complete, freeing it could wait for
/// ever, and the worker is about to end.
pub(super) struct PinnedLog(pub ManuallyDrop<HostBuffer>);

impl PinnedLog {
    pub fn release(self, finish: Finish) {
        if finish == Finish::Completed {
            drop(ManuallyDrop::into_inner(self.0));
        }
    }
}

/// What a probed run has left.
pub(super) struct Output<'a> {
    gpu: &'a mut Gpu,
    span: Span,
    pinned: Option<PinnedLog>,
    offenders: Option<PinnedLog>,
    pub finish: Finish,
}

pub(super) enum Memory<'a> {
    Pinned(&'a [u8]),
    Device { gpu: &'a Gpu, start: u64, is_running: bool },
}

pub(super) fn output_address(faults: bool) -> u64 {
    if faults { HOST_LOG.start } else { DEVICE_LOG.start }
}

impl Gpu {
    pub(super) fn pin(&self, span: Span) -> Result<PinnedLog, Error> {
        let len = span.len.next_multiple_of(PAGE) as usize;
        Ok(PinnedLog(ManuallyDrop::new(HostBuffer::at(self.driver, span.start, len)?)))
    }

    /// Runs a pass that writes to `span`, which starts at an [`output_address`].
    pub(super) fn run_into(
        &mut self,
        call: &Call<'_>,
        kernel: &Kernel<'_>,
        plan: &Plan,
        pass: Pass<'_>,
        span: Span,
    ) -> Result<Output<'_>, Error> {
        let (mut plan, mut pinned, mut offenders) = (plan.clone(), None, None);
        if span.start == HOST_LOG.start {
            // With a guard, offenders wait, so that the other threads get as far as they can.
            if plan.guard.is_none() {
                offenders = Some(self.add_guard(call, &mut plan, HOLD_MS)?);
            }
            pinned = Some(self.pin(span)?);
        } else {
            self.memory.map(span)?;
        }
        let finish = self.run_probed(call, kernel, &plan, pass)?;
        Ok(Output { gpu: self, span, pinned, offenders, finish })
    }
}

impl Output<'_> {
    /// Gives `None` if a fault has taken the memory with it.
    pub fn read<T>(
        self,
        decode: impl FnOnce(&Memory<'_>) -> Result<T, Error>,
    ) -> Result<(Option<T>, Finish), Error> {
        let Output { gpu, span, mut pinned, offenders, finish } = self;
        let decoded = decode(&match (&mut pinned, finish) {
            (Some(pinned), _) => Memory::Pinned(pinned.0.bytes()),
            (None, Finish::Faulted(_)) => return Ok((None, finish)),
            (None, _) => Memory::Device { gpu, start: span.start, is_running: finish == Finish::TimedOut },
        })?;
        if pinned.is_none() && finish == Finish::Completed {
            gpu.memory.unmap(span)?;
        }
        offenders.into_iter().chain(pinned).for_each(|buffer| buffer.release(finish));
        Ok((Some(decoded), finish))
    }
}

impl<'a> Memory<'a> {
    pub fn at(&self, offset: u64, len: u64) -> Result<Cow<'a, [u8]>, Error> {
        Ok(match *self {
            Memory::Pinned(bytes) => bytes[offset as usize..][..len as usize].into(),
            Memory::Device { gpu, start, is_running: true } => {
                gpu.driver.read_beside_launch(start + offset, len)?.into()
            }
            Memory::Device { gpu, start, .. } => gpu.driver.read(start + offset, len)?.into(),
        })
    }

    /// The part of a table that is in use.
    pub fn used_of(&self, table: &Table<'_>) -> Result<Cow<'a, [u8]>, Error> {
        self.at(0, table.used(u32::from_le_bytes(self.at(0, 4)?.as_chunks().0[0])))
    }

    /// The rows of a log that are in use: all up to one in which no thread has an entry.
    pub fn rows_of(&self, log: &Log) -> Result<Cow<'a, [u8]>, Error> {
        let row = u64::from(log.row_len());
        let (mut used, mut empty) = (0, u64::from(log.limit()) / row);
        while used < empty {
            let middle = used.midpoint(empty);
            let is_used = self.at(middle * row, row)?.iter().any(|&byte| byte != 0);
            (used, empty) = if is_used { (middle + 1, empty) } else { (used, middle) };
        }
        self.at(0, used.max(1) * row)
    }
}
