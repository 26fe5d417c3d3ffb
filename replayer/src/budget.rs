//! Bounds on how far an answer is pursued. They count work, so a busy machine gives the same answer as an idle one.
//!
//! A trace does not tell how long its kernels take, so the count can be far too low. The clock therefore guards each
//! budget, at many times what its work should take, and the user is told when that ends a search.

use std::time::{Duration, Instant};

use rewarp_trace::{Event, Launch};
use serde::{Deserialize, Serialize};

/// A budget's guard is the first, and the second times what its work should take.
const GUARD: (Duration, u32) = (Duration::from_secs(30), 10);

/// A count, weighted so that one unit takes about a nanosecond.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Work(pub(crate) u64);

impl Work {
    /// What takes about this long on an idle machine.
    pub const fn seconds(seconds: u64) -> Work {
        Work(seconds * 1_000_000_000)
    }

    pub(crate) fn less(self, other: Work) -> Work {
        Work(self.0.saturating_sub(other.0))
    }

    /// Of decoding and going through the steps of a history, or the slots of a journal.
    pub(crate) fn of_log(entries: u64) -> Work {
        Work(50 * entries)
    }

    /// Of a launch that is given up. Longer timeouts count alike, since a search for an order measures its own.
    pub(crate) fn of_timeout(timeout: Duration) -> Work {
        Work(timeout.min(Duration::from_secs(2)).as_nanos() as u64)
    }
}

/// What a device's operations count as.
pub struct Costs {
    pub start: Work,
    pub probed_run: Work,
    /// Of disassembling and rewriting a kernel.
    pub first_probing: Work,
    launch: u64,
    threads_per_unit: u64,
    device_bytes_per_unit: u64,
}

impl Costs {
    /// As on an H100.
    pub const GPU: Costs = Costs {
        start: Work(500_000_000),
        probed_run: Work(75_000_000),
        first_probing: Work(300_000_000),
        launch: 5000,
        threads_per_unit: 64,
        device_bytes_per_unit: 1000,
    };
    /// Each instruction that a thread runs counts as one more unit.
    pub const EMULATOR: Costs = Costs {
        start: Work(10_000_000),
        probed_run: Work(1_000_000),
        first_probing: Work(0),
        launch: 20_000,
        threads_per_unit: 1,
        device_bytes_per_unit: 10,
    };

    pub fn of_launch(&self, launch: &Launch) -> Work {
        let threads = launch.grid.volume().saturating_mul(launch.block.volume());
        Work(self.launch.saturating_add(threads / self.threads_per_unit))
    }

    /// Of hashing, filling or copying them within the device.
    pub fn of_device_bytes(&self, bytes: u64) -> Work {
        Work(self.launch + bytes / self.device_bytes_per_unit)
    }

    /// Of copying them between the host and the device.
    pub fn of_host_bytes(&self, bytes: u64) -> Work {
        Work(self.launch + bytes / 10)
    }

    /// Without its launches.
    pub fn of_event(&self, event: &Event) -> Work {
        match event {
            Event::Write { data, .. } | Event::Read { data, .. } => self.of_host_bytes(data.size()),
            Event::Copy { to, .. } | Event::Fill { to, .. } => self.of_device_bytes(to.size()),
            Event::HashPoint(it) => {
                self.of_device_bytes(it.spans.iter().fold(0, |bytes, span| span.len.saturating_add(bytes)))
            }
            _ => Work(100),
        }
    }
}

/// An allowance from some moment on.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// What the meter had counted by then.
    spent_before: Work,
    /// `None` if only time bounds it.
    work: Option<Work>,
    pub(crate) began: Instant,
    time: Duration,
}

impl Budget {
    /// For a time limit that the user has asked for.
    pub fn of_time(time: Duration) -> Budget {
        Budget { spent_before: Work(0), work: None, began: Instant::now(), time }
    }

    /// The first of so many equal parts.
    pub fn first_of(self, parts: u32) -> Budget {
        let work = self.work.map(|work| Work(work.0 / u64::from(parts)));
        Budget { work, time: self.time / parts, ..self }
    }

    /// By the clock alone. This is for work on the host, whose amount has a bound of its own.
    pub fn is_overdue(&self) -> bool {
        self.began.elapsed() > self.time
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Meter {
    pub spent: Work,
    /// The clock has ended a search that had work left, and the user has yet to be told.
    pub guard_has_fired: bool,
}

impl Meter {
    pub fn charge(&mut self, work: Work) {
        self.spent.0 = self.spent.0.saturating_add(work.0);
    }

    pub fn budget(&self, work: Work) -> Budget {
        let time = GUARD.0 + GUARD.1 * Duration::from_nanos(work.0);
        Budget { spent_before: self.spent, work: Some(work), began: Instant::now(), time }
    }

    /// Since a budget began.
    pub fn spent_of(&self, budget: &Budget) -> Work {
        self.spent.less(budget.spent_before)
    }

    pub fn has_used_up(&mut self, budget: &Budget) -> bool {
        if budget.work.is_some_and(|work| self.spent_of(budget) >= work) {
            return true;
        }
        let is_overdue = budget.is_overdue();
        self.guard_has_fired |= is_overdue && budget.work.is_some();
        is_overdue
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_counts_the_work_since_it_began() {
        let mut meter = Meter::default();
        meter.charge(Work::seconds(1000));
        let budget = meter.budget(Work::seconds(300));
        meter.charge(Work::seconds(100));
        assert!(meter.has_used_up(&budget.first_of(3)) && !meter.has_used_up(&budget));
        meter.charge(Work(u64::MAX));
        assert!(meter.has_used_up(&budget) && !meter.guard_has_fired);
    }

    #[test]
    fn a_guard_is_disclosed_and_the_users_own_limit_is_not() {
        let (mut meter, past) = (Meter::default(), Instant::now() - Duration::from_millis(1));
        let overdue = |budget| Budget { began: past, time: Duration::ZERO, ..budget };
        assert!(meter.has_used_up(&overdue(Budget::of_time(Duration::MAX))) && !meter.guard_has_fired);
        assert!(meter.has_used_up(&overdue(meter.budget(Work::seconds(1)))) && meter.guard_has_fired);
    }
}
