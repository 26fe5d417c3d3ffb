//! The options of every command that replays, and what it shows while it does.

use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::ProgressStyle;
use rewarp_replayer::{Budget, Notice, Options, SavedHistories, Session};
use rewarp_trace::Trace;

use crate::Result;
use crate::choices::Device;
use crate::output::text::{size, tell};
use crate::progress::Progress;

#[derive(clap::Args)]
pub struct Replaying {
    trace: PathBuf,
    /// Where kernels run [default: the GPU where one fits]
    #[arg(long)]
    device: Option<Device>,
    /// Give up on a launch that runs for longer than this [default: 60s; 1s where a killed program was stuck]
    #[arg(long, value_name = "TIME", value_parser = crate::quantities::time)]
    timeout: Option<Duration>,
}

/// For the commands that examine as many launches as they can.
#[derive(clap::Args)]
pub struct TimeLimit {
    /// Stop after about this long, and say what is left [default: after as much work as takes about 120s]
    #[arg(long, value_name = "TIME", value_parser = crate::quantities::time)]
    pub time: Option<Duration>,
}

impl TimeLimit {
    pub fn budget(&self, session: &Session) -> Budget {
        self.time.map_or(session.budget(rewarp_races::USUAL_WORK), Budget::of_time)
    }
}

impl Replaying {
    pub fn open(&self) -> Result<Session> {
        self.open_with(SavedHistories::All)
    }

    pub fn open_with(&self, saved: SavedHistories) -> Result<Session> {
        Ok(self.open_at(&self.trace, saved, true)?)
    }

    /// A trace that was made from this one, whose device has been named already.
    pub fn open_derived(&self, path: &Path) -> Result<Session> {
        Ok(self.open_at(path, SavedHistories::All, false)?)
    }

    pub fn path(&self) -> &Path {
        &self.trace
    }

    /// The NVIDIA tool that this process runs under, unless the emulator is wanted.
    pub fn tool(&self) -> Option<&'static str> {
        rewarp_replayer::tool().filter(|_| self.device != Some(Device::Cpu))
    }

    /// Any trace, with these options.
    pub fn open_at(
        &self,
        path: &Path,
        saved: SavedHistories,
        names_device: bool,
    ) -> std::result::Result<Session, rewarp_replayer::Error> {
        let mut progress = None;
        let notify = Box::new(move |notice: Notice<'_>| match notice {
            Notice::Device(name) => {
                format!("replaying on {name}").lines().filter(|_| names_device).for_each(tell)
            }
            Notice::Warning(warning) => tell(warning),
            Notice::Progress { reached, total } => {
                progress.get_or_insert_with(|| Progress::new(reached.launch)).reach(reached, total);
            }
            Notice::Done => progress = None,
        });
        let mut session = Session::open_with(
            path,
            Options { device: self.device.map(Device::kind), notify, ..Options::default() },
            saved,
        )?;
        self.timeout.into_iter().for_each(|timeout| session.set_timeout(timeout));
        session.before_probing_gpu(crate::doctor::prove);
        warn_of_damage(session.trace());
        Ok(session)
    }
}

pub fn bar_style(template: &'static str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

pub fn open_trace(path: &Path) -> Result<Trace> {
    let trace = Trace::open(path)?;
    warn_of_damage(&trace);
    Ok(trace)
}

fn warn_of_damage(trace: &Trace) {
    trace_warnings(trace).iter().for_each(|warning| tell(warning));
}

/// For whoever opens a trace that is damaged or incomplete.
pub fn trace_warnings(trace: &Trace) -> Vec<String> {
    let damage = trace.damage().map(|it| {
        format!("{}; using the part before that, and ignoring the last {}", it.cause, size(it.ignored_bytes))
    });
    damage.into_iter().chain(crate::output::incomplete::sentence(trace)).collect()
}
