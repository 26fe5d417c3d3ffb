//! Repairs the output of a launch that rounded float sums, by its [`Sketch`].
//!
//! Where too many words differ, the launches from the source on are run again: the sums then come in another order, and
//! other words differ. Each group is taken from the first run in which it can be repaired.

use rewarp_trace::{Event, Launch, Sketch, Span, sketch};
use serde::{Deserialize, Serialize};

use super::ReplayEngine;
use crate::device::{Finish, RERUN_SLOT};
use crate::{Difference, Error, RunPosition};

const MAX_RERUNS: u64 = 12;

/// What sketches have done for a replay.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Repairs {
    pub sketches: u64,
    /// What they take in the trace, with the edges that are stored beside them.
    pub bytes: u64,
    /// The 32-bit words that were put right.
    pub words: u64,
    pub reruns: u64,
}

/// The way from a source to its rounder, whose start the device keeps.
pub struct Stretch {
    source: u64,
    rounder: u64,
    /// The device keeps all memory, and not only what those two launches write.
    is_whole: bool,
    events: Vec<(RunPosition, Event)>,
}

/// A group that has not been repaired.
struct Group<'a> {
    span: Span,
    recorded: &'a [u8],
}

impl ReplayEngine<'_> {
    /// Just before a launch runs. If it is a source, its sums become unverified.
    pub(super) fn prepare_repair(&mut self, at: RunPosition, source: &Launch) -> Result<(), Error> {
        let launch = at.launch;
        let Some((rounder, sketch)) = self.sketch_from(launch)? else { return Ok(()) };
        let (accumulators, written) = (sketch.accumulators.clone(), sketch.written.clone());
        let stored = self.results_of(launch)?.map(rewarp_trace::Results::spans).unwrap_or_default();
        self.stretch = None;
        if Sketch::is_needless(&accumulators, &stored) {
            return Ok(());
        }
        for span in self.mapped_parts(&accumulators) {
            self.state.accumulators.add(span, launch);
        }
        if self.state.divergence.is_some() {
            return Ok(());
        }
        let is_whole = rounder > launch + 1;
        let spans = if is_whole { self.state.spans() } else { self.mapped_parts(&written) };
        self.meter.charge(self.costs.of_device_bytes(spans.iter().map(|span| span.len).sum()));
        if self.device.save_restore_point(RERUN_SLOT, &spans)? {
            self.stretch = Some(Stretch {
                source: launch,
                rounder,
                is_whole,
                events: vec![(at, Event::Launch(source.clone()))],
            });
        }
        Ok(())
    }

    /// A pack has only some of the memory.
    fn mapped_parts(&self, spans: &[Span]) -> Vec<Span> {
        let mapped = &self.state.space.mapped;
        let parts = spans.iter().flat_map(|&span| mapped.within(span));
        parts.collect::<rewarp_trace::SpanSet>().iter().collect()
    }

    /// Of each event that is applied. A stretch that could not be run again is given up.
    pub(super) fn note_in_stretch(&mut self, at: RunPosition, event: &Event) {
        let Some(stretch) = &mut self.stretch else { return };
        let is_repeatable = match event {
            Event::Launch(_) if at.launch == stretch.rounder => true,
            Event::Launch(_) if at.launch > stretch.rounder => false,
            Event::Launch(_) | Event::Write { .. } | Event::Fill { .. } | Event::Copy { .. } => {
                stretch.is_whole
            }
            // A checkpoint can bring the host's stores, which going back would undo.
            Event::HashPoint(hash_point) if hash_point.checkpoint && stretch.is_whole => false,
            Event::Map { .. }
            | Event::Unmap { .. }
            | Event::Object(_)
            | Event::Conditional { .. }
            | Event::Exchange => false,
            _ => return,
        };
        match is_repeatable {
            true => stretch.events.push((at, event.clone())),
            false => self.stretch = None,
        }
    }

    /// Just after a launch has completed. It does not complete if a further run does not.
    pub(super) fn repair(&mut self, at: RunPosition) -> Result<Finish, Error> {
        let Some((sketch, bytes)) =
            self.results_of(at.launch)?.and_then(|it| Some((it.sketch.clone()?, it.bytes())))
        else {
            return Ok(Finish::Completed);
        };
        let stretch =
            self.stretch.take_if(|it| it.rounder == at.launch).filter(|_| self.state.divergence.is_none());
        let (mut groups, mut repaired) = (self.groups_of(&sketch)?, Vec::new());
        (self.state.repairs.sketches, self.state.repairs.bytes) =
            (self.state.repairs.sketches + 1, self.state.repairs.bytes + bytes);
        for rerun in 1.. {
            let done = self.repair_groups(&mut groups)?;
            let Some(stretch) = stretch.as_ref().filter(|_| !groups.is_empty() && rerun <= MAX_RERUNS) else {
                break;
            };
            for span in done {
                repaired.push((span.start, self.read(span)?));
            }
            match self.run_again(stretch, rerun)? {
                Some(Finish::Completed) => self.state.repairs.reruns += 1,
                Some(failure) => return Ok(failure),
                None => break,
            }
        }
        repaired.iter().try_for_each(|(address, bytes)| self.device.write(*address, bytes))?;
        if let Some(Group { span, .. }) = groups.first().filter(|_| self.state.divergence.is_none()) {
            let difference = Difference::Sketch {
                place: *span,
                source: sketch.source,
                allocation: self.state.allocation_at(span.start),
            };
            self.state.divergence =
                Some(self.divergence(RunPosition { rank: at.rank + 1, launch: at.launch + 1 }, difference));
        }
        self.keep_sums(sketch.source, at.launch).map(|()| Finish::Completed)
    }

    fn groups_of<'s>(&self, sketch: &'s Sketch) -> Result<Vec<Group<'s>>, Error> {
        let sums_len = sketch.spans.iter().fold(0, |len, &span| sketch::sums_len(span).saturating_add(len));
        let are_words = sketch.spans.iter().all(|span| (span.start | span.len) % 4 == 0);
        self.require(are_words && sums_len == sketch.sums.len() as u64, "a sketch does not fit its memory")?;
        sketch.spans.iter().try_for_each(|&span| self.require_mapped(span.into()))?;
        let groups = sketch
            .spans
            .iter()
            .flat_map(|&span| sketch::groups_of(span))
            .zip(sketch.sums.chunks(sketch::SUMS_LEN));
        Ok(groups.map(|(span, recorded)| Group { span, recorded }).collect())
    }

    /// Takes those that it has repaired out of `groups`, and gives their spans.
    fn repair_groups(&mut self, groups: &mut Vec<Group<'_>>) -> Result<Vec<Span>, Error> {
        let spans: Vec<_> = groups.iter().map(|group| group.span).collect();
        self.meter.charge(self.costs.of_device_bytes(spans.iter().map(|span| span.len).sum()));
        let replayed = self.device.sketch(&spans)?;
        let (mut replayed, mut corrections) = (replayed.chunks(sketch::SUMS_LEN), Vec::new());
        let is_repaired = |group: &mut Group<'_>| {
            let found =
                replayed.next().and_then(|sums| sketch::corrections(group.span, group.recorded, sums));
            found.map(|found| corrections.extend(found)).is_some()
        };
        let done = groups.extract_if(.., is_repaired).map(|group| group.span).collect();
        self.state.repairs.words += corrections.len() as u64;
        self.device.correct(&corrections).map(|()| done)
    }

    /// `None` if the device has needed the room of the stretch's start.
    fn run_again(&mut self, stretch: &Stretch, rerun: u64) -> Result<Option<Finish>, Error> {
        if !self.device.load_restore_point(RERUN_SLOT)? {
            return Ok(None);
        }
        for (at, event) in &stretch.events {
            let Event::Launch(launch) = event else {
                self.apply(*at, event)?;
                continue;
            };
            let order = if at.launch == stretch.source { rerun } else { 0 };
            match self.run_with(launch, |device, call| Ok(((), device.launch_in_order(call, order)?)))?.1 {
                Finish::Completed if at.launch == stretch.rounder => {}
                Finish::Completed => self.put_results(at.launch)?,
                failure => return Ok(Some(failure)),
            }
        }
        Ok(Some(Finish::Completed))
    }
}
