//! What the shim knows of the program, and the events that it makes of that. Each file below adds the
//! methods for one subject.

pub mod copies;
mod cuts;
pub mod graphs;
mod log;
mod managed;
mod memory;
mod modules;
mod pinned;
mod sites;
mod streams;

use rewarp_driver::abi::{CAPTURE_MODE_RELAXED, Handle};
use rewarp_driver::pages::PageReader;
use rewarp_driver::{CallError, Status};
use rewarp_trace::{DeviceInfo, Ending, Event};

use crate::interpose::driver;

/// Set by `rewarp record` when the driver is the emulator.
const EMULATED_VARIABLE: &str = "REWARP_EMULATED";

#[derive(Default)]
pub struct Recording {
    pub graphs: graphs::Graphs,
    pub modules: modules::Modules,
    pub streams: streams::Streams,
    /// Calls that other threads have made and not yet logged.
    pub unlogged_calls: u32,
    log: log::Log,
    context: Option<Context>,
    managed: managed::Regions,
    memory: memory::Memory,
    pinned: pinned::Traffic,
    schedule: cuts::Schedule,
    sites: sites::Sites,
}

/// The one context whose work is recorded: the first that the program used.
struct Context {
    handle: Handle,
    device: i32,
    is_primary: bool,
    sm: u32,
    /// `None` after a fault, when nothing more can be read.
    pages: Option<PageReader>,
}

impl Recording {
    pub fn unsupported(&mut self, call: &str) {
        self.log.event(Event::Unsupported { call: call.into() });
    }

    pub fn error(&mut self, call: &str, status: Status) {
        if let Some(context) = self.context.as_mut().filter(|_| status.is_fault()) {
            context.pages = None;
        }
        self.log.event(Event::Error { call: call.into(), code: status.0 });
    }

    pub fn abandon(&mut self, reason: &str) {
        self.log.event(Event::End(Ending::Abandoned(reason.into())));
        crate::call::stop();
    }

    pub fn set_limit(&mut self, limit: i32, value: u64) {
        if self.enter_context() {
            self.log.event(Event::Limit { limit, value });
        }
    }

    pub fn is_in_context(&self, handle: Handle) -> bool {
        self.context.as_ref().is_some_and(|context| context.handle == handle)
    }

    pub fn primary_context_released(&mut self, device: i32) {
        let is_ours =
            self.context.as_ref().is_some_and(|context| context.is_primary && context.device == device);
        if is_ours && driver().primary_context_is_active(device) != Ok(true) {
            self.forget_context();
        }
    }

    pub fn forget_context(&mut self) {
        self.unmap_everything();
        self.modules.forget_context();
        self.streams.forget_context();
        self.pinned = pinned::Traffic::default();
        self.context = None;
    }

    fn context_is_current(&self) -> bool {
        driver().current_context().is_ok_and(|current| self.is_in_context(current))
    }

    /// Whether the calling thread's work is recorded. If not, the trace gets a mark.
    fn enter_context(&mut self) -> bool {
        let Some(handle) = driver().current_context().ok().filter(|&handle| handle != Handle::NULL) else {
            return false;
        };
        match &self.context {
            Some(context) if context.handle == handle => return true,
            Some(_) => self.unsupported("work in a second context or on a second device"),
            None => match relaxed(|| self.adopt(handle)) {
                Ok(()) => return true,
                Err(error) => self.abandon(&error.to_string()),
            },
        }
        false
    }

    fn adopt(&mut self, handle: Handle) -> Result<(), CallError> {
        let device = driver().current_device()?;
        let about = driver().describe(device)?;
        let (is_primary, pages) = (driver().is_primary_context(handle, device)?, PageReader::new(driver())?);
        self.context = Some(Context { handle, device, is_primary, sm: about.sm, pages: Some(pages) });
        self.log.event(Event::Device(DeviceInfo {
            name: about.name,
            sm: about.sm,
            driver_version: about.driver_version,
            multiprocessors: about.multiprocessors,
            emulated: std::env::var_os(EMULATED_VARIABLE).is_some(),
        }));
        Ok(())
    }

    /// Reads GPU memory. A fault of the program's can surface here first; the program still gets it from
    /// its own next call.
    fn with_pages<T>(
        &mut self,
        action: impl FnOnce(&mut PageReader, &mut log::Log) -> Result<T, CallError>,
    ) -> Option<T> {
        let pages = self.context.as_mut()?.pages.as_mut()?;
        let result = relaxed(|| action(pages, &mut self.log));
        result.inspect_err(|&error| self.own_call_failed(error)).ok()
    }

    fn own_call_failed(&mut self, error: CallError) {
        match error.status {
            Status::DEINITIALIZED => {}
            status if status.is_fault() => self.error("the recorder's check", status),
            _ => self.abandon(&error.to_string()),
        }
    }
}

/// Without this, a call of the shim's own would spoil a stream capture anywhere in the process.
fn relaxed<T>(action: impl FnOnce() -> T) -> T {
    let before = driver().exchange_capture_mode(CAPTURE_MODE_RELAXED);
    let result = action();
    let _ = before.and_then(|mode| driver().exchange_capture_mode(mode));
    result
}
