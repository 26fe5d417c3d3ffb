//! The driver's private tables, of which only the loaders of CUDA 11 are here.

use std::ffi::{c_char, c_void};

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_driver::loaders::{self, Load, LoadBare, LoadBinding};

use super::{cuModuleLoadData, enter, get, lacking, put};
use crate::{Result, explain};

/// NVIDIA's runtime asks for it next, and cannot work without. Others, such as NVRTC, ask for other tables and do without.
const RUNTIME_CALLBACKS_ID: [u8; 16] = 0xa094798c_2e74_2e74_93f2_0800200c0a66_u128.to_be_bytes();

type Lacking = extern "C" fn() -> Status;

/// Like the driver's own, it ends up in read-only memory.
#[repr(C)]
struct Table(usize, Load, [Lacking; 4], LoadBinding, Lacking, LoadBare);

static TABLE: Table = Table(size_of::<Table>(), load, [refuse; 4], load_binding, refuse, load_bare);

const _: () = {
    assert!(std::mem::offset_of!(Table, 1) == loaders::LOAD * size_of::<usize>());
    assert!(std::mem::offset_of!(Table, 3) == loaders::LOAD_BINDING * size_of::<usize>());
    assert!(std::mem::offset_of!(Table, 5) == loaders::LOAD_BARE * size_of::<usize>());
};

pub fn cuGetExportTable(table: *mut *const c_void, id: *const [u8; 16]) -> Result {
    match *get(id)? {
        loaders::TABLE_ID => put(table, (&raw const TABLE).cast()),
        RUNTIME_CALLBACKS_ID => Err(refuse()),
        _ => Err(Status::NOT_SUPPORTED),
    }
}

extern "C" fn refuse() -> Status {
    const REASON: &str = "this program, or a library that it uses, has the CUDA runtime linked in \
        statically, and that needs a GPU; for the emulator, build it with `nvcc -cudart shared`";
    explain(Status::NOT_SUPPORTED, REASON)
}

extern "C" fn load(module: *mut Handle, wrapper: *const c_void) -> Status {
    enter("a private loader", false, || cuModuleLoadData(module, wrapper))
}

extern "C" fn load_binding(
    module: *mut Handle,
    wrapper: *const c_void,
    _names: *const *const c_char,
    _addresses: *const *mut c_void,
    count: u32,
) -> Status {
    match count {
        0 => load(module, wrapper),
        _ => enter("a private loader", false, || lacking("host variables in device code")),
    }
}

extern "C" fn load_bare(
    image: *const c_void,
    module: *mut Handle,
    _: *mut i32,
    _: *mut *mut c_void,
    _: u32,
) -> Status {
    load(module, image)
}
