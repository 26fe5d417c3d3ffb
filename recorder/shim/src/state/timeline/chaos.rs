//! `record --chaos`: delays that let one stream overtake another, or the host overtake a copy.
//!
//! A race shows when the earlier work is late and the later work is not. So work that finds the GPU to itself is
//! usually delayed, and work that joins it seldom is.

use std::time::{Duration, Instant};

use rewarp_driver::abi::Handle;
use rewarp_driver::timing::{CHAOS_VARIABLE, Delayer};
use rewarp_trace::{Concurrency, ContextId, Event, StreamId};
use twox_hash::XxHash3_64;

use super::Timeline;
use crate::mode;
use crate::real::driver;
use crate::state::gpu::Context;

/// The chance of a delay: for the first work after a wait or a change of stream, for work beside another stream's,
/// and for more of the same, which an earlier delay may still hold.
const CHANCES: (f64, f64, f64) = (7.0 / 8.0, 1.0 / 8.0, 1.0 / 64.0);
const SHORTEST: Duration = Duration::from_millis(2);
const DOUBLINGS: f64 = 4.0;
/// All delays together take this long at most, and half of the run's age.
const ADVANCE: Duration = Duration::from_secs(1);
/// A library's module can have thousands, which take seconds to load.
const MAX_LOADED_KERNELS: u32 = 256;

pub struct Chaos {
    seed: u64,
    turns: u64,
    began: Instant,
    spent: Duration,
    /// The stream of the latest work, unless the host has waited since.
    pub latest: Option<StreamId>,
    delayers: Vec<(ContextId, Delayer)>,
}

impl Chaos {
    fn next_delay(&mut self, stream: StreamId, is_beside: bool) -> Option<Duration> {
        self.turns += 1;
        let random = XxHash3_64::oneshot_with_seed(self.seed, &self.turns.to_le_bytes());
        let [dice, length] =
            [random as u32, (random >> 32) as u32].map(|it| f64::from(it) / f64::from(u32::MAX));
        let chance = match self.latest.replace(stream) {
            latest if latest == Some(stream) => CHANCES.2,
            _ if is_beside => CHANCES.1,
            _ => CHANCES.0,
        };
        let delay = SHORTEST.mul_f64((DOUBLINGS * length).exp2());
        (dice < chance && self.spent < ADVANCE + self.began.elapsed() / 2).then(|| {
            self.spent += delay;
            delay
        })
    }
}

impl Timeline<'_> {
    /// In a context that is new, and has no work yet.
    pub fn prepare_chaos(&mut self, context: ContextId) -> Result<(), rewarp_driver::CallError> {
        let Some(seed) = std::env::var(CHAOS_VARIABLE).ok().and_then(|text| text.parse().ok()) else {
            return Ok(());
        };
        let chaos = self.state.chaos.get_or_insert_with(|| {
            self.log.event(Event::Concurrency(Concurrency::Chaos(seed)));
            let (began, spent) = (Instant::now(), Duration::ZERO);
            Chaos { seed, turns: 0, began, spent, latest: None, delayers: Vec::new() }
        });
        chaos.delayers.retain(|&(id, _)| self.gpu.contexts.get(id).is_some());
        let delayer = if mode::is_emulated() { Delayer::HostFunction } else { Delayer::kernel(driver())? };
        chaos.delayers.push((context, delayer));
        Ok(())
    }

    /// For a module of the active context's that is new. Loading a kernel later would wait for delayed work, and so
    /// hide a race with that kernel's first launch.
    pub fn load_for_chaos(&self, module: Handle) {
        if let Some(context) = self.gpu.contexts.active().filter(|_| self.state.chaos.is_some()) {
            // A kernel that cannot be loaded fails the program's own launch of it.
            let _ = Context::run(context.handle, || driver().load_kernels(module, MAX_LOADED_KERNELS));
        }
    }

    /// True if the stream's next work is delayed.
    pub(super) fn delay(&mut self, stream: StreamId, is_beside: bool) -> bool {
        let mut queue = || {
            let time = self.state.chaos.as_mut()?.next_delay(stream, is_beside)?;
            let (context, handle) = self.gpu.locate(stream)?;
            let &(_, delayer) =
                self.state.chaos.as_ref()?.delayers.iter().find(|(id, _)| *id == context.id)?;
            Context::run(context.handle, || delayer.delay(driver(), handle, time)).ok()
        };
        queue().is_some()
    }
}
