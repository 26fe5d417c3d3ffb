//! Copies of memory that a device keeps, to go back to.

use rewarp_trace::Span;

use crate::Error;

pub trait Stash {
    /// Copies `spans` aside, in place of any earlier copy. False if there is no room.
    fn stash(&mut self, spans: &[Span]) -> Result<bool, Error>;
    /// Puts the copy back, and keeps it. Its spans are all mapped.
    fn unstash(&mut self) -> Result<(), Error>;
}
