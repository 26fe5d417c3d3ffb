//! The driver, the context that is made on first use, and each thread's last error.

use std::cell::Cell;
use std::ffi::{CStr, CString, c_void};
use std::sync::OnceLock;

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, LIBRARY, Status};

use crate::Result;

thread_local! {
    pub static LAST_ERROR: Cell<Status> = const { Cell::new(Status::SUCCESS) };
}

/// The driver's function of that name, as the shim has hooked it, or null.
pub fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both names end in NUL, and the library is never closed.
    unsafe { libc::dlsym(libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY), name.as_ptr()) }
}

fn per_thread_symbol(name: &CStr) -> *mut c_void {
    let forms = [&b"_ptsz"[..], b"_ptds", b""].map(|ending| CString::new([name.to_bytes(), ending].concat()));
    forms.iter().flatten().map(|form| symbol(form)).find(|found| !found.is_null()).unwrap_or_default()
}

pub fn driver(per_thread: bool) -> &'static Driver {
    static DRIVERS: [OnceLock<Driver>; 2] = [const { OnceLock::new() }; 2];
    let find = if per_thread { per_thread_symbol } else { symbol };
    // SAFETY: both give the driver's functions, and the two forms of one take the same arguments.
    DRIVERS[usize::from(per_thread)].get_or_init(|| unsafe { Driver::from_symbols(find) })
}

/// Leaves alone a context that the program has made current through the driver API.
fn ensure_context(driver: &Driver) -> Result {
    match ask!(driver.cuCtxGetCurrent()) {
        Ok(context) if context != Handle::NULL => Ok(()),
        _ => call!(driver.cuInit(0)).and_then(|()| use_primary_context(driver, 0)),
    }
}

pub fn primary_context(driver: &Driver, device: i32) -> Result<Handle> {
    ask!(driver.cuDevicePrimaryCtxRetain(device))
}

pub fn use_primary_context(driver: &Driver, device: i32) -> Result {
    let context = primary_context(driver, device)?;
    call!(driver.cuCtxSetCurrent(context))
}

pub fn device(driver: &Driver) -> Result<i32> {
    ask!(driver.cuCtxGetDevice())
}

/// Before CUDA 12 a driver has no libraries, and each context loads its own module.
pub fn has_libraries(driver: &Driver) -> bool {
    ask!(driver.cuDriverGetVersion()).is_ok_and(|version: i32| version >= 12000)
}

pub fn enter(per_thread: bool, body: impl FnOnce(&'static Driver) -> Result) -> Status {
    let driver = driver(per_thread);
    ensure_context(driver).and_then(|()| body(driver)).err().map_or(Status::SUCCESS, fail)
}

pub fn fail(status: Status) -> Status {
    if status != Status::NOT_READY {
        LAST_ERROR.set(status);
    }
    status
}
