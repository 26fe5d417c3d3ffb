//! The private table through which the CUDA 11 runtime loads its images. It never calls `cuModuleLoad*`, and the
//! libraries of CUDA 11 contain a copy of it. Drivers keep the table as it is, so that old programs still run.

use std::ffi::{c_char, c_void};

use crate::Status;
use crate::abi::Handle;

/// For `cuGetExportTable`. The table's first word is its size in bytes, and the others are functions.
pub const TABLE_ID: [u8; 16] = 0x6bd5fb6c_5bf4_e74a_8987_d93912fd9df9_u128.to_be_bytes();

/// The index of a [`Load`].
pub const LOAD: usize = 1;
/// The index of a [`LoadBinding`], which runtimes 11.7 and 11.8 use.
pub const LOAD_BINDING: usize = 6;
/// The index of a [`LoadBare`].
pub const LOAD_BARE: usize = 8;

/// Loads the fatbin in a [`crate::abi::FatbinWrapper`] into the current context.
pub type Load = unsafe extern "C" fn(module: *mut Handle, wrapper: *const c_void) -> Status;

/// [`Load`] that binds the image's undefined symbols of these names to host addresses.
pub type LoadBinding = unsafe extern "C" fn(
    module: *mut Handle,
    wrapper: *const c_void,
    names: *const *const c_char,
    addresses: *const *mut c_void,
    count: u32,
) -> Status;

/// Loads an image that has no wrapper, with the options of `cuModuleLoadDataEx`.
pub type LoadBare = unsafe extern "C" fn(
    image: *const c_void,
    module: *mut Handle,
    options: *mut i32,
    values: *mut *mut c_void,
    count: u32,
) -> Status;
