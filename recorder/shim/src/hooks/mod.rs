//! One handler for each recorded function, with the same name and arguments. A handler uses raw
//! arguments only as the driver does, and where it can only after the driver has accepted them; that is the
//! reason for every `unsafe` block below this module.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

mod array;
mod context;
mod copy;
mod graph;
mod launch;
mod managed;
mod memory;
mod module;
mod peer;
mod pool;
mod stream;

pub use array::*;
pub use context::*;
pub use copy::*;
pub use graph::*;
pub use launch::*;
pub use managed::*;
pub use memory::*;
pub use module::*;
pub use peer::*;
pub use pool::*;
pub use stream::*;

/// Reads an argument, or a result that the driver has stored.
pub fn read<T: Copy>(pointer: *const T) -> T {
    // SAFETY: see the module's header.
    unsafe { pointer.read_unaligned() }
}

/// Stores a result in the driver's place, if the program asked for it.
pub fn answer<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: see the module's header.
        unsafe { pointer.write_unaligned(value) }
    }
}

pub fn slice<'a, T>(first: *const T, len: usize) -> &'a [T] {
    // SAFETY: see the module's header.
    if first.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(first, len) } }
}

fn c_str<'a>(text: *const std::ffi::c_char) -> &'a std::ffi::CStr {
    // SAFETY: see the module's header.
    unsafe { std::ffi::CStr::from_ptr(text) }
}
