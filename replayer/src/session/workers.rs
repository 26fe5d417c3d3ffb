//! A session's worker, which is replaced whenever a launch has cost it, and what the user is told meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use rewarp_trace::Scratch;

use crate::Error;
use crate::budget::{Budget, Meter};
use crate::device::Timeouts;
use crate::engine::order::Choices;
use crate::engine::{Findings, Reached};
use crate::timing::timed;
use crate::worker::{Request, Setup, Worker, request};

const GUARD_WARNING: &str = "a search was stopped by the clock, since it took far longer than its work should; another run may get further";

#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// Replay is about to use this device for the first time.
    Device(&'a str),
    /// Replay is on its way to launch `total`.
    Progress {
        reached: Reached,
        total: u64,
    },
    /// It has stopped, for now.
    Done,
    Warning(&'a str),
}

pub(super) struct Workers {
    pub setup: Setup,
    pub interrupt: Arc<AtomicBool>,
    pub before_probing_gpu: Option<Box<dyn FnOnce(u32, u32)>>,
    /// All the work of the session.
    pub meter: Meter,
    notify: Box<dyn FnMut(Notice<'_>)>,
    current: Option<Worker>,
    /// The start of the latest budget whose guard has fired.
    disclosed: Option<Instant>,
    /// For what the driver compiles; made with the first worker.
    cache: Option<Scratch>,
}

impl Workers {
    pub fn new(setup: Setup, notify: Box<dyn FnMut(Notice<'_>)>) -> Self {
        Workers {
            setup,
            interrupt: Arc::default(),
            before_probing_gpu: None,
            meter: Meter::default(),
            notify,
            current: None,
            disclosed: None,
            cache: None,
        }
    }

    pub fn warn(&mut self, warning: &str) {
        (self.notify)(Notice::Warning(warning));
    }

    pub fn has_used_up(&mut self, budget: &Budget) -> bool {
        let is_used_up = self.meter.has_used_up(budget);
        // A search that has been stopped may ask again, and is told of once.
        if std::mem::take(&mut self.meter.guard_has_fired)
            && self.disclosed.replace(budget.began) != Some(budget.began)
        {
            self.warn(GUARD_WARNING);
        }
        is_used_up
    }

    /// `known` is as for [`Worker::ask`]. Progress is told on the way to launch `total`.
    pub fn ask<R: Request>(
        &mut self,
        request: &R,
        known: (Timeouts, &Choices, &Findings),
        total: u64,
    ) -> Result<R::Reply, Error> {
        if self.interrupt.load(Ordering::Relaxed) {
            return Err(Error::Interrupted);
        }
        if R::RUNS == request::Runs::Probed && self.before_probing_gpu.is_some() {
            let gpu = self.ask(&request::DescribeGpu {}, known, total)?;
            if let Some((hook, (sm, driver))) = self.before_probing_gpu.take().zip(gpu) {
                hook(sm, driver);
            }
        }
        let mut worker = match self.current.take().filter(|worker| !worker.was_ended()) {
            Some(worker) => worker,
            None => timed("a new worker", || self.start())?,
        };
        let progress =
            |reached: Reached| (self.notify)(Notice::Progress { reached, total: total.max(reached.launch) });
        let answer = timed(std::any::type_name::<R>(), || worker.ask(request, known, progress));
        (self.notify)(Notice::Done);
        let Meter { spent, guard_has_fired } = std::mem::take(&mut worker.meter);
        self.meter.charge(spent);
        if guard_has_fired {
            self.warn(GUARD_WARNING);
        }
        self.current = (!worker.is_spent).then_some(worker);
        answer
    }

    fn start(&mut self) -> Result<Worker, Error> {
        let is_first = self.cache.is_none();
        let cache = self.cache.take().map_or_else(Scratch::new, Ok).map_err(Error::of_worker)?;
        let (worker, device) = Worker::start(&self.setup, cache.path(), &self.interrupt)?;
        self.cache = Some(cache);
        if is_first {
            (self.notify)(Notice::Device(&device));
        }
        Ok(worker)
    }
}
