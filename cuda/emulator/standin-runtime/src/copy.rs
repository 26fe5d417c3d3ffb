//! Copies and fills. Each has a synchronous form, here with no stream, and an asynchronous one.

use rewarp_driver::abi::{
    Handle, MEMORY_TYPE_ARRAY, MEMORY_TYPE_DEVICE as DEVICE, MEMORY_TYPE_HOST as HOST,
    MEMORY_TYPE_UNIFIED as UNIFIED, Memcpy3D, Side3D,
};
use rewarp_driver::{Driver, Status};

use crate::errors::{INVALID_DIRECTION, INVALID_PITCH};
use crate::registry::variable;
use crate::{Result, get};

/// `cudaPitchedPtr`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Pitched {
    pub start: u64,
    pub pitch: u64,
    pub width: u64,
    pub height: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Extent {
    pub width: u64,
    pub height: u64,
    pub depth: u64,
}

#[repr(C)]
pub struct End {
    array: Handle,
    position: [u64; 3],
    memory: Pitched,
}

/// `cudaMemcpy3DParms`.
#[repr(C)]
pub struct Volume {
    from: End,
    to: End,
    size: Extent,
    kind: u32,
}

/// The `CUmemorytype`s of the destination and the source, by `cudaMemcpyKind`.
fn memory_types(kind: u32) -> Result<[u32; 2]> {
    let all = [[HOST, HOST], [DEVICE, HOST], [HOST, DEVICE], [DEVICE, DEVICE], [UNIFIED, UNIFIED]];
    all.get(kind as usize).copied().ok_or(INVALID_DIRECTION)
}

fn line(driver: &Driver, stream: Option<Handle>, to: u64, from: u64, size: usize, kind: u32) -> Result {
    let (host_to, host_from) = (to as *mut _, from as *const _);
    match (memory_types(kind)?, stream) {
        ([DEVICE, DEVICE], None) => call!(driver.cuMemcpyDtoD_v2(to, from, size)),
        ([DEVICE, _], None) => call!(driver.cuMemcpyHtoD_v2(to, host_from, size)),
        ([_, DEVICE], None) => call!(driver.cuMemcpyDtoH_v2(host_to, from, size)),
        (_, None) => call!(driver.cuMemcpy(to, from, size)),
        ([DEVICE, DEVICE], Some(stream)) => call!(driver.cuMemcpyDtoDAsync_v2(to, from, size, stream)),
        ([DEVICE, _], Some(stream)) => call!(driver.cuMemcpyHtoDAsync_v2(to, host_from, size, stream)),
        ([_, DEVICE], Some(stream)) => call!(driver.cuMemcpyDtoHAsync_v2(host_to, from, size, stream)),
        (_, Some(stream)) => call!(driver.cuMemcpyAsync(to, from, size, stream)),
    }
}

fn inside(driver: &Driver, symbol: usize, offset: usize, size: usize) -> Result<u64> {
    let (start, len) = variable(driver, symbol)?;
    if offset.saturating_add(size) <= len { Ok(start + offset as u64) } else { Err(Status::INVALID_VALUE) }
}

impl Volume {
    /// `ends` has the start and pitch of the destination, and then of the source.
    pub fn rows(ends: [(u64, u64); 2], width: u64, height: u64, kind: u32) -> Self {
        let [to, from] = ends.map(|(start, pitch)| End {
            array: Handle::NULL,
            position: [0; 3],
            memory: Pitched { start, pitch, width, height },
        });
        Volume { from, to, size: Extent { width, height, depth: 1 }, kind }
    }

    pub fn for_driver(&self) -> Result<Memcpy3D> {
        let Extent { width, height, depth } = self.size;
        if height > 1 && width > self.to.memory.pitch.min(self.from.memory.pitch) {
            return Err(INVALID_PITCH);
        }
        let side = |&End { array, position: [x, y, z], memory }: &End, memory_type| {
            let memory_type = if array == Handle::NULL { memory_type } else { MEMORY_TYPE_ARRAY };
            let Pitched { start, pitch, height, .. } = memory;
            Side3D { x, y, z, array, pitch, height, ..Side3D::linear(memory_type, start) }
        };
        let [to, from] = memory_types(self.kind)?;
        Ok(Memcpy3D { from: side(&self.from, from), to: side(&self.to, to), width, height, depth })
    }
}

fn volume(driver: &Driver, stream: Option<Handle>, copy: &Volume) -> Result {
    let copy = copy.for_driver()?;
    match stream {
        None => call!(driver.cuMemcpy3D_v2(&copy)),
        Some(stream) => call!(driver.cuMemcpy3DAsync_v2(&copy, stream)),
    }
}

fn fill(driver: &Driver, stream: Option<Handle>, to: u64, pitch: u64, value: i32, size: [u64; 2]) -> Result {
    let [pitch, width, height] = [pitch, size[0], size[1]].map(|number| number as usize);
    match stream {
        None => call!(driver.cuMemsetD2D8_v2(to, pitch, value as u8, width, height)),
        Some(stream) => call!(driver.cuMemsetD2D8Async(to, pitch, value as u8, width, height, stream)),
    }
}

// CUDA 12's has one more argument before the stream, so the facades have the names.
runtime! {
    fn rewarpMemcpyBatchAsync | rewarpMemcpyBatchAsync_ptsz(to: *const u64, from: *const u64,
        sizes: *const usize, count: usize, stream: Handle) |driver| {
        call!(driver.cuMemcpyBatchAsync_v2(to, from, sizes, count, std::ptr::null(), std::ptr::null(), 0, stream))
    }
}

macro_rules! both_forms {
    ($($name:ident $twin:ident $queued:ident $queued_twin:ident
        ($($argument:ident: $type:ty),*) |$driver:ident, $stream:ident| $body:block)*) => {
        runtime! {$(
            fn $name | $twin($($argument: $type),*) |$driver| {
                let $stream = None;
                $body
            }
            fn $queued | $queued_twin($($argument: $type,)* $stream: Handle) |$driver| {
                let $stream = Some($stream);
                $body
            }
        )*}
    };
}

both_forms! {
    cudaMemcpy cudaMemcpy_ptds cudaMemcpyAsync cudaMemcpyAsync_ptsz
    (to: u64, from: u64, size: usize, kind: u32) |driver, stream| {
        line(driver, stream, to, from, size, kind)
    }

    cudaMemcpyToSymbol cudaMemcpyToSymbol_ptds cudaMemcpyToSymbolAsync cudaMemcpyToSymbolAsync_ptsz
    (symbol: usize, from: u64, size: usize, offset: usize, kind: u32) |driver, stream| {
        line(driver, stream, inside(driver, symbol, offset, size)?, from, size, kind)
    }

    cudaMemcpyFromSymbol cudaMemcpyFromSymbol_ptds cudaMemcpyFromSymbolAsync cudaMemcpyFromSymbolAsync_ptsz
    (to: u64, symbol: usize, size: usize, offset: usize, kind: u32) |driver, stream| {
        line(driver, stream, to, inside(driver, symbol, offset, size)?, size, kind)
    }

    cudaMemcpy2D cudaMemcpy2D_ptds cudaMemcpy2DAsync cudaMemcpy2DAsync_ptsz
    (to: u64, to_pitch: u64, from: u64, from_pitch: u64, width: u64, height: u64, kind: u32)
    |driver, stream| {
        volume(driver, stream, &Volume::rows([(to, to_pitch), (from, from_pitch)], width, height, kind))
    }

    cudaMemcpy3D cudaMemcpy3D_ptds cudaMemcpy3DAsync cudaMemcpy3DAsync_ptsz
    (copy: *const Volume) |driver, stream| {
        volume(driver, stream, get(copy)?)
    }

    cudaMemset cudaMemset_ptds cudaMemsetAsync cudaMemsetAsync_ptsz
    (to: u64, value: i32, size: u64) |driver, stream| {
        fill(driver, stream, to, size, value, [size, 1])
    }

    cudaMemset2D cudaMemset2D_ptds cudaMemset2DAsync cudaMemset2DAsync_ptsz
    (to: u64, pitch: u64, value: i32, width: u64, height: u64) |driver, stream| {
        fill(driver, stream, to, pitch, value, [width, height])
    }

    cudaMemset3D cudaMemset3D_ptds cudaMemset3DAsync cudaMemset3DAsync_ptsz
    (to: Pitched, value: i32, size: Extent) |driver, stream| {
        let mut layers = (0..size.depth).map(|z| to.start + z * to.pitch * to.height);
        layers.try_for_each(|start| fill(driver, stream, start, to.pitch, value, [size.width, size.height]))
    }
}
