//! One handler for each function that has a signature in the table, with the same name and arguments.
//! Pointers are checked for null, and otherwise used as the driver API documents; that is the reason for
//! every `unsafe` block in and below this module.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

mod context;
mod copy;
mod device;
mod errors;
mod function;
mod graph;
mod memory;
mod module;
mod peer;
mod pool;
mod private;
mod stream;
mod variants;

use std::ffi::{CStr, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};

use rewarp_driver::Status;
use rewarp_driver::abi::{BoxCopy, Handle};

pub use context::*;
pub use copy::*;
pub use device::*;
pub use errors::*;
pub use function::*;
pub use graph::*;
pub use memory::*;
pub use module::*;
pub use peer::*;
pub use pool::*;
pub use private::*;
pub use stream::*;
pub use variants::*;

use crate::context::PER_THREAD;
use crate::{Result, explain, lacking, require};

type Pointers = *mut *mut c_void;

/// The functions that have no signature in the table.
pub fn untyped(name: &str, [first, second, _, fourth]: [usize; 4]) -> Result {
    match name {
        "cuProfilerStart" | "cuProfilerStop" => Ok(()),
        "cuMemcpy3DBatchAsync_v2" => copy_boxes(slice(second as *const BoxCopy, first)?, Handle(fourth)),
        _ => lacking(name),
    }
}

/// `name` also keeps the compiler from merging two functions, which the shim tells apart by address.
pub fn enter(name: &str, per_thread: bool, handler: impl FnOnce() -> Result) -> Status {
    PER_THREAD.set(per_thread);
    match catch_unwind(AssertUnwindSafe(handler)) {
        Ok(result) => result.err().unwrap_or(Status::SUCCESS),
        Err(_) => explain(Status::UNKNOWN, format!("the emulator met an internal error in {name}")),
    }
}

/// Stores a result.
pub fn put<T>(pointer: *mut T, value: T) -> Result {
    offer(pointer, value);
    require(!pointer.is_null(), Status::INVALID_VALUE)
}

/// Stores a result that the caller need not ask for.
pub fn offer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: see the module's header.
        unsafe { pointer.write_unaligned(value) }
    }
}

fn slice<'a, T>(first: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    require(!first.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: see the module's header.
    Ok(unsafe { std::slice::from_raw_parts(first, len) })
}

fn get<'a, T>(pointer: *const T) -> Result<&'a T> {
    Ok(&slice(pointer, 1)?[0])
}

fn c_bytes<'a>(text: *const c_char) -> Result<&'a [u8]> {
    // SAFETY: see the module's header.
    get(text).map(|_| unsafe { CStr::from_ptr(text) }.to_bytes())
}

pub fn text(text: *const c_char) -> Result<String> {
    Ok(String::from_utf8_lossy(c_bytes(text)?).into_owned())
}
