//! Gives the host what the GPU gave it. A copy's result comes as soon as its stream allows, as if the GPU took no
//! time. What kernels left in pinned and managed memory comes at the call at which the recorder found it.

use std::collections::HashSet;

use rewarp_driver::abi::{Handle, MemOp, MemsetNode};
use rewarp_driver::addresses::MANAGED_VARIABLES;
use rewarp_trace::dialogue::{Delivery, Destination, HostThread, Request};
use rewarp_trace::{Data, Rect, Span};

use super::compare::{Difference, Now};
use super::matching::Matched;
use super::process::{self, Stop};
use super::script::{Before, Left};
use super::{Rerun, ask, memory};
use crate::host;
use crate::recording::graphs::rows;

/// Each is at the same address in every run.
const VARIABLES: Span = Span::new(MANAGED_VARIABLES, 1 << 36);

/// Stores to the host's memory, to be made in a stream's turn.
pub type Stores = Vec<(Rect, Vec<u8>)>;

/// With no lock held: the driver waits if its queue is full.
pub fn store_in_turn(stores: Stores, stream: Handle, has_host_functions: bool) {
    let is_queued = has_host_functions && !stores.is_empty();
    let store = move || stores.iter().for_each(|(to, bytes)| memory::store(*to, bytes));
    if is_queued { memory::queue(stream, Box::new(store)) } else { store() }
}

pub fn of_fill(fill: MemsetNode) -> Result<Stores, Stop> {
    let (to, element) = (rows(fill), fill.value.to_le_bytes().into_iter().take(fill.element_size as usize));
    let is_seen = ask(|it| it.is_shared_with_host(to.bounds()))?;
    Ok(is_seen.then(|| (to, element.cycle().take(to.size() as usize).collect())).into_iter().collect())
}

/// A stream that waits for a value goes straight on.
pub fn of_operations(operations: &[MemOp]) -> Result<Stores, Stop> {
    let writes = operations.iter().filter(|it| [MemOp::WRITE_32, MemOp::WRITE_64].contains(&it.kind));
    let stores = writes
        .map(|it| (Span::new(it.address, it.width() as u64), it.value.to_le_bytes()[..it.width()].to_vec()));
    ask(|recording| {
        stores.filter(|it| recording.is_shared_with_host(it.0)).map(|(to, it)| (to.into(), it)).collect()
    })
}

impl Rerun {
    /// `data` as it belongs at `to`.
    pub(super) fn bytes_for(&self, to: Rect, data: &Data, event: u64) -> Result<Vec<u8>, Stop> {
        if data.size() != to.size() {
            return Err(Stop::error("the trace has a copy's result with another size than the copy"));
        }
        let mut bytes = self.trace.bytes(data)?;
        self.addresses.relocate(&mut bytes, to.start, event);
        Ok(bytes)
    }

    /// Where these recorded bytes of pinned or managed memory are now.
    fn live_span(&self, address: u64, data: &Data, event: u64) -> Result<Option<Span>, Stop> {
        let start =
            if VARIABLES.contains(address) { Some(address) } else { self.addresses.live(address, event) };
        let span = start.map(|start| Span::new(start, data.size()));
        ask(|recording| span.filter(|&span| recording.is_shared_with_host(span)))
    }

    /// `copy_to` is where the copy goes, if it is the delivery of one.
    pub(super) fn of_delivery(&mut self, delivery: Delivery, copy_to: Option<Rect>) -> Result<Stores, Stop> {
        let Some((event, data)) = self.script.arrival(delivery.ticket)? else { return Ok(Vec::new()) };
        let to = match delivery.to {
            Destination::OfCopy(_) => ask(|recording| copy_to.filter(|&to| recording.is_on_host(to)))?,
            Destination::Address(address) => self.live_span(address, &data, event)?.map(Rect::from),
        };
        to.map(|to| Ok((to, self.bytes_for(to, &data, event)?))).into_iter().collect()
    }

    /// Compares what the host has put in pinned and managed memory, and learns the pointers there.
    pub(super) fn difference_in_stores(
        &mut self,
        matched: &Matched,
        now: Now,
    ) -> Result<Option<Difference>, Stop> {
        let writes_to_host = match now.request {
            Request::Copy { to, .. } | Request::Fill { to, .. } => {
                ask(|it| it.is_shared_with_host(Span::new(to, 1)))?
            }
            _ => false,
        };
        // Otherwise the recorder may have taken the GPU's stores, or another thread's, for this one's.
        let is_known = !self.in_flight.contains_key(&matched.thread)
            && !writes_to_host
            && !self.script.has_threads()
            && !self.has_noted_withheld
            && !self.has_host_functions;
        let is_simple = self.trace.catalog().streams == 0;
        let mut first = None;
        for (&address, data) in &matched.entry.before.stores {
            let Some(span) = self.live_span(address, data, matched.entry.at.event)? else { continue };
            // Only managed memory begins as zeros.
            let is_sure = is_simple && ask(|recording| recording.is_managed(span.start))?;
            let what = format!("the host's memory at {:#x} differs", span.start);
            first =
                first.or(self.difference_in_input(&what, (data, host::bytes(span)), span.start, is_sure)?);
        }
        Ok(first.filter(|_| is_known))
    }

    fn home_of(&self, address: u64, left: &Left) -> Option<(u64, u64)> {
        if VARIABLES.contains(address) { Some((address, 0)) } else { self.addresses.home_of(address, left) }
    }

    pub(super) fn store_left(&mut self, thread: HostThread, before: &mut Before) -> Result<(), Stop> {
        let awaited = self.awaited.remove(&thread);
        for (address, left) in std::mem::take(&mut before.left) {
            let Some((live, allocation)) = self.home_of(address, &left) else { continue };
            let last = self.applied.get(&live).filter(|&&(of, _)| of == allocation).map(|&(_, event)| event);
            let is_awaited =
                |spans: &HashSet<Span>| spans.iter().chain([&VARIABLES]).any(|it| it.contains(live));
            // Until the owner has got this far, it is a state of its future.
            if last < Some(left.event)
                && (left.owner == thread || self.script.has_passed(left.owner, left.event)?)
            {
                self.applied.insert(live, (allocation, left.event));
                self.store_page(live, &left.data, left.event)?;
            } else if last != Some(left.event) && awaited.as_ref().is_some_and(is_awaited) {
                self.note_sharing(live);
            }
        }
        before.withheld.inspect(|region| self.note_withheld(region.start));
        Ok(())
    }

    /// For a region that the recorder had no room for at this call.
    pub(super) fn store_late(&mut self, delivery: Delivery) -> Result<(), Stop> {
        if let Destination::Address(start) = delivery.to {
            match self.of_delivery(delivery, None)?.pop() {
                Some((to, bytes)) => memory::store(to, &bytes),
                None => self.note_withheld(start),
            }
        }
        Ok(())
    }

    fn note_sharing(&mut self, page: u64) {
        if !std::mem::replace(&mut self.has_noted_sharing, true) {
            process::tell(&[format!(
                "note: kernels of several threads use the memory at {page:#x}, and those threads now run in another \
                 order; what they read there may not be what they read in the recording"
            )]);
        }
    }

    fn note_withheld(&mut self, start: u64) {
        if !std::mem::replace(&mut self.has_noted_withheld, true) {
            let start = self.addresses.live(start, u64::MAX).unwrap_or(start);
            process::tell(&[format!(
                "note: after this wait and some later ones, the allocation at {start:#x} holds older results than it \
                 did; kernels changed it faster than the recording's budget allows, which --disk-rate raises"
            )]);
        }
    }

    pub(super) fn store_page(&self, live: u64, data: &Data, event: u64) -> Result<(), Stop> {
        let to = Span::new(live, data.size());
        if ask(|recording| recording.is_shared_with_host(to))? {
            memory::store(to.into(), &self.bytes_for(to.into(), data, event)?);
        }
        Ok(())
    }
}
