//! The functions that the shim's exports hide: the driver's, and the C library's.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use rewarp_driver::abi::CAPTURE_MODE_RELAXED;
use rewarp_driver::{Driver, LIBRARY};

pub type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

pub extern "C" fn real_dlsym() -> Dlsym {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    let mut real = REAL.load(Ordering::Relaxed);
    if real.is_null() {
        // SAFETY: both strings end in NUL.
        real = unsafe { libc::dlvsym(libc::RTLD_NEXT, c"dlsym".as_ptr(), c"GLIBC_2.2.5".as_ptr()) };
        REAL.store(real, Ordering::Relaxed);
    }
    // SAFETY: every x86-64 glibc has this version of `dlsym`.
    unsafe { std::mem::transmute::<*mut c_void, Dlsym>(real) }
}

/// The driver's own symbol, or null.
pub fn real_symbol(name: &CStr) -> *mut c_void {
    static DRIVER: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
    if DRIVER.load(Ordering::Relaxed).is_null() {
        // SAFETY: the name ends in NUL. A program that links the driver has loaded it already, unless the
        // linker dropped it for want of a use that the shim did not satisfy.
        DRIVER.store(unsafe { libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY) }, Ordering::Relaxed);
    }
    match DRIVER.load(Ordering::Relaxed) {
        missing if missing.is_null() => null_mut(),
        // SAFETY: a handle that is never closed, and a name that ends in NUL.
        driver => unsafe { real_dlsym()(driver, name.as_ptr()) },
    }
}

/// What the shim's export of this name hides.
pub fn next_symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name ends in NUL. The result is used afterwards, so this is no tail call, and "next" counts from the shim.
    std::hint::black_box(unsafe { real_dlsym()(libc::RTLD_NEXT, name.as_ptr()) })
}

/// The real driver, for the shim's own calls.
pub fn driver() -> &'static Driver {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    // SAFETY: `real_symbol` gives the driver's functions, and keeps the driver loaded.
    DRIVER.get_or_init(|| unsafe { Driver::from_symbols(real_symbol) })
}

/// Without this, a call of the shim's own would spoil a stream capture anywhere in the process.
pub fn relaxed<T>(action: impl FnOnce() -> T) -> T {
    let before = driver().exchange_capture_mode(CAPTURE_MODE_RELAXED);
    let result = action();
    let _ = before.and_then(|mode| driver().exchange_capture_mode(mode));
    result
}
