//! Copies and memsets: inputs, outputs, or moves within the recorded state.

use std::borrow::Cow;

use rewarp_driver::abi::{Handle, MemsetNode};
use rewarp_trace::{Concurrency, Event, Order, Origin, StreamId};

use super::Recording;
use crate::api_log::Returns;
use crate::host::memory::Rows;
use crate::host::transfer::{Layer, Transfer};
use crate::state::gpu::Awaited;
use crate::state::graphs::rows;
use crate::state::memory::Residence;

/// When a copy to the host has arrived.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// When the call returns.
    Waited,
    /// Later, if it is to pinned memory. One to pageable memory has finished when the call returns.
    Queued,
    /// Later in every case.
    Late,
    /// Likewise: it is in a graph that the driver gets next.
    BeforeGraph,
}

impl Timing {
    fn is_late(self) -> bool {
        matches!(self, Timing::Late | Timing::BeforeGraph)
    }
}

impl Recording {
    /// [`Recording::begin_turn`] for a call that lets go of the lock.
    pub fn begin_copy(&mut self, handle: Handle) -> Option<StreamId> {
        let stream = self.working_stream(handle)?;
        self.begin_turn(stream, &[]);
        self.timeline().suspend_turn()
    }

    pub fn before_waited_copy(&mut self, transfer: &Transfer) {
        self.memory.note_destination(transfer.layers().next().map(|it| *it.to).filter(|to| to.start != 0));
    }

    pub fn copies(&mut self, transfers: &[Transfer], stream: StreamId, returns: Returns) {
        for &transfer in transfers {
            let is_pageable = |it: Layer| self.memory.is_pageable(*it.to);
            let timing = match returns {
                Returns::WhenDone => Timing::Waited,
                Returns::AtOnce if transfer.layers().next().is_some_and(is_pageable) => Timing::Late,
                _ => Timing::Queued,
            };
            self.copy(transfer, stream, timing);
        }
    }

    pub(super) fn copy(&mut self, transfer: Transfer, stream: StreamId, timing: Timing) {
        let Some(layers) = self.layers(transfer) else {
            return self.log.unsupported("a copy to or from an array that is not recorded");
        };
        let mut host_has_result = false;
        for layer in layers.into_iter().filter(|it| it.to.size() > 0) {
            let (to, from) = (*layer.to, *layer.from);
            if !timing.is_late() {
                self.inputs().supply_copy(to, from, stream);
            }
            self.inputs().before_writing(to);
            for region in [to, from].map(|end| self.memory.pinned_at(end.start)).into_iter().flatten() {
                self.inputs().expose(region.start, |it| it.is_copied = true);
            }
            match (self.memory.place(to), self.memory.place(from)) {
                (Residence::Unrecorded, _) | (_, Residence::Unrecorded) => {
                    self.log.unsupported("a copy to or from unrecorded memory")
                }
                (Residence::Device, Residence::Device) => {
                    self.inputs().work(stream, Event::Copy { to, from, stream })
                }
                // The host does not have these bytes yet.
                (Residence::Device, Residence::Pinned)
                    if self.inputs.downloads.is_arriving(from.bounds())
                        || self.inputs.watched.is_lent(from.start) =>
                {
                    self.inputs().work(stream, Event::Copy { to, from, stream });
                }
                (Residence::Device, Residence::Pinned)
                    if timing == Timing::Queued && self.inputs().waits_for_host(stream) =>
                {
                    self.inputs().input_in_turn(layer.from, to, Origin::Copy(stream), stream);
                }
                (Residence::Device, source) => {
                    let (bytes, origin) = (self.input(layer.from, stream, timing), Origin::Copy(stream));
                    self.inputs().note_pointers(to.bounds(), &bytes);
                    let pinned_source = (source == Residence::Pinned).then_some(from.start);
                    if timing != Timing::Waited && self.inputs.held.is_empty() {
                        self.log.event(Event::Concurrency(Concurrency::Queued { pinned_source }));
                    }
                    self.inputs().work_with(stream, &bytes, |data| Event::Write { to, data, origin });
                    let is_in_graph = timing == Timing::BeforeGraph;
                    let can_watch = timing == Timing::Queued && self.memory.is_on_device(to) || is_in_graph;
                    if source == Residence::Pinned && can_watch {
                        self.timeline().watch_delivery(to, from, &bytes, stream, is_in_graph);
                    }
                }
                (Residence::Pinned, Residence::Device) if timing != Timing::Waited => {
                    self.inputs.downloads.expect(to, stream);
                    self.inputs().work(stream, Event::Copy { to, from, stream });
                }
                (_, Residence::Device) if timing.is_late() => {}
                (_, Residence::Device) => {
                    self.inputs().release_held_for(stream);
                    self.inputs().finish_exchanges();
                    self.inputs().log_output(from, &layer.to.bytes(), Some(stream));
                    host_has_result = true;
                }
                _ => {}
            }
        }
        self.memory.note_destination(None);
        if !timing.is_late() {
            self.work_queued();
        }
        if host_has_result {
            self.timeline().follow_order(Order::StreamFinished(stream));
            self.host_waited(Awaited::Stream(stream));
        } else if timing == Timing::Waited {
            self.timeline().check_sources(None);
            self.inputs().reclaim_managed();
        }
    }

    /// What a copy takes from the host.
    fn input(&mut self, from: Rows, stream: StreamId, timing: Timing) -> Cow<'static, [u8]> {
        if let Some(left) = self.inputs.host_functions.left_in(*from).filter(|_| timing.is_late()) {
            return left.to_vec().into();
        }
        if timing == Timing::Queued && self.memory.place(*from) == Residence::Pinned {
            self.inputs().await_host_functions(stream);
        }
        from.bytes()
    }

    /// `None` if an end is in an array that is not recorded.
    pub(super) fn layers(&mut self, transfer: Transfer) -> Option<Vec<Layer>> {
        Some(
            transfer.in_shadows(|end, is_written| self.arrays.in_shadow(end, is_written))?.layers().collect(),
        )
    }

    pub fn fill(&mut self, fill: MemsetNode, stream: StreamId, timing: Timing) {
        let (to, value, element_size) = (rows(fill), fill.value, fill.element_size as u8);
        if to.size() == 0 {
            return;
        }
        if !timing.is_late() && self.inputs.managed.holds(to.start) {
            self.inputs().supply_copy(to, to, stream);
        }
        self.inputs().before_writing(to);
        match self.memory.place(to) {
            Residence::Device | Residence::Pinned => {
                self.inputs().work(stream, Event::Fill { to, value, element_size, stream })
            }
            _ => self.log.unsupported("a memset of unrecorded memory"),
        }
        if !timing.is_late() {
            self.work_queued();
        }
    }
}
