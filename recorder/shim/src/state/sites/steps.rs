//! Counts the steps of training. A step ends when, after a backward pass, the program is at an earlier place in its
//! code than the one that called that pass: its loop has gone round.

use std::cmp::Ordering;

use rewarp_trace::{Caller, Event};

use super::MAX_DEPTH;
use crate::caller::python::Interpreter;
use crate::state::log::Log;

#[derive(Default)]
pub struct Steps {
    current: Option<u64>,
    /// Where this step's latest backward pass was called: each frame's code and offset, outermost first.
    backward: Vec<(usize, i32)>,
    here: Vec<(usize, i32)>,
}

impl Steps {
    /// What comes before autograd's first node only sets things up.
    pub fn begin(&mut self, log: &mut Log) {
        if self.current.is_none() {
            self.advance(log);
        }
    }

    #[inline]
    pub fn note_call(&mut self, python: &Interpreter, log: &mut Log) {
        if !self.backward.is_empty() && self.compare(python) == Some(Ordering::Less) {
            self.advance(log);
        }
    }

    pub fn note_backward(&mut self, python: &Interpreter, log: &mut Log) {
        let is_later = self.compare(python) == Some(Ordering::Greater);
        if self.current.is_none() || !self.backward.is_empty() && !is_later {
            self.advance(log);
        }
        std::mem::swap(&mut self.backward, &mut self.here);
    }

    fn advance(&mut self, log: &mut Log) {
        self.backward.clear();
        log.event(Event::Caller(Caller::Step(*self.current.insert(self.current.map_or(0, |it| it + 1)))));
    }

    /// The calling thread's place against that of the backward pass, in the outermost frame in which they differ.
    fn compare(&mut self, python: &Interpreter) -> Option<Ordering> {
        self.here.clear();
        python.walk(4 * MAX_DEPTH, |frame| self.here.push(frame.place()));
        self.here.reverse();
        let (here, there) = self.here.iter().zip(&self.backward).find(|(here, there)| here != there)?;
        (here.0 == there.0).then(|| here.1.cmp(&there.1))
    }
}
