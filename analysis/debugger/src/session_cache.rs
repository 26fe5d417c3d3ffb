//! The session, and what is kept of its answers.

use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rewarp_history::Programs;
use rewarp_replayer::{Error as Replay, Hang, Part, Session};
use rewarp_trace::history::{Code, Fault};
use rewarp_trace::{Caller, Dim3, Event, KernelId, Launch, SiteId, Span, SpanSet};

use crate::error::{Error, Result};
use crate::history::block::Block;
use crate::history::memory::{Gap, Outside};
use crate::history::program::Program;
use crate::modules::{Modules, Parameters};
use crate::motion::Direction;

/// The kernels and sites of this many launches are read together.
const LAUNCHES_AT_ONCE: u64 = 1 << 17;
/// Memory is fetched from the device in pages of this size, and so many of them are kept.
const PAGE: u64 = 64 << 10;
const KEPT_PAGES: usize = 1024;

pub(crate) struct Recording {
    pub session: Session,
    pub modules: Modules,
    /// The latest launch that was found not to end.
    pub hang: Option<Rc<Hang>>,
    interrupt: Arc<AtomicBool>,
    programs: Programs<Program>,
    /// The ones that were read last, with the number of the first.
    launches: (u64, Vec<(KernelId, Option<SiteId>)>),
    /// By launch and address; `None` for one that is not all there.
    pages: HashMap<(u64, u64), Option<Vec<u8>>>,
}

/// What lies outside one block of a launch.
pub(crate) struct BlockContext<'a> {
    recording: &'a mut Recording,
    launch: u64,
    kernel: KernelId,
    /// `None` where other blocks are not to be asked about.
    block: Option<Dim3>,
    pub is_after_launch: bool,
}

impl Recording {
    pub fn new(session: Session) -> Self {
        Recording {
            interrupt: session.interrupt_flag(),
            session,
            modules: Modules::default(),
            hang: None,
            programs: Programs::default(),
            launches: Default::default(),
            pages: HashMap::new(),
        }
    }

    /// The launches that can be gone to from this one. None ran after one that faulted or never ended.
    pub fn reach(&mut self, from: u64) -> Result<Range<u64>> {
        let last = match self.session.fault()? {
            Some(fault) => Some(fault.launch),
            None => self.session.hang()?.map(|hang| hang.launch),
        };
        let from = from.min(last.unwrap_or(from));
        let Range { start, end } = self.session.trace().stretch_of(from);
        // In a hole, only the last state can open it.
        if last == Some(from) && !(start.launch..end.launch).contains(&from) {
            return Ok(from..from + 1);
        }
        Ok(start.launch..last.map_or(end.launch, |last| end.launch.min(last + 1)))
    }

    pub fn fault_in(&mut self, launch: u64) -> Result<Option<Fault>> {
        Ok(self.session.fault()?.filter(|fault| fault.launch == launch))
    }

    pub fn hang_in(&self, launch: u64) -> Option<&Rc<Hang>> {
        self.hang.as_ref().filter(|hang| hang.launch == launch)
    }

    pub fn launch(&self, number: u64) -> Result<Launch> {
        Ok(self.session.trace().launch(number)?.ok_or(Error::NoLaunches)?.1)
    }

    /// A launch's kernel, and where on the host it came from.
    pub fn origin(&mut self, number: u64) -> Result<(KernelId, Option<SiteId>)> {
        let trace = self.session.trace();
        let first = trace.start().launch.max(number / LAUNCHES_AT_ONCE * LAUNCHES_AT_ONCE);
        if self.launches.0 != first || self.launches.1.is_empty() {
            let (start, _) = trace.launch(first)?.ok_or(Error::NoLaunches)?;
            let (mut site, mut launches) = (None, Vec::new());
            for item in trace.events_with_callers(start)? {
                match item? {
                    (at, _) if at.launch == first + LAUNCHES_AT_ONCE => break,
                    (_, Event::Caller(Caller::At(now))) => site = now,
                    (_, Event::Launch(launch)) => launches.push((launch.kernel, site)),
                    _ => {}
                }
            }
            self.launches = (first, launches);
        }
        let index = number.checked_sub(first).ok_or(Error::NoLaunches)?;
        self.launches.1.get(index as usize).copied().ok_or(Error::NoLaunches)
    }

    pub fn program(&mut self, kernel: KernelId, code: &Code) -> Result<Rc<Program>> {
        let catalog = self.session.trace().catalog();
        let variables = &catalog.module(catalog.kernel(kernel).module).variables;
        self.programs.get_or_make(kernel, code, || Program::new(code, variables.clone()))
    }

    /// It has this thread's steps, unless the thread made none.
    pub fn history(&mut self, number: u64, (block, thread): (Dim3, Dim3), part: Part) -> Result<Rc<Block>> {
        let launch = self.launch(number)?;
        if !launch.block.contains(thread) {
            return Err(Error::NoSuchThread { index: thread, size: launch.block });
        }
        let window = self.session.window(number, block, thread, part, None)?;
        let program = self.program(launch.kernel, &window.capture.history.code)?;
        Ok(Rc::new(Block::of_window(program, window, launch)?))
    }

    /// The window that goes on from this one, and the step of it at which this one ends.
    pub fn next_window(
        &mut self,
        from: &Block,
        rank: usize,
        direction: Direction,
    ) -> Result<Option<(Rc<Block>, u32)>> {
        let timeline = from.thread(rank);
        if !from.goes_on(rank, direction) {
            return Ok(None);
        }
        let edge = from.history.absolute(direction.pick(timeline.last(), timeline.first()));
        let ((launch, block), thread) = (from.id(), timeline.thread_index());
        let window = self.session.window(launch, block, thread, Part::Around(edge), from.window.as_ref())?;
        if window.capture.history.code != *from.code() {
            return Ok(None);
        }
        let next = Block::of_window(from.program.clone(), window, from.launch().clone())?;
        let other_edge = direction.pick(next.thread(rank).last(), next.thread(rank).first());
        let step =
            next.relative(rank, edge).filter(|&step| step != other_edge || !next.goes_on(rank, direction));
        Ok(step.map(|step| (Rc::new(next), step)))
    }

    /// A history that was saved is seen with no device, so nothing is run to learn about its neighbours.
    pub fn around(&mut self, block: &Block) -> BlockContext<'_> {
        let (launch, kernel) = (block.capture().launch, block.launch().kernel);
        let block = block.capture().memory.is_empty().then_some(block.capture().block);
        BlockContext { recording: self, launch, kernel, block, is_after_launch: false }
    }

    pub fn before(&mut self, launch: u64, kernel: KernelId) -> BlockContext<'_> {
        BlockContext { recording: self, launch, kernel, block: None, is_after_launch: false }
    }

    pub fn check_interrupt(&self) -> Result<()> {
        if self.interrupt.load(Ordering::Relaxed) { Err(Error::INTERRUPTED) } else { Ok(()) }
    }
}

impl Outside for BlockContext<'_> {
    fn source(&mut self, path: &str) -> Option<String> {
        let trace = self.recording.session.trace();
        Some(String::from_utf8_lossy(&trace.bytes(trace.catalog().sources.get(path)?).ok()?).into_owned())
    }

    fn before(&mut self, span: Span) -> Result<Vec<u8>, Gap> {
        let Recording { session, pages, .. } = &mut *self.recording;
        let page = Span::new(span.start - span.start % PAGE, PAGE);
        let is_saved = session.trace().saved_captures() > 0 && self.block.is_none();
        if !is_saved && page.covers(span) {
            if pages.len() == KEPT_PAGES {
                pages.clear();
            }
            let fetch = || session.read(self.launch, page).ok();
            let kept = pages.entry((self.launch, page.start)).or_insert_with(fetch).as_deref();
            let start = (span.start - page.start) as usize;
            if let Some(bytes) = kept.and_then(|it| it.get(start..start + span.len as usize)) {
                return Ok(bytes.to_vec());
            }
        }
        session.read(self.launch, span).map_err(|error| {
            let read = match error {
                Replay::Unmapped(end) | Replay::LeftOut(end) if end > span.start => {
                    session.read(self.launch, Span::between(span.start, end)).unwrap_or_default()
                }
                _ => Vec::new(),
            };
            Gap { read, cause: error.to_string() }
        })
    }

    fn after(&mut self, span: Span) -> Option<Vec<u8>> {
        let session = self.is_after_launch.then_some(&mut self.recording.session)?;
        session.read_at(session.position(self.launch, true).ok()?, span).ok()
    }

    fn stored_by_others(&mut self, span: Span) -> Option<SpanSet> {
        self.recording.session.written_by_others(self.launch, self.block?, span).ok()
    }

    fn parameters(&mut self) -> Parameters {
        self.recording.modules.parameters(self.recording.session.trace(), self.kernel).clone()
    }

    fn check_interrupt(&self) -> Result<()> {
        self.recording.check_interrupt()
    }
}
