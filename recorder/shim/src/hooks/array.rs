use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::*;

use super::arguments::{read, slice};
use super::copy::strided;
use super::memory::create_handle;
use crate::call::{Call, Undecoded};

pub unsafe fn cuArrayCreate_v2(call: Call, array: *mut Handle, shape: *const ArrayShape2D) -> Status {
    call.then(|recording| {
        let ArrayShape2D { size: [width, height], format, channels } = read(shape);
        let shape = ArrayShape { size: [width, height, 0], format, channels, flags: 0 };
        recording.create_array(read(array), shape, None);
    })
}

pub unsafe fn cuArray3DCreate_v2(call: Call, array: *mut Handle, shape: *const ArrayShape) -> Status {
    call.then(|recording| recording.create_array(read(array), read(shape), None))
}

pub unsafe fn cuMipmappedArrayCreate(
    call: Call,
    mipmap: *mut Handle,
    shape: *const ArrayShape,
    levels: u32,
) -> Status {
    call.then(|recording| recording.create_array(read(mipmap), read(shape), Some(levels)))
}

pub fn cuArrayDestroy(call: Call, array: Handle) -> Status {
    call.after(|recording| recording.destroy_array(array))
}

pub use cuArrayDestroy as cuMipmappedArrayDestroy;

/// A copy of part of one row.
unsafe fn row(call: Undecoded, to: Side3D, from: Side3D, size: usize, stream: Option<Handle>) -> Status {
    strided(call, &Memcpy3D { from, to, width: size as u64, height: 1, depth: 1 }, stream)
}

fn host(address: *const c_void) -> Side3D {
    Side3D::linear(MEMORY_TYPE_HOST, address as u64)
}

fn device(address: u64) -> Side3D {
    Side3D::linear(MEMORY_TYPE_DEVICE, address)
}

fn array(array: Handle, offset: usize) -> Side3D {
    Side3D::in_array(array, offset as u64)
}

pub unsafe fn cuMemcpyHtoA_v2(
    call: Undecoded,
    to: Handle,
    offset: usize,
    from: *const c_void,
    size: usize,
) -> Status {
    row(call, array(to, offset), host(from), size, None)
}

pub unsafe fn cuMemcpyHtoAAsync_v2(
    call: Undecoded,
    to: Handle,
    offset: usize,
    from: *const c_void,
    size: usize,
    stream: Handle,
) -> Status {
    row(call, array(to, offset), host(from), size, Some(stream))
}

pub unsafe fn cuMemcpyAtoH_v2(
    call: Undecoded,
    to: *mut c_void,
    from: Handle,
    offset: usize,
    size: usize,
) -> Status {
    row(call, host(to), array(from, offset), size, None)
}

pub unsafe fn cuMemcpyAtoHAsync_v2(
    call: Undecoded,
    to: *mut c_void,
    from: Handle,
    offset: usize,
    size: usize,
    stream: Handle,
) -> Status {
    row(call, host(to), array(from, offset), size, Some(stream))
}

pub unsafe fn cuMemcpyDtoA_v2(call: Undecoded, to: Handle, offset: usize, from: u64, size: usize) -> Status {
    row(call, array(to, offset), device(from), size, None)
}

pub unsafe fn cuMemcpyAtoD_v2(call: Undecoded, to: u64, from: Handle, offset: usize, size: usize) -> Status {
    row(call, device(to), array(from, offset), size, None)
}

pub unsafe fn cuMemcpyAtoA_v2(
    call: Undecoded,
    to: Handle,
    to_offset: usize,
    from: Handle,
    from_offset: usize,
    size: usize,
) -> Status {
    row(call, array(to, to_offset), array(from, from_offset), size, None)
}

pub unsafe fn cuTexObjectCreate(
    call: Undecoded,
    texture: *mut u64,
    resource: *const Resource,
    sampler: *const Sampler,
    view: *const ResourceView,
) -> Status {
    create_handle(call, texture, |recording, texture| {
        recording.create_texture(
            texture,
            read(resource),
            Some(read(sampler)),
            slice(view, 1).first().copied(),
        );
    })
}

pub unsafe fn cuSurfObjectCreate(call: Undecoded, surface: *mut u64, resource: *const Resource) -> Status {
    create_handle(call, surface, |recording, surface| {
        recording.create_texture(surface, read(resource), None, None)
    })
}

pub fn cuTexObjectDestroy(call: Call, texture: u64) -> Status {
    call.after(|recording| recording.destroy_texture(texture, false))
}

pub fn cuSurfObjectDestroy(call: Call, surface: u64) -> Status {
    call.after(|recording| recording.destroy_texture(surface, true))
}
