//! Logs each thread's calls with their answers, for a rerun.

pub(crate) mod arrivals;
mod host_nodes;
mod left;
mod sharers;

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::api_log::{self, ApiLog, Delivery, Destination};
use rewarp_trace::{Event, MemoryKind, Rect, Span, page};

use super::Recording;
use super::graphs::{Work, enabled};
use super::memory::Residence;
use crate::api_log::questions::{self, Answer};
use crate::api_log::{CallArgs, Layer, Role, layers_of, threads};
use crate::call::{Call, with_recording};
use arrivals::Part;
pub use left::Answers;

/// Makes a call through `make`, and logs it.
pub fn record(call: Call, args: CallArgs, make: &dyn Fn() -> Status) -> Status {
    let (mut deliveries, mut has_news) = (Vec::new(), false);
    match args.role {
        Role::HostFunction => {
            with_recording(|it| deliveries = it.before_host_function(call.stream(args.stream())));
        }
        Role::Free | Role::Teardown => drop(with_recording(|it| {
            has_news = args.leaves_memory_to_host() && it.log_last_results(args);
            it.before_release(args.find("address"));
        })),
        Role::Copy | Role::Fill => drop(with_recording(|it| {
            if (it.answers.has_owners() || !it.managed.is_empty())
                && !it.is_capturing(call.stream(args.stream()))
            {
                it.before_copy(args);
            }
        })),
        _ => {}
    }
    let status = make();
    log(call, args, status, deliveries, has_news);
    status
}

fn log(call: Call, args: CallArgs, status: Status, mut deliveries: Vec<Delivery>, had_news: bool) {
    let answer = Answer { status, results: if status.is_ok() { args.results() } else { [0; 2] } };
    let is_repeat =
        args.role == Role::Question && questions::with_own(|own| own.last_answer(args)) == Some(answer);
    // Success may have news for the host, however often it comes.
    let is_logged = (status.is_ok() || !is_repeat)
        && (status.is_fault() || args.role != Role::Other)
        && with_recording(|recording| {
            let stream = call.stream(args.stream());
            if args.role.is_work() && recording.is_capturing(stream) {
                return false;
            }
            let layers = if args.role == Role::Copy && status.is_ok() { args.layers() } else { Vec::new() };
            recording.collect_arrivals();
            layers.iter().for_each(|layer| recording.note_copy_to_managed(layer));
            match args.role {
                Role::Copy if args.find("stream").is_some() => {
                    let places = recording.late_results(&layers, args.delivers_late());
                    deliveries = recording.expect_arrivals(places, stream);
                }
                Role::Graph if status.is_ok() => {
                    deliveries = recording.expect_graph(args.handle("exec"), stream)
                }
                _ => {}
            }
            recording.look_at_shared(args.role == Role::Wait);
            let late = (!args.role.has_host_functions()).then_some(&mut deliveries);
            let has_news = recording.log_changed_pages(late) || had_news;
            if !has_news && (is_repeat || !args.role.is_matched() && !status.is_fault()) {
                return false;
            }
            let repeats = questions::with_own(|own| own.note(args, answer));
            if repeats > 0 {
                recording.log.event(Event::ApiLog(ApiLog::Repeats(repeats)));
            }
            recording.log.event(Event::ApiLog(ApiLog::Call(api_log::Call {
                function: args.function.into(),
                request: args.request(&layers),
                status: status.0,
                results: answer.results,
                deliveries,
            })));
            true
        }) == Some(true);
    if is_repeat && !is_logged {
        questions::with_own(|own| own.repeats += 1);
    }
}

impl Recording {
    pub fn captures(&self, stream: Handle) -> bool {
        self.is_capturing(stream)
    }

    /// Whether the span is in pinned or managed memory.
    pub fn is_shared_with_host(&self, span: Span) -> bool {
        matches!(self.memory.region_at(span.start),
            Some((region, MemoryKind::Pinned | MemoryKind::Managed)) if region.covers(span))
    }

    pub fn is_managed(&self, address: u64) -> bool {
        self.managed.holds(address)
    }

    pub fn is_known_device_memory(&self, end: Rect) -> bool {
        let is_other_region = self
            .memory
            .region_at(end.start)
            .is_some_and(|(_, kind)| ![MemoryKind::Pinned, MemoryKind::Managed].contains(&kind));
        end.start == 0 || is_other_region || self.memory.has_blocks(Span::new(end.start, 1))
    }

    /// Whether the host can read and write this end of a copy.
    pub fn is_on_host(&self, end: Rect) -> bool {
        end.start != 0 && (self.is_shared_with_host(end.bounds()) || self.is_pageable(end))
    }

    /// What a launch of `exec` does, in the order in which it is logged. A conditional node stands for the copies
    /// that it may make.
    pub fn work_of_graph(&self, exec: Handle) -> Vec<&Work> {
        fn add<'a>(work: &'a Work, is_sure: bool, all: &mut Vec<&'a Work>) {
            match work {
                Work::Conditional(it) => {
                    it.bodies.iter().flat_map(|body| enabled(body)).for_each(|work| add(work, false, all));
                }
                _ if is_sure || matches!(work, Work::Copy(_)) => all.push(work),
                _ => {}
            }
        }
        let mut all = Vec::new();
        enabled(self.graphs.steps(exec)).into_iter().for_each(|work| add(work, true, &mut all));
        all
    }

    /// Managed memory is hashed after the driver has had the copy, so its result may pass for the host's own.
    fn note_copy_to_managed(&mut self, &Layer { to, from }: &Layer) {
        if self.is_managed(to.start) && (from.start == 0 || !self.is_pageable(from)) {
            self.answers.changed(to.bounds().pieces(page::SIZE));
        }
    }

    /// Whether a copy's result reaches the host after its call. `is_late` if even one to pageable memory does.
    fn is_late_result(&self, to: Rect, is_late: bool) -> bool {
        to.size() > 0
            && match self.memory.place(to) {
                Residence::Pinned => true,
                Residence::Pageable => is_late && to.start != 0,
                Residence::Device | Residence::Unrecorded => false,
            }
    }

    fn late_results(&self, layers: &[Layer], is_late: bool) -> Vec<Part> {
        let awaited = (0..).zip(layers).filter(|(_, layer)| self.is_late_result(layer.to, is_late));
        awaited.map(|(index, layer)| Part::new(Destination::OfCopy(index), layer.to)).collect()
    }

    /// A copy's result is taken as the next host node finds it, if there is one.
    fn expect_graph(&mut self, exec: Handle, stream: Handle) -> Vec<Delivery> {
        let nodes = self.answers.launched_nodes.remove(&threads::current()).unwrap_or_default();
        let (mut parts, mut copies, mut functions) = (Vec::new(), 0, 0);
        for work in self.work_of_graph(exec) {
            functions += usize::from(matches!(work, Work::HostFunction(_)));
            let &Work::Copy(copy) = work else { continue };
            for Layer { to, .. } in layers_of(copy) {
                if self.is_late_result(to, true) {
                    let readings = nodes.get(functions).map_or(&[][..], |node| &node.copies);
                    let in_turn = readings.iter().find(|reading| reading.rows() == to).cloned();
                    parts.push(Part { in_turn, ..Part::new(Destination::OfCopy(copies), to) });
                }
                copies += 1;
            }
        }
        let before = |index: usize, rows: Rect| {
            Part::new(Destination::BeforeNode { index: index as u32, address: rows.start }, rows)
        };
        for (index, node) in nodes.iter().enumerate() {
            parts.extend(
                node.regions.iter().map(|it| Part { in_turn: Some(it.clone()), ..before(index, it.rows()) }),
            );
        }
        if functions > 0 {
            parts.extend(self.regions_for_function().into_iter().map(|it| before(functions, it.into())));
        }
        let deliveries = self.expect_arrivals(parts, stream);
        if functions > 0 {
            self.read_arrivals_in_turn();
        }
        deliveries
    }

    /// The function sees the results of all earlier work, and the host may never wait for them.
    fn before_host_function(&mut self, stream: Handle) -> Vec<Delivery> {
        if self.is_capturing(stream) {
            return Vec::new();
        }
        let regions = self.regions_for_function().into_iter();
        let parts = regions.map(|it| Part::new(Destination::Address(it.start), it.into())).collect();
        let deliveries = self.expect_arrivals(parts, stream);
        self.read_arrivals_in_turn();
        deliveries
    }
}
