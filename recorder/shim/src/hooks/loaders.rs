//! Leads the private loaders of CUDA 11 ([`rewarp_driver::loaders`]) to the hooks of `cuModuleLoad*`.
//!
//! The three entries are replaced where they are. A copy of the table would not do: the runtime and the driver both
//! put the table's address into a check of each other, which the shim has no part in.

use std::ffi::{c_char, c_void};
use std::ops::RangeInclusive;
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::{AtomicPtr, Ordering};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_driver::loaders::{LOAD, LOAD_BARE, LOAD_BINDING, Load, LoadBare, LoadBinding, TABLE_ID};
use rewarp_trace::procfs;

use crate::call::{self, Call, Entry};
use crate::real::driver;
use crate::recording::with_recording;

const WORD: usize = size_of::<usize>();
const PAGE: usize = 4096;
/// In bytes. Driver 595 has 104.
const PLAUSIBLE_SIZES: RangeInclusive<usize> = (LOAD_BARE + 1) * WORD..=PAGE;

/// The driver's own entries, by index. Each is stored before its hook is put in the table.
static REAL: [AtomicPtr<c_void>; LOAD_BARE + 1] = [const { AtomicPtr::new(null_mut()) }; LOAD_BARE + 1];

/// Once the driver has started, which is before anything can be loaded.
pub fn install() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        if let Err(cause) = replace_entries() {
            with_recording(|recording| recording.modules.loader_failure = Some(cause));
        }
    });
}

fn replace_entries() -> Result<(), String> {
    let mut table = null();
    // SAFETY: both pointers are to values of the declared types.
    let status = unsafe { driver().cuGetExportTable(&mut table, &TABLE_ID) };
    status.check("cuGetExportTable").map_err(|error| error.to_string())?;
    let library = library_of(table).ok_or("the driver's table of loaders is in no library")?;
    // SAFETY: the driver gave this table, which starts with its size.
    let size = unsafe { table.cast::<usize>().read_unaligned() };
    if !PLAUSIBLE_SIZES.contains(&size) || !table.cast::<usize>().is_aligned() {
        return Err(format!("the driver's table of loaders has an unexpected size, {size}"));
    }
    let hooks = [
        (LOAD, load as Load as *mut c_void),
        (LOAD_BINDING, load_binding as LoadBinding as *mut c_void),
        (LOAD_BARE, load_bare as LoadBare as *mut c_void),
    ];
    let entry = |index| table.cast::<*mut c_void>().wrapping_add(index).cast_mut();
    for (index, _) in hooks {
        // SAFETY: the table is long enough, and aligned.
        let real = unsafe { entry(index).read() };
        if library_of(real) != Some(library) {
            return Err(format!("entry {index} of the driver's table of loaders is not the driver's own"));
        }
        REAL[index].store(real, Ordering::Release);
    }
    let maps = procfs::own_maps().map_err(|error| error.to_string())?;
    // SAFETY: each entry is an aligned word of the table, and its hook has its signature.
    let stored = hooks.into_iter().try_for_each(|(index, hook)| unsafe { store(entry(index), hook, &maps) });
    stored.map_err(|error| format!("the driver's table of loaders cannot be changed: {error}"))
}

/// Where the library that holds `address` starts.
fn library_of(address: *const c_void) -> Option<*mut c_void> {
    // SAFETY: `dladdr` only compares the address, and fills in a structure for which zeros are valid.
    unsafe {
        let mut found = std::mem::zeroed::<libc::Dl_info>();
        (libc::dladdr(address, &mut found) != 0).then_some(found.dli_fbase)
    }
}

/// The protection of the page at `address`, from the text of `/proc/self/maps`.
fn protection_of(address: usize, maps: &str) -> Option<i32> {
    maps.lines().find_map(|line| {
        let (start, rest) = line.split_once('-')?;
        let (end, rights) = rest.split_once(' ')?;
        let [start, end] = [start, end].map(|number| usize::from_str_radix(number, 16).ok());
        let given = rights.bytes().zip([libc::PROT_READ, libc::PROT_WRITE, libc::PROT_EXEC]);
        (start?..end?).contains(&address).then(|| given.filter(|it| it.0 != b'-').map(|it| it.1).sum())
    })
}

/// Stores a word in memory that may be read-only, and leaves it as protected as it was.
///
/// # Safety
/// `place` is aligned, and whoever reads it can use `value`.
unsafe fn store(place: *mut *mut c_void, value: *mut c_void, maps: &str) -> std::io::Result<()> {
    let before = protection_of(place.addr(), maps).ok_or(std::io::ErrorKind::NotFound)?;
    let page = place.map_addr(|it| it & !(PAGE - 1)).cast();
    // SAFETY: the page is mapped, and loses none of the rights that it had.
    let protect = |rights| match unsafe { libc::mprotect(page, PAGE, rights) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    };
    protect(before | libc::PROT_WRITE)?;
    // SAFETY: the caller's promise; the word is writable now.
    unsafe { AtomicPtr::from_ptr(place) }.store(value, Ordering::Release);
    protect(before)
}

/// Treats a call of entry `index` like one of a hooked function.
///
/// # Safety
/// `F` is that entry's type.
unsafe fn enter<F: Copy>(
    index: usize,
    real: impl Fn(F) -> Status,
    handler: impl Fn(Call) -> Status,
) -> Status {
    // SAFETY: the caller's promise; and a hook is reached only after its entry has been saved.
    let function = unsafe { std::mem::transmute_copy::<_, F>(&REAL[index].load(Ordering::Acquire)) };
    let call = Call { name: "cuModuleLoadFatBinary", per_thread: false, real: &|| real(function) };
    call::enter(call, |call| Call::run(call, &handler))
}

unsafe extern "C" fn load(module: *mut Handle, wrapper: *const c_void) -> Status {
    // SAFETY: the entry's type, and its caller's arguments.
    unsafe {
        enter(
            LOAD,
            |real: Load| real(module, wrapper),
            |call| super::load_registered(call, module, wrapper, null(), null(), 0),
        )
    }
}

unsafe extern "C" fn load_binding(
    module: *mut Handle,
    wrapper: *const c_void,
    names: *const *const c_char,
    addresses: *const *mut c_void,
    count: u32,
) -> Status {
    // SAFETY: the entry's type, and its caller's arguments.
    unsafe {
        enter(
            LOAD_BINDING,
            |real: LoadBinding| real(module, wrapper, names, addresses, count),
            |call| super::load_registered(call, module, wrapper, names, addresses, count),
        )
    }
}

unsafe extern "C" fn load_bare(
    image: *const c_void,
    module: *mut Handle,
    options: *mut i32,
    values: *mut *mut c_void,
    count: u32,
) -> Status {
    // SAFETY: the entry's type, and its caller's arguments.
    unsafe {
        enter(
            LOAD_BARE,
            |real: LoadBare| real(image, module, options, values, count),
            |call| super::cuModuleLoadDataEx(call, module, image, count, options, values),
        )
    }
}
