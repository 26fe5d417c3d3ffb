//! Notices a launch that reads pinned memory at which the recorder did not look. The trace may lack the host's stores
//! there, and a value that was only printed or compared would show in no hash.

use std::collections::{BTreeMap, HashMap};

use rewarp_probes::Marks;
use rewarp_trace::history::{AccessKind, Space};
use rewarp_trace::{Event, History, KernelId, Launch, Span, SpanSet};
use serde::{Deserialize, Serialize};

use super::ReplayEngine;
use crate::Error;
use crate::device::{Accesses, Finish, Footprint};

/// Where not every launch can be surveyed, a kernel's first so many are, and then each whose count is a power of two.
const FIRST_SURVEYED: u64 = 16;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Unwatched {
    /// By start: each region, and whether it is a suspect.
    regions: BTreeMap<u64, (Span, bool)>,
    suspects: usize,
    /// By the number of a launch that has not run: the starts of the regions that were looked at for it.
    current: BTreeMap<u64, Vec<u64>>,
    launches: HashMap<KernelId, u64>,
    /// The first launch since memory was restored that may have missed a store, and why.
    pub doubt: Option<(u64, String)>,
}

impl Unwatched {
    /// `launch` is that of the event's position.
    pub fn note(&mut self, launch: u64, event: &Event) {
        match *event {
            Event::Unwatched { span, is_suspect } => {
                let before = self.regions.insert(span.start, (span, is_suspect));
                self.suspects += usize::from(is_suspect);
                self.suspects -= usize::from(before.is_some_and(|it| it.1));
            }
            Event::Unmap { span } => {
                let gone = self.regions.extract_if(span.start..span.end(), |_, _| true);
                self.suspects -= gone.filter(|(_, it)| it.1).count();
            }
            Event::Current(ref starts) => drop(self.current.insert(launch, starts.clone())),
            Event::Launch(ref it) if !self.regions.is_empty() => {
                self.current.remove(&launch);
                *self.launches.entry(it.kernel).or_default() += 1;
            }
            Event::Conditional { .. } => drop(self.current.remove(&launch)),
            _ => {}
        }
    }

    /// The regions that were not looked at for this launch, each with whether it is a suspect.
    pub fn before(&self, launch: u64) -> impl Iterator<Item = (Span, bool)> {
        let current = self.current.get(&launch).map_or(&[][..], Vec::as_slice);
        self.regions.values().copied().filter(|(span, _)| !current.contains(&span.start))
    }
}

fn reason(launch: u64, address: u64) -> String {
    format!(
        "launch {launch} uses pinned memory at {address:#x} that the recorder did not look at, so the trace may \
         lack the host's stores there"
    )
}

/// Why the values in a history of `launch` may not be the recorded ones. It sees every load, whatever was surveyed.
pub fn doubt_of_history(history: &History, launch: u64, unwatched: &SpanSet) -> Option<String> {
    first_load_from(history, unwatched).map(|address| reason(launch, address))
}

pub(super) fn first_load_from(history: &History, spans: &SpanSet) -> Option<u64> {
    let accesses = history.threads.iter().flat_map(|thread| &thread.accesses);
    let loads = accesses.filter(|it| it.space == Space::Global && it.kind != AccessKind::Store);
    loads
        .filter_map(|it| it.span)
        .find(|&span| spans.overlapping(span).next().is_some())
        .map(|span| span.start)
}

impl ReplayEngine<'_> {
    /// The memory to watch while this launch runs, if any. A survey is slow, and on a GPU it rewrites the kernel; so
    /// a framework's pools, which no kernel was seen to get, do not cause one there.
    pub(super) fn memory_to_survey(&self, launch: &Launch) -> Option<SpanSet> {
        let (unwatched, number) = (&self.state.unwatched, self.state.next.launch);
        if unwatched.regions.is_empty() || unwatched.doubt.is_some() {
            return None;
        }
        let count = unwatched.launches.get(&launch.kernel).map_or(1, |count| count + 1);
        let is_sample = count <= FIRST_SURVEYED || count.is_power_of_two();
        let has_suspect = || unwatched.suspects > 0 && unwatched.before(number).any(|it| it.1);
        let is_due = if self.is_emulator { is_sample || has_suspect() } else { is_sample && has_suspect() };
        let mut spans: SpanSet = is_due.then(|| unwatched.before(number))?.map(|it| it.0).collect();
        // A survey cannot tell neighbours in one piece apart.
        for (span, _) in
            unwatched.current.get(&number).into_iter().flatten().filter_map(|it| unwatched.regions.get(it))
        {
            spans.remove(span.rounded_out(Marks::PIECE));
        }
        let is_left = spans.iter().next().is_some();
        is_left.then_some(spans)
    }

    pub(super) fn launch_surveyed(&mut self, launch: &Launch, unwatched: &SpanSet) -> Result<Finish, Error> {
        let number = self.state.next.launch;
        let (doubt, finish) = self.run_with(launch, |device, call| {
            match device.footprint(call, unwatched, Accesses::Loads, false) {
                Ok((footprint, finish)) => {
                    let Footprint { touched, .. } = footprint.unwrap_or_default();
                    let used = touched
                        .iter()
                        .find_map(|piece| unwatched.overlapping(piece).next()?.intersection(piece));
                    Ok((used.map(|span| reason(number, span.start)), finish))
                }
                Err(Error::Probes(cause)) => {
                    let doubt = format!(
                        "launch {number} may use pinned memory that the recorder did not look at: {cause}"
                    );
                    Ok((Some(doubt), device.launch(call)?))
                }
                Err(error) => Err(error),
            }
        })?;
        self.state.unwatched.doubt = doubt.map(|doubt| (number, doubt));
        Ok(finish)
    }
}
