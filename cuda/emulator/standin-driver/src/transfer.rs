//! Copies and fills, with the driver's rules for when the host waits and when its memory is read.

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::{Rect, Span};

use crate::space::{Kind, MEMORY, is_device_address, space};
use crate::{Result, context, host, require};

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

/// With no stream the call is a synchronous one.
pub fn copy(to: Side, from: Side, stream: Option<Handle>) -> Result {
    let context = context::current()?;
    if to.rows.size() == 0 {
        return Ok(());
    }
    let (to_kind, from_kind) = (to.kind()?, from.kind()?);
    let (to, from) = (to.rows, from.rows);
    let is_staged = stream.is_some() && to_kind.is_some() && from_kind.is_none() && from.size() <= MAX_STAGED;
    let staged = is_staged.then(|| from.rows().map(host::source).collect::<Vec<_>>().concat());
    let must_wait = |kind: Option<Kind>| kind.is_none_or(|kind| kind.is_on_host() && stream.is_none());
    let waits = !is_staged && (must_wait(to_kind) || must_wait(from_kind));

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

pub fn fill<const N: usize>(rows: Rect, pattern: [u8; N], stream: Option<Handle>) -> Result {
    let context = context::current()?;
    if rows.size() == 0 {
        return Ok(());
    }
    require((rows.start | rows.pitch).is_multiple_of(N as u64), Status::INVALID_VALUE)?;
    let on_host = Side { rows, known: true }.kind()?.is_some_and(Kind::is_on_host);
    let ticket = context.enqueue(stream.unwrap_or_default(), move |_| {
        rows.rows().try_for_each(|row: Span| MEMORY.fill(row, &pattern)).map_err(|_| Status::ILLEGAL_ADDRESS)
    })?;
    if on_host && stream.is_none() { context.wait(&[ticket]) } else { Ok(()) }
}
