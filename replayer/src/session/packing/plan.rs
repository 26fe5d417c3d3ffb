//! What is to go into a pack.

use std::collections::BTreeMap;

use rewarp_trace::{Dim3, KernelId, SpanSet, Trial, Variable};

use super::{Packing, Stretch};

pub struct Plan<'a> {
    pub stretch: &'a Stretch,
    pub kept: SpanSet,
    pub packing: &'a Packing,
    pub histories: &'a [(u64, Dim3)],
    pub trial: Option<&'a Replacement<'a>>,
}

pub struct Replacement<'a> {
    pub name: &'a str,
    pub kernels: BTreeMap<KernelId, Rebuilt<'a>>,
}

pub struct Rebuilt<'a> {
    pub image: &'a [u8],
    pub symbol: String,
    /// Those that keep their recorded addresses and contents.
    pub variables: Vec<Variable>,
}

impl Replacement<'_> {
    pub fn description(&self) -> Trial {
        Trial {
            image: self.name.into(),
            kernels: self.kernels.values().map(|it| it.symbol.clone()).collect(),
        }
    }
}
