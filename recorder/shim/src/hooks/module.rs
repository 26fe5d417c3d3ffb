use std::borrow::Cow;
use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use rewarp_driver::abi::{FatbinWrapper, Handle, LIBRARY_BINARY_IS_PRESERVED};
use rewarp_driver::{Driver, Status};

use super::{c_str, read, slice};
use crate::call::Call;
use crate::interpose::driver;

type Values = *mut *mut c_void;

/// The image at `start`, out of its wrapper if it has one.
fn image(start: *const c_void) -> &'static [u8] {
    let mut start = start.cast::<u8>();
    if read(start.cast::<u32>()) == FatbinWrapper::MAGIC {
        start = slice(start.cast::<FatbinWrapper>(), 1)[0].fatbin;
    }
    match rewarp_image::image_len(|offset, len| slice(start.wrapping_add(offset), len)) {
        Some(len) => slice(start, len),
        None => c_str(start.cast()).to_bytes(),
    }
}

fn load_file(call: Call, handle: *mut Handle, path: *const c_char, is_library: bool) -> Status {
    call.then(|recording| match std::fs::read(OsStr::from_bytes(c_str(path).to_bytes())) {
        Ok(image) => recording.modules.load(read(handle), image.into(), is_library),
        Err(_) => recording.unsupported("an image from a file that could not be read again"),
    })
}

fn name(text: *const c_char) -> String {
    c_str(text).to_string_lossy().into_owned()
}

pub fn cuModuleLoad(call: Call, module: *mut Handle, path: *const c_char) -> Status {
    load_file(call, module, path, false)
}

pub fn cuModuleLoadData(call: Call, module: *mut Handle, start: *const c_void) -> Status {
    call.then(|recording| recording.modules.load(read(module), image(start).to_vec().into(), false))
}

pub use cuModuleLoadData as cuModuleLoadFatBinary;

pub fn cuModuleLoadDataEx(
    call: Call,
    module: *mut Handle,
    start: *const c_void,
    _: u32,
    _: *mut i32,
    _: Values,
) -> Status {
    cuModuleLoadData(call, module, start)
}

pub fn cuLibraryLoadData(
    call: Call,
    library: *mut Handle,
    start: *const c_void,
    _jit_options: *mut i32,
    _jit_values: Values,
    _jit_count: u32,
    options: *mut i32,
    values: Values,
    count: u32,
) -> Status {
    call.then(|recording| {
        let mut options = slice(options, count as usize).iter().zip(slice(values, count as usize));
        // The program promises to keep such an image until it unloads it, which saves copying it.
        let kept = options.any(|(&option, value)| option == LIBRARY_BINARY_IS_PRESERVED && !value.is_null());
        let image = if kept { Cow::Borrowed(image(start)) } else { image(start).to_vec().into() };
        recording.modules.load(read(library), image, true);
    })
}

pub fn cuLibraryLoadFromFile(
    call: Call,
    library: *mut Handle,
    path: *const c_char,
    _jit_options: *mut i32,
    _jit_values: Values,
    _jit_count: u32,
    _options: *mut i32,
    _values: Values,
    _count: u32,
) -> Status {
    load_file(call, library, path, true)
}

pub fn cuModuleUnload(call: Call, module: Handle) -> Status {
    call.after(|recording| recording.unload(module))
}

pub use cuModuleUnload as cuLibraryUnload;

pub fn cuLibraryGetModule(call: Call, module: *mut Handle, library: Handle) -> Status {
    call.then(|recording| recording.modules.alias_module(read(module), library))
}

pub fn cuModuleGetFunction(
    call: Call,
    function: *mut Handle,
    module: Handle,
    symbol: *const c_char,
) -> Status {
    call.then(|recording| recording.modules.name_kernel(read(function), module, name(symbol)))
}

pub use cuModuleGetFunction as cuLibraryGetKernel;

fn enumerate(
    call: Call,
    kernels: *mut Handle,
    count: u32,
    module: Handle,
    get_name: unsafe fn(&Driver, *mut *const c_char, Handle) -> Status,
) -> Status {
    call.then(|recording| {
        // The array may be longer than the module's list, and the rest of it anything.
        let listed = count.min(driver().kernel_count(module, recording.modules.is_library(module)));
        for &kernel in slice(kernels, listed as usize) {
            let mut symbol = std::ptr::null();
            // SAFETY: the driver has just given this handle.
            if unsafe { get_name(driver(), &mut symbol, kernel) }.is_ok() {
                recording.modules.name_kernel(kernel, module, name(symbol));
            }
        }
    })
}

pub fn cuModuleEnumerateFunctions(call: Call, functions: *mut Handle, count: u32, module: Handle) -> Status {
    enumerate(call, functions, count, module, Driver::cuFuncGetName)
}

pub fn cuLibraryEnumerateKernels(call: Call, kernels: *mut Handle, count: u32, library: Handle) -> Status {
    enumerate(call, kernels, count, library, Driver::cuKernelGetName)
}

pub fn cuKernelGetFunction(call: Call, function: *mut Handle, kernel: Handle) -> Status {
    call.then(|recording| recording.modules.alias_kernel(read(function), kernel))
}

pub fn cuModuleGetGlobal_v2(
    call: Call,
    _: *mut u64,
    _: *mut usize,
    module: Handle,
    _: *const c_char,
) -> Status {
    call.then(|recording| recording.variable_wanted(module))
}

pub use cuModuleGetGlobal_v2 as cuLibraryGetGlobal;

pub fn cuFuncSetAttribute(call: Call, function: Handle, attribute: i32, value: i32) -> Status {
    call.then(|recording| recording.modules.set_attribute(function, attribute, value))
}

pub fn cuKernelSetAttribute(call: Call, attribute: i32, value: i32, kernel: Handle, _device: i32) -> Status {
    cuFuncSetAttribute(call, kernel, attribute, value)
}
