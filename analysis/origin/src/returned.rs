//! Follows what the program got from the device back to where it was made.

use rewarp_trace::{Position, Span};

use crate::chain::Cursor;
use crate::{Chain, Result, Tracer, Value};

impl Tracer<'_> {
    /// The chain that leads to `value`, which global memory held at `address` before the event at `before`.
    pub fn origin_of_memory(&mut self, before: Position, address: u64, value: Value) -> Result<Chain> {
        let (mut walk, span) = (self.walk_at(before)?, Span::new(address, value.size.into()));
        self.follow(Some(Cursor::Memory { before, span, value: Some(value) }), &mut walk)?;
        Ok(walk.chain)
    }
}
