//! Tells a loop that waits from one that works: it polls the same addresses again and changes nothing.
//!
//! A wrong answer changes only who runs next, and how fast the virtual clock goes.

use super::context::activity;

/// Repeats after which a loop counts as waiting.
const REPEATS: u32 = 8;

#[derive(Default)]
pub struct SpinDetector {
    /// What an earlier time round polled. It is renewed at each power of two of `polls`, which finds a
    /// cycle of any length (Brent's method), as when an inner loop goes over several flags.
    anchor: u64,
    polls: u64,
    repeats: u32,
    /// What the warp's previous turn did after its last backward branch.
    unfinished: (u8, u64),
}

impl SpinDetector {
    pub fn pause(&mut self, activity: u8, polled: u64) {
        self.unfinished = (self.unfinished.0 | activity, self.unfinished.1.wrapping_add(polled));
    }

    /// Takes the activity and the polled addresses of one time round.
    pub fn loop_back(&mut self, activity: u8, polled: u64) -> bool {
        self.pause(activity, polled);
        let (activity, polled) = std::mem::take(&mut self.unfinished);
        if activity & activity::WROTE != 0 {
            *self = SpinDetector::default();
        } else if activity & activity::POLLED != 0 {
            self.polls += 1;
            self.repeats += u32::from(polled == self.anchor);
            if self.polls.is_power_of_two() {
                self.anchor = polled;
            }
        }
        let waits = self.repeats >= REPEATS;
        if waits {
            *self = SpinDetector::default();
        }
        waits
    }
}
