//! Stream memory operations. A stream can wait for a value that only a later call stores, so the order of
//! the calls is then not one in which the work could run. The events of such a stream are held back until
//! that value is stored, or the host has seen the stream get past it. Where it is the host that ends the wait,
//! the inputs of such work are read when the stream gets there.

use std::collections::{HashMap, VecDeque};

use rewarp_driver::abi::MemOp;
use rewarp_trace::{
    Caller, Concurrency, ContextId, CudaEventId, Data, Event, Order, Origin, Rect, Span, StreamId,
};

use super::Inputs;
use crate::host::callback::Reading;
use crate::host::memory::Rows;
use crate::state::memory::Residence;

/// Past either, all that is held is logged.
const MAX_HELD: usize = 4096;
const MAX_HELD_BYTES: usize = 64 << 20;
const MAX_VALUES: usize = 4096;

#[derive(Default)]
pub struct Held {
    /// In the order of the calls.
    entries: VecDeque<(StreamId, Entry)>,
    bytes: usize,
    /// The last value that a memory operation stored at each address, as far as the log has got.
    values: HashMap<u64, u64>,
}

enum Entry {
    Wait(MemOp),
    Store(MemOp),
    Input { bytes: Reading, to: Rect, origin: Origin },
    Work { event: Box<Event>, context: Option<ContextId>, caller: Vec<Caller> },
}

impl Entry {
    fn order(&self) -> Option<Order> {
        let Entry::Work { event, .. } = self else { return None };
        if let Event::Order(order) = **event { Some(order) } else { None }
    }

    fn records(&self, wanted: CudaEventId) -> bool {
        matches!(self.order(), Some(Order::CudaEventRecorded { cuda_event, .. }) if cuda_event == wanted)
    }
}

impl Held {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn holds(&self, stream: StreamId) -> bool {
        self.entries.iter().any(|(held, _)| *held == stream)
    }

    /// The first entry that nothing held comes before.
    fn first_ready(&self) -> Option<usize> {
        let mut blocked = Vec::new();
        self.entries.iter().enumerate().position(|(index, (stream, entry))| {
            let is_ready = !blocked.contains(stream)
                && match (entry, entry.order()) {
                    (Entry::Wait(wait), _) => {
                        self.values.get(&wait.address).is_some_and(|&it| wait.is_met_by(it))
                    }
                    (_, Some(Order::StreamWaits { cuda_event, .. })) => {
                        !self.entries.range(..index).any(|(_, earlier)| earlier.records(cuda_event))
                    }
                    _ => true,
                };
            blocked.extend((!blocked.contains(stream)).then_some(*stream));
            is_ready
        })
    }
}

impl Inputs<'_> {
    /// Logs what a stream was given to do.
    pub fn work(&mut self, stream: StreamId, event: Event) {
        if self.state.held.is_empty() {
            return self.log.event(event);
        }
        if let Event::Launch(launch) = &event {
            self.log.event(Event::ApiLog(rewarp_trace::api_log::ApiLog::Held(launch.clone())));
        }
        let caller = if matches!(event, Event::Launch(_)) { self.sites.in_force() } else { Vec::new() };
        let context = self.gpu.contexts.active().map(|context| context.id);
        self.hold(stream, Entry::Work { event: Box::new(event), context, caller });
    }

    /// [`Inputs::work`] for an event with bulk bytes.
    pub fn work_with(&mut self, stream: StreamId, bytes: &[u8], make: impl FnOnce(Data) -> Event) {
        if self.state.held.holds(stream) {
            self.state.held.bytes += bytes.len();
            self.work(stream, make(Data::Inline(bytes.to_vec())));
        } else {
            self.log.event_with(bytes, make);
        }
    }

    /// Whether the stream is held by a wait on memory that the host can store to.
    pub fn waits_for_host(&self, stream: StreamId) -> bool {
        let is_the_hosts =
            |address| self.memory.pinned_at(address).is_some() || self.memory.is_managed(address);
        let mut own = self.state.held.entries.iter().filter(|(held, _)| *held == stream);
        own.any(|(_, entry)| matches!(entry, Entry::Wait(wait) if is_the_hosts(wait.address)))
    }

    /// Logs a store to `to` of what the pinned memory at `from` holds when the stream gets this far.
    pub fn input_in_turn(&mut self, from: Rows, to: Rect, origin: Origin, stream: StreamId) {
        let fits = self.state.held.bytes + from.size() as usize <= MAX_HELD_BYTES;
        match fits.then(|| self.gpu.read_in_turn(from, stream)).flatten() {
            Some(bytes) => {
                self.state.held.bytes += from.size() as usize;
                self.hold(stream, Entry::Input { bytes, to, origin });
            }
            None => self.log.unsupported("the pinned inputs of work that waits for the host"),
        }
    }

    pub fn memory_operations(&mut self, operations: &[MemOp], stream: StreamId) {
        self.timeline.turns.bury(stream);
        self.timeline.deliveries.forget_sources();
        for &operation in operations {
            match operation.kind {
                MemOp::WAIT_32 | MemOp::WAIT_64 => self.hold(stream, Entry::Wait(operation)),
                MemOp::WRITE_32 | MemOp::WRITE_64 => {
                    self.before_writing(Span::new(operation.address, operation.width() as u64).into());
                    self.hold(stream, Entry::Store(operation));
                }
                MemOp::FLUSH | MemOp::BARRIER => {}
                _ => self.log.unsupported("a stream memory operation of an unknown kind"),
            }
        }
    }

    fn hold(&mut self, stream: StreamId, entry: Entry) {
        self.state.held.entries.push_back((stream, entry));
        let is_full = self.state.held.entries.len() > MAX_HELD || self.state.held.bytes > MAX_HELD_BYTES;
        self.release_while(|_| is_full);
    }

    pub fn release_held(&mut self) {
        self.release_while(|_| true);
    }

    /// The host has seen `stream` finish.
    pub fn release_held_for(&mut self, stream: StreamId) {
        self.release_while(|held| held.holds(stream));
    }

    pub fn release_held_up_to(&mut self, cuda_event: CudaEventId) {
        self.release_while(|held| held.entries.iter().any(|(_, entry)| entry.records(cuda_event)));
    }

    /// Logs all that is ready. While `insists`, the oldest wait counts as ended, by a kernel or by the host.
    fn release_while(&mut self, insists: impl Fn(&Held) -> bool) {
        // The host may have ended the wait with a store to managed memory, after others that the work reads.
        self.log_journal();
        self.log.is_catching_up = true;
        while let Some(index) =
            self.state.held.first_ready().or_else(|| insists(&self.state.held).then_some(0))
        {
            match self.state.held.entries.remove(index) {
                None => break,
                Some((stream, Entry::Wait(_))) => {
                    self.log.event(Event::Concurrency(Concurrency::Joined(stream)))
                }
                Some((stream, Entry::Store(store))) => self.log_store(store, stream),
                Some((_, Entry::Input { bytes, to, origin })) => {
                    self.before_writing(to);
                    self.log.event_with(bytes.now(), |data| Event::Write { to, data, origin });
                }
                Some((_, Entry::Work { event, context, caller })) => self.log_held(*event, context, caller),
            }
        }
        self.log.is_catching_up = false;
        if self.state.held.is_empty() {
            self.state.held.bytes = 0;
        }
    }

    fn log_store(&mut self, store: MemOp, stream: StreamId) {
        if self.state.held.values.len() == MAX_VALUES {
            self.state.held.values.clear();
        }
        self.state.held.values.insert(store.address, store.value);
        let to = Span::new(store.address, store.width() as u64).into();
        if matches!(self.memory.place(to), Residence::Device | Residence::Pinned) {
            let data = Data::Inline(store.value.to_le_bytes()[..store.width()].to_vec());
            self.log.event(Event::Concurrency(Concurrency::Queued { pinned_source: None }));
            self.log.event(Event::Write { to, data, origin: Origin::Copy(stream) });
        } else {
            self.log.unsupported("a stream's store to unrecorded memory");
        }
    }

    fn log_held(&mut self, mut event: Event, context: Option<ContextId>, caller: Vec<Caller>) {
        let (active, in_force) = (self.gpu.contexts.active().map(|it| it.id), self.sites.in_force());
        let is_elsewhere = !caller.is_empty() && caller != in_force;
        context.inspect(|&id| self.gpu.activate(id, self.log));
        caller.into_iter().filter(|_| is_elsewhere).for_each(|it| self.log.event(Event::Caller(it)));
        match event.data_mut().map(std::mem::take) {
            Some(Data::Inline(bytes)) => self.log.event_with(&bytes, |data| {
                if let Some(place) = event.data_mut() {
                    *place = data;
                }
                event
            }),
            _ => self.log.event(event),
        }
        in_force.into_iter().filter(|_| is_elsewhere).for_each(|it| self.log.event(Event::Caller(it)));
        active.inspect(|&id| self.gpu.activate(id, self.log));
    }
}
