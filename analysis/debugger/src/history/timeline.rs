//! One thread as the debugger sees it: with frames for inlined calls, and registers by name.

use std::ops::Deref;

use rewarp_history::Write;
use rewarp_image::debug::CodeContext;
use rewarp_trace::Dim3;

use super::block::Block;
use crate::unknown::Unknown;

#[derive(Clone, Copy)]
pub(crate) struct Timeline<'a> {
    pub block: &'a Block,
    pub indexed: rewarp_history::Timeline<'a>,
}

impl<'a> Deref for Timeline<'a> {
    type Target = rewarp_history::Timeline<'a>;

    fn deref(&self) -> &Self::Target {
        &self.indexed
    }
}

/// One function on the stack, real or inlined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    /// For a caller, the step of its call.
    pub step: u32,
    pub level: usize,
}

impl<'a> Timeline<'a> {
    /// The first step that can be stood on.
    pub fn first(self) -> u32 {
        self.block.first_stop().min(self.last())
    }

    pub fn thread_index(self) -> Dim3 {
        self.block.launch().block.index_of(self.rank as u64)
    }

    pub fn place(self, point: Point) -> &'a CodeContext {
        &self.places(point.step)[point.level]
    }

    pub fn innermost(self, step: u32) -> Point {
        Point { step, level: self.places(step).len() - 1 }
    }

    /// The frames from this one outwards.
    pub fn stack(self, top: Point) -> impl Iterator<Item = Point> {
        std::iter::successors(Some(top), move |point| match point.level.checked_sub(1) {
            Some(level) => Some(Point { step: point.step, level }),
            None => self.activation(point.step).call().map(|call| self.innermost(call)),
        })
    }

    /// The latest step up to this one at which its activation was at this offset.
    pub fn last_visit(self, offset: u32, step: u32) -> Option<u32> {
        let visits = self.visits(self.block.at_offset(self.index(step), offset)?);
        let activation = self.activation(step);
        let earlier = visits[..visits.partition_point(|&visit| visit <= step)].iter().rev().copied();
        earlier.take_while(|&visit| visit >= activation.start).find(|&it| self.activation(it) == activation)
    }

    /// Every write of the register with this name.
    pub fn writes(self, name: &str) -> &'a [Write] {
        self.number(name).map_or(&[], |register| self.indexed.writes(register))
    }

    fn number(self, name: &str) -> Option<u32> {
        self.block.register_numbers.get(name).copied()
    }

    /// The earlier writes of a register by the activation that this step is in, latest first.
    pub fn own_writes(self, name: &str, step: u32) -> impl Iterator<Item = Write> + use<'a> {
        self.number(name).into_iter().flat_map(move |register| self.indexed.own_writes(register, step))
    }

    /// The write whose value a register holds at this step.
    pub fn last_write(self, name: &str, step: u32) -> Option<Write> {
        self.visible_writes(self.number(name)?, step).next()
    }

    /// What this step wrote to a register.
    pub fn result(self, name: &str, step: u32) -> Result<u128, Unknown> {
        self.number(name).and_then(|register| self.indexed.result(register, step)).ok_or(Unknown::NotLogged)
    }

    pub fn written(self, write: Write) -> Result<u128, Unknown> {
        self.indexed.written(write).ok_or(Unknown::NotLogged)
    }

    pub fn register(self, name: &str, step: u32) -> Result<u128, Unknown> {
        self.written(self.last_write(name, step).ok_or(Unknown::NotYetSet)?)
    }
}
