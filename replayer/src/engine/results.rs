//! Puts the recorded results of a launch that may not repeat in the place of replay's own.

use std::collections::BTreeMap;
use std::ops::Range;

use rewarp_trace::{Data, Results, Sketch, Span, page};

use super::ReplayEngine;
use crate::Error;
use crate::timing::timed;

/// Results are read for this many launches at a time.
const WINDOW: u64 = 2048;
const MAX_REMEMBERED_GRAPHS: usize = 1 << 12;
const MAX_QUEUED_BYTES: u64 = 1 << 20;

type Pieces = Vec<(u64, Vec<u8>)>;

#[derive(Default)]
pub struct ResultsWindow {
    launches: Range<u64>,
    /// With those of the few launches after these, whose sketches may have a source among them.
    results: BTreeMap<u64, Results>,
    /// Graphs whose results were not replay's own: by their last launch, the first that may not repeat.
    pub mended_graphs: BTreeMap<u64, u64>,
}

impl ResultsWindow {
    /// Why the state before `launch` is not known, although the graph that it is in ends as recorded.
    pub fn doubt(&self, launch: u64) -> Option<String> {
        let (_, &first) = self.mended_graphs.range(launch..).next().filter(|(_, first)| **first < launch)?;
        Some(format!(
            "launch {first} of the same graph does not repeat, and a graph's results are known only at its end"
        ))
    }
}

impl ReplayEngine<'_> {
    fn load_results(&mut self, launch: u64) -> Result<(), Error> {
        if !self.results.launches.contains(&launch) && !self.trace.results_batches().is_empty() {
            let launches = launch / WINDOW * WINDOW..(launch / WINDOW + 1) * WINDOW;
            self.results.results = self.trace.results(launches.start..launches.end + Sketch::MAX_DISTANCE)?;
            self.results.launches = launches;
        }
        Ok(())
    }

    pub(super) fn results_of(&mut self, launch: u64) -> Result<Option<&Results>, Error> {
        self.load_results(launch)?;
        Ok(self.results.results.get(&launch).filter(|it| !it.pieces.is_empty() || it.sketch.is_some()))
    }

    /// The sketch that has this source, with its launch.
    pub(super) fn sketch_from(&mut self, source: u64) -> Result<Option<(u64, &Sketch)>, Error> {
        self.load_results(source)?;
        Ok(Sketch::from_source(&self.results.results, source))
    }

    /// Each piece with its address. `None` if they are too large, or a graph's, or have to do with a sketch.
    pub(super) fn results_to_queue(&mut self, launch: u64) -> Result<Option<Pieces>, Error> {
        if self.sketch_from(launch)?.is_some()
            || self.results_of(launch)?.is_some_and(|it| it.sketch.is_some())
        {
            return Ok(None);
        }
        let Some(Results { first, pieces, .. }) = self.results_of(launch)?.cloned() else {
            return Ok(Some(Vec::new()));
        };
        let is_mapped =
            |(address, data): &(u64, Data)| self.state.space.mapped.covers(Span::new(*address, data.size()));
        let len = pieces.iter().fold(0, |len, (_, data)| data.size().saturating_add(len));
        if first < launch || len > MAX_QUEUED_BYTES || !pieces.iter().all(is_mapped) {
            return Ok(None);
        }
        pieces.iter().map(|(address, data)| Ok(Some((*address, self.trace.bytes(data)?)))).collect()
    }

    /// After the launch has completed.
    pub(super) fn put_results(&mut self, launch: u64) -> Result<(), Error> {
        let Some(Results { first, pieces, .. }) = self.results_of(launch)?.cloned() else { return Ok(()) };
        let spans: Vec<_> = pieces.iter().map(|(address, data)| Span::new(*address, data.size())).collect();
        // A graph's own memory may have been freed by its end.
        let is_mapped = |span: &Span| self.state.space.mapped.covers(*span);
        let mapped: Vec<_> = spans.iter().copied().filter(is_mapped).collect();
        let pages: Vec<_> = page::pages_of(&mapped).filter(|_| first < launch).collect();
        let before = if pages.is_empty() { Vec::new() } else { self.device.hash(&pages)? };
        for (span, (_, data)) in spans.iter().zip(&pieces).filter(|(span, _)| mapped.contains(span)) {
            timed("putting results", || self.write((*span).into(), data))?;
            self.state.accumulators.overwrite(*span);
        }
        if !pages.is_empty() && self.device.hash(&pages)? != before {
            let graphs = &mut self.results.mended_graphs;
            if graphs.len() == MAX_REMEMBERED_GRAPHS {
                graphs.pop_first();
            }
            graphs.insert(launch, first);
        }
        Ok(())
    }
}
