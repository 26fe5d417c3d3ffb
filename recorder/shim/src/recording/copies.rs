//! Copies and memsets: inputs, outputs, or moves within the recorded state.

use std::borrow::Cow;

use rewarp_driver::abi::Memcpy3D;
use rewarp_trace::{Concurrency, Event, MemoryKind, Order, Origin, Rect, Span, StreamId};

use super::Recording;
use super::memory::Residence;
use super::streams::Awaited;
use crate::host;

/// When a copy to the host has arrived.
#[derive(Clone, Copy, PartialEq)]
pub enum Timing {
    /// When the call returns.
    Waited,
    /// Later, if it is to pinned memory. One to pageable memory has finished when the call returns.
    Queued,
    /// Later in every case.
    InGraph,
}

/// The rows of host memory, one after the other.
pub fn gather(rect: Rect) -> Cow<'static, [u8]> {
    match rect.contiguous() {
        Some(span) => host::bytes(span).into(),
        None => rect.rows().map(host::bytes).collect::<Vec<_>>().concat().into(),
    }
}

impl Recording {
    pub fn before_waited_copy(&mut self, to: Rect) {
        self.memory.note_destination(Some(to));
    }

    /// A copy of one or more layers, each as `(to, from)`.
    pub fn copy(&mut self, layers: &[(Rect, Rect)], stream: StreamId, timing: Timing) {
        let mut host_has_result = false;
        for &(to, from) in layers.iter().filter(|(to, _)| to.size() > 0) {
            if timing != Timing::InGraph {
                self.supply_copy(to, from, stream);
            }
            self.before_writing(to);
            for region in [to, from].map(|end| self.memory.pinned_at(end.start)).into_iter().flatten() {
                self.expose(region.start, |it| it.is_copied = true);
            }
            match (self.memory.place(to), self.memory.place(from)) {
                (Residence::Unrecorded, _) | (_, Residence::Unrecorded) => {
                    self.unsupported("a copy to or from unrecorded memory")
                }
                (Residence::Device, Residence::Device) => self.work(stream, Event::Copy { to, from, stream }),
                // The host does not have these bytes yet.
                (Residence::Device, Residence::Pinned)
                    if self.pinned.is_arriving(from.bounds()) || self.watched.is_lent(from.start) =>
                {
                    self.work(stream, Event::Copy { to, from, stream });
                }
                (Residence::Device, Residence::Pinned)
                    if timing == Timing::Queued && self.waits_for_host(stream) =>
                {
                    self.input_in_turn(from, to, Origin::Copy(stream), stream);
                }
                (Residence::Device, source) => {
                    let (bytes, origin) = (self.input(from, stream, timing), Origin::Copy(stream));
                    self.note_pointers(to.bounds(), &bytes);
                    let pinned_source = (source == Residence::Pinned).then_some(from.start);
                    if timing != Timing::Waited && self.held.is_empty() {
                        self.log.event(Event::Concurrency(Concurrency::Queued { pinned_source }));
                    }
                    self.work_with(stream, &bytes, |data| Event::Write { to, data, origin });
                    let can_watch =
                        timing == Timing::Queued && self.is_on_device(to) || self.graphs.is_about_to_launch;
                    if source == Residence::Pinned && can_watch {
                        self.watch_delivery(to, from, &bytes, stream);
                    }
                }
                (Residence::Pinned, Residence::Device) if timing != Timing::Waited => {
                    self.pinned.expect(to, stream);
                    self.work(stream, Event::Copy { to, from, stream });
                }
                (_, Residence::Device) if timing == Timing::InGraph => {}
                (_, Residence::Device) => {
                    self.release_held_for(stream);
                    self.finish_exchanges();
                    self.log_output(from, &gather(to), Some(stream));
                    host_has_result = true;
                }
                _ => {}
            }
        }
        self.memory.note_destination(None);
        if timing != Timing::InGraph {
            self.work_queued();
        }
        if host_has_result {
            self.follow_order(Order::StreamFinished(stream));
            self.host_waited(Awaited::Stream(stream));
        } else if timing == Timing::Waited {
            self.check_sources(None);
            self.reclaim_managed();
        }
    }

    /// What a copy takes from the host.
    fn input(&mut self, from: Rect, stream: StreamId, timing: Timing) -> Cow<'static, [u8]> {
        if timing == Timing::InGraph && self.host_functions.left_in(from.bounds()).is_some() {
            return from
                .rows()
                .filter_map(|row| self.host_functions.left_in(row))
                .collect::<Vec<_>>()
                .concat()
                .into();
        }
        if timing == Timing::Queued && self.memory.place(from) == Residence::Pinned {
            self.await_host_functions(stream);
        }
        gather(from)
    }

    /// Unlike an array's shadow, or managed memory.
    fn is_on_device(&self, rect: Rect) -> bool {
        self.memory.region_at(rect.start).is_none_or(|(_, kind)| kind == MemoryKind::Variable)
    }

    pub fn is_pageable(&self, rect: Rect) -> bool {
        self.memory.place(rect) == Residence::Pageable
    }

    /// The regions whose contents replay needs for a copy.
    pub(super) fn add_needs_of_copy(&self, to: Rect, from: Rect, regions: &mut Vec<Span>) {
        let lent = self.memory.pinned_at(from.start).filter(|_| self.watched.is_lent(from.start));
        let (shared, managed) =
            (self.watched.shared_at(from.start), [to, from].map(|it| self.managed.at(it.start)));
        for region in [lent, shared].into_iter().chain(managed).flatten() {
            regions.extend((!regions.contains(&region)).then_some(region));
        }
    }

    fn supply_copy(&mut self, to: Rect, from: Rect, stream: StreamId) {
        let mut regions = Vec::new();
        self.add_needs_of_copy(to, from, &mut regions);
        if !regions.is_empty() && self.await_host_functions(stream) {
            self.managed.host_had_a_turn();
        }
        for region in regions {
            if self.managed.holds(region.start) {
                self.lend_managed();
                self.reach_managed(region, stream);
            } else {
                self.lend(region, stream);
            }
        }
    }

    /// Replay's memory is about to change here, with no launch.
    pub(super) fn before_writing(&mut self, to: Rect) {
        self.watched.forget_contents_of(to.bounds());
        self.exchanges.forget_contents_of(to.bounds());
        self.streams.deliveries.forget_sources_in(to.bounds());
    }

    /// Each layer as `(to, from)`. `None` if an end is in an array that is not recorded.
    pub(super) fn layers(&mut self, mut copy: Memcpy3D) -> Option<Vec<(Rect, Rect)>> {
        (copy.to, copy.from) =
            (self.arrays.in_shadow(copy.to, true)?, self.arrays.in_shadow(copy.from, false)?);
        let layer = |side, z| {
            let (start, pitch) = copy.rows(side, z);
            Rect { start, width: copy.width, height: copy.height, pitch }
        };
        Some((0..copy.depth).map(|z| (layer(copy.to, z), layer(copy.from, z))).collect())
    }

    pub fn strided_copy(&mut self, copy: Memcpy3D, stream: StreamId, timing: Timing) {
        match self.layers(copy) {
            Some(layers) => self.copy(&layers, stream, timing),
            None => self.unsupported("a copy to or from an array that is not recorded"),
        }
    }

    pub fn fill(&mut self, to: Rect, value: u32, element_size: u8, stream: StreamId, timing: Timing) {
        if to.size() == 0 {
            return;
        }
        if timing != Timing::InGraph && self.managed.holds(to.start) {
            self.supply_copy(to, to, stream);
        }
        self.before_writing(to);
        match self.memory.place(to) {
            Residence::Device | Residence::Pinned => {
                self.work(stream, Event::Fill { to, value, element_size, stream })
            }
            _ => self.unsupported("a memset of unrecorded memory"),
        }
        if timing != Timing::InGraph {
            self.work_queued();
        }
    }
}
