//! The pointers that an access's address was computed from.

use rewarp_trace::{Dim3, Span};

use crate::block::At;
use crate::flow::{Node, Part};
use crate::{Place, Result, Tracer, Type, Value};

impl Tracer<'_> {
    /// For a thread's access to `span`: its place, and the parameters and loaded words that point into an allocation and
    /// go into its address. `None` if the history does not have the access.
    pub fn bases_of_access(
        &mut self,
        launch: u64,
        (block, thread): (Dim3, Dim3),
        instruction: u32,
        span: Span,
    ) -> Result<Option<(Place, Vec<u64>)>> {
        let block = self.block(launch, block, thread)?;
        let rank = block.launch.block.rank_of(thread) as u32;
        let accesses = block.threads().get(rank as usize).into_iter().flat_map(|it| &it.accesses);
        let there = accesses.filter(|it| it.span.is_some_and(|it| it.intersection(span).is_some()));
        let Some(at) = there.map(|it| At { rank, step: it.step }).find(|&at| block.index(at) == instruction)
        else {
            return Ok(None);
        };
        let address = Value::new(span.start, 8, Type::Untyped);
        let slice = block.slice(block.step(Node { at, part: Part::Address }, Some(address)));
        let walk = self.walk_near(&block)?;
        let pointers = (0..slice.leaves.len()).filter_map(|leaf| walk.pointer(&block, &slice, leaf));
        Ok(Some((block.place(at), pointers.collect())))
    }
}
