//! Copies and memsets: inputs, outputs, or moves within the recorded state.

use std::borrow::Cow;

use rewarp_driver::abi::{MEMORY_TYPE_ARRAY, Memcpy3D};
use rewarp_trace::{Event, Origin, Rect, StreamId};

use super::Recording;
use super::memory::Place;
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
    /// A copy of one or more layers, each as `(to, from)`.
    pub fn copy(&mut self, layers: &[(Rect, Rect)], stream: StreamId, timing: Timing) {
        let mut host_has_result = false;
        for &(to, from) in layers.iter().filter(|(to, _)| to.size() > 0) {
            if self.managed.holds(to.start) || self.managed.holds(from.start) {
                self.lend_managed();
            }
            match (self.memory.place(to), self.memory.place(from)) {
                (Place::Unrecorded, _) | (_, Place::Unrecorded) => {
                    self.unsupported("a copy to or from unrecorded memory")
                }
                (Place::Device, Place::Device) => self.log.event(Event::Copy { to, from, stream }),
                (Place::Device, Place::Pinned) if self.pinned.is_arriving(from.bounds()) => {
                    self.log.event(Event::Copy { to, from, stream });
                }
                (Place::Device, _) => {
                    self.log.event_with(&gather(from), |data| Event::Write {
                        to,
                        data,
                        origin: Origin::Copy(stream),
                    });
                }
                (Place::Pinned, Place::Device) if timing != Timing::Waited => {
                    self.pinned.expect(to, stream);
                    self.log.event(Event::Copy { to, from, stream });
                }
                (_, Place::Device) if timing == Timing::InGraph => {}
                (_, Place::Device) => {
                    self.log.event_with(&gather(to), |data| Event::Read { from, data, stream: Some(stream) });
                    host_has_result = true;
                }
                _ => {}
            }
        }
        if host_has_result {
            self.host_waited(Some(stream));
        } else if timing == Timing::Waited {
            self.reclaim_managed();
        }
    }

    pub fn strided_copy(&mut self, copy: Memcpy3D, stream: StreamId, timing: Timing) {
        let Memcpy3D { from, to, width, height, depth } = copy;
        if from.memory_type == MEMORY_TYPE_ARRAY || to.memory_type == MEMORY_TYPE_ARRAY {
            return self.unsupported("a copy to or from an array");
        }
        let layer = |side, z| {
            let (start, pitch) = copy.rows(side, z);
            Rect { start, width, height, pitch }
        };
        let layers: Vec<_> = (0..depth).map(|z| (layer(to, z), layer(from, z))).collect();
        self.copy(&layers, stream, timing);
    }

    pub fn fill(&mut self, to: Rect, value: u32, element_size: u8, stream: StreamId) {
        if self.managed.holds(to.start) {
            self.lend_managed();
        }
        match self.memory.place(to) {
            _ if to.size() == 0 => {}
            Place::Device | Place::Pinned => self.log.event(Event::Fill { to, value, element_size, stream }),
            _ => self.unsupported("a memset of unrecorded memory"),
        }
    }
}
