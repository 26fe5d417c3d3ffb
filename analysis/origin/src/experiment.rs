//! Follows a value through a launch whose history does not show the way: through tensor copies, the products of a
//! warpgroup, or textures.
//!
//! The launch is run with more and more of its inputs set to zero, and bisection finds the element with which the value
//! goes. From the lowest address up and from the highest down, that gives both factors of a product.

use rewarp_isa::dataflow::operation_name;
use rewarp_replayer::{Budget, Work};
use rewarp_trace::history::Space;
use rewarp_trace::{Span, SpanSet};

use crate::block::Program;
use crate::chain::{Cursor, Walk};
use crate::value::{Float, Type, Value};
use crate::{Action, Link, Result, Spot, Tracer};

const EXPERIMENT_WORK: Work = Work::seconds(5);
/// An output is searched for a NaN in so many of its changed pages.
const PAGES_SEARCHED: usize = 4096;
const PAGES_COMPARED: usize = 4;
/// The upper half of the NaN that the GPU makes, in each type of 16 or 32 bits.
const MADE_NAN: [u8; 2] = 0x7fff_u16.to_le_bytes();

/// An element of global memory that a launch read.
#[derive(Clone, Copy, PartialEq)]
pub struct Factor {
    pub span: Span,
    pub value: Value,
}

/// Whether `now` is still much the same as `recorded`. An infinity becomes a NaN when its other factor is zeroed.
fn remains(recorded: Value, now: Value) -> bool {
    match recorded.lanes().zip(now.lanes()).next() {
        _ if recorded.class().is_some() => now.class().is_some(),
        Some((recorded, now)) => now / recorded >= 0.5,
        None => now.bits == recorded.bits,
    }
}

/// The parts of `all` that lie between these distances from its start, not counting its gaps.
fn between(all: &SpanSet, start: u64, end: u64) -> Vec<Span> {
    let placed = all.iter().scan(0, |next, span| Some((std::mem::replace(next, *next + span.len), span)));
    let part = |(offset, span): (u64, Span)| {
        let common = Span::new(offset, span.len).intersection(Span::between(start, end))?;
        Some(Span::new(span.start + common.start - offset, common.len))
    };
    placed.filter_map(part).collect()
}

impl Program {
    /// That of the factors of its matrix products.
    fn factor_type(&self) -> Option<Float> {
        let products =
            self.decoded_instructions.iter().filter(|it| operation_name(&it.name) == Some("matrix product"));
        products.filter_map(|it| it.sources.first()?.float()).next()
    }
}

impl Tracer<'_> {
    /// Goes on to an input of this launch that the chain's value depends on, if the chain knows where the launch left that.
    pub(crate) fn experiment(&mut self, launch: u64, walk: &mut Walk) -> Result<Option<Cursor>> {
        let Some((_, result, value)) = walk.result.take().filter(|it| it.0 == launch) else {
            return Ok(None);
        };
        let description = format!("launch {launch} {}", self.session.label(launch)?);
        let link = |it: &Factor| {
            let spot = Spot::Event { description: description.clone(), launch, call: None };
            Link::new(spot, Action::Loads(Space::Global, it.span), Some(it.value))
        };
        let factors = self.factors(launch, result, value)?;
        let Some((first, others)) = factors.split_first() else { return Ok(None) };
        walk.chain.push(Link { passed_over: others.iter().map(link).collect(), ..link(first) });
        walk.chain.note(format!(
            "the history of launch {launch} does not show the way; its input is the one without which its result goes, in runs \
             with parts of its inputs set to zero"
        ));
        let before = self.session.position(launch, false)?;
        Ok(Some(Cursor::Memory { before, span: first.span, value: Some(first.value) }))
    }

    /// Inputs without which the launch does not leave `value` at `result`: a NaN first, and else the largest. It is empty
    /// if experiments cannot tell.
    pub(crate) fn factors(&mut self, launch: u64, result: Span, value: Value) -> Result<Vec<Factor>> {
        if let Some((_, factors)) = self.experiment.as_ref().filter(|it| it.0 == (launch, result)) {
            return Ok(factors.clone());
        }
        let (kernel, code) = (self.session.launch(launch)?.kernel, self.session.code(launch)?);
        let ty = self.program(kernel, &code)?.factor_type().map_or(value.ty, Type::Float);
        let unit = if let Type::Float(float) = ty { float.size().into() } else { 4 };
        let reach = self.session.reach(launch)?;
        let aligned =
            reach.iter().map(|it| Span::between(it.start.next_multiple_of(unit), it.end() / unit * unit));
        let trial = Trial { launch, result, value, inputs: aligned.collect(), unit };
        let (budget, mut factors) = (self.session.budget(EXPERIMENT_WORK), Vec::<Factor>::new());
        for is_upwards in [true, false] {
            let Some(span) = self.bisect(&trial, is_upwards, budget)? else { break };
            factors.push(Factor { span, value: Value::of_bytes(&self.session.read(launch, span)?, ty) });
        }
        factors.dedup();
        // A NaN is the largest in this order.
        let size = |it: &Factor| it.value.lanes().next().map_or(0.0, f64::abs);
        factors.sort_by(|one, other| size(other).total_cmp(&size(one)));
        self.experiment = Some(((launch, result), factors.clone()));
        Ok(factors)
    }

    fn bisect(&mut self, trial: &Trial, is_upwards: bool, budget: Budget) -> Result<Option<Span>> {
        let &Trial { launch, result, value, ref inputs, unit } = trial;
        let total = inputs.iter().map(|it| it.len).sum::<u64>();
        let elements = |from: u64, to: u64| match is_upwards {
            true => between(inputs, from * unit, to * unit),
            false => between(inputs, total - to * unit, total - from * unit),
        };
        let mut remains_with = |zeroed: u64| -> Result<Option<bool>> {
            if self.session.has_used_up(&budget) {
                return Ok(None);
            }
            let left = self.session.run_with_zeros(launch, elements(0, zeroed), result)?;
            Ok(left.map(|bytes| remains(value, Value::of_bytes(&bytes, value.ty))))
        };
        // It remains with `few` zeroed, and not with `many`.
        let (mut few, mut many) = (0, total / unit);
        if remains_with(few)? != Some(true) || remains_with(many)? != Some(false) {
            return Ok(None);
        }
        while many - few > 1 {
            let middle = few.midpoint(many);
            let Some(remains) = remains_with(middle)? else { return Ok(None) };
            *if remains { &mut few } else { &mut many } = middle;
        }
        Ok(elements(few, many).pop())
    }

    /// A place where the launch has newly left a NaN of its own making, for one whose stores have no known address.
    pub(crate) fn new_nan(&mut self, launch: u64) -> Result<Option<(Span, Value)>> {
        let (pages, after) = (self.session.changed_pages(launch)?, self.session.position(launch, true)?);
        let mut candidates = Vec::new();
        for &page in pages.iter().take(PAGES_SEARCHED) {
            let bytes = self.session.read_at(after, page)?;
            candidates.extend(bytes.as_chunks().0.contains(&MADE_NAN).then_some((page, bytes)));
            if candidates.len() == PAGES_COMPARED {
                break;
            }
        }
        for (page, bytes) in candidates {
            let before = self.session.read(launch, page)?;
            let mut halves = before.as_chunks().0.iter().zip(bytes.as_chunks().0);
            if let Some(index) = halves.position(|(old, new)| *new == MADE_NAN && *old != MADE_NAN) {
                let value = Value::of_bytes(&MADE_NAN, Type::Float(Float::Half));
                return Ok(Some((Span::new(page.start + 2 * index as u64, 2), value)));
            }
        }
        Ok(None)
    }
}

struct Trial {
    launch: u64,
    result: Span,
    value: Value,
    inputs: SpanSet,
    /// The size of an input's element.
    unit: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn distances_leave_out_the_gaps() {
        let all = SpanSet::from_iter([Span::new(100, 10), Span::new(200, 10)]);
        assert_eq!(between(&all, 8, 14), [Span::new(108, 2), Span::new(200, 4)]);
        assert!(between(&all, 0, 0).is_empty());
    }
}
