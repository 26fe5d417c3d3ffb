//! Moves one process's events from its ring to its trace.

use std::error::Error;
use std::io;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt};
use rewarp_ring::{Consumer, Kind, Received};
use rewarp_trace::{Data, Ending, Event, Writer, codec};

/// The most that is lost if the collector itself is killed.
const FLUSH_EVERY: Duration = Duration::from_millis(200);

/// A trace that lacks only its ending.
pub struct Collected {
    pub pid: u32,
    path: PathBuf,
    /// `None` if the trace has ended already, or cannot be written to.
    writer: Option<Writer>,
}

pub fn peer_pid(connection: &UnixStream) -> io::Result<u32> {
    Ok(getsockopt(connection, sockopt::PeerCredentials)?.pid().cast_unsigned())
}

/// Returns when the process is gone, or the recording has had to stop. The shim then finds the ring
/// closed, and lets the program go on.
pub fn collect(connection: UnixStream, pid: u32, path: PathBuf, warn: fn(&str)) -> Option<Collected> {
    let stopped = |error: &dyn Error| warn(&format!("recording of process {pid} has stopped: {error}"));
    let mut ring = Consumer::accept(connection).inspect_err(|error| stopped(error)).ok()?;
    let mut writer = Writer::create(&path).inspect_err(|error| stopped(error)).ok()?;
    let mut trace = Collected { pid, path, writer: None };
    match drain(&mut ring, &mut writer) {
        Ok(()) => trace.writer = Some(writer),
        Err(error) => {
            stopped(&*error);
            // If the disk is the trouble, this fails too, and the trace ends at its last whole frame.
            let _ = end(&mut writer, Ending::Abandoned(error.to_string()));
        }
    }
    Some(trace)
}

fn drain(ring: &mut Consumer, writer: &mut Writer) -> Result<(), Box<dyn Error>> {
    let (mut message, mut stored, mut flushed) = (Vec::new(), Vec::new(), Instant::now());
    let mut namer = crate::symbols::Namer::start();
    let mut sources = crate::sources::Keeper::start();
    loop {
        match ring.receive(&mut message)? {
            Received::Message(Kind::Chunk) => {
                stored.push(writer.store_chunk(&message)?);
                sources.note_chunk(&message);
            }
            Received::Message(Kind::Event) => {
                let mut event: Event = codec::decode(&mut &message[..])?;
                if let Some(Data::Chunks { chunks, .. }) = event.data_mut() {
                    *chunks = std::mem::take(&mut stored);
                }
                if let Event::End(Ending::Abandoned(reason)) = event {
                    return Err(reason.into());
                }
                writer.append(&event)?;
                sources.note(&event);
                namer.note(event);
            }
            Received::Quiet => {}
            Received::Closed => return Ok(namer.finish(writer).and_then(|()| sources.finish(writer))?),
        }
        if flushed.elapsed() >= FLUSH_EVERY {
            namer.write_ready(writer)?;
            sources.write_ready(writer)?;
            writer.flush()?;
            flushed = Instant::now();
        }
    }
}

fn end(writer: &mut Writer, ending: Ending) -> Result<(), rewarp_trace::Error> {
    writer.append(&Event::End(ending))?;
    writer.flush()
}

impl Collected {
    pub fn finish(self, ending: Ending, warn: fn(&str)) -> PathBuf {
        if let Some(Err(error)) = self.writer.map(|mut writer| end(&mut writer, ending)) {
            warn(&error.to_string());
        }
        self.path
    }
}
