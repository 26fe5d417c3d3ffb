use std::ffi::{OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use rewarp_driver::Status;
use rewarp_driver::abi::{FatbinWrapper, Handle};

use super::{Pointers, c_bytes, get, offer, put, slice, text};
use crate::context::{current, initialized};
use crate::image::{FUNCTIONS, IMAGES, Image};
use crate::{Result, lacking};

pub(super) fn load_data(handle: *mut Handle, start: *const c_void) -> Result {
    let mut start = start.cast::<u8>();
    if (0..4).all(|at| get(start.wrapping_add(at)) == Ok(&FatbinWrapper::MAGIC.to_le_bytes()[at])) {
        start = get(start.cast::<FatbinWrapper>())?.fatbin;
    }
    initialized().and(get(start))?;
    let len =
        rewarp_image::image_len(|offset, len| slice(start.wrapping_add(offset), len).unwrap_or_default());
    put(handle, Image::load(len.map_or_else(|| c_bytes(start.cast()), |len| slice(start, len))?)?)
}

pub(super) fn load_file(handle: *mut Handle, path: *const c_char) -> Result {
    initialized()?;
    let bytes = std::fs::read(OsStr::from_bytes(c_bytes(path)?)).map_err(|_| Status::FILE_NOT_FOUND)?;
    put(handle, Image::load(&bytes)?)
}

pub fn cuModuleLoad(module: *mut Handle, path: *const c_char) -> Result {
    current().and_then(|_| load_file(module, path))
}

pub fn cuModuleLoadData(module: *mut Handle, image: *const c_void) -> Result {
    current().and_then(|_| load_data(module, image))
}

pub use cuModuleLoadData as cuModuleLoadFatBinary;

pub fn cuModuleUnload(module: Handle) -> Result {
    Image::unload(module)
}

pub fn cuLibraryGetModule(module: *mut Handle, library: Handle) -> Result {
    IMAGES.get(library).and_then(|_| put(module, library))
}

pub fn cuKernelGetFunction(function: *mut Handle, kernel: Handle) -> Result {
    FUNCTIONS.get(kernel).and_then(|_| put(function, kernel))
}

pub fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char) -> Result {
    put(function, IMAGES.get(module)?.function(&text(name)?)?)
}

pub fn cuModuleGetFunctionCount(count: *mut u32, module: Handle) -> Result {
    put(count, IMAGES.get(module)?.kernel_names()?.len() as u32)
}

pub fn cuModuleEnumerateFunctions(functions: *mut Handle, count: u32, module: Handle) -> Result {
    let image = IMAGES.get(module)?;
    let mut listed = (0..count as usize).zip(image.kernel_names()?);
    get(functions).and_then(|_| {
        listed.try_for_each(|(at, name)| put(functions.wrapping_add(at), image.function(name)?))
    })
}

pub fn cuModuleGetGlobal_v2(
    address: *mut u64,
    size: *mut usize,
    module: Handle,
    name: *const c_char,
) -> Result {
    let span = IMAGES.get(module)?.variable(&*current()?, &text(name)?)?;
    offer(address, span.start);
    offer(size.cast(), span.len);
    Ok(())
}

pub use cuModuleEnumerateFunctions as cuLibraryEnumerateKernels;
pub use cuModuleGetFunction as cuLibraryGetKernel;
pub use cuModuleGetFunctionCount as cuLibraryGetKernelCount;
pub use cuModuleGetGlobal_v2 as cuLibraryGetGlobal;
pub use cuModuleGetGlobal_v2 as cuLibraryGetManaged;
pub use cuModuleUnload as cuLibraryUnload;

pub fn cuLinkCreate_v2(_: u32, _: *mut i32, _: Pointers, _: *mut Handle) -> Result {
    lacking("a linker (cuLinkCreate)")
}
