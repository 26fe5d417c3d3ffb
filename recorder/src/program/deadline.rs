//! `record --timeout`. A process that uses the GPU first gets the time to give its last state, and is then killed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rewarp_trace::{Position, TriggerCause};

use super::signals;
use crate::triggers::Triggers;

/// For the shim to begin, and to end.
const PATIENCE: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(130));

#[derive(Clone)]
pub struct Deadline {
    time: Instant,
    has_struck: Arc<AtomicBool>,
    has_asked: bool,
}

impl Deadline {
    pub fn after(limit: Duration) -> Option<Self> {
        Some(Deadline {
            time: Instant::now().checked_add(limit)?,
            has_struck: Arc::default(),
            has_asked: false,
        })
    }

    fn lateness(&self) -> Option<Duration> {
        Instant::now().checked_duration_since(self.time)
    }

    pub fn has_struck(&self) -> bool {
        self.has_struck.load(Ordering::Relaxed)
    }

    fn strike(&self, pid: u32) {
        self.has_struck.fetch_or(signals::end(pid), Ordering::Relaxed);
    }

    /// For a process that is being recorded, and is still there.
    pub fn tend_recorded(&mut self, pid: u32, triggers: &mut Triggers, at: Position) {
        let Some(lateness) = self.lateness() else { return };
        if !std::mem::replace(&mut self.has_asked, true) {
            triggers.request(TriggerCause::Timeout, at);
            self.has_struck.store(true, Ordering::Relaxed);
        }
        let patience = if triggers.is_ignored(TriggerCause::Timeout) { PATIENCE.0 } else { PATIENCE.1 };
        if !triggers.is_awaiting(TriggerCause::Timeout) || lateness > patience {
            self.strike(pid);
        }
    }

    /// For the recorder's child, which goes last: a launcher would take its ranks with it.
    pub fn tend_child(&self, pid: u32, is_recording: bool) {
        if self.lateness().is_some_and(|lateness| !is_recording || lateness > PATIENCE.1) {
            self.strike(pid);
        }
    }
}
