//! Questions about all threads of a launch. Each is a run of its own, so in a kernel with a race its answer
//! may differ from a history's.

use std::ops::Range;
use std::sync::Arc;

use rewarp_probes::{Search, Tap};
use rewarp_trace::history::Code;
use rewarp_trace::{Dim3, Span, SpanSet};

use super::Session;
use crate::worker::request;
use crate::{Error, Found, Watched};

const KEPT_CODES: usize = 64;
/// Stores are looked for in this much memory at once, since the next question is likely to be about it too.
const WRITTEN_UNIT: u64 = 4096;
const KEPT_WRITES: usize = 16;

/// The stores of a launch to some memory.
pub(super) struct Writes {
    launch: u64,
    span: Span,
    found: Found,
}

impl Session {
    /// The listing of a launch's kernel, which its histories have too. It takes no run of the launch.
    pub fn code(&mut self, launch: u64) -> Result<Arc<Code>, Error> {
        let kernel = self.launch(launch)?.kernel;
        if let Some(code) = self.codes.get(&kernel) {
            return Ok(code.clone());
        }
        let code = Arc::new(match self.saved_code(kernel)? {
            Some(saved) => saved,
            None => self.ask(&request::ListCode { launch })?,
        });
        if self.codes.len() >= KEPT_CODES {
            self.codes.clear();
        }
        self.codes.insert(kernel, Arc::clone(&code));
        Ok(code)
    }

    /// One run of the whole grid. Searching the next launch afterwards costs no more than this one did.
    pub fn search(&mut self, launch: u64, search: &Search) -> Result<Found, Error> {
        let kernel = self.launch(launch)?.kernel;
        if let Some(saved) = self.saved_code(kernel)?
            && search.taps.iter().any(|tap| tap.instruction != Tap::EVERYWHERE)
            && saved.instructions != self.ask(&request::ListCode { launch })?.instructions
        {
            return Err(Error::NeedsGpu("the saved history is of other code than this device runs".into()));
        }
        let is_known = self.fault.iter().flatten().any(|fault| fault.launch == launch);
        self.ask_logged(launch, is_known, |faults| request::RunSearch {
            launch,
            search: search.clone(),
            faults,
        })
    }

    pub fn accesses(&mut self, launch: u64, watched: Watched) -> Result<Found, Error> {
        self.search(launch, &watched.into())
    }

    /// The first of these launches, or the last, whose kernel makes such an access. Copies and memsets do
    /// not count.
    pub fn find_access(
        &mut self,
        launches: Range<u64>,
        watched: Watched,
        backwards: bool,
    ) -> Result<Option<(u64, Found)>, Error> {
        let Some(last) = launches.clone().next_back() else { return Ok(None) };
        let mut events = self.position(launches.start, false)?..self.position(last, true)?;
        while !events.is_empty() {
            let touches = self.touches(events, &[watched], backwards)?;
            for touch in touches.found.iter().filter(|it| matches!(it.event, rewarp_trace::Event::Launch(_)))
            {
                let found = self.accesses(touch.at.launch, watched)?;
                if found.total > 0 {
                    return Ok(Some((touch.at.launch, found)));
                }
            }
            events = touches.rest;
        }
        Ok(None)
    }

    /// The bytes of `span` that blocks other than `block` may store to in this launch.
    pub fn written_by_others(&mut self, launch: u64, block: Dim3, span: Span) -> Result<SpanSet, Error> {
        for around in [span.rounded_out(WRITTEN_UNIT), span] {
            let found = self.writes(launch, around)?;
            if found.blocks.iter().all(|&(writer, _)| writer == block) {
                return Ok(SpanSet::default());
            }
            if found.total == found.hits.len() as u64 {
                let others = found.hits.iter().filter(|hit| hit.block != block);
                return Ok(others
                    .filter_map(|hit| hit.access?.1.unwrap_or(span).intersection(span))
                    .collect());
            }
        }
        Ok(SpanSet::from_iter([span]))
    }

    fn writes(&mut self, launch: u64, span: Span) -> Result<&Found, Error> {
        let writes = match self.answers.writes.iter().position(|it| (it.launch, it.span) == (launch, span)) {
            Some(index) => self.answers.writes.remove(index),
            None => Writes {
                launch,
                span,
                found: self.accesses(launch, Watched { span, reads: false, writes: true })?,
            },
        };
        self.answers.writes.truncate(KEPT_WRITES - 1);
        self.answers.writes.insert(0, writes);
        Ok(&self.answers.writes[0].found)
    }
}
