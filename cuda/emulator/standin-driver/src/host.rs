//! The program's own memory and standard output.
#![allow(unsafe_code)]

use rewarp_driver::Status;
use rewarp_trace::Span;

use crate::Result;
use crate::space::MEMORY;

const ALREADY_REGISTERED: Status = Status(712);

/// Lets kernels reach host memory.
pub fn share(span: Span) -> Result {
    // SAFETY: pinned memory is unmapped only after its streams have been waited for, and the driver API
    // makes the program keep registered memory until it unregisters it, which waits too.
    unsafe { MEMORY.map_host(span) }.map_err(|_| ALREADY_REGISTERED)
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
