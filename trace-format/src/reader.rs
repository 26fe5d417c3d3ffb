//! Reads a trace through a memory map, as far as it is intact.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use serde::de::DeserializeOwned;

use crate::frame::{self, FILE_HEADER_LEN, Frame, Key, Kind, MAGIC, VERSION, damaged};
use crate::history::{Capture, Fault};
use crate::writer::capture_key;
use crate::{Catalog, ChunkId, Data, Dim3, Error, Event, Launch, Position, codec};

pub struct Trace {
    path: PathBuf,
    file: Mmap,
    index: Index,
    damage: Option<Damage>,
}

/// Why the end of a file is not part of the trace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Damage {
    pub ignored_bytes: u64,
    pub cause: String,
}

/// Offsets of frames.
#[derive(Default)]
struct Index {
    catalog: Catalog,
    events: Vec<(Position, usize)>,
    chunks: HashMap<ChunkId, usize>,
    captures: HashMap<Key, usize>,
    fault: Option<usize>,
    intact_len: usize,
}

impl Index {
    fn scan(&mut self, file: &[u8]) -> Result<(), Error> {
        while self.intact_len < file.len() {
            let offset = self.intact_len;
            let frame = whole_frame(file, offset)?;
            match frame.kind {
                Kind::EVENTS => self.scan_events(&frame, offset)?,
                Kind::CHUNK => drop(self.chunks.insert(ChunkId(frame.key), offset)),
                Kind::CAPTURE => drop(self.captures.insert(frame.key, offset)),
                Kind::FAULT => self.fault = Some(offset),
                _ => {}
            }
            self.intact_len = frame.end();
        }
        Ok(())
    }

    fn scan_events(&mut self, frame: &Frame<'_>, offset: usize) -> Result<(), Error> {
        let start = self.catalog.end;
        if frame.key != frame::key(start.event, start.launch) {
            return Err(damaged(offset, "events are missing before this frame"));
        }
        let payload = frame.payload()?;
        self.events.push((start, offset));
        let mut rest = &payload[..];
        while !rest.is_empty() {
            let event = codec::decode(&mut rest).map_err(|error| damaged(offset, error))?;
            self.catalog.note(event).map_err(|cause| damaged(offset, cause))?;
        }
        Ok(())
    }
}

fn whole_frame(file: &[u8], offset: usize) -> Result<Frame<'_>, Error> {
    Frame::at(file, offset)?.ok_or_else(|| damaged(offset, "the file ends inside a frame"))
}

#[allow(unsafe_code)]
fn map(path: &Path) -> std::io::Result<Option<Mmap>> {
    // Opening a pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Ok(None);
    }
    // SAFETY: writers only append to a trace, and replace one by unlinking it, so mapped bytes keep
    // their values.
    unsafe { Mmap::map(&File::open(path)?) }.map(Some)
}

impl Trace {
    /// Costs one pass over the events. Bulk bytes are neither read nor checked until they are asked for.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let not_a_trace = || Error::NotATrace(path.to_owned());
        let file = map(path)
            .map_err(|source| Error::Open { path: path.to_owned(), source })?
            .ok_or_else(not_a_trace)?;
        let version = file.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk).ok_or_else(not_a_trace)?;
        match u32::from_le_bytes(*version) {
            0 => return Err(not_a_trace()),
            1..=VERSION => {}
            found => return Err(Error::NewerVersion { path: path.to_owned(), found }),
        }
        let mut index = Index { intact_len: FILE_HEADER_LEN, ..Index::default() };
        let damage = index.scan(&file).err().map(|error| Damage {
            ignored_bytes: (file.len() - index.intact_len) as u64,
            cause: error.to_string(),
        });
        Ok(Trace { path: path.to_owned(), file, index, damage })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn catalog(&self) -> &Catalog {
        &self.index.catalog
    }

    pub fn damage(&self) -> Option<&Damage> {
        self.damage.as_ref()
    }

    pub fn intact_bytes(&self) -> &[u8] {
        &self.file[..self.index.intact_len]
    }

    /// The events from number `first` on.
    pub fn events(&self, first: u64) -> Events<'_> {
        self.events_from(self.index.events.partition_point(|(start, _)| start.event <= first), first)
    }

    /// Launch number `number` and its place, if the trace has that many.
    pub fn launch(&self, number: u64) -> Result<Option<(Position, Launch)>, Error> {
        for item in
            self.events_from(self.index.events.partition_point(|(start, _)| start.launch <= number), 0)
        {
            if let (at, Event::Launch(launch)) = item?
                && at.launch == number
            {
                return Ok(Some((at, launch)));
            }
        }
        Ok(None)
    }

    fn events_from(&self, frames_begun: usize, first: u64) -> Events<'_> {
        let frames = &self.index.events[frames_begun.saturating_sub(1)..];
        let next = frames.first().map_or(self.catalog().end, |(start, _)| *start);
        Events { trace: self, frames, payload: Vec::new(), consumed: 0, offset: 0, next, first }
    }

    pub fn bytes(&self, data: &Data) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        for piece in self.pieces(data) {
            bytes.extend(piece?);
        }
        if bytes.len() as u64 == data.size() { Ok(bytes) } else { Err(Error::MissingChunk) }
    }

    /// The bytes of `data`, a chunk at a time.
    pub fn pieces(&self, data: &Data) -> impl Iterator<Item = Result<Vec<u8>, Error>> {
        let (inline, chunks) = match data {
            Data::Inline(bytes) => (Some(Ok(bytes.clone())), &[][..]),
            Data::Chunks { chunks, .. } => (None, &chunks[..]),
        };
        inline.into_iter().chain(chunks.iter().map(|id| {
            let offset = self.index.chunks.get(id).ok_or(Error::MissingChunk)?;
            whole_frame(&self.file, *offset)?.payload()
        }))
    }

    pub fn saved_capture(&self, launch: u64, block: Dim3) -> Result<Option<Capture>, Error> {
        self.index.captures.get(&capture_key(launch, block)).map(|&offset| self.value_at(offset)).transpose()
    }

    pub fn saved_captures(&self) -> usize {
        self.index.captures.len()
    }

    pub fn saved_fault(&self) -> Result<Option<Fault>, Error> {
        self.index.fault.map(|offset| self.value_at(offset)).transpose()
    }

    fn value_at<T: DeserializeOwned>(&self, offset: usize) -> Result<T, Error> {
        let payload = whole_frame(&self.file, offset)?.payload()?;
        codec::decode(&mut &payload[..]).map_err(|error| damaged(offset, error))
    }
}

/// Events with their positions. It holds one frame at a time.
pub struct Events<'a> {
    trace: &'a Trace,
    frames: &'a [(Position, usize)],
    payload: Vec<u8>,
    consumed: usize,
    offset: usize,
    next: Position,
    first: u64,
}

impl Events<'_> {
    fn advance(&mut self) -> Result<Option<(Position, Event)>, Error> {
        while self.next.event < self.trace.catalog().end.event {
            if self.consumed == self.payload.len() {
                let Some(&(_, offset)) = self.frames.split_off_first() else { break };
                self.payload = whole_frame(&self.trace.file, offset)?.payload()?;
                (self.consumed, self.offset) = (0, offset);
                continue;
            }
            let mut rest = &self.payload[self.consumed..];
            let event = codec::decode(&mut rest).map_err(|error| damaged(self.offset, error))?;
            self.consumed = self.payload.len() - rest.len();
            let at = self.next;
            self.next.pass(&event);
            if at.event >= self.first {
                return Ok(Some((at, event)));
            }
        }
        Ok(None)
    }
}

impl Iterator for Events<'_> {
    type Item = Result<(Position, Event), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().transpose()
    }
}
