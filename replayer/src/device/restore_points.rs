//! Copies of memory that a device keeps, to go back to.

use std::time::Duration;

use rewarp_trace::Span;

use crate::Error;

/// Each copy for seeking has a slot below this number.
pub const STASH_SLOTS: usize = 12;
/// For running a few launches again. It is filled often, so it need not be emptied first.
pub const RERUN_SLOT: usize = STASH_SLOTS;

pub trait RestorePointStore {
    /// Copies `spans` aside, in an empty slot. False if there is no room.
    fn save_restore_point(&mut self, slot: usize, spans: &[Span]) -> Result<bool, Error>;
    /// Likewise, with the host's memory for what the device has no room for, if getting that takes less than `worth`.
    fn save_restore_point_with_host(
        &mut self,
        _slot: usize,
        _spans: &[Span],
        _worth: Duration,
    ) -> Result<bool, Error> {
        Ok(false)
    }
    /// Puts a copy back, and keeps it. Its spans are all mapped. False if the device has needed its room since.
    fn load_restore_point(&mut self, slot: usize) -> Result<bool, Error>;
    fn discard(&mut self, slot: usize) -> Result<(), Error>;
}
