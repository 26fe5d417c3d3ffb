//! Threads that share one pinned or managed allocation take their turns in the recorded order.
//!
//! The trace has such memory as whole pages, each with what every thread had been given by then. So a page is stored
//! only once each of those threads has begun the calls that came before it: until then it holds that thread's future.

use std::collections::HashMap;
use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use rewarp_trace::api_log::HostThread;

use super::process::{self, Stop};
use super::{Matched, PATIENCE, Rerun, lock};

/// A page may also hold a thread's own stores. If that thread is running, it gets this long to make them first.
const GRACE: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(50);
/// The clock runs on while a debugger holds the program, so a longer nap counts as this.
const LONGEST_NAP: Duration = Duration::from_millis(200);

/// By recorded thread.
pub type Activities = HashMap<HostThread, Activity>;

pub struct Activity {
    /// The kernel's id of the live thread.
    task: u32,
    /// The event of the call that it is in.
    call: Option<u64>,
    awaits_turn: bool,
    /// When that last changed.
    since: Instant,
}

impl Activity {
    fn is_at_rest(&self) -> bool {
        self.awaits_turn
            || self.since.elapsed() > GRACE
            || self.call.is_none() && process::is_asleep(self.task)
    }
}

/// Returns when the pages that come with this call can be stored.
pub fn await_turn(
    mut rerun: MutexGuard<'static, Rerun>,
    matched: &Matched,
) -> Result<MutexGuard<'static, Rerun>, Stop> {
    if !rerun.script.has_threads() {
        return Ok(rerun);
    }
    let (mut progress, mut stalled) = (rerun.progress, Duration::ZERO);
    while let Some(address) = rerun.page_out_of_turn(matched)? {
        if stalled > rerun.recorded_time().saturating_add(PATIENCE) {
            return Err(out_of_order(address, Some(matched.entry.at.launch)));
        }
        rerun.note_activity(matched.thread, Some(matched.entry.at.event), true);
        drop(rerun);
        let began = Instant::now();
        std::thread::sleep(NAP);
        rerun = lock();
        let is_stalled = std::mem::replace(&mut progress, rerun.progress) == progress;
        stalled = if is_stalled { stalled + began.elapsed().min(LONGEST_NAP) } else { Duration::ZERO };
    }
    rerun.note_activity(matched.thread, Some(matched.entry.at.event), false);
    Ok(rerun)
}

/// `address` is the recorded one.
pub fn out_of_order(address: u64, launch: Option<u64>) -> Stop {
    let lines = vec![
        "the program departs from the recording: its threads run in another order".into(),
        format!(
            "  their work shares the memory that was at {address:#x}, which the trace has only for that order"
        ),
    ];
    Stop::departure(lines, launch)
}

impl Rerun {
    pub(super) fn note_activity(&mut self, thread: HostThread, call: Option<u64>, awaits_turn: bool) {
        if self.script.has_threads() {
            let task = self.activities.get(&thread).map_or_else(process::this_task, |known| known.task);
            self.activities.insert(thread, Activity { task, call, awaits_turn, since: Instant::now() });
        }
    }

    fn page_out_of_turn(&mut self, Matched { thread, entry }: &Matched) -> Result<Option<u64>, Stop> {
        for (&address, left) in entry.before.left.iter().filter(|(_, left)| !left.is_baseline()) {
            let Some(sharing) = left.sharing.as_ref().filter(|_| !self.is_stored(address, left)) else {
                continue;
            };
            for &other in sharing.threads.iter().filter(|other| *other != thread) {
                let is_behind = |it: &Activity| it.call.is_some_and(|call| call < left.event);
                if self.script.owes_call(other, left.event)?
                    || self.activities.get(&other).is_some_and(|it| is_behind(it) || !it.is_at_rest())
                {
                    return Ok(Some(address));
                }
            }
        }
        Ok(None)
    }
}
