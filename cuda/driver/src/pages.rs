//! Hashes and reads pages of GPU memory with kernels of rewarp's own, on a stream of its own.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::abi::Handle;
use crate::{CallError, Driver, HostBuffer, Shape};

/// The kernels' source.
pub const PTX: &str = include_str!("hash.ptx");

/// Terabytes from anywhere that the driver or the host's allocator puts memory, so that a wild pointer
/// of the program's does not land in it.
const BUFFER_ADDRESS: u64 = 0x2f00_0000_0000;
/// Each context has a reader, with a buffer in a slot of its own.
const SLOT_LEN: u64 = 16 << 20;
const SLOTS: u64 = 1 << 16;
const THREADS: u32 = 256;
const ENTRY_LEN: usize = 24;
const PAGE_LEN: usize = 64 << 10;
const LIST_LEN: usize = 1 << 20;
const STAGED_PAGES: usize = 128;

/// A page's address and length, which is at most 64 KiB.
pub type Page = (u64, u64);

/// It belongs to the context that was current when it was made, and takes no device memory but its code.
pub struct PageReader {
    driver: &'static Driver,
    stream: Handle,
    hash_kernel: Handle,
    copy_kernel: Handle,
    buffer: HostBuffer,
}

impl PageReader {
    pub fn new(driver: &'static Driver) -> Result<Self, CallError> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let address = BUFFER_ADDRESS + MADE.fetch_add(1, Ordering::Relaxed) % SLOTS * SLOT_LEN;
        let module = driver.load_module(PTX.as_bytes())?;
        let mut reader = PageReader {
            driver,
            stream: driver.create_stream()?,
            hash_kernel: driver.function(module, "hash_pages")?,
            copy_kernel: driver.function(module, "copy_pages")?,
            buffer: HostBuffer::at(driver, address, LIST_LEN + STAGED_PAGES * PAGE_LEN)?,
        };
        // A first launch may wait for the whole context, so it comes before the program has work running.
        for kernel in [reader.hash_kernel, reader.copy_kernel] {
            reader.run(kernel, &[(0, 0)])?;
        }
        Ok(reader)
    }

    pub fn hash(&mut self, pages: &[Page]) -> Result<Vec<u64>, CallError> {
        let mut hashes = Vec::with_capacity(pages.len());
        for batch in pages.chunks(LIST_LEN / ENTRY_LEN) {
            self.run(self.hash_kernel, batch)?;
            let (words, _) = self.buffer.bytes()[..batch.len() * ENTRY_LEN].as_chunks::<8>();
            hashes.extend(words.chunks(3).map(|entry| u64::from_le_bytes(entry[2])));
        }
        Ok(hashes)
    }

    /// Calls `take` with the address and bytes of each page in turn.
    pub fn read(&mut self, pages: &[Page], mut take: impl FnMut(u64, &[u8])) -> Result<(), CallError> {
        for batch in pages.chunks(STAGED_PAGES) {
            self.run(self.copy_kernel, batch)?;
            for (&(address, len), staged) in
                batch.iter().zip(self.buffer.bytes()[LIST_LEN..].chunks(PAGE_LEN))
            {
                take(address, &staged[..len as usize]);
            }
        }
        Ok(())
    }

    fn run(&mut self, kernel: Handle, pages: &[Page]) -> Result<(), CallError> {
        let list = self.buffer.address();
        let entries = pages
            .iter()
            .enumerate()
            .flat_map(|(index, &(address, len))| [address, len, list + (LIST_LEN + index * PAGE_LEN) as u64]);
        for (slot, word) in self.buffer.bytes().as_chunks_mut::<8>().0.iter_mut().zip(entries) {
            *slot = word.to_le_bytes();
        }
        self.driver.launch(
            kernel,
            Shape::linear(pages.len() as u32, THREADS),
            self.stream,
            &list.to_le_bytes(),
        )?;
        self.driver.synchronize(self.stream)
    }
}
