//! Logs each thread's calls with their answers, for a rerun.

mod left;

use rewarp_driver::Status;
use rewarp_driver::abi::Handle;
use rewarp_trace::dialogue::{self, Delivery, Destination, Dialogue};
use rewarp_trace::{Event, MemoryKind, Rect, Span, page};

use super::Recording;
use super::graphs::{Work, enabled};
use super::memory::Place;
use crate::call::{Call, with_recording};
use crate::dialogue::questions::{self, Answer};
use crate::dialogue::{Asked, Layer, Role, layers_of};
pub use left::Answers;

/// Makes a call through `make`, and logs it.
pub fn record(call: Call, asked: Asked, make: &dyn Fn() -> Status) -> Status {
    let mut deliveries = Vec::new();
    match asked.role {
        Role::HostFunction => {
            with_recording(|it| deliveries = it.before_host_function(call.stream(asked.stream())));
        }
        Role::Free | Role::Teardown => drop(with_recording(|it| it.before_release(asked.find("address")))),
        _ => {}
    }
    let status = make();
    log(call, asked, status, deliveries);
    status
}

fn log(call: Call, asked: Asked, status: Status, mut deliveries: Vec<Delivery>) {
    let answer = Answer { status, results: if status.is_ok() { asked.results() } else { [0; 2] } };
    let is_repeat =
        asked.role == Role::Question && questions::with_own(|own| own.last_answer(asked)) == Some(answer);
    // Success may have news for the host, however often it comes.
    let is_logged = (status.is_ok() || !is_repeat)
        && (status.is_fault() || asked.role != Role::Other)
        && with_recording(|recording| {
            let stream = call.stream(asked.stream());
            if asked.role.is_work() && recording.is_capturing(stream) {
                return false;
            }
            let layers = if asked.role == Role::Copy && status.is_ok() { asked.layers() } else { Vec::new() };
            recording.collect_arrivals();
            layers.iter().for_each(|layer| recording.note_copy_to_managed(layer));
            match asked.role {
                Role::Copy if asked.find("stream").is_some() => {
                    deliveries = recording.expect_copies(&layers, stream, asked.delivers_late());
                }
                Role::Graph if status.is_ok() => {
                    deliveries = recording.expect_graph(asked.handle("exec"), stream)
                }
                _ => {}
            }
            let has_news =
                recording.log_changed_pages((!asked.role.has_host_functions()).then_some(&mut deliveries));
            if !has_news && (is_repeat || !asked.role.is_matched() && !status.is_fault()) {
                return false;
            }
            let repeats = questions::with_own(|own| own.note(asked, answer));
            if repeats > 0 {
                recording.log.event(Event::Dialogue(Dialogue::Repeats(repeats)));
            }
            recording.log.event(Event::Dialogue(Dialogue::Call(dialogue::Call {
                function: asked.function.into(),
                request: asked.request(&layers),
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

    /// `is_late` if even a copy to pageable memory goes on after the call.
    fn expect_copies(&mut self, layers: &[Layer], stream: Handle, is_late: bool) -> Vec<Delivery> {
        let is_awaited = |to: Rect| match self.memory.place(to) {
            Place::Pinned => true,
            Place::Pageable => is_late && to.start != 0,
            Place::Device | Place::Unrecorded => false,
        };
        let awaited = (0..).zip(layers).filter(|(_, layer)| layer.to.size() > 0 && is_awaited(layer.to));
        let awaited: Vec<_> = awaited.map(|(index, layer)| (Destination::OfCopy(index), layer.to)).collect();
        self.expect_arrivals(awaited, stream)
    }

    fn expect_graph(&mut self, exec: Handle, stream: Handle) -> Vec<Delivery> {
        let (mut layers, mut has_host_function) = (Vec::new(), false);
        for work in self.work_of_graph(exec) {
            match *work {
                Work::Copy(copy) => layers.extend(layers_of(copy)),
                Work::HostFunction(_) => has_host_function = true,
                _ => {}
            }
        }
        let mut deliveries = self.expect_copies(&layers, stream, true);
        if has_host_function {
            deliveries.extend(self.before_host_function(stream));
        }
        deliveries
    }

    /// The function sees the results of all earlier work, and the host may never wait for them.
    fn before_host_function(&mut self, stream: Handle) -> Vec<Delivery> {
        if self.is_capturing(stream) {
            return Vec::new();
        }
        let regions =
            self.small_regions_in_use().map(|it| (Destination::Address(it.start), it.into())).collect();
        let deliveries = self.expect_arrivals(regions, stream);
        self.read_arrivals_in_turn();
        deliveries
    }
}
