//! A pipe of messages in shared memory, from a recorded program to the collector.
//!
//! What the [`Producer`] has sent outlives it, however it dies. The memory is an anonymous file passed
//! over a socket, so it does not count against `/dev/shm`. After that the program closes the socket;
//! `liveness` tells each side when the other is gone.
//!
//! There are three lanes, so that events never queue behind a checkpoint's gigabytes, and the program can print
//! whatever lock it holds.
#![allow(unsafe_code)]

pub mod host;
pub mod launch;
mod liveness;
mod protocol;
pub mod reader;
pub mod trigger;

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, send, sendmsg};

use liveness::{CollectorAlive, ProgramAlive, ProgramWatch};
pub use protocol::{Budget, Note};

/// Names the collector's socket to the shim.
pub const SOCKET_VARIABLE: &str = "REWARP_COLLECTOR";

const CAPACITY: usize = 32 << 20;
/// The counters have a cache line each.
const SENT: usize = 0;
const TAKEN: usize = 64;
const REQUESTS: usize = 128;
const PAUSED: usize = 192;
/// It is 0 until the collector has welcomed the producer.
const WINDOW: usize = 256;
/// A mutex, and no counter.
const COLLECTOR: usize = 512;
const LANES: u64 = 3;
const DATA: usize = 4096;
const LANE_LEN: usize = DATA + CAPACITY;
const WELCOME_PATIENCE: Duration = Duration::from_secs(5);
const GONE: &str = "the collector is gone";
const HEADER_LEN: usize = 4;
pub const MAX_MESSAGE_LEN: usize = CAPACITY / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// An encoded event.
    Event,
    /// Up to a page of the next event's bulk bytes.
    Chunk,
    /// As [`launch`] lays it out.
    Launch,
}

/// Invariant: the producer writes only between `SENT` and `TAKEN + CAPACITY`, the consumer reads only
/// between `TAKEN` and `SENT`, and each advances its own counter after it has finished.
struct Ring {
    memory: Arc<MmapRaw>,
    end: Arc<End>,
    position: u64,
    /// How far this side may go, as it last saw. If either looked each time, a launch would have a cache miss.
    limit: u64,
    /// Until they are taken.
    hash_points: Option<MmapRaw>,
    output: Option<MmapRaw>,
}

/// What the lanes of one side share.
enum End {
    Program { events: Arc<MmapRaw>, _alive: ProgramAlive },
    Collector { socket: UnixStream, program: ProgramWatch, _alive: CollectorAlive },
}

fn counter(memory: &MmapRaw, offset: usize) -> &AtomicU64 {
    // SAFETY: the offsets are aligned, inside the mapping, and only ever accessed as atomics.
    unsafe { AtomicU64::from_ptr(memory.as_mut_ptr().add(offset).cast()) }
}

impl Ring {
    fn new(file: &File, end: impl FnOnce(Arc<MmapRaw>) -> io::Result<End>) -> io::Result<Self> {
        file.set_len(LANES * LANE_LEN as u64)?;
        let lane =
            |index: u64| MmapOptions::new().offset(index * LANE_LEN as u64).len(LANE_LEN).map_raw(file);
        // No launch should pay for the first touch of a page.
        let memory = Arc::new(MmapOptions::new().len(LANE_LEN).populate().map_raw(file)?);
        let end = Arc::new(end(memory.clone())?);
        Ok(Ring { memory, end, position: 0, limit: 0, hash_points: Some(lane(1)?), output: Some(lane(2)?) })
    }

    fn lane(memory: Option<MmapRaw>, end: Arc<End>) -> io::Result<Self> {
        let memory = memory.ok_or(io::ErrorKind::AlreadyExists)?.into();
        Ok(Ring { memory, end, position: 0, limit: 0, hash_points: None, output: None })
    }

    fn counter(&self, offset: usize) -> &AtomicU64 {
        counter(&self.memory, offset)
    }

    /// The next `len` bytes, as the parts before and after the wrap: each an address and a range of `len`.
    fn advance(&mut self, len: usize) -> [(*mut u8, std::ops::Range<usize>); 2] {
        assert!(len <= CAPACITY);
        let start = self.position as usize % CAPACITY;
        let first = len.min(CAPACITY - start);
        self.position += len as u64;
        let data = self.memory.as_mut_ptr().wrapping_add(DATA);
        [(data.wrapping_add(start), 0..first), (data, first..len)]
    }

    fn peer_is_gone(&self) -> bool {
        match &*self.end {
            End::Program { events, .. } => CollectorAlive::has_ended(events),
            End::Collector { program, .. } => program.is_gone(),
        }
    }
}

pub struct Producer(Ring);

impl Producer {
    /// It waits for the welcome: the collector reads a process's rank from its environment, so the process must not
    /// be gone too soon.
    pub fn connect(socket: &Path) -> io::Result<Self> {
        let mut socket = UnixStream::connect(socket)?;
        let (file, (alive, lock)) =
            (File::from(memfd_create(c"rewarp-ring", MFdFlags::MFD_CLOEXEC)?), ProgramAlive::new()?);
        let ring = Ring::new(&file, |events| Ok(End::Program { events, _alive: alive }))?;
        let files = [file.as_raw_fd(), lock.as_raw_fd()];
        let rights = [ControlMessage::ScmRights(&files)];
        sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(&[0])], &rights, MsgFlags::MSG_NOSIGNAL, None)?;
        drop((file, lock));
        socket.set_read_timeout(Some(WELCOME_PATIENCE))?;
        match socket.read_exact(&mut [0]) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(io::Error::other(GONE)),
            _ => Ok(Producer(ring)),
        }
    }

    /// The lane of [`Note`]s and pages. It can be taken once.
    pub fn lane_of_hash_points(&mut self) -> io::Result<Self> {
        Ring::lane(self.0.hash_points.take(), self.0.end.clone()).map(Producer)
    }

    /// The lane of what the program prints, each message a [`host::Printed`]. It can be taken once.
    pub fn lane_of_output(&mut self) -> io::Result<Self> {
        Ring::lane(self.0.output.take(), self.0.end.clone()).map(Producer)
    }

    pub fn counters(&self) -> host::SharedCounters {
        host::SharedCounters(self.0.memory.clone())
    }

    pub fn check_collector(&self) -> io::Result<()> {
        if self.0.peer_is_gone() { Err(io::Error::other(GONE)) } else { Ok(()) }
    }

    /// How many bytes the collector has yet to take.
    pub fn backlog(&self) -> u64 {
        self.0.position.saturating_sub(self.0.counter(TAKEN).load(Ordering::Acquire))
    }

    pub fn has_room_for(&self, len: u64) -> bool {
        self.backlog() + len <= CAPACITY as u64
    }

    pub fn is_half_full(&self) -> bool {
        !self.has_room_for(CAPACITY as u64 / 2)
    }

    /// How often the collector has asked for a checkpoint.
    pub fn requests(&self) -> u64 {
        self.0.counter(REQUESTS).load(Ordering::Relaxed)
    }

    /// Whether the collector wants no checkpoints for now, unless it asks for them.
    pub fn is_paused(&self) -> bool {
        self.0.counter(PAUSED).load(Ordering::Relaxed) != 0
    }

    /// Waits for room if need be. It fails if the collector goes away meanwhile.
    pub fn send(&mut self, kind: Kind, message: &[u8]) -> io::Result<()> {
        self.send_joined(kind, &[], message)
    }

    fn await_room(&mut self, end: u64) -> io::Result<()> {
        loop {
            let window = match self.0.counter(WINDOW).load(Ordering::Relaxed) {
                0 => CAPACITY as u64,
                window => window.clamp(end - self.0.position, CAPACITY as u64),
            };
            self.0.limit = self.0.counter(TAKEN).load(Ordering::Acquire) + window;
            if end <= self.0.limit {
                return Ok(());
            }
            self.check_collector()?;
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// [`Producer::send`] for a message in two parts.
    #[inline]
    pub fn send_joined(&mut self, kind: Kind, first: &[u8], second: &[u8]) -> io::Result<()> {
        let len = first.len() + second.len();
        if len > MAX_MESSAGE_LEN {
            return Err(io::Error::other("an event is too large for the ring"));
        }
        let end = self.0.position + (HEADER_LEN + len) as u64;
        if end > self.0.limit {
            self.await_room(end)?;
        }
        let header = (len as u32) << 2 | kind as u32;
        self.put(&header.to_le_bytes());
        if !first.is_empty() {
            self.put(first);
        }
        self.put(second);
        self.0.counter(SENT).store(end, Ordering::Release);
        Ok(())
    }

    /// There must be room.
    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        let [(to, before), (start, after)] = self.0.advance(bytes.len());
        // SAFETY: inside the mapping, and the producer's by the invariant.
        unsafe {
            if after.is_empty() {
                return to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            }
            to.copy_from_nonoverlapping(bytes.as_ptr(), before.len());
            start.copy_from_nonoverlapping(bytes[after.clone()].as_ptr(), after.len());
        }
    }
}

pub struct Consumer(Ring);

#[derive(Debug, PartialEq, Eq)]
pub enum Received {
    Message(Kind),
    /// Nothing came for a moment.
    Quiet,
    /// The producer is gone, and all that it sent has been received.
    Closed,
}

impl Consumer {
    /// Takes over a connection that a [`Producer`] made.
    pub fn accept(socket: UnixStream) -> io::Result<Self> {
        let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 2]));
        let mut parts = [IoSliceMut::new(&mut byte)];
        let message =
            recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut space), MsgFlags::MSG_CMSG_CLOEXEC)?;
        let files = match message.cmsgs()?.next() {
            Some(ControlMessageOwned::ScmRights(files)) => files,
            _ => Vec::new(),
        };
        // SAFETY: the kernel has just made these descriptors for us.
        let files: Vec<_> = files.into_iter().map(|file| unsafe { File::from_raw_fd(file) }).collect();
        let [file, lock] = &files[..] else {
            return Err(io::Error::other("the program did not send its ring"));
        };
        let program = ProgramWatch::new(lock)?;
        Ring::new(file, |events| Ok(End::Collector { socket, program, _alive: CollectorAlive::new(events)? }))
            .map(Consumer)
    }

    /// See [`Producer::lane_of_hash_points`].
    pub fn lane_of_hash_points(&mut self) -> io::Result<Self> {
        Ring::lane(self.0.hash_points.take(), self.0.end.clone()).map(Consumer)
    }

    /// See [`Producer::lane_of_output`].
    pub fn lane_of_output(&mut self) -> io::Result<Self> {
        Ring::lane(self.0.output.take(), self.0.end.clone()).map(Consumer)
    }

    pub fn counters(&self) -> host::SharedCounters {
        host::SharedCounters(self.0.memory.clone())
    }

    /// How many bytes have been sent.
    pub fn sent(&self) -> u64 {
        self.0.counter(SENT).load(Ordering::Acquire)
    }

    /// How many bytes have been received, as [`host::SharedCounters::mark`] counts them.
    pub fn position(&self) -> u64 {
        self.0.position
    }

    pub fn is_empty(&self) -> bool {
        self.sent() == self.0.position
    }

    /// Asks for a checkpoint, and gives the number of such requests so far.
    pub fn request_checkpoint(&self) -> u64 {
        self.0.counter(REQUESTS).fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Ends the wait of [`Producer::connect`], and lets the producer get only so many bytes ahead.
    pub fn welcome(&self, window: u64) {
        self.0.counter(WINDOW).store(window.max(1), Ordering::Relaxed);
        if let End::Collector { socket, .. } = &*self.0.end {
            let _ = send(socket.as_raw_fd(), &[0], MsgFlags::MSG_NOSIGNAL);
        }
    }

    /// See [`Producer::is_paused`].
    pub fn set_paused(&self, is_paused: bool) {
        self.0.counter(PAUSED).store(is_paused.into(), Ordering::Relaxed);
    }

    /// Puts the next message in `message`. The program can scribble on the ring, so lengths are checked.
    pub fn receive(&mut self, message: &mut Vec<u8>) -> io::Result<Received> {
        if self.0.position == self.0.limit && !self.look_for_more() {
            // The second look is after the closing was seen, so it misses nothing.
            let gone = self.0.peer_is_gone();
            if !gone {
                std::thread::sleep(Duration::from_millis(1));
            }
            if !self.look_for_more() {
                return Ok(if gone { Received::Closed } else { Received::Quiet });
            }
        }
        let (mut header, available) = ([0; HEADER_LEN], self.0.limit.wrapping_sub(self.0.position));
        self.take(&mut header);
        let header = u32::from_le_bytes(header);
        let len = header as usize >> 2;
        if len > MAX_MESSAGE_LEN || (HEADER_LEN + len) as u64 > available {
            return Err(io::Error::other("the program wrote over the recorder's ring"));
        }
        message.resize(len, 0);
        self.take(message);
        self.0.counter(TAKEN).store(self.0.position, Ordering::Release);
        Ok(Received::Message(match header & 3 {
            0 => Kind::Event,
            1 => Kind::Chunk,
            _ => Kind::Launch,
        }))
    }

    fn look_for_more(&mut self) -> bool {
        self.0.limit = self.sent();
        self.0.limit != self.0.position
    }

    fn take(&mut self, bytes: &mut [u8]) {
        for (from, part) in self.0.advance(bytes.len()) {
            // SAFETY: inside the mapping, and the consumer's by the invariant.
            unsafe { from.copy_to_nonoverlapping(bytes[part.clone()].as_mut_ptr(), part.len()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixListener;

    use super::*;

    fn pair() -> (Producer, Consumer) {
        let folder = tempfile::tempdir().unwrap();
        let listener = UnixListener::bind(folder.path().join("socket")).unwrap();
        let producer = std::thread::spawn(move || Producer::connect(&folder.path().join("socket")).unwrap());
        let consumer = Consumer::accept(listener.accept().unwrap().0).unwrap();
        consumer.welcome(CAPACITY as u64);
        (producer.join().unwrap(), consumer)
    }

    #[test]
    fn messages_survive_wrapping_and_the_producer() {
        let (mut producer, mut consumer) = pair();
        let message =
            |n: usize| (if n.is_multiple_of(3) { Kind::Chunk } else { Kind::Event }, vec![n as u8; n * 1001]);
        let sender = std::thread::spawn(move || {
            (0..500).map(message).for_each(|(kind, bytes)| producer.send(kind, &bytes).unwrap());
        });
        let (mut count, mut bytes) = (0, Vec::new());
        loop {
            match consumer.receive(&mut bytes).unwrap() {
                Received::Message(kind) => {
                    assert!((kind, bytes.clone()) == message(count), "message {count}")
                }
                Received::Quiet => continue,
                Received::Closed => break,
            }
            count += 1;
        }
        sender.join().unwrap();
        assert_eq!(count, 500);
    }

    #[test]
    fn a_full_ring_does_not_wait_for_a_dead_collector() {
        let (mut producer, consumer) = pair();
        drop(consumer);
        let error = (0..100).find_map(|_| producer.send(Kind::Chunk, &[0; 1 << 20]).err()).unwrap();
        assert_eq!(error.to_string(), "the collector is gone");
    }
}
