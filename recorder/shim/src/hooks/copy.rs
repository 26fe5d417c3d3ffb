use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{BoxCopy, Handle, MEMORY_TYPE_UNIFIED, Memcpy2D, Memcpy3D, MemsetNode, Side3D};
use rewarp_trace::StreamId;

use super::arguments::slice;
use crate::api_log::{Operation, Returns};
use crate::call::{Call, Undecoded};
use crate::host::transfer::Transfer;
use crate::recording::copies::Timing;
use crate::recording::{Recording, with_recording};

fn perform(call: Call, stream: Handle, record: impl FnOnce(&mut Recording, StreamId)) -> Status {
    let owed = with_recording(|recording| recording.begin_copy(call.stream(stream))).flatten();
    call.perform(stream, |recording, stream| {
        recording.timeline().resume_turn(owed);
        record(recording, stream);
        recording.timeline().end_turn();
    })
}

fn copy(call: Undecoded, transfers: &[Transfer], returns: Returns, handle: Handle) -> Status {
    call.serve_on(handle, Operation::Copy { transfers, returns }, |call| {
        if let ([only], Returns::WhenDone) = (transfers, returns) {
            with_recording(|recording| recording.before_waited_copy(only));
        }
        perform(call, handle, |recording, stream| {
            recording.copies(transfers, (call.stream(handle), stream), returns)
        })
    })
}

/// With no stream the call is a synchronous one, on the default stream.
pub(super) unsafe fn strided<T: Copy + Into<Memcpy3D>>(
    call: Undecoded,
    one: *const T,
    stream: Option<Handle>,
) -> Status {
    let transfer = slice(one, 1).first().map(|&it| Transfer::new(it));
    let returns = stream.map_or(Returns::WhenDone, |_| Returns::WhenQueued);
    copy(call, transfer.as_slice(), returns, stream.unwrap_or_default())
}

pub(super) fn one_row(to: u64, from: u64, size: usize) -> Memcpy3D {
    let [to, from] = [to, from].map(|start| Side3D::linear(MEMORY_TYPE_UNIFIED, start));
    Memcpy3D { from, to, width: size as u64, height: 1, depth: 1 }
}

macro_rules! linear_copies {
    ($($waiting:ident, $queued:ident: $to:ty, $from:ty;)*) => {$(
        pub unsafe fn $waiting(call: Undecoded, to: $to, from: $from, size: usize) -> Status {
            strided(call, &one_row(to as u64, from as u64, size), None)
        }

        pub unsafe fn $queued(call: Undecoded, to: $to, from: $from, size: usize, stream: Handle) -> Status {
            strided(call, &one_row(to as u64, from as u64, size), Some(stream))
        }
    )*};
}

linear_copies! {
    cuMemcpy, cuMemcpyAsync: u64, u64;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: u64, u64;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: u64, *const c_void;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: *mut c_void, u64;
}

pub unsafe fn cuMemcpy2D_v2(call: Undecoded, copy: *const Memcpy2D) -> Status {
    strided(call, copy, None)
}

pub use cuMemcpy2D_v2 as cuMemcpy2DUnaligned_v2;

pub unsafe fn cuMemcpy2DAsync_v2(call: Undecoded, copy: *const Memcpy2D, stream: Handle) -> Status {
    strided(call, copy, Some(stream))
}

pub unsafe fn cuMemcpy3D_v2(call: Undecoded, copy: *const Memcpy3D) -> Status {
    strided(call, copy, None)
}

pub unsafe fn cuMemcpy3DAsync_v2(call: Undecoded, copy: *const Memcpy3D, stream: Handle) -> Status {
    strided(call, copy, Some(stream))
}

pub use cuMemcpy3D_v2 as cuMemcpy3DPeer;
pub use cuMemcpy3DAsync_v2 as cuMemcpy3DPeerAsync;

pub unsafe fn cuMemcpyPeer(call: Undecoded, to: u64, _: Handle, from: u64, _: Handle, size: usize) -> Status {
    strided(call, &one_row(to, from, size), None)
}

pub unsafe fn cuMemcpyPeerAsync(
    call: Undecoded,
    to: u64,
    _: Handle,
    from: u64,
    _: Handle,
    size: usize,
    stream: Handle,
) -> Status {
    strided(call, &one_row(to, from, size), Some(stream))
}

pub unsafe fn cuMemcpyBatchAsync_v2(
    call: Undecoded,
    to: *const u64,
    from: *const u64,
    sizes: *const usize,
    count: usize,
    _attributes: *const c_void,
    _firsts: *const usize,
    _attribute_count: usize,
    stream: Handle,
) -> Status {
    let ends = slice(to, count).iter().zip(slice(from, count)).zip(slice(sizes, count));
    let transfers: Vec<_> =
        ends.map(|((&to, &from), &size)| Transfer::new(one_row(to, from, size))).collect();
    copy(call, &transfers, Returns::AtOnce, stream)
}

pub unsafe fn cuMemcpyBatchAsync(
    call: Undecoded,
    to: *const u64,
    from: *const u64,
    sizes: *const usize,
    count: usize,
    attributes: *const c_void,
    firsts: *const usize,
    attribute_count: usize,
    _failed: *mut usize,
    stream: Handle,
) -> Status {
    cuMemcpyBatchAsync_v2(call, to, from, sizes, count, attributes, firsts, attribute_count, stream)
}

pub unsafe fn cuMemcpyWithAttributesAsync(
    call: Undecoded,
    to: u64,
    from: u64,
    size: usize,
    attributes: *const c_void,
    stream: Handle,
) -> Status {
    cuMemcpyBatchAsync_v2(call, &to, &from, &size, 1, attributes, &0, 1, stream)
}

/// It is timed like a copy of a batch.
pub unsafe fn cuMemcpy3DWithAttributesAsync(
    call: Undecoded,
    boxes: *const BoxCopy,
    _flags: u64,
    stream: Handle,
) -> Status {
    copy(call, slice(boxes, 1).first().map(|&it| Transfer::new(it)).as_slice(), Returns::AtOnce, stream)
}

macro_rules! memsets {
    ($($element:ty: $row:ident, $queued_row:ident, $rows:ident, $queued_rows:ident;)*) => {$(
        pub fn $row(call: Undecoded, to: u64, value: $element, count: usize) -> Status {
            $queued_rows(call, to, 0, value, count, 1, Handle::NULL)
        }

        pub fn $queued_row(call: Undecoded, to: u64, value: $element, count: usize, stream: Handle) -> Status {
            $queued_rows(call, to, 0, value, count, 1, stream)
        }

        pub fn $rows(call: Undecoded, to: u64, pitch: usize, value: $element, width: usize, height: usize) -> Status {
            $queued_rows(call, to, pitch, value, width, height, Handle::NULL)
        }

        pub fn $queued_rows(
            call: Undecoded, to: u64, pitch: usize, value: $element, width: usize, height: usize, stream: Handle,
        ) -> Status {
            let [pitch, width, height] = [pitch, width, height].map(|it| it as u64);
            let element_size = size_of::<$element>() as u32;
            let fill = MemsetNode { start: to, pitch, value: value.into(), element_size, width, height };
            call.serve_on(stream, Operation::Fill(fill), |call| {
                perform(call, stream, |recording, stream| recording.fill(fill, stream, Timing::Queued))
            })
        }
    )*};
}

memsets! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8_v2, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16_v2, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32_v2, cuMemsetD2D32Async;
}
