use std::ffi::c_void;

use rewarp_driver::Status;
use rewarp_driver::abi::{BoxCopy, Handle, Memcpy2D, Memcpy3D};
use rewarp_trace::{Rect, Span, StreamId};

use super::{read, slice};
use crate::api_log::layers_of;
use crate::call::{Call, with_recording};
use crate::recording::Recording;
use crate::recording::copies::Timing;

/// With no stream the call is a synchronous one, on the default stream.
fn timing(stream: Option<Handle>) -> Timing {
    stream.map_or(Timing::Waited, |_| Timing::Queued)
}

fn perform(call: Call, stream: Handle, record: impl FnOnce(&mut Recording, StreamId)) -> Status {
    let owed = with_recording(|recording| recording.begin_copy(call.stream(stream))).flatten();
    call.perform(stream, |recording, stream| {
        recording.resume_turn(owed);
        record(recording, stream);
        recording.end_turn();
    })
}

fn linear(call: Call, to: u64, from: u64, size: usize, stream: Option<Handle>) -> Status {
    let rect = |start| Rect::from(Span::new(start, size as u64));
    if stream.is_none() {
        with_recording(|recording| recording.before_waited_copy(rect(to)));
    }
    perform(call, stream.unwrap_or_default(), |recording, id| {
        recording.copy(&[(rect(to), rect(from))], id, timing(stream))
    })
}

macro_rules! linear_copies {
    ($($waiting:ident, $queued:ident: $to:ty, $from:ty;)*) => {$(
        pub fn $waiting(call: Call, to: $to, from: $from, size: usize) -> Status {
            linear(call, to as u64, from as u64, size, None)
        }

        pub fn $queued(call: Call, to: $to, from: $from, size: usize, stream: Handle) -> Status {
            linear(call, to as u64, from as u64, size, Some(stream))
        }
    )*};
}

linear_copies! {
    cuMemcpy, cuMemcpyAsync: u64, u64;
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2: u64, u64;
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2: u64, *const c_void;
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2: *mut c_void, u64;
}

pub(super) fn strided<T: Copy + Into<Memcpy3D>>(
    call: Call,
    copy: *const T,
    stream: Option<Handle>,
) -> Status {
    perform(call, stream.unwrap_or_default(), |recording, id| {
        recording.strided_copy(read(copy).into(), id, timing(stream))
    })
}

pub fn cuMemcpy2D_v2(call: Call, copy: *const Memcpy2D) -> Status {
    strided(call, copy, None)
}

pub use cuMemcpy2D_v2 as cuMemcpy2DUnaligned_v2;

pub fn cuMemcpy2DAsync_v2(call: Call, copy: *const Memcpy2D, stream: Handle) -> Status {
    strided(call, copy, Some(stream))
}

pub fn cuMemcpy3D_v2(call: Call, copy: *const Memcpy3D) -> Status {
    strided(call, copy, None)
}

pub fn cuMemcpy3DAsync_v2(call: Call, copy: *const Memcpy3D, stream: Handle) -> Status {
    strided(call, copy, Some(stream))
}

pub use cuMemcpy3D_v2 as cuMemcpy3DPeer;
pub use cuMemcpy3DAsync_v2 as cuMemcpy3DPeerAsync;

pub fn cuMemcpyPeer(call: Call, to: u64, _: Handle, from: u64, _: Handle, size: usize) -> Status {
    linear(call, to, from, size, None)
}

pub fn cuMemcpyPeerAsync(
    call: Call,
    to: u64,
    _: Handle,
    from: u64,
    _: Handle,
    size: usize,
    stream: Handle,
) -> Status {
    linear(call, to, from, size, Some(stream))
}

pub fn cuMemcpyBatchAsync_v2(
    call: Call,
    to: *const u64,
    from: *const u64,
    sizes: *const usize,
    count: usize,
    _attributes: *const c_void,
    _firsts: *const usize,
    _attribute_count: usize,
    stream: Handle,
) -> Status {
    perform(call, stream, |recording, stream| {
        for ((&to, &from), &size) in slice(to, count).iter().zip(slice(from, count)).zip(slice(sizes, count))
        {
            let rect = |start| Rect::from(Span::new(start, size as u64));
            // Unlike a single copy, one to pageable memory has not finished when the call returns.
            let timing = if recording.is_pageable(rect(to)) { Timing::InGraph } else { Timing::Queued };
            recording.copy(&[(rect(to), rect(from))], stream, timing);
        }
    })
}

pub fn cuMemcpyBatchAsync(
    call: Call,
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

pub fn cuMemcpyWithAttributesAsync(
    call: Call,
    to: u64,
    from: u64,
    size: usize,
    attributes: *const c_void,
    stream: Handle,
) -> Status {
    cuMemcpyBatchAsync_v2(call, &to, &from, &size, 1, attributes, &0, 1, stream)
}

/// It is timed like a copy of a batch.
pub fn cuMemcpy3DWithAttributesAsync(
    call: Call,
    boxes: *const BoxCopy,
    _flags: u64,
    stream: Handle,
) -> Status {
    perform(call, stream, |recording, stream| {
        let copy = Memcpy3D::from(read(boxes));
        let is_pageable = layers_of(copy).first().is_some_and(|layer| recording.is_pageable(layer.to));
        recording.strided_copy(copy, stream, if is_pageable { Timing::InGraph } else { Timing::Queued })
    })
}

macro_rules! memsets {
    ($($element:ty: $row:ident, $queued_row:ident, $rows:ident, $queued_rows:ident;)*) => {$(
        pub fn $row(call: Call, to: u64, value: $element, count: usize) -> Status {
            $queued_rows(call, to, 0, value, count, 1, Handle::NULL)
        }

        pub fn $queued_row(call: Call, to: u64, value: $element, count: usize, stream: Handle) -> Status {
            $queued_rows(call, to, 0, value, count, 1, stream)
        }

        pub fn $rows(call: Call, to: u64, pitch: usize, value: $element, width: usize, height: usize) -> Status {
            $queued_rows(call, to, pitch, value, width, height, Handle::NULL)
        }

        pub fn $queued_rows(
            call: Call, to: u64, pitch: usize, value: $element, width: usize, height: usize, stream: Handle,
        ) -> Status {
            let size = size_of::<$element>();
            let to = Rect { start: to, width: (width * size) as u64, height: height as u64, pitch: pitch as u64 };
            perform(call, stream, |recording, stream| recording.fill(to, value.into(), size as u8, stream, Timing::Queued))
        }
    )*};
}

memsets! {
    u8: cuMemsetD8_v2, cuMemsetD8Async, cuMemsetD2D8_v2, cuMemsetD2D8Async;
    u16: cuMemsetD16_v2, cuMemsetD16Async, cuMemsetD2D16_v2, cuMemsetD2D16Async;
    u32: cuMemsetD32_v2, cuMemsetD32Async, cuMemsetD2D32_v2, cuMemsetD2D32Async;
}
