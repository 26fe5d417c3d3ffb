//! A host that waits for a kernel by reading memory, with no call.

use std::time::Duration;

use rewarp_trace::api_log::HostThread;

use super::process::{self, Stop};
use super::{PATIENCE, Rerun, TICK, lock};
use crate::host;

/// A program that makes no call for this many ticks, with a kernel under way, may be polling memory.
const SILENT_TICKS: u32 = 4;
const TICK_FOR_POLLER: Duration = Duration::from_micros(500);

impl Rerun {
    /// A thread has given work, whose parameters are these.
    pub(super) fn work_given(&mut self, thread: HostThread, parameters: &[u8]) {
        let reached = self.in_flight.entry(thread).or_default();
        reached.extend(self.addresses.reached_on_host(parameters));
        if !reached.is_empty() && !std::mem::replace(&mut self.is_watched, true) {
            let _ = host::spawn(|| watch().unwrap_or_else(|stop| stop.end_program()));
        }
    }

    pub(super) fn work_awaited(&mut self, thread: HostThread) {
        self.awaited.extend(self.in_flight.remove_entry(&thread));
    }

    pub(super) fn recorded_time(&self) -> Duration {
        let catalog = self.trace.catalog();
        let started = Duration::from_secs(catalog.program.as_ref().map_or(0, |program| program.started));
        Duration::from_micros(catalog.clock.unwrap_or(0)).saturating_sub(started)
    }

    /// Gives memory that kernels are using what it held at their thread's next call. True if the trace has any.
    fn store_early(&mut self) -> Result<bool, Stop> {
        let mut has_stored = false;
        for (thread, spans) in self.in_flight.clone().into_iter().filter(|(_, spans)| !spans.is_empty()) {
            let Some(next) = self.script.peek(thread)? else { continue };
            let stores = next.before.stores.iter().filter_map(|(&address, data)| {
                Some((self.addresses.live(address, next.at.event)?, data.clone(), next.at.event))
            });
            let left = next.before.left.iter().filter_map(|(&address, it)| {
                Some((self.addresses.home_of(address, it)?.0, it.data.clone(), it.event))
            });
            for (live, data, event) in stores.chain(left).collect::<Vec<_>>() {
                if spans.iter().any(|span| span.contains(live)) {
                    self.store_page(live, &data, event)?;
                    has_stored = true;
                }
            }
        }
        Ok(has_stored)
    }
}

/// Looks after a program that waits for a kernel with no call. One that goes on as soon as it is given something
/// was polling, and is not kept waiting so long again.
fn watch() -> Result<(), Stop> {
    let (mut tick, mut progress, mut silent_ticks, mut has_stored, mut has_told) = (TICK, 0, 0, false, false);
    let patience = lock().recorded_time().saturating_add(PATIENCE);
    while !process::is_over() {
        std::thread::sleep(tick);
        let mut rerun = lock();
        let is_silent = std::mem::replace(&mut progress, rerun.progress) == progress;
        if std::mem::take(&mut has_stored) && !is_silent {
            tick = TICK_FOR_POLLER;
        }
        silent_ticks = if is_silent { silent_ticks + 1 } else { 0 };
        if silent_ticks == SILENT_TICKS {
            has_stored = rerun.store_early()?;
        } else if tick * silent_ticks >= patience && rerun.in_flight.values().any(|spans| !spans.is_empty()) {
            let lines = vec![
                "the program has made no call for longer than its whole recorded run, with a kernel under way".into(),
                "  it is probably polling memory for a value that was gone by its next call, and is not in the trace".into(),
            ];
            if !process::is_debugged() {
                return Err(Stop::departure(lines, None));
            } else if !std::mem::replace(&mut has_told, true) {
                // Stepping and watchpoints can make any program this slow.
                process::tell(&lines);
            }
        }
    }
    Ok(())
}
