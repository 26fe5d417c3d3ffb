//! Sends events to the collector. It connects with the first one, so a process that never uses the GPU
//! leaves no trace.

use std::io::{self, Write};
use std::path::Path;
use std::time::SystemTime;

use rewarp_ring::{Kind, Producer, SOCKET_VARIABLE};
use rewarp_trace::{Data, Event, Program, codec, page};

/// Shorter data stays in its event, where it costs less than a chunk's header and name.
const INLINE_LIMIT: usize = 1024;

#[derive(Default)]
pub struct Log {
    ring: Option<Producer>,
    failed: bool,
    encoded: Vec<u8>,
}

impl Log {
    pub fn event(&mut self, event: Event) {
        let mut encoded = std::mem::take(&mut self.encoded);
        encoded.clear();
        codec::encode(&event, &mut encoded);
        self.send(Kind::Event, &encoded);
        self.encoded = encoded;
    }

    /// Logs the event that `make` builds around `bytes`.
    pub fn event_with(&mut self, bytes: &[u8], make: impl FnOnce(Data) -> Event) {
        if bytes.len() <= INLINE_LIMIT {
            return self.event(make(Data::Inline(bytes.to_vec())));
        }
        for chunk in bytes.chunks(page::SIZE as usize) {
            self.send(Kind::Chunk, chunk);
        }
        // The collector names the chunks as it stores them.
        self.event(make(Data::Chunks { len: bytes.len() as u64, chunks: Vec::new() }));
    }

    fn send(&mut self, kind: Kind, message: &[u8]) {
        if self.failed {
            return;
        }
        if let Err(error) = self.connected().and_then(|ring| ring.send(kind, message)) {
            let _ = writeln!(io::stderr(), "rewarp: recording has stopped, and the program goes on: {error}");
            self.failed = true;
            crate::call::stop();
        }
    }

    fn connected(&mut self) -> io::Result<&mut Producer> {
        let ring = match &mut self.ring {
            Some(ring) => ring,
            unconnected => unconnected.insert(connect()?),
        };
        Ok(ring)
    }
}

fn connect() -> io::Result<Producer> {
    let socket = std::env::var_os(SOCKET_VARIABLE)
        .ok_or_else(|| io::Error::other(format!("{SOCKET_VARIABLE} is not set")))?;
    let mut ring = Producer::connect(Path::new(&socket))?;
    crate::host::watch_process(ring.socket());
    let program = Program {
        pid: std::process::id(),
        command: std::env::args_os().map(|word| word.to_string_lossy().into_owned()).collect(),
        started: SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs()),
    };
    let mut encoded = Vec::new();
    codec::encode(&Event::Program(program), &mut encoded);
    ring.send(Kind::Event, &encoded)?;
    Ok(ring)
}
