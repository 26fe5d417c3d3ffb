//! Hashes pages of GPU memory: with a kernel, or on the host where a tool would take that kernel for the program's.

use rewarp_driver::Driver;
use rewarp_driver::abi::Handle;
use rewarp_driver::heap::Heap;
use rewarp_driver::moves::Mover;
use rewarp_driver::pages::PageReader;
use rewarp_trace::{Span, page};

use crate::Error;

pub struct Hasher {
    driver: &'static Driver,
    reader: Option<PageReader>,
}

impl Hasher {
    pub fn new(driver: &'static Driver, on_gpu: bool) -> Result<Self, Error> {
        Ok(Hasher { driver, reader: on_gpu.then(|| PageReader::new(driver)).transpose()? })
    }

    pub fn mover(&self) -> Option<Mover> {
        self.reader.as_ref().map(|reader| reader.mover)
    }

    /// Copies and fills may still be running, and the reader has a stream of its own, so this waits for them.
    pub fn idle_reader(&mut self) -> Result<Option<&mut PageReader>, Error> {
        self.driver.synchronize(Handle::NULL)?;
        Ok(self.reader.as_mut())
    }

    pub fn hash(&mut self, pages: &[Span], mut heap: Option<&mut Heap>) -> Result<Vec<u64>, Error> {
        if let Some(reader) = self.idle_reader()? {
            return Ok(reader.hash(&pages.iter().map(|page| (page.start, page.len)).collect::<Vec<_>>())?);
        }
        let hash = |&Span { start, len }: &Span| {
            let bytes = match heap.as_mut().filter(|heap| heap.addresses.contains(&start)) {
                Some(heap) => heap.read(start, len)?,
                None => self.driver.read(start, len)?,
            };
            Ok(page::hash(&bytes))
        };
        pages.iter().map(hash).collect()
    }
}
