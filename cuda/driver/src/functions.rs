//! The table as function pointers.
#![allow(unsafe_code, non_snake_case, clippy::too_many_arguments)]

use std::ffi::{CStr, CString, c_char, c_void};

use crate::Status;
use crate::abi::*;

pub const LIBRARY: &CStr = c"libcuda.so.1";

#[derive(Debug, thiserror::Error)]
#[error("no NVIDIA driver was found (libcuda.so.1 does not load)")]
pub struct LoadError(#[source] libloading::Error);

/// How the recorder treats a function; see [`crate::driver_functions!`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Query,
    Recorded,
    Unsupported,
}

macro_rules! driver {
    ($(fn $name:ident($($argument:ident: $type:ty),*);)*) => {
        /// The loaded driver. Calling a function that it lacks gives [`Status::NOT_SUPPORTED`].
        pub struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        impl Driver {
            /// # Safety
            /// `find` gives null or the driver's function of that name, which stays loaded.
            pub unsafe fn from_symbols(find: impl Fn(&CStr) -> *mut c_void) -> Self {
                let find = |name| find(&CString::new(name).expect("an identifier has no NUL"));
                // SAFETY: the table has each function's signature, and null becomes `None`.
                unsafe {
                    Driver {
                        $($name: std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($type),*) -> Status>>(
                            find(stringify!($name)),
                        ),)*
                    }
                }
            }

            $(
                /// # Safety
                /// As the driver API documents for this function.
                pub unsafe fn $name(&self, $($argument: $type),*) -> Status {
                    // SAFETY: the caller's promise.
                    self.$name.map_or(Status::NOT_SUPPORTED, |function| unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

macro_rules! declare {
    (
        recorded { $(fn $recorded:ident $(| $twin:ident)? ($($argument:tt)*);)* }
        called { $(fn $called:ident $called_arguments:tt;)* }
        query { $($query:ident)* }
        unsupported { $($unsupported:ident)* }
    ) => {
        driver! { $(fn $recorded($($argument)*);)* $(fn $called $called_arguments;)* }

        /// `None` for a function that is newer than the table.
        pub fn class_of(symbol: &str) -> Option<Class> {
            match symbol {
                $(stringify!($recorded) $(| stringify!($twin))?)|* => Some(Class::Recorded),
                $(stringify!($called))|* | $(stringify!($query))|* => Some(Class::Query),
                $(stringify!($unsupported))|* => Some(Class::Unsupported),
                _ => None,
            }
        }
    };
}

crate::driver_functions!(declare);

impl Driver {
    /// Loads `libcuda.so.1`, for the rest of the process's life.
    pub fn load() -> Result<Self, LoadError> {
        // SAFETY: this is NVIDIA's library, or one that stands in for it; it is never unloaded, and its
        // symbols are the functions that the table declares.
        unsafe {
            let library = libloading::Library::new(&*LIBRARY.to_string_lossy()).map_err(LoadError)?;
            let library = std::mem::ManuallyDrop::new(library);
            Ok(Self::from_symbols(|name| {
                library.get::<*mut c_void>(name).map_or(std::ptr::null_mut(), |symbol| *symbol)
            }))
        }
    }
}
