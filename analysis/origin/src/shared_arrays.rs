//! A kernel's shared arrays, and which of them an address was computed from.

use rewarp_image::cubin::Cubin;
use rewarp_image::ptx;
use rewarp_trace::Span;
use rewarp_trace::history::{Code, Form};

use crate::End;
use crate::arrays::{Array, BehindAddress};
use crate::block::{At, Block};
use crate::flow::{From, Node, Part};

/// ptxas keeps the symbols of shared memory only in a `-G` build.
pub fn declared(code: &Code) -> Option<Vec<Array>> {
    let array = |symbol: &str, start, len| Array { symbol: symbol.into(), span: Span::new(start, len) };
    if code.form == Form::Ptx {
        let module = ptx::Module::parse(std::str::from_utf8(&code.image).ok()?).ok()?;
        let bodies = code.functions.iter().filter_map(|it| module.body(module.function(&it.name)?).ok());
        let all = bodies.flat_map(|body| body.variables).chain(module.variables.iter().cloned());
        return Some(
            all.filter(|it| it.space == ptx::Space::Shared).map(|it| array(&it.name, 0, it.size)).collect(),
        );
    }
    let cubin = Cubin::parse(&code.image).ok()?;
    let section = cubin.section_named(&format!(".nv.shared.{}", code.functions.first()?.container))?;
    let symbols = cubin.symbols.iter().filter(|it| it.section == Some(section) && it.size > 0);
    Some(symbols.map(|it| array(it.name, it.value, it.size)).collect())
}

impl Block {
    pub fn place_shared_arrays(&self) -> Vec<Array> {
        let placed = self.program.shared_arrays().iter().filter_map(|array| {
            let start = match self.code().form {
                Form::Ptx => self.shared_address(&array.symbol)?,
                Form::Sass { .. } => array.span.start,
            };
            let len = if array.span.len == 0 { self.launch.shared_bytes.into() } else { array.span.len };
            Some(Array { span: Span::new(start, len), ..array.clone() })
        });
        placed.collect()
    }

    /// The array that the access at `at` took its address from, if `span` is in none of those.
    pub fn overrun_array(&self, at: At, span: Span) -> Option<&Array> {
        let BehindAddress { bases, has_loaded_pointer: mut may_have_other, is_partial } =
            self.bases_of_address(at, |node| self.array_named(node));
        if self.code().form != Form::Ptx {
            // There any constant passes for the array that starts at it, zero above all, and dynamic memory has no symbol.
            let end = self.shared_arrays().iter().map(|it| it.span.end()).max()?;
            let has_only_zero = bases.iter().all(|it| it.span.start == 0);
            may_have_other |=
                has_only_zero && is_partial || self.launch.shared_bytes > 0 && span.start >= end;
        }
        let is_outside = !may_have_other && bases.iter().all(|it| !it.span.covers(span));
        bases.into_iter().max_by_key(|it| it.span.start > 0).filter(|_| is_outside)
    }

    /// The array whose address the step takes.
    fn array_named(&self, node: Node) -> Option<&Array> {
        let Part::Result { .. } = node.part else { return None };
        if let rewarp_isa::Instruction::Ptx(instruction) = self.program.decoded(self.index(node.at)) {
            return self.shared_arrays().iter().find(|it| instruction.offset_from(&it.symbol).is_some());
        }
        // From sm_90 on, the size of the driver's own part is added to an array's offset.
        let mut inputs = self.inputs(node, None).into_iter();
        let start = self.own_value(node)?.bits;
        let array = self.shared_arrays().iter().find(|it| it.span.start == start)?;
        inputs
            .all(|it| {
                matches!(it.from, From::End(End::Constant))
                    || it.node().is_some_and(|it| self.is_constant(it))
            })
            .then_some(array)
    }
}
