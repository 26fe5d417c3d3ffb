//! Judges accesses to a framework's pool by its tensors. To the driver the whole pool is a few allocations.

use std::collections::BTreeMap;

use rewarp_names::Context;
use rewarp_origin::{Misuse, TensorMisuse};
use rewarp_trace::{Caller, Event, Launch, Span, SpanSet, Tensor, TensorChange, Tensors};

use super::signs::Stray;

/// Of one instruction in one launch.
const MAX_REACHED: usize = 64;

pub struct Pool {
    pub context: Context,
    /// The latest to be freed at each address.
    freed: Tensors,
    /// All that tensors have had, until the driver gets it back.
    used: SpanSet,
}

/// The tensors that one instruction has reached in a launch, by address, each with its lowest access.
#[derive(Default)]
pub struct Reached {
    tensors: BTreeMap<u64, Stray>,
    /// The elements of the latest, from its lowest access on.
    latest: Option<Span>,
    /// Its lowest access that is in no tensor's elements.
    outside: Option<Stray>,
}

/// An access that may be wrong, which the pointers behind its address will tell.
pub struct Doubt {
    pub site: u32,
    pub access: Stray,
    /// It is in no live tensor, so it is wrong whatever they are.
    pub is_outside: bool,
    /// The starts of all tensors that its instruction reached.
    reached: Vec<u64>,
}

impl Pool {
    pub fn new(context: Context) -> Pool {
        let mut used = SpanSet::default();
        context.tensors().iter().filter(|it| !it.is_view()).for_each(|it| used.insert(it.block));
        Pool { context, freed: Tensors::default(), used }
    }

    pub fn is_used(&self) -> bool {
        self.used.iter().next().is_some()
    }

    /// `allocation_at` gives the driver's allocation that has an address.
    pub fn follow(&mut self, event: &Event, allocation_at: impl Fn(u64) -> Option<Span>) {
        match event {
            Event::Caller(caller) => {
                if let Caller::Tensors(changes) = caller {
                    for change in changes {
                        if let TensorChange::Made(tensor @ Tensor { block, .. }) = change
                            && !tensor.is_view()
                        {
                            self.used.insert(allocation_at(block.start).unwrap_or(*block));
                        }
                    }
                }
                for tensor in self.context.note(caller.clone()) {
                    self.freed.apply(TensorChange::Made(tensor));
                }
            }
            &Event::Allocate { span, .. } | &Event::Unmap { span } => self.used.remove(span),
            _ => {}
        }
    }

    /// Whether the access is in the pool, but in no tensor's elements.
    pub fn note(&self, reached: &mut Reached, access: Stray) -> bool {
        let span = access.span;
        if reached.latest.is_some_and(|it| it.covers(span)) || !self.used.covers(span) {
            return false;
        }
        let tensor = self.context.tensor_at(span.start).map(Tensor::span).filter(|it| it.covers(span));
        let lowest = match tensor {
            Some(_) if reached.tensors.len() == MAX_REACHED => return false,
            Some(tensor) => reached.tensors.entry(tensor.start).or_insert(access),
            None => reached.outside.get_or_insert(access),
        };
        if span.start < lowest.span.start {
            *lowest = access;
        }
        reached.latest = tensor.map(|it| Span::between(lowest.span.start, it.end()));
        tensor.is_none()
    }

    /// An instruction that stays within one tensor, which the launch was given, raises none. The likeliest come first.
    pub fn doubts(
        &self,
        launch: &Launch,
        site: u32,
        Reached { tensors, outside, .. }: Reached,
    ) -> Vec<Doubt> {
        let given = Vec::from_iter(
            launch.words().filter_map(|it| self.context.tensor_at(it)).map(|it| it.block.start),
        );
        let reached = Vec::from_iter(tensors.keys().copied());
        let mut inside = Vec::from_iter(
            tensors.into_iter().rev().filter(|(start, _)| reached.len() > 1 || !given.contains(start)),
        );
        inside.sort_by_key(|(start, _)| given.contains(start));
        let all =
            outside.map(|it| (it, true)).into_iter().chain(inside.into_iter().map(|(_, it)| (it, false)));
        all.map(|(access, is_outside)| Doubt { site, access, is_outside, reached: reached.clone() }).collect()
    }

    /// `bases` are the pointers that its address was computed from, as far as they are known.
    pub fn judge(&self, Doubt { access, is_outside, reached, .. }: &Doubt, bases: &[u64]) -> Option<Misuse> {
        let Stray { kind: access, span, .. } = *access;
        let hit = self.context.tensor_at(span.start);
        let is_own = |base: &u64| hit.is_some_and(|it| it.block.contains(*base));
        // Libraries move a pointer to before its tensor, and so into another, which they then never reach.
        let meant = bases.iter().filter_map(|&base| {
            self.context
                .tensor_at(base)
                .filter(|it| it.block.start == base || reached.contains(&it.block.start))
        });
        let meant = if bases.iter().any(is_own) {
            hit
        } else {
            meant.min_by_key(|it| it.block.start.abs_diff(span.start))
        };
        let freed = self.freed.at(span.start).filter(|_| hit.is_none());
        let misuse = match (meant, hit) {
            (Some(meant), _) if !meant.span().covers(span) => {
                TensorMisuse::Overrun { meant: meant.clone(), hit: hit.filter(|it| *it != meant).cloned() }
            }
            // A graph owns memory that the framework counts as free.
            _ if !is_outside || self.context.is_in_graph() => return None,
            (_, Some(hit)) => TensorMisuse::Overrun { meant: hit.clone(), hit: None },
            (_, None) => freed.cloned().map_or(TensorMisuse::Outside, TensorMisuse::Freed),
        };
        Some(Misuse::Tensor { access, span, misuse: Box::new(misuse) })
    }
}
