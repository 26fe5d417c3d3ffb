//! The program's contexts. Addresses are unique across them, so one trace holds them all, and only reading
//! memory needs to know whose it is.

use rewarp_driver::CallError;
use rewarp_driver::abi::Handle;
use rewarp_driver::pages::{Page, PageReader};
use rewarp_trace::{ContextId, DeviceInfo, Event, SpanSet, StreamId};

use super::log::Log;
use super::{Recording, relaxed};
use crate::interpose::driver;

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
    is_primary: bool,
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

impl Recording {
    /// Makes the calling thread's context the active one. False if it has none.
    pub(super) fn enter_context(&mut self) -> bool {
        driver().current_context().is_ok_and(|handle| self.enter(handle))
    }

    pub(super) fn enter(&mut self, handle: Handle) -> bool {
        match self.contexts.with_handle(handle) {
            Some(context) => self.activate(context.id),
            None if handle == Handle::NULL => return false,
            None => {
                if let Err(error) = Context::run(handle, || self.adopt(handle)) {
                    self.abandon(&error.to_string());
                    return false;
                }
            }
        }
        true
    }

    pub(super) fn activate(&mut self, id: ContextId) {
        if self.contexts.active.replace(id) != Some(id)
            && let Some(&Context { device, default_stream, .. }) = self.contexts.get(id)
        {
            let ordinal = device.cast_unsigned();
            let event = Event::Context(rewarp_trace::Context { id, ordinal, default_stream });
            self.streams.turns.happens_before.follow(&event);
            self.log.event(event);
        }
    }

    fn adopt(&mut self, handle: Handle) -> Result<(), CallError> {
        let device = driver().current_device()?;
        let about = driver().describe(device)?;
        let is_primary = driver().is_primary_context(handle, device)?;
        let pages = (!crate::rerun::is_on()).then(|| PageReader::new(driver())).transpose()?;
        let id = ContextId(self.contexts.created);
        self.contexts.created += 1;
        let default_stream = if id.0 == 0 { StreamId(0) } else { self.streams.next_id() };
        let (sm, spans) = (about.sm, SpanSet::default());
        self.contexts.all.push(Context {
            id,
            handle,
            device,
            default_stream,
            sm,
            spans,
            pages,
            has_heap: false,
            is_primary,
        });
        self.activate(id);
        self.log.event(Event::Device(DeviceInfo {
            name: about.name,
            sm,
            driver_version: about.driver_version,
            multiprocessors: about.multiprocessors,
            emulated: super::is_emulated(),
        }));
        self.prepare_chaos(id)
    }

    pub fn set_limit(&mut self, limit: i32, value: u64) {
        if self.enter_context() {
            self.log.event(Event::Limit { limit, value });
        }
    }

    pub fn primary_context_released(&mut self, device: i32) {
        let primary = self.contexts.all.iter().find(|context| context.is_primary && context.device == device);
        if let Some(handle) = primary.map(|context| context.handle)
            && driver().primary_context_is_active(device) != Ok(true)
        {
            self.forget_context(handle);
        }
    }

    pub fn forget_context(&mut self, handle: Handle) {
        let Some(id) = self.contexts.with_handle(handle).map(|context| context.id) else { return };
        self.forget_results_of(handle);
        self.stop_hash_points();
        self.forget_lists_of(handle);
        self.release_held();
        self.exchanges.forget(id);
        self.arrays.forget_context(id);
        self.unmap_all_of(id);
        self.modules.forget_context(id, handle);
        self.streams.forget_context(id);
        self.contexts.all.retain(|context| context.id != id);
    }

    pub(super) fn context_faulted(&mut self) {
        let id = self.contexts.current().or(self.contexts.active()).map(|context| context.id);
        if let Some(context) = id.and_then(|id| self.contexts.get_mut(id)) {
            context.pages = None;
        }
    }

    /// Reads a context's memory. A fault of the program's can surface here first; the program still gets it
    /// from its own next call.
    pub(super) fn with_pages<T>(
        &mut self,
        id: ContextId,
        action: impl FnOnce(&mut PageReader, &mut Log) -> Result<T, CallError>,
    ) -> Option<T> {
        let handle = self.contexts.get(id).filter(|context| context.pages.is_some())?.handle;
        Context::run(handle, || {
            let result = action(self.contexts.get_mut(id)?.pages.as_mut()?, &mut self.log);
            result.inspect_err(|&error| self.own_call_failed(error)).ok()
        })
    }

    /// The stretches of `pages` that have one owner.
    pub(super) fn by_owner<'a>(&self, pages: &'a [Page]) -> Option<Vec<(ContextId, &'a [Page])>> {
        if let [only] = &self.contexts.all[..] {
            return Some(vec![(only.id, pages)]);
        }
        let owner = |page: &Page| self.contexts.owner_of(page.0);
        pages.chunk_by(|a, b| owner(a) == owner(b)).map(|run| Some((owner(&run[0])?, run))).collect()
    }

    pub(super) fn hash_pages(&mut self, pages: &[Page]) -> Option<Vec<u64>> {
        let mut hashes = Vec::with_capacity(pages.len());
        for (owner, run) in self.by_owner(pages)? {
            hashes.extend(self.with_pages(owner, |reader, _| reader.hash(run))?);
        }
        Some(hashes)
    }

    /// Calls `take` with the address and bytes of each page in turn.
    pub(super) fn read_pages(
        &mut self,
        pages: &[Page],
        mut take: impl FnMut(&mut Log, u64, &[u8]),
    ) -> Option<()> {
        self.by_owner(pages)?.into_iter().try_for_each(|(owner, run)| {
            self.with_pages(owner, |reader, log| reader.read(run, |address, bytes| take(log, address, bytes)))
        })
    }
}
