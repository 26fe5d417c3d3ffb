//! Tells how far replay has got.

use std::collections::HashSet;

use rewarp_trace::KernelId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Reached {
    pub launch: u64,
    /// How many kernels the worker has run. The first run of each loads its code, so it says nothing of the pace.
    pub kernels: usize,
}

pub struct Progress<'a> {
    listener: Box<dyn FnMut(Reached) + 'a>,
    kernels: HashSet<KernelId>,
}

impl<'a> Progress<'a> {
    pub fn new(listener: impl FnMut(Reached) + 'a) -> Self {
        Progress { listener: Box::new(listener), kernels: HashSet::new() }
    }

    pub fn note_run(&mut self, kernel: KernelId) {
        self.kernels.insert(kernel);
    }

    pub fn tell(&mut self, launch: u64) {
        (self.listener)(Reached { launch, kernels: self.kernels.len() });
    }
}
