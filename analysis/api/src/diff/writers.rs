//! What last wrote a value that differs, in each run.

use rewarp_replayer::{RunPosition, Touch, Watched};
use rewarp_trace::{Event, Origin, Position, Span, page};

use super::memory::Runs;
use super::pairing::{operation, page_of};
use super::{Both, Operation, Reason, Run, Values};
use crate::Result;

/// A value is followed through so many copies on the device.
const MAX_COPIES: usize = 8;

pub enum Blame {
    /// No launch wrote it, or the order of the writers differs.
    Other(Reason),
    /// This launch left it, which only that run has.
    Unpaired(Run, u64, Values),
    /// One of this pair left it.
    Paired(u64, Values),
}

struct Writer {
    touch: Touch,
    called: Position,
}

impl Writer {
    fn has_written(&self) -> bool {
        !matches!(
            self.touch.event,
            Event::Allocate { .. } | Event::Map { .. } | Event::Write { origin: Origin::Leftover, .. }
        )
    }

    fn launch(&self) -> Option<u64> {
        matches!(self.touch.event, Event::Launch(_)).then_some(self.called.launch)
    }

    /// Where a copy took the byte at `address` from.
    fn source_of(&self, address: u64) -> Option<u64> {
        let Event::Copy { to, from, .. } = self.touch.event else { return None };
        Some(from.address_at(to.offset_of(address)?))
    }
}

impl Runs<'_> {
    /// A copy that the traces show to have brought just these values. That spares a search with probes.
    fn recorded_input(
        &mut self,
        value: Values,
        before: Both<RunPosition>,
    ) -> Result<Option<Both<Operation>>> {
        for input in self.pairing.inputs.iter().rev() {
            let brings = self.each(|run, session| {
                let Some(offset) = input.rect[run].offset_of(value.address[run]) else { return Ok(false) };
                let Ok(bytes) = page_of(session.trace(), &input.data[run], offset / page::SIZE) else {
                    return Ok(false);
                };
                let wanted = &value.value[run].bits.to_le_bytes()[..value.value[run].size.into()];
                let is_there =
                    bytes.get((offset % page::SIZE) as usize..).is_some_and(|it| it.starts_with(wanted));
                Ok(is_there && session.place_of(input.at[run])?.rank < before[run].rank)
            })?;
            if brings.a && brings.b {
                return Ok(Some(input.transfer.copy.clone()));
            }
        }
        Ok(None)
    }

    fn last_writers(&mut self, spans: Both<Span>, before: Both<RunPosition>) -> Result<Both<Option<Writer>>> {
        self.each(|run, session| {
            let (events, span) = (session.stretch_around(before[run]).start..before[run], spans[run]);
            let found = session.touches(events, &[Watched { span, reads: false, writes: true }], true)?.found;
            let Some(touch) = found.into_iter().next() else { return Ok(None) };
            let called = session.trace().lean_events(session.event_at(touch.at)?).next().transpose()?;
            Ok(called.map(|(called, _)| Writer { touch, called }))
        })
    }

    fn describe(&self, writers: &Both<Option<Writer>>) -> Result<Both<Option<Operation>>> {
        Both::try_of(|run| {
            let Some(Writer { touch, called }) = writers[run].as_ref().filter(|it| it.has_written()) else {
                return Ok(None);
            };
            let trace = self.sessions[run].trace();
            Ok(Some(Operation {
                call: trace.call_site(called.event)?,
                ..operation(trace, *called, &touch.event)?
            }))
        })
    }

    /// Whether work was overtaken around the reader or a writer.
    fn has_overlap(&mut self, readers: Both<RunPosition>, writers: &Both<Option<Writer>>) -> Result<bool> {
        let overlaps = self.each(|run, session| {
            let ranks = [Some(readers[run].rank), writers[run].as_ref().map(|it| it.touch.at.rank)];
            for event in ranks.into_iter().flatten().flat_map(|rank| [rank, rank + 1]) {
                if session.overtaking_around(Position { event, launch: 0 })?.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        })?;
        Ok(overlaps.a || overlaps.b)
    }

    /// Memory has `value` before these places.
    pub fn blame(&mut self, mut value: Values, mut before: Both<RunPosition>) -> Result<Blame> {
        let launches = &self.pairing.launches;
        for _ in 0..MAX_COPIES {
            if let Some(copy) = self.recorded_input(value, before)? {
                return Ok(Blame::Other(Reason::Input { value, writers: copy.map(Some) }));
            }
            let writers = self.last_writers(Both::of(|run| value.span(run)), before)?;
            let Some(known) = writers.as_ref().map(Option::as_ref).if_both() else {
                let cause = "a value that it reads already differs where replay can begin".into();
                return Ok(Blame::Other(Reason::Unknown { cause }));
            };
            let pairs = Both::of(|run| known[run].launch().map(|launch| launches.pair_of(run, launch)));
            if let Some((run, launch)) = Run::BOTH
                .into_iter()
                .find_map(|run| Some((run, known[run].launch().filter(|_| pairs[run] == Some(None))?)))
            {
                return Ok(Blame::Unpaired(run, launch, value));
            }
            let place = Both::of(|run| {
                (
                    std::mem::discriminant(&known[run].touch.event),
                    launches.before(run, known[run].called.launch),
                )
            });
            if place.differ() && self.has_overlap(before, &writers)? {
                return Ok(Blame::Other(Reason::Order { value, writers: self.describe(&writers)? }));
            }
            if let Some(address) = Both::of(|run| known[run].source_of(value.address[run])).if_both() {
                (value, before) = (Values { address, ..value }, known.map(|it| it.touch.at));
                continue;
            }
            // Where one run has a copy or a memset after that launch, the other lacks it.
            let is_later = |pair| {
                Run::BOTH
                    .iter()
                    .any(|&run| pairs[run].is_none() && known[run].has_written() && place[run].1 > pair)
            };
            return Ok(match pairs.a.max(pairs.b).flatten().filter(|&pair| !is_later(pair)) {
                Some(pair) => Blame::Paired(pair, value),
                None if !known.a.has_written() && !known.b.has_written() => {
                    Blame::Other(Reason::Unwritten { value })
                }
                None => Blame::Other(Reason::Input { value, writers: self.describe(&writers)? }),
            });
        }
        Ok(Blame::Other(Reason::Unknown {
            cause: "a value that it reads came through too many copies".into(),
        }))
    }
}
