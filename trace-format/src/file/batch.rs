//! Frames on their way to the file. Each batch is compressed on a thread of its own, and they are written in order.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;

use super::frame::{self, Encoder, Key, Kind};

const BATCH_BYTES: usize = 4 << 20;
const MAX_THREADS: usize = 8;
/// Fewer chunks than this are found as quickly by their own headers.
const CHUNKS_FOR_DIRECTORY: usize = 8;

#[derive(Clone, Copy)]
pub enum Content {
    Payload(Kind),
    /// From another trace.
    WholeFrame(Kind),
}

struct Batch {
    items: Vec<(Content, Key, Range<usize>)>,
    bytes: Vec<u8>,
    encoder: Encoder,
    frames: Vec<u8>,
}

impl Batch {
    fn new() -> io::Result<Self> {
        Ok(Batch { items: Vec::new(), bytes: Vec::new(), encoder: Encoder::new()?, frames: Vec::new() })
    }

    /// Fills `frames`, chunks first, and gives the directory that goes before them.
    fn encode(&mut self) -> Vec<u8> {
        let is_chunk =
            |content| matches!(content, Content::Payload(Kind::CHUNK) | Content::WholeFrame(Kind::CHUNK));
        self.items.sort_by_key(|&(content, ..)| !is_chunk(content));
        self.frames.clear();
        let (mut entries, mut chunks, mut chunk_bytes) = (Vec::new(), 0, 0);
        for (content, key, place) in self.items.drain(..) {
            match content {
                Content::Payload(kind) => {
                    self.encoder.encode(kind, key, &self.bytes[place], &mut self.frames)
                }
                Content::WholeFrame(_) => self.frames.extend_from_slice(&self.bytes[place]),
            }
            if is_chunk(content) {
                entries.extend(key);
                entries.extend(((self.frames.len() - chunk_bytes) as u32).to_le_bytes());
                (chunks, chunk_bytes) = (chunks + 1, self.frames.len());
            }
        }
        self.bytes.clear();
        let mut directory = Vec::new();
        if chunks >= CHUNKS_FOR_DIRECTORY {
            self.encoder.encode(Kind::DIRECTORY, frame::key(chunk_bytes as u64, 0), &entries, &mut directory);
        }
        directory
    }
}

/// A batch that has come back to be used again, with whether it was written.
type Spare = (Batch, bool);

pub struct Output {
    file: Arc<(File, AtomicU64)>,
    filling: Batch,
    /// The latest batch's thread. Each waits for the one before, and passes on its error.
    writing: Option<JoinHandle<io::Result<()>>>,
    spare: (Sender<Spare>, Receiver<Spare>),
    unmade: usize,
    /// A frame may be torn, so nothing after it could be read.
    has_failed: bool,
}

impl Output {
    pub fn new(file: File, len: u64) -> io::Result<Self> {
        Ok(Output {
            file: Arc::new((file, len.into())),
            filling: Batch::new()?,
            writing: None,
            spare: channel(),
            unmade: std::thread::available_parallelism()?.get().min(MAX_THREADS),
            has_failed: false,
        })
    }

    /// How much of the file has been written.
    pub fn len(&self) -> u64 {
        self.file.1.load(Ordering::Relaxed)
    }

    pub fn push(&mut self, content: Content, key: Key, bytes: &[u8]) -> io::Result<()> {
        let start = self.filling.bytes.len();
        self.filling.bytes.extend_from_slice(bytes);
        self.filling.items.push((content, key, start..start + bytes.len()));
        if self.filling.bytes.len() >= BATCH_BYTES { self.hand_over() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if !self.filling.items.is_empty() {
            self.hand_over()?;
        }
        self.wait()
    }

    fn wait(&mut self) -> io::Result<()> {
        outcome(self.writing.take()).inspect_err(|_| self.has_failed = true)
    }

    fn hand_over(&mut self) -> io::Result<()> {
        if self.has_failed {
            return Err(io::Error::other("an earlier write failed"));
        }
        let (next, was_written) = match self.spare.1.try_recv() {
            Ok(spare) => spare,
            Err(_) if self.unmade == 0 => self.spare.1.recv().map_err(io::Error::other)?,
            Err(_) => {
                self.unmade -= 1;
                (Batch::new()?, true)
            }
        };
        if !was_written {
            return self.wait();
        }
        let mut batch = std::mem::replace(&mut self.filling, next);
        let (file, earlier, back) = (self.file.clone(), self.writing.take(), self.spare.0.clone());
        let write = move || {
            let directory = batch.encode();
            let written = outcome(earlier)
                .and_then(|()| (&file.0).write_all(&directory))
                .and_then(|()| (&file.0).write_all(&batch.frames));
            file.1.fetch_add((directory.len() + batch.frames.len()) as u64, Ordering::Relaxed);
            let _ = back.send((batch, written.is_ok()));
            written
        };
        self.writing =
            Some(std::thread::Builder::new().spawn(write).inspect_err(|_| self.has_failed = true)?);
        Ok(())
    }
}

fn outcome(thread: Option<JoinHandle<io::Result<()>>>) -> io::Result<()> {
    thread.map_or(Ok(()), |thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
}
