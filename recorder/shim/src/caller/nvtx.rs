//! Follows each thread's NVTX ranges. Every copy of NVTX in the program loads the library that
//! `NVTX_INJECTION64_PATH` names, and lets it fill in tables of callbacks. No lock is taken here.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{c_char, c_int, c_void};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use rewarp_trace::NvtxRange;
use rustc_hash::FxBuildHasher;

use super::{MAX_TEXT, text_of};

/// `NVTX_NO_PUSH_POP_TRACKING`, which is also what the program gets when there is no tool.
const UNTRACKED: c_int = -2;
const MAX_DEPTH: usize = 64;

/// A domain or a registered string: a place in [`NAMES`], from 1. Zero is the default domain.
type Handle = usize;

static NAMES: [AtomicPtr<String>; 1 << 14] = [const { AtomicPtr::new(std::ptr::null_mut()) }; 1 << 14];

#[derive(Default)]
struct Open {
    ranges: Vec<(Handle, String)>,
    too_deep: u64,
}

thread_local! {
    static OPEN: RefCell<Open> = RefCell::default();
    static REVISION: Cell<u64> = const { Cell::new(0) };
}

/// Two moments with the same revision have the same ranges, on whichever threads.
pub fn revision() -> u64 {
    REVISION.get()
}

/// The calling thread's ranges, outermost first.
pub fn ranges() -> Vec<NvtxRange> {
    // The first use of `OPEN` registers its destructor, which waits for the loader. A launch must not.
    if revision() == 0 {
        return Vec::new();
    }
    let range = |(domain, name): &(Handle, String)| NvtxRange {
        domain: name_of(*domain).cloned(),
        name: name.clone(),
    };
    let ranges = OPEN.try_with(|open| Some(open.try_borrow().ok()?.ranges.iter().map(range).collect()));
    ranges.ok().flatten().unwrap_or_default()
}

fn change(action: impl FnOnce(&mut Open)) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let _ = OPEN.try_with(|open| open.try_borrow_mut().map(|mut open| action(&mut open)));
    REVISION.set(NEXT.fetch_add(1, Ordering::Relaxed));
    UNTRACKED
}

pub(super) fn push(domain: Handle, name: String) -> c_int {
    change(|open| match open.ranges.len() {
        MAX_DEPTH => open.too_deep += 1,
        _ => open.ranges.push((domain, name)),
    })
}

pub(super) extern "C" fn pop_in(domain: Handle) -> c_int {
    change(|open| {
        if open.too_deep > 0 {
            open.too_deep -= 1;
        } else if let Some(index) = open.ranges.iter().rposition(|range| range.0 == domain) {
            open.ranges.remove(index);
        }
    })
}

fn name_of(handle: Handle) -> Option<&'static String> {
    // SAFETY: a slot is null, or holds a string that is never changed or freed.
    unsafe { NAMES.get(handle.checked_sub(1)?)?.load(Ordering::Acquire).as_ref() }
}

/// Equal names get one handle. Once the table is crowded, new ones get zero.
pub(super) fn intern(name: String) -> Handle {
    let first = FxBuildHasher.hash_one(&name) as usize;
    for index in (0..32).map(|probe| first.wrapping_add(probe) % NAMES.len()) {
        if name_of(index + 1).is_none() {
            // The loser of a race leaks its copy.
            let copy = Box::into_raw(Box::new(name.clone()));
            let _ = NAMES[index].compare_exchange(
                std::ptr::null_mut(),
                copy,
                Ordering::AcqRel,
                Ordering::Acquire,
            );
        }
        if name_of(index + 1) == Some(&name) {
            return index + 1;
        }
    }
    0
}

/// # Safety
/// `text` is null, or a string of `wchar_t` if `WIDE` and of `char` if not.
pub unsafe fn read<const WIDE: bool>(text: *const c_void) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: nothing past the terminator is read.
    unsafe {
        if WIDE {
            return text_of(
                (0..).map(|index| text.cast::<u32>().add(index).read()).take_while(|&code| code != 0),
            );
        }
        let len = libc::strnlen(text.cast::<c_char>(), MAX_TEXT);
        String::from_utf8_lossy(std::slice::from_raw_parts(text.cast(), len)).into_owned()
    }
}

/// `nvtxEventAttributes_t`
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category_color_and_payload: [u32; 7],
    message_type: i32,
    message: *const c_void,
}

unsafe extern "C" fn push_attributes_in(domain: Handle, attributes: *const Attributes) -> c_int {
    // SAFETY: the structure says how long it is, and what its message is.
    let name = unsafe {
        let is_whole = !attributes.is_null() && usize::from((*attributes).size) >= size_of::<Attributes>();
        match is_whole.then(|| ((*attributes).message_type, (*attributes).message)) {
            Some((1, text)) => read::<false>(text),
            Some((2, text)) => read::<true>(text),
            Some((3, handle)) => name_of(handle as Handle).cloned().unwrap_or_default(),
            _ => String::new(),
        }
    };
    push(domain, name)
}

unsafe extern "C" fn push_attributes(attributes: *const Attributes) -> c_int {
    // SAFETY: the same contract.
    unsafe { push_attributes_in(0, attributes) }
}

unsafe extern "C" fn push_text<const WIDE: bool>(text: *const c_void) -> c_int {
    // SAFETY: NVTX passes such a string.
    push(0, unsafe { read::<WIDE>(text) })
}

extern "C" fn pop() -> c_int {
    pop_in(0)
}

unsafe extern "C" fn create_domain<const WIDE: bool>(text: *const c_void) -> Handle {
    // SAFETY: NVTX passes such a string.
    intern(unsafe { read::<WIDE>(text) })
}

unsafe extern "C" fn register_string<const WIDE: bool>(_domain: Handle, text: *const c_void) -> Handle {
    // SAFETY: the same contract.
    unsafe { create_domain::<WIDE>(text) }
}

/// `NvtxExportTableCallbacks`
#[repr(C)]
struct Callbacks {
    size: usize,
    table_of: unsafe extern "C" fn(module: c_int, table: *mut *const *mut *const (), len: *mut u32) -> c_int,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn InitializeInjectionNvtx2(
    export: unsafe extern "C" fn(u32) -> *const Callbacks,
) -> c_int {
    // The numbers here are those of `nvtxTypes.h`.
    const CALLBACKS: u32 = 1;
    const CORE: c_int = 1;
    const CORE2: c_int = 5;
    let hooks = [
        (CORE, 8, push_attributes as *const ()),
        (CORE, 9, push_text::<false> as _),
        (CORE, 10, push_text::<true> as _),
        (CORE, 11, pop as _),
        (CORE2, 4, push_attributes_in as _),
        (CORE2, 5, pop_in as _),
        (CORE2, 10, register_string::<false> as _),
        (CORE2, 11, register_string::<true> as _),
        (CORE2, 12, create_domain::<false> as _),
        (CORE2, 13, create_domain::<true> as _),
    ];
    // SAFETY: a table has `len` entries, each null or the place of a function pointer of that hook's type.
    unsafe {
        let Some(callbacks) = export(CALLBACKS).as_ref() else { return 0 };
        for (module, index, hook) in hooks {
            let (mut table, mut len) = (std::ptr::null(), 0);
            if (callbacks.table_of)(module, &mut table, &mut len) != 0
                && index < len as usize
                && let Some(slot) = table.add(index).read().as_mut()
            {
                *slot = hook;
            }
        }
    }
    1
}
