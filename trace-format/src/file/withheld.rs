//! Inputs that came too fast for the disk. Their events have no bytes, and a tail may supply those later. From an input
//! that none has supplied up to the next checkpoint, the trace has a hole.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Data, Position};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SuppliedInput {
    /// Events among which it is the only withheld input. So a reader finds the holes without decoding any events.
    pub around: Range<Position>,
    pub data: Data,
}

#[derive(Default)]
pub(crate) struct WithheldInputs {
    /// In order. Each goes from a withheld input to just after one, and together they have all.
    pub runs: Vec<Range<Position>>,
    /// By the number of its event: each one's [`SuppliedInput::around`], and the offset of its frame.
    pub supplied: BTreeMap<u64, (Range<Position>, usize)>,
}

impl WithheldInputs {
    /// The parts of the runs that no tail has supplied.
    pub fn missing(&self) -> Vec<Range<Position>> {
        let (mut missing, mut supplied) = (Vec::new(), self.supplied.values().map(|it| &it.0).peekable());
        let mut reached = Position::default();
        for run in &self.runs {
            reached = reached.max(run.start);
            while let Some(around) = supplied.next_if(|it| it.start < run.end) {
                missing.extend((reached < around.start).then_some(reached..around.start));
                reached = reached.max(around.end);
            }
            missing.extend((reached < run.end).then_some(reached..run.end));
        }
        missing
    }
}
