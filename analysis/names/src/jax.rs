//! XLA puts each operation of a compiled program in an NVTX range, such as `Thunk:#name=jit(f)/div,hlo_op=fusion.3#`.

use rewarp_trace::NvtxRange;

use crate::{Framework, Operation};

pub struct Jax;

impl Framework for Jax {
    fn annotated(&self, ranges: &[NvtxRange]) -> Option<Operation> {
        let fields = ranges.iter().rev().find_map(|it| it.name.strip_prefix("Thunk:#")?.strip_suffix('#'))?;
        // A command buffer is a graph of many operations.
        let (source, operator) =
            fields.rsplit_once("hlo_op=").filter(|it| !it.1.starts_with("command_buffer"))?;
        let source = source.strip_prefix("name=").and_then(|it| it.strip_suffix(','));
        Some(Operation {
            operator: operator.split(',').next().map(Into::into),
            outer_operator: source.filter(|it| !it.is_empty()).map(Into::into),
            node: None,
            is_compiled: true,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_names_the_operation_and_its_source() {
        let names = |name: &str| {
            let found = Jax.annotated(&[NvtxRange { domain: Some("TSL".into()), name: name.into() }]);
            found.map(|it| [it.operator, it.outer_operator].map(Option::unwrap_or_default).join(" of "))
        };
        let dot = "Thunk:#name=jit(f)/dot_general,hlo_op=gemm_fusion.1,unique_hlo_op_id=7#";
        assert_eq!(names(dot).as_deref(), Some("gemm_fusion.1 of jit(f)/dot_general"));
        assert_eq!(names("Thunk:#hlo_op=command_buffer.2#").or(names("XlaModule:#hlo_module=jit_f#")), None);
    }
}
