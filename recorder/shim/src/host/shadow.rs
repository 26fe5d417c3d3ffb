//! The host's copy of managed memory. Its pages are mapped twice: at the program's addresses, where they are protected,
//! and at an alias, through which the shim fills and reads them while no thread of the program can.
//!
//! Every function takes the program's addresses, and refuses those that are not managed.

use std::ffi::c_void;

use libc::{MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MREMAP_FIXED, MREMAP_MAYMOVE};
use rewarp_driver::addresses::{MANAGED, MANAGED_ALIASES};
use rewarp_trace::{Span, SpanSet};

#[derive(Clone, Copy)]
pub enum Protection {
    Closed = libc::PROT_NONE as isize,
    Readable = libc::PROT_READ as isize,
    Writable = (libc::PROT_READ | libc::PROT_WRITE) as isize,
}

/// Spans are whole pages, but for those whose bytes are asked for.
#[derive(Default)]
pub struct Shadow {
    mapped: SpanSet,
}

fn start_of(span: Span) -> *mut c_void {
    assert!(MANAGED.start <= span.start && span.end() <= MANAGED.end);
    span.start as _
}

fn alias_of(span: Span) -> *mut c_void {
    start_of(span).wrapping_byte_add((MANAGED_ALIASES - MANAGED.start) as usize)
}

impl Shadow {
    /// Adds closed pages of zeros, over the driver's reservation. False if the system refuses.
    pub fn map(&mut self, span: Span) -> bool {
        let (alias, len) = (alias_of(span), span.len as usize);
        let flags = libc::MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE | libc::MAP_FIXED_NOREPLACE;
        // SAFETY: the alias replaces nothing. The program's addresses are reserved for this, and it has not yet got them.
        unsafe {
            if libc::mmap(alias, len, Protection::Closed as _, flags, -1, 0) != alias {
                return false;
            }
            // A forked child must not share them with its parent.
            libc::madvise(alias, len, libc::MADV_DONTFORK);
            if libc::mremap(alias, 0, len, MREMAP_MAYMOVE | MREMAP_FIXED, start_of(span)) == MAP_FAILED {
                libc::munmap(alias, len);
                return false;
            }
            libc::madvise(alias, len, libc::MADV_DONTDUMP);
            libc::mprotect(alias, len, Protection::Writable as _);
        }
        self.mapped.insert(span);
        true
    }

    /// The addresses stay reserved.
    pub fn unmap(&mut self, span: Span) {
        assert!(self.mapped.covers(span));
        self.mapped.remove(span);
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        // SAFETY: the program has freed these pages, and no borrow of the alias is left.
        unsafe {
            libc::mmap(start_of(span), span.len as usize, Protection::Closed as _, flags, -1, 0);
            libc::munmap(alias_of(span), span.len as usize);
        }
    }

    /// False if the process has too many mappings.
    pub fn protect(&self, span: Span, protection: Protection) -> bool {
        // SAFETY: the shim serves every fault on these pages.
        unsafe { libc::mprotect(start_of(span), span.len as usize, protection as _) == 0 }
    }

    /// They may change meanwhile if they are writable.
    pub fn bytes(&self, span: Span) -> &[u8] {
        assert!(self.mapped.covers(span));
        // SAFETY: the alias is mapped, and stays so while `self` is borrowed.
        unsafe { std::slice::from_raw_parts(alias_of(span).cast(), span.len as usize) }
    }

    pub fn bytes_mut(&mut self, span: Span) -> &mut [u8] {
        assert!(self.mapped.covers(span));
        // SAFETY: as in `bytes`.
        unsafe { std::slice::from_raw_parts_mut(alias_of(span).cast(), span.len as usize) }
    }
}

/// Private pages of zeros, which take no room until they are written.
pub struct Scratch(*mut c_void, usize);

impl Scratch {
    pub fn new(len: usize) -> Option<Self> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the memory is new.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), len, Protection::Writable as _, flags, -1, 0) };
        (start != MAP_FAILED).then(|| Scratch(start, len))
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: it is this value's own mapping.
        unsafe { std::slice::from_raw_parts_mut(self.0.cast(), self.1) }
    }

    /// In a forked child, which has nothing at these managed addresses.
    pub fn move_to(self, start: u64) {
        let to = start_of(Span::new(start, self.1 as u64));
        // SAFETY: it is this value's own mapping, which is gone afterwards.
        unsafe { libc::mremap(self.0, self.1, self.1, MREMAP_MAYMOVE | MREMAP_FIXED, to) };
        std::mem::forget(self);
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        // SAFETY: it is this value's own mapping, and no borrow of it is left.
        unsafe { libc::munmap(self.0, self.1) };
    }
}

/// Has these called around each `fork`: before it, and then in the parent and in the child.
pub fn around_forks([before, in_parent, in_child]: [extern "C" fn(); 3]) {
    // SAFETY: the shim is never unloaded.
    unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
}
