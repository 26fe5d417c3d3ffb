//! Kokkos loads the library that `KOKKOS_TOOLS_LIBS` names, and calls these functions of its tools interface. Its labels
//! and regions become ranges, as NVTX's are.
#![allow(unsafe_code)]

use std::ffi::c_char;

use rewarp_trace::NvtxRange;

use super::nvtx::{intern, pop_in, push, read};

/// Kokkos refuses to start if its old variable names another tool than the new one. A script between the recorder and the
/// program may have set that.
pub fn give_way_to_other_tool() {
    let is_shim = |tool| {
        std::env::var_os("LD_PRELOAD").is_some_and(|all| std::env::split_paths(&all).any(|it| it == tool))
    };
    if std::env::var_os("KOKKOS_PROFILE_LIBRARY").is_some()
        && std::env::var_os("KOKKOS_TOOLS_LIBS").is_some_and(is_shim)
    {
        // SAFETY: this runs as the shim is loaded, before the program has threads.
        unsafe { libc::unsetenv(c"KOKKOS_TOOLS_LIBS".as_ptr()) };
    }
}

/// Otherwise Kokkos waits for the GPU around every kernel, which would slow the program and hide its races.
#[unsafe(no_mangle)]
unsafe extern "C" fn kokkosp_request_tool_settings(_count: u32, requires_global_fencing: *mut bool) {
    // SAFETY: that is the first field of `Kokkos_Tools_ToolSettings`.
    unsafe { requires_global_fencing.write(false) };
}

/// # Safety
/// `label` is null or a string.
unsafe fn begin(domain: &str, label: *const c_char) {
    // SAFETY: the caller's promise.
    push(intern(domain.into()), unsafe { read::<false>(label.cast()) });
}

macro_rules! patterns {
    ($($begin:ident $end:ident,)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $begin(label: *const c_char, _device: u32, _id: *mut u64) {
            // SAFETY: Kokkos passes a string.
            unsafe { begin(NvtxRange::KOKKOS_KERNEL, label) }
        }

        #[unsafe(no_mangle)]
        extern "C" fn $end(_id: u64) {
            pop_in(intern(NvtxRange::KOKKOS_KERNEL.into()));
        }
    )*};
}

patterns! {
    kokkosp_begin_parallel_for kokkosp_end_parallel_for,
    kokkosp_begin_parallel_reduce kokkosp_end_parallel_reduce,
    kokkosp_begin_parallel_scan kokkosp_end_parallel_scan,
}

#[unsafe(no_mangle)]
unsafe extern "C" fn kokkosp_push_profile_region(label: *const c_char) {
    // SAFETY: Kokkos passes a string.
    unsafe { begin(NvtxRange::KOKKOS_REGION, label) }
}

#[unsafe(no_mangle)]
extern "C" fn kokkosp_pop_profile_region() {
    pop_in(intern(NvtxRange::KOKKOS_REGION.into()));
}
