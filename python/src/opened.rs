//! An open trace, as its thread has it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rewarp_debugger::Debugger;
use rewarp_replayer::{DeviceKind, LaunchSpec, Notice, Options, SavedHistories, Session};
use rewarp_trace::Trace;

use crate::errors::{DebuggerError, Failure, Result};
use crate::runner::Link;

pub struct Settings {
    pub path: PathBuf,
    pub device: Option<DeviceKind>,
    pub timeout: Option<Duration>,
}

/// Reading and debugging share one session, so that the GPU holds the program's memory once.
enum Holder {
    Session(Box<Session>),
    Debugger(Box<Debugger>),
}

pub struct Opened {
    settings: Settings,
    link: Arc<Link>,
    /// It keeps the file, even if a later recording takes its name.
    file: Trace,
    /// A debugger that fails to open takes the session with it.
    holder: Option<Holder>,
}

impl Opened {
    pub fn new(settings: Settings, link: Arc<Link>) -> Result<Opened> {
        let file = Trace::open(&settings.path)?;
        for warning in rewarp::views::trace_warnings(&file) {
            link.notify(Notice::Warning(&warning));
        }
        Ok(Opened { settings, link, file, holder: None })
    }

    /// Runs with chaos are left out, since they are not the past.
    pub fn session_of(&self, trace: Trace) -> Result<Session> {
        let (link, device) = (self.link.clone(), self.settings.device);
        let options = Options { device, notify: Box::new(move |it| link.notify(it)), ..Options::default() };
        let mut session = Session::of(trace, options, SavedHistories::WithoutChaos)?;
        self.settings.timeout.into_iter().for_each(|timeout| session.set_timeout(timeout));
        session.before_probing_gpu(rewarp::views::prove_gpu);
        self.link.add_flag(&session.interrupt_flag());
        Ok(session)
    }

    /// For an answer that must not depend on what was asked before. It gets the device to itself.
    pub fn new_session(&self) -> Result<Session> {
        self.session_of(self.lend()?)
    }

    /// The file, for a new session on any thread. This trace's worker leaves the device to that.
    pub fn lend(&self) -> Result<Trace> {
        rewarp_replayer::end_workers();
        Ok(self.file.reopen()?)
    }

    pub fn session(&mut self) -> Result<&mut Session> {
        let holder = self.take_holder()?;
        Ok(match self.holder.insert(holder) {
            Holder::Session(session) => session,
            Holder::Debugger(debugger) => debugger.session(),
        })
    }

    fn take_holder(&mut self) -> Result<Holder> {
        self.holder.take().map_or_else(|| Ok(Holder::Session(self.new_session()?.into())), Ok)
    }

    /// Opens the debugger, or moves it, as `rewarp debug` would open.
    pub fn debug(&mut self, launch: Option<&LaunchSpec>) -> Result<()> {
        if let Some(Holder::Debugger(debugger)) = &mut self.holder {
            return Ok(match launch {
                Some(launch) => debugger.go_to_launch(launch),
                None => debugger.go_to_edge(rewarp_debugger::Direction::Forward),
            }?);
        }
        if let Holder::Session(session) = self.take_holder()? {
            self.holder = Some(Holder::Debugger(Debugger::open(*session, launch)?.into()));
        }
        Ok(())
    }

    pub fn debugger(&mut self) -> Result<&mut Debugger> {
        match &mut self.holder {
            Some(Holder::Debugger(debugger)) => Ok(debugger),
            _ => Err(Failure(DebuggerError::new_err("the debugger has not been opened"))),
        }
    }
}
