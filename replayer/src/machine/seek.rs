//! Gets to the state before a launch: from the restore point, from a checkpoint, or by going on.

use rewarp_trace::{Event, Launch, Position, Span};

use super::apply::Halt;
use super::{Machine, State};
use crate::device::Finish;
use crate::launches::no_such_number;
use crate::{Error, describe_code};

impl Machine<'_> {
    /// Afterwards the launch is the next event. Coming back to it costs one copy of memory on the device,
    /// if there was room to keep one.
    pub fn seek(&mut self, number: u64) -> Result<Launch, Error> {
        let (at, launch) = self.trace.launch(number)?.ok_or_else(|| no_such_number(self.trace, number))?;
        if !self.is_spoiled && self.state.next == at {
            return Ok(launch);
        }
        let checkpoint = self.checkpoint_before(at);
        let is_on_the_way = |state: &State| state.restored_at == checkpoint && state.next <= at;
        if let Some(point) = self.restore_point.clone().filter(is_on_the_way) {
            self.adopt(point)?;
            self.device.unstash()?;
            self.is_spoiled = false;
        } else {
            self.restore(checkpoint)?;
        }
        if let Halt::Failed { launch, finish } = self.run_until(|machine, _| machine.state.next == at)? {
            let cause = match finish {
                Finish::Faulted(code) => {
                    format!("launch {launch} faults first, with {}", describe_code(code))
                }
                _ => format!("launch {launch} does not end within {:?} (see --timeout)", self.timeout),
            };
            return Err(Error::Unreachable { wanted: number, cause });
        }
        if self.restore_point.as_ref().is_none_or(|point| point.next != at) {
            self.restore_point = None;
            self.restore_point = self.device.stash(&self.state.spans())?.then(|| self.state.clone());
        }
        Ok(launch)
    }

    /// The start of the trace, if there is none.
    pub(super) fn checkpoint_before(&self, at: Position) -> Position {
        let mut cuts = self.trace.catalog().cuts.iter();
        cuts.rfind(|cut| cut.checkpoint && cut.at <= at).map_or(Position::default(), |cut| cut.at)
    }

    /// Sets memory from the checkpoint at `cut`. That cut is the next event, so it checks the result.
    pub(super) fn restore(&mut self, cut: Position) -> Result<(), Error> {
        self.saved.clear();
        self.restore_from(State::default(), cut)
    }

    /// [`Machine::restore`] from an earlier state, which `saved` belongs to.
    pub(super) fn restore_from(&mut self, mut state: State, cut: Position) -> Result<(), Error> {
        for item in self.trace.events(state.next.event).take((cut.event - state.next.event) as usize) {
            let (_, event): (_, Event) = item?;
            state.note(&event);
            self.note_saved(&event);
        }
        self.adopt(State::default())?;
        self.adopt(State { restored_at: cut, checked_at: cut, ..state })?;
        let saved = std::mem::take(&mut self.saved);
        saved
            .iter()
            .try_for_each(|(&address, data)| self.write(Span::new(address, data.size()).into(), data))?;
        (self.saved, self.is_spoiled) = (saved, false);
        Ok(())
    }

    /// Maps and unmaps what it takes to have `state`'s addresses.
    fn adopt(&mut self, state: State) -> Result<(), Error> {
        self.is_spoiled = true;
        for span in self.state.spans().into_iter().flat_map(|span| state.mapped.missing(span)) {
            self.device.unmap(span)?;
            self.state.mapped.remove(span);
        }
        for span in state.mapped.iter().flat_map(|span| self.state.mapped.missing(span)).collect::<Vec<_>>() {
            self.device.map(span)?;
            self.state.mapped.insert(span);
        }
        self.state = state;
        Ok(())
    }
}
