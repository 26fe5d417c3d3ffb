//! Global memory: a sparse address space that threads share.
//!
//! Like a GPU's, this memory may be raced on. No Rust reference to it is ever made: bytes are only
//! copied in and out through raw pointers, or changed by atomic instructions.
#![allow(unsafe_code)]

mod changes;

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use memmap2::{MmapOptions, MmapRaw};
use rewarp_trace::Span;

use crate::Error;
use crate::layout::RESERVED;
pub use changes::Change;
use changes::{Log, Watch};

const PAGE: u64 = 4096;

/// A handle: its clones are the same memory.
#[derive(Clone, Default)]
pub struct Memory(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// In order of address. A running launch holds a snapshot, which keeps what it lists alive.
    regions: RwLock<Arc<Vec<Region>>>,
    views: AtomicUsize,
    log: Option<Arc<Log>>,
}

#[derive(Clone)]
pub(crate) struct Region {
    span: Span,
    /// Valid for `span.len` bytes, and congruent to `span.start` modulo 16.
    pointer: *mut u8,
    /// `None` for the host's memory.
    owner: Option<Arc<dyn Send + Sync>>,
    watch: Option<Arc<Watch>>,
}

// SAFETY: the pointer's target lives as long as `owner`, or as `map_host` requires, on any thread.
unsafe impl Send for Region {}
// SAFETY: see the module's comment on races.
unsafe impl Sync for Region {}

impl Region {
    pub fn zeroed(span: Span) -> Result<Region, Error> {
        let lead = (span.start % PAGE) as usize;
        let len = (span.len as usize).saturating_add(lead);
        let pages = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let pages =
            MmapRaw::from(pages.map_err(|error| Error::CannotMap { span, reason: error.to_string() })?);
        Ok(Region {
            span,
            pointer: pages.as_mut_ptr().wrapping_add(lead),
            owner: Some(Arc::new(pages)),
            watch: None,
        })
    }

    /// Cheaper to make than [`Region::zeroed`]. `start` is a multiple of 16.
    pub fn small(start: u64, len: usize) -> Region {
        assert!(start.is_multiple_of(16));
        let mut cells = vec![0u128; len.div_ceil(16)];
        let pointer = cells.as_mut_ptr().cast();
        Region { span: Span::new(start, len as u64), pointer, owner: Some(Arc::new(cells)), watch: None }
    }

    fn part(&self, span: Span) -> Option<Region> {
        let span = self.span.intersection(span)?;
        let pointer = self.pointer.wrapping_add((span.start - self.span.start) as usize);
        Some(Region {
            span,
            pointer,
            owner: self.owner.clone(),
            watch: self.watch.as_ref().map(|it| it.part(span)),
        })
    }

    fn contents(&self, span: Span) -> Vec<u8> {
        let mut contents = vec![0; span.len as usize];
        self.bytes(span.start, span.len).inspect(|bytes| bytes.read(0, &mut contents));
        contents
    }

    #[inline(always)]
    pub fn bytes(&self, address: u64, len: u64) -> Option<Bytes<'_>> {
        let offset = address.wrapping_sub(self.span.start);
        (offset < self.span.len && len <= self.span.len - offset).then(|| Bytes {
            pointer: self.pointer.wrapping_add(offset as usize),
            len: len as usize,
            host: self.owner.is_none(),
            region: Some(self),
            life: PhantomData,
        })
    }
}

#[inline(always)]
fn find(regions: &[Region], address: u64) -> usize {
    regions.partition_point(|region| region.span.start <= address).wrapping_sub(1)
}

/// The stretches that make up `span`, each with its offset, once all are known to be mapped.
fn stretches(regions: &[Region], span: Span) -> Result<Vec<(usize, Bytes<'_>)>, Error> {
    let (mut found, mut done) = (Vec::new(), 0);
    while done < span.len {
        let address = span.start + done;
        let region = regions.get(find(regions, address)).filter(|region| region.span.contains(address));
        let bytes = region.and_then(|r| r.bytes(address, (span.len - done).min(r.span.end() - address)));
        let bytes = bytes.ok_or(Error::Unmapped(address))?;
        found.push((done as usize, bytes));
        done += bytes.len as u64;
    }
    Ok(found)
}

impl Memory {
    pub fn new() -> Memory {
        Memory::default()
    }

    /// One that has [`Memory::take_changes`].
    pub fn watched() -> Memory {
        Memory(Arc::new(Shared { log: Some(Arc::default()), ..Shared::default() }))
    }

    /// The pages of [`Memory::map`] that have been written or unmapped since the last call, in that order. With
    /// `keeps_bytes`, the next call also gives what they held. No launch may be running.
    pub fn take_changes(&self, keeps_bytes: bool) -> Vec<Change> {
        self.0.log.as_ref().map_or(Vec::new(), |log| log.take(keeps_bytes))
    }

    /// Maps zeros, which take no room until they are written. The span must not overlap a mapped one.
    pub fn map(&self, span: Span) -> Result<(), Error> {
        let region = Region::zeroed(span)?;
        self.insert(Region { watch: self.0.log.as_ref().map(|log| Watch::new(span, log)), ..region })
    }

    /// Maps all of `pages`, which may be mapped elsewhere too, and in other processes.
    pub fn map_pages(&self, start: u64, pages: Arc<MmapRaw>) -> Result<(), Error> {
        let span = Span::new(start, pages.len() as u64);
        self.insert(Region { span, pointer: pages.as_mut_ptr(), owner: Some(pages), watch: None })
    }

    /// Lets kernels reach the process's own memory, at the same addresses.
    ///
    /// # Safety
    /// The span must stay readable and writable until it is unmapped and every launch or access that
    /// began before that has ended.
    pub unsafe fn map_host(&self, span: Span) -> Result<(), Error> {
        let pointer = std::ptr::with_exposed_provenance_mut(span.start as usize);
        self.insert(Region { span, pointer, owner: None, watch: None })
    }

    /// Unmaps whatever is mapped in `span`, which may be part of a mapping or several.
    pub fn unmap(&self, span: Span) {
        let mut guard = self.0.regions.write().unwrap_or_else(PoisonError::into_inner);
        let regions = Arc::make_mut(&mut guard);
        let first = regions.partition_point(|region| region.span.end() <= span.start);
        let last = regions.partition_point(|region| region.span.start < span.end());
        for region in &regions[first..last] {
            region.watch.iter().for_each(|watch| watch.before_unmap(span, |page| region.contents(page)));
        }
        let outside = [Span::between(0, span.start), Span::between(span.end(), u64::MAX)];
        let kept: Vec<_> =
            regions[first..last].iter().flat_map(|r| outside.map(|side| r.part(side))).collect();
        regions.splice(first..last, kept.into_iter().flatten());
    }

    pub fn is_mapped(&self, span: Span) -> bool {
        stretches(&self.snapshot(), span).is_ok()
    }

    pub fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Error> {
        for (at, bytes) in stretches(&self.snapshot(), Span::new(address, into.len() as u64))? {
            bytes.read(0, &mut into[at..at + bytes.len]);
        }
        Ok(())
    }

    /// Like [`Memory::fill`] and [`Memory::copy`], it changes nothing unless every byte is mapped.
    pub fn write(&self, address: u64, from: &[u8]) -> Result<(), Error> {
        for (at, bytes) in stretches(&self.snapshot(), Span::new(address, from.len() as u64))? {
            bytes.write(0, &from[at..at + bytes.len]);
        }
        Ok(())
    }

    /// Repeats `pattern` over the span. An empty pattern stands for zeros.
    pub fn fill(&self, span: Span, pattern: &[u8]) -> Result<(), Error> {
        let pattern = if pattern.is_empty() { &[0] } else { pattern };
        let step = span.len.clamp(1, PAGE) as usize;
        let repeated = pattern.repeat(step / pattern.len() + 2);
        let mut held = vec![0; step];
        for (at, bytes) in stretches(&self.snapshot(), span)? {
            for offset in (0..bytes.len).step_by(step) {
                let wanted = &repeated[(at + offset) % pattern.len()..][..step.min(bytes.len - offset)];
                // Zeroing pages that were never written must not commit them.
                bytes.read(offset, &mut held[..wanted.len()]);
                if held[..wanted.len()] != *wanted {
                    bytes.write(offset, wanted);
                }
            }
        }
        Ok(())
    }

    /// The two ranges may overlap.
    pub fn copy(&self, to: u64, from: Span) -> Result<(), Error> {
        const STEP: u64 = 1 << 16;
        let regions = self.snapshot();
        stretches(&regions, from)?;
        stretches(&regions, Span::new(to, from.len))?;
        let mut buffer = vec![0; from.len.min(STEP) as usize];
        let steps = from.len.div_ceil(STEP);
        for step in 0..steps {
            let offset = STEP * if to > from.start { steps - 1 - step } else { step };
            let piece = &mut buffer[..(from.len - offset).min(STEP) as usize];
            self.read(from.start + offset, piece)?;
            self.write(to + offset, piece)?;
        }
        Ok(())
    }

    fn insert(&self, region: Region) -> Result<(), Error> {
        let span = region.span;
        let refuse = |reason: &str| Err(Error::CannotMap { span, reason: reason.to_owned() });
        if span.end() > RESERVED {
            return refuse("it is above the addresses that a GPU uses");
        }
        let mut guard = self.0.regions.write().unwrap_or_else(PoisonError::into_inner);
        let index = guard.partition_point(|other| other.span.end() <= span.start);
        if guard.get(index).is_some_and(|next| next.span.intersection(span).is_some()) {
            return refuse("part of it is mapped already");
        }
        if span.len > 0 {
            Arc::make_mut(&mut guard).insert(index, region);
        }
        Ok(())
    }

    fn snapshot(&self) -> Arc<Vec<Region>> {
        self.0.regions.read().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

/// Memory as a running launch sees it, with the emulator's own regions at reserved addresses.
pub(crate) struct View<'a> {
    memory: &'a Memory,
    regions: Arc<Vec<Region>>,
    private: &'a [Region],
}

impl<'a> View<'a> {
    pub fn new(memory: &'a Memory, private: &'a [Region]) -> View<'a> {
        memory.0.views.fetch_add(1, Ordering::Relaxed);
        View { memory, regions: memory.snapshot(), private }
    }

    /// Whether another launch is running on the same memory.
    pub fn has_company(&self) -> bool {
        self.memory.0.views.load(Ordering::Relaxed) > 1
    }

    /// The range, if one region holds all of it.
    #[inline(always)]
    pub fn bytes(&self, address: u64, len: u64) -> Option<Bytes<'_>> {
        if address >= RESERVED {
            return self.private.iter().find_map(|region| region.bytes(address, len));
        }
        self.regions.get(find(&self.regions, address))?.bytes(address, len)
    }

    /// Also notices what was mapped after the launch began.
    pub fn is_mapped(&mut self, address: u64, len: u64) -> bool {
        self.bytes(address, len).is_some() || {
            self.regions = self.memory.snapshot();
            stretches(&self.regions, Span::new(address, len)).is_ok()
        }
    }

    /// Leaves alone the bytes that are not mapped, as does [`View::write`].
    #[inline]
    pub fn read(&self, address: u64, into: &mut [u8]) {
        match self.bytes(address, into.len() as u64) {
            Some(bytes) => bytes.read(0, into),
            None if into.len() > 1 => into.chunks_mut(1).zip(address..).for_each(|(b, at)| self.read(at, b)),
            None => {}
        }
    }

    #[inline]
    pub fn write(&self, address: u64, from: &[u8]) {
        match self.bytes(address, from.len() as u64) {
            Some(bytes) => bytes.write(0, from),
            None if from.len() > 1 => from.chunks(1).zip(address..).for_each(|(b, at)| self.write(at, b)),
            None => {}
        }
    }

    /// Atomically replaces an aligned value of up to 16 bytes, and returns what it was and what it is.
    #[inline(always)]
    pub fn update(&self, address: u64, len: usize, change: impl Fn(u128) -> u128) -> (u128, u128) {
        let mut new = 0;
        let mut change = |old| {
            new = change(old);
            new
        };
        macro_rules! exchange {
            ($atomic:ident, $bytes:ident) => {{
                $bytes.before_write(0, len);
                // SAFETY: `$bytes` is valid for the atomic's size, and the match below checks its alignment.
                let cell = unsafe { $atomic::from_ptr($bytes.pointer.cast()) };
                cell.update(Ordering::SeqCst, Ordering::SeqCst, |old| change(old.into()) as _).into()
            }};
        }
        let old = match (self.bytes(address, len as u64).filter(|b| b.pointer.addr() & (len - 1) == 0), len) {
            (Some(bytes), 2) => exchange!(AtomicU16, bytes),
            (Some(bytes), 4) => exchange!(AtomicU32, bytes),
            (Some(bytes), 8) => exchange!(AtomicU64, bytes),
            _ => {
                static WIDE: Mutex<()> = Mutex::new(());
                let (_guard, mut old) = (WIDE.lock(), [0; 16]);
                self.read(address, &mut old[..len]);
                self.write(address, &change(u128::from_le_bytes(old)).to_le_bytes()[..len]);
                u128::from_le_bytes(old)
            }
        };
        (old, new)
    }
}

impl Drop for View<'_> {
    fn drop(&mut self) {
        self.memory.0.views.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A stretch of global or shared memory. Offsets out of its bounds panic.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    pointer: *mut u8,
    len: usize,
    /// The host can change it at any time.
    pub host: bool,
    region: Option<&'a Region>,
    life: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for Bytes<'a> {
    fn from(slice: &'a mut [u8]) -> Self {
        Bytes { pointer: slice.as_mut_ptr(), len: slice.len(), host: false, region: None, life: PhantomData }
    }
}

impl Bytes<'_> {
    #[inline(always)]
    fn before_write(self, offset: usize, len: usize) {
        if let Some(region @ Region { watch: Some(watch), .. }) = self.region {
            let start = region.span.start + (self.pointer.addr() - region.pointer.addr() + offset) as u64;
            watch.before_write(Span::new(start, len as u64), |page| region.contents(page));
        }
    }

    #[inline(always)]
    pub fn read(self, offset: usize, into: &mut [u8]) {
        assert!(into.len() <= self.len && offset <= self.len - into.len());
        // SAFETY: the range is within bounds, and `copy` allows overlap.
        unsafe { std::ptr::copy(self.pointer.add(offset), into.as_mut_ptr(), into.len()) }
    }

    #[inline(always)]
    pub fn write(self, offset: usize, from: &[u8]) {
        assert!(from.len() <= self.len && offset <= self.len - from.len());
        self.before_write(offset, from.len());
        // SAFETY: as in `read`.
        unsafe { std::ptr::copy(from.as_ptr(), self.pointer.add(offset), from.len()) }
    }
}
