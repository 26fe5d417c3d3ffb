//! A thread's stack variables, and which of them an address was computed from. Only a `-G` build tells their bounds.

use std::collections::{BTreeMap, HashSet};

use rewarp_image::debug::Location;
use rewarp_isa::dataflow::Operand;
use rewarp_trace::Span;
use rewarp_trace::history::Form;

use crate::arrays::Array;
use crate::block::{At, Block};
use crate::flow::{Node, Part};

/// The variables that one function keeps on the stack. Their spans count from the first of them.
pub struct Frame {
    depot: i64,
    variables: Vec<Array>,
}

/// By function, for those that have any.
pub fn frames(program: &rewarp_history::Program) -> BTreeMap<u32, Frame> {
    let (mut frames, mut seen) = (BTreeMap::<_, Frame>::new(), HashSet::new());
    for index in program.instructions() {
        let scopes = program.places(index).iter().flat_map(|place| &place.scopes);
        for variable in scopes.filter(|&&it| seen.insert(it)).flat_map(|&it| program.info.variables(it)) {
            if let [(_, Location::Stack { depot, offset })] = variable.locations[..] {
                let frame = frames.entry(program.instruction(index).function);
                let array =
                    Array { symbol: variable.name.clone(), span: Span::new(offset, variable.ty.size()) };
                frame.or_insert(Frame { depot, variables: Vec::new() }).variables.push(array);
            }
        }
    }
    frames
}

impl Block {
    /// The variables of this step's function, and the local address that they count from.
    fn frame(&self, at: At) -> Option<(&[Array], u64)> {
        let frame = self.program.frames().get(&self.instruction(at).function)?;
        Some((&frame.variables, self.timeline(at.rank as usize).stack_variables(frame.depot, at.step)?))
    }

    /// Among those of all calls that are under way.
    pub fn local_variable_at(&self, at: At, address: u64) -> Option<Array> {
        self.frames(at).find_map(|call| {
            let (variables, start) = self.frame(call)?;
            let variable = variables.iter().find(|it| it.span.contains(address.wrapping_sub(start)))?;
            Some(Array {
                span: Span::new(start + variable.span.start, variable.span.len),
                ..variable.clone()
            })
        })
    }

    /// Whether `bits` is a pointer to `local`. Machine code handles the low word apart, and there no small number is an
    /// address.
    fn points_to(&self, bits: u64, local: u64) -> bool {
        let generic = self.capture.history.windows.local.start.wrapping_add(local);
        match self.code().form {
            Form::Ptx => bits == generic,
            Form::Sass { .. } => [local as u32, generic as u32].contains(&(bits as u32)),
        }
    }

    /// The compiler makes a variable's address by adding a constant to that of its frame. If `node` does so, this is the
    /// local address that results.
    fn address_in_frame(&self, node: Node) -> Option<u64> {
        let (sources, (_, start)) = (&self.decoded(node.at).sources, self.frame(node.at)?);
        let value = self.own_value(node)?.bits;
        if self.points_to(value, start) {
            return Some(start);
        }
        let bits = |source| self.bits(node.at, source);
        sources.iter().filter_map(bits).find(|&it| self.points_to(it, start))?;
        let constants = sources.iter().filter(|it| matches!(it.operand, Operand::Immediate(_)));
        constants.filter_map(bits).map(|it| start.wrapping_add(it)).find(|&it| self.points_to(value, it))
    }

    /// The variable that the access at `at` took its address from, if `span` is in none of those.
    pub fn overrun_local(&self, at: At, span: Span) -> Option<Array> {
        // A step that adds its own offset to the frame's address names a variable or a temporary outright.
        let (_, own_start) = self.frame(at).unzip();
        let base = self.decoded(at).address.first()?;
        let is_direct =
            self.bits(at, base).zip(own_start).is_some_and(|(it, start)| self.points_to(it, start));
        if is_direct || base.registers().iter().any(|&it| self.program.is_stack_pointer(it)) {
            return None;
        }
        let named = |node: Node| {
            let Part::Result { .. } = node.part else { return None };
            // The stack pointer comes from the caller's, but no variable of the caller's is reached by way of it.
            let moves_stack =
                self.instruction(node.at).writes.iter().any(|&it| self.program.is_stack_pointer(it));
            match self.address_in_frame(node) {
                Some(address) => Some(self.local_variable_at(node.at, address)),
                None => moves_stack.then_some(None),
            }
        };
        let behind = self.bases_of_address(at, named);
        // The compiler's temporaries have no known bounds.
        let bases: Vec<Array> = behind.bases.into_iter().collect::<Option<_>>()?;
        let is_outside =
            !behind.has_loaded_pointer && !behind.is_partial && bases.iter().all(|it| !it.span.covers(span));
        bases.into_iter().max_by_key(|it| it.span.start).filter(|_| is_outside)
    }
}
