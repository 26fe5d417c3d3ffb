//! The functions that the shim's exports hide: the driver's, and the C library's.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{NonNull, null_mut};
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

/// A symbol of PyTorch's that is not the shim's own. Python loads its libraries privately, where [`next_symbol`] does
/// not look. The library that has it stays loaded.
pub fn loaded_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    unsafe extern "C" fn add(object: *mut libc::dl_phdr_info, _size: usize, paths: *mut c_void) -> c_int {
        // SAFETY: the loader's record, and the list below.
        unsafe { (*paths.cast::<Vec<CString>>()).push(CStr::from_ptr((*object).dlpi_name).into()) };
        0
    }
    // SAFETY: `add` gets the type that it expects, strings end in NUL, and zeros are a record for `dladdr`.
    unsafe {
        let object_of = |address| {
            let mut found = std::mem::zeroed::<libc::Dl_info>();
            libc::dladdr(address, &mut found);
            found.dli_fbase
        };
        let look_in = |path: &CString| {
            let library =
                NonNull::new(libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?.as_ptr();
            let found = NonNull::new(real_dlsym()(library, name.as_ptr()));
            let found = found.filter(|it| object_of(it.as_ptr()) != object_of(add as *mut c_void));
            found.is_none().then(|| libc::dlclose(library));
            found
        };
        let mut paths = Vec::<CString>::new();
        libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast());
        // Opening a library whose constructors are still to run would run them, so those that come first go first.
        paths.sort_by_key(|path| {
            ["/libtorch_cpu.so", "/libtorch_cuda.so"].map(|it| !path.to_bytes().ends_with(it.as_bytes()))
        });
        let found = paths.iter().find_map(look_in).or_else(|| NonNull::new(next_symbol(name)));
        // A failure must not be left for the program's `dlerror` to find.
        libc::dlerror();
        found
    }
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
