//! What hashing needs when it is queued among a program's work: a list of its own, and memory for changed pages.
//! Each belongs to the context that was current when it was made. The safety rules are those of `calls`.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::Handle;
use crate::addresses::{CHECKPOINT_STAGING, PAGE_LISTS};
use crate::calls::{call, get};
use crate::entries::{ENTRY_LEN, PAGE_LEN, Page, read_entries, write_entries};
use crate::{CallError, Driver, HostBuffer};

const RESERVATION_UNIT: u64 = 32 << 20;
const MAPPING_UNIT: u64 = 2 << 20;
/// Memory is mapped a piece at a time, so that a checkpoint can be given up in between.
const PIECE_LEN: u64 = 1 << 30;
/// Pinning is slow, and may hold up the program's calls meanwhile.
const HOST_PIECE_LEN: u64 = 32 << 20;

type Result<T> = std::result::Result<T, CallError>;

/// Pages for one queued run of the hashing kernel, and its results.
pub struct PageList {
    driver: &'static Driver,
    capacity: usize,
    began: Handle,
    ended: Handle,
    entries: Mutex<Entries>,
}

struct Entries {
    buffer: HostBuffer,
    /// `None` once the run has been withdrawn.
    count: Option<usize>,
}

/// Of each page of a list.
pub struct Hashed {
    pub hashes: Vec<u64>,
    /// Where it is in the staging memory, counting from 1; or 0.
    pub slots: Vec<u32>,
}

impl PageList {
    pub fn new(driver: &'static Driver, pages: usize) -> Result<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(PAGE_LISTS);
        // Freeing pinned memory waits for the GPU, so a list that is outgrown is kept, and they grow by doubling.
        let len = (pages * ENTRY_LEN).max(PAGE_LEN).next_power_of_two();
        let buffer = HostBuffer::at(driver, NEXT.fetch_add(len as u64, Ordering::Relaxed), len)?;
        let (began, ended) = (get!(driver.cuEventCreate(0))?, get!(driver.cuEventCreate(0))?);
        let entries = Mutex::new(Entries { buffer, count: None });
        Ok(PageList { driver, capacity: len / ENTRY_LEN, began, ended, entries })
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn run(
        &self,
        pages: &[Page],
        known: Option<&[u64]>,
        stream: Handle,
        launch: impl FnOnce(u64) -> Result<()>,
    ) -> Result<()> {
        let (driver, mut entries) = (self.driver, self.entries());
        write_entries(entries.buffer.bytes(), pages, |index| known.map_or(0, |known| known[index]));
        entries.count = Some(pages.len());
        call!(driver.cuEventRecord(self.began, stream))?;
        launch(entries.buffer.address())?;
        call!(driver.cuEventRecord(self.ended, stream))
    }

    pub fn has_ended(&self) -> Result<bool> {
        self.driver.has_reached(self.ended)
    }

    pub fn is_withdrawn(&self) -> bool {
        self.entries().count.is_none()
    }

    /// Makes a run that has not begun do nothing. True if it will touch no memory but the list from now on;
    /// otherwise it is running, and ends soon.
    pub fn withdraw(&self) -> Result<bool> {
        let mut entries = self.entries();
        if !self.driver.has_reached(self.began)?
            && let Some(count) = entries.count.take()
        {
            entries.buffer.bytes()[..count * ENTRY_LEN]
                .as_chunks_mut::<ENTRY_LEN>()
                .0
                .iter_mut()
                .for_each(|entry| entry[8..12].fill(0));
            std::sync::atomic::fence(Ordering::SeqCst);
        }
        // A run that had not begun after its lengths were cleared reads only those.
        Ok(!self.driver.has_reached(self.began)? || self.has_ended()?)
    }

    /// Once the run has ended. `None` if it was withdrawn.
    pub fn results(&self) -> Option<Hashed> {
        let mut entries = self.entries();
        let count = entries.count?;
        let (hashes, slots) = read_entries(entries.buffer.bytes(), count).unzip();
        Some(Hashed { hashes, slots })
    }

    /// How many pages [`PageList::fetch`] can take at once.
    pub fn room(&self) -> usize {
        (self.capacity * ENTRY_LEN).div_ceil(PAGE_LEN)
    }

    /// The least capacity whose [`PageList::room`] is this many pages.
    pub fn capacity_to_fetch(pages: usize) -> usize {
        pages * PAGE_LEN / ENTRY_LEN
    }

    /// Gives `take` the bytes of these slots. They pass through the list's memory, so its results are gone afterwards.
    /// A copy to memory that is not pinned would hold up other threads' launches.
    pub fn fetch(
        &self,
        staging: &Staging,
        slots: Range<u32>,
        stream: Handle,
        take: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let (driver, mut entries) = (self.driver, self.entries());
        let bytes = &mut entries.buffer.bytes()[..slots.len() * PAGE_LEN];
        let from = staging.address + u64::from(slots.start) * PAGE_LEN as u64;
        call!(driver.cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), stream))?;
        driver.synchronize(stream).map(|()| take(bytes))
    }

    /// The GPU's time for a run that has ended.
    pub fn seconds(&self) -> Result<f64> {
        let driver = self.driver;
        get!(driver.cuEventElapsedTime(self.began, self.ended)).map(|ms: f32| f64::from(ms) / 1e3)
    }
}

/// Memory for one run's changed pages: the device's, and after that the host's. Its first page counts the others.
pub struct Staging {
    driver: &'static Driver,
    address: u64,
    reserved: u64,
    len: u64,
    /// How much of that is the device's.
    device_len: u64,
    /// Where each mapped piece ends.
    ends: Vec<u64>,
}

impl Staging {
    /// For so many pages on the device and on the host. It has no memory until it has been grown.
    pub fn reserve(driver: &'static Driver, on_device: usize, on_host: usize) -> Result<Self> {
        let len_of = |pages: usize| ((pages * PAGE_LEN) as u64).next_multiple_of(MAPPING_UNIT);
        let len = len_of(on_device + on_host + 1);
        let device_len = if on_host == 0 { len } else { len_of(on_device) };
        let reserved = len.next_multiple_of(RESERVATION_UNIT);
        let address = get!(driver.cuMemAddressReserve(reserved as usize, 0, CHECKPOINT_STAGING, 0))?;
        Ok(Staging { driver, address, reserved, len, device_len, ends: Vec::new() })
    }

    fn mapped(&self) -> u64 {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The device memory that it takes now.
    pub fn size(&self) -> u64 {
        self.mapped().min(self.device_len)
    }

    /// Maps one more piece. False if there was none left.
    pub fn grow(&mut self, device: i32) -> Result<bool> {
        let (driver, start) = (self.driver, self.mapped());
        let is_on_device = start < self.device_len;
        let end = if is_on_device {
            self.device_len.min(start + PIECE_LEN)
        } else {
            self.len.min(start + HOST_PIECE_LEN)
        };
        match end - start {
            0 => return Ok(false),
            len if is_on_device => driver.map(device, self.address + start, len)?,
            len => driver.map_from_host(device, self.address + start, len)?,
        }
        self.ends.push(end);
        Ok(true)
    }

    /// Unmaps one piece. False if there was none left.
    pub fn shrink(&mut self) -> bool {
        let Some(end) = self.ends.pop() else { return false };
        // It fails only if the context is gone or has faulted.
        let _ = self.driver.unmap(self.address + self.mapped(), end - self.mapped());
        true
    }

    /// After it has grown, and before it is used.
    pub fn clear(&self, stream: Handle) -> Result<()> {
        let driver = self.driver;
        call!(driver.cuMemsetD32Async(self.address, 0, 1, stream))?;
        driver.synchronize(stream)
    }

    pub(crate) fn room(&self) -> (u64, usize) {
        (self.address, (self.mapped() as usize / PAGE_LEN).saturating_sub(1))
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        while self.shrink() {}
        let driver = self.driver;
        let _ = call!(driver.cuMemAddressFree(self.address, self.reserved as usize));
    }
}

impl Driver {
    pub fn store_in_stream(&self, address: u64, value: u32, stream: Handle) -> Result<()> {
        call!(self.cuStreamWriteValue32_v2(stream, address, value, 0))
    }

    /// Whether work on `stream` waits for the legacy default stream.
    pub fn is_blocking(&self, stream: Handle) -> Result<bool> {
        let mut flags = 0;
        call!(self.cuStreamGetFlags(stream, &mut flags)).map(|()| flags == 0)
    }
}
