//! Hashes and reads pages of GPU memory with kernels of rewarp's own, on a stream of its own.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::Handle;
use crate::addresses::PAGE_BUFFERS;
pub use crate::entries::Page;
use crate::entries::{ENTRY_LEN, PAGE_LEN, read_entries, write_entries};
use crate::moves::Mover;
use crate::staging::{PageList, Staging};
use crate::{CallError, Driver, HostBuffer, Shape};

/// The kernels' source. With `starts_early`, `move_spans` may be launched before the kernel ahead of it has ended.
pub fn ptx(starts_early: bool) -> String {
    let text = include_str!("hash.ptx");
    match starts_early {
        true => text.replace("7.0\n.target sm_52", "7.8\n.target sm_90").replace("// sm_90: ", ""),
        false => text.into(),
    }
}

/// Each context has a reader, with a buffer in a slot of its own.
const SLOT_LEN: u64 = 16 << 20;
const SLOTS: u64 = 1 << 16;
const THREADS: u32 = 256;
/// What one block of `find_nonzero` looks at.
pub const SCANNED_LEN: u64 = 16 * THREADS as u64;
const LIST_LEN: usize = 1 << 20;
const STAGED_PAGES: usize = 128;

/// It belongs to the context that was current when it was made, and takes no device memory but its code.
pub struct PageReader {
    driver: &'static Driver,
    stream: Handle,
    hash_kernel: Handle,
    copy_kernel: Handle,
    nonzero_kernel: Handle,
    buffer: HostBuffer,
    pub mover: Mover,
}

impl PageReader {
    pub fn new(driver: &'static Driver) -> Result<Self, CallError> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let address = PAGE_BUFFERS + MADE.fetch_add(1, Ordering::Relaxed) % SLOTS * SLOT_LEN;
        let about = driver.describe(driver.current_device()?)?;
        let starts_early = about.sm >= 90 && about.driver_version >= 11080;
        let module = driver.load_module(ptx(starts_early).as_bytes())?;
        let stream = driver.create_stream()?;
        let mut reader = PageReader {
            driver,
            stream,
            mover: Mover::new(driver, module, stream, starts_early)?,
            hash_kernel: driver.function(module, "hash_pages")?,
            copy_kernel: driver.function(module, "copy_pages")?,
            nonzero_kernel: driver.function(module, "find_nonzero")?,
            buffer: HostBuffer::at(driver, address, LIST_LEN + STAGED_PAGES * PAGE_LEN)?,
        };
        // A first launch may wait for the whole context, so it comes before the program has work running.
        reader.hash(&[(0, 0)])?;
        reader.read(&[(0, 0)], |_, _| {})?;
        reader.holds_only_zeros(reader.buffer.address() + LIST_LEN as u64, SCANNED_LEN)?;
        Ok(reader)
    }

    /// It reads no list from the host, and so answers sooner than hashes would. `len` is a multiple of [`SCANNED_LEN`].
    pub fn holds_only_zeros(&mut self, address: u64, len: u64) -> Result<bool, CallError> {
        self.buffer.bytes()[..4].fill(0);
        let parameters = [address, self.buffer.address()].map(u64::to_le_bytes);
        let shape = Shape::linear((len / SCANNED_LEN) as u32, THREADS);
        self.driver.launch(self.nonzero_kernel, shape, self.stream, parameters.as_flattened())?;
        self.driver.synchronize(self.stream)?;
        Ok(self.buffer.bytes()[..4] == [0; 4])
    }

    pub fn hash(&mut self, pages: &[Page]) -> Result<Vec<u64>, CallError> {
        self.hash_and_peek(pages, None, |_, _, _| {})
    }

    /// [`PageReader::hash`]. In the same pass, `take` gets the index, hash and bytes of up to a hundred or so
    /// pages whose hashes are neither as `known` has them nor that of zeros.
    pub fn hash_and_peek(
        &mut self,
        pages: &[Page],
        known: Option<&[u64]>,
        mut take: impl FnMut(usize, u64, &[u8]),
    ) -> Result<Vec<u64>, CallError> {
        let (list, mut hashes) = (self.buffer.address(), Vec::with_capacity(pages.len()));
        let room = known.map_or(0, |_| STAGED_PAGES - 1);
        for batch in pages.chunks(LIST_LEN / ENTRY_LEN) {
            let first = hashes.len();
            write_entries(self.buffer.bytes(), batch, |index| known.map_or(0, |known| known[first + index]));
            self.buffer.bytes()[LIST_LEN..][..4].fill(0);
            self.launch_hashing(list, batch.len(), (list + LIST_LEN as u64, room), self.stream)?;
            self.driver.synchronize(self.stream)?;
            let (entries, staged) = self.buffer.bytes().split_at(LIST_LEN);
            for (hash, slot) in read_entries(entries, batch.len()) {
                if slot != 0 {
                    let len = pages[hashes.len()].1 as usize;
                    take(hashes.len(), hash, &staged[slot as usize * PAGE_LEN..][..len]);
                }
                hashes.push(hash);
            }
        }
        Ok(hashes)
    }

    /// Calls `take` with the address and bytes of each page in turn.
    pub fn read(&mut self, pages: &[Page], mut take: impl FnMut(u64, &[u8])) -> Result<(), CallError> {
        let list = self.buffer.address();
        for batch in pages.chunks(STAGED_PAGES) {
            write_entries(self.buffer.bytes(), batch, |index| list + (LIST_LEN + index * PAGE_LEN) as u64);
            let shape = Shape::linear(batch.len() as u32, THREADS);
            self.driver.launch(self.copy_kernel, shape, self.stream, &list.to_le_bytes())?;
            self.driver.synchronize(self.stream)?;
            for (&(address, len), staged) in
                batch.iter().zip(self.buffer.bytes()[LIST_LEN..].chunks(PAGE_LEN))
            {
                take(address, &staged[..len as usize]);
            }
        }
        Ok(())
    }

    /// Replaces each of many scattered 32-bit words with what `change` makes of its index and value.
    pub fn change_words(
        &mut self,
        addresses: &[u64],
        change: impl Fn(usize, [u8; 4]) -> [u8; 4],
    ) -> Result<(), CallError> {
        const BATCH: usize = LIST_LEN / ENTRY_LEN;
        let staged = self.buffer.address() + LIST_LEN as u64;
        for (first, batch) in (0..).step_by(BATCH).zip(addresses.chunks(BATCH)) {
            let places: Vec<_> = (staged..).step_by(4).take(batch.len()).collect();
            self.copy_words(batch, &places)?;
            let words = &mut self.buffer.bytes()[LIST_LEN..].as_chunks_mut().0[..batch.len()];
            words.iter_mut().zip(first..).for_each(|(word, index)| *word = change(index, *word));
            self.copy_words(&places, batch)?;
        }
        Ok(())
    }

    fn copy_words(&mut self, from: &[u64], to: &[u64]) -> Result<(), CallError> {
        let words: Vec<_> = from.iter().map(|&address| (address, 4)).collect();
        write_entries(self.buffer.bytes(), &words, |index| to[index]);
        let (list, shape) = (self.buffer.address(), Shape::linear(words.len() as u32, THREADS));
        self.driver.launch(self.copy_kernel, shape, self.stream, &list.to_le_bytes())?;
        self.driver.synchronize(self.stream)
    }

    /// Queues the hashing of `pages`, on `stream` or else the reader's own, and does not wait. Those whose hashes are
    /// not as known are copied to the staging memory, if that is given.
    pub fn queue(
        &self,
        list: &PageList,
        pages: &[Page],
        staging: Option<(&Staging, &[u64])>,
        stream: Option<Handle>,
    ) -> Result<(), CallError> {
        let stream = stream.unwrap_or(self.stream);
        let room = staging.map_or((0, 0), |(staging, _)| staging.room());
        list.run(pages, staging.map(|(_, known)| known), stream, |address| {
            self.launch_hashing(address, pages.len(), room, stream)
        })
    }

    /// The bytes of a list of so many pages.
    pub fn list_len(pages: usize) -> usize {
        pages * ENTRY_LEN
    }

    /// Queues a copy of adjoining pages to offset `to` of `buffer`, which is aligned as they are to 16 bytes. Their list
    /// goes at offset `list`. Unlike the driver's copies between host memory, it does not wait.
    pub fn queue_copy(
        &self,
        pages: &[Page],
        buffer: &mut HostBuffer,
        list: usize,
        to: usize,
        stream: Handle,
    ) -> Result<(), CallError> {
        let (address, shape) = (buffer.address(), Shape::linear(pages.len() as u32, THREADS));
        write_entries(&mut buffer.bytes()[list..], pages, |index| {
            address + to as u64 + pages[index].0 - pages[0].0
        });
        self.driver.launch(self.copy_kernel, shape, stream, &(address + list as u64).to_le_bytes())
    }

    fn launch_hashing(
        &self,
        list: u64,
        count: usize,
        (staging, room): (u64, usize),
        stream: Handle,
    ) -> Result<(), CallError> {
        let parameters = [list, staging, room as u64].map(u64::to_le_bytes);
        let shape = Shape::linear(count as u32, THREADS);
        self.driver.launch(self.hash_kernel, shape, stream, &parameters.as_flattened()[..20])
    }
}
