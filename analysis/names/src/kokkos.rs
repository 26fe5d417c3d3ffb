//! All of a Kokkos program's kernels have one name, but the recorder makes a range of each one's label.

use rewarp_trace::NvtxRange;

use crate::{Framework, Operation};

pub struct Kokkos;

impl Framework for Kokkos {
    fn annotated(&self, ranges: &[NvtxRange]) -> Option<Operation> {
        let range = ranges.iter().rfind(|it| it.domain.as_deref() == Some(NvtxRange::KOKKOS_KERNEL))?;
        Some(Operation { operator: Some(range.name.clone()), ..Operation::default() })
    }
}
