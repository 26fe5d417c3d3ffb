//! The host's side of one process's recording: what it prints, its crash, and its checkpoints. `docs/reference/host.md` says
//! what the program sees of this.
//!
//! Each checkpoint is taken on a thread of its own, and reaches the trace through the collector's.

mod capture;
mod maps;
mod output;
mod pieces;
mod room;
mod threads;
mod unwind;

use std::collections::VecDeque;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rewarp_ring::host::{CheckpointTiming, SharedCounters};
use rewarp_ring::{Budget, Consumer};
use rewarp_trace::host::Host;
use rewarp_trace::{ChunkId, Event, MemoryKind, Position, Span, SpanSet, Writer, page};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::secrets::{Environment, Secrets};
use crate::{Fallible, Options, peer_pid};
use capture::Taken;
use output::{Output, Watch};
use pieces::Sizes;

/// Checkpoints lie this share of the run's age apart, within these bounds in seconds.
const SPACING: (f64, f64, f64) = (0.01, 1.0, 300.0);
/// After a fork each page faults when it is first written. With that, a checkpoint is reckoned to cost the program
/// this many times its stall.
const COST_PER_STALL: f64 = 2.0;
/// Of the disk's rate, and of one processor.
const SHARE: f64 = 1.0 / 8.0;
/// Of the size cap, for one checkpoint.
const SHARE_OF_CAP: u64 = 4;
const RETRY: Duration = Duration::from_secs(10);
const QUEUED_CHUNKS: usize = 64;

/// What a recording keeps of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostSide {
    Nothing,
    /// What the program prints, and the stack of its crash.
    Output,
    /// Checkpoints of its process too. This process then adopts the program's orphans, and reaps every child that it
    /// has while the program runs.
    Memory,
}

enum Message {
    Chunk(Vec<u8>),
    Event(Host),
    /// The path and text of a file that a crash's stack names.
    Source(String, Vec<u8>),
    /// The last from each checkpoint's thread.
    Ended(Result<Option<Box<Taken>>, String>),
}

struct Shared {
    process: u32,
    counters: SharedCounters,
    /// The folder of rewarp's libraries.
    staging: PathBuf,
    keeps_memory: bool,
    allowance: u64,
    /// A thread can have only one tracer.
    turn: Mutex<()>,
    state: Mutex<State>,
    environment: Mutex<Environment>,
    /// A place in the ring, and who wants to know its place in the trace.
    marks: Sender<(u64, Sender<Position>)>,
    post: SyncSender<Message>,
}

#[derive(Default)]
struct State {
    /// The chunks of the last checkpoint.
    known: Arc<Sizes>,
    /// The program's allocations of pinned and managed memory, by start.
    pinned: FxHashMap<u64, Span>,
    under_way: usize,
    is_closed: bool,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn environment(&self) -> MutexGuard<'_, Environment> {
        self.environment.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn secrets(&self) -> Arc<Secrets> {
        self.environment().secrets(self.counters.environ())
    }

    fn send(&self, message: Message) -> Fallible {
        Ok(self.post.send(message).map_err(|_| "the recording has stopped")?)
    }

    fn pinned(&self) -> SpanSet {
        self.state().pinned.values().map(|span| span.rounded_out(maps::SMALL_PAGE)).collect()
    }

    fn accept_requests(self: Arc<Self>, endpoint: UnixListener) {
        while let Ok((socket, _)) = endpoint.accept() {
            let mut state = self.state();
            if state.is_closed {
                return;
            }
            let (shared, known) = (self.clone(), state.known.clone());
            let serve = move |socket: UnixStream| {
                let serve = std::panic::AssertUnwindSafe(|| capture::serve(&socket, &shared, known));
                let taken =
                    std::panic::catch_unwind(serve).unwrap_or_else(|_| Err("an internal error".into()));
                drop(socket);
                let _ = shared
                    .post
                    .send(Message::Ended(taken.map(|it| it.map(Box::new)).map_err(|it| it.to_string())));
            };
            if peer_pid(&socket).is_ok_and(|peer| peer == self.process) {
                state.under_way +=
                    usize::from(std::thread::Builder::new().spawn(move || serve(socket)).is_ok());
            }
        }
    }
}

/// The collector's end.
pub(crate) struct HostRecorder {
    shared: Arc<Shared>,
    endpoint: PathBuf,
    output: Output,
    budget: Budget,
    messages: Receiver<Message>,
    marks: Receiver<(u64, Sender<Position>)>,
    unplaced: VecDeque<(u64, Sender<Position>)>,
    /// How many checkpoints have been given their place.
    pub placed: u64,
    /// Besides the last checkpoint's, the chunks that those under way may name.
    recent: FxHashSet<ChunkId>,
    unsaved_bytes: u64,
    began: Instant,
    /// `None` while one has been wished for.
    next: Option<Instant>,
    last_miss: String,
}

impl HostRecorder {
    /// Before the welcome. `socket` is the one that `events` came over.
    pub fn new(
        events: &mut Consumer,
        process: u32,
        socket: &Path,
        side: HostSide,
        &Options { budget, keep_secrets, .. }: &Options,
        cap: u64,
    ) -> Fallible<Self> {
        static ENDPOINTS: AtomicU64 = AtomicU64::new(0);
        let counters = events.counters();
        counters.set_endpoint(ENDPOINTS.fetch_add(1, Ordering::Relaxed));
        let (endpoint, (post, messages), (marker, marks)) =
            (counters.endpoint(socket), sync_channel(QUEUED_CHUNKS), channel());
        let shared = Arc::new(Shared {
            process,
            counters,
            staging: socket.with_file_name("").canonicalize()?,
            keeps_memory: side == HostSide::Memory,
            allowance: cap / SHARE_OF_CAP,
            turn: Mutex::default(),
            state: Mutex::default(),
            environment: Mutex::new(if keep_secrets {
                Environment::default()
            } else {
                Environment::of(process)
            }),
            marks: marker,
            post,
        });
        let (listener, keeper) = (UnixListener::bind(&endpoint)?, shared.clone());
        std::thread::Builder::new().spawn(move || keeper.accept_requests(listener))?;
        let mut host_recorder = HostRecorder {
            shared,
            endpoint,
            output: Output::new(events.lane_of_output()?),
            budget,
            messages,
            marks,
            unplaced: VecDeque::new(),
            placed: 0,
            recent: FxHashSet::default(),
            unsaved_bytes: 0,
            began: Instant::now(),
            next: None,
            last_miss: String::new(),
        };
        host_recorder.wish(CheckpointTiming::AtLaunch);
        Ok(host_recorder)
    }

    /// False if the recording has no checkpoints of the host.
    pub fn wish(&mut self, wish: CheckpointTiming) -> bool {
        if self.shared.keeps_memory {
            self.shared.counters.wish(wish);
            self.next = None;
        }
        self.shared.keeps_memory
    }

    /// Takes each event that has been written.
    pub fn note(&self, event: &Event) {
        match *event {
            Event::Allocate { span, kind: MemoryKind::Pinned | MemoryKind::Managed } => {
                self.shared.state().pinned.insert(span.start, span)
            }
            Event::Free { address } => self.shared.state().pinned.remove(&address),
            _ => None,
        };
    }

    /// It looks for new ones in the process.
    pub fn secrets(&self) -> Arc<Secrets> {
        self.shared.secrets()
    }

    pub fn known_secrets(&self) -> Arc<Secrets> {
        self.shared.environment().known_secrets()
    }

    /// After the last [`HostRecorder::reach`].
    pub fn finish_output(&mut self, writer: &mut Writer) -> Fallible {
        self.output.finish(&self.known_secrets(), writer)
    }

    pub fn is_busy(&self) -> bool {
        self.shared.state().under_way > 0
    }

    /// The trace has all events before `mark` in the ring, and no later one. Gives the bytes of output that it took.
    pub fn reach(&mut self, mark: u64, writer: &mut Writer, watch: Watch) -> Fallible<u64> {
        self.unplaced.extend(self.marks.try_iter());
        let bytes = self.output.write_up_to(watch, mark, || self.shared.secrets(), writer)?;
        while let Some((_, asker)) = self.unplaced.pop_front_if(|(place, _)| *place <= mark) {
            self.placed += 1;
            let _ = asker.send(writer.position());
        }
        Ok(bytes)
    }

    /// Takes one message, if one comes in time, and gives its size.
    pub fn take(&mut self, patience: Duration, writer: &mut Writer) -> Fallible<Option<u64>> {
        match self.messages.recv_timeout(patience) {
            Ok(Message::Chunk(bytes)) => {
                self.recent.insert(writer.store_chunk(&bytes)?);
                self.unsaved_bytes += bytes.len() as u64;
                return Ok(Some(bytes.len() as u64));
            }
            Ok(Message::Event(event)) => writer.append(&Event::Host(event))?,
            Ok(Message::Source(path, text)) => crate::sources::write(writer, (path, text))?,
            Ok(Message::Ended(outcome)) => self.ended(outcome, writer)?,
            Err(_) => return Ok(None),
        }
        Ok(Some(page::SIZE))
    }

    fn ended(&mut self, outcome: Result<Option<Box<Taken>>, String>, writer: &mut Writer) -> Fallible {
        let (mut pause, mut sizes) = (RETRY, None);
        match outcome {
            Ok(Some(taken)) => {
                writer.add_host_checkpoint(taken.at, &taken.checkpoint)?;
                self.shared.counters.add_saved(taken.new_bytes);
                pause = pause_after(&taken, self.began.elapsed(), self.budget);
                sizes = Some(taken.sizes);
            }
            Err(why) if why != self.last_miss => {
                writer.append(&Event::Host(Host::Missed(why.clone())))?;
                self.last_miss = why;
            }
            _ => {}
        }
        self.next = Instant::now().checked_add(pause);
        let mut state = self.shared.state();
        state.under_way -= 1;
        let before = sizes.map(|sizes| std::mem::replace(&mut state.known, Arc::new(sizes)));
        if state.under_way == 0 {
            (self.recent, self.unsaved_bytes) = (FxHashSet::default(), 0);
        } else {
            self.recent.extend(before.iter().flat_map(|sizes| sizes.keys()));
        }
        Ok(())
    }

    /// Before a flush.
    pub fn tend(&mut self, is_paused: bool, writer: &mut Writer) -> Fallible {
        if !is_paused && self.next.is_some_and(|next| Instant::now() >= next) && !self.is_busy() {
            self.wish(CheckpointTiming::AtLaunch);
        }
        self.output.write_omissions(&self.known_secrets(), writer)
    }

    /// Those that a later checkpoint may name.
    pub fn chunks(&self) -> Vec<ChunkId> {
        self.shared.state().known.keys().chain(&self.recent).copied().collect()
    }

    /// At most this much has been stored for checkpoints that are not yet whole.
    pub fn unsaved_bytes(&self) -> u64 {
        self.unsaved_bytes
    }
}

impl Drop for HostRecorder {
    fn drop(&mut self) {
        self.shared.state().is_closed = true;
        let _ = UnixStream::connect(&self.endpoint);
        let _ = std::fs::remove_file(&self.endpoint);
    }
}

fn pause_after(taken: &Taken, age: Duration, budget: Budget) -> Duration {
    let (share, least, most) = SPACING;
    let seconds = [
        (share * age.as_secs_f64()).clamp(least, most),
        COST_PER_STALL * taken.stall.as_secs_f64() / budget.host_time_share(),
        taken.new_bytes as f64 / (SHARE * budget.bytes_per_second as f64),
        taken.took.as_secs_f64() / SHARE,
    ];
    Duration::try_from_secs_f64(seconds.into_iter().fold(0.0, f64::max)).unwrap_or(Duration::MAX)
}
