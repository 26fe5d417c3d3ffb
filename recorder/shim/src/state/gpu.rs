//! The program's contexts and streams, and reading device memory. Addresses are unique across contexts, so one trace
//! holds them all, and only reading needs to know whose memory it is.

mod streams;

use rewarp_driver::abi::Handle;
use rewarp_driver::pages::{Page, PageReader};
use rewarp_driver::{CallError, Status};
use rewarp_trace::happens_before::HappensBefore;
use rewarp_trace::{ContextId, DeviceInfo, Event, Origin, Span, SpanSet, StreamId, page};

use super::log::Log;
use super::memory::{BLOCK, pages_of};
use crate::mode;
use crate::real::{driver, relaxed};

pub use streams::{Awaited, Streams};

#[derive(Default)]
pub struct Gpu {
    pub contexts: Contexts,
    pub streams: Streams,
    pub happens_before: HappensBefore,
    /// Calls that other threads have made and not yet logged.
    pub unlogged_calls: u32,
    /// See [`Gpu::own_call_failed`].
    pub unreported_fault: Option<Status>,
}

#[derive(Default)]
pub struct Contexts {
    pub all: Vec<Context>,
    /// The one that the trace's latest events are in.
    active: Option<ContextId>,
    created: u32,
}

pub struct Context {
    pub id: ContextId,
    pub handle: Handle,
    pub device: i32,
    pub default_stream: StreamId,
    pub sm: u32,
    /// The recorded memory that was mapped in it.
    pub spans: SpanSet,
    /// `None` after a fault, when nothing more can be read; and in a rerun, which reads nothing.
    pub pages: Option<PageReader>,
    pub has_heap: bool,
    pub is_primary: bool,
}

impl Context {
    /// Runs the shim's own calls in this context, from any thread.
    pub fn run<T>(handle: Handle, action: impl FnOnce() -> T) -> T {
        let other = driver().current_context().ok().filter(|&current| current != handle);
        let other = other.filter(|_| driver().set_current_context(handle).is_ok());
        let result = relaxed(action);
        let _ = other.map(|other| driver().set_current_context(other));
        result
    }
}

impl Contexts {
    pub fn get(&self, id: ContextId) -> Option<&Context> {
        self.all.iter().find(|context| context.id == id)
    }

    fn get_mut(&mut self, id: ContextId) -> Option<&mut Context> {
        self.all.iter_mut().find(|context| context.id == id)
    }

    pub fn with_handle(&self, handle: Handle) -> Option<&Context> {
        self.all.iter().find(|context| context.handle == handle)
    }

    /// The calling thread's, if it has been recorded in.
    pub fn current(&self) -> Option<&Context> {
        self.with_handle(driver().current_context().ok()?)
    }

    pub fn active_id(&self) -> Option<ContextId> {
        self.active
    }

    pub fn active(&self) -> Option<&Context> {
        self.get(self.active?)
    }

    pub fn active_mut(&mut self) -> Option<&mut Context> {
        self.get_mut(self.active?)
    }

    pub fn owner_of(&self, address: u64) -> Option<ContextId> {
        let byte = rewarp_trace::Span::new(address, 1);
        self.all.iter().find(|context| context.spans.covers(byte)).map(|context| context.id)
    }
}

impl Gpu {
    /// For the calling thread's context, which is new.
    pub fn adopt(&mut self, handle: Handle, log: &mut Log) -> Result<ContextId, CallError> {
        let device = driver().current_device()?;
        let about = driver().describe(device)?;
        let is_primary = driver().is_primary_context(handle, device)?;
        let pages = (!mode::is_rerun()).then(|| PageReader::new(driver())).transpose()?;
        let id = ContextId(self.contexts.created);
        self.contexts.created += 1;
        let default_stream = if id.0 == 0 { StreamId(0) } else { self.streams.next_id() };
        let (sm, spans, has_heap) = (about.sm, SpanSet::default(), false);
        let context = Context { id, handle, device, default_stream, sm, spans, pages, has_heap, is_primary };
        self.contexts.all.push(context);
        self.activate(id, log);
        log.event(Event::Device(DeviceInfo {
            name: about.name,
            sm,
            driver_version: about.driver_version,
            multiprocessors: about.multiprocessors,
            emulated: mode::is_emulated(),
        }));
        Ok(id)
    }

    /// A fault of the program's can surface in a call of the shim's. The program still gets it from its own next call.
    pub fn own_call_failed(&mut self, error: CallError, log: &mut Log) {
        match error.status {
            Status::DEINITIALIZED => {}
            status if status.is_fault() => {
                self.context_faulted();
                self.unreported_fault = Some(status);
            }
            _ => log.abandon(&error.to_string()),
        }
    }

    pub fn activate(&mut self, id: ContextId, log: &mut Log) {
        if self.contexts.active.replace(id) != Some(id)
            && let Some(&Context { device, default_stream, .. }) = self.contexts.get(id)
        {
            let ordinal = device.cast_unsigned();
            let event = Event::Context(rewarp_trace::Context { id, ordinal, default_stream });
            self.happens_before.follow(&event);
            log.event(event);
        }
    }

    pub fn context_faulted(&mut self) {
        let id = self.contexts.current().or(self.contexts.active()).map(|context| context.id);
        if let Some(context) = id.and_then(|id| self.contexts.get_mut(id)) {
            context.pages = None;
        }
    }

    /// Reads a context's memory.
    pub fn with_pages<T>(
        &mut self,
        id: ContextId,
        log: &mut Log,
        action: impl FnOnce(&mut PageReader, &mut Log) -> Result<T, CallError>,
    ) -> Option<T> {
        let handle = self.contexts.get(id).filter(|context| context.pages.is_some())?.handle;
        Context::run(handle, || {
            let result = action(self.contexts.get_mut(id)?.pages.as_mut()?, log);
            result.inspect_err(|&error| self.own_call_failed(error, log)).ok()
        })
    }

    /// The stretches of `pages` that have one owner.
    pub fn by_owner<'a>(&self, pages: &'a [Page]) -> Option<Vec<(ContextId, &'a [Page])>> {
        if let [only] = &self.contexts.all[..] {
            return Some(vec![(only.id, pages)]);
        }
        let owner = |page: &Page| self.contexts.owner_of(page.0);
        pages.chunk_by(|a, b| owner(a) == owner(b)).map(|run| Some((owner(&run[0])?, run))).collect()
    }

    pub fn hash_pages(&mut self, pages: &[Page], log: &mut Log) -> Option<Vec<u64>> {
        let mut hashes = Vec::with_capacity(pages.len());
        for (owner, run) in self.by_owner(pages)? {
            hashes.extend(self.with_pages(owner, log, |reader, _| reader.hash(run))?);
        }
        Some(hashes)
    }

    /// Calls `take` with the address and bytes of each page in turn.
    pub fn read_pages(
        &mut self,
        pages: &[Page],
        log: &mut Log,
        mut take: impl FnMut(&mut Log, u64, &[u8]),
    ) -> Option<()> {
        self.by_owner(pages)?.into_iter().try_for_each(|(owner, run)| {
            self.with_pages(owner, log, |reader, log| {
                reader.read(run, |address, bytes| take(log, address, bytes))
            })
        })
    }

    /// Logs what these pages hold as an input.
    pub fn log_pages(&mut self, pages: &[Page], origin: Origin, log: &mut Log) {
        self.read_pages(pages, log, |log, address, bytes| {
            let to = Span::new(address, bytes.len() as u64).into();
            log.event_with(bytes, |data| Event::Write { to, data, origin });
        });
    }

    /// Logs what newly mapped memory holds, apart from pages of zeros.
    pub fn log_contents(&mut self, spans: &[Span], origin: Origin, log: &mut Log) {
        // Libraries allocate and free a little memory in each call, and the driver mostly gives it a cleared block.
        if let &[Span { start, len: len @ BLOCK }] = spans
            && let Some(owner) = self.contexts.owner_of(start).filter(|_| start.is_multiple_of(BLOCK))
            && self.with_pages(owner, log, |reader, _| reader.holds_only_zeros(start, len)) == Some(true)
        {
            return;
        }
        let mut pages = pages_of(spans);
        let mut hashes = self.hash_pages(&pages, log).unwrap_or_default().into_iter();
        pages.retain(|_| hashes.next().is_some_and(|hash| hash != page::ZERO_HASH));
        self.log_pages(&pages, origin, log);
    }
}
