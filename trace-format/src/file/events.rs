//! Reads events in order, and puts in their places the hash points and inputs that are stored beside them.

use std::collections::{BTreeMap, VecDeque};

use super::frame::{Frame, damaged};
use super::hash_point::StoredHashPoint;
use crate::{Data, Error, Event, HashPoint, HashPointInfo, Position, Trace, codec};

/// What is given for an [`Event::Moment`] that has a hash point.
pub(crate) enum Form {
    /// All events are as they are stored, so withheld inputs have no bytes either.
    Moment,
    HashPoint,
    /// With the pages that have been given as [`Event::Saved`], by address.
    HashPointAndPages(BTreeMap<u64, Data>),
}

/// Events with their positions. It holds one frame at a time, and ends after an error.
pub struct Events<'a> {
    trace: &'a Trace,
    frames: &'a [(Position, usize)],
    payload: Vec<u8>,
    consumed: usize,
    pub(crate) offset: usize,
    next: Position,
    first: u64,
    form: Form,
    ready: VecDeque<(Position, Event)>,
}

impl<'a> Events<'a> {
    /// Those from number `first` on, in `frames`.
    pub(crate) fn new(trace: &'a Trace, frames: &'a [(Position, usize)], first: u64, form: Form) -> Self {
        let next = frames.first().map_or(trace.catalog().end, |(start, _)| *start);
        Events {
            trace,
            frames,
            payload: Vec::new(),
            consumed: 0,
            offset: 0,
            next,
            first,
            form,
            ready: VecDeque::new(),
        }
    }

    fn next_stored(&mut self) -> Result<Option<(Position, Event)>, Error> {
        while self.next.event < self.trace.catalog().end.event {
            if self.consumed == self.payload.len() {
                let Some(&(start, offset)) = self.frames.split_off_first() else { break };
                if start != self.next {
                    return Err(damaged(offset, "events are missing before this frame"));
                }
                self.payload = Frame::whole_at(self.trace.file(), offset)?.payload()?;
                (self.consumed, self.offset) = (0, offset);
                continue;
            }
            let mut rest = &self.payload[self.consumed..];
            let event = codec::decode(&mut rest).map_err(|error| damaged(self.offset, error))?;
            self.consumed = self.payload.len() - rest.len();
            let at = self.next;
            self.next.pass(&event);
            if at.event >= self.first {
                // A summary may have stood in for this event when the trace was opened.
                self.trace.catalog().check(&event).map_err(|cause| damaged(self.offset, cause))?;
                return Ok(Some((at, event)));
            }
        }
        Ok(None)
    }

    fn advance(&mut self) -> Result<Option<(Position, Event)>, Error> {
        if let Some(ready) = self.ready.pop_front() {
            return Ok(Some(ready));
        }
        match (self.next_stored()?, &mut self.form) {
            (Some((at, Event::Moment)), Form::HashPoint | Form::HashPointAndPages(_)) => self.fill_in(at),
            (Some((at, Event::Unmap { span })), Form::HashPointAndPages(given)) => {
                given.extract_if(span.start..span.end(), |_, _| true).for_each(drop);
                Ok(Some((at, Event::Unmap { span })))
            }
            (
                Some((at, Event::Write { to, data: data @ Data::Withheld { .. }, origin })),
                Form::HashPoint | Form::HashPointAndPages(_),
            ) => {
                let data = self.trace.supplied_input(at.event)?.map_or(data, |(_, input)| input.data);
                Ok(Some((at, Event::Write { to, data, origin })))
            }
            (stored, _) => Ok(stored),
        }
    }

    fn fill_in(&mut self, at: Position) -> Result<Option<(Position, Event)>, Error> {
        let Some(StoredHashPoint { spans, hashes, .. }) =
            self.trace.stored_hash_point(HashPointInfo { at, checkpoint: false })?
        else {
            return Ok(Some((at, Event::Moment)));
        };
        if let Form::HashPointAndPages(given) = &mut self.form
            && let Some(pages) = self.trace.checkpoint(at)?
        {
            let mut before = std::mem::replace(given, pages.into_iter().collect());
            let mut changed: Vec<_> = given
                .iter()
                .filter(|&(address, data)| before.remove(address).as_ref() != Some(data))
                .map(|(&address, data)| (address, data.clone()))
                .collect();
            changed.extend(
                before
                    .into_iter()
                    .map(|(address, old)| (address, Data::Inline(vec![0; old.size() as usize]))),
            );
            self.ready
                .extend(changed.into_iter().map(|(address, data)| (at, Event::Saved { address, data })));
        }
        let checkpoint = self.trace.has_stored_checkpoint(at);
        self.ready.push_back((at, Event::HashPoint(HashPoint { spans, hashes, checkpoint })));
        Ok(self.ready.pop_front())
    }
}

impl Iterator for Events<'_> {
    type Item = Result<(Position, Event), Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance().inspect_err(|_| self.next.event = u64::MAX).transpose()
    }
}
