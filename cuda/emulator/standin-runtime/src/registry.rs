//! The images, kernels and variables that a program's start-up code announces. An image is loaded when
//! something of it is first used.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rewarp_driver::abi::Handle;
use rewarp_driver::{Driver, Status, loaders};

use crate::errors::{INVALID_FUNCTION, INVALID_SYMBOL};
use crate::{Result, put, state};

/// By the address of the fatbin's wrapper, which also serves as its handle, and by [`scope`].
type Images = BTreeMap<(usize, usize), Loaded>;

struct Loaded {
    handle: Handle,
    is_library: bool,
    /// By the address that stands for it on the host.
    kernels: BTreeMap<usize, Handle>,
}

struct Registry {
    images: Images,
    /// By the address that stands for it on the host.
    symbols: BTreeMap<usize, Symbol>,
    /// Where the program expects the addresses of its `__managed__` variables.
    managed: Vec<usize>,
}

#[derive(Clone)]
struct Symbol {
    image: usize,
    name: CString,
}

fn registry() -> MutexGuard<'static, Registry> {
    static REGISTRY: Mutex<Registry> =
        Mutex::new(Registry { images: BTreeMap::new(), symbols: BTreeMap::new(), managed: Vec::new() });
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The context that a loaded image belongs to. A library belongs to none.
fn scope(driver: &Driver) -> Result<usize> {
    if state::has_libraries(driver) { Ok(0) } else { ask!(driver.cuCtxGetCurrent()).map(|it: Handle| it.0) }
}

fn loaded<'a>(images: &'a mut Images, driver: &Driver, image: usize) -> Result<&'a mut Loaded> {
    let (scope, start) = (scope(driver)?, image as *const c_void);
    let vacant = match images.entry((image, scope)) {
        Entry::Occupied(known) => return Ok(known.into_mut()),
        Entry::Vacant(vacant) => vacant,
    };
    let handle = match scope {
        0 => ask!(driver.cuLibraryLoadData(start, null_mut(), null_mut(), 0, null_mut(), null_mut(), 0)),
        _ => load_privately(driver, start),
    }?;
    Ok(vacant.insert(Loaded { handle, is_library: scope == 0, kernels: BTreeMap::new() }))
}

/// As NVIDIA's runtime does before CUDA 12.
fn load_privately(driver: &Driver, wrapper: *const c_void) -> Result<Handle> {
    let table: *const c_void = ask!(driver.cuGetExportTable(&loaders::TABLE_ID))?;
    let mut module = Handle::NULL;
    // SAFETY: that entry of the driver's table has this type, and the wrapper is the program's.
    crate::checked(unsafe {
        let load = table.cast::<loaders::LoadBinding>().add(loaders::LOAD_BINDING).read();
        load(&mut module, wrapper, null(), null(), 0)
    })?;
    Ok(module)
}

/// Before the current context is reset.
pub fn forget_modules(driver: &Driver) -> Result {
    let doomed = scope(driver)?;
    registry().images.retain(|&(_, scope), loaded| loaded.is_library || scope != doomed);
    Ok(())
}

/// `function` is a kernel's address on the host, or already a `cudaKernel_t`.
pub fn kernel(driver: &Driver, function: usize) -> Result<Handle> {
    let Registry { images, symbols, .. } = &mut *registry();
    let Some(Symbol { image, name }) = symbols.get(&function) else {
        let known = call!(driver.cuFuncGetModule(&mut Handle::default(), Handle(function)));
        return known.map(|()| Handle(function)).map_err(|_| INVALID_FUNCTION);
    };
    let loaded = loaded(images, driver, *image)?;
    Ok(match loaded.kernels.entry(function) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(vacant) => *vacant.insert(match loaded.is_library {
            true => ask!(driver.cuLibraryGetKernel(loaded.handle, name.as_ptr())),
            false => ask!(driver.cuModuleGetFunction(loaded.handle, name.as_ptr())),
        }?),
    })
}

/// A variable's address on the device, and its size.
pub fn variable(driver: &Driver, on_host: usize) -> Result<(u64, usize)> {
    let Registry { images, symbols, .. } = &mut *registry();
    let Symbol { image, name } = symbols.get(&on_host).ok_or(INVALID_SYMBOL)?;
    let (loaded, mut size) = (loaded(images, driver, *image)?, 0);
    let address = match loaded.is_library {
        true => ask!(driver.cuLibraryGetGlobal(&mut size, loaded.handle, name.as_ptr())),
        false => ask!(driver.cuModuleGetGlobal_v2(&mut size, loaded.handle, name.as_ptr())),
    };
    Ok((address.map_err(|status| if status == Status::NOT_FOUND { INVALID_SYMBOL } else { status })?, size))
}

fn register(image: usize, on_host: usize, name: *const c_char) {
    // SAFETY: see the crate's header.
    let name = unsafe { CStr::from_ptr(name) }.to_owned();
    registry().symbols.entry(on_host).or_insert(Symbol { image, name });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(wrapper: usize) -> usize {
    wrapper
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_image: usize) {}

/// The library stays loaded: unloading waits for the device, and a program may exit with a kernel running.
#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(image: usize) {
    let Registry { images, symbols, managed } = &mut *registry();
    images.retain(|&(loaded, _), _| loaded != image);
    symbols.retain(|_, symbol| symbol.image != image);
    managed.retain(|slot| symbols.contains_key(slot));
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(image: usize, function: usize, _: usize, name: *const c_char) {
    register(image, function, name);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(image: usize, variable: usize, _: usize, name: *const c_char) {
    register(image, variable, name);
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar(image: usize, slot: usize, _: usize, name: *const c_char) {
    register(image, slot, name);
    registry().managed.push(slot);
}

/// Host code calls it before it first touches a `__managed__` variable.
#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(_image: usize) -> bool {
    let slots = std::mem::take(&mut registry().managed);
    let resolve = |driver: &Driver, slot| {
        let (address, symbols) = (variable(driver, slot)?.0, &mut registry().symbols);
        // From now on the program names the variable by its real address.
        symbols.extend(symbols.get(&slot).cloned().map(|symbol| (address as usize, symbol)));
        put(slot as *mut u64, address)
    };
    state::enter(false, |driver| slots.into_iter().try_for_each(|slot| resolve(driver, slot))).is_ok()
}

runtime! {
    fn cudaGetSymbolAddress(address: *mut u64, symbol: usize) |driver| {
        put(address, variable(driver, symbol)?.0)
    }
    fn cudaGetSymbolSize(size: *mut usize, symbol: usize) |driver| {
        put(size, variable(driver, symbol)?.1)
    }
    fn cudaGetKernel(handle: *mut Handle, function: usize) |driver| {
        put(handle, kernel(driver, function)?)
    }
    fn cudaGetFuncBySymbol(handle: *mut Handle, function: usize) |driver| {
        let kernel = kernel(driver, function)?;
        if state::has_libraries(driver) { call!(driver.cuKernelGetFunction(handle, kernel)) } else { put(handle, kernel) }
    }
}

/// The program keeps the first answer for good, so the look-up, which may fail, is left to each launch.
#[unsafe(no_mangle)]
extern "C" fn __cudaGetKernel(handle: *mut usize, function: usize) -> Status {
    put(handle, function).map_or_else(state::fail, |()| Status::SUCCESS)
}

forward! {
    cudaLibraryLoadData(library: *mut Handle, image: *const c_void, jit_options: *mut i32,
        jit_values: *mut *mut c_void, jit_count: u32, options: *mut i32, values: *mut *mut c_void, count: u32)
        = cuLibraryLoadData;
    cudaLibraryLoadFromFile(library: *mut Handle, path: *const c_char, jit_options: *mut i32,
        jit_values: *mut *mut c_void, jit_count: u32, options: *mut i32, values: *mut *mut c_void, count: u32)
        = cuLibraryLoadFromFile;
    cudaLibraryUnload(library: Handle) = cuLibraryUnload;
    cudaLibraryGetKernel(kernel: *mut Handle, library: Handle, name: *const c_char) = cuLibraryGetKernel;
    cudaLibraryGetGlobal(address: *mut u64, size: *mut usize, library: Handle, name: *const c_char)
        = cuLibraryGetGlobal;
}
