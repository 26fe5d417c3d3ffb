//! The host's side of a run: what the program printed, how it crashed, and checkpoints of its process.
//!
//! Host memory is only ever in a [`Checkpoint`], which has a frame of its own. So a copy of a trace's events and hash points
//! has none.

use serde::{Deserialize, Serialize};

use crate::file::frame::{self, Kind};
use crate::{ChunkId, Error, Event, Frame, Position, Source, Span, Trace, Writer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Host {
    /// The program printed this. It need not be whole lines, or text.
    Output {
        channel: Channel,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// It printed this many bytes that were not kept.
    Omitted { channel: Channel, bytes: u64 },
    /// Why a checkpoint of the host was not taken. The latest one stands.
    Missed(String),
    /// It comes some time after the signal. The latest one stands.
    Crash(Box<Crash>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Channel {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signal {
    pub number: i32,
    /// `si_code`. If it is positive the kernel sent the signal, about `address`.
    pub code: i32,
    pub address: u64,
    /// It went on to a handler of the program's, so the program may have lived.
    pub is_handled: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crash {
    pub at: Position,
    pub signal: Signal,
    pub thread: u32,
    /// Innermost first, each with its inlined functions and then the one that holds them.
    pub stack: Vec<(Frame, Vec<Source>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Occasion {
    /// The first thread was about to make the next launch.
    Launch,
    /// A snapshot was asked for while no launches came.
    Request,
    /// The first thread was about to be told of a kernel's fault.
    Fault,
    Signal(Signal),
}

/// A process at one moment. It names all of its memory, so any other can be dropped without touching it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub occasion: Occasion,
    pub threads: Vec<Thread>,
    /// As `/proc/PID/auxv` has it.
    #[serde(with = "serde_bytes")]
    pub auxiliary_vector: Vec<u8>,
    /// In order of address.
    pub mappings: Vec<Mapping>,
    /// In order of address, each inside one mapping and at most a page long. The rest of a mapping is as in its file,
    /// or zeros if it has none, unless it is `unknown`.
    pub pieces: Vec<(Span, ChunkId)>,
    pub unknown: Vec<Span>,
    /// What it lacks, and why.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Thread {
    pub id: u32,
    /// x86-64's `user_regs_struct`.
    pub registers: [u64; 27],
    /// The 512 bytes of `fxsave`, or none if they are not known.
    #[serde(with = "serde_bytes")]
    pub float_registers: Vec<u8>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    pub span: Span,
    /// As in an ELF segment: 4 to read, 2 to write, 1 to execute.
    pub permissions: u8,
    /// The path, and the offset in it.
    pub file: Option<(Vec<u8>, u64)>,
}

impl Checkpoint {
    pub fn chunks(&self) -> Vec<ChunkId> {
        self.pieces.iter().map(|&(_, id)| id).collect()
    }
}

impl ChunkId {
    /// The name that these bytes are stored under.
    pub fn of(bytes: &[u8]) -> Self {
        let hash = blake3::hash(bytes);
        ChunkId(std::array::from_fn(|i| hash.as_bytes()[i]))
    }
}

impl Trace {
    /// The place of each checkpoint of the host, in the file's order. One may be before [`Trace::start`].
    pub fn host_checkpoints(&self) -> Vec<Position> {
        self.host_frames().iter().map(|&(at, _)| at).collect()
    }

    /// `index` is into [`Trace::host_checkpoints`].
    pub fn host_checkpoint(&self, index: usize) -> Result<Checkpoint, Error> {
        frame::Frame::whole_at(self.file(), self.host_frames()[index].1)?.value()
    }

    /// The bytes that its frame takes in the file, without its chunks.
    pub fn host_checkpoint_size(&self, index: usize) -> Result<u64, Error> {
        let offset = self.host_frames()[index].1;
        Ok((frame::Frame::whole_at(self.file(), offset)?.end() - offset) as u64)
    }

    /// The latest [`Host::Missed`] and [`Host::Crash`].
    pub fn host_news(&self) -> Result<(Option<String>, Option<Crash>), Error> {
        let mut news = (None, None);
        for event in self.live_events(self.catalog().end)? {
            match event {
                Event::Host(Host::Missed(why)) => news.0 = Some(why),
                Event::Host(Host::Crash(crash)) => news.1 = Some(*crash),
                _ => {}
            }
        }
        Ok(news)
    }
}

impl Writer {
    /// Its chunks must have been stored.
    pub fn add_host_checkpoint(&mut self, at: Position, checkpoint: &Checkpoint) -> Result<(), Error> {
        self.write_value(Kind::HOST, frame::position_key(at), checkpoint)
    }

    /// `index` is into [`Trace::host_checkpoints`].
    pub fn copy_host_checkpoint(&mut self, trace: &Trace, index: usize) -> Result<(), Error> {
        let checkpoint = trace.host_checkpoint(index)?;
        self.copy_chunks(trace, &checkpoint.chunks())?;
        self.add_host_checkpoint(trace.host_frames()[index].0, &checkpoint)
    }
}
