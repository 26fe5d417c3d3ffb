//! Copies and fills, with the driver's rules for when the host waits and when its memory is read.

use rewarp_driver::Status;
use rewarp_driver::abi::{
    Handle, MEMORY_TYPE_ARRAY, MEMORY_TYPE_DEVICE, MEMORY_TYPE_UNIFIED, Memcpy3D, MemsetNode, Side3D,
};
use rewarp_trace::{Rect, Span};

use crate::space::{Kind, MEMORY, is_device_address, space};
use crate::work::Work;
use crate::{Result, capture, context, host, lacking, require};

/// An asynchronous copy from pageable memory is staged if it is this small, and otherwise waited for.
const MAX_STAGED: u64 = 64 << 10;

/// One end of a copy.
pub struct Side {
    pub rows: Rect,
    /// The call says that the driver knows this memory.
    pub known: bool,
}

impl Side {
    /// `None` for pageable memory.
    fn kind(&self) -> Result<Option<Kind>> {
        let Rect { start, width, height, pitch } = self.rows;
        let kind = space().kind_of(self.rows.bounds());
        let may_be_pageable = !self.known && start != 0 && !is_device_address(start);
        require(
            (kind.is_some() || may_be_pageable) && (height == 1 || width <= pitch),
            Status::INVALID_VALUE,
        )?;
        Ok(kind)
    }
}

pub fn copy_layers(all: Memcpy3D, stream: Option<Handle>) -> Result {
    if [all.to, all.from].iter().any(|side| side.memory_type == MEMORY_TYPE_ARRAY) {
        return lacking("CUDA arrays");
    }
    (0..all.depth).try_for_each(|z| {
        let side = |side: Side3D| {
            let (start, pitch) = all.rows(side, z);
            let rows = Rect { start, width: all.width, height: all.height, pitch };
            Side { rows, known: side.memory_type == MEMORY_TYPE_DEVICE }
        };
        copy(side(all.to), side(all.from), stream)
    })
}

/// With no stream the call is a synchronous one.
pub fn copy(to: Side, from: Side, stream: Option<Handle>) -> Result {
    let context = context::of_stream(stream.unwrap_or_default())?;
    if to.rows.size() == 0 {
        return Ok(());
    }
    let (to_kind, from_kind) = (to.kind()?, from.kind()?);
    let (to, from) = (to.rows, from.rows);
    let node = || {
        let side =
            |rows: Rect| Side3D { pitch: rows.pitch, ..Side3D::linear(MEMORY_TYPE_UNIFIED, rows.start) };
        let Rect { width, height, .. } = to;
        Ok(Work::Copy(Memcpy3D { from: side(from), to: side(to), width, height, depth: 1 }))
    };
    if let Some(captured) = stream.and_then(|it| capture::add(&context.stream(it).ok()?, node)) {
        return captured;
    }
    let is_staged = stream.is_some() && to_kind.is_some() && from_kind.is_none() && from.size() <= MAX_STAGED;
    let staged = is_staged.then(|| from.rows().map(host::source).collect::<Vec<_>>().concat());
    let must_wait = |kind: Option<Kind>| kind.is_none_or(|kind| kind.is_on_host() && stream.is_none());
    let is_within_host =
        [to_kind, from_kind].iter().all(|it| matches!(it, Some(Kind::Pinned | Kind::Registered)));
    let waits = !is_staged && (must_wait(to_kind) || must_wait(from_kind) || is_within_host);

    let ticket = context.enqueue(stream.unwrap_or_default(), move |_| {
        let mut staged = staged.iter().flat_map(|bytes| bytes.chunks(from.width as usize));
        let copied = to.rows().zip(from.rows()).try_for_each(|(to, from)| match (to_kind, from_kind) {
            (Some(_), Some(_)) => MEMORY.copy(to.start, from),
            (Some(_), None) => MEMORY.write(to.start, staged.next().unwrap_or_else(|| host::source(from))),
            (None, Some(_)) => MEMORY.read(from.start, host::destination(to)),
            (None, None) => {
                let bytes = host::source(from).to_vec();
                host::destination(to).copy_from_slice(&bytes);
                Ok(())
            }
        });
        copied.map_err(|_| Status::ILLEGAL_ADDRESS)
    })?;
    if waits { context.wait(&[ticket]) } else { Ok(()) }
}

/// `pattern` has 1, 2 or 4 bytes.
pub fn fill(rows: Rect, pattern: &[u8], stream: Option<Handle>) -> Result {
    let context = context::of_stream(stream.unwrap_or_default())?;
    if rows.size() == 0 {
        return Ok(());
    }
    let (size, pattern) = (pattern.len() as u64, pattern.to_vec());
    require(size.is_power_of_two() && (rows.start | rows.pitch).is_multiple_of(size), Status::INVALID_VALUE)?;
    let on_host = Side { rows, known: true }.kind()?.is_some_and(Kind::is_on_host);
    let node = || {
        let Rect { start, width, height, pitch } = rows;
        let value = pattern.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
        let element_size = size as u32;
        Ok(Work::Memset(MemsetNode { start, pitch, value, element_size, width: width / size, height }))
    };
    if let Some(captured) = stream.and_then(|it| capture::add(&context.stream(it).ok()?, node)) {
        return captured;
    }
    let ticket = context.enqueue(stream.unwrap_or_default(), move |_| {
        rows.rows().try_for_each(|row: Span| MEMORY.fill(row, &pattern)).map_err(|_| Status::ILLEGAL_ADDRESS)
    })?;
    if on_host && stream.is_none() { context.wait(&[ticket]) } else { Ok(()) }
}
