//! Keeps a trace under its size cap. A trace is only appended to, so a thread writes what is to be kept to a new
//! file, which then takes the old one's place. Readers that have the old one open keep it.

use std::collections::VecDeque;
use std::path::Path;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rewarp_ring::Consumer;
use rewarp_trace::{ChunkId, Event, Position, Trace, Writer};

use super::replacing::LiveFile;
use super::thinning::{Copy, Plan};
use crate::Fallible;
use crate::Options;
use crate::hash_points::HashPoints;

pub const DEFAULT_MAX_SIZE: u64 = 32 << 30;
/// The default cap has room for this many copies of the GPU memory in use.
const STATES_PER_CAP: u64 = 6;

/// In eighths of the cap: the size at which a trace is rewritten, and what it is cut down to.
const TRIGGER: u64 = 7;
const TARGET: u64 = 3;
/// The thread catches up with the growing trace at most this often, until so few events are left.
const CATCH_UPS: (usize, u64) = (8, 100_000);

/// Drops old events too, and not only old checkpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepLast {
    Size(u64),
    Time(Duration),
}

pub struct Retention {
    file: LiveFile,
    keep_last: Option<KeepLast>,
    keep_all: bool,
    pub cap: u64,
    largest_cap: u64,
    mapped_bytes: u64,
    trigger: u64,
    /// For [`KeepLast::Time`]: some checkpoints that are after the trace's start, oldest first.
    checkpoints: VecDeque<(Position, Instant)>,
    start_time: Instant,
    last_checkpoint: Instant,
    /// `None` until that checkpoint has been flushed.
    size_at_checkpoint: Option<u64>,
    /// The latest of this one's requests.
    request: u64,
    /// It gives no copy if there was too little to gain.
    rewriting: Option<JoinHandle<Fallible<Option<Copy>>>>,
    warn: fn(&str),
    has_warned: bool,
}

impl Retention {
    pub fn new(mut file: LiveFile, options: &Options, warn: fn(&str)) -> Self {
        let free = nix::sys::statvfs::statvfs(file.path())
            .map(|disk| disk.blocks_available() * disk.fragment_size());
        let (cap, largest_cap) = match (options.keep_last, options.max_size) {
            (Some(KeepLast::Size(size)), max) => [size.min(max.unwrap_or(size)); 2].into(),
            (_, Some(max)) => (max, max),
            (_, None) => {
                let room = free.ok().filter(|&it| it > 0).unwrap_or(u64::MAX) / 2;
                (DEFAULT_MAX_SIZE.min(room), room)
            }
        };
        Retention {
            file,
            keep_last: options.keep_last,
            keep_all: options.keep_all,
            cap,
            largest_cap,
            mapped_bytes: 0,
            trigger: cap / 8 * TRIGGER,
            checkpoints: VecDeque::new(),
            start_time: Instant::now(),
            last_checkpoint: Instant::now(),
            size_at_checkpoint: Some(0),
            request: 0,
            rewriting: None,
            warn,
            has_warned: false,
        }
    }

    pub fn note(&mut self, event: &Event) {
        match *event {
            Event::Map { span, .. } => self.mapped_bytes = self.mapped_bytes.saturating_add(span.len),
            Event::Unmap { span } => self.mapped_bytes = self.mapped_bytes.saturating_sub(span.len),
            _ => return,
        }
        self.cap = self.mapped_bytes.saturating_mul(STATES_PER_CAP).clamp(self.cap, self.largest_cap);
        self.trigger = self.trigger.max(self.cap / 8 * TRIGGER);
    }

    /// Sizes are looked at only after a flush, so a small cap needs one this often.
    pub fn flush_bytes(&self) -> u64 {
        (self.cap / 32).max(4096)
    }

    /// How far the program may be ahead. A checkpoint that is asked for comes that many bytes late.
    pub fn window(&self) -> u64 {
        if self.keep_all { u64::MAX } else { (self.cap / 16).max(128 << 10) }
    }

    pub fn is_rewriting(&self) -> bool {
        self.rewriting.is_some()
    }

    /// Whether checkpoints may go on arriving.
    pub fn has_room(&self, writer: &Writer) -> bool {
        self.rewriting.is_none() || writer.size() < self.trigger + self.cap / 32
    }

    fn period(&self) -> Option<Duration> {
        if let Some(KeepLast::Time(period)) = self.keep_last { Some(period) } else { None }
    }

    pub fn note_checkpoint(&mut self, (at, time): (Position, Instant)) {
        (self.last_checkpoint, self.size_at_checkpoint) = (time, None);
        if let Some(period) = self.period()
            && self.checkpoints.back().is_none_or(|&(_, last)| time - last >= period / 32)
        {
            self.checkpoints.push_back((at, time));
        }
    }

    /// Events and inputs can be dropped only up to a checkpoint, so this asks for one when the budgets give too few.
    pub fn steer(&mut self, ring: &Consumer, hash_points: &HashPoints, size: u64) {
        ring.set_paused(self.is_rewriting());
        let growth = size.saturating_sub(*self.size_at_checkpoint.get_or_insert(size));
        let is_late = |period: Duration| growth > 0 && self.last_checkpoint.elapsed() > period / 2;
        let will_drop = self.keep_last.is_some() || !self.keep_all && size > self.cap / 2;
        let is_needed = will_drop && growth > self.cap / 8 || self.period().is_some_and(is_late);
        let is_answered = self.request <= hash_points.answered.map_or(0, |(answers, _)| answers);
        if is_needed && is_answered && hash_points.unsaved_bytes() == 0 {
            self.request = ring.request_checkpoint();
        }
    }

    /// After a flush. `unnamed` gives the stored chunks that frames still to come may name, and `unsaved` is as for
    /// [`Retention::begin`].
    pub fn tend(
        &mut self,
        writer: &mut Writer,
        must_wait: bool,
        unsaved: u64,
        unnamed: &dyn Fn() -> Vec<ChunkId>,
    ) -> Fallible {
        let is_stale = |period: Duration| {
            self.start_time.elapsed() > period.saturating_mul(2)
                && self.checkpoints.front().is_some_and(|(_, time)| time.elapsed() >= period)
        };
        if self.rewriting.is_none() && (writer.size() >= self.trigger || self.period().is_some_and(is_stale))
        {
            self.begin(unsaved)?;
        }
        let must_wait = must_wait || writer.size() >= self.trigger + self.cap / 16;
        let Some(thread) = self.rewriting.take_if(|thread| must_wait || thread.is_finished()) else {
            return Ok(());
        };
        let copy = thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        let replaced = copy.and_then(|copy| {
            copy.map(|copy| self.replace_with(copy, writer.position(), &unnamed())).transpose()
        });
        let size = writer.size();
        match replaced {
            Ok(Some(new)) => *writer = new,
            Ok(None) => {}
            Err(error) => {
                let path = self.path().display().to_string();
                self.warn_once(&format!("cannot thin {path}, so it goes on growing: {error}"));
            }
        }
        self.size_at_checkpoint = self.size_at_checkpoint.map(|it| (it + writer.size()).saturating_sub(size));
        let step = (self.cap / if self.keep_all { 2 } else { 8 }).max(writer.size() / 8);
        self.trigger = (self.cap / 8 * TRIGGER).max(writer.size() + step);
        if writer.size() > self.cap {
            let advice = match self.keep_all {
                true => "--keep-all keeps its events and inputs",
                false => "its images, one checkpoint and the events since do not fit in less",
            };
            let path = self.path().display().to_string();
            self.warn_once(&format!("{path} has grown past its size cap: {advice}"));
        }
        Ok(())
    }

    /// After the last [`Retention::tend`].
    pub fn finish(&mut self, writer: &mut Writer) -> Fallible {
        self.trigger = self.cap;
        self.tend(writer, true, 0, &Vec::new)
    }

    fn warn_once(&mut self, message: &str) {
        if !std::mem::replace(&mut self.has_warned, true) {
            (self.warn)(message);
        }
    }

    pub fn path(&mut self) -> &Path {
        self.file.path()
    }

    pub fn into_file(self) -> LiveFile {
        // The thread reads through this file's descriptor.
        drop(self.rewriting.map(JoinHandle::join));
        self.file
    }

    /// `unsaved` bytes of the file are pages of a checkpoint that is still arriving.
    fn begin(&mut self, unsaved: u64) -> Fallible {
        let mut oldest_wanted = None;
        while let Some(period) = self.period()
            && let Some((at, time)) = self.checkpoints.pop_front_if(|(_, time)| time.elapsed() >= period)
        {
            (oldest_wanted, self.start_time) = (Some(at), time);
        }
        let (path, new_path, target) = (self.file.held_path(), self.path().to_owned(), self.cap / 8 * TARGET);
        let is_by_size = matches!(self.keep_last, Some(KeepLast::Size(_)));
        let keep_all = self.keep_all;
        let rewrite = move || {
            let trace = Trace::open(&path)?;
            let plan = if is_by_size {
                Plan::last(&trace, target)
            } else if keep_all {
                Plan::thin(&trace, None, target)
            } else {
                Plan::fit(&trace, oldest_wanted, target)
            }?;
            if oldest_wanted.is_none() && plan.size.saturating_add(unsaved) > trace.intact_len() / 8 * 7 {
                return Ok(None);
            }
            let mut copy = Copy::new(&trace, &plan, &new_path)?;
            for _ in 0..CATCH_UPS.0 {
                if copy.catch_up(&Trace::open(&path)?)? < CATCH_UPS.1 {
                    break;
                }
            }
            Ok(Some(copy))
        };
        self.rewriting = Some(std::thread::Builder::new().spawn(rewrite)?);
        Ok(())
    }

    fn replace_with(&mut self, mut copy: Copy, end: Position, unnamed: &[ChunkId]) -> Fallible<Writer> {
        let trace = Trace::open(&self.file.held_path())?;
        if trace.damage().is_some() || trace.catalog().end != end {
            return Err("something else has changed it".into());
        }
        copy.catch_up(&trace)?;
        copy.writer.copy_chunks(&trace, unnamed)?;
        let draft = copy.writer.take_draft()?;
        let path = self.file.locate().ok_or("it has been moved or deleted")?;
        let file = LiveFile::of(&draft, path)?;
        draft.replace(path)?;
        self.file = file;
        // Freeing a large file's blocks takes a while.
        std::thread::spawn(move || drop(trace));
        Ok(copy.writer)
    }
}
