//! A symbol for every function of the table, and `cuGetProcAddress`.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{c_char, c_void};

use rewarp_driver::Status;
use rewarp_driver::abi::*;

use crate::api::{self, enter};
use crate::settings::{self, introduced};
use crate::{Result, lacking};

macro_rules! export {
    ($name:ident, $handler:ident, $per_thread:literal, ($($argument:ident: $type:ty),*)) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name($($argument: $type),*) -> Status {
            #[allow(dead_code, clippy::too_many_arguments)]
            fn $handler($(_: $type),*) -> Result {
                lacking(stringify!($handler))
            }
            // A handler in `api` hides the refusal above.
            let handler = {
                #[allow(unused_imports)]
                use api::*;
                $handler
            };
            // To rewarp's own calls, a function that a driver lacks gives the same.
            if settings::hides(stringify!($handler)) {
                return Status::NOT_SUPPORTED;
            }
            enter(stringify!($name), $per_thread, || handler($($argument),*))
        }
    };
    ($name:ident $($twin:ident)?, $arguments:tt) => {
        export!($name, $name, false, $arguments);
        $(export!($twin, $name, true, $arguments);)?
    };
}

/// The table has no signature for these. The few that are answered need no more than four arguments.
macro_rules! export_untyped {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> Status {
            enter(stringify!($name), false, || api::untyped(stringify!($name), [a, b, c, d]))
        }
    )*};
}

macro_rules! exports {
    (
        recorded { $(fn $recorded:ident $(| $twin:ident)? ($($argument:tt)*);)* }
        called { $(fn $called:ident $called_arguments:tt;)* }
        query { $($query:ident)* }
        unsupported { $($unsupported:ident)* }
    ) => {
        $(export!($recorded $($twin)?, ($($argument)*));)*
        $(export!($called, $called_arguments);)*
        export_untyped!($($query)* $($unsupported)*);
        addresses! {
            cuGetProcAddress cuGetProcAddress_v2
            $($recorded $($twin)?)* $($called)* $($query)* $($unsupported)*
        }
    };
}

macro_rules! addresses {
    ($($name:ident)*) => {
        fn address_of(symbol: &str) -> Option<*mut c_void> {
            const ALL: &[(&str, *mut c_void)] = &[$((stringify!($name), $name as *mut c_void)),*];
            ALL.iter().find(|(name, _)| *name == symbol).map(|&(_, address)| address)
        }
    };
}

rewarp_driver::driver_functions!(exports);

fn resolve(name: &str, version: i32, per_thread: bool) -> Option<*mut c_void> {
    let forms = ["_v4", "_v3", "_v2", ""].map(|suffix| format!("{name}{suffix}"));
    let is_too_new = |form: &str| version < introduced(form) || settings::hides(form);
    let endings: &[&str] = if per_thread { &["_ptsz", "_ptds", ""] } else { &[""] };
    let mut known = forms.iter().filter(|form| !is_too_new(form));
    known.find_map(|form| endings.iter().find_map(|ending| address_of(&format!("{form}{ending}"))))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
) -> Status {
    let mut missing = 0;
    let status = cuGetProcAddress_v2(name, function, version, flags, &mut missing);
    if missing == 0 { status } else { Status::NOT_FOUND }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: *mut usize,
    version: i32,
    flags: u64,
    missing: *mut i32,
) -> Status {
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    enter("cuGetProcAddress", false, || {
        let found = resolve(&api::text(name)?, version, flags & PER_THREAD_DEFAULT_STREAM != 0);
        api::offer(missing, found.is_none().into());
        api::put(function, found.map_or(0, |address| address as usize))
    })
}
