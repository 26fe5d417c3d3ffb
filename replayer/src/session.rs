//! Questions about one trace, answered from what it has saved or else by replaying it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rewarp_trace::history::{Capture, End, Excerpt, Fault, Outcome, Space, Standing, Thread};
use rewarp_trace::{Dim3, Span, SpanSet, Trace, Writer};
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::device::{DeviceKind, Finish, Focus};
use crate::launches::{self, LaunchSpec, no_such_number};
use crate::machine::{Examination, Report};
use crate::worker::{Offenders, Probed, Request, Setup, Worker};
use crate::{Error, describe_code, recorded_fault};

/// A history can take hundreds of megabytes, so only the latest few are kept.
const KEPT_CAPTURES: usize = 8;
const KEPT_STEPS: usize = 24 << 20;
/// A saved capture has the memory around each access, in pieces of this size, up to a total.
const EXCERPT_UNIT: u64 = 4096;
const EXCERPT_LIMIT: u64 = 4 << 20;
/// A guarded run can miss its fault by chance. A wild address may fall among the worker's own, where no check
/// blames it; and while other processes fault on the same GPU, the driver sometimes never reports a trap.
const GUARDED_RUNS: usize = 3;

pub struct Options {
    /// With none, the GPU where one fits.
    pub device: Option<DeviceKind>,
    /// For one launch.
    pub timeout: Duration,
    pub notify: Box<dyn FnMut(Notice<'_>)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// Replay is about to use this device for the first time.
    Device(&'a str),
    /// Replay has reached this launch.
    Progress {
        launch: u64,
        total: u64,
    },
    /// It has stopped, for now.
    Done,
    Warning(&'a str),
}

pub struct Session {
    trace: Trace,
    setup: Setup,
    notify: Box<dyn FnMut(Notice<'_>)>,
    worker: Option<Worker>,
    /// For what the driver compiles; made with the first worker.
    cache: Option<tempfile::TempDir>,
    fault: Option<Option<Fault>>,
    examined: Option<(u64, Arc<Examination>)>,
    /// Oldest first.
    captures: Vec<Arc<Capture>>,
}

impl Session {
    pub fn open(path: &Path, options: Options) -> Result<Self, Error> {
        Ok(Session {
            trace: Trace::open(path)?,
            setup: Setup { trace: path.into(), device: options.device, timeout: options.timeout },
            notify: options.notify,
            worker: None,
            cache: None,
            fault: None,
            examined: None,
            captures: Vec::new(),
        })
    }

    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    pub fn resolve(&mut self, spec: &LaunchSpec) -> Result<u64, Error> {
        let count = self.trace.catalog().end.launch;
        match *spec {
            LaunchSpec::Number(number) if number < count => Ok(number),
            LaunchSpec::Number(number) => Err(no_such_number(&self.trace, number)),
            LaunchSpec::Nth { ref kernel, nth } => launches::find(&self.trace, kernel, nth),
            LaunchSpec::Last => count.checked_sub(1).ok_or_else(|| no_such_number(&self.trace, 0)),
            LaunchSpec::Fault => {
                let fault = self
                    .fault()?
                    .ok_or_else(|| Error::NoSuchLaunch("no launch of this trace faults".into()))?;
                Ok(fault.launch)
            }
        }
    }

    /// Such as `bin_particles#3136`. It costs a pass over the events up to the launch.
    pub fn label(&self, launch: u64) -> Result<String, Error> {
        launches::label(&self.trace, launch)
    }

    /// Replays the whole trace, or else one launch from the checkpoint before it to the hashes after it.
    pub fn replay(&mut self, launch: Option<u64>) -> Result<Report, Error> {
        match launch {
            Some(launch) => Ok(self.examine(launch)?.report.clone()),
            None => self.ask(&Request::Verify),
        }
    }

    /// The launch that really failed, which may be thousands before the call that reported it.
    pub fn fault(&mut self) -> Result<Option<Fault>, Error> {
        if self.fault.is_none() {
            self.fault = Some(match self.trace.saved_fault()? {
                Some(saved) => Some(saved),
                None => self.find_fault()?,
            });
        }
        Ok(self.fault.clone().flatten())
    }

    fn find_fault(&mut self) -> Result<Option<Fault>, Error> {
        let Some((recorded, _)) = recorded_fault(self.trace.catalog()) else { return Ok(None) };
        match self.ask(&Request::RunTail)? {
            Some((launch, Finish::Faulted(code))) => self.blame(launch, code).map(Some),
            _ => {
                let warning =
                    format!("the recording has {}, but replay does not meet it", describe_code(recorded));
                (self.notify)(Notice::Warning(&warning));
                Ok(None)
            }
        }
    }

    fn blame(&mut self, launch: u64, code: u32) -> Result<Fault, Error> {
        let (offenders, offender_count) =
            self.ask_until(&Request::Offenders(launch), |(found, _): &Offenders| !found.is_empty())?;
        Ok(Fault { launch, code, offenders, offender_count })
    }

    /// For a run that faults, and so gets a new worker each time.
    fn ask_until<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        is_good: impl Fn(&T) -> bool,
    ) -> Result<T, Error> {
        for _ in 1..GUARDED_RUNS {
            let answer = self.ask(request)?;
            if is_good(&answer) {
                return Ok(answer);
            }
        }
        self.ask(request)
    }

    /// The history of a block. If the log cannot hold all its threads, `thread`'s warp gets the whole log,
    /// and the others have no steps until they are asked for.
    pub fn capture(&mut self, launch: u64, block: Dim3, thread: Dim3) -> Result<Arc<Capture>, Error> {
        let (_, shape) = self.trace.launch(launch)?.ok_or_else(|| no_such_number(&self.trace, launch))?;
        if !shape.grid.contains(block) {
            return Err(Error::NoSuchBlock { block, grid: shape.grid });
        }
        let rank = shape.block.rank_of(thread) as usize;
        let has_thread = |capture: &Capture| {
            let thread = capture.history.threads.get(rank);
            thread.is_none_or(|thread| thread.end != End::LogFull || !thread.steps.is_empty())
        };
        let same_block: Vec<_> =
            self.captures.iter().filter(|it| (it.launch, it.block) == (launch, block)).collect();
        if let Some(&kept) = same_block.iter().find(|capture| has_thread(capture)) {
            return Ok(kept.clone());
        }
        let is_too_long = !same_block.is_empty();
        let warp = Some(rank as u32 / 32);
        let capture = match self.trace.saved_capture(launch, block)?.filter(has_thread) {
            Some(saved) => saved,
            None if is_too_long => self.probe(launch, block, warp)?,
            None => {
                let whole = self.probe(launch, block, None)?;
                let threads = &whole.history.threads;
                let overflows = threads.len() > 32 && threads.iter().any(|thread| thread.end == End::LogFull);
                if overflows { self.probe(launch, block, warp)? } else { whole }
            }
        };
        let capture = Arc::new(capture);
        self.captures.push(capture.clone());
        let steps = |all: &[Arc<Capture>]| {
            all.iter().flat_map(|it| &it.history.threads).map(|it| it.steps.len()).sum::<usize>()
        };
        while self.captures.len() > KEPT_CAPTURES
            || (self.captures.len() > 1 && steps(&self.captures) > KEPT_STEPS)
        {
            self.captures.remove(0);
        }
        Ok(capture)
    }

    fn probe(&mut self, launch: u64, block: Dim3, warp: Option<u32>) -> Result<Capture, Error> {
        let plain = self.examine(launch)?;
        if let Finish::Faulted(code) = plain.finish
            && self
                .fault
                .as_ref()
                .is_none_or(|known| known.as_ref().is_none_or(|fault| fault.launch != launch))
        {
            self.fault = Some(Some(self.blame(launch, code)?));
        }
        let fault = self.fault.iter().flatten().filter(|fault| fault.launch == launch);
        let has_offenders = fault.flat_map(|fault| &fault.offenders).any(|offender| offender.block == block);
        let focus = Focus { block, warp, expected: plain.finish, has_offenders };
        // A thread whose log was full may have offended past its end.
        let shows_offence = |thread: &Thread| matches!(thread.end, End::Faulted(_) | End::LogFull);
        let is_good = |probed: &Probed| {
            !has_offenders
                || (probed.finish == plain.finish && probed.history.threads.iter().any(shows_offence))
        };
        let probed = self.ask_until(&Request::Capture(launch, focus), is_good)?;
        let standing = match &plain.report.standing {
            _ if probed.before != plain.before => {
                Standing::Diverged("the launches before it give other results in each replay".into())
            }
            Standing::Verified | Standing::Replayed(_) if plain.starts_recorded => Standing::Recorded,
            standing => standing.clone(),
        };
        let outcome = outcome(&plain, &probed);
        Ok(Capture { launch, block, history: probed.history, standing, outcome, memory: Vec::new() })
    }

    fn examine(&mut self, launch: u64) -> Result<Arc<Examination>, Error> {
        let examined = match self.examined.take().filter(|(known, _)| *known == launch) {
            Some(known) => known,
            None => (launch, Arc::new(self.ask(&Request::Examine(launch))?)),
        };
        Ok(self.examined.insert(examined).1.clone())
    }

    /// Global memory as it was before a launch.
    pub fn read(&mut self, launch: u64, span: Span) -> Result<Vec<u8>, Error> {
        let mut excerpts = self.captures.iter().filter(|it| it.launch == launch).flat_map(|it| &it.memory);
        match excerpts.find(|it| Span::new(it.address, it.bytes.len() as u64).covers(span)) {
            Some(excerpt) => {
                Ok(excerpt.bytes[(span.start - excerpt.address) as usize..][..span.len as usize].to_vec())
            }
            None if !self.trace.catalog().addresses.covers(span) => Err(Error::Unmapped(span.start)),
            None => self.ask(&Request::Read(launch, span)).map(ByteBuf::into_vec),
        }
    }

    /// Writes a copy of the trace with the fault and the latest histories in it. They then open with no device.
    pub fn save(&mut self, path: &Path) -> Result<(), Error> {
        let captures = self.captures.clone().into_iter().filter(|capture| capture.memory.is_empty());
        let captures = captures.map(|it| Ok(Capture { memory: self.excerpts(&it)?, ..Capture::clone(&it) }));
        let captures = captures.collect::<Result<Vec<_>, Error>>()?;
        let mut writer = Writer::copy_of(&self.trace, path)?;
        self.fault.iter().flatten().try_for_each(|fault| writer.save_fault(fault))?;
        captures.iter().try_for_each(|capture| writer.save_capture(capture))?;
        Ok(writer.flush()?)
    }

    /// The memory around a block's accesses, and its module's variables.
    fn excerpts(&mut self, capture: &Capture) -> Result<Vec<Excerpt>, Error> {
        let catalog = self.trace.catalog();
        let launch =
            self.trace.launch(capture.launch)?.map(|(_, launch)| catalog.kernel(launch.kernel).module);
        let variables =
            launch.into_iter().flat_map(|module| &catalog.module(module).variables).map(|it| it.span);
        let accesses = capture.history.threads.iter().flat_map(|thread| &thread.accesses);
        let touched =
            accesses.filter(|access| access.space == Space::Global).filter_map(|access| access.span);
        let wanted: SpanSet = touched.map(|span| span.rounded_out(EXCERPT_UNIT)).chain(variables).collect();
        let known = wanted
            .iter()
            .flat_map(|span| catalog.addresses.overlapping(span).filter_map(move |it| it.intersection(span)));

        let (mut excerpts, mut room) = (Vec::new(), EXCERPT_LIMIT);
        for span in known.collect::<Vec<_>>() {
            let span = Span::new(span.start, span.len.min(room));
            match self.read(capture.launch, span) {
                Ok(bytes) if !bytes.is_empty() => excerpts.push(Excerpt { address: span.start, bytes }),
                Ok(_) | Err(Error::Unmapped(_)) => continue,
                Err(error) => return Err(error),
            }
            room -= span.len;
        }
        Ok(excerpts)
    }

    fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T, Error> {
        let mut worker = match self.worker.take() {
            Some(worker) => worker,
            None => self.start_worker()?,
        };
        let total = self.trace.catalog().end.launch;
        let answer = worker.ask(request, |launch| (self.notify)(Notice::Progress { launch, total }));
        (self.notify)(Notice::Done);
        self.worker = (!worker.is_spent).then_some(worker);
        answer
    }

    fn start_worker(&mut self) -> Result<Worker, Error> {
        let is_first = self.cache.is_none();
        let cache = self
            .cache
            .take()
            .map_or_else(tempfile::tempdir, Ok)
            .map_err(|error| Error::Worker(error.to_string()))?;
        let (worker, device) = Worker::start(&self.setup, cache.path())?;
        self.cache = Some(cache);
        if is_first {
            (self.notify)(Notice::Device(&device));
        }
        Ok(worker)
    }
}

fn outcome(plain: &Examination, probed: &Probed) -> Outcome {
    let describe = |finish| match finish {
        Finish::Completed => "completes".into(),
        Finish::Faulted(code) => format!("fails with {}", describe_code(code)),
        Finish::TimedOut => "runs out of time".into(),
    };
    let mut differing = plain.after.iter().zip(&probed.after).filter(|(plain, probed)| plain != probed);
    match (plain.finish, differing.next()) {
        (finish, _) if finish != probed.finish => Outcome::Differs(format!(
            "the plain run {} and the probed run {}",
            describe(finish),
            describe(probed.finish)
        )),
        (Finish::Faulted(_), _) => Outcome::SameFault,
        (Finish::TimedOut, _) => Outcome::Unfinished,
        (Finish::Completed, None) => Outcome::Identical,
        (Finish::Completed, Some(((first, _), _))) => Outcome::Differs(format!(
            "{} of its pages differ from the plain run's, the first at {first:#x}",
            differing.count() + 1
        )),
    }
}
