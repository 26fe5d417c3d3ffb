//! Appends to a trace. Chunks reach the file before the frames that name them, so the file is a whole
//! trace at every length.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::batch::{Content, Output};
use super::events::Form;
use super::frame::{self, Frame, Key, Kind, MAGIC, VERSION, capture_key};
use super::hash_point::StoredHashPoint;
use super::index::Index;
use super::stretches::{Hole, hole_at, tidied};
use super::summary::Summary;
use super::withheld::SuppliedInput;
use crate::history::{Capture, Fault};
use crate::{
    ChunkId, Concurrency, Data, Draft, Error, Event, HashPointInfo, Position, Span, Trace, codec, page,
};

/// Events are compressed together up to this size; finding one costs decoding its frame.
const EVENTS_PER_FRAME_BYTES: usize = 256 << 10;
/// A summary follows this many bytes of events, and no fewer than this multiple of the last one's size.
const EVENT_BYTES_PER_SUMMARY: usize = 2 << 20;
const SUMMARY_RATIO: usize = 8;
/// Past this many chunks the writer forgets what it has stored, which bounds its memory.
const REMEMBERED_CHUNKS: usize = 1 << 21;
/// A hash point's lists stay in its frame up to this size. Longer ones are chunks, which later hash points may share.
const INLINE_LIST_BYTES: usize = 8 << 10;
const BYTES_PER_COPY: usize = 1 << 20;
const EVENTS_PER_STEP: u64 = 1 << 14;
/// What a copy delivered is logged at most this many events after it, or else replay does not use it.
const DELIVERY_EVENTS: u64 = 1 << 20;

pub struct Writer {
    path: PathBuf,
    /// Until the file has a name.
    draft: Option<Draft>,
    output: Output,
    stored: HashSet<ChunkId>,
    events: Vec<u8>,
    /// Where its own events begin.
    start: Position,
    frame_start: Position,
    next: Position,
    /// `None` if it would lack some event.
    summary: Option<Summary>,
    bytes_to_summary: usize,
    holes: Vec<Hole>,
    /// From the first withheld input among `events` to just after the last.
    withheld: Option<Range<Position>>,
    /// The events whose inputs have been copied from another trace's tails.
    copied_inputs: HashSet<u64>,
}

impl Writer {
    /// Replaces `path` with an empty trace that only its owner can read.
    pub fn create(path: &Path) -> Result<Self, Error> {
        let mut writer = Self::draft(path)?;
        writer.rename(path).map(|()| writer)
    }

    /// An empty trace in a [`Draft`] beside `path`. It is lost unless [`Writer::rename`] or [`Writer::take_draft`] follows.
    pub fn draft(path: &Path) -> Result<Self, Error> {
        let header = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let writer = Self::beginning_with(path, [Ok(header)].into_iter(), Position::default())?;
        Ok(Writer { summary: Some(Summary::default()), ..writer })
    }

    /// A [draft](Writer::draft) with the intact part of `trace`, to be added to.
    pub fn copy_of(trace: &Trace, path: &Path) -> Result<Self, Error> {
        let len = trace.intact_len() as usize;
        let part = |offset: usize| trace.file().read(offset, BYTES_PER_COPY.min(len - offset));
        Self::beginning_with(path, (0..len).step_by(BYTES_PER_COPY).map(part), trace.catalog().end)
    }

    /// Goes on at the end of a whole trace whose program has ended.
    pub fn adding_to(trace: &Trace) -> Result<Self, Error> {
        let failed = |source| Error::Write { path: trace.path().to_owned(), source };
        let is_whole = |trace: &Trace| match trace.damage().is_none() && trace.catalog().ending.is_some() {
            true => Ok(()),
            false => Err(failed(io::Error::other("it is damaged, or its recording has not ended"))),
        };
        // A running recording holds the lock until it ends.
        is_whole(&trace.reopen()?)?;
        if trace.held_path().metadata().map_err(failed)?.permissions().readonly() {
            return Err(failed(io::Error::other("it is read-only")));
        }
        let file = OpenOptions::new().append(true).open(trace.held_path()).map_err(failed)?;
        file.lock().map_err(failed)?;
        let now = trace.reopen()?;
        is_whole(&now)?;
        Self::at_end_of(file, trace.path(), now.intact_len(), now.catalog().end).map_err(failed)
    }

    /// A [draft](Writer::draft) that begins at `start` of another trace, with all that was in force there. Events
    /// and launches keep their numbers. Unless `start` is the very first place, it needs a checkpoint or a hole there.
    pub fn continuing(trace: &Trace, start: Position, path: &Path) -> Result<Self, Error> {
        let mut writer = Writer::draft(path)?;
        trace.invocation()?.iter().try_for_each(|invocation| writer.add_invocation(invocation))?;
        if start != Position::default() {
            let summary = trace.summary_at(start)?;
            summary.catalog.data().try_for_each(|data| writer.copy_chunks(trace, data.chunks()))?;
            (writer.start, writer.frame_start, writer.next) = (start, start, start);
            writer.summary = Some(summary);
            writer.write_summary()?;
        }
        writer.add_holes(&trace.index().lasting_holes)?;
        Ok(writer)
    }

    /// Events that are copied into these afterwards lose their inputs and outputs.
    pub fn add_holes(&mut self, holes: &[Hole]) -> Result<(), Error> {
        let start = self.next;
        for hole in holes.iter().filter(|hole| hole.end > start) {
            self.write_value(Kind::HOLE, frame::position_key(hole.end), &hole.start)?;
        }
        self.holes =
            tidied([&self.holes, holes].concat(), self.next..Position { event: u64::MAX, launch: u64::MAX });
        Ok(())
    }

    /// Makes a trace that has no events yet begin at `start`, with what `setup` puts in force. `launches` has each
    /// kernel's launches before that place. It needs a checkpoint there.
    pub fn begin_at(&mut self, start: Position, setup: &[Event], launches: &[u64]) -> Result<(), Error> {
        let mut summary = Summary::default();
        setup.iter().try_for_each(|event| summary.note(event)).map_err(|cause| frame::damaged(0, cause))?;
        summary.catalog.kernels.iter_mut().zip(launches).for_each(|(kernel, &count)| kernel.launches = count);
        (summary.catalog.end, self.frame_start, self.next) = (start, start, start);
        self.summary = Some(summary);
        self.write_summary()
    }

    fn beginning_with(
        path: &Path,
        parts: impl Iterator<Item = Result<Vec<u8>, Error>>,
        next: Position,
    ) -> Result<Self, Error> {
        let failed = |source| Error::Write { path: path.to_owned(), source };
        let (draft, mut len) = (Draft::beside(path).map_err(failed)?, 0);
        for part in parts {
            let part = part?;
            draft.file().write_all(&part).map_err(failed)?;
            len += part.len() as u64;
        }
        let writer = draft.file().try_clone().and_then(|file| Self::at_end_of(file, path, len, next));
        Ok(Writer { draft: Some(draft), ..writer.map_err(failed)? })
    }

    fn at_end_of(file: File, path: &Path, len: u64, next: Position) -> io::Result<Self> {
        Ok(Writer {
            path: path.to_owned(),
            draft: None,
            output: Output::new(file, len)?,
            stored: HashSet::new(),
            events: Vec::new(),
            start: next,
            frame_start: next,
            next,
            summary: None,
            bytes_to_summary: EVENT_BYTES_PER_SUMMARY,
            holes: Vec::new(),
            withheld: None,
            copied_inputs: HashSet::new(),
        })
    }

    /// Stores bytes that are not stored yet, and names them for an event.
    pub fn store(&mut self, bytes: &[u8]) -> Result<Data, Error> {
        let chunks = bytes.chunks(page::SIZE as usize).map(|chunk| self.store_chunk(chunk));
        Ok(Data::Chunks { len: bytes.len() as u64, chunks: chunks.collect::<Result<_, _>>()? })
    }

    /// [`Writer::store`] for at most one page.
    pub fn store_chunk(&mut self, bytes: &[u8]) -> Result<ChunkId, Error> {
        let id = ChunkId::of(bytes);
        if self.is_new(id) {
            self.write(Content::Payload(Kind::CHUNK), id.0, bytes)?;
        }
        Ok(id)
    }

    fn is_new(&mut self, id: ChunkId) -> bool {
        if self.stored.len() == REMEMBERED_CHUNKS {
            self.stored.clear();
        }
        self.stored.insert(id)
    }

    pub fn append(&mut self, event: &Event) -> Result<(), Error> {
        codec::encode(event, &mut self.events);
        let at = self.next;
        self.next.pass(event);
        if matches!(event, Event::Write { data: Data::Withheld { .. }, .. })
            && hole_at(&self.holes, at.event).is_none()
        {
            self.withheld.get_or_insert(at..at).end = self.next;
        }
        self.summary.take_if(|summary| summary.note(event).is_err());
        if self.events.len() >= EVENTS_PER_FRAME_BYTES {
            self.end_frame()?;
        }
        Ok(())
    }

    /// Gives the withheld input at `at` its bytes, whose chunks have been stored.
    pub fn supply_input(&mut self, at: Position, input: &SuppliedInput) -> Result<(), Error> {
        self.write_value(Kind::INPUT, frame::position_key(at), input)
    }

    /// Gives the [`Event::Moment`] at `at` its hashes. With the stored chunk of each page whose hash is not that of
    /// zeros, it is a checkpoint. A later call for the same moment replaces this one.
    pub fn add_hash_point(
        &mut self,
        at: Position,
        spans: &[Span],
        hashes: &[u8],
        pages: Option<&[ChunkId]>,
    ) -> Result<(), Error> {
        let names: Vec<_> = pages.unwrap_or_default().iter().map(|id| id.0).collect();
        let mut list = |bytes: &[u8]| match bytes.len() {
            ..=INLINE_LIST_BYTES => Ok(Data::Inline(bytes.to_vec())),
            _ => self.store(bytes),
        };
        let hash_point = StoredHashPoint {
            spans: spans.to_vec(),
            hashes: list(hashes)?,
            pages: list(names.as_flattened())?,
        };
        self.write_hash_point(HashPointInfo { at, checkpoint: pages.is_some() }, &hash_point)
    }

    fn write_hash_point(
        &mut self,
        HashPointInfo { at, checkpoint }: HashPointInfo,
        hash_point: &StoredHashPoint,
    ) -> Result<(), Error> {
        self.write_value(
            if checkpoint { Kind::CHECKPOINT } else { Kind::HASH_POINT },
            frame::position_key(at),
            hash_point,
        )
    }

    /// Appends the events of `trace` from this writer's position up to number `end`, with their bytes.
    pub fn copy_events(&mut self, trace: &Trace, end: u64) -> Result<(), Error> {
        for hole in self.holes.clone() {
            let is_first = hole.start.event <= trace.start().event;
            let plain_from = hole.start.event.saturating_add(if is_first { 0 } else { DELIVERY_EVENTS });
            self.copy_frames(trace, plain_from..hole.end.event.min(end))?;
        }
        self.copy_each_event(trace, end)?;
        self.copy_inputs(trace)
    }

    /// A tail may have supplied events that were copied earlier.
    fn copy_inputs(&mut self, trace: &Trace) -> Result<(), Error> {
        for (&event, _) in trace.index().withheld.supplied.range(..self.next.event) {
            if event >= self.start.event
                && hole_at(&self.holes, event).is_none()
                && self.copied_inputs.insert(event)
                && let Some((at, input)) = trace.supplied_input(event)?
            {
                self.copy_chunks(trace, input.data.chunks())?;
                self.supply_input(at, &input)?;
            }
        }
        Ok(())
    }

    fn copy_each_event(&mut self, trace: &Trace, end: u64) -> Result<(), Error> {
        for item in
            trace.events_in(Form::Moment, self.next.event).take(end.saturating_sub(self.next.event) as usize)
        {
            let (at, mut event) = item?;
            let is_needed = match (hole_at(&self.holes, at.event), &mut event) {
                (None, _) | (_, Event::Module(_) | Event::Source { .. }) => true,
                // The copy may lie before the hole.
                (Some(_), Event::Concurrency(Concurrency::Delivered { data, .. })) => {
                    data.chunks().iter().all(|&id| trace.chunk_size(id).is_ok())
                }
                _ => false,
            };
            self.copy_chunks(
                trace,
                event.data_mut().filter(|_| is_needed).map_or(&[], |data| data.chunks()),
            )?;
            self.append(&event)?;
        }
        Ok(())
    }

    /// Copies up to the last summary among `events`, which need no bytes of their own. From the first summary on, frames
    /// are copied as they are: a hole may have hundreds of millions of events, and is copied again and again.
    fn copy_frames(&mut self, trace: &Trace, events: Range<u64>) -> Result<(), Error> {
        let Index { summaries, events: frames, .. } = trace.index();
        let wanted = events.start.max(self.next.event)..events.end;
        let within: Vec<_> = summaries.iter().filter(|(at, _)| wanted.contains(&at.event)).collect();
        let [&(first, first_offset), .., &(last, last_offset)] = within[..] else { return Ok(()) };
        self.copy_each_event(trace, first.event)?;
        self.end_frame()?;
        let summary = trace.summary_at(last)?;
        summary.catalog.data().try_for_each(|data| self.copy_chunks(trace, data.chunks()))?;
        let mut offsets: Vec<_> = frames.iter().chain(summaries).map(|&(_, offset)| offset).collect();
        offsets.retain(|&offset| first_offset < offset && offset <= last_offset);
        offsets.sort_unstable();
        for offset in offsets {
            let frame = Frame::whole_at(trace.file(), offset)?;
            self.write(
                Content::WholeFrame(frame.kind),
                frame.key,
                &trace.file().read(offset, frame.end() - offset)?,
            )?;
        }
        (self.frame_start, self.next, self.summary) = (last, last, Some(summary));
        Ok(())
    }

    /// Copies a hash point of `trace`, with its pages if `hash_point` says so. One that is an event needs no copying.
    pub fn copy_hash_point(&mut self, trace: &Trace, hash_point: HashPointInfo) -> Result<(), Error> {
        let Some(stored) = trace.stored_hash_point(hash_point)? else { return Ok(()) };
        self.copy_chunks(trace, &stored.chunks(trace)?)?;
        self.write_hash_point(hash_point, &stored)
    }

    /// Copies the events of `trace` from this writer's position up to number `end`, and their hash points, results and triggers. With `host_memory`,
    /// it copies the checkpoints of the host among them too. `progress` is told the size so far, often.
    pub fn copy_run(
        &mut self,
        trace: &Trace,
        end: u64,
        host_memory: bool,
        mut progress: impl FnMut(u64),
    ) -> Result<(), Error> {
        let mut hash_points = trace.catalog().hash_points.iter().peekable();
        for first in (self.next.event..end).step_by(EVENTS_PER_STEP as usize) {
            let step_end = end.min(first + EVENTS_PER_STEP);
            while let Some(&hash_point) = hash_points.next_if(|hash_point| hash_point.at.event < step_end) {
                self.copy_hash_point(trace, hash_point)?;
                progress(self.size());
            }
            self.copy_events(trace, step_end)?;
            progress(self.size());
        }
        let launches = self.next.launch;
        for &batch in trace.results_batches().iter().filter(|batch| batch.first_launch < launches) {
            self.copy_results(trace, batch)?;
            progress(self.size());
        }
        trace
            .triggers()?
            .iter()
            .filter(|it| it.at.event <= end)
            .try_for_each(|it| self.copy_trigger(trace, it))?;
        let hosts = trace.host_checkpoints().into_iter().enumerate();
        for (index, _) in hosts.filter(|(_, at)| host_memory && at.event <= end) {
            self.copy_host_checkpoint(trace, index)?;
            progress(self.size());
        }
        Ok(())
    }

    /// Copies the histories and the fault that `trace` has saved.
    pub fn copy_saved(&mut self, trace: &Trace) -> Result<(), Error> {
        trace.saved_frames().into_iter().try_for_each(|offset| {
            let frame = Frame::whole_at(trace.file(), offset)?;
            self.write(Content::Payload(frame.kind), frame.key, &frame.payload()?)
        })
    }

    pub fn copy_chunks(&mut self, trace: &Trace, chunks: &[ChunkId]) -> Result<(), Error> {
        for &id in chunks {
            if self.is_new(id) {
                self.write(Content::WholeFrame(Kind::CHUNK), id.0, &trace.chunk_frame(id)?)?;
            }
        }
        Ok(())
    }

    pub fn save_capture(&mut self, capture: &Capture) -> Result<(), Error> {
        self.write_value(Kind::CAPTURE, capture_key(capture.launch, capture.block), capture)
    }

    pub fn save_fault(&mut self, fault: &Fault) -> Result<(), Error> {
        self.write_value(Kind::FAULT, Key::default(), fault)
    }

    /// Hands everything appended so far to the operating system. Dropping a writer does not.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.end_frame()?;
        self.output.flush().map_err(|source| self.failed(source))
    }

    /// Flushes a draft, and puts it in the place of `path`, where it goes on growing.
    pub fn rename(&mut self, path: &Path) -> Result<(), Error> {
        self.path = path.to_owned();
        self.take_draft()?.replace(path).map_err(|source| self.failed(source))
    }

    /// Flushes a draft, and leaves its naming to the caller. It can go on growing.
    pub fn take_draft(&mut self) -> Result<Draft, Error> {
        self.flush()?;
        self.draft.take().ok_or_else(|| self.failed(io::Error::other("it has its name already")))
    }

    /// How many events and launches the trace has.
    pub fn position(&self) -> Position {
        self.next
    }

    /// The file's length so far.
    pub fn size(&self) -> u64 {
        self.output.len()
    }

    fn end_frame(&mut self) -> Result<(), Error> {
        if self.events.is_empty() {
            return Ok(());
        }
        if let Some(run) = self.withheld.take() {
            self.write_value(Kind::WITHHELD, frame::position_key(run.end), &run.start)?;
        }
        let (mut events, start) = (std::mem::take(&mut self.events), self.frame_start);
        self.frame_start = self.next;
        self.write(Content::Payload(Kind::EVENTS), frame::position_key(start), &events)?;
        self.bytes_to_summary = self.bytes_to_summary.saturating_sub(events.len());
        events.clear();
        self.events = events;
        if self.bytes_to_summary == 0 { self.write_summary() } else { Ok(()) }
    }

    fn write_summary(&mut self) -> Result<(), Error> {
        let Some(bytes) = self.summary.as_ref().map(Summary::encode) else { return Ok(()) };
        self.bytes_to_summary = EVENT_BYTES_PER_SUMMARY.max(SUMMARY_RATIO * bytes.len());
        self.write(Content::Payload(Kind::SUMMARY), frame::position_key(self.next), &bytes)
    }

    pub(crate) fn write_value(&mut self, kind: Kind, key: Key, value: &impl Serialize) -> Result<(), Error> {
        let mut payload = Vec::new();
        codec::encode(value, &mut payload);
        self.write(Content::Payload(kind), key, &payload)
    }

    fn write(&mut self, content: Content, key: Key, bytes: &[u8]) -> Result<(), Error> {
        if matches!(content, Content::Payload(kind) if bytes.len() > kind.limit()) {
            return Err(Error::TooLarge(bytes.len()));
        }
        self.output.push(content, key, bytes).map_err(|source| self.failed(source))
    }

    fn failed(&self, source: io::Error) -> Error {
        Error::Write { path: self.path.clone(), source }
    }
}
