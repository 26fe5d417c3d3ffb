//! The program's own memory, functions and standard output.
#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;

use memmap2::MmapRaw;
use rewarp_driver::Status;
use rewarp_driver::abi::HostNode;
use rewarp_emulator::Memory;
use rewarp_trace::Span;

use crate::Result;

const ALREADY_REGISTERED: Status = Status(712);

/// Lets kernels reach host memory.
pub fn share(memory: &Memory, span: Span) -> Result {
    // SAFETY: pinned memory is unmapped only after its streams have been waited for, and the driver API
    // makes the program keep registered memory until it unregisters it, which waits too.
    unsafe { memory.map_host(span) }.map_err(|_| ALREADY_REGISTERED)
}

/// The source of a copy, during the call that names it.
pub fn source<'a>(span: Span) -> &'a [u8] {
    // SAFETY: the program vouches for the bytes until its call returns, and the call waits for their use.
    unsafe { std::slice::from_raw_parts(span.start as *const u8, span.len as usize) }
}

/// The destination of a copy, during the call that names it.
pub fn destination<'a>(span: Span) -> &'a mut [u8] {
    // SAFETY: as in `source`.
    unsafe { std::slice::from_raw_parts_mut(span.start as *mut u8, span.len as usize) }
}

pub fn call(HostNode { function, data }: HostNode) {
    if let Some(function) = function {
        // SAFETY: the program gave this function, to be called with this argument.
        unsafe { function(data as *mut _) }
    }
}

/// One of the words at the start of pages that other processes have too.
pub fn counter(pages: &MmapRaw, index: usize) -> &AtomicU64 {
    assert!(8 * (index + 1) <= pages.len());
    // SAFETY: the word is inside the pages and aligned, and every process uses it through this function.
    unsafe { AtomicU64::from_ptr(pages.as_mut_ptr().cast::<u64>().add(index)) }
}

/// Through the C library's buffer, so that the text keeps its place among the program's own.
pub fn print(text: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    if !text.is_empty() {
        // SAFETY: a slice, and the C library's own stream.
        unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
            libc::fflush(stdout);
        }
    }
}
