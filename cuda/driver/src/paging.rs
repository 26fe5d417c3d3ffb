//! Reads and changes device memory while the program's kernels run. The safety rules are those of `calls`.
//!
//! Plain copies need no multiprocessor, so they get through even if a kernel that waits for the host fills the GPU.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::{ACCESS_READ_WRITE, Handle, LOCATION_DEVICE, MemAccess};
use crate::addresses::MANAGED_STAGING;
use crate::calls::call;
use crate::{CallError, Driver, HostBuffer, Shape};

type Result<T> = std::result::Result<T, CallError>;

const STAGED_BYTES: usize = 4 << 20;
/// The request of [`Channel::begin_update`] lies behind those.
const REQUEST_BYTES: usize = 4096;
/// Each context has a channel, with a buffer in a slot of its own.
const SLOT_LEN: u64 = 8 << 20;
const SLOTS: u64 = 1 << 16;
const THREADS: u32 = 256;

/// An atomic change of an aligned word.
#[derive(Clone, Copy)]
pub struct Update {
    pub address: u64,
    /// It has 8 bytes, and else 4.
    pub is_wide: bool,
    /// `new - old` is added to whatever the word holds. Otherwise it becomes `new` only if it holds `old`.
    pub is_addition: bool,
    pub old: u64,
    pub new: u64,
}

/// It belongs to the context that was current when it was made.
pub struct Channel {
    driver: &'static Driver,
    stream: Handle,
    /// An update may never get a multiprocessor, and must not hold copies up then.
    update_stream: Handle,
    merge_kernel: Handle,
    update_kernel: Handle,
    buffer: HostBuffer,
    /// How many bytes of the buffer queued work may still read.
    staged: usize,
}

impl Driver {
    /// Lets one more device use a whole mapping.
    pub fn allow_access(&self, device: i32, address: u64, size: u64) -> Result<()> {
        let access = MemAccess { location_kind: LOCATION_DEVICE, location: device, flags: ACCESS_READ_WRITE };
        call!(self.cuMemSetAccess(address, size as usize, &access, 1))
    }

    pub fn synchronize_context(&self) -> Result<()> {
        call!(self.cuCtxSynchronize())
    }

    pub fn total_memory(&self, device: i32) -> Result<u64> {
        let mut total = 0;
        call!(self.cuDeviceTotalMem_v2(&mut total, device)).map(|()| total as u64)
    }
}

impl Channel {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let address = MANAGED_STAGING + MADE.fetch_add(1, Ordering::Relaxed) % SLOTS * SLOT_LEN;
        let module = driver.load_module(include_bytes!("paging.ptx"))?;
        let channel = Channel {
            driver,
            stream: driver.create_stream()?,
            update_stream: driver.create_stream()?,
            merge_kernel: driver.function(module, "rewarp_merge")?,
            update_kernel: driver.function(module, "rewarp_update")?,
            buffer: HostBuffer::at(driver, address, STAGED_BYTES + REQUEST_BYTES)?,
            staged: 0,
        };
        // A first launch may wait for the whole context, so it comes before kernels can wait for the host.
        driver.launch(channel.merge_kernel, Shape::linear(1, 1), channel.stream, &[0; 24])?;
        channel.launch_update(channel.stream)?;
        driver.synchronize(channel.stream).map(|()| channel)
    }

    /// Calls `take` with the address and bytes of each part in turn. It comes after all that has been queued.
    pub fn read(&mut self, address: u64, len: u64, mut take: impl FnMut(u64, &[u8])) -> Result<()> {
        for start in (address..address + len).step_by(STAGED_BYTES) {
            let part = 0..STAGED_BYTES.min((address + len - start) as usize);
            self.driver.download(&mut self.buffer, part.clone(), start, self.stream)?;
            self.finish()?;
            take(start, &self.buffer.bytes()[part]);
        }
        Ok(())
    }

    /// Queues a copy of `bytes`.
    pub fn write(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        (address..).step_by(STAGED_BYTES).zip(bytes.chunks(STAGED_BYTES)).try_for_each(|(to, bytes)| {
            let (driver, place) = (self.driver, self.stage(bytes.len())?);
            let from = &mut self.buffer.bytes()[place];
            from.copy_from_slice(bytes);
            call!(driver.cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.stream))
        })
    }

    /// Queues a store of those bytes of `after` that differ from `before`. They have one length, of at most 2 MiB.
    /// It needs a multiprocessor.
    pub fn merge(&mut self, address: u64, before: &[u8], after: &[u8]) -> Result<()> {
        let place = self.stage(2 * after.len())?;
        let (first, second) = self.buffer.bytes()[place.clone()].split_at_mut(after.len());
        first.copy_from_slice(after);
        second.copy_from_slice(before);
        let parameters = [address, self.buffer.address() + place.start as u64, after.len() as u64];
        let shape = Shape::linear((after.len() as u32).div_ceil(THREADS), THREADS);
        self.driver.launch(
            self.merge_kernel,
            shape,
            self.stream,
            parameters.map(u64::to_le_bytes).as_flattened(),
        )
    }

    /// Queues the zeroing of memory. It needs a multiprocessor.
    pub fn clear(&mut self, address: u64, len: u64) -> Result<()> {
        let driver = self.driver;
        call!(driver.cuMemsetD8Async(address, 0, len as usize, self.stream))
    }

    /// Waits for all that has been queued.
    pub fn finish(&mut self) -> Result<()> {
        self.staged = 0;
        self.driver.synchronize(self.stream)
    }

    fn stage(&mut self, len: usize) -> Result<Range<usize>> {
        if self.staged + len > STAGED_BYTES {
            self.finish()?;
        }
        self.staged += len;
        Ok(self.staged - len..self.staged)
    }

    /// False if the one before has not run yet.
    pub fn begin_update(&mut self, update: Update) -> Result<bool> {
        if !self.driver.is_idle(self.update_stream)? {
            return Ok(false);
        }
        let operation = 1 | u64::from(update.is_wide) << 1 | u64::from(update.is_addition) << 2;
        let request = [operation, update.address, update.old, update.new].map(u64::to_le_bytes);
        self.buffer.bytes()[STAGED_BYTES..][..32].copy_from_slice(request.as_flattened());
        self.launch_update(self.update_stream).map(|()| true)
    }

    /// What the word held just before the update. `None` until that has run.
    pub fn found_by_update(&mut self) -> Result<Option<u64>> {
        let has_run = self.driver.is_idle(self.update_stream)?;
        let found = self.buffer.bytes()[STAGED_BYTES + 32..].first_chunk().filter(|_| has_run);
        Ok(found.map(|word| u64::from_le_bytes(*word)))
    }

    /// An update that has not begun will do nothing.
    pub fn cancel_update(&self) {
        self.buffer.words()[STAGED_BYTES / 4].store(0, Ordering::SeqCst);
    }

    fn launch_update(&self, stream: Handle) -> Result<()> {
        let request = self.buffer.address() + STAGED_BYTES as u64;
        self.driver.launch(self.update_kernel, Shape::linear(1, 1), stream, &request.to_le_bytes())
    }
}
