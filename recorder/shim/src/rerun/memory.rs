//! Stores to the program's memory, in the GPU's place. Callers pass only what the program's own call names as a
//! destination, or what lies in its pinned and managed memory; that is the reason for every `unsafe` block.
#![allow(unsafe_code)]

use std::ffi::c_void;

use rewarp_driver::abi::{Handle, HostNode};
use rewarp_trace::{Rect, Span};

use crate::host;
use crate::interpose::driver;

/// Whether all of it is in the process's address space. The driver keeps device addresses reserved there too.
pub fn is_mapped(span: Span) -> bool {
    let pages = span.rounded_out(4096);
    // SAFETY: with this flag the kernel only looks the addresses up.
    unsafe { libc::msync(pages.start as *mut c_void, pages.len as usize, libc::MS_ASYNC) == 0 }
}

/// Rows that are right already are left alone, since registered memory may be read-only.
pub fn store(to: Rect, bytes: &[u8]) {
    let to = to.contiguous().map_or(to, Rect::from);
    for (row, bytes) in to.rows().zip(bytes.chunks_exact(to.width.max(1) as usize)) {
        if host::bytes(row) != bytes {
            // SAFETY: see the module's header.
            unsafe { (row.start as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
        }
    }
}

/// Stores, from `start` on, only the bytes of `after` that differ from those of `before`.
pub fn store_changes(start: u64, before: &[u8], after: &[u8]) {
    for (address, (_, &byte)) in (start..).zip(before.iter().zip(after)).filter(|(_, (old, new))| old != new)
    {
        // SAFETY: see the module's header.
        unsafe { (address as *mut u8).write(byte) };
    }
}

/// Runs `action` on the driver's thread, after the host functions that `stream` has been given.
pub fn queue(stream: Handle, action: Box<dyn FnOnce() + Send>) {
    unsafe extern "C" fn run(action: *mut c_void) {
        // SAFETY: the box was given up for this one call.
        (unsafe { Box::from_raw(action.cast::<Box<dyn FnOnce() + Send>>()) })();
    }
    queue_function(stream, HostNode { function: Some(run), data: Box::into_raw(Box::new(action)) as usize });
}

pub fn queue_function(stream: Handle, HostNode { function, data }: HostNode) {
    if let Some(function) = function {
        // SAFETY: the function takes this data.
        let _ = unsafe { driver().cuLaunchHostFunc(stream, function as *mut c_void, data as *mut c_void) };
    }
}

pub fn await_event(event: Handle) {
    // SAFETY: the program has just passed this event.
    let _ = unsafe { driver().cuEventSynchronize(event) };
}
