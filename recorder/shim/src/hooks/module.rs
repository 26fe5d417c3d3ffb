use std::borrow::Cow;
use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use rewarp_driver::abi::{FatbinWrapper, Handle, JIT_GLOBAL_SYMBOLS, LIBRARY_BINARY_IS_PRESERVED};
use rewarp_driver::{CallError, Driver, Status};

use super::arguments::{answer, c_str, read, slice};
use super::served::serve_variables;
use crate::call::Call;
use crate::real::driver;
use crate::recording::Recording;
use crate::recording::modules::Scope;
use crate::recording::with_recording;

type Values = *mut *mut c_void;

/// The image at `start`, out of its wrapper if it has one.
unsafe fn image(start: *const c_void) -> &'static [u8] {
    let mut start = start.cast::<u8>();
    if start.is_null() {
        return &[];
    }
    if read(start.cast::<u32>()) == FatbinWrapper::MAGIC {
        start = slice(start.cast::<FatbinWrapper>(), 1)[0].fatbin;
    }
    match rewarp_image::image_len(|offset, len| slice(start.wrapping_add(offset), len)) {
        Some(len) => slice(start, len),
        None => c_str(start.cast()).to_bytes(),
    }
}

/// Loads an image, or else a copy whose managed variables the shim serves. `real_with` makes the program's call
/// with another image.
unsafe fn load(
    call: Call,
    handle: *mut Handle,
    image: Cow<'static, [u8]>,
    scope: Scope,
    real_with: impl Fn(*const c_void) -> Status,
) -> Status {
    let shared = match scope {
        Scope::Registered { wrapper } => with_recording(|recording| recording.modules.served_for(wrapper)),
        _ => None,
    };
    match serve_variables(&image, shared.unwrap_or_default()) {
        Ok(Some((changed, variables))) => {
            // The driver may have been promised that the image stays.
            let changed: &[u8] = [&changed[..], &[0]].concat().leak();
            Call { real: &|| real_with(changed.as_ptr().cast()), ..call }.then(|recording| {
                recording.modules.load(read(handle), changed[..changed.len() - 1].into(), scope, variables);
            })
        }
        // With no room for them here, there is none for the driver's own either.
        Err(ref cause) if let Some(error) = cause.downcast_ref::<CallError>() => error.status,
        unchanged => call.then(|recording| {
            recording.modules.load(read(handle), image, scope, Vec::new());
            if let Err(cause) = unchanged {
                recording.log.unsupported(&format!("the managed variables of an image ({cause})"));
            }
        }),
    }
}

unsafe fn load_file(
    call: Call,
    handle: *mut Handle,
    path: *const c_char,
    scope: Scope,
    real_with: impl Fn(*const c_void) -> Status,
) -> Status {
    match (!path.is_null()).then(|| std::fs::read(OsStr::from_bytes(c_str(path).to_bytes()))) {
        Some(Ok(image)) => load(call, handle, image.into(), scope, real_with),
        _ => call.then(|recording| {
            recording.log.unsupported("an image from a file that the recorder could not read")
        }),
    }
}

unsafe fn name(text: *const c_char) -> String {
    c_str(text).to_string_lossy().into_owned()
}

pub unsafe fn cuModuleLoad(call: Call, module: *mut Handle, path: *const c_char) -> Status {
    // SAFETY: the arguments are the program's, with an image of the shim's.
    load_file(call, module, path, Scope::Module, |image| unsafe { driver().cuModuleLoadData(module, image) })
}

pub unsafe fn cuModuleLoadData(call: Call, module: *mut Handle, start: *const c_void) -> Status {
    cuModuleLoadDataEx(call, module, start, 0, std::ptr::null_mut(), std::ptr::null_mut())
}

pub use cuModuleLoadData as cuModuleLoadFatBinary;

pub unsafe fn cuModuleLoadDataEx(
    call: Call,
    module: *mut Handle,
    start: *const c_void,
    count: u32,
    options: *mut i32,
    values: Values,
) -> Status {
    // SAFETY: the arguments are the program's, with an image of the shim's.
    let real_with = |image| unsafe { driver().cuModuleLoadDataEx(module, image, count, options, values) };
    load(call, module, image(start).to_vec().into(), Scope::Module, real_with)
}

/// For the private loaders of CUDA 11. The runtime keeps a registered image for as long as it can launch its kernels.
pub unsafe fn load_registered(
    call: Call,
    module: *mut Handle,
    wrapper: *const c_void,
    names: *const *const c_char,
    addresses: *const *mut c_void,
    count: u32,
) -> Status {
    // A changed image is no fatbin, so it goes to the public loader, which can bind symbols too.
    let real_with = |image| {
        let mut options = JIT_GLOBAL_SYMBOLS;
        let mut values = [names as *mut c_void, addresses as *mut c_void, count as usize as *mut c_void];
        let given = if count == 0 { 0 } else { options.len() as u32 };
        // SAFETY: the arguments are the program's, with an image of the shim's.
        unsafe {
            driver().cuModuleLoadDataEx(module, image, given, options.as_mut_ptr(), values.as_mut_ptr())
        }
    };
    load(call, module, image(wrapper).into(), Scope::Registered { wrapper: wrapper.addr() }, real_with)
}

pub unsafe fn cuLibraryLoadData(
    call: Call,
    library: *mut Handle,
    start: *const c_void,
    jit_options: *mut i32,
    jit_values: Values,
    jit_count: u32,
    options: *mut i32,
    values: Values,
    count: u32,
) -> Status {
    let mut given = slice(options, count as usize).iter().zip(slice(values, count as usize));
    // The program promises to keep such an image until it unloads it, which saves copying it.
    let kept = given.any(|(&option, value)| option == LIBRARY_BINARY_IS_PRESERVED && !value.is_null());
    let image = if kept { Cow::Borrowed(image(start)) } else { image(start).to_vec().into() };
    // SAFETY: the arguments are the program's, with an image of the shim's.
    load(call, library, image, Scope::Library, |image| unsafe {
        driver().cuLibraryLoadData(library, image, jit_options, jit_values, jit_count, options, values, count)
    })
}

pub unsafe fn cuLibraryLoadFromFile(
    call: Call,
    library: *mut Handle,
    path: *const c_char,
    jit_options: *mut i32,
    jit_values: Values,
    jit_count: u32,
    options: *mut i32,
    values: Values,
    count: u32,
) -> Status {
    // SAFETY: the arguments are the program's, with an image of the shim's.
    load_file(call, library, path, Scope::Library, |image| unsafe {
        driver().cuLibraryLoadData(library, image, jit_options, jit_values, jit_count, options, values, count)
    })
}

pub fn cuModuleUnload(call: Call, module: Handle) -> Status {
    call.after(|recording| recording.unload(module))
}

pub use cuModuleUnload as cuLibraryUnload;

pub unsafe fn cuLibraryGetModule(call: Call, module: *mut Handle, library: Handle) -> Status {
    call.then(|recording| recording.modules.alias_module(read(module), library))
}

pub unsafe fn cuModuleGetFunction(
    call: Call,
    function: *mut Handle,
    module: Handle,
    symbol: *const c_char,
) -> Status {
    call.then(|recording| recording.modules.name_kernel(read(function), module, name(symbol)))
}

pub use cuModuleGetFunction as cuLibraryGetKernel;

unsafe fn enumerate(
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

pub unsafe fn cuModuleEnumerateFunctions(
    call: Call,
    functions: *mut Handle,
    count: u32,
    module: Handle,
) -> Status {
    enumerate(call, functions, count, module, Driver::cuFuncGetName)
}

pub unsafe fn cuLibraryEnumerateKernels(
    call: Call,
    kernels: *mut Handle,
    count: u32,
    library: Handle,
) -> Status {
    enumerate(call, kernels, count, library, Driver::cuKernelGetName)
}

pub unsafe fn cuKernelGetFunction(call: Call, function: *mut Handle, kernel: Handle) -> Status {
    call.then(|recording| recording.modules.alias_kernel(read(function), kernel))
}

pub unsafe fn cuModuleGetGlobal_v2(
    call: Call,
    address: *mut u64,
    size: *mut usize,
    module: Handle,
    symbol: *const c_char,
) -> Status {
    let served = |recording: &mut Recording| recording.modules.served_variable(module, &name(symbol));
    let Some(span) = (!symbol.is_null()).then(|| with_recording(served)).flatten().flatten() else {
        return call.then(|recording| recording.variable_wanted(module));
    };
    with_recording(|recording| recording.variable_wanted(module));
    answer(address, span.start);
    answer(size, span.len as usize);
    Status::SUCCESS
}

pub use cuModuleGetGlobal_v2 as cuLibraryGetGlobal;
pub use cuModuleGetGlobal_v2 as cuLibraryGetManaged;

pub fn cuFuncSetAttribute(call: Call, function: Handle, attribute: i32, value: i32) -> Status {
    call.then(|recording| recording.modules.set_attribute(function, attribute, value))
}

pub fn cuKernelSetAttribute(call: Call, attribute: i32, value: i32, kernel: Handle, _device: i32) -> Status {
    cuFuncSetAttribute(call, kernel, attribute, value)
}
