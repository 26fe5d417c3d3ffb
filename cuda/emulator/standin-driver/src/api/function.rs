use std::ffi::{c_char, c_void};

use rewarp_driver::abi::{FUNCTION_SHARED_BYTES, Handle, LaunchConfig};
use rewarp_driver::{Shape, Status};
use rewarp_emulator::MULTIPROCESSORS;

use super::{Pointers, check_device, get, offer, put};
use crate::image::FUNCTIONS;
use crate::launch::MAX_DYNAMIC_SHARED_BYTES;
use crate::work::{Launch, Work};
use crate::{Result, limits, lock, require};

pub fn cuFuncGetName(name: *mut *const c_char, function: Handle) -> Result {
    put(name, FUNCTIONS.get(function)?.c_name.as_ptr())
}

pub fn cuFuncGetParamInfo(function: Handle, index: usize, offset: *mut usize, size: *mut usize) -> Result {
    let function = FUNCTIONS.get(function)?;
    let parameter = function.declaration()?.parameters.get(index).ok_or(Status::INVALID_VALUE)?;
    offer(size.cast(), parameter.variable.size);
    put(offset.cast(), parameter.offset)
}

pub fn cuFuncGetModule(module: *mut Handle, function: Handle) -> Result {
    put(module, FUNCTIONS.get(function)?.image.handle)
}

pub use cuFuncGetModule as cuKernelGetLibrary;
pub use cuFuncGetName as cuKernelGetName;
pub use cuFuncGetParamInfo as cuKernelGetParamInfo;

pub fn cuFuncGetAttribute(value: *mut i32, attribute: i32, function: Handle) -> Result {
    let function = FUNCTIONS.get(function)?;
    let set = lock(&function.attributes).get(&attribute).copied();
    let found = match attribute {
        0 => function.most_threads()?,
        FUNCTION_SHARED_BYTES => function.static_shared_bytes()?,
        4 => 32, // registers: so few that they never limit occupancy
        5 => function.target()?,
        6 => limits::SM,
        MAX_DYNAMIC_SHARED_BYTES => function.most_dynamic_shared_bytes()?,
        9 => set.unwrap_or(-1).cast_unsigned(), // preferred carve-out
        2..=15 => set.unwrap_or(0).cast_unsigned(),
        _ => return Err(Status::INVALID_VALUE),
    };
    put(value.cast(), found)
}

pub fn cuFuncSetAttribute(function: Handle, attribute: i32, value: i32) -> Result {
    let function = FUNCTIONS.get(function)?;
    let room = limits::BLOCK_SHARED_BYTES_ON_REQUEST.saturating_sub(function.static_shared_bytes()?);
    let fits = attribute != MAX_DYNAMIC_SHARED_BYTES || value.cast_unsigned() <= room;
    require(fits && (MAX_DYNAMIC_SHARED_BYTES..=15).contains(&attribute), Status::INVALID_VALUE)?;
    lock(&function.attributes).insert(attribute, value);
    Ok(())
}

pub fn cuKernelGetAttribute(value: *mut i32, attribute: i32, kernel: Handle, device: i32) -> Result {
    check_device(device).and_then(|()| cuFuncGetAttribute(value, attribute, kernel))
}

pub fn cuKernelSetAttribute(attribute: i32, value: i32, kernel: Handle, device: i32) -> Result {
    check_device(device).and_then(|()| cuFuncSetAttribute(kernel, attribute, value))
}

pub fn cuFuncSetCacheConfig(function: Handle, _config: i32) -> Result {
    FUNCTIONS.get(function).map(drop)
}

pub fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: *mut i32,
    function: Handle,
    threads: i32,
    shared_bytes: usize,
) -> Result {
    require(threads > 0, Status::INVALID_VALUE)?;
    put(blocks.cast(), FUNCTIONS.get(function)?.resident_blocks(threads as u64, shared_bytes as u64)?)
}

pub fn cuOccupancyMaxPotentialBlockSize(
    blocks: *mut i32,
    threads: *mut i32,
    function: Handle,
    shared_bytes_for: *mut c_void,
    shared_bytes: usize,
    most_threads: i32,
) -> Result {
    // SAFETY: see the parent module's header.
    let ask =
        unsafe { std::mem::transmute::<*mut c_void, Option<extern "C" fn(u32) -> usize>>(shared_bytes_for) };
    let function = FUNCTIONS.get(function)?;
    let most = function.most_threads()?.min(if most_threads > 0 { most_threads as u32 } else { u32::MAX });
    let mut best = (0, 0);
    for size in (1..=most.div_ceil(32)).rev().map(|warps| most.min(32 * warps)) {
        let resident =
            function.resident_blocks(size.into(), ask.map_or(shared_bytes, |ask| ask(size)) as u64)?;
        if resident * size > best.0 * best.1 {
            best = (resident, size);
        }
    }
    put(blocks.cast(), best.0 * MULTIPROCESSORS).and(put(threads.cast(), best.1))
}

pub(super) fn launch(function: Handle, shape: Shape, parameters: Pointers, extra: Pointers) -> Result<Work> {
    let found = FUNCTIONS.get(function)?;
    let declared = found.declaration()?.parameters.iter();
    let layout: Vec<_> =
        declared.map(|it| it.offset as usize..(it.offset + it.variable.size) as usize).collect();
    require(layout.is_empty() || parameters.is_null() != extra.is_null(), Status::INVALID_VALUE)?;
    // SAFETY: see the parent module's header.
    let parameters = unsafe { rewarp_driver::raw::parameter_bytes(&layout, parameters, extra) };
    let addresses = layout.iter().map(|range| parameters.as_ptr() as usize + range.start).collect();
    Ok(Work::Kernel(Launch { function, shape, parameters, addresses }))
}

fn enqueue(function: Handle, shape: Shape, stream: Handle, parameters: Pointers, extra: Pointers) -> Result {
    launch(function, shape, parameters, extra)?.submit(stream)
}

pub fn cuLaunchKernel(
    function: Handle,
    x: u32,
    y: u32,
    z: u32,
    width: u32,
    height: u32,
    depth: u32,
    shared_bytes: u32,
    stream: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Result {
    let shape = Shape { grid: [x, y, z], block: [width, height, depth], shared_bytes, ..Shape::default() };
    enqueue(function, shape, stream, parameters, extra)
}

pub fn cuLaunchCooperativeKernel(
    function: Handle,
    x: u32,
    y: u32,
    z: u32,
    width: u32,
    height: u32,
    depth: u32,
    shared_bytes: u32,
    stream: Handle,
    parameters: Pointers,
) -> Result {
    let (grid, block) = ([x, y, z], [width, height, depth]);
    let shape = Shape { grid, block, shared_bytes, cooperative: true, cluster: None };
    enqueue(function, shape, stream, parameters, std::ptr::null_mut())
}

pub fn cuLaunchKernelEx(
    config: *const LaunchConfig,
    function: Handle,
    parameters: Pointers,
    extra: Pointers,
) -> Result {
    let config = get(config)?;
    // SAFETY: see the parent module's header.
    enqueue(function, unsafe { rewarp_driver::raw::shape(config) }, config.stream, parameters, extra)
}
