//! Values that come from other lanes of a warp: by a shuffle, or from the addresses that they give a matrix load.

use rewarp_history::WARP_SIZE;
use rewarp_isa::dataflow::{Kind, Special};
use rewarp_trace::Span;
use rewarp_trace::history::{End as Ending, Form, Space};

use crate::End;
use crate::block::{At, Block, When};
use crate::flow::{Input, Node, ended, unknown};
use crate::value::{Type, Value};

const LANES: u32 = WARP_SIZE as u32;

impl Block {
    pub fn shuffled(&self, node: Node) -> Vec<Input> {
        let (at, result) = (node.at, self.own_value(node));
        // The predicate only tells whether the lane was in range.
        let Some(data) =
            self.decoded(at).sources.first().filter(|_| result.is_none_or(|it| it.ty != Type::Predicate))
        else {
            return Vec::new();
        };
        let Some(lane) = self.lane_read(at) else {
            return unknown("the lane that it comes from is not known");
        };
        if self.is_absent(at, lane) {
            return ended(End::AbsentLane(lane));
        }
        let mut lanes = self.partner(at, lane).into_iter().chain([at]);
        match lanes.find(|&there| self.bits(there, data) == result.map(|it| it.bits)) {
            Some(there) => self.read(there, data, 0),
            None => unknown("it comes from a lane whose steps are not in this history"),
        }
    }

    /// A lane gets two elements of the `matrix`th: neighbours in a row, or in a column if it is transposed.
    pub fn matrix_elements(&self, node: Node, matrix: u32, is_transposed: bool) -> Vec<Input> {
        let (quad, pair) = (node.at.rank % LANES / 4, node.at.rank % 4 * 2);
        let bytes = self.own_value(node).map(Value::bytes);
        let element = |nth: u32| {
            let (row, column) = if is_transposed { (pair + nth, quad) } else { (quad, pair + nth) };
            // The emulator logs what a lane gets, and a GPU the row that it names.
            let (giver, access, offset) = match (self.code().form, is_transposed) {
                (Form::Ptx, true) => (node.at, 2 * matrix + nth, 0),
                (Form::Ptx, false) => (node.at, matrix, nth),
                _ => (self.partner(node.at, 8 * matrix + row)?, 0, column),
            };
            let start = self.accesses(giver).get(access as usize)?.span?.start;
            let span = Span::new(start.saturating_add(2 * u64::from(offset)), 2);
            let found = bytes.as_ref().and_then(|it| it.chunks(2).nth(nth as usize));
            Some(Input {
                operand: nth as usize,
                ..self.memory(When::During(giver), Space::Shared, span, found).pop()?
            })
        };
        element(0).zip(element(1)).map_or_else(
            || unknown("the rows of this matrix are not in the history"),
            |it| <[_; 2]>::from(it).into(),
        )
    }

    /// The one that the instruction names, or the thread's own if that is outside its segment of the warp.
    fn lane_read(&self, at: At) -> Option<u32> {
        let decoded = self.decoded(at);
        let [_, named, limits, ..] = &decoded.sources[..] else { return None };
        let (own, named, limits) =
            (at.rank % LANES, self.bits(at, named)? as u32 % LANES, self.bits(at, limits)? as u32);
        let segment = (limits >> 8) % LANES;
        let bound = own & segment | (limits % LANES) & !segment;
        let lane = match decoded.special {
            Some(Special::ShuffleUp) => {
                return Some(own.checked_sub(named).filter(|&it| it >= bound).unwrap_or(own));
            }
            Some(Special::ShuffleDown) => own + named,
            Some(Special::ShuffleXor) => own ^ named,
            _ => own & segment | named & !segment,
        };
        Some(if lane <= bound { lane } else { own })
    }

    /// Lanes may meet from different shuffles, so one that is not at this one counts only if it makes fewer in all.
    fn is_absent(&self, at: At, lane: u32) -> bool {
        let rank = at.rank / LANES * LANES + lane;
        let shuffles = |rank| {
            let steps = (0..self.thread(rank).steps.len() as u32).map(|step| At { rank, step });
            steps.filter(|&at| self.decoded(at).kind == Kind::Shuffle && self.ran(at)).count()
        };
        self.threads().get(rank as usize).is_none_or(|other| {
            other.end == Ending::Exited
                && self.lead == 0
                && self.partner(at, lane).is_none()
                && shuffles(rank) < shuffles(at.rank)
        })
    }
}
