//! What an asynchronous copy from pinned memory really delivered. The trace gets the source as it was at the call.
//! The stream then copies the destination back to the shim, which logs it too if it turns out to differ.
//! Nothing can be queued inside a graph, so there a kernel takes the source just before the graph begins.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use rewarp_driver::HostBuffer;
use rewarp_driver::addresses::DELIVERIES;
use rewarp_driver::pages::PageReader;
use rewarp_trace::{Concurrency, Event, Rect, Span, StreamId, page};
use twox_hash::XxHash3_64;

use super::Timeline;
use crate::real::driver;
use crate::state::gpu::Context;
use crate::state::memory::pages_of;

const FIRST_BUFFER_BYTES: usize = 1 << 20;
/// Copies that find no room within this are not checked.
const MAX_PINNED_BYTES: usize = 1 << 30;
const ALIGNMENT: usize = 64;
const MAX_SOURCES: usize = 256;
/// Where a copy back ends, until it has run. After a fault the driver no longer tells whether it has.
const UNWRITTEN: [u8; 8] = 0xd6e8_feb8_6659_fd93_u64.to_le_bytes();

#[derive(Default)]
pub struct Deliveries {
    buffers: Vec<Buffer>,
    /// By the mark that follows the copy back.
    expected: BTreeMap<u64, Delivery>,
    /// Of the copies since the host last learned that any work was done.
    sources: VecDeque<Source>,
}

/// It is filled from its start again whenever it has no users.
struct Buffer {
    memory: HostBuffer,
    filled: usize,
    users: u32,
}

struct Delivery {
    buffer: usize,
    part: Range<usize>,
    /// What was copied there.
    rows: Rect,
    from: Rect,
    /// Of the bytes at the call.
    hash: u64,
    /// Another stream may have written to the destination before it was copied back.
    is_beside: bool,
}

/// The start of a copy's source, which is enough to notice that a buffer has been filled again.
struct Source {
    mark: u64,
    span: Span,
    hash: u64,
}

impl Deliveries {
    /// The host may now know by other means than a wait that its copies are done.
    pub fn forget_sources(&mut self) {
        self.sources.clear();
    }

    pub fn forget_sources_in(&mut self, span: Span) {
        self.sources.retain(|source| source.span.intersection(span).is_none());
    }

    fn with_room(&mut self, len: usize) -> Option<usize> {
        self.buffers.iter_mut().position(|it| it.memory.bytes().len() - it.filled >= len)
    }

    fn grow(&mut self, len: usize) -> Option<usize> {
        let pinned: usize = self.buffers.iter_mut().map(|it| it.memory.bytes().len()).sum();
        let len = len.max(pinned.min(MAX_PINNED_BYTES - pinned)).max(1).next_multiple_of(FIRST_BUFFER_BYTES);
        (pinned + len <= MAX_PINNED_BYTES).then_some(())?;
        let memory = HostBuffer::at(driver(), DELIVERIES + pinned as u64, len).ok()?;
        self.buffers.push(Buffer { memory, filled: 0, users: 0 });
        Some(self.buffers.len() - 1)
    }
}

/// `bytes` are a copy of all that `rows` span.
fn gather(bytes: &[u8], rows: Rect) -> Cow<'_, [u8]> {
    let row = |row: Span| &bytes[row.start as usize..row.end() as usize];
    match rows.contiguous() {
        Some(_) => bytes.into(),
        None => Rect { start: 0, ..rows }.rows().map(row).collect::<Vec<_>>().concat().into(),
    }
}

fn end_of(bytes: &mut [u8]) -> &mut [u8] {
    let start = bytes.len().saturating_sub(UNWRITTEN.len());
    &mut bytes[start..]
}

impl Timeline<'_> {
    /// Right after such a copy was logged with `bytes`. It has been queued, unless it is in a graph that is about to be.
    /// It gives the copy a mark, if it can.
    pub fn watch_delivery(
        &mut self,
        to: Rect,
        from: Rect,
        bytes: &[u8],
        stream: StreamId,
        is_in_graph: bool,
    ) -> Option<()> {
        self.check_sources(Some(from.bounds()));
        let (context, handle) = self.markable(stream)?;
        let rows = if is_in_graph { from } else { to };
        let pages = if is_in_graph { pages_of(&[rows.bounds()]) } else { Vec::new() };
        let list_len = PageReader::list_len(pages.len()).next_multiple_of(ALIGNMENT);
        // The kernel copies whole words where the source allows, so the copy is aligned like the source.
        let (offset, len) = (list_len + rows.start as usize % ALIGNMENT, rows.bounds().len as usize);
        if self.state.deliveries.with_room(offset + len).is_none() {
            self.collect_marks();
        }
        let (deliveries, reader) =
            (&mut self.state.deliveries, self.gpu.contexts.with_handle(context)?.pages.as_ref()?);
        let (buffer, part) = Context::run(context, || {
            let index = deliveries.with_room(offset + len).or_else(|| deliveries.grow(offset + len))?;
            let Buffer { memory, filled, users } = &mut deliveries.buffers[index];
            let part = *filled + offset..*filled + offset + len;
            let end = end_of(&mut memory.bytes()[part.clone()]);
            end.copy_from_slice(&UNWRITTEN[..end.len()]);
            match is_in_graph {
                true => reader.queue_copy(&pages, memory, *filled, part.start, handle).ok()?,
                false => driver().download(memory, part.clone(), to.start, handle).ok()?,
            }
            (*filled, *users) = (part.end.next_multiple_of(ALIGNMENT), *users + 1);
            Some((index, part))
        })?;
        let is_beside = !is_in_graph && self.state.turns.is_crowded();
        let mark = if is_in_graph { self.mark(stream, false) } else { self.mark_end(stream) }?;
        let Deliveries { expected, sources, .. } = &mut self.state.deliveries;
        expected
            .insert(mark, Delivery { buffer, part, rows, from, hash: XxHash3_64::oneshot(bytes), is_beside });
        if sources.len() == MAX_SOURCES {
            sources.pop_front();
        }
        let span = Span::new(from.start, from.width.min(page::SIZE));
        sources.push_back(Source { mark, span, hash: XxHash3_64::oneshot(&bytes[..span.len as usize]) });
        Some(())
    }

    /// The mark has been reached, or else is given up.
    pub(super) fn check_delivery(&mut self, mark: u64, is_reached: bool) {
        let Some(delivery) = self.state.deliveries.expected.remove(&mark) else { return };
        let Delivery { buffer, part, rows, from, hash, is_beside } = delivery;
        let buffer = &mut self.state.deliveries.buffers[buffer];
        if !is_reached && UNWRITTEN.starts_with(end_of(&mut buffer.memory.bytes()[part.clone()])) {
            // It may still run, so its room is never used again.
            return;
        }
        let delivered = gather(&buffer.memory.bytes()[part], rows);
        let is_as_called = |bytes: &[u8]| XxHash3_64::oneshot(bytes) == hash;
        let is_anothers_doing =
            || is_beside && self.memory.host_rows(from).is_some_and(|it| is_as_called(&it.bytes()));
        if !is_as_called(&delivered) && !is_anothers_doing() {
            let back = self.state.marks.back(mark);
            self.log.event_with(&delivered, |data| Event::Concurrency(Concurrency::Delivered { back, data }));
        }
        buffer.users -= 1;
        if buffer.users == 0 {
            buffer.filled = 0;
        }
    }

    /// Logs the sources that the host has changed, among all or those in a span, and forgets them.
    pub fn check_sources(&mut self, within: Option<Span>) {
        let (marks, log) = (&self.state.marks, &mut *self.log);
        self.state.deliveries.sources.retain(|source| {
            let stays = within.is_some_and(|span| source.span.intersection(span).is_none());
            if !stays
                && self
                    .memory
                    .host_rows(source.span)
                    .is_some_and(|it| XxHash3_64::oneshot(&it.bytes()) != source.hash)
            {
                log.event(Event::Concurrency(Concurrency::Overwritten { back: marks.back(source.mark) }));
            }
            stays
        });
    }
}
