//! Restore points in device memory.

use rewarp_trace::Span;

use super::Gpu;
use crate::Error;
use crate::device::Stash;

impl Stash for Gpu {
    fn stash(&mut self, spans: &[Span]) -> Result<bool, Error> {
        self.memory.stash(spans)
    }

    fn unstash(&mut self) -> Result<(), Error> {
        self.memory.unstash()
    }
}
