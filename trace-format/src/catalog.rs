//! What one pass over the events learns. Its size does not depend on the number of launches.

use std::collections::BTreeMap;

use crate::{Context, DeviceInfo, Ending, Event, KernelId, Module, ModuleId, Origin, Program, Rect, SpanSet};

/// The place before an event: how many events, and how many launches, came earlier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub event: u64,
    pub launch: u64,
}

impl Position {
    pub fn pass(&mut self, event: &Event) {
        self.event += 1;
        self.launch += u64::from(matches!(event, Event::Launch(_)));
    }
}

#[derive(Clone, Debug, Default)]
pub struct Catalog {
    pub program: Option<Program>,
    /// Of the first context.
    pub device: Option<DeviceInfo>,
    /// One for each context.
    pub devices: Vec<(Context, DeviceInfo)>,
    pub modules: Vec<Module>,
    pub kernels: Vec<KernelInfo>,
    pub sites: crate::Sites,
    /// The text of source files, by path.
    pub sources: BTreeMap<String, crate::Data>,
    pub cuts: Vec<CutInfo>,
    /// Every address that was ever mapped.
    pub addresses: SpanSet,
    pub allocations: Tally,
    pub copies: Tally,
    pub fills: Tally,
    pub streams: u64,
    /// By call and `CUresult`.
    pub errors: BTreeMap<(String, u32), Gap>,
    pub unsupported: BTreeMap<String, Gap>,
    /// Launches that [`Event::Exchange`] marks.
    pub exchanges: u64,
    /// By kernel: the first [`Event::HostPointer`]'s address, and whether the device could read it.
    pub host_pointers: BTreeMap<KernelId, (u64, bool)>,
    /// The latest [`Event::Context`] and [`Event::Clock`].
    pub context: Option<Context>,
    pub clock: Option<u64>,
    /// The clock at the first of each of `errors`.
    pub error_times: BTreeMap<(String, u32), u64>,
    /// `None` while the program runs, or if the recorder was killed.
    pub ending: Option<Ending>,
    pub end: Position,
}

#[derive(Clone, Debug)]
pub struct KernelInfo {
    pub module: ModuleId,
    pub name: String,
    pub launches: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct CutInfo {
    pub at: Position,
    pub checkpoint: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub count: u64,
    pub bytes: u64,
}

impl Tally {
    fn add(&mut self, rect: Rect) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(rect.size());
    }
}

/// A call that failed or that the trace does not describe: when it first came, and how often.
#[derive(Clone, Copy, Debug)]
pub struct Gap {
    pub first: Position,
    pub count: u64,
}

impl Catalog {
    /// Every identifier in the trace's events is valid here: [`crate::Trace::open`] checks them.
    pub fn kernel(&self, id: KernelId) -> &KernelInfo {
        &self.kernels[id.0 as usize]
    }

    pub fn module(&self, id: ModuleId) -> &Module {
        &self.modules[id.0 as usize]
    }

    /// Takes the next event, unless it refers to something that no earlier event declared.
    pub(crate) fn note(&mut self, event: Event) -> Result<(), &'static str> {
        let (at, mut next) = (self.end, self.end);
        next.pass(&event);
        let unseen = Gap { first: at, count: 0 };
        match event {
            Event::Program(program) => self.program = Some(program),
            Event::Device(device) => {
                self.devices.push((self.context.unwrap_or(Context::FIRST), device.clone()));
                self.device.get_or_insert(device);
            }
            Event::Context(context) => self.context = Some(context),
            Event::Clock(now) => self.clock = Some(now),
            Event::Exchange => self.exchanges += 1,
            Event::HostPointer { kernel, address, readable } => {
                self.kernels.get(kernel.0 as usize).ok_or("a host pointer is for an unknown kernel")?;
                self.host_pointers.entry(kernel).or_insert((address, readable));
            }
            Event::Map { span, .. } => self.addresses.insert(span),
            Event::Allocate { span, .. } => self.allocations.add(span.into()),
            Event::Module(module) => self.modules.push(module),
            Event::Kernel(kernel) => {
                self.modules.get(kernel.module.0 as usize).ok_or("a kernel is in an unknown module")?;
                self.kernels.push(KernelInfo { module: kernel.module, name: kernel.name, launches: 0 });
            }
            Event::KernelAttribute { kernel, .. } => {
                self.kernels.get(kernel.0 as usize).ok_or("an attribute is for an unknown kernel")?;
            }
            Event::Launch(launch) => {
                let kernel = self.kernels.get_mut(launch.kernel.0 as usize);
                kernel.ok_or("a launch is of an unknown kernel")?.launches += 1;
                self.sites.note_launch(launch.kernel);
            }
            Event::Source { path, text } => drop(self.sources.insert(path, text)),
            Event::Caller(caller) => self.sites.note(caller)?,
            Event::Write { to: rect, origin: Origin::Copy(_), .. }
            | Event::Read { from: rect, stream: Some(_), .. }
            | Event::Copy { to: rect, .. } => self.copies.add(rect),
            Event::Fill { to, .. } => self.fills.add(to),
            Event::Order(crate::Order::StreamCreated { .. }) => self.streams += 1,
            Event::Error { call, code } => {
                if let Some(now) = self.clock {
                    self.error_times.entry((call.clone(), code)).or_insert(now);
                }
                self.errors.entry((call, code)).or_insert(unseen).count += 1;
            }
            Event::Unsupported { call } => self.unsupported.entry(call).or_insert(unseen).count += 1,
            Event::Cut(cut) => self.cuts.push(CutInfo { at, checkpoint: cut.checkpoint }),
            Event::End(ending) => self.ending = Some(ending),
            _ => {}
        }
        self.end = next;
        Ok(())
    }
}
