use std::ffi::c_void;

use rewarp_driver::abi::{BoxCopy, Handle, Memcpy2D, Memcpy3D};
use rewarp_trace::{Rect, Span};

use super::{get, slice};
use crate::Result;
use crate::transfer::{self, Side, copy_layers};

/// Each direction with whether its ends must be memory that the driver knows.
macro_rules! directions {
    ($($synchronous:ident $asynchronous:ident
        ($to:ty = $to_known:literal, $from:ty = $from_known:literal))*) => {$(
        pub fn $synchronous(to: $to, from: $from, size: usize) -> Result {
            transfer::copy(row(to as u64, size, $to_known), row(from as u64, size, $from_known), None)
        }

        pub fn $asynchronous(to: $to, from: $from, size: usize, stream: Handle) -> Result {
            transfer::copy(row(to as u64, size, $to_known), row(from as u64, size, $from_known), Some(stream))
        }
    )*};
}

directions! {
    cuMemcpy cuMemcpyAsync (u64 = false, u64 = false)
    cuMemcpyHtoD_v2 cuMemcpyHtoDAsync_v2 (u64 = true, *const c_void = false)
    cuMemcpyDtoH_v2 cuMemcpyDtoHAsync_v2 (*mut c_void = false, u64 = true)
    cuMemcpyDtoD_v2 cuMemcpyDtoDAsync_v2 (u64 = true, u64 = true)
}

fn row(start: u64, size: usize, known: bool) -> Side {
    Side { rows: Span::new(start, size as u64).into(), known }
}

pub fn cuMemcpyBatchAsync_v2(
    to: *const u64,
    from: *const u64,
    sizes: *const usize,
    count: usize,
    _attributes: *const c_void,
    _firsts: *const usize,
    _attribute_count: usize,
    stream: Handle,
) -> Result {
    let mut copies = slice(to, count)?.iter().zip(slice(from, count)?).zip(slice(sizes, count)?);
    copies.try_for_each(|((&to, &from), &size)| cuMemcpyAsync(to, from, size, stream))
}

pub fn copy_boxes(copies: &[BoxCopy], stream: Handle) -> Result {
    copies.iter().try_for_each(|&copy| copy_layers(copy.into(), Some(stream)))
}

pub fn cuMemcpy3DWithAttributesAsync(boxes: *const BoxCopy, _flags: u64, stream: Handle) -> Result {
    copy_boxes(slice(boxes, 1)?, stream)
}

pub fn cuMemcpy2D_v2(copy: *const Memcpy2D) -> Result {
    copy_layers((*get(copy)?).into(), None)
}

pub use cuMemcpy2D_v2 as cuMemcpy2DUnaligned_v2;

pub fn cuMemcpy2DAsync_v2(copy: *const Memcpy2D, stream: Handle) -> Result {
    copy_layers((*get(copy)?).into(), Some(stream))
}

pub fn cuMemcpy3D_v2(copy: *const Memcpy3D) -> Result {
    copy_layers(*get(copy)?, None)
}

pub fn cuMemcpy3DAsync_v2(copy: *const Memcpy3D, stream: Handle) -> Result {
    copy_layers(*get(copy)?, Some(stream))
}

fn fill<const N: usize>(
    start: u64,
    pitch: usize,
    value: [u8; N],
    size: [usize; 2],
    stream: Option<Handle>,
) -> Result {
    let (width, height) = (size[0].saturating_mul(N) as u64, size[1] as u64);
    transfer::fill(Rect { start, width, height, pitch: pitch as u64 }, &value, stream)
}

macro_rules! fills {
    ($($type:ty: $line:ident $line_async:ident $area:ident $area_async:ident)*) => {$(
        pub fn $line(to: u64, value: $type, count: usize) -> Result {
            fill(to, 0, value.to_le_bytes(), [count, 1], None)
        }

        pub fn $line_async(to: u64, value: $type, count: usize, stream: Handle) -> Result {
            fill(to, 0, value.to_le_bytes(), [count, 1], Some(stream))
        }

        pub fn $area(to: u64, pitch: usize, value: $type, width: usize, height: usize) -> Result {
            fill(to, pitch, value.to_le_bytes(), [width, height], None)
        }

        pub fn $area_async(
            to: u64, pitch: usize, value: $type, width: usize, height: usize, stream: Handle,
        ) -> Result {
            fill(to, pitch, value.to_le_bytes(), [width, height], Some(stream))
        }
    )*};
}

fills! {
    u8: cuMemsetD8_v2 cuMemsetD8Async cuMemsetD2D8_v2 cuMemsetD2D8Async
    u16: cuMemsetD16_v2 cuMemsetD16Async cuMemsetD2D16_v2 cuMemsetD2D16Async
    u32: cuMemsetD32_v2 cuMemsetD32Async cuMemsetD2D32_v2 cuMemsetD2D32Async
}
