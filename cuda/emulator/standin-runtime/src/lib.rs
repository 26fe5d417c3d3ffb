//! The shared CUDA runtime, versions 12 and 13, for `rewarp record --device cpu`. NVIDIA's own works only
//! with NVIDIA's driver. This one finds the driver's functions with `dlsym`, so the shim sees every call.
//!
//! The whole crate is a boundary. Pointers are checked for null, or left for the driver to check, and
//! otherwise used as the runtime API documents; that is the reason for every `unsafe` block.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

/// Exports each function. Its body sees the driver under the given name; a name after `|` is the same
/// function with the calling thread's own stream as the default one.
macro_rules! runtime {
    ($(fn $name:ident $(| $twin:ident)? ($($arguments:tt)*) |$driver:pat_param| $body:block)*) => {$(
        runtime!(@twins $name $($twin)?, ($($arguments)*), $driver, $body);
    )*};
    (@twins $name:ident $($twin:ident)?, $arguments:tt, $driver:pat, $body:block) => {
        runtime!(@export $name, false, $arguments, $driver, $body);
        $(runtime!(@export $twin, true, $arguments, $driver, $body);)?
    };
    (@export $name:ident, $per_thread:literal, ($($arguments:tt)*), $driver:pat, $body:block) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arguments)*) -> rewarp_driver::Status {
            crate::state::enter($per_thread, |$driver| $body)
        }
    };
}

/// Calls the driver. Its error codes are the runtime's too.
macro_rules! call {
    ($driver:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: see the crate's header.
        crate::checked(unsafe { $driver.$name($($argument),*) })
    };
}

/// [`call!`] for a function whose first argument receives its result.
macro_rules! ask {
    ($driver:ident.$name:ident($($argument:expr),*)) => {{
        let mut answer = Default::default();
        call!($driver.$name(&raw mut answer $(, $argument)*)).map(|()| answer)
    }};
}

/// Functions that are the driver's under another name, with the same arguments.
macro_rules! forward {
    ($($name:ident $(| $twin:ident)? ($($argument:ident: $type:ty),*) = $target:ident;)*) => {
        runtime! {$(
            fn $name $(| $twin)? ($($argument: $type),*) |driver| { call!(driver.$target($($argument),*)) }
        )*}
    };
}

mod copy;
mod device;
mod errors;
mod graph;
mod lacking;
mod launch;
mod memory;
mod peer;
mod properties;
mod registry;
mod state;
mod stream;

use rewarp_driver::Status;

type Result<T = ()> = std::result::Result<T, Status>;

fn checked(status: Status) -> Result {
    status.check("").map_err(|error| error.status)
}

fn put<T>(result: *mut T, value: T) -> Result {
    // SAFETY: see the crate's header.
    unsafe { result.as_mut() }.map(|result| *result = value).ok_or(Status::INVALID_VALUE)
}

fn get<'a, T>(argument: *const T) -> Result<&'a T> {
    // SAFETY: see the crate's header.
    unsafe { argument.as_ref() }.ok_or(Status::INVALID_VALUE)
}
