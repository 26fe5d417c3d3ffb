//! Appends to a trace. Chunks reach the file before the events that name them, so the file is a whole
//! trace at every length.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::frame::{self, Key, Kind, MAGIC, VERSION};
use crate::history::{Capture, Fault};
use crate::{ChunkId, Data, Error, Event, Position, Trace, codec, page};

/// Events are compressed together up to this size; finding one costs decoding its frame.
const EVENTS_PER_FRAME_BYTES: usize = 256 << 10;
/// Past this many chunks the writer forgets what it has stored, which bounds its memory.
const REMEMBERED_CHUNKS: usize = 1 << 21;
const COMPRESSION_LEVEL: i32 = 1;

pub struct Writer {
    path: PathBuf,
    file: BufWriter<File>,
    compressor: zstd::bulk::Compressor<'static>,
    stored: HashSet<ChunkId>,
    events: Vec<u8>,
    frame_start: Position,
    next: Position,
}

impl Writer {
    /// Replaces `path` with an empty trace that only its owner can read.
    pub fn create(path: &Path) -> Result<Self, Error> {
        Self::beginning_with(path, &[&MAGIC[..], &VERSION.to_le_bytes()].concat(), Position::default())
    }

    /// Replaces `path` with the intact part of `trace`, to be added to.
    pub fn copy_of(trace: &Trace, path: &Path) -> Result<Self, Error> {
        Self::beginning_with(path, trace.intact_bytes(), trace.catalog().end)
    }

    fn beginning_with(path: &Path, bytes: &[u8], next: Position) -> Result<Self, Error> {
        let open = || -> io::Result<Self> {
            // A reader may have the old file mapped; truncating it would pull its pages away.
            if path.is_file() {
                std::fs::remove_file(path)?;
            }
            let mut file =
                OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)?;
            file.write_all(bytes)?;
            Ok(Writer {
                path: path.to_owned(),
                file: BufWriter::with_capacity(1 << 20, file),
                compressor: zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?,
                stored: HashSet::new(),
                events: Vec::new(),
                frame_start: next,
                next,
            })
        };
        open().map_err(|source| Error::Write { path: path.to_owned(), source })
    }

    /// Stores bytes that are not stored yet, and names them for an event.
    pub fn store(&mut self, bytes: &[u8]) -> Result<Data, Error> {
        let chunks = bytes.chunks(page::SIZE as usize).map(|chunk| self.store_chunk(chunk));
        Ok(Data::Chunks { len: bytes.len() as u64, chunks: chunks.collect::<Result<_, _>>()? })
    }

    /// [`Writer::store`] for at most one page.
    pub fn store_chunk(&mut self, bytes: &[u8]) -> Result<ChunkId, Error> {
        let hash = blake3::hash(bytes);
        let id = ChunkId(std::array::from_fn(|i| hash.as_bytes()[i]));
        if self.stored.len() == REMEMBERED_CHUNKS {
            self.stored.clear();
        }
        if self.stored.insert(id) {
            self.write_frame(Kind::CHUNK, id.0, bytes)?;
        }
        Ok(id)
    }

    pub fn append(&mut self, event: &Event) -> Result<(), Error> {
        codec::encode(event, &mut self.events);
        self.next.pass(event);
        if self.events.len() >= EVENTS_PER_FRAME_BYTES {
            self.end_frame()?;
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
        self.file.flush().map_err(|source| Error::Write { path: self.path.clone(), source })
    }

    /// How many events and launches the trace has.
    pub fn position(&self) -> Position {
        self.next
    }

    fn end_frame(&mut self) -> Result<(), Error> {
        if self.events.is_empty() {
            return Ok(());
        }
        let (events, start) = (std::mem::take(&mut self.events), self.frame_start);
        self.frame_start = self.next;
        self.write_frame(Kind::EVENTS, frame::key(start.event, start.launch), &events)
    }

    fn write_value(&mut self, kind: Kind, key: Key, value: &impl Serialize) -> Result<(), Error> {
        let mut payload = Vec::new();
        codec::encode(value, &mut payload);
        self.write_frame(kind, key, &payload)
    }

    fn write_frame(&mut self, kind: Kind, key: Key, payload: &[u8]) -> Result<(), Error> {
        let frame = frame::encode(kind, key, payload, &mut self.compressor)?;
        self.file.write_all(&frame).map_err(|source| Error::Write { path: self.path.clone(), source })
    }
}

pub(crate) fn capture_key(launch: u64, block: crate::Dim3) -> Key {
    frame::key(launch, u64::from(block.x) | u64::from(block.y) << 32 | u64::from(block.z) << 48)
}
